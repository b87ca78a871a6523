//! The transaction coordinator's settings, typed.

use crate::table::*;
use crate::{ConfigValues, InternalTopicConfig};

/// The settings of the transaction coordinator.
#[derive(Clone, Copy, Debug)]
pub struct TransactionConfig {
    /// How `__transaction_state` is created.
    pub topic: InternalTopicConfig,
    /// `None` if unset, in which case it depends on the topic's replication factor.
    pub topic_min_isr: Option<u32>,
    pub max_timeout_ms: i32,
    pub id_expiration_ms: i32,
    /// The most transactional ids in one partition of `__transaction_state`.
    pub max_ids: usize,
}

impl TransactionConfig {
    pub(crate) fn read(values: &ConfigValues) -> Self {
        let topic =
            [&TRANSACTION_TOPIC_PARTITIONS, &TRANSACTION_TOPIC_REPLICATION_FACTOR, &TRANSACTION_TOPIC_SEGMENT_BYTES];
        Self {
            topic: InternalTopicConfig::read(values, topic),
            topic_min_isr: values.get_if_set(&TRANSACTION_TOPIC_MIN_ISR),
            max_timeout_ms: values.get(&TRANSACTION_MAX_TIMEOUT_MS),
            id_expiration_ms: values.get(&TRANSACTIONAL_ID_EXPIRATION_MS),
            max_ids: values.get(&MAX_TRANSACTIONAL_IDS),
        }
    }
}
