//! What a data directory records about each of its logs, in Kafka's checkpoint format: a version, a count, then a
//! line of fields for each entry.

use std::collections::BTreeMap;
use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{LeaderEpoch, Offset, PartitionId};

use crate::{Log, LogName, checksummed};

/// Kafka's own file, which names a log by its topic's name.
const HIGH_WATERMARKS_FILE: &str = "replication-offset-checkpoint";
/// Ours, which names it by the topic's id, so that a re-created topic cannot inherit the offsets of the old one.
const RECOVERY_POINTS_FILE: &str = "recovery-points";
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogCheckpoint {
    /// Everything before this was synced when the checkpoint was taken.
    pub flushed_end: Offset,
    pub high_watermark: Offset,
    /// `None` in a checkpoint of format 1.
    pub summary: Option<LogSummary>,
}

/// The gist of a log's small files. If one of them says less at the next start, it is missing or is an older copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogSummary {
    /// The records before this are deleted.
    pub(crate) log_start_offset: Offset,
    /// Compaction has left no empty batch from here on.
    pub(crate) empty_batches_end: Offset,
    /// The epoch of the last record before the recovery point.
    pub(crate) epoch: Option<LeaderEpoch>,
    /// The time from which the segment with the last synced record ages.
    pub(crate) newest_ms: i64,
}

impl LogCheckpoint {
    /// Where recovery after a crash starts. A replica may since have cut and rewritten what lay above its high
    /// watermark, so that part is checked even though it was once synced.
    pub fn recovery_point(&self) -> Offset {
        self.flushed_end.min(self.high_watermark)
    }
}

impl Log {
    pub fn checkpoint(&self, high_watermark: Offset) -> LogCheckpoint {
        let synced_end = self.fully_flushed_end();
        let summary = LogSummary {
            log_start_offset: self.saved_cleaner_checkpoint.cleaned.log_start_offset,
            empty_batches_end: self.saved_cleaner_checkpoint.empty_batches_end(),
            epoch: self.epoch_at(synced_end.min(high_watermark) + -1),
            newest_ms: self.unflushed.flushed_newest_ms,
        };
        LogCheckpoint { flushed_end: synced_end, high_watermark, summary: Some(summary) }
    }
}

pub(crate) type Checkpoints = BTreeMap<LogName, LogCheckpoint>;

pub(crate) fn save(disk: &(dyn Disk + 'static), directory: &Path, checkpoints: &Checkpoints) -> DiskResult<()> {
    let high_watermark = |(name, checkpoint): (&LogName, &LogCheckpoint)| {
        format!("{} {} {}", name.topic, name.id.index, checkpoint.high_watermark)
    };
    let recovery_point = |(name, checkpoint): (&LogName, &LogCheckpoint)| {
        let PartitionId { topic, index } = name.id;
        let mut line =
            format!("{} {topic} {index} {} {}", name.topic, checkpoint.flushed_end, checkpoint.high_watermark);
        if let Some(LogSummary { log_start_offset: start, empty_batches_end: fillers_end, epoch, newest_ms }) =
            checkpoint.summary
        {
            line += &format!(" {start} {fillers_end} {} {newest_ms}", LeaderEpoch::to_wire(epoch));
        }
        line
    };
    let recovery_points = render(checkpoints.iter().map(recovery_point));
    disk.replace(&directory.join(RECOVERY_POINTS_FILE), &checksummed::append_checksum(recovery_points.as_bytes()))?;
    disk.replace(&directory.join(HIGH_WATERMARKS_FILE), render(checkpoints.iter().map(high_watermark)).as_bytes())
}

pub(crate) fn discard(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
    let path = directory.join(RECOVERY_POINTS_FILE);
    disk.remove_if_exists(&path).and_then(|()| disk.fsync_parent(&path))
}

/// `None` if the file is missing or unreadable; every log is then checked from its start.
pub(crate) fn load(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<Option<Checkpoints>> {
    let Some(content) = disk.read(&directory.join(RECOVERY_POINTS_FILE), MAX_FILE_BYTES)? else { return Ok(None) };
    let entries = match checksummed::verify(&content) {
        Some(content) => parse(content, parse_entry),
        None => parse(&content, parse_format_1_entry),
    };
    Ok(entries.map(Checkpoints::from_iter))
}

fn parse_entry(fields: [&str; 9]) -> Option<(LogName, LogCheckpoint)> {
    let [topic, id, index, synced_end, high_watermark, start, fillers_end, epoch, newest_ms] = fields;
    let (name, checkpoint) = parse_format_1_entry([topic, id, index, synced_end, high_watermark])?;
    let summary = LogSummary {
        log_start_offset: parse_offset(start)?,
        empty_batches_end: parse_offset(fillers_end)?,
        epoch: LeaderEpoch::from_wire(epoch.parse().ok()?),
        newest_ms: newest_ms.parse().ok()?,
    };
    Some((name, LogCheckpoint { summary: Some(summary), ..checkpoint }))
}

fn parse_format_1_entry([topic, id, index, synced_end, high_watermark]: [&str; 5]) -> Option<(LogName, LogCheckpoint)> {
    let name = LogName { topic: topic.into(), id: PartitionId::new(id.parse().ok()?, index.parse().ok()?) };
    let checkpoint = LogCheckpoint {
        flushed_end: parse_offset(synced_end)?,
        high_watermark: parse_offset(high_watermark)?,
        summary: None,
    };
    Some((name, checkpoint))
}

fn parse_offset(text: &str) -> Option<Offset> {
    Offset::from_wire(text.parse().ok()?)
}

pub(crate) fn render(lines: impl ExactSizeIterator<Item = String>) -> String {
    let head = format!("0\n{}\n", lines.len());
    lines.fold(head, |text, line| text + &line + "\n")
}

pub(crate) fn parse<T, const FIELDS: usize>(
    content: &[u8],
    entry: impl Fn([&str; FIELDS]) -> Option<T>,
) -> Option<Vec<T>> {
    let mut lines = str::from_utf8(content).ok()?.strip_prefix("0\n")?.strip_suffix('\n')?.lines();
    let count: usize = lines.next()?.parse().ok()?;
    let entries = lines.map(|line| entry(line.split(' ').collect::<Vec<_>>().try_into().ok()?));
    entries.collect::<Option<Vec<T>>>().filter(|entries| entries.len() == count)
}
