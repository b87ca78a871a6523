//! Building a new record batch.

use bytes::BufMut;

use super::header::TRANSACTIONAL;
use super::{Batch, BatchHeader, BatchProducer, Codec, CompressionLevels, HEADER_BYTES, NO_TIMESTAMP};
use crate::{LeaderEpoch, Offset, PutExt};

/// Collects records, and encodes them as one [`Batch`] with base offset 0.
#[derive(Default)]
pub struct BatchBuilder {
    records: Vec<u8>,
    count: i32,
    base_timestamp: i64,
    max_timestamp: Option<i64>,
}

impl BatchBuilder {
    pub fn push(&mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>) -> &mut Self {
        self.push_with_headers(timestamp, key, value, &[])
    }

    pub fn push_with_headers(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&[u8], Option<&[u8]>)],
    ) -> &mut Self {
        if self.count == 0 {
            self.base_timestamp = timestamp;
        }
        // A record begins with its attributes byte, which is unused.
        let mut record = vec![0];
        record.put_varint(timestamp.wrapping_sub(self.base_timestamp));
        record.put_varint(self.count.into());
        put_field(&mut record, key);
        put_field(&mut record, value);
        record.put_varint(headers.len() as i64);
        for &(name, value) in headers {
            put_field(&mut record, Some(name));
            put_field(&mut record, value);
        }
        put_field(&mut self.records, Some(&record));
        self.count += 1;
        self.max_timestamp = self.max_timestamp.max(Some(timestamp));
        self
    }

    pub fn count(&self) -> i32 {
        self.count
    }

    /// The size of the batch so far, before compression.
    pub fn size(&self) -> usize {
        HEADER_BYTES + self.records.len()
    }

    /// Compresses the records into a batch, and leaves the builder empty.
    pub fn finish(&mut self, codec: Codec, producer: Option<BatchProducer>) -> Batch {
        self.records = codec.compress(std::mem::take(&mut self.records), CompressionLevels::default());
        self.finish_with(codec as i16, producer)
    }

    /// Like [`Self::finish`], but builds an uncompressed batch that belongs to `producer`'s transaction.
    pub fn finish_in_transaction(&mut self, producer: BatchProducer) -> Batch {
        self.finish_with(TRANSACTIONAL, Some(producer))
    }

    pub(super) fn finish_with(&mut self, attributes: i16, producer: Option<BatchProducer>) -> Batch {
        let Self { records, count, base_timestamp, max_timestamp } = std::mem::take(self);
        let header = BatchHeader {
            base_offset: Offset(0),
            size: HEADER_BYTES,
            leader_epoch: LeaderEpoch(-1),
            checksum: 0,
            attributes,
            last_offset_delta: count - 1,
            base_timestamp,
            max_timestamp: max_timestamp.unwrap_or(NO_TIMESTAMP),
            producer,
            record_count: count,
        };
        Batch::with_checksum(header, records.into())
    }
}

/// Writes a varint length, which is -1 for null, and then the bytes.
fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    out.put_varint(field.map_or(-1, |bytes| bytes.len() as i64));
    out.put_slice(field.unwrap_or_default());
}
