//! AlterShareGroupOffsets, which sets the start offsets of a share group that has no members.

use floodmark_metadata::timeline::AdminAction;
use floodmark_security::Operation;
use floodmark_wire::{ApiError, Offset, PartitionId, error_code};
use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition as AlteredPartition, AlterShareGroupOffsetsResponseTopic as AlteredTopic,
};
use kafka_protocol::messages::{AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse};

use super::common::groups::{authorize_named_group, wait_for_newest_metadata};
use super::common::offset_changes::describe_offset_changes;
use super::{Handler, RequestContext};
use crate::topics::find_partition;

impl Handler for AlterShareGroupOffsetsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AlterShareGroupOffsetsResponse {
        let response = AlterShareGroupOffsetsResponse::default();
        match alter_offsets(context, self).await {
            Ok(topics) => response.with_responses(topics),
            Err(error) => response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        }
    }
}

async fn alter_offsets(
    context: &RequestContext<'_>,
    request: AlterShareGroupOffsetsRequest,
) -> Result<Vec<AlteredTopic>, ApiError> {
    let group = &request.group_id;
    authorize_named_group(context, Operation::Read, group)?;
    wait_for_newest_metadata(context).await;
    let image = context.broker.replicas.image();
    let mut start_offsets = Vec::new();
    let mut topics = Vec::new();
    for requested in request.topics {
        let topic = context.service.authorized_topic_named(Operation::Read, &requested.topic_name, &image);
        let mut partitions = Vec::new();
        for partition in requested.partitions {
            let index = partition.partition_index;
            let found = topic.and_then(|topic| find_partition(topic, index).map(|_| topic));
            start_offsets.extend(found.map(|topic| (topic.clone(), index, Offset(partition.start_offset))));
            let message = found.err().map(|error| error.to_string().into());
            let altered = AlteredPartition::default().with_partition_index(index).with_error_code(error_code(&found));
            partitions.push(altered.with_error_message(message));
        }
        let id = topic.map(|topic| topic.id).unwrap_or_default();
        let altered = AlteredTopic::default().with_topic_name(requested.topic_name).with_topic_id(id.uuid());
        topics.push(altered.with_partitions(partitions));
    }
    start_offsets.sort_by_key(|(topic, index, _)| (topic.id, *index));
    start_offsets.dedup_by_key(|(topic, index, _)| (topic.id, *index));

    let changes = context.broker.group_coordinator.share_groups().reset_offsets(group, &start_offsets).await?;
    let partitions = Vec::from_iter(start_offsets.iter().map(|(topic, index, _)| PartitionId::new(topic.id, *index)));
    context.broker.shares.announce_reset(group, partitions).await;
    context.service.record_changes(describe_offset_changes(AdminAction::SetOffsets, group, &changes)).await;
    Ok(topics)
}
