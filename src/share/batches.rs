//! Reading a partition's batches for a queue, and summarizing them for its state machine.

use std::hash::Hasher;
use std::ops::Range;

use bytes::Bytes;
use floodmark_storage::{AbortedTxn, MAX_STORED_DECOMPRESSED_BYTES};
use floodmark_wire::records::{Batch, BatchHeader, Codec, RecordReader};
use floodmark_wire::{Malformed, Offset};
use siphasher::sip::SipHasher13;

use crate::state::{BatchSummary, KeyHash, MAX_ADMITTED_AT_ONCE, ReadPlan};

/// The rest of a read is left for later once this much of it has been decompressed.
const MAX_DECOMPRESSED_BYTES_PER_READ: usize = 16 << 20;

/// Whole batches from a partition's log, which has verified them.
pub struct LogBatches {
    bytes: Bytes,
    /// Each batch's header, and its position in `bytes`.
    headers: Vec<(BatchHeader, usize)>,
    aborts: Vec<AbortedTxn>,
}

impl LogBatches {
    /// The batches of the transactions in `aborts` count as having no deliverable records.
    pub fn new(bytes: Bytes, mut aborts: Vec<AbortedTxn>) -> Result<Self, Malformed> {
        let mut headers = Vec::new();
        let mut position = 0;
        while position < bytes.len() {
            let header = BatchHeader::parse(&bytes[position..])?;
            headers.push((header, position));
            position += header.size;
        }
        if position > bytes.len() {
            return Err(Malformed::new("the last batch of a read is cut off"));
        }
        aborts.sort_unstable_by_key(|abort| (abort.producer_id, abort.marker_offset));
        Ok(Self { bytes, headers, aborts })
    }

    /// The offsets from the first batch to the last. `None` if there are no batches.
    pub fn offsets(&self) -> Option<Range<Offset>> {
        Some(self.headers.first()?.0.base_offset..self.headers.last()?.0.end_offset())
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Each batch's header and bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&BatchHeader, &[u8])> {
        self.headers.iter().map(|(header, position)| (header, &self.bytes[*position..position + header.size]))
    }

    /// Turns one of these batches into a buffer that can outlive them, without copying.
    pub fn share(&self, batch: &[u8]) -> Bytes {
        self.bytes.slice_ref(batch)
    }

    /// The records of one of these batches. This decompresses it.
    pub fn records_of(&self, batch: &[u8]) -> Result<RecordReader, Malformed> {
        Batch::take(&mut self.share(batch))?.records(MAX_STORED_DECOMPRESSED_BYTES)
    }

    /// Whether [`Self::summarize`] has to decompress anything, which can take long.
    pub fn summary_decompresses(&self, plan: ReadPlan) -> bool {
        let decompresses = |header| self.needs_records(header, plan) && header.codec() != Ok(Codec::None);
        self.headers.iter().any(|(header, _)| decompresses(header))
    }

    /// Summarizes the batches that were read for `plan`, or as many of the first ones as is a bounded amount of work.
    /// `key_seed` keeps producers from choosing keys that have the same hash.
    pub fn summarize(&self, plan: ReadPlan, key_seed: u64) -> Result<Vec<BatchSummary>, Malformed> {
        let mut summaries = Vec::with_capacity(self.headers.len());
        let mut records_left = MAX_ADMITTED_AT_ONCE as usize;
        let mut decompressed_bytes = 0;
        for (header, bytes) in self.iter() {
            let mut offsets = header.base_offset.max(plan.from)..header.end_offset();
            if !self.needs_records(header, plan) {
                summaries.push(BatchSummary { offsets, records: (!self.is_deliverable(header)).then(Vec::new) });
                continue;
            }
            let reader = self.records_of(bytes)?;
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
        }
        Ok(summaries)
    }

    /// Whether a batch's header says too little: its keys are needed, or compaction has left holes in it.
    fn needs_records(&self, header: &BatchHeader, plan: ReadPlan) -> bool {
        let has_holes = header.record_count <= header.last_offset_delta;
        let needs_keys = plan.keys_from.is_some_and(|keys_from| header.end_offset() > keys_from);
        (has_holes || needs_keys) && self.is_deliverable(header)
    }

    fn is_deliverable(&self, header: &BatchHeader) -> bool {
        !header.is_control() && !header.is_empty() && !self.is_aborted(header)
    }

    fn is_aborted(&self, header: &BatchHeader) -> bool {
        let Some(producer) = header.transactional_producer() else { return false };
        let batch = (producer.id, header.base_offset);
        let next_abort = self.aborts.partition_point(|abort| (abort.producer_id, abort.marker_offset) < batch);
        let abort = self.aborts.get(next_abort);
        abort.is_some_and(|abort| abort.producer_id == producer.id && abort.first_offset <= header.base_offset)
    }
}

fn hash_key(key: &[u8], seed: u64) -> KeyHash {
    let mut hasher = SipHasher13::new_with_keys(seed, !seed);
    hasher.write(key);
    hasher.finish()
}
