//! OffsetForLeaderEpoch, which a consumer uses to detect that the log was truncated below its position (KIP-320).

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_metadata::{MetadataImage, Topic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, LeaderEpoch, PartitionId, error_code};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use super::{Handler, RequestContext};
use crate::failover::is_client_epoch_ahead;
use crate::topics::find_topic;

impl Handler for OffsetForLeaderEpochRequest {
    async fn handle(self, context: &RequestContext<'_>) -> OffsetForLeaderEpochResponse {
        let is_behind = |image: &_| {
            self.topics.iter().any(|requested| {
                let topic = find_authorized_topic(context, &requested.topic, image);
                requested.partitions.iter().any(|requested| {
                    is_client_epoch_ahead(image, topic, requested.partition, requested.current_leader_epoch)
                })
            })
        };
        context.broker.wait_for_metadata(is_behind).await;
        // Check leadership first. A deposed leader knows nothing of later epochs, and a consumer would mistake its
        // response for a truncation.
        let image = context.broker.replicas.image();
        let mut to_check = Vec::new();
        for requested in &self.topics {
            if let Ok(topic) = find_authorized_topic(context, &requested.topic, &image) {
                to_check.extend(
                    requested.partitions.iter().map(|partition| PartitionId::new(topic.id, partition.partition)),
                );
            }
        }
        let unconfirmed = context.broker.replicas.unconfirmed_leaderships(to_check).await;
        let topics = self.topics.into_iter().map(|topic| {
            let partitions = topic
                .partitions
                .iter()
                .map(|requested| epoch_end_offset(context, &topic.topic, requested, &unconfirmed))
                .collect();
            OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(partitions)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }
}

/// As in Kafka, the caller needs either ClusterAction on the cluster or Describe on the topic.
fn find_authorized_topic<'a>(
    context: &RequestContext<'_>,
    name: &str,
    image: &'a MetadataImage,
) -> Result<&'a Arc<Topic>, ErrorCode> {
    if context.service.is_allowed(Operation::ClusterAction, Resource::Cluster) {
        find_topic(image, name)
    } else {
        context.service.authorized_topic_named(Operation::Describe, name, image)
    }
}

fn epoch_end_offset(
    context: &RequestContext<'_>,
    topic: &str,
    requested: &OffsetForLeaderPartition,
    unconfirmed: &BTreeSet<PartitionId>,
) -> EpochEndOffset {
    let replica = find_authorized_topic(context, topic, &context.broker.replicas.image())
        .and_then(|topic| context.broker.find_replica(topic, requested.partition));
    let client_epoch = LeaderEpoch::from_wire(requested.current_leader_epoch);
    let end = replica.and_then(|replica| {
        let end = replica.reader().end_of_epoch(LeaderEpoch(requested.leader_epoch), client_epoch)?;
        if unconfirmed.contains(&replica.id()) { Err(ErrorCode::NotLeaderOrFollower) } else { Ok(end) }
    });
    let response = EpochEndOffset::default().with_partition(requested.partition).with_error_code(error_code(&end));
    match end {
        Ok(Some(end)) if requested.leader_epoch >= 0 => {
            response.with_leader_epoch(LeaderEpoch::to_wire(end.epoch)).with_end_offset(end.end_offset.0)
        }
        _ => response,
    }
}
