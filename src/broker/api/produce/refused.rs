//! Remembers, for one connection, the first batch of each producer and partition that was refused with a retriable
//! error and has not been accepted since. This prevents two failures.
//!
//! A log that knows nothing of a producer accepts any sequence from it. If batch 0 arrived just before this broker
//! became the leader and batch 1 just after, batch 1 would be written and batch 0 never could be. So batch 1 is refused
//! until batch 0 has been sent again.
//!
//! Batch 1 then gets the error that batch 0 got, not OUT_OF_ORDER_SEQUENCE_NUMBER. librdkafka reacts to that error by
//! resending everything unacknowledged in a new epoch, which duplicates any earlier batch whose outcome it never
//! learned.

use std::collections::BTreeMap;

use floodmark_metadata::decide::MAX_TOPIC_NAME_LENGTH;
use floodmark_wire::records::BatchProducer;
use floodmark_wire::{ErrorCode, ProducerId};

use crate::topics::TopicRef;

/// The most refused batches that one connection remembers.
const MAX_ENTRIES: usize = 1000;
/// How many batches can be in flight behind another. A producer that sends more has given up on the refused one.
const MAX_SUCCESSORS: u8 = 4;

/// A connection's refused batches, by producer, topic and partition index.
#[derive(Default)]
pub struct RefusedBatches(BTreeMap<(ProducerId, TopicRef, i32), RefusedBatch>);

/// A batch that was refused with a retriable error.
struct RefusedBatch {
    batch: BatchProducer,
    error: ErrorCode,
    /// How many later batches have been refused because of this one.
    successors: u8,
}

impl RefusedBatches {
    /// If a refused batch precedes `batch`, returns its sequence. A log that does not know the producer must get that
    /// sequence first.
    pub fn required_first_sequence(&self, topic: &TopicRef, index: i32, batch: Option<BatchProducer>) -> Option<i32> {
        let batch = batch.filter(|_| !self.0.is_empty())?;
        let refused = self.0.get(&(batch.id, topic.clone(), index))?;
        refused.precedes(batch).then_some(refused.batch.base_sequence)
    }

    pub fn record_accepted(&mut self, topic: &TopicRef, index: i32, batch: Option<BatchProducer>) {
        if let Some(batch) = batch.filter(|_| !self.0.is_empty()) {
            self.0.remove(&(batch.id, topic.clone(), index));
        }
    }

    /// Records that `batch` was refused with `error`. Returns the error to put in the response.
    pub fn record_refused(
        &mut self,
        topic: &TopicRef,
        index: i32,
        batch: Option<BatchProducer>,
        error: ErrorCode,
    ) -> ErrorCode {
        let Some(batch) = batch else { return error };
        let key = (batch.id, topic.clone(), index);
        match self.0.get_mut(&key).filter(|earlier| earlier.precedes(batch)) {
            Some(earlier) if error == ErrorCode::OutOfOrderSequenceNumber && earlier.successors < MAX_SUCCESSORS => {
                earlier.successors += 1;
                return earlier.error;
            }
            None if error.is_retriable() && has_possible_name(topic) => {
                if self.0.len() == MAX_ENTRIES {
                    self.0.pop_first();
                }
                self.0.insert(key, RefusedBatch { batch, error, successors: 0 });
            }
            _ => {}
        }
        error
    }
}

impl RefusedBatch {
    fn precedes(&self, batch: BatchProducer) -> bool {
        self.batch.epoch == batch.epoch && self.batch.base_sequence < batch.base_sequence
    }
}

/// A name that is too long for any topic is not remembered, to bound the memory of an entry.
fn has_possible_name(topic: &TopicRef) -> bool {
    !matches!(topic, TopicRef::Named(name) if name.len() > MAX_TOPIC_NAME_LENGTH)
}
