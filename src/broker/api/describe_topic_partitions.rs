//! DescribeTopicPartitions: topic metadata in pages, ordered by topic name, with the eligible leader replicas
//! (KIP-966).

use std::collections::BTreeSet;

use floodmark_metadata::decide::check_topic_name;
use floodmark_metadata::{MetadataImage, Partition, is_internal_topic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition as PartitionEntry,
    DescribeTopicPartitionsResponseTopic as TopicEntry,
};
use kafka_protocol::messages::{BrokerId, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse};

use super::common::endpoints::{BrokerEndpoint, offline_replicas};
use super::common::ids::broker_ids;
use super::{Handler, RequestContext};

impl Handler for DescribeTopicPartitionsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeTopicPartitionsResponse {
        let image = context.broker.replicas.image();
        let mut response = DescribeTopicPartitionsResponse::default();
        let mut names: BTreeSet<&str> = self.topics.iter().map(|topic| topic.name.as_str()).collect();
        let (first_name, first_index) =
            self.cursor.as_ref().map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
        let is_cursor_outside_request = self.cursor.is_some() && !names.is_empty() && !names.contains(first_name);
        if first_index < 0 || is_cursor_outside_request {
            return response
                .with_topics(names.into_iter().map(|name| error_entry(name, ErrorCode::InvalidRequest)).collect());
        }
        if names.is_empty() {
            names.extend(
                image
                    .topics()
                    .map(|topic| &*topic.name)
                    .filter(|name| context.service.is_allowed(Operation::Describe, Resource::Topic(name))),
            );
        }

        let mut partitions_left =
            (self.response_partition_limit.max(1) as usize).min(context.broker.config.partition_page_limit);
        let continue_at = |name, index| Some(Cursor::default().with_topic_name(text(name)).with_partition_index(index));
        for &name in names.range(first_name..) {
            if partitions_left == 0 {
                return response.with_next_cursor(continue_at(name, 0));
            }
            if let Err(error) = context.service.authorize(Operation::Describe, Resource::Topic(name)) {
                response.topics.push(error_entry(name, error).with_is_internal(false));
                continue;
            }
            let operations = context.service.authorized_operations(Resource::Topic(name), true);
            let Some(topic) = image.topic_named(name) else {
                let error =
                    check_topic_name(name).map_or_else(|error| error.code(), |()| ErrorCode::UnknownTopicOrPartition);
                response.topics.push(error_entry(name, error).with_topic_authorized_operations(operations));
                continue;
            };
            let mut remaining = image.partitions_of(topic.id, if name == first_name { first_index } else { 0 });
            let page: Vec<_> = remaining
                .by_ref()
                .take(partitions_left)
                .map(|(index, partition)| describe_partition(&image, index, partition, context))
                .collect();
            partitions_left -= page.len();
            let entry = topic_entry(name).with_topic_id(topic.id.uuid()).with_topic_authorized_operations(operations);
            response.topics.push(entry.with_partitions(page));
            if let Some((index, _)) = remaining.next() {
                return response.with_next_cursor(continue_at(name, index));
            }
        }
        response
    }
}

fn topic_entry(name: &str) -> TopicEntry {
    TopicEntry::default().with_name(Some(text(name))).with_is_internal(is_internal_topic(name))
}

fn error_entry(name: &str, error: ErrorCode) -> TopicEntry {
    topic_entry(name).with_error_code(error.code())
}

fn describe_partition(
    image: &MetadataImage,
    index: i32,
    partition: &Partition,
    context: &RequestContext<'_>,
) -> PartitionEntry {
    PartitionEntry::default()
        .with_partition_index(index)
        .with_leader_id(
            BrokerEndpoint::of_leader(image, partition, &context.client.listener)
                .map_or(BrokerId(-1), |leader| leader.id()),
        )
        .with_leader_epoch(partition.leader_epoch.0)
        .with_replica_nodes(broker_ids(&partition.replicas))
        .with_isr_nodes(broker_ids(&partition.in_sync_replicas))
        .with_eligible_leader_replicas(Some(broker_ids(&partition.eligible_replicas)))
        .with_last_known_elr(Some(broker_ids(&partition.last_known_replicas)))
        .with_offline_replicas(offline_replicas(image, partition, &context.client.listener))
}
