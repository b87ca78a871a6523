//! What a partition remembers of each idempotent producer, so that a retried batch is written only once, and of the
//! transaction that it has open.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::BufMut;
use floodmark_wire::records::{BatchHeader, BatchProducer, NO_TIMESTAMP, TransactionMarker, checksum};
use floodmark_wire::{
    ApiError, Cursor, ErrorCode, LeaderEpoch, Malformed, Offset, ProducerEpoch, ProducerId, ProducerIdAndEpoch,
};

pub(crate) const SNAPSHOT_EXTENSION: &str = "snapshot";
/// A producer has at most this many batches in flight, and may retry any of them.
const BATCHES_TO_RETAIN: usize = 5;
const SNAPSHOT_VERSION: i16 = 1;
/// What a producer with one remembered batch takes in a snapshot.
const SNAPSHOT_BYTES_PER_PRODUCER: usize = 54;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProducerStates {
    by_id: BTreeMap<ProducerId, ProducerState>,
    /// Where each open transaction begins.
    open_transactions: BTreeSet<Offset>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProducerState {
    pub epoch: ProducerEpoch,
    /// That of its last marker.
    pub coordinator_epoch: Option<LeaderEpoch>,
    /// The first offset of its open transaction.
    pub transaction_first_offset: Option<Offset>,
    pub last_timestamp: i64,
    /// Oldest first.
    batches: VecDeque<BatchMetadata>,
    last_write_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct BatchMetadata {
    last_sequence: i32,
    appended: AppendInfo,
}

/// Where and when a batch went into the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AppendInfo {
    pub base_offset: Offset,
    pub end_offset: Offset,
    pub max_timestamp: i64,
}

impl From<&BatchHeader> for AppendInfo {
    fn from(header: &BatchHeader) -> Self {
        Self { base_offset: header.base_offset, end_offset: header.end_offset(), max_timestamp: header.max_timestamp }
    }
}

/// How a batch stands to its producer's earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceCheck {
    Next,
    /// Nothing is known of this producer, so any sequence could be its next (KIP-360).
    UnknownProducer,
    Duplicate(AppendInfo),
}

impl ProducerStates {
    /// A producer whose last write was before `expired_before_ms` counts as unknown.
    pub fn check_sequence(&self, header: &BatchHeader, expired_before_ms: i64) -> Result<SequenceCheck, ApiError> {
        let Some(batch) = header.producer else { return Ok(SequenceCheck::Next) };
        let Some(known) = self.get(batch.id).filter(|known| !known.has_expired(expired_before_ms)) else {
            return Ok(SequenceCheck::UnknownProducer);
        };
        let BatchProducer { id, epoch, base_sequence } = batch;
        if epoch < known.epoch {
            let problem = format!("Producer {id} sent epoch {epoch}, and epoch {} has written here.", known.epoch);
            return Err(ApiError::new(ErrorCode::InvalidProducerEpoch, problem));
        }
        if !batch.has_sequence() {
            return Ok(SequenceCheck::Next);
        }
        let mut earlier = known.batches.iter().filter(|_| epoch == known.epoch);
        let last_sequence = batch.sequence_after(header.last_offset_delta);
        let is_same = |old: &&BatchMetadata| {
            old.last_sequence == last_sequence && old.last_offset_delta() == header.last_offset_delta
        };
        if let Some(original) = earlier.clone().find(is_same) {
            return Ok(SequenceCheck::Duplicate(original.appended));
        }
        let expected = earlier.next_back().map_or(0, |last| last.last_sequence.wrapping_add(1) & i32::MAX);
        if base_sequence != expected {
            let problem =
                format!("Producer {id} sent sequence {base_sequence} in epoch {epoch}, and {expected} is next.");
            return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
        }
        Ok(SequenceCheck::Next)
    }

