//! Validating a caller's records, and appending them to a partition that this broker leads.

use std::sync::Arc;

use bytes::Bytes;
use floodmark_metadata::{MetadataImage, Topic, is_internal_topic};
use floodmark_replication::{AppendOptions, AppendResult, Replica};
use floodmark_security::Operation;
use floodmark_wire::records::{
    BatchRejection, Codec, TimestampType, ValidationBudget, validate, validate_mirrored_batches,
};
use floodmark_wire::{ApiError, ErrorCode, TopicId};

use super::Service;
use crate::broker::Broker;
use crate::topics::TopicRef;

/// A topic that a caller has been authorized to write.
#[derive(Clone)]
pub struct WritableTopic(Arc<Topic>);

/// One batch from a producer, not yet validated.
pub struct BatchToAppend {
    pub records: Bytes,
    pub options: AppendOptions,
    pub may_use_zstd: bool,
}

impl Service<'_> {
    pub fn writable_topic(&self, topic: &TopicRef, image: &MetadataImage) -> Result<WritableTopic, ErrorCode> {
        self.authorized_topic(Operation::Write, topic, image).cloned().map(WritableTopic)
    }
}

impl WritableTopic {
    pub fn id(&self) -> TopicId {
        self.0.id
    }

    pub fn is_internal(&self) -> bool {
        is_internal_topic(&self.0.name)
    }

    /// Validates and appends one batch. The flag in the result says whether the topic uses LogAppendTime timestamps.
    pub fn append(
        &self,
        broker: &Broker,
        index: i32,
        BatchToAppend { records, options, may_use_zstd }: BatchToAppend,
        budget: &mut ValidationBudget,
    ) -> Result<(AppendResult, bool), BatchRejection> {
        let replica = self.find_replica(broker, index)?;
        let rules = &replica.config().produce;
        let batch = validate(records, rules, budget, broker.host.wall_clock_ms())?;
        if !may_use_zstd && batch.header().codec() == Ok(Codec::Zstd) {
            return Err(ErrorCode::UnsupportedCompressionType.into());
        }
        Ok((replica.append(batch, options)?, rules.timestamp_type == TimestampType::LogAppendTime))
    }

    /// Validates and appends batches that a mirror has copied from the topic `source`, keeping their offsets.
    pub fn append_mirrored(
        &self,
        broker: &Broker,
        index: i32,
        source: TopicId,
        records: Bytes,
        budget: &mut ValidationBudget,
    ) -> Result<AppendResult, BatchRejection> {
        let replica = self.find_replica(broker, index)?;
        let batches = validate_mirrored_batches(records, &replica.config().produce, budget)?;
        Ok(replica.append_mirrored(source, batches)?)
    }

    fn find_replica(&self, broker: &Broker, index: i32) -> Result<Arc<Replica>, ApiError> {
        if self.is_internal() {
            let problem = format!("Cannot append to internal topic {}", self.0.name);
            return Err(ApiError::new(ErrorCode::InvalidTopicException, problem));
        }
        Ok(broker.find_replica(&self.0, index)?)
    }
}
