//! What a data directory records about each of its logs, in Kafka's checkpoint format: a version, a count, then a
//! line of fields for each entry.

use std::collections::BTreeMap;
use std::path::Path;

use floodmark_host::{Disk, DiskResult};
use floodmark_wire::{Offset, PartitionId};

use crate::LogName;

/// Kafka's own file, which names a log by its topic's name.
const HIGH_WATERMARKS: &str = "replication-offset-checkpoint";
/// Ours, which names it by the topic's id, so that a re-created topic cannot inherit the offsets of the old one.
const RECOVERY_POINTS: &str = "recovery-points";
pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// Everything before this was synced when the checkpoint was taken.
    pub synced_end: Offset,
    pub high_watermark: Offset,
}

impl Checkpoint {
    /// Where recovery after a crash starts. A replica may since have cut and rewritten what lay above its high
    /// watermark, so that part is checked even though it was once synced.
    pub fn recovery_point(&self) -> Offset {
        self.synced_end.min(self.high_watermark)
    }
}

pub(crate) type Checkpoints = BTreeMap<LogName, Checkpoint>;

pub(crate) fn save(disk: &(dyn Disk + 'static), directory: &Path, checkpoints: &Checkpoints) -> DiskResult<()> {
    let high_watermark = |(name, checkpoint): (&LogName, &Checkpoint)| {
        format!("{} {} {}", name.topic, name.id.index, checkpoint.high_watermark)
    };
    let recovery_point = |(name, checkpoint): (&LogName, &Checkpoint)| {
        let PartitionId { topic, index } = name.id;
        format!("{} {topic} {index} {} {}", name.topic, checkpoint.synced_end, checkpoint.high_watermark)
    };
    disk.replace(&directory.join(RECOVERY_POINTS), render(checkpoints.iter().map(recovery_point)).as_bytes())?;
    disk.replace(&directory.join(HIGH_WATERMARKS), render(checkpoints.iter().map(high_watermark)).as_bytes())
}

pub(crate) fn discard(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<()> {
    let path = directory.join(RECOVERY_POINTS);
    disk.discard(&path).and_then(|()| disk.sync_parent(&path))
}

/// `None` if the file is missing or unreadable; every log is then checked from its start.
pub(crate) fn load(disk: &(dyn Disk + 'static), directory: &Path) -> DiskResult<Option<Checkpoints>> {
    let entry = |[topic, id, index, synced_end, high_watermark]: [&str; 5]| {
        let offset = |text: &str| Offset::from_wire(text.parse().ok()?);
        let name = LogName { topic: topic.into(), id: PartitionId::new(id.parse().ok()?, index.parse().ok()?) };
        Some((name, Checkpoint { synced_end: offset(synced_end)?, high_watermark: offset(high_watermark)? }))
    };
    let content = disk.read(&directory.join(RECOVERY_POINTS), MAX_FILE_BYTES)?;
    Ok(content.and_then(|content| parse(&content, entry)).map(Checkpoints::from_iter))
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
