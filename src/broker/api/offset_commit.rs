//! OffsetCommit. Until v4 it may say how long to keep the offsets. v6 adds leader epochs, v7 static members, and v9
//! member epochs and GROUP_ID_NOT_FOUND.

use floodmark_coordinator::{Claim, CommittedOffset, TopicPartition};
use floodmark_wire::{ErrorCode, error_code};
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};

use super::shared::identity;
use super::{Call, Handler};
use crate::broker::{find_partition, find_topic};

const USUAL_RETENTION: i64 = -1;

impl Handler for OffsetCommitRequest {
    async fn handle(self, call: &Call<'_>) -> OffsetCommitResponse {
        let (image, mut offsets, mut response) =
            (call.broker.replicas.image(), Vec::new(), OffsetCommitResponse::default());
        let committed_ms = call.broker.host.wall_clock_ms();
        let expires_ms =
            (self.retention_time_ms != USUAL_RETENTION).then(|| committed_ms.saturating_add(self.retention_time_ms));
        for topic in self.topics {
            let partitions = topic.partitions.iter().map(|asked| {
                let (index, metadata) =
                    (asked.partition_index, asked.committed_metadata.as_deref().unwrap_or_default());
                let checked =
                    find_topic(&image, &topic.name).and_then(|topic| find_partition(topic, index)).and_then(|id| {
                        if metadata.len() > call.broker.config.groups.max_offset_metadata_bytes {
                            return Err(ErrorCode::OffsetMetadataTooLarge);
                        }
                        let (offset, leader_epoch, metadata) =
                            (asked.committed_offset, asked.committed_leader_epoch, metadata.to_owned());
                        let committed = CommittedOffset {
                            offset,
                            leader_epoch,
                            metadata,
                            topic_id: id.topic,
                            committed_ms,
                            expires_ms,
                        };
                        offsets.push((TopicPartition { topic: topic.name.to_string(), index }, committed));
                        Ok(())
                    });
                OffsetCommitResponsePartition::default()
                    .with_partition_index(index)
                    .with_error_code(error_code(&checked))
            });
            let partitions = partitions.collect();
            response
                .topics
                .push(OffsetCommitResponseTopic::default().with_name(topic.name).with_partitions(partitions));
        }
        if offsets.is_empty() {
            return response;
        }
        let claim = Claim {
            identity: identity(&self.member_id, &self.group_instance_id),
            epoch: self.generation_id_or_member_epoch,
            knows_member_epochs: call.head.version >= 9,
        };
        let outcome = match call.broker.groups.commit_offsets(&self.group_id, &claim, offsets).await {
            Err(ErrorCode::GroupIdNotFound) if call.head.version < 9 => Err(ErrorCode::IllegalGeneration),
            outcome => outcome,
        };
        let accepted = response
            .topics
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions)
            .filter(|partition| partition.error_code == 0);
        accepted.for_each(|partition| partition.error_code = error_code(&outcome));
        response
    }
}
