//! The checkpoint files in which a data directory records the recovery point and high watermark of each of its logs.
//! They use Kafka's checkpoint format: a version, a count, and then a line of fields for each entry.

use std::collections::BTreeMap;
use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{LeaderEpoch, Offset, PartitionId};

use crate::{Log, LogName, checksummed};

/// Kafka's own file, which identifies a log by its topic's name. It is written only for tools.
const HIGH_WATERMARKS_FILE: &str = "replication-offset-checkpoint";
/// The file that recovery reads. It identifies a log by topic id, so that a re-created topic cannot inherit the offsets
/// of the old one.
const RECOVERY_POINTS_FILE: &str = "recovery-points";
/// The limit on the size of any file that this crate reads into memory whole.
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

/// One log's entry in the checkpoint files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogCheckpoint {
    /// Everything before this was flushed when the checkpoint was taken.
    pub flushed_end: Offset,
    pub high_watermark: Offset,
    /// `None` in a checkpoint of format 1.
    pub summary: Option<LogSummary>,
}

/// Key values from a log's small files. If one of those files is behind its value here at the next startup, the file is
/// missing or is an older copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogSummary {
    /// The records before this are deleted.
    pub(crate) log_start_offset: Offset,
    /// Compaction has left no empty batch from here on.
    pub(crate) empty_batches_end: Offset,
    /// The epoch of the last record before the recovery point.
    pub(crate) epoch: Option<LeaderEpoch>,
    /// The time from which retention counts the age of the segment that holds the last flushed record.
    pub(crate) newest_ms: i64,
}

impl LogCheckpoint {
    /// The checkpoint entry that describes the flushed state of `log`.
    pub fn describe(log: &Log, high_watermark: Offset) -> Self {
        let flushed_end = log.fully_flushed_end();
        let summary = LogSummary {
            log_start_offset: log.cleaner.saved.cleaned.log_start_offset,
            empty_batches_end: log.cleaner.saved.empty_batches_end(),
            epoch: log.epoch_at(flushed_end.min(high_watermark) + -1),
            newest_ms: log.unflushed.flushed_newest_ms,
        };
        Self { flushed_end, high_watermark, summary: Some(summary) }
    }

    /// The offset at which recovery after a crash starts. The replica may since have truncated and rewritten what lay
    /// above its high watermark, so that part is checked even though it was once flushed.
    pub fn recovery_point(&self) -> Offset {
        self.flushed_end.min(self.high_watermark)
    }
}

pub(crate) type Checkpoints = BTreeMap<LogName, LogCheckpoint>;

/// Atomically replaces each of the directory's two checkpoint files.
pub(crate) fn save(disk: &(dyn Disk + 'static), directory: &Path, checkpoints: &Checkpoints) -> DiskResult<()> {
    let high_watermark = |(name, checkpoint): (&LogName, &LogCheckpoint)| {
        format!("{} {} {}", name.topic, name.id.index, checkpoint.high_watermark)
    };
    let recovery_point = |(name, checkpoint): (&LogName, &LogCheckpoint)| {
        let PartitionId { topic, index } = name.id;
        let mut line =
            format!("{} {topic} {index} {} {}", name.topic, checkpoint.flushed_end, checkpoint.high_watermark);
        if let Some(LogSummary { log_start_offset, empty_batches_end, epoch, newest_ms }) = checkpoint.summary {
            line += &format!(" {log_start_offset} {empty_batches_end} {} {newest_ms}", LeaderEpoch::to_wire(epoch));
        }
        line
    };
    let recovery_points = render(checkpoints.iter().map(recovery_point));
    disk.replace(&directory.join(RECOVERY_POINTS_FILE), &checksummed::append_checksum(recovery_points.as_bytes()))?;
    disk.replace(&directory.join(HIGH_WATERMARKS_FILE), render(checkpoints.iter().map(high_watermark)).as_bytes())
}

/// Durably removes the recovery points, so that the next startup checks every log in full.
pub(crate) fn discard(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
    let path = directory.join(RECOVERY_POINTS_FILE);
    disk.remove_if_exists(&path)?;
    disk.fsync_parent(&path)
}

/// Returns `None` if the file is missing or unreadable. Every log is then checked from its start.
pub(crate) fn load(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<Option<Checkpoints>> {
    let Some(content) = disk.read(&directory.join(RECOVERY_POINTS_FILE), MAX_FILE_BYTES)? else { return Ok(None) };
    let entries = match checksummed::verify(&content) {
        Some(content) => parse(content, parse_entry),
        None => parse(&content, parse_format_1_entry),
    };
    Ok(entries.map(Checkpoints::from_iter))
}

fn parse_entry(fields: [&str; 9]) -> Option<(LogName, LogCheckpoint)> {
    let [topic, id, index, flushed_end, high_watermark, log_start_offset, empty_batches_end, epoch, newest_ms] = fields;
    let (name, checkpoint) = parse_format_1_entry([topic, id, index, flushed_end, high_watermark])?;
    let summary = LogSummary {
        log_start_offset: parse_offset(log_start_offset)?,
        empty_batches_end: parse_offset(empty_batches_end)?,
        epoch: LeaderEpoch::from_wire(epoch.parse().ok()?),
        newest_ms: newest_ms.parse().ok()?,
    };
    Some((name, LogCheckpoint { summary: Some(summary), ..checkpoint }))
}

fn parse_format_1_entry(
    [topic, id, index, flushed_end, high_watermark]: [&str; 5],
) -> Option<(LogName, LogCheckpoint)> {
    let name = LogName { topic: topic.into(), id: PartitionId::new(id.parse().ok()?, index.parse().ok()?) };
    let checkpoint = LogCheckpoint {
        flushed_end: parse_offset(flushed_end)?,
        high_watermark: parse_offset(high_watermark)?,
        summary: None,
    };
    Some((name, checkpoint))
}

fn parse_offset(text: &str) -> Option<Offset> {
    Offset::from_wire(text.parse().ok()?)
}

/// Renders `lines` in Kafka's checkpoint format.
pub(crate) fn render(lines: impl ExactSizeIterator<Item = String>) -> String {
    let head = format!("0\n{}\n", lines.len());
    lines.fold(head, |text, line| text + &line + "\n")
}

/// Parses Kafka's checkpoint format, passing the fields of each line to `parse_line`.
pub(crate) fn parse<T, const FIELDS: usize>(
    content: &[u8],
    parse_line: impl Fn([&str; FIELDS]) -> Option<T>,
) -> Option<Vec<T>> {
    let mut lines = str::from_utf8(content).ok()?.strip_prefix("0\n")?.strip_suffix('\n')?.lines();
    let count: usize = lines.next()?.parse().ok()?;
    let entries = lines.map(|line| parse_line(line.split(' ').collect::<Vec<_>>().try_into().ok()?));
    entries.collect::<Option<Vec<T>>>().filter(|entries| entries.len() == count)
}
