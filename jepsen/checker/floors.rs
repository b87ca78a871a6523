//! The highest offset that was known at any time, for checking answers that must never go backwards.

use std::collections::BTreeMap;

use crate::history::{Entry, Line, Micros};

/// From its line on, a partition is known to have reached an offset.
pub struct Mark<'a> {
    partition: &'a str,
    at: Micros,
    pub offset: i64,
    pub line: Line,
}

impl<'a> Mark<'a> {
    pub fn new<E>(entry: &Entry<E>, partition: &'a str, offset: i64) -> Self {
        Self { partition, at: entry.at, offset, line: entry.line }
    }
}

/// For each partition, marks that rise in both time and offset.
pub struct Floors<'a>(BTreeMap<&'a str, Vec<Mark<'a>>>);

impl<'a> Floors<'a> {
    pub fn new(marks: impl Iterator<Item = Mark<'a>>) -> Self {
        let (mut marks, mut floors) = (Vec::from_iter(marks), BTreeMap::<_, Vec<Mark<'a>>>::new());
        marks.sort_by_key(|mark| mark.line);
        for mark in marks {
            let rising = floors.entry(mark.partition).or_default();
            if rising.last().is_none_or(|last| last.offset < mark.offset) {
                rising.push(mark);
            }
        }
        Self(floors)
    }

    pub fn before(&self, partition: &str, time: Micros) -> Option<&Mark<'a>> {
        let rising = self.0.get(partition)?;
        rising[..rising.partition_point(|mark| mark.at < time)].last()
    }
}
