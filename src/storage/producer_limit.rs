//! Keeps a partition within `max.producers.per.partition`, and expires its idle producers.

use floodmark_config::TopicConfig;
use floodmark_wire::{ApiError, ErrorCode};

use crate::producers::ProducerStates;

/// How soon idle producers expire while a partition is at `max.producers.per.partition`. This is well past the two
/// minutes for which a producer retries by default.
const EXPIRATION_AT_PRODUCER_LIMIT_MS: i64 = 300_000;
/// How often a partition at its producer limit looks for expired producers. Without this, every refused write would
/// scan all producers.
const EXPIRATION_INTERVAL_AT_PRODUCER_LIMIT_MS: u64 = 1000;

/// The check that comes before the first write of an unknown producer.
#[derive(Default)]
pub(crate) struct ProducerLimit {
    last_expiration_ms: i64,
}

impl ProducerLimit {
    /// Fails if the partition cannot take another producer, even after its idle ones have expired.
    pub fn check(&mut self, producers: &mut ProducerStates, config: &TopicConfig, now_ms: i64) -> Result<(), ApiError> {
        let max_producers = config.max_producers;
        let is_expiration_due = now_ms.abs_diff(self.last_expiration_ms) >= EXPIRATION_INTERVAL_AT_PRODUCER_LIMIT_MS;
        if producers.len() >= max_producers && is_expiration_due {
            self.last_expiration_ms = now_ms;
            Self::expire(producers, config, now_ms);
        }
        if producers.len() >= max_producers {
            let problem = format!("This partition has reached max.producers.per.partition ({max_producers}).");
            return Err(ApiError::new(ErrorCode::PolicyViolation, problem));
        }
        Ok(())
    }

    /// Forgets the producers that have been idle for too long and have no open transaction.
    pub fn expire(producers: &mut ProducerStates, config: &TopicConfig, now_ms: i64) {
        let mut expiration_ms = config.producer_expiration_ms;
        if producers.len() >= config.max_producers {
            expiration_ms = expiration_ms.min(EXPIRATION_AT_PRODUCER_LIMIT_MS);
        }
        producers.expire(now_ms - expiration_ms);
    }
}
