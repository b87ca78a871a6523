//! Getting the batches that a fetch needs from a queue's partition: from its cache, or else from its log.

use std::ops::Range;
use std::sync::Arc;

use floodmark_host::Host;
use floodmark_replication::IsolationLevel;
use floodmark_wire::{ErrorCode, Offset};

use crate::batch_cache::BatchCache;
use crate::batches::LogBatch;
use crate::queue::{Queue, ReadRequest};

/// The size of a queue's first read. Later ones are sized by the records that it has found.
const FIRST_READ_BYTES: usize = 16 << 10;

pub struct QueueReader {
    pub cache: BatchCache,
    /// The average size of the records that were last read from the log.
    record_bytes: Option<usize>,
}

impl QueueReader {
    pub fn new(cache: BatchCache) -> Self {
        Self { cache, record_bytes: None }
    }

    /// Returns batches from the start of `offsets` to about their end. The first one may exceed `max_bytes`.
    pub async fn read(
        &mut self,
        queue: &Queue,
        offsets: Range<Offset>,
        isolation: IsolationLevel,
        max_bytes: usize,
        host: &Host,
    ) -> Result<Vec<Arc<LogBatch>>, ErrorCode> {
        let cached = self.cache.read(offsets.clone(), isolation, max_bytes);
        if !cached.is_empty() {
            return Ok(cached);
        }
        let count = (offsets.end - offsets.start) as usize;
        let wanted_bytes = self.record_bytes.map_or(FIRST_READ_BYTES, |size| size.saturating_mul(count));
        let request = ReadRequest { from: offsets.start, isolation, max_bytes: wanted_bytes.min(max_bytes) };
        let batches = queue.read(request, host).await?;
        if let Some((first, last)) = batches.first().zip(batches.last()) {
            let bytes: usize = batches.iter().map(|batch| batch.header.size).sum();
            self.record_bytes =
                Some(bytes.div_ceil((last.header.end_offset() - first.header.base_offset).max(1) as usize));
        }
        Ok(batches)
    }
}
