//! What a partition remembers of each idempotent producer, so that a retried batch is written only once.

use std::collections::{BTreeMap, VecDeque};

use bytes::BufMut;
use floodmark_wire::records::{BatchHeader, Sequenced, checksum};
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, Offset, ProducerEpoch, ProducerId};

pub(crate) const SNAPSHOT_EXTENSION: &str = "snapshot";
/// A producer has at most this many batches in flight, and may retry any of them.
const REMEMBERED_BATCHES: usize = 5;
const SNAPSHOT_VERSION: i16 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Producers(BTreeMap<ProducerId, Producer>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Producer {
    epoch: ProducerEpoch,
    /// Oldest first.
    batches: VecDeque<Remembered>,
    last_write_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Remembered {
    last_sequence: i32,
    written: Written,
}

/// Where and when a batch went into the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub base_offset: Offset,
    pub end_offset: Offset,
    pub max_timestamp: i64,
}

impl From<&BatchHeader> for Written {
    fn from(header: &BatchHeader) -> Self {
        Self { base_offset: header.base_offset, end_offset: header.end_offset(), max_timestamp: header.max_timestamp }
    }
}

/// How a batch stands to its producer's earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequence {
    Next,
    /// Nothing is known of this producer, so any sequence could be its next (KIP-360).
    Unknown,
    Duplicate(Written),
}

impl Producers {
    /// A producer whose last write was before `expired_before_ms` counts as unknown.
    pub fn check(&self, header: &BatchHeader, expired_before_ms: i64) -> Result<Sequence, ApiError> {
        let Some(batch) = header.producer else { return Ok(Sequence::Next) };
        let Some(known) = self.0.get(&batch.id).filter(|known| known.last_write_ms >= expired_before_ms) else {
            return Ok(Sequence::Unknown);
        };
        let Sequenced { id, epoch, base_sequence } = batch;
        if epoch < known.epoch {
            let problem = format!("Producer {id} sent epoch {epoch}, and epoch {} has written here.", known.epoch);
            return Err(ApiError::new(ErrorCode::InvalidProducerEpoch, problem));
        }
        let mut earlier = known.batches.iter().filter(|_| epoch == known.epoch);
        let last_sequence = batch.sequence_after(header.last_offset_delta);
        let is_same = |old: &&Remembered| old.last_sequence == last_sequence && old.delta() == header.last_offset_delta;
        if let Some(original) = earlier.clone().find(is_same) {
            return Ok(Sequence::Duplicate(original.written));
        }
        let expected = earlier.next_back().map_or(0, |last| last.last_sequence.wrapping_add(1) & i32::MAX);
        if base_sequence != expected {
            let problem =
                format!("Producer {id} sent sequence {base_sequence} in epoch {epoch}, and {expected} is next.");
            return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
        }
        Ok(Sequence::Next)
    }

    /// Takes note of a batch that is in the log, without judging it.
    pub fn observe(&mut self, header: &BatchHeader, now_ms: i64) {
        if let Some(batch) = header.producer {
            let last_sequence = batch.sequence_after(header.last_offset_delta);
            self.remember(batch.id, batch.epoch, Remembered { last_sequence, written: header.into() }, now_ms);
        }
    }

    fn remember(&mut self, id: ProducerId, epoch: ProducerEpoch, batch: Remembered, now_ms: i64) {
        let producer = self.0.entry(id).or_default();
        if producer.epoch != epoch {
            producer.batches.clear();
        } else if producer.batches.len() == REMEMBERED_BATCHES {
            producer.batches.pop_front();
        }
        producer.batches.push_back(batch);
        (producer.epoch, producer.last_write_ms) = (epoch, now_ms);
    }

    pub fn expire(&mut self, before_ms: i64) {
        self.0.retain(|_, producer| producer.last_write_ms >= before_ms);
    }

    /// Where each remembered batch begins.
    pub fn retriable_batches(&self) -> impl Iterator<Item = Offset> {
        self.0.values().flat_map(|producer| &producer.batches).map(|batch| batch.written.base_offset)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Kafka's snapshot format. Kafka writes one entry for a producer; here each remembered batch has one.
    pub fn encode(&self) -> Vec<u8> {
        let mut entries = Vec::new();
        entries.put_i32(self.0.values().map(|producer| producer.batches.len() as i32).sum());
        for (id, producer) in &self.0 {
            for batch in &producer.batches {
                entries.put_i64(id.0);
                entries.put_i16(producer.epoch.0);
                entries.put_i32(batch.last_sequence);
                entries.put_i64(batch.written.end_offset.0 - 1);
                entries.put_i32(batch.delta());
                entries.put_i64(batch.written.max_timestamp);
                // No coordinator epoch and no open transaction.
                entries.put_i32(-1);
                entries.put_i64(-1);
            }
        }
        [&SNAPSHOT_VERSION.to_be_bytes()[..], &checksum(&entries).to_be_bytes(), &entries].concat()
    }

    /// Every producer counts as having written at `now_ms`: a client's timestamps say nothing of when it was here.
    pub fn decode(snapshot: &[u8], now_ms: i64) -> Result<Self, Malformed> {
        let mut cursor = Cursor(snapshot);
        if cursor.i16()? != SNAPSHOT_VERSION || cursor.i32()? as u32 != checksum(cursor.0) {
            return Err(Malformed::new("its version or checksum is wrong"));
        }
        let mut producers = Self::default();
        for _ in 0..cursor.i32()? {
            let (id, epoch, last_sequence) = (ProducerId(cursor.i64()?), ProducerEpoch(cursor.i16()?), cursor.i32()?);
            let (last_offset, delta, max_timestamp) = (Offset(cursor.i64()?), i64::from(cursor.i32()?), cursor.i64()?);
            let _transaction = (cursor.i32()?, cursor.i64()?);
            let written = Written { base_offset: last_offset + -delta, end_offset: last_offset + 1, max_timestamp };
            producers.remember(id, epoch, Remembered { last_sequence, written }, now_ms);
        }
        cursor.finish().map(|()| producers)
    }
}

impl Remembered {
    fn delta(&self) -> i32 {
        (self.written.end_offset - self.written.base_offset - 1) as i32
    }
}
