//! A partition's producer state, like Kafka's `ProducerStateManager`. For each idempotent producer it holds the last
//! few batches, so that a retried batch is written only once, and the open transaction, if any.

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
/// The size in a snapshot of a producer with one retained batch.
const SNAPSHOT_BYTES_PER_PRODUCER: usize = 54;

/// The state of every producer that a partition remembers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProducerStates {
    by_id: BTreeMap<ProducerId, ProducerState>,
    /// The first offset of each open transaction.
    open_transactions: BTreeSet<Offset>,
}

/// What a partition remembers of one producer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProducerState {
    pub epoch: ProducerEpoch,
    /// The coordinator epoch in the producer's last transaction marker.
    pub coordinator_epoch: Option<LeaderEpoch>,
    /// The first offset of the producer's open transaction.
    pub transaction_first_offset: Option<Offset>,
    pub last_timestamp: i64,
    /// The producer's last batches in its current epoch, oldest first.
    batches: VecDeque<BatchMetadata>,
    /// When the producer last wrote, by this broker's clock. Expiration goes by this, not by the client's timestamps.
    last_write_ms: i64,
}

/// What is needed to recognize a retry of a batch, and to repeat the original response.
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

/// How an acceptable batch relates to its producer's earlier batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceCheck {
    /// The batch is next in sequence, or has no sequence number.
    Next,
    /// Nothing is known of this producer, so any sequence could be its next (KIP-360).
    UnknownProducer,
    /// The batch is a retry of one that is already in the log.
    Duplicate(AppendInfo),
}

impl ProducerStates {
    /// Fails if the batch has a stale producer epoch or is out of sequence. A producer whose last write was before
    /// `expired_before_ms` counts as unknown, unless it has an open transaction.
    pub fn check_sequence(&self, header: &BatchHeader, expired_before_ms: i64) -> Result<SequenceCheck, ApiError> {
        let Some(batch) = header.producer else { return Ok(SequenceCheck::Next) };
        let Some(known) = self.get(batch.id).filter(|known| !known.has_expired(expired_before_ms)) else {
            return Ok(SequenceCheck::UnknownProducer);
        };
        let BatchProducer { id, epoch, base_sequence } = batch;
        if epoch < known.epoch {
            let problem = format!(
                "Producer {id} sent epoch {epoch}, but has already written to this partition with epoch {}.",
                known.epoch
            );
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
                format!("Producer {id} sent sequence {base_sequence} in epoch {epoch}, but {expected} was expected.");
            return Err(ApiError::new(ErrorCode::OutOfOrderSequenceNumber, problem));
        }
        Ok(SequenceCheck::Next)
    }

    /// Updates the state with a batch that is in the log, without validating it. If the batch is a marker that ends a
    /// transaction, returns that transaction's first offset.
    pub fn track_batch(
        &mut self,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
        now_ms: i64,
    ) -> Option<Offset> {
        let batch = header.producer?;
        let last_sequence = batch.sequence_after(header.last_offset_delta);
        let metadata = batch.has_sequence().then(|| BatchMetadata { last_sequence, appended: header.into() });
        let producer = self.by_id.entry(batch.id).or_default();
        producer.record_write(batch.epoch, metadata, header.max_timestamp, now_ms);
        if let Some(marker) = marker {
            producer.coordinator_epoch = Some(marker.coordinator_epoch);
            let first_offset = producer.transaction_first_offset.take()?;
            let was_open = self.open_transactions.remove(&first_offset);
            return was_open.then_some(first_offset);
        }
        if header.is_transactional() && !header.is_control() && producer.transaction_first_offset.is_none() {
            producer.transaction_first_offset = Some(header.base_offset);
            self.open_transactions.insert(header.base_offset);
        }
        None
    }

