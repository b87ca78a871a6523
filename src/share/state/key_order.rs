//! Order by key: which of a queue's records have to wait for an earlier one with the same key.
//!
//! The records of a key form a chain, of which only the first may be delivered. A record leaves its chain once it is
//! finished and that is stored. If it left sooner, a new leader could deliver it again after its successor.
//!
//! None of this is stored. A new leader reads the keys of the unfinished records from the log again.

#![allow(clippy::disallowed_types, reason = "the chains are only looked up, so their order never shows")]

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use floodmark_wire::Offset;

/// Stands for a record's key. Two keys with the same hash are merely ordered as if they were one.
pub type KeyHash = u64;

pub struct KeyOrder {
    /// The keys of all the unfinished records before this offset have been added.
    pub scanned_end: Offset,
    chains: HashMap<KeyHash, Chain>,
    record_count: i64,
    /// The records that are finished but not yet stored so, oldest first.
    unstored: VecDeque<FinishedRecord>,
}

/// The offsets of one key's records. Most chains have only one, and then allocate nothing.
struct Chain {
    first: Offset,
    later: VecDeque<Offset>,
}

pub struct FinishedRecord {
    pub offset: Offset,
    pub key: KeyHash,
    /// The revision in which the record was finished.
    pub revision: u64,
}

impl KeyOrder {
    pub fn new(start_offset: Offset) -> Self {
        Self { scanned_end: start_offset, chains: HashMap::new(), record_count: 0, unstored: VecDeque::new() }
    }

    /// How many records are in any chain.
    pub fn record_count(&self) -> i64 {
        self.record_count
    }

    /// Adds a record to the end of its key's chain. Returns whether it is the first there.
    pub fn add(&mut self, offset: Offset, key: KeyHash) -> bool {
        self.record_count += 1;
        let chain = self.chains.entry(key).or_insert(Chain { first: offset, later: VecDeque::new() });
        if chain.first != offset {
            chain.later.push_back(offset);
        }
        chain.first == offset
    }

    pub fn on_finished(&mut self, record: FinishedRecord) {
        self.unstored.push_back(record);
    }

    /// Returns the records that have become the first of their chains, now that `revision` is stored, in order.
    pub fn on_stored(&mut self, revision: u64) -> Vec<Offset> {
        let mut freed = Vec::new();
        while let Some(record) = self.unstored.pop_front_if(|record| record.revision <= revision) {
            freed.extend(self.remove(record.offset, record.key));
        }
        freed.sort_unstable();
        freed
    }

    /// Takes a record out of its chain. Returns its successor, if that is now the first.
    fn remove(&mut self, offset: Offset, key: KeyHash) -> Option<Offset> {
        let Entry::Occupied(mut entry) = self.chains.entry(key) else { return None };
        self.record_count -= 1;
        let chain = entry.get_mut();
        // Retention or compaction can finish a record before its turn.
        if chain.first != offset {
            chain.later.remove(chain.later.binary_search(&offset).ok()?);
            return None;
        }
        let Some(successor) = chain.later.pop_front() else {
            entry.remove();
            return None;
        };
        chain.first = successor;
        Some(successor)
    }
}
