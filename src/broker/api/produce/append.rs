//! Has each batch of a Produce request appended, and turns the result into the response for its partition.

use floodmark_replication::{AppendOptions, AppendResult, VerificationGuard, Waiter};
use floodmark_storage::AppendInfo;
use floodmark_wire::records::{BatchRejection, ValidationBudget};
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use kafka_protocol::messages::produce_response::{BatchIndexAndErrorMessage, PartitionProduceResponse};

use super::{PartitionWrite, RefusedBatches};
use crate::api::RequestContext;
use crate::fault_hooks::AcknowledgedWrite;
use crate::service::BatchToAppend;
use crate::transactions::VerificationGuards;

const ACKS_ALL: i16 = -1;
/// The errors whose response includes the log start offset. From it, a producer can tell whether its earlier records
/// were lost or merely deleted.
const ERRORS_WITH_LOG_START: [ErrorCode; 6] = [
    ErrorCode::InvalidTxnState,
    ErrorCode::InvalidRecord,
    ErrorCode::InvalidTimestamp,
    ErrorCode::OutOfOrderSequenceNumber,
    ErrorCode::InvalidProducerEpoch,
    ErrorCode::NotEnoughReplicas,
];

/// Appends the batches of one request, and holds the state that they share.
pub(super) struct BatchAppender<'a> {
    pub context: &'a RequestContext<'a>,
    pub acks: i16,
    /// `None` unless the request has a transactional id that its caller may use.
    pub verification_guards: Option<VerificationGuards>,
    /// Bounds the validation work for the whole request.
    pub validation_budget: ValidationBudget,
    pub refused: &'a mut RefusedBatches,
}

/// The result of appending one partition's batch, before waiting for it to be committed.
pub(super) struct AppendOutcome {
    pub partition: PartitionId,
    /// The partition's response. Its error code is filled in later, from `result`.
    pub response: PartitionProduceResponse,
    pub result: Result<Waiter, ErrorCode>,
    /// What to tell a test cluster's hooks, if they track writes and the batch is acknowledged.
    pub tracked_write: Option<Box<AcknowledgedWrite>>,
}

impl BatchAppender<'_> {
    pub fn append(&mut self, write: PartitionWrite) -> AppendOutcome {
        let broker = self.context.broker;
        let partition = write.partition;
        let producer = write.header.and_then(|header| header.producer);
        let guard = self.verification_guards.as_ref().and_then(|guards| guards.get(&partition)).copied().transpose();
        let mut response = PartitionProduceResponse::default().with_index(partition.index).with_base_offset(-1);
        let mut tracked_write = None;
        let result = match self.try_append(&write, guard) {
            Ok((AppendResult { written, is_retry, log_start, commit }, has_log_append_time)) => {
                response.base_offset = written.base_offset.0;
                response.log_start_offset = log_start.0;
                response.log_append_time_ms = if has_log_append_time || is_retry { written.max_timestamp } else { -1 };
                if !is_retry {
                    let records = (written.end_offset - written.base_offset) as u64;
                    broker.inspector.traffic.record_produced(partition.topic, records, write.records.len());
                }
                self.refused.record_accepted(&write.topic_ref, partition.index, producer);
                if broker.fault_hooks.as_ref().is_some_and(|hooks| hooks.tracks_writes()) {
                    tracked_write = self.describe_write(&write, written).map(Box::new);
                }
                Ok(commit)
            }
            Err(BatchRejection { error, record_errors }) => {
                response.error_message = error.wire_message();
                response.record_errors = record_errors.into_iter().map(record_error).collect();
                if write.header.is_some() && guard.is_ok() && ERRORS_WITH_LOG_START.contains(&error.code()) {
                    response.log_start_offset =
                        Offset::to_wire(broker.replicas.get(partition).map(|replica| replica.reader().log_start()));
                }
                Err(self.refused.record_refused(&write.topic_ref, partition.index, producer, error.code()))
            }
        };
        AppendOutcome { partition, response, result, tracked_write }
    }

    fn describe_write(&self, write: &PartitionWrite, written: AppendInfo) -> Option<AcknowledgedWrite> {
        let AppendInfo { base_offset, end_offset, .. } = written;
        Some(AcknowledgedWrite {
            client_id: self.context.header.client_id.to_string(),
            acks: self.acks,
            is_idempotent: write.header?.producer.is_some(),
            partition: write.partition,
            leader_epoch: self.context.broker.replicas.get(write.partition)?.reader().epoch_at(base_offset)?,
            base_offset,
            end_offset,
        })
    }

    /// Validates and appends one batch. The flag in the result says whether the topic uses LogAppendTime timestamps.
    fn try_append(
        &mut self,
        write: &PartitionWrite,
        guard: Result<Option<VerificationGuard>, ErrorCode>,
    ) -> Result<(AppendResult, bool), BatchRejection> {
        let PartitionWrite { topic_ref, topic, partition, records, header, mirror_source, .. } = write;
        let broker = self.context.broker;
        let version = self.context.header.version;
        let is_transactional = header.is_some_and(|header| header.is_transactional());
        if is_transactional && self.verification_guards.is_none() {
            return Err(ErrorCode::TransactionalIdAuthorizationFailed.into());
        }
        if !(ACKS_ALL..=1).contains(&self.acks) {
            return Err(ErrorCode::InvalidRequiredAcks.into());
        }
        let topic = topic.as_ref().map_err(|&error| error)?;
        let guard = guard?;
        let budget = &mut self.validation_budget;
        if let Some(source) = mirror_source {
            let source = parse_source_topic_id(source)?;
            return Ok((topic.append_mirrored(broker, partition.index, source, records.clone(), budget)?, false));
        }

        // The sequence that the batch must have if the log knows nothing of its producer.
        let sequence_if_unknown = if is_transactional && version >= 12 {
            // From v12 each transaction has a producer epoch of its own, so its sequences start at 0.
            Some(0)
        } else {
            self.refused.required_first_sequence(topic_ref, partition.index, header.and_then(|header| header.producer))
        };
        let options = AppendOptions {
            needs_commit: self.acks == ACKS_ALL,
            leader_epoch: None,
            sequence_if_unknown,
            verification_guard: guard,
        };
        let batch = BatchToAppend { records: records.clone(), options, may_use_zstd: version >= 7 };
        topic.append(broker, partition.index, batch, budget)
    }
}

fn parse_source_topic_id(bytes: &[u8]) -> Result<TopicId, ApiError> {
    let invalid =
        |_| ApiError::new(ErrorCode::InvalidRequest, "Mirrored batches must name their source by its topic id.");
    Ok(TopicId(u128::from_be_bytes(bytes.try_into().map_err(invalid)?)))
}

fn record_error((index, problem): (i32, String)) -> BatchIndexAndErrorMessage {
    BatchIndexAndErrorMessage::default().with_batch_index(index).with_batch_index_error_message(Some(problem.into()))
}