    pub fn would_open_transaction(&self, header: &BatchHeader) -> bool {
        header
            .transactional_producer()
            .is_some_and(|producer| self.get(producer.id).is_none_or(|known| known.transaction_first_offset.is_none()))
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

    /// Forgets all open transactions. Use this on a snapshot from a deleted or compacted part of the log, because the
    /// markers that would end them may be gone. A transaction that still has records in the log opens again with the
    /// first of them.
    pub fn clear_open_transactions(&mut self) {
        self.open_transactions.clear();
        for producer in self.by_id.values_mut() {
            producer.transaction_first_offset = None;
        }
    }

    /// Approximates the state at `offset`: the producers that retain a batch from before it, each with only those
    /// batches and no open transaction.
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

    /// Forgets the longest-idle producers down to `max_producers`, once there are a quarter more than that. Producers
    /// with an open transaction stay, and are not counted.
    ///
    /// A leader admits no more than `max_producers`, so it had already expired the others. But a follower that copies
    /// an old log, or a recovery that replays one, meets them all within moments, and cannot expire them by time.
    pub fn evict_excess(&mut self, max_producers: usize) {
        let evictable_count = self.by_id.len().saturating_sub(self.open_transactions.len());
        if evictable_count <= max_producers.saturating_add(max_producers / 4) {
            return;
        }
        let evictable = self.by_id.iter().filter(|(_, producer)| producer.transaction_first_offset.is_none());
        let mut by_age = Vec::from_iter(evictable.map(|(&id, producer)| (producer.recency(), id)));
        by_age.sort_unstable();
        for (_, id) in by_age.iter().rev().skip(max_producers) {
            self.by_id.remove(id);
        }
    }

    /// A lower bound on the size of a snapshot.
    pub fn min_snapshot_bytes(&self) -> usize {
        self.by_id.len() * SNAPSHOT_BYTES_PER_PRODUCER
    }

    /// The base offset of each batch that a producer may still retry.
    pub fn retriable_batches(&self) -> impl Iterator<Item = Offset> {
        self.by_id.values().flat_map(|producer| &producer.batches).map(|batch| batch.appended.base_offset)
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Encodes a snapshot in Kafka's format. Kafka writes one entry for each producer, whereas this writes one for each
    /// retained batch. The time of each producer's last write follows the entries, where Kafka's tools stop reading.
    pub fn encode(&self) -> Vec<u8> {
        let mut entries = Vec::new();
        entries.put_i32(self.by_id.values().map(|producer| producer.batches.len().max(1) as i32).sum());
        for (id, producer) in &self.by_id {
            // A producer with no retained batch still gets one entry, for its epoch and its transaction.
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

    /// Decodes a snapshot. Format 1 lacks the times of the last writes, so there every producer counts as having
    /// written at `now_ms`. The batches' timestamps cannot stand in, because clients choose them freely.
    pub fn decode(snapshot: &[u8], now_ms: i64) -> Result<Self, Malformed> {
        let mut cursor = Cursor(snapshot);
        if cursor.i16()? != SNAPSHOT_VERSION || cursor.i32()? as u32 != checksum(cursor.0) {
            return Err(Malformed::new("its version or checksum is wrong"));
        }
        let mut by_id = BTreeMap::<_, ProducerState>::new();
        for _ in 0..cursor.i32()? {
            let id_and_epoch = ProducerIdAndEpoch::new(cursor.i64()?, cursor.i16()?);
            let last_sequence = cursor.i32()?;
            let last_offset = Offset(cursor.i64()?);
            let offset_delta = i64::from(cursor.i32()?);
            let max_timestamp = cursor.i64()?;
            let appended =
                AppendInfo { base_offset: last_offset + -offset_delta, end_offset: last_offset + 1, max_timestamp };
            let batch = (last_sequence >= 0).then_some(BatchMetadata { last_sequence, appended });
            let producer = by_id.entry(id_and_epoch.id).or_default();
            producer.record_write(id_and_epoch.epoch, batch, max_timestamp, now_ms);
            producer.coordinator_epoch = LeaderEpoch::from_wire(cursor.i32()?);
            producer.transaction_first_offset = Offset::from_wire(cursor.i64()?);
        }
        if cursor.remaining() > 0 {
            for producer in by_id.values_mut() {
                producer.last_write_ms = cursor.i64()?.min(now_ms);
            }
        }
        let open_transactions = by_id.values().filter_map(|producer| producer.transaction_first_offset).collect();
        cursor.finish().map(|()| Self { by_id, open_transactions })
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
        self.epoch = epoch;
        self.last_timestamp = timestamp.max(NO_TIMESTAMP);
        self.last_write_ms = now_ms;
    }

    /// A sort key that orders producers by their last write. The offset breaks ties within one millisecond.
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
