//! OffsetCommit. Up to v4 a request may say how long to keep the offsets. v6 adds leader epochs, v7 static members, and
//! v9 member epochs and GROUP_ID_NOT_FOUND. v10 names topics by id.

use floodmark_coordinator::{CommittedOffset, OffsetRequester, TopicPartition};
use floodmark_metadata::timeline::AdminAction;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code};
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::common::ids::member_identity;
use super::common::offset_changes::describe_offset_changes;
use super::{Handler, RequestContext};
use crate::topics::{TopicRef, find_partition};

const DEFAULT_RETENTION: i64 = -1;

/// Collects the offsets of one OffsetCommit or TxnOffsetCommit request that pass validation.
pub(super) struct ValidatedOffsets<'a> {
    context: &'a RequestContext<'a>,
    /// Whether the caller may commit for this group at all.
    permission: Result<(), ErrorCode>,
    committed_ms: i64,
    retention_ms: Option<i64>,
    pub offsets: Vec<(TopicPartition, CommittedOffset)>,
}

/// One partition's offset, as either request gives it.
pub(super) struct RequestedOffset<'a> {
    pub index: i32,
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: Option<&'a str>,
}

impl<'a> ValidatedOffsets<'a> {
    pub fn new(context: &'a RequestContext<'a>, permission: Result<(), ErrorCode>, retention_ms: Option<i64>) -> Self {
        Self {
            context,
            permission,
            committed_ms: context.broker.host.wall_clock_ms(),
            retention_ms,
            offsets: Vec::new(),
        }
    }

    /// Adds the offset to `self.offsets`, or returns the error for its partition.
    pub fn validate_and_add(
        &mut self,
        topic: &TopicRef,
        RequestedOffset { index, offset, leader_epoch, metadata }: RequestedOffset<'_>,
    ) -> Result<(), ErrorCode> {
        self.permission?;
        let image = self.context.broker.replicas.image();
        let topic = self.context.service.authorized_topic(Operation::Read, topic, &image)?;
        let topic_id = find_partition(topic, index)?.topic;
        let metadata = metadata.unwrap_or_default().to_owned();
        let committed_ms = self.committed_ms;
        if metadata.len() > self.context.broker.config.groups.max_offset_metadata_bytes {
            return Err(ErrorCode::OffsetMetadataTooLarge);
        }
        let expires_ms = self.retention_ms.map(|ms| committed_ms.saturating_add(ms));
        let committed = CommittedOffset { offset, leader_epoch, metadata, topic_id, committed_ms, expires_ms };
        self.offsets.push((TopicPartition { topic: topic.name.to_string(), index }, committed));
        Ok(())
    }
}

impl Handler for OffsetCommitRequest {
    async fn handle(self, context: &RequestContext<'_>) -> OffsetCommitResponse {
        let retention_ms = Some(self.retention_time_ms).filter(|&ms| ms != DEFAULT_RETENTION);
        let permission = context.service.authorize(Operation::Read, Resource::Group(&self.group_id));
        let mut validated = ValidatedOffsets::new(context, permission, retention_ms);
        let mut response = OffsetCommitResponse::default();
        for topic in self.topics {
            let topic_ref = TopicRef::new(&topic.name, topic.topic_id, context.header.version >= 10);
            let partitions = topic.partitions.iter().map(|requested| {
                let index = requested.partition_index;
                let offset = requested.committed_offset;
                let leader_epoch = requested.committed_leader_epoch;
                let metadata = requested.committed_metadata.as_deref();
                let checked =
                    validated.validate_and_add(&topic_ref, RequestedOffset { index, offset, leader_epoch, metadata });
                OffsetCommitResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(error_code(&checked))
            });
            let topic_response = OffsetCommitResponseTopic::default().with_partitions(partitions.collect());
            response.topics.push(topic_response.with_name(topic.name).with_topic_id(topic.topic_id));
        }
        if validated.offsets.is_empty() {
            return response;
        }
        let requester = OffsetRequester {
            identity: member_identity(&self.member_id, &self.group_instance_id),
            epoch: self.generation_id_or_member_epoch,
            supports_member_epochs: context.header.version >= 9,
        };
        let has_leader_epochs = validated.offsets.iter().any(|(_, committed)| committed.leader_epoch >= 0);
        let coordinator = &context.broker.group_coordinator;
        let is_share_group = || coordinator.share_groups().peek_states(&self.group_id).is_some();
        let outcome = match coordinator.commit_offsets(&self.group_id, &requester, None, validated.offsets).await {
            Err(ErrorCode::GroupIdNotFound) if context.header.version < 9 && !is_share_group() => {
                Err(ErrorCode::IllegalGeneration)
            }
            outcome => outcome,
        };
        if let Ok(changes) = &outcome
            && context.client.offset_resets.lock().is_reset(&self.group_id, changes, has_leader_epochs)
        {
            context
                .service
                .record_changes(describe_offset_changes(AdminAction::SetOffsets, &self.group_id, changes))
                .await;
        }
        // The partitions that passed validation all share the outcome of the commit.
        for partition in response.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            if partition.error_code == 0 {
                partition.error_code = error_code(&outcome);
            }
        }
        response
    }
}
