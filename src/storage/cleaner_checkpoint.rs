//! What cleaning has done to a log that its segments do not show.

use floodmark_wire::Offset;
use floodmark_wire::records::checksum;
use serde::{Deserialize, Serialize};

pub(crate) const FILE_NAME: &str = "cleaning-marks";
const MAX_TOMBSTONE_AGES: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CleanedOffsets {
    /// The records before this are deleted, though a segment may still hold them.
    pub log_start_offset: Offset,
    /// No key has two records before this.
    pub compacted_end: Offset,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CleanerCheckpoint {
    pub cleaned: CleanedOffsets,
    /// The end of the last empty batch that was appended, and not made by compaction here.
    pub appended_empty_batches_end: Option<Offset>,
    /// Compaction has removed tombstones from before this offset, and none from here on.
    pub removed_tombstones_end: Offset,
    /// Oldest first.
    pub tombstone_ages: Vec<TombstoneAge>,
}

/// The tombstones before `until` had all been through a compaction by `compacted_ms`, and some are still there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TombstoneAge {
    pub until: Offset,
    pub compacted_ms: i64,
}

impl CleanerCheckpoint {
    /// No batch from here on is empty.
    pub fn empty_batches_end(&self) -> Offset {
        self.cleaned.compacted_end.max(self.appended_empty_batches_end.unwrap_or_default())
    }

    pub fn truncate(&mut self, end: Offset) {
        let CleanedOffsets { log_start_offset: start, compacted_end } = self.cleaned;
        self.cleaned = CleanedOffsets { log_start_offset: start.min(end), compacted_end: compacted_end.min(end) };
        self.removed_tombstones_end = self.removed_tombstones_end.min(end);
        self.tombstone_ages.iter_mut().for_each(|age| age.until = age.until.min(end));
    }

    /// When there are too many, one gives way to its successor, which only makes its tombstones stay longer.
    pub fn add_tombstone_age(&mut self, age: TombstoneAge) {
        self.tombstone_ages.push(age);
        let span = |&at: &usize| {
            self.tombstone_ages[at + 1].compacted_ms.saturating_sub(self.tombstone_ages[at - 1].compacted_ms)
        };
        if let Some(at) =
            (1..MAX_TOMBSTONE_AGES).filter(|_| self.tombstone_ages.len() > MAX_TOMBSTONE_AGES).min_by_key(span)
        {
            self.tombstone_ages.remove(at);
        }
    }

    /// Lines of numbers, and their checksum: a wrong digit here would delete records.
    pub fn render(&self) -> String {
        let optional = match (self.appended_empty_batches_end, self.removed_tombstones_end) {
            (None, Offset(0)) => String::new(),
            (Some(fillers_end), Offset(0)) => format!(" {fillers_end}"),
            (fillers_end, tombstones_end) => format!(" {} {tombstones_end}", Offset::to_wire(fillers_end)),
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
        let fillers_end = head.next().and_then(|end| Offset::from_wire(end.0));
        let removed_tombstones_end = head.next().unwrap_or_default();
        let tombstone_ages =
            lines.map_while(|mut line| Some(TombstoneAge { until: Offset(line.next()?), compacted_ms: line.next()? }));
        let marks = Self {
            cleaned,
            appended_empty_batches_end: fillers_end,
            removed_tombstones_end,
            tombstone_ages: tombstone_ages.collect(),
        };
        (marks.render().as_bytes() == content).then_some(marks)
    }
}
