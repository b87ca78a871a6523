//! The batches that are read from a partition for a queue, and their summaries for its state machine.

use std::hash::Hasher;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use floodmark_storage::{AbortedTxn, MAX_STORED_DECOMPRESSED_BYTES};
use floodmark_wire::records::{Batch, BatchHeader, Codec, IndexedBatch, RecordReader};
use floodmark_wire::{Malformed, Offset};
use siphasher::sip::SipHasher13;

use crate::state::{BatchSummary, KeyHash, MAX_ADMITTED_AT_ONCE, ReadPlan};

/// The rest of a read is left for later once this much of it has been decompressed.
const MAX_DECOMPRESSED_BYTES_PER_READ: usize = 16 << 20;

/// A whole batch from a partition's log, which has verified it.
pub struct LogBatch {
    pub header: BatchHeader,
    pub bytes: Bytes,
    /// False for a marker, an empty batch, and one of an aborted transaction under `read_committed`.
    is_deliverable: bool,
    index: OnceLock<IndexedBatch>,
}

impl LogBatch {
    /// Splits what was read into batches. Those of the transactions in `aborts` have no deliverable records.
    pub fn split(mut bytes: Bytes, mut aborts: Vec<AbortedTxn>) -> Result<Vec<Arc<Self>>, Malformed> {
        aborts.sort_unstable_by_key(|abort| (abort.producer_id, abort.marker_offset));
        let mut batches = Vec::new();
        while !bytes.is_empty() {
            let header = BatchHeader::parse(&bytes)?;
            if header.size > bytes.len() {
                return Err(Malformed::new("the last batch of a read is cut off"));
            }
            let is_deliverable = !header.is_control() && !header.is_empty() && !is_aborted(&header, &aborts);
            batches.push(Arc::new(Self {
                header,
                bytes: bytes.split_to(header.size),
                is_deliverable,
                index: OnceLock::new(),
            }));
        }
        Ok(batches)
    }

    pub fn offsets(&self) -> Range<Offset> {
        self.header.base_offset..self.header.end_offset()
    }

    /// This decompresses the batch.
    pub fn records(&self) -> Result<RecordReader, Malformed> {
        Batch::take(&mut self.bytes.clone())?.records(MAX_STORED_DECOMPRESSED_BYTES)
    }

    /// `None` for a compressed batch, unless its summary has had to decompress it anyway.
    pub fn index(&self) -> Option<&IndexedBatch> {
        if self.index.get().is_none() && !self.is_compressed() {
            let index = self.records().and_then(|reader| IndexedBatch::new(self.header, &reader)).ok()?;
            return Some(self.index.get_or_init(|| index));
        }
        self.index.get()
    }

    /// About how much memory the batch takes once it has an index.
    pub fn memory_bytes(&self) -> usize {
        let decompressed = self.index.get().filter(|_| self.is_compressed()).map_or(0, IndexedBatch::records_size);
        self.header.size + decompressed + size_of::<u64>() * self.header.record_count.max(0) as usize
    }

    /// A copy that does not keep the rest of its read in memory.
    pub fn with_own_buffer(&self) -> Self {
        let index = if self.is_compressed() { self.index.clone() } else { OnceLock::new() };
        Self { bytes: Bytes::copy_from_slice(&self.bytes), index, ..*self }
    }

    /// Whether the batch's summary has to decompress it, which can take long.
    pub fn summary_decompresses(&self, plan: ReadPlan) -> bool {
        self.is_compressed() && self.needs_records(plan)
    }

    /// Whether the header says too little: the keys are needed, or compaction has left holes in the batch.
    fn needs_records(&self, plan: ReadPlan) -> bool {
        let has_holes = self.header.record_count <= self.header.last_offset_delta;
        let needs_keys = plan.keys_from.is_some_and(|keys_from| self.header.end_offset() > keys_from);
        (has_holes || needs_keys) && self.is_deliverable
    }

    fn is_compressed(&self) -> bool {
        self.header.codec() != Ok(Codec::None)
    }
}

/// Summarizes the batches that were read for `plan`, or as many of the first ones as is a bounded amount of work.
/// `key_seed` keeps producers from choosing keys that have the same hash.
pub fn summarize(batches: &[Arc<LogBatch>], plan: ReadPlan, key_seed: u64) -> Result<Vec<BatchSummary>, Malformed> {
    let mut summaries = Vec::with_capacity(batches.len());
    let mut records_left = MAX_ADMITTED_AT_ONCE as usize;
    let mut decompressed_bytes = 0;
    for batch in batches {
        let mut offsets = batch.header.base_offset.max(plan.from)..batch.header.end_offset();
        if !batch.needs_records(plan) {
            summaries.push(BatchSummary { offsets, records: (!batch.is_deliverable).then(Vec::new) });
            continue;
        }
        let reader = batch.records()?;
        decompressed_bytes += reader.size();
        let mut records = Vec::new();
        for record in reader.iter() {
            let record = record?;
            if records.len() == records_left {
                offsets.end = record.offset;
                break;
            }
            if record.offset >= plan.from {
                let key = record.key.filter(|_| plan.keys_from.is_some());
                records.push((record.offset, key.map(|key| hash_key(key, key_seed))));
            }
        }
        records_left -= records.len();
        summaries.push(BatchSummary { offsets, records: Some(records) });
        if records_left == 0 || decompressed_bytes > MAX_DECOMPRESSED_BYTES_PER_READ {
            break;
        }
        if batch.is_compressed() && batch.index.get().is_none() {
            let index = IndexedBatch::new(batch.header, &reader)?;
            batch.index.get_or_init(|| index);
        }
    }
    Ok(summaries)
}

/// `aborts` is sorted by producer and marker.
fn is_aborted(header: &BatchHeader, aborts: &[AbortedTxn]) -> bool {
    let Some(producer) = header.transactional_producer() else { return false };
    let batch = (producer.id, header.base_offset);
    let next_abort = aborts.get(aborts.partition_point(|abort| (abort.producer_id, abort.marker_offset) < batch));
    next_abort.is_some_and(|abort| abort.producer_id == producer.id && abort.first_offset <= header.base_offset)
}

fn hash_key(key: &[u8], seed: u64) -> KeyHash {
    let mut hasher = SipHasher13::new_with_keys(seed, !seed);
    hasher.write(key);
    hasher.finish()
}