    /// Takes note of a batch that is in the log, without judging it. If it is a marker that ends a transaction, returns
    /// where that began.
    pub fn track_batch(
        &mut self,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
        now_ms: i64,
    ) -> Option<Offset> {
        let batch = header.producer?;
        let last_sequence = batch.sequence_after(header.last_offset_delta);
        let remembered = batch.has_sequence().then(|| BatchMetadata { last_sequence, appended: header.into() });
        let producer = self.by_id.entry(batch.id).or_default();
        producer.record_write(batch.epoch, remembered, header.max_timestamp, now_ms);
        if let Some(marker) = marker {
            producer.coordinator_epoch = Some(marker.coordinator_epoch);
            return producer.transaction_first_offset.take().filter(|first| self.open_transactions.remove(first));
        }
        if header.is_transactional() && !header.is_control() && producer.transaction_first_offset.is_none() {
            self.open_transactions.insert(*producer.transaction_first_offset.insert(header.base_offset));
        }
        None
    }

    pub fn would_open_transaction(&self, header: &BatchHeader) -> bool {
        header
            .transactional_producer()
            .is_some_and(|life| self.get(life.id).is_none_or(|known| known.transaction_first_offset.is_none()))
    }

    pub fn get(&self, id: ProducerId) -> Option<&ProducerState> {
        self.by_id.get(&id)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (ProducerId, &ProducerState)> {
        self.by_id.iter().map(|(&id, producer)| (id, producer))
    }

    pub fn first_open_transaction_offset(&self) -> Option<Offset> {
        self.open_transactions.first().copied()
    }

    /// For a snapshot from a part of the log that is deleted or compacted, after which a marker may be missing. A
    /// transaction that still has records in the log opens again with the first of them.
    pub fn clear_open_transactions(&mut self) {
        self.open_transactions.clear();
        self.by_id.values_mut().for_each(|producer| producer.transaction_first_offset = None);
    }

    /// The producers that remember a batch from before `offset`, each with those batches alone and no transaction.
    pub fn state_before(&self, offset: Offset) -> Self {
        let mut earlier = self.clone();
        earlier.clear_open_transactions();
        for producer in earlier.by_id.values_mut() {
            producer.batches.retain(|batch| batch.appended.end_offset <= offset);
        }
        earlier.by_id.retain(|_, producer| !producer.batches.is_empty());
        earlier
    }

    pub fn expire(&mut self, before_ms: i64) {
        self.by_id.retain(|_, producer| !producer.has_expired(before_ms));
    }

    /// Forgets the producers that have been idle longest, once there are a quarter more than `most`.
    ///
    /// A leader admits no more than `most`, so it has expired those already. A follower that copies an old log, or a
    /// recovery that replays one, meets them all within moments, and cannot go by the clock.
    pub fn evict_excess(&mut self, most: usize) {
        let closed = self.by_id.len().saturating_sub(self.open_transactions.len());
        if closed <= most.saturating_add(most / 4) {
            return;
        }
        let closed_producers = self.by_id.iter().filter(|(_, producer)| producer.transaction_first_offset.is_none());
        let mut by_age = Vec::from_iter(closed_producers.map(|(&id, producer)| (producer.recency(), id)));
        by_age.sort_unstable();
        for (_, id) in by_age.iter().rev().skip(most) {
            self.by_id.remove(id);
        }
    }

    /// A snapshot takes at least this much.
    pub fn min_snapshot_bytes(&self) -> usize {
        self.by_id.len() * SNAPSHOT_BYTES_PER_PRODUCER
    }

    /// Where each remembered batch begins.
    pub fn retriable_batches(&self) -> impl Iterator<Item = Offset> {
        self.by_id.values().flat_map(|producer| &producer.batches).map(|batch| batch.appended.base_offset)
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Kafka's snapshot format. Kafka writes one entry for a producer; here each remembered batch has one.
    /// After the entries, where Kafka's tools stop reading, comes the time of each producer's last write.
    pub fn encode(&self) -> Vec<u8> {
        let mut entries = Vec::new();
        entries.put_i32(self.by_id.values().map(|producer| producer.batches.len().max(1) as i32).sum());
        for (id, producer) in &self.by_id {
            for batch in producer.batches.iter().map(Some).chain(producer.batches.is_empty().then_some(None)) {
                entries.put_i64(id.0);
                entries.put_i16(producer.epoch.0);
                entries.put_i32(batch.map_or(-1, |batch| batch.last_sequence));
                entries.put_i64(batch.map_or(-1, |batch| batch.appended.end_offset.0 - 1));
                entries.put_i32(batch.map_or(0, BatchMetadata::last_offset_delta));
                entries.put_i64(batch.map_or(producer.last_timestamp, |batch| batch.appended.max_timestamp));
                entries.put_i32(LeaderEpoch::to_wire(producer.coordinator_epoch));
                entries.put_i64(Offset::to_wire(producer.transaction_first_offset));
            }
        }
        for producer in self.by_id.values() {
            entries.put_i64(producer.last_write_ms);
        }
        [&SNAPSHOT_VERSION.to_be_bytes()[..], &checksum(&entries).to_be_bytes(), &entries].concat()
    }

    /// In a snapshot of format 1, which lacks the times, every producer counts as having written at `now_ms`. A
    /// client's timestamps say nothing of when it was here.
    pub fn decode(snapshot: &[u8], now_ms: i64) -> Result<Self, Malformed> {
        let mut cursor = Cursor(snapshot);
        if cursor.i16()? != SNAPSHOT_VERSION || cursor.i32()? as u32 != checksum(cursor.0) {
            return Err(Malformed::new("its version or checksum is wrong"));
        }
        let mut all = BTreeMap::<_, ProducerState>::new();
        for _ in 0..cursor.i32()? {
            let (life, last_sequence) = (ProducerIdAndEpoch::new(cursor.i64()?, cursor.i16()?), cursor.i32()?);
            let (last_offset, delta, max_timestamp) = (Offset(cursor.i64()?), i64::from(cursor.i32()?), cursor.i64()?);
            let written = AppendInfo { base_offset: last_offset + -delta, end_offset: last_offset + 1, max_timestamp };
            let (producer, batch) =
                (all.entry(life.id).or_default(), BatchMetadata { last_sequence, appended: written });
            producer.record_write(life.epoch, (last_sequence >= 0).then_some(batch), max_timestamp, now_ms);
            producer.coordinator_epoch = LeaderEpoch::from_wire(cursor.i32()?);
            producer.transaction_first_offset = Offset::from_wire(cursor.i64()?);
        }
        if cursor.remaining() > 0 {
            for producer in all.values_mut() {
                producer.last_write_ms = cursor.i64()?.min(now_ms);
            }
        }
        let open = all.values().filter_map(|producer| producer.transaction_first_offset).collect();
        cursor.finish().map(|()| Self { by_id: all, open_transactions: open })
    }
}

impl ProducerState {
    pub fn last_sequence(&self) -> Option<i32> {
        self.batches.back().map(|last| last.last_sequence)
    }

    fn record_write(&mut self, epoch: ProducerEpoch, batch: Option<BatchMetadata>, timestamp: i64, now_ms: i64) {
        if self.epoch != epoch {
            self.batches.clear();
        } else if batch.is_some() && self.batches.len() == BATCHES_TO_RETAIN {
            self.batches.pop_front();
        }
        self.batches.extend(batch);
        (self.epoch, self.last_timestamp, self.last_write_ms) = (epoch, timestamp.max(NO_TIMESTAMP), now_ms);
    }

    /// Orders producers by their last write, also within one millisecond.
    fn recency(&self) -> (i64, Option<Offset>) {
        (self.last_write_ms, self.batches.back().map(|last| last.appended.end_offset))
    }

    fn has_expired(&self, before_ms: i64) -> bool {
        self.last_write_ms < before_ms && self.transaction_first_offset.is_none()
    }
}

impl BatchMetadata {
    fn last_offset_delta(&self) -> i32 {
        (self.appended.end_offset - self.appended.base_offset - 1) as i32
    }
}
