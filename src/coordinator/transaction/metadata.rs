//! The stored state of one transactional id. The record is in Kafka's format, so that Kafka's tools can print it.

use std::collections::BTreeSet;

use bytes::BufMut;
use floodmark_wire::records::TransactionResult;
use floodmark_wire::{Cursor, Malformed, ProducerIdAndEpoch, PutExt};

use crate::TopicPartition;
use crate::records::{new_value, read_value};

const KEY_VERSION: i16 = 0;
const VALUE_VERSION: i16 = 1;
/// Floodmark's own tagged field. It is written even when there is no previous producer, so that the record that ends a
/// transaction is never too large if the record before it was not.
const PREVIOUS_PRODUCER_TAG: u32 = 100;
/// Each state with Kafka's name for it. A state's position here is the number that is stored.
const STATES: [(TransactionalIdState, &str); 6] = [
    (TransactionalIdState::Empty, "Empty"),
    (TransactionalIdState::Ongoing, "Ongoing"),
    (TransactionalIdState::Prepare(TransactionResult::Commit), "PrepareCommit"),
    (TransactionalIdState::Prepare(TransactionResult::Abort), "PrepareAbort"),
    (TransactionalIdState::Complete(TransactionResult::Commit), "CompleteCommit"),
    (TransactionalIdState::Complete(TransactionResult::Abort), "CompleteAbort"),
];

/// The value of a transactional id's record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionMetadata {
    pub producer: ProducerIdAndEpoch,
    /// The id and epoch that the same producer had before the last bump. It may have missed the response, and still use
    /// them in a retry.
    pub(crate) previous_producer: Option<ProducerIdAndEpoch>,
    pub timeout_ms: i32,
    pub state: TransactionalIdState,
    pub partitions: BTreeSet<TopicPartition>,
    pub(crate) updated_ms: i64,
    /// When the current or most recent transaction began, or -1 if there has been none.
    pub started_ms: i64,
}

/// Kafka's transaction states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionalIdState {
    /// The producer has not begun a transaction yet.
    Empty,
    Ongoing,
    /// The result is decided, and the markers are being written.
    Prepare(TransactionResult),
    /// All the markers are written.
    Complete(TransactionResult),
}

impl TransactionalIdState {
    pub fn name(self) -> &'static str {
        STATES[self.number()].1
    }

    /// Whether `text` is one of Kafka's state names, including the two that Kafka never stores.
    pub fn is_known_name(text: &str) -> bool {
        STATES.iter().map(|&(_, name)| name).chain(["Dead", "PrepareEpochFence"]).any(|name| name == text)
    }

    fn number(self) -> usize {
        STATES.iter().take_while(|&&(state, _)| state != self).count()
    }
}

pub fn encode_key(id: &str) -> Vec<u8> {
    let mut key = KEY_VERSION.to_be_bytes().to_vec();
    key.put_string(id);
    key
}

/// Returns the transactional id in a record's key, or `None` for a kind of key that this version does not know.
pub fn decode_key(key: &[u8]) -> Result<Option<&str>, Malformed> {
    let mut key = Cursor(key);
    (key.i16()? == KEY_VERSION).then(|| key.string()).transpose()
}

impl TransactionMetadata {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut value = new_value(VALUE_VERSION);
        let mut previous_producer = Vec::new();
        put_producer(&mut value, self.producer);
        value.put_i32(self.timeout_ms);
        value.put_u8(self.state.number() as u8);
        value.put_compact_list(TopicPartition::by_topic(&self.partitions), |value, (topic, indexes)| {
            value.put_compact_string(topic);
            value.put_compact_list(indexes, BufMut::put_i32);
            value.put_tagged_fields(&[]);
        });
        value.put_i64(self.updated_ms);
        value.put_i64(self.started_ms);
        put_producer(&mut previous_producer, self.previous_producer.unwrap_or(ProducerIdAndEpoch::new(-1, -1)));
        value.put_tagged_fields(&[(PREVIOUS_PRODUCER_TAG, &previous_producer)]);
        value
    }

    pub(super) fn decode(value: &[u8]) -> Result<Self, Malformed> {
        let mut value = read_value(value, VALUE_VERSION)?;
        let producer = read_producer(&mut value)?;
        let timeout_ms = value.i32()?;
        let number = value.i8()?;
        let unknown = || Malformed::new(format!("a transaction has the state {number}"));
        let &(state, _) = STATES.get(usize::from(number as u8)).ok_or_else(unknown)?;
        let topics: Vec<Vec<_>> = value.compact_list(|value| {
            let topic = value.compact_string()?;
            let partitions =
                value.compact_list(|value| Ok(TopicPartition { topic: topic.to_owned(), index: value.i32()? }));
            value.tagged_fields().and(partitions)
        })?;
        let partitions = topics.into_iter().flatten().collect();
        let updated_ms = value.i64()?;
        let started_ms = value.i64()?;
        let previous_producer =
            value.tagged_fields()?.get_mut(&PREVIOUS_PRODUCER_TAG).map(read_producer).transpose()?;
        let previous_producer = previous_producer.filter(|producer| producer.id.0 >= 0);
        Ok(Self { producer, previous_producer, timeout_ms, state, partitions, updated_ms, started_ms })
    }
}

fn put_producer(out: &mut Vec<u8>, producer: ProducerIdAndEpoch) {
    out.put_i64(producer.id.0);
    out.put_i16(producer.epoch.0);
}

fn read_producer(cursor: &mut Cursor<'_>) -> Result<ProducerIdAndEpoch, Malformed> {
    Ok(ProducerIdAndEpoch::new(cursor.i64()?, cursor.i16()?))
}
