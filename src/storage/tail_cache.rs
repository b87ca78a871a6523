//! The newest batches of a log, kept as the buffers that they arrived in.
//!
//! Followers fetch above the high watermark, where a truncation could still change the file, and pages given to
//! sendfile cannot be taken back. Serving those fetches from here costs neither a copy nor that risk.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use floodmark_wire::Offset;
use floodmark_wire::records::Batch;

use crate::{FetchedRecords, LogResources, ReadRange};

/// The most memory that the tail caches of all of a node's logs may hold together.
const NODE_BUDGET_BYTES: usize = 32 << 20;
/// Charged for each batch on top of its size, for bookkeeping and for its share of the request that it keeps in memory.
const OVERHEAD_BYTES: usize = 512;

/// The cached batches of one log. They are always a suffix of the log.
pub(crate) struct TailCache {
    batches: VecDeque<Batch>,
    bytes: usize,
    resources: Arc<LogResources>,
}

fn charged_bytes(batch: &Batch) -> usize {
    batch.header().size + OVERHEAD_BYTES
}

impl TailCache {
    pub fn new(resources: Arc<LogResources>) -> Self {
        Self { batches: VecDeque::new(), bytes: 0, resources }
    }

    /// Adds the log's newest batch. If that puts the node over its budget, this log's oldest batches are dropped.
    pub fn push(&mut self, batch: Batch) {
        let bytes = charged_bytes(&batch);
        self.bytes += bytes;
        let node_bytes = self.resources.tail_cache_bytes.fetch_add(bytes, Relaxed) + bytes;
        self.batches.push_back(batch);
        if node_bytes > NODE_BUDGET_BYTES {
            self.shrink_to(self.bytes.saturating_sub(node_bytes - NODE_BUDGET_BYTES), Offset(i64::MAX));
        }
    }

    /// Drops the oldest batches until at most `bytes` are left, but keeps every record at or after `keep_from`.
    pub fn shrink_to(&mut self, bytes: usize, keep_from: Offset) {
        let before = self.bytes;
        while self.bytes > bytes
            && let Some(oldest) = self.batches.pop_front_if(|oldest| oldest.header().last_offset() < keep_from)
        {
            self.bytes -= charged_bytes(&oldest);
        }
        if self.bytes < before {
            self.resources.tail_cache_bytes.fetch_sub(before - self.bytes, Relaxed);
        }
    }

    pub fn clear(&mut self) {
        self.shrink_to(0, Offset(i64::MAX));
        self.batches.shrink_to_fit();
    }

    /// Reads `range` from the cache. Returns `None` if the range starts before the oldest cached batch.
    pub fn read(&self, range: &ReadRange) -> Option<FetchedRecords> {
        if self.batches.front()?.header().base_offset > range.from {
            return None;
        }
        let first = self.batches.partition_point(|batch| batch.header().last_offset() < range.from);
        let mut fetched = FetchedRecords::default();
        for batch in self.batches.range(first..).take_while(|batch| batch.header().last_offset() < range.until) {
            if !range.fits(fetched.records.len(), batch.header().size) {
                return Some(FetchedRecords { has_more: true, ..fetched });
            }
            for part in batch.parts() {
                fetched.records.push(part.clone());
            }
            fetched.end_offset = batch.header().end_offset();
        }
        Some(fetched)
    }
}

impl Drop for TailCache {
    fn drop(&mut self) {
        self.clear();
    }
}
