//! All that is stored of one transactional id. It is in Kafka's format, so that Kafka's tools can print it.

use std::collections::BTreeSet;

use bytes::BufMut;
use floodmark_wire::records::TransactionResult;
use floodmark_wire::{Cursor, Malformed, ProducerIdAndEpoch, PutExt};

use crate::TopicPartition;
use crate::records::{new_value, read_value};

const KEY_VERSION: i16 = 0;
const VALUE_VERSION: i16 = 1;
/// Ours. It is always written, so that the record that ends a transaction is never too large if its last one was not.
const PREVIOUS_PRODUCER_TAG: u32 = 100;
/// In the order of Kafka's numbers for them.
const STATES: [(TransactionalIdState, &str); 6] = [
    (TransactionalIdState::Empty, "Empty"),
    (TransactionalIdState::Ongoing, "Ongoing"),
    (TransactionalIdState::Prepare(TransactionResult::Commit), "PrepareCommit"),
    (TransactionalIdState::Prepare(TransactionResult::Abort), "PrepareAbort"),
    (TransactionalIdState::Complete(TransactionResult::Commit), "CompleteCommit"),
    (TransactionalIdState::Complete(TransactionResult::Abort), "CompleteAbort"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionMetadata {
    pub producer: ProducerIdAndEpoch,
    /// What the same producer was called until the last change, which it may not have heard of.
    pub(crate) previous_producer: Option<ProducerIdAndEpoch>,
    pub timeout_ms: i32,
    pub state: TransactionalIdState,
    pub partitions: BTreeSet<TopicPartition>,
    pub(crate) updated_ms: i64,
    /// That of the last transaction, or -1.
    pub started_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionalIdState {
    /// The producer has yet to begin a transaction.
    Empty,
    Ongoing,
    /// Its markers are being written.
    Prepare(TransactionResult),
    Complete(TransactionResult),
}

impl TransactionalIdState {
    pub fn name(self) -> &'static str {
        STATES[self.number()].1
    }

    /// Kafka has two more, which it never stores.
    pub fn is_known_name(text: &str) -> bool {
        STATES.iter().map(|&(_, name)| name).chain(["Dead", "PrepareEpochFence"]).any(|name| name == text)
    }

    fn number(self) -> usize {
        STATES.iter().take_while(|&&(phase, _)| phase != self).count()
    }
}

pub fn encode_key(id: &str) -> Vec<u8> {
    let mut key = KEY_VERSION.to_be_bytes().to_vec();
    key.put_string(id);
    key
}

/// `None` for a kind that a later version has added.
pub fn decode_key(key: &[u8]) -> Result<Option<&str>, Malformed> {
    let mut key = Cursor(key);
    (key.i16()? == KEY_VERSION).then(|| key.string()).transpose()
}

impl TransactionMetadata {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (mut value, mut previous) = (new_value(VALUE_VERSION), Vec::new());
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
        put_producer(&mut previous, self.previous_producer.unwrap_or(ProducerIdAndEpoch::new(-1, -1)));
        value.put_tagged_fields(&[(PREVIOUS_PRODUCER_TAG, &previous)]);
        value
    }

    pub(super) fn decode(value: &[u8]) -> Result<Self, Malformed> {
        let mut value = read_value(value, VALUE_VERSION)?;
        let (producer, timeout_ms, number) = (read_producer(&mut value)?, value.i32()?, value.i8()?);
        let unknown = || Malformed::new(format!("a transaction has the state {number}"));
        let &(phase, _) = STATES.get(usize::from(number as u8)).ok_or_else(unknown)?;
        let topics: Vec<Vec<_>> = value.compact_list(|value| {
            let topic = value.compact_string()?;
            let partitions =
                value.compact_list(|value| Ok(TopicPartition { topic: topic.to_owned(), index: value.i32()? }));
            value.tagged_fields().and(partitions)
        })?;
        let (partitions, updated_ms, started_ms) = (topics.into_iter().flatten().collect(), value.i64()?, value.i64()?);
        let previous = value.tagged_fields()?.get_mut(&PREVIOUS_PRODUCER_TAG).map(read_producer).transpose()?;
        let previous = previous.filter(|life| life.id.0 >= 0);
        Ok(Self { producer, previous_producer: previous, timeout_ms, state: phase, partitions, updated_ms, started_ms })
    }
}

fn put_producer(out: &mut Vec<u8>, life: ProducerIdAndEpoch) {
    out.put_i64(life.id.0);
    out.put_i16(life.epoch.0);
}

fn read_producer(cursor: &mut Cursor<'_>) -> Result<ProducerIdAndEpoch, Malformed> {
    Ok(ProducerIdAndEpoch::new(cursor.i64()?, cursor.i16()?))
}
