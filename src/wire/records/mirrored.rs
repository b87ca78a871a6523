//! Batches that a mirror copies from another cluster, which keep their offsets.
//!
//! They travel in a Produce request, so that ACLs and quotas apply to them as to any write. The base offset of the
//! first batch is where the mirror expects the log to end.

use bytes::Bytes;

use super::header::TRANSACTIONAL;
use super::validate::{corrupt, decompress, invalid};
use super::{Batch, BatchHeader, BatchRejection, ProduceRules, ValidationBudget};

/// The tagged field that marks a partition's records as mirrored. Its value is the 16 bytes of the source topic's id.
pub const MIRRORED_BATCHES_TAG: i32 = 10_000;
/// The most offsets that one append may span. A segment can span no more, and a few empty batches with huge ranges must
/// not be able to create many segments.
pub const MAX_MIRRORED_OFFSETS: i64 = 1 << 31;

impl Batch {
    /// Removes the producer and the transactional flag, keeping the records and their offsets.
    pub fn without_producer(self) -> Self {
        let old = *self.header();
        let header = BatchHeader { attributes: old.attributes & !TRANSACTIONAL, producer: None, ..old };
        if header == old { self } else { Self::with_checksum(header, self.parts()[1].clone()) }
    }
}

/// Checks one partition's mirrored batches: they must be readable, contiguous, and from no producer.
///
/// The topic's rules on batch size, keys and timestamps are not applied. The source cluster has already accepted these
/// records, and the rules may be newer than they are.
pub fn validate_mirrored_batches(
    mut bytes: Bytes,
    rules: &ProduceRules,
    budget: &mut ValidationBudget,
) -> Result<Vec<Batch>, BatchRejection> {
    let mut batches: Vec<Batch> = Vec::new();
    while batches.is_empty() || !bytes.is_empty() {
        let batch = Batch::take(&mut bytes).map_err(corrupt)?;
        let header = batch.header();
        let offset = header.base_offset;
        let first_offset = batches.first().map_or(offset, |first| first.header().base_offset);
        if header.producer.is_some() || header.is_transactional() || header.is_control() {
            return Err(invalid(format!("The mirrored batch at offset {offset} names a producer or a transaction.")));
        }
        let is_contiguous = batches.last().is_none_or(|previous| previous.header().end_offset() == offset);
        if header.last_offset_delta < 0 || !is_contiguous {
            return Err(invalid(format!("The mirrored batch at offset {offset} does not continue those before it.")));
        }
        if header.end_offset() - first_offset > MAX_MIRRORED_OFFSETS {
            return Err(invalid(format!(
                "The mirrored batches from offset {first_offset} span over {MAX_MIRRORED_OFFSETS} offsets."
            )));
        }
        check_records(&batch, rules, budget)?;
        batches.push(batch);
    }
    Ok(batches)
}

/// Checks that a batch's records match its header and have ascending offsets. Gaps are allowed, since compaction leaves
/// them.
fn check_records(batch: &Batch, rules: &ProduceRules, budget: &mut ValidationBudget) -> Result<(), BatchRejection> {
    let BatchHeader { base_offset, last_offset_delta, record_count, .. } = *batch.header();
    let reject = |problem| invalid(format!("The mirrored batch at offset {base_offset} {problem}."));
    let mut previous_delta = -1;
    let mut count = 0;
    for record in decompress(batch, rules, budget)?.iter() {
        let delta = record.map_err(|problem| reject(format!("is malformed: {problem}")))?.offset_delta;
        if delta <= previous_delta || delta > last_offset_delta {
            return Err(reject(format!("has the offset delta {delta} after {previous_delta}")));
        }
        previous_delta = delta;
        count += 1;
    }
    if count != record_count {
        return Err(reject(format!("claims {record_count} records and holds {count}")));
    }
    Ok(())
}
