//! DeleteShareGroupOffsets, which makes a share group that has no members forget whole topics.

use floodmark_metadata::timeline::AdminAction;
use floodmark_security::Operation;
use floodmark_wire::{ApiError, ErrorCode, PartitionId, TopicId, error_code};
use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic as DeletedTopic;
use kafka_protocol::messages::{DeleteShareGroupOffsetsRequest, DeleteShareGroupOffsetsResponse, TopicName};

use super::common::groups::{authorize_named_group, wait_for_newest_metadata};
use super::common::offset_changes::describe_offset_changes;
use super::{Handler, RequestContext};

impl Handler for DeleteShareGroupOffsetsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DeleteShareGroupOffsetsResponse {
        let response = DeleteShareGroupOffsetsResponse::default();
        match delete_offsets(context, self).await {
            Ok(topics) => response.with_responses(topics),
            Err(error) => response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        }
    }
}

async fn delete_offsets(
    context: &RequestContext<'_>,
    request: DeleteShareGroupOffsetsRequest,
) -> Result<Vec<DeletedTopic>, ApiError> {
    let group = &request.group_id;
    authorize_named_group(context, Operation::Delete, group)?;
    wait_for_newest_metadata(context).await;
    let image = context.broker.replicas.image();
    let find = |name: TopicName| {
        let id = context.service.authorized_topic_named(Operation::Read, &name, &image).map(|topic| topic.id);
        (name, id)
    };
    let topics = Vec::from_iter(request.topics.into_iter().map(|topic| find(topic.topic_name)));
    let wanted = topics.iter().filter_map(|(_, id)| id.ok()).collect();

    let (deleted, changes) = context.broker.group_coordinator.share_groups().delete_offsets(group, &wanted).await?;
    let partitions_of = |&topic| image.partitions_of(topic, 0).map(move |(index, _)| PartitionId::new(topic, index));
    let partitions = Vec::from_iter(deleted.iter().flat_map(partitions_of));
    context.broker.shares.announce_reset(group, partitions).await;
    context.service.record_changes(describe_offset_changes(AdminAction::DeleteOffsets, group, &changes)).await;

    let describe = |(name, id): (TopicName, Result<TopicId, ErrorCode>)| {
        let id = id.and_then(|id| deleted.get(&id).copied().ok_or(ErrorCode::UnknownTopicOrPartition));
        DeletedTopic::default()
            .with_topic_name(name)
            .with_topic_id(id.unwrap_or_default().uuid())
            .with_error_code(error_code(&id))
            .with_error_message(id.err().map(|error| error.to_string().into()))
    };
    Ok(topics.into_iter().map(describe).collect())
}
