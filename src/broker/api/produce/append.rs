//! Taking each batch of a request to its log.

use floodmark_metadata::is_internal_topic;
use floodmark_replication::{AppendOptions, AppendResult, CommitWaiter, VerificationGuard};
use floodmark_wire::records::{
    BatchRejection, Codec, TimestampType, ValidationBudget, validate, validate_mirrored_batches,
};
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use kafka_protocol::messages::produce_response::{BatchIndexAndErrorMessage, PartitionProduceResponse};

use super::{PartitionWrite, RefusedBatches};
use crate::api::RequestContext;
use crate::transactions::VerificationGuards;

const ACKS_ALL: i16 = -1;
/// From the log's start a producer can tell whether its earlier records were lost, or merely deleted.
const ERRORS_WITH_LOG_START: [ErrorCode; 6] = [
    ErrorCode::InvalidTxnState,
    ErrorCode::InvalidRecord,
    ErrorCode::InvalidTimestamp,
    ErrorCode::OutOfOrderSequenceNumber,
    ErrorCode::InvalidProducerEpoch,
    ErrorCode::NotEnoughReplicas,
];

pub(super) struct BatchAppender<'a> {
    pub context: &'a RequestContext<'a>,
    pub acks: i16,
    /// `None` unless the request has a transactional id that its caller may use.
    pub verification_guards: Option<VerificationGuards>,
    pub allowance: ValidationBudget,
    pub refused: &'a mut RefusedBatches,
}

/// What has become of one partition's batch so far.
pub(super) struct AppendOutcome {
    pub partition: PartitionId,
    /// It has no error code yet.
    pub response: PartitionProduceResponse,
    pub result: Result<CommitWaiter, ErrorCode>,
}

impl BatchAppender<'_> {
    pub fn append(&mut self, write: PartitionWrite) -> AppendOutcome {
        let (broker, partition, producer) =
            (self.context.broker, write.partition, write.header.and_then(|each| each.producer));
        let warrant =
            self.verification_guards.as_ref().and_then(|warrants| warrants.get(&partition)).copied().transpose();
        let mut answer = PartitionProduceResponse::default().with_index(partition.index).with_base_offset(-1);
        let result = match self.try_append(&write, warrant) {
            Ok((AppendResult { written, is_retry, log_start, commit }, has_log_append_time)) => {
                (answer.base_offset, answer.log_start_offset) = (written.base_offset.0, log_start.0);
                answer.log_append_time_ms = if has_log_append_time || is_retry { written.max_timestamp } else { -1 };
                if !is_retry {
                    let records = (written.end_offset - written.base_offset) as u64;
                    broker.inspector.traffic.record_produced(partition.topic, records, write.records.len());
                }
                self.refused.record_accepted(&write.topic_ref, partition.index, producer);
                Ok(commit)
            }
            Err(BatchRejection { error, record_errors: records }) => {
                answer.error_message = error.wire_message();
                answer.record_errors = records.into_iter().map(record_error).collect();
                if write.header.is_some() && warrant.is_ok() && ERRORS_WITH_LOG_START.contains(&error.code()) {
                    answer.log_start_offset =
                        Offset::to_wire(broker.replicas.get(partition).map(|each| each.log_start()));
                }
                Err(self.refused.record_refused(&write.topic_ref, partition.index, producer, error.code()))
            }
        };
        AppendOutcome { partition, response: answer, result }
    }

    /// Also says whether the records now carry the broker's time.
    fn try_append(
        &mut self,
        PartitionWrite { topic_ref: named, topic, partition, records, header, mirror_source: source, .. }: &PartitionWrite,
        warrant: Result<Option<VerificationGuard>, ErrorCode>,
    ) -> Result<(AppendResult, bool), BatchRejection> {
        let (broker, version) = (self.context.broker, self.context.header.version);
        let is_transactional = header.is_some_and(|header| header.is_transactional());
        if is_transactional && self.verification_guards.is_none() {
            return Err(ErrorCode::TransactionalIdAuthorizationFailed.into());
        }
        if !(ACKS_ALL..=1).contains(&self.acks) {
            return Err(ErrorCode::InvalidRequiredAcks.into());
        }
        let (topic, warrant) = (topic.as_ref().map_err(|&error| error)?, warrant?);
        if is_internal_topic(&topic.name) {
            let problem = format!("Cannot append to internal topic {}", topic.name);
            return Err(ApiError::new(ErrorCode::InvalidTopicException, problem).into());
        }
        let replica = broker.find_replica(topic, partition.index)?;
        let rules = &replica.config().produce;
        if let Some(source) = source {
            let (source, batches) = (
                parse_source_topic_id(source)?,
                validate_mirrored_batches(records.clone(), rules, &mut self.allowance)?,
            );
            return Ok((replica.append_mirrored(source, batches)?, false));
        }

        let batch = validate(records.clone(), rules, &mut self.allowance, broker.host.wall_clock_ms())?;
        if version < 7 && batch.header().codec() == Ok(Codec::Zstd) {
            return Err(ErrorCode::UnsupportedCompressionType.into());
        }
        // A transaction with an epoch of its own numbers its batches from the start.
        let sequence_if_unknown = (is_transactional && version >= 12)
            .then_some(0)
            .or(self.refused.required_first_sequence(named, partition.index, batch.header().producer));
        let terms = AppendOptions {
            needs_commit: self.acks == ACKS_ALL,
            leader_epoch: None,
            sequence_if_unknown,
            verification_guard: warrant,
        };
        Ok((replica.append(batch, terms)?, rules.timestamp_type == TimestampType::LogAppendTime))
    }
}

fn parse_source_topic_id(bytes: &[u8]) -> Result<TopicId, ApiError> {
    let unnamed = |_| ApiError::new(ErrorCode::InvalidRequest, "Copies must name their source by a topic's id.");
    Ok(TopicId(u128::from_be_bytes(bytes.try_into().map_err(unnamed)?)))
}

fn record_error((index, problem): (i32, String)) -> BatchIndexAndErrorMessage {
    BatchIndexAndErrorMessage::default().with_batch_index(index).with_batch_index_error_message(Some(problem.into()))
}
