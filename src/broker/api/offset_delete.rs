//! OffsetDelete.

use floodmark_coordinator::TopicPartition;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code};
use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
use kafka_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::{Handler, RequestContext};
use crate::topics::find_partition;

impl Handler for OffsetDeleteRequest {
    async fn handle(self, call: &RequestContext<'_>) -> OffsetDeleteResponse {
        if let Err(error) = call.authorize(Operation::Delete, Resource::Group(&self.group_id)) {
            return OffsetDeleteResponse::default().with_error_code(error.code());
        }
        let image = call.broker.replicas.image();
        let find = |name: &str, index| {
            call.authorized_topic_named(Operation::Read, name, &image).and_then(|topic| find_partition(topic, index))
        };
        let asked = self
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|asked| (&topic.name, asked.partition_index)));
        let known = asked.filter(|&(name, index)| find(name, index).is_ok());
        let partitions = known.map(|(name, index)| TopicPartition { topic: name.to_string(), index }).collect();
        let read = match call.broker.group_coordinator.delete_offsets(&self.group_id, &partitions).await {
            Ok(read) => read,
            Err(error) => return OffsetDeleteResponse::default().with_error_code(error.code()),
        };
        let answer = |topic: &OffsetDeleteRequestTopic| {
            let allowed =
                if read.contains(topic.name.as_str()) { Err(ErrorCode::GroupSubscribedToTopic) } else { Ok(()) };
            let partitions = topic.partitions.iter().map(|asked| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(asked.partition_index)
                    .with_error_code(error_code(&find(&topic.name, asked.partition_index).and(allowed)))
            });
            OffsetDeleteResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        };
        OffsetDeleteResponse::default().with_topics(self.topics.iter().map(answer).collect())
    }
}
