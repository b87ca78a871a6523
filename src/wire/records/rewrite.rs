//! Rewriting batches, for compaction and recompression. Every record that is kept keeps its bytes and its offset.

use std::ops::Range;

use bytes::Bytes;

use super::header::{CODEC_MASK, TRANSACTIONAL};
use super::{Batch, BatchHeader, Codec, CompressionLevels, HEADER_BYTES, NO_TIMESTAMP, Record, RecordReader};
use crate::{LeaderEpoch, Malformed, Offset};

impl Batch {
    /// Builds a batch that covers `offsets` but has no records. The range must hold from 1 to 2^31 offsets.
    pub fn empty(offsets: Range<Offset>, leader_epoch: LeaderEpoch) -> Self {
        let header = BatchHeader {
            base_offset: offsets.start,
            size: HEADER_BYTES,
            leader_epoch,
            checksum: 0,
            attributes: 0,
            last_offset_delta: (offsets.end - offsets.start - 1) as i32,
            base_timestamp: NO_TIMESTAMP,
            max_timestamp: NO_TIMESTAMP,
            producer: None,
            record_count: 0,
        };
        Self::with_checksum(header, Bytes::new())
    }

    /// Removes the records for which `keep` returns false. The batch keeps its offset range and its producer, and also
    /// its codec unless no record is left.
    pub fn retain(
        self,
        max_bytes: usize,
        levels: CompressionLevels,
        mut keep: impl FnMut(&Record<'_>) -> bool,
    ) -> Result<Self, Malformed> {
        let old = *self.header();
        let mut body = Vec::new();
        let mut header = BatchHeader { record_count: 0, max_timestamp: NO_TIMESTAMP, ..old };
        for record in self.records(max_bytes)?.iter() {
            let record = record?;
            if keep(&record) {
                body.extend_from_slice(record.encoded);
                header.record_count += 1;
                header.max_timestamp = header.max_timestamp.max(record.timestamp);
            }
        }
        Ok(match header.record_count {
            count if count == old.record_count => self,
            0 => Self::compressed(header, body, Codec::None, levels),
            _ => Self::compressed(header, body, old.codec()?, levels),
        })
    }

    /// Clears the transactional flag, so that the batch no longer needs a marker.
    pub fn into_non_transactional(self) -> Self {
        let header = BatchHeader { attributes: self.header().attributes & !TRANSACTIONAL, ..*self.header() };
        Self::with_checksum(header, self.parts()[1].clone())
    }

    pub(super) fn recompressed(
        header: BatchHeader,
        records: RecordReader,
        codec: Codec,
        levels: CompressionLevels,
    ) -> Self {
        Self::compressed(header, records.bytes.into(), codec, levels)
    }

    fn compressed(header: BatchHeader, records: Vec<u8>, codec: Codec, levels: CompressionLevels) -> Self {
        let attributes = header.attributes & !CODEC_MASK | codec as i16;
        Self::with_checksum(BatchHeader { attributes, ..header }, codec.compress(records, levels).into())
    }
}
