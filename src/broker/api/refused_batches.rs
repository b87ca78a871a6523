//! The first batch of each producer that a connection has refused for a passing reason, and not yet accepted.
//!
//! A log that knows nothing of a producer accepts any sequence from it. If batch 0 arrived just before this broker
//! became the leader and batch 1 just after, batch 1 would be written and batch 0 never could be.

use std::collections::BTreeMap;

use floodmark_wire::records::Sequenced;
use floodmark_wire::{ErrorCode, ProducerId};

use crate::broker::TopicRef;

const MAX_ENTRIES: usize = 1000;

#[derive(Default)]
pub struct RefusedBatches(BTreeMap<(ProducerId, TopicRef, i32), Sequenced>);

impl RefusedBatches {
    /// The sequence that must be sent again before `batch` can be the first that a log sees.
    pub fn first(&self, topic: &TopicRef, index: i32, batch: Option<Sequenced>) -> Option<i32> {
        let batch = batch.filter(|_| !self.0.is_empty())?;
        let refused = self.0.get(&(batch.id, topic.clone(), index))?;
        (refused.epoch == batch.epoch && refused.base_sequence < batch.base_sequence).then_some(refused.base_sequence)
    }

    pub fn note(&mut self, topic: &TopicRef, index: i32, batch: Option<Sequenced>, error: Option<ErrorCode>) {
        let Some(sequenced) = batch.filter(|_| error.is_some() || !self.0.is_empty()) else { return };
        let key = (sequenced.id, topic.clone(), index);
        match error {
            None => drop(self.0.remove(&key)),
            Some(error) if error.is_retriable() && self.first(topic, index, batch).is_none() => {
                if self.0.len() == MAX_ENTRIES {
                    self.0.pop_first();
                }
                self.0.insert(key, sequenced);
            }
            Some(_) => {}
        }
    }
}
