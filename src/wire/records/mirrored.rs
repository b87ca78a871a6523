//! Batches that a mirror copies from another cluster, which keep their offsets.
//!
//! They travel in a Produce request, so that ACLs and quotas hold for them as for any write. The first one's base offset
//! is where the writer expects the log to end.

use bytes::Bytes;

use super::header::TRANSACTIONAL;
use super::validate::{corrupt, decompress, invalid};
use super::{Batch, BatchHeader, BatchRejection, ProduceRules, ValidationBudget};

/// Marks a partition's records as copies. Its value is the 16 bytes of the source topic's id.
pub const MIRRORED_BATCHES_TAG: i32 = 10_000;
/// The most offsets in one append. A segment can span no more, and a few empty batches must not make many.
pub const MAX_MIRRORED_OFFSETS: i64 = 1 << 31;

impl Batch {
    /// The same records at the same offsets, from no producer and in no transaction.
    pub fn without_producer(self) -> Self {
        let old = *self.header();
        let header = BatchHeader { attributes: old.attributes & !TRANSACTIONAL, producer: None, ..old };
        if header == old { self } else { Self::with_checksum(header, self.parts()[1].clone()) }
    }
}

/// The source has accepted these records, so they need only be readable: the topic's other rules may be newer than they are.
pub fn validate_mirrored_batches(
    mut bytes: Bytes,
    rules: &ProduceRules,
    allowance: &mut ValidationBudget,
) -> Result<Vec<Batch>, BatchRejection> {
    let mut batches: Vec<Batch> = Vec::new();
    while batches.is_empty() || !bytes.is_empty() {
        let batch = Batch::take(&mut bytes).map_err(corrupt)?;
        let (header, at) = (batch.header(), batch.header().base_offset);
        let first = batches.first().map_or(at, |first| first.header().base_offset);
        if header.producer.is_some() || header.is_transactional() || header.is_control() {
            return Err(invalid(format!("The copy at offset {at} names a producer or a transaction.")));
        }
        if header.last_offset_delta < 0 || batches.last().is_some_and(|last| last.header().end_offset() != at) {
            return Err(invalid(format!("The copy at offset {at} does not continue those before it.")));
        }
        if header.end_offset() - first > MAX_MIRRORED_OFFSETS {
            return Err(invalid(format!("The copies from offset {first} span over {MAX_MIRRORED_OFFSETS} offsets.")));
        }
        check_records(&batch, rules, allowance)?;
        batches.push(batch);
    }
    Ok(batches)
}

/// Compaction may have left gaps between them.
fn check_records(batch: &Batch, rules: &ProduceRules, allowance: &mut ValidationBudget) -> Result<(), BatchRejection> {
    let (BatchHeader { base_offset, last_offset_delta, record_count, .. }, mut last) = (*batch.header(), -1);
    let (refusal, mut count) = (|problem| invalid(format!("The copy at offset {base_offset} {problem}.")), 0);
    for record in decompress(batch, rules, allowance)?.iter() {
        let delta = record.map_err(|problem| refusal(format!("is malformed: {problem}")))?.offset_delta;
        if delta <= last || delta > last_offset_delta {
            return Err(refusal(format!("has the offset delta {delta} after {last}")));
        }
        (last, count) = (delta, count + 1);
    }
    if count == record_count {
        Ok(())
    } else {
        Err(refusal(format!("claims {record_count} records and holds {count}")))
    }
}
