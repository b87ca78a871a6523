//! A batch whose records can be picked out by offset without parsing it again.

use std::ops::Range;

use bytes::Bytes;

use super::header::CODEC_MASK;
use super::{Batch, BatchHeader, RecordReader};
use crate::{Malformed, Offset};

/// The uncompressed records of one batch, with the position of each.
#[derive(Clone)]
pub struct IndexedBatch {
    header: BatchHeader,
    records: Bytes,
    /// Each record's offset delta, and where it begins in `records`.
    positions: Vec<(i32, u32)>,
}

impl IndexedBatch {
    /// `reader` has the records of the batch with this `header`.
    pub fn new(header: BatchHeader, reader: &RecordReader) -> Result<Self, Malformed> {
        let mut positions = Vec::new();
        let mut position = 0;
        for record in reader.iter() {
            let record = record?;
            positions.push((record.offset_delta, u32::try_from(position).map_err(Malformed::from_error)?));
            position += record.encoded.len();
        }
        Ok(Self { header, records: reader.bytes.clone(), positions })
    }

    /// The size of the uncompressed records.
    pub fn records_size(&self) -> usize {
        self.records.len()
    }

    /// An uncompressed batch with only the records in `ranges`, which are sorted. As after compaction, it keeps its
    /// offset range and its producer.
    pub fn subset(&self, ranges: impl Iterator<Item = Range<Offset>>) -> Batch {
        let count_before = |offset: Offset| {
            let wanted_delta = offset - self.header.base_offset;
            self.positions.partition_point(|&(delta, _)| i64::from(delta) < wanted_delta)
        };
        let position_of =
            |index| self.positions.get(index).map_or(self.records.len(), |&(_, at): &(_, u32)| at as usize);
        let attributes = self.header.attributes & !CODEC_MASK;
        let mut header = BatchHeader { attributes, record_count: 0, ..self.header };
        let mut body = Vec::new();
        for range in ranges {
            let first = count_before(range.start);
            let end = count_before(range.end).max(first);
            body.extend_from_slice(&self.records[position_of(first)..position_of(end)]);
            header.record_count += (end - first) as i32;
        }
        Batch::with_checksum(header, body.into())
    }
}
