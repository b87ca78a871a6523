//! A log's cleaner checkpoint, the file `cleaning-marks`. It records what retention and compaction have done that the
//! segments themselves do not show.

use floodmark_wire::Offset;
use floodmark_wire::records::{BatchHeader, checksum};
use serde::{Deserialize, Serialize};

pub(crate) const FILE_NAME: &str = "cleaning-marks";
const MAX_TOMBSTONE_AGES: usize = 32;

/// How far a log has been deleted and compacted. Followers report this to their leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CleanedOffsets {
    /// The records before this are deleted, though a segment may still hold them.
    pub log_start_offset: Offset,
    /// The log is compacted up to this offset: no key has two records before it.
    pub compacted_end: Offset,
}

/// The content of the file `cleaning-marks`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CleanerCheckpoint {
    pub cleaned: CleanedOffsets,
    /// The end of the last empty batch that was copied from a leader, as opposed to written by this log's own
    /// compaction.
    pub appended_empty_batches_end: Option<Offset>,
    /// Compaction has removed tombstones from before this offset, and none from here on.
    pub removed_tombstones_end: Offset,
    /// When each range of tombstones was first compacted, oldest first. `delete.retention.ms` counts from then.
    pub tombstone_ages: Vec<TombstoneAge>,
}

/// Says that all tombstones before `until` had been through a compaction by `compacted_ms`, and that some remain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TombstoneAge {
    pub until: Offset,
    pub compacted_ms: i64,
}

/// A log's cleaner checkpoint, in memory and on disk.
#[derive(Default)]
pub(crate) struct CleanerState {
    pub current: CleanerCheckpoint,
    /// What the file holds. A flush rewrites it when `current` differs from this.
    pub saved: CleanerCheckpoint,
    /// As far as is known, no batch at or after this offset is empty, so reads from there on need no filtering.
    pub empty_batches_end: Offset,
}

impl CleanerState {
    pub fn is_saved(&self) -> bool {
        self.current == self.saved
    }

    /// Raises `empty_batches_end` if `header` belongs to an empty batch beyond it.
    pub fn track_batch(&mut self, header: &BatchHeader) {
        if header.is_empty() && header.end_offset() > self.empty_batches_end {
            self.empty_batches_end = header.end_offset();
            self.current.appended_empty_batches_end = Some(header.end_offset());
        }
    }
}

impl CleanerCheckpoint {
    /// No batch at or after this offset is empty.
    pub fn empty_batches_end(&self) -> Offset {
        self.cleaned.compacted_end.max(self.appended_empty_batches_end.unwrap_or_default())
    }

    /// Lowers the start, compaction and tombstone offsets to at most `end`.
    pub fn truncate(&mut self, end: Offset) {
        let CleanedOffsets { log_start_offset, compacted_end } = self.cleaned;
        self.cleaned =
            CleanedOffsets { log_start_offset: log_start_offset.min(end), compacted_end: compacted_end.min(end) };
        self.removed_tombstones_end = self.removed_tombstones_end.min(end);
        for age in &mut self.tombstone_ages {
            age.until = age.until.min(end);
        }
    }

    /// Adds the newest entry. If that makes too many, removes the one whose neighbours are closest in time. Its
    /// tombstones then fall under the next entry, which only makes them stay longer.
    pub fn add_tombstone_age(&mut self, age: TombstoneAge) {
        self.tombstone_ages.push(age);
        if self.tombstone_ages.len() <= MAX_TOMBSTONE_AGES {
            return;
        }
        let ages = &self.tombstone_ages;
        let time_between_neighbours =
            |&index: &usize| ages[index + 1].compacted_ms.saturating_sub(ages[index - 1].compacted_ms);
        if let Some(index) = (1..MAX_TOMBSTONE_AGES).min_by_key(time_between_neighbours) {
            self.tombstone_ages.remove(index);
        }
    }

    /// Renders the file: lines of numbers, and a checksum, because one wrong digit here could delete records.
    pub fn render(&self) -> String {
        let optional = match (self.appended_empty_batches_end, self.removed_tombstones_end) {
            (None, Offset(0)) => String::new(),
            (Some(appended_empty_batches_end), Offset(0)) => format!(" {appended_empty_batches_end}"),
            (appended_empty_batches_end, tombstones_end) => {
                format!(" {} {tombstones_end}", Offset::to_wire(appended_empty_batches_end))
            }
        };
        let head = format!("{} {}{optional}\n", self.cleaned.log_start_offset, self.cleaned.compacted_end);
        let text =
            self.tombstone_ages.iter().fold(head, |text, age| format!("{text}{} {}\n", age.until, age.compacted_ms));
        format!("{text}{}", checksum(text.as_bytes()))
    }

    pub fn parse(content: &[u8]) -> Option<Self> {
        let (text, _) = str::from_utf8(content).ok()?.rsplit_once('\n')?;
        let mut lines = text.lines().map(|line| line.split(' ').map_while(|number| number.parse::<i64>().ok()));
        let mut head = lines.next()?.map(Offset);
        let cleaned = CleanedOffsets { log_start_offset: head.next()?, compacted_end: head.next()? };
        let appended_empty_batches_end = head.next().and_then(|end| Offset::from_wire(end.0));
        let removed_tombstones_end = head.next().unwrap_or_default();
        let tombstone_ages =
            lines.map_while(|mut line| Some(TombstoneAge { until: Offset(line.next()?), compacted_ms: line.next()? }));
        let checkpoint = Self {
            cleaned,
            appended_empty_batches_end,
            removed_tombstones_end,
            tombstone_ages: tombstone_ages.collect(),
        };
        // Rendering again and comparing verifies the checksum and the syntax at once.
        (checkpoint.render().as_bytes() == content).then_some(checkpoint)
    }
}
