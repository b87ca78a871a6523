//! Puts the dead letters of each key back into the order of their records, and leaves out duplicates.
//!
//! A dead-letter topic has them in the order in which they failed. A later record of a key can fail before an earlier
//! one, and the two can lie in different partitions of a dead-letter topic that has grown.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_client::ConsumerRecord;

use super::dead_letter::Origin;

pub struct KeyOrder {
    /// The records that have not been released yet, whether or not their dead letters have been read.
    unreleased: BTreeSet<Origin>,
    /// The dead letters that have been read, and wait for an earlier record of their key.
    held: BTreeMap<Origin, ConsumerRecord>,
}

impl KeyOrder {
    /// `origins` has every record that will be offered.
    pub fn new(origins: BTreeSet<Origin>) -> Self {
        Self { unreleased: origins, held: BTreeMap::new() }
    }

    /// Takes the next dead letter that has been read, and returns those that may be sent now, in order.
    pub fn offer(&mut self, origin: Origin, letter: ConsumerRecord) -> Vec<(Origin, ConsumerRecord)> {
        if !self.unreleased.contains(&origin) || self.held.contains_key(&origin) {
            return Vec::new();
        }
        if self.unreleased.range(..&origin).next_back().is_some_and(|earlier| earlier.is_ordered_with(&origin)) {
            self.held.insert(origin, letter);
            return Vec::new();
        }
        let mut released = Vec::new();
        let mut next = Some((origin, letter));
        while let Some((origin, letter)) = next {
            self.unreleased.remove(&origin);
            let successor = self.unreleased.range(&origin..).next().filter(|later| later.is_ordered_with(&origin));
            next = successor.and_then(|successor| self.held.remove_entry(successor));
            released.push((origin, letter));
        }
        released
    }

    pub fn held(&self) -> impl Iterator<Item = &ConsumerRecord> {
        self.held.values()
    }

    pub fn unreleased_count(&self) -> usize {
        self.unreleased.len()
    }
}
