//! The highest offset that each partition was known to have reached at any given time. The checks use it to find
//! responses that go backwards.

use std::collections::BTreeMap;

use crate::history::{HistoryEntry, LineNumber, Micros};

/// Evidence that a partition had reached `offset` by the time `at`.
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

/// For each partition, the known offsets, rising in both time and offset.
pub struct OffsetFloors<'a>(BTreeMap<&'a str, Vec<KnownOffset<'a>>>);

impl<'a> OffsetFloors<'a> {
    pub fn new(known_offsets: impl Iterator<Item = KnownOffset<'a>>) -> Self {
        let mut known_offsets = Vec::from_iter(known_offsets);
        let mut floors = BTreeMap::<_, Vec<KnownOffset<'a>>>::new();
        known_offsets.sort_by_key(|known| known.line);
        for known in known_offsets {
            let rising = floors.entry(known.partition).or_default();
            if rising.last().is_none_or(|last| last.offset < known.offset) {
                rising.push(known);
            }
        }
        Self(floors)
    }

    /// The highest offset of `partition` that was known strictly before `time`.
    pub fn highest_before(&self, partition: &str, time: Micros) -> Option<&KnownOffset<'a>> {
        let rising = self.0.get(partition)?;
        rising[..rising.partition_point(|known| known.at < time)].last()
    }
}
