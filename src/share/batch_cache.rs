//! The batches that a queue has delivered in part, kept so that the rest of their records need no further read.
//!
//! With order by key, or with consumers that take a few records at a time, a batch goes out in many pieces. Reading,
//! verifying and parsing it for each would be most of the broker's work.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use floodmark_replication::IsolationLevel;
use floodmark_wire::Offset;
use tokio::time::Instant;

use crate::batches::LogBatch;
use crate::state::QueueState;

/// The cache is emptied this often, so that a record does not outlive its removal by compaction for long.
const MAX_AGE: Duration = Duration::from_secs(5);
const MAX_QUEUE_BYTES: usize = 8 << 20;
/// The most that all of a broker's queues keep together.
const MAX_BROKER_BYTES: usize = 64 << 20;

pub struct BatchCache {
    /// By base offset, each with the bytes that it counts for.
    batches: BTreeMap<Offset, (Arc<LogBatch>, usize)>,
    /// The level at which the batches were read, which decides whether an aborted one is deliverable.
    isolation: IsolationLevel,
    emptied_at: Instant,
    bytes: usize,
    broker_bytes: Arc<AtomicUsize>,
}

impl BatchCache {
    /// `broker_bytes` is shared by the caches of all the broker's queues.
    pub fn new(broker_bytes: Arc<AtomicUsize>) -> Self {
        Self {
            batches: BTreeMap::new(),
            isolation: IsolationLevel::default(),
            emptied_at: Instant::now(),
            bytes: 0,
            broker_bytes,
        }
    }

    /// The batches that follow each other from the start of `offsets`, within those and `max_bytes`. The first is
    /// returned even if it is larger. None are if that one is not here.
    pub fn read(&mut self, offsets: Range<Offset>, isolation: IsolationLevel, max_bytes: usize) -> Vec<Arc<LogBatch>> {
        if std::mem::replace(&mut self.isolation, isolation) != isolation {
            self.remove_before(Offset(i64::MAX));
        }
        self.empty_if_old();
        let mut found = Vec::new();
        let Some((&first, _)) = self.batches.range(..=offsets.start).next_back() else { return found };
        let mut next = offsets.start;
        let mut bytes = 0;
        for (batch, _) in self.batches.range(first..offsets.end.max(first + 1)).map(|(_, entry)| entry) {
            bytes += batch.header.size;
            if !batch.offsets().contains(&next) || (bytes > max_bytes && !found.is_empty()) {
                break;
            }
            next = batch.header.end_offset();
            found.push(batch.clone());
        }
        found
    }

    /// Keeps those of `batches` that still have records to deliver, as far as there is room, and drops the others. A
    /// kept batch is replaced with the cache's copy, so that the caller's index of it serves later fetches too.
    pub fn update(&mut self, batches: &mut [Arc<LogBatch>], state: &QueueState) {
        self.remove_before(state.start_offset());
        for batch in batches {
            let base_offset = batch.header.base_offset;
            // A batch of one record goes out whole, and so is read only once for each delivery anyway.
            if batch.header.record_count <= 1 || !state.awaits_delivery(&batch.offsets()) {
                self.remove(base_offset);
            } else if !self.batches.contains_key(&base_offset) && self.reserve(batch.memory_bytes()) {
                let bytes = batch.memory_bytes();
                *batch = Arc::new(batch.with_own_buffer());
                self.batches.insert(base_offset, (batch.clone(), bytes));
            }
        }
    }

    pub fn empty_if_old(&mut self) {
        if self.emptied_at.elapsed() > MAX_AGE {
            self.remove_before(Offset(i64::MAX));
            self.emptied_at = Instant::now();
        }
    }

    fn reserve(&mut self, bytes: usize) -> bool {
        let has_room =
            self.bytes + bytes <= MAX_QUEUE_BYTES && self.broker_bytes.load(Relaxed) + bytes <= MAX_BROKER_BYTES;
        if has_room {
            self.bytes += bytes;
            self.broker_bytes.fetch_add(bytes, Relaxed);
        }
        has_room
    }

    /// Removes the batches that end at or before `offset`.
    fn remove_before(&mut self, offset: Offset) {
        while let Some((&first, (batch, _))) = self.batches.first_key_value()
            && batch.header.end_offset() <= offset
        {
            self.remove(first);
        }
    }

    fn remove(&mut self, base_offset: Offset) {
        if let Some((_, bytes)) = self.batches.remove(&base_offset) {
            self.bytes -= bytes;
            self.broker_bytes.fetch_sub(bytes, Relaxed);
        }
    }
}

impl Drop for BatchCache {
    fn drop(&mut self) {
        self.broker_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
