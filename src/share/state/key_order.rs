//! Order by key: which of a queue's records have to wait for an earlier one with the same key.
//!
//! The records of a key form a chain, of which only the first may be delivered. A record leaves its chain once it is
//! finished and that is stored. If it left sooner, a new leader could deliver it again after its successor.
//!
//! None of this is stored. A new leader reads the keys of the unfinished records from the log again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use floodmark_wire::Offset;

/// Stands for a record's key. Two keys with the same hash are merely ordered as if they were one.
pub type KeyHash = u64;

pub struct KeyOrder {
    /// The keys of all the unfinished records before this offset have been added.
    pub scanned_end: Offset,
    links: BTreeMap<Offset, Link>,
    last_of_key: BTreeMap<KeyHash, Offset>,
    /// The records that are finished but not yet stored so, each with the revision in which they were finished.
    unstored: VecDeque<(u64, Range<Offset>)>,
}

/// A record's place in the chain of its key.
struct Link {
    key: KeyHash,
    next: Option<Offset>,
    is_first: bool,
    /// Whether the record is stored as finished. One that retention or compaction removes can be so before its turn.
    is_done: bool,
}

impl KeyOrder {
    pub fn new(start_offset: Offset) -> Self {
        Self {
            scanned_end: start_offset,
            links: BTreeMap::new(),
            last_of_key: BTreeMap::new(),
            unstored: VecDeque::new(),
        }
    }

    /// How many records are in any chain.
    pub fn len(&self) -> i64 {
        self.links.len() as i64
    }

    /// Adds a record to the end of its key's chain. Returns whether it is the first there.
    pub fn add(&mut self, offset: Offset, key: KeyHash) -> bool {
        let previous = self.last_of_key.insert(key, offset).and_then(|previous| self.links.get_mut(&previous));
        let is_first = previous.is_none();
        if let Some(previous) = previous {
            previous.next = Some(offset);
        }
        self.links.insert(offset, Link { key, next: None, is_first, is_done: false });
        is_first
    }

    pub fn on_finished(&mut self, offsets: Range<Offset>, revision: u64) {
        if self.links.range(offsets.clone()).next().is_some() {
            self.unstored.push_back((revision, offsets));
        }
    }

    /// Returns the records that have become the first of their chains, now that `revision` is stored.
    pub fn on_stored(&mut self, revision: u64) -> Vec<Offset> {
        let mut done_firsts = Vec::new();
        while let Some((_, offsets)) = self.unstored.pop_front_if(|(finished_in, _)| *finished_in <= revision) {
            for (&offset, link) in self.links.range_mut(offsets) {
                link.is_done = true;
                done_firsts.extend(link.is_first.then_some(offset));
            }
        }
        let mut freed = Vec::from_iter(done_firsts.into_iter().filter_map(|first| self.advance_chain(first)));
        freed.sort_unstable();
        freed
    }

    /// Removes the done records from the front of a chain, and returns its new first record, if any is left.
    fn advance_chain(&mut self, mut first: Offset) -> Option<Offset> {
        loop {
            let removed = self.links.remove(&first)?;
            let Some(next) = removed.next else {
                self.last_of_key.remove(&removed.key);
                return None;
            };
            let link = self.links.get_mut(&next)?;
            if !link.is_done {
                link.is_first = true;
                return Some(next);
            }
            first = next;
        }
    }
}
