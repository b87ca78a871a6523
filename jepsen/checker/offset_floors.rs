//! The highest offset that was known at any time, for checking answers that must never go backwards.

use std::collections::BTreeMap;

use crate::history::{HistoryEntry, LineNumber, Micros};

/// From its line on, a partition is known to have reached an offset.
pub struct KnownOffset<'a> {
    partition: &'a str,
    at: Micros,
    pub offset: i64,
    pub line: LineNumber,
}

impl<'a> KnownOffset<'a> {
    pub fn new<E>(entry: &HistoryEntry<E>, partition: &'a str, offset: i64) -> Self {
        Self { partition, at: entry.at, offset, line: entry.line }
    }
}

/// For each partition, marks that rise in both time and offset.
pub struct OffsetFloors<'a>(BTreeMap<&'a str, Vec<KnownOffset<'a>>>);

impl<'a> OffsetFloors<'a> {
    pub fn new(marks: impl Iterator<Item = KnownOffset<'a>>) -> Self {
        let (mut marks, mut floors) = (Vec::from_iter(marks), BTreeMap::<_, Vec<KnownOffset<'a>>>::new());
        marks.sort_by_key(|mark| mark.line);
        for mark in marks {
            let rising = floors.entry(mark.partition).or_default();
            if rising.last().is_none_or(|last| last.offset < mark.offset) {
                rising.push(mark);
            }
        }
        Self(floors)
    }

    pub fn highest_before(&self, partition: &str, time: Micros) -> Option<&KnownOffset<'a>> {
        let rising = self.0.get(partition)?;
        rising[..rising.partition_point(|mark| mark.at < time)].last()
    }
}
