//! TxnOffsetCommit. v2 adds leader epochs, v3 the member that the offsets are from, v4 TRANSACTION_ABORTABLE, and with v5
//! the producer need not have sent AddOffsetsToTxn.

use floodmark_coordinator::{CommittedOffset, OffsetRequester, TopicPartition, TransactionContext};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, error_code};
use kafka_protocol::messages::txn_offset_commit_response::*;
use kafka_protocol::messages::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};

use super::offset_commit::{RequestedOffset, ValidatedOffsets};
use super::shared::member_identity;
use super::{Handler, RequestContext};
use crate::transactions::TransactionalWrite;

impl Handler for TxnOffsetCommitRequest {
    async fn handle(self, call: &RequestContext<'_>) -> TxnOffsetCommitResponse {
        let permission = call.authorize(Operation::Write, Resource::TransactionalId(&self.transactional_id));
        let permission = permission.and_then(|()| call.authorize(Operation::Read, Resource::Group(&self.group_id)));
        let (mut commits, mut response) =
            (ValidatedOffsets::new(call, permission, None), TxnOffsetCommitResponse::default());
        for topic in &self.topics {
            let partitions = topic.partitions.iter().map(|asked| {
                let (index, offset) = (asked.partition_index, asked.committed_offset);
                let (leader_epoch, metadata) = (asked.committed_leader_epoch, asked.committed_metadata.as_deref());
                let checked =
                    commits.validate_and_add(&topic.name, RequestedOffset { index, offset, leader_epoch, metadata });
                TxnOffsetCommitResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(error_code(&checked))
            });
            let answer = TxnOffsetCommitResponseTopic::default().with_partitions(partitions.collect());
            response.topics.push(answer.with_name(topic.name.clone()));
        }
        if !commits.offsets.is_empty() {
            let code = error_code(&commit_in_transaction(call, &self, commits.offsets).await);
            let all = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            all.filter(|partition| partition.error_code == 0).for_each(|partition| partition.error_code = code);
        }
        response
    }
}

async fn commit_in_transaction(
    call: &RequestContext<'_>,
    request: &TxnOffsetCommitRequest,
    offsets: Vec<(TopicPartition, CommittedOffset)>,
) -> Result<(), ErrorCode> {
    let partition = call.broker.group_coordinator.partition_for(&request.group_id).ok_or(ErrorCode::NotCoordinator)?;
    let (producer, version) =
        (ProducerIdAndEpoch::new(request.producer_id.0, request.producer_epoch), call.header.version);
    let opening = TransactionalWrite {
        transactional_id: &request.transactional_id,
        producer,
        adds_partitions: version >= 5,
        supports_abortable_error: version >= 4,
        timeout: call.broker.config.groups.commit_timeout,
    };
    let warrant =
        match call.broker.obtain_verification_guards(opening, &[partition]).await.remove(&partition).transpose() {
            Err(ErrorCode::NotEnoughReplicas) => return Err(ErrorCode::CoordinatorLoadInProgress),
            obtained => obtained?,
        };
    let identity = member_identity(&request.member_id, &request.group_instance_id);
    let claim = OffsetRequester { identity, epoch: request.generation_id, supports_member_epochs: true };
    call.broker
        .group_coordinator
        .commit_offsets(&request.group_id, &claim, Some(TransactionContext { producer, guard: warrant }), offsets)
        .await
}
