//! OffsetDelete, which deletes a group's offsets for topics that the group does not subscribe to.

use floodmark_coordinator::TopicPartition;
use floodmark_metadata::timeline::AdminAction;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code};
use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::common::offset_changes::describe_offset_changes;
use super::{Handler, RequestContext};
use crate::topics::find_partition;

impl Handler for OffsetDeleteRequest {
    async fn handle(self, context: &RequestContext<'_>) -> OffsetDeleteResponse {
        if let Err(error) = context.service.authorize(Operation::Delete, Resource::Group(&self.group_id)) {
            return OffsetDeleteResponse::default().with_error_code(error.code());
        }
        let image = context.broker.replicas.image();
        let find = |name: &str, index| {
            context
                .service
                .authorized_topic_named(Operation::Read, name, &image)
                .and_then(|topic| find_partition(topic, index))
        };
        let requested = self
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|requested| (&topic.name, requested.partition_index)));
        let existing = requested.filter(|&(name, index)| find(name, index).is_ok());
        let partitions = existing.map(|(name, index)| TopicPartition { topic: name.to_string(), index }).collect();
        let coordinator = &context.broker.group_coordinator;
        let (subscribed_topics, deleted) = match coordinator.delete_offsets(&self.group_id, &partitions).await {
            Ok(outcome) => outcome,
            Err(error) => return OffsetDeleteResponse::default().with_error_code(error.code()),
        };
        context
            .service
            .record_changes(describe_offset_changes(AdminAction::DeleteOffsets, &self.group_id, &deleted))
            .await;
        let to_response = |topic: &OffsetDeleteRequestTopic| {
            let allowed = if subscribed_topics.contains(topic.name.as_str()) {
                Err(ErrorCode::GroupSubscribedToTopic)
            } else {
                Ok(())
            };
            let partitions = topic.partitions.iter().map(|requested| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(requested.partition_index)
                    .with_error_code(error_code(&find(&topic.name, requested.partition_index).and(allowed)))
            });
            OffsetDeleteResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        };
        OffsetDeleteResponse::default().with_topics(self.topics.iter().map(to_response).collect())
    }
}
