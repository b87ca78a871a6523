//! The fixed-size header of a batch.

use bytes::BufMut;

use super::Codec;
use crate::{Cursor, LeaderEpoch, Malformed, Offset, ProducerEpoch, ProducerId, ProducerIdAndEpoch};

pub const HEADER_BYTES: usize = 61;
/// The position from which the checksum covers the batch. The base offset and leader epoch lie before it.
pub(super) const CHECKSUMMED_FROM: usize = 21;
pub(super) const MAGIC_POSITION: usize = 16;
pub(super) const MAGIC: i8 = 2;
/// The size of the base offset and length fields, which the length field does not count.
const LOG_OVERHEAD_BYTES: usize = 12;

// The bits of a batch's attributes.
pub(super) const CODEC_MASK: i16 = 0x07;
pub(super) const LOG_APPEND_TIME: i16 = 0x08;
pub(super) const TRANSACTIONAL: i16 = 0x10;
pub(super) const CONTROL: i16 = 0x20;

/// The parsed header of a record batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// The size of the whole batch in bytes, including this header.
    pub size: usize,
    pub leader_epoch: LeaderEpoch,
    pub checksum: u32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    /// `None` unless the producer is idempotent or transactional.
    pub producer: Option<BatchProducer>,
    pub record_count: i32,
}

/// The producer of an idempotent batch, and the sequence number of the batch's first record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchProducer {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    pub base_sequence: i32,
}

impl BatchProducer {
    /// Names the producer of a batch that a broker writes on its behalf, such as a marker. Such a batch has no sequence
    /// number.
    pub fn without_sequence(ProducerIdAndEpoch { id, epoch }: ProducerIdAndEpoch) -> Self {
        Self { id, epoch, base_sequence: -1 }
    }

    pub fn has_sequence(&self) -> bool {
        self.base_sequence >= 0
    }

    pub fn id_and_epoch(&self) -> ProducerIdAndEpoch {
        ProducerIdAndEpoch { id: self.id, epoch: self.epoch }
    }

    /// Returns the sequence number that is `records` after the base sequence. Sequences wrap from `i32::MAX` to 0.
    pub fn sequence_after(&self, records: i32) -> i32 {
        self.base_sequence.wrapping_add(records) & i32::MAX
    }
}

impl BatchHeader {
    /// Reads the header at the start of `bytes`, which need not hold the rest of the batch.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut cursor = Cursor(bytes);
        let base_offset = cursor.i64()?;
        let length = cursor.i32()?;
        let leader_epoch = cursor.i32()?;
        let magic = cursor.i8()?;
        if magic != MAGIC {
            return Err(Malformed::new(format!("a batch has the format {magic}, and only {MAGIC} is supported")));
        }
        let size = usize::try_from(length).map_or(0, |length| length + LOG_OVERHEAD_BYTES);
        if size < HEADER_BYTES {
            return Err(Malformed::new(format!("a batch has the length {length}, too short for its header")));
        }
        let checksum = cursor.i32()? as u32;
        let attributes = cursor.i16()?;
        let last_offset_delta = cursor.i32()?;
        let base_timestamp = cursor.i64()?;
        let max_timestamp = cursor.i64()?;
        let producer_id = cursor.i64()?;
        let epoch = ProducerEpoch(cursor.i16()?);
        let base_sequence = cursor.i32()?;
        Ok(Self {
            base_offset: Offset(base_offset),
            size,
            leader_epoch: LeaderEpoch(leader_epoch),
            checksum,
            attributes,
            last_offset_delta,
            base_timestamp,
            max_timestamp,
            producer: ProducerId::from_wire(producer_id).map(|id| BatchProducer { id, epoch, base_sequence }),
            record_count: cursor.i32()?,
        })
    }

    pub fn encode(&self) -> [u8; HEADER_BYTES] {
        let mut encoded = [0; HEADER_BYTES];
        let mut out = &mut encoded[..];
        out.put_i64(self.base_offset.0);
        out.put_i32((self.size - LOG_OVERHEAD_BYTES) as i32);
        out.put_i32(self.leader_epoch.0);
        out.put_i8(MAGIC);
        out.put_u32(self.checksum);
        out.put_i16(self.attributes);
        out.put_i32(self.last_offset_delta);
        out.put_i64(self.base_timestamp);
        out.put_i64(self.max_timestamp);
        out.put_i64(self.producer.map_or(-1, |producer| producer.id.0));
        out.put_i16(self.producer.map_or(-1, |producer| producer.epoch.0));
        out.put_i32(self.producer.map_or(-1, |producer| producer.base_sequence));
        out.put_i32(self.record_count);
        encoded
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + self.last_offset_delta.into()
    }

    /// The offset just after the batch's last offset.
    pub fn end_offset(&self) -> Offset {
        self.last_offset() + 1
    }

    pub fn codec(&self) -> Result<Codec, Malformed> {
        Codec::from_id(self.attributes & CODEC_MASK)
    }

    /// Whether the batch has no records. Compaction leaves such a batch where it has removed every record.
    pub fn is_empty(&self) -> bool {
        self.record_count == 0
    }

    /// Whether every record's timestamp is `max_timestamp`, regardless of the record's own timestamp field.
    pub fn has_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    /// The batch's producer, if the batch is part of a transaction or ends one.
    pub fn transactional_producer(&self) -> Option<ProducerIdAndEpoch> {
        self.producer.filter(|_| self.is_transactional()).map(|producer| producer.id_and_epoch())
    }

    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }
}
