//! TxnOffsetCommit. v2 adds leader epochs, v3 the group member that the offsets come from, and v4
//! TRANSACTION_ABORTABLE. From v5 the producer need not have sent AddOffsetsToTxn. v6 names topics by id, and
//! adds GROUP_ID_NOT_FOUND and STALE_MEMBER_EPOCH.

use floodmark_coordinator::{CommittedOffset, OffsetRequester, TopicPartition, TransactionContext};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, error_code};
use kafka_protocol::messages::txn_offset_commit_response::*;
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};

use super::common::ids::member_identity;
use super::offset_commit::{RequestedOffset, ValidatedOffsets};
use super::{Handler, RequestContext};
use crate::topics::TopicRef;
use crate::transactions::TransactionalWrite;

impl Handler for TxnOffsetCommitRequest {
    async fn handle(self, context: &RequestContext<'_>) -> TxnOffsetCommitResponse {
        let permission = context.service.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id));
        let permission =
            permission.and_then(|()| context.service.authorize(Operation::Read, Resource::Group(&self.group_id)));
        let mut validated = ValidatedOffsets::new(context, permission, None);
        let mut response = TxnOffsetCommitResponse::default();
        for topic in &self.topics {
            let topic_ref = TopicRef::new(&topic.name, topic.topic_id, context.header.version >= 6);
            let partitions = topic.partitions.iter().map(|requested| {
                let index = requested.partition_index;
                let offset = requested.committed_offset;
                let leader_epoch = requested.committed_leader_epoch;
                let metadata = requested.committed_metadata.as_deref();
                let checked =
                    validated.validate_and_add(&topic_ref, RequestedOffset { index, offset, leader_epoch, metadata });
                TxnOffsetCommitResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(error_code(&checked))
            });
            let topic_response = TxnOffsetCommitResponseTopic::default().with_partitions(partitions.collect());
            response.topics.push(topic_response.with_name(topic.name.clone()).with_topic_id(topic.topic_id));
        }
        if !validated.offsets.is_empty() {
            let code = error_code(&commit_in_transaction(context, &self, validated.offsets).await);
            // The partitions that passed validation all share the outcome of the commit.
            for partition in response.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
                if partition.error_code == 0 {
                    partition.error_code = code;
                }
            }
        }
        response
    }
}

/// Verifies that the group's offsets partition is in the transaction, then writes the offsets as pending.
async fn commit_in_transaction(
    context: &RequestContext<'_>,
    request: &TxnOffsetCommitRequest,
    offsets: Vec<(TopicPartition, CommittedOffset)>,
) -> Result<(), ErrorCode> {
    let partition =
        context.broker.group_coordinator.partition_for(&request.group_id).ok_or(ErrorCode::NotCoordinator)?;
    let producer = ProducerIdAndEpoch::new(request.producer_id.0, request.producer_epoch);
    let version = context.header.version;
    let write = TransactionalWrite {
        transactional_id: &request.transactional_id,
        producer,
        adds_partitions: version >= 5,
        supports_abortable_error: version >= 4,
        timeout: context.broker.config.groups.commit_timeout,
    };
    let verified = context.broker.obtain_verification_guards(write, &[partition]).await.remove(&partition);
    let guard = match verified.transpose() {
        // The transaction coordinator did not respond in time. This is the code that makes the client retry here.
        Err(ErrorCode::NotEnoughReplicas) => return Err(ErrorCode::CoordinatorLoadInProgress),
        verified => verified?,
    };
    let identity = member_identity(&request.member_id, &request.group_instance_id);
    let requester =
        OffsetRequester { identity, epoch: request.generation_id_or_member_epoch, supports_member_epochs: true };
    let transaction = Some(TransactionContext { producer, guard });
    match context.broker.group_coordinator.commit_offsets(&request.group_id, &requester, transaction, offsets).await {
        Err(ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch) if version < 6 => {
            Err(ErrorCode::IllegalGeneration)
        }
        outcome => outcome.map(drop),
    }
}
