//! OffsetForLeaderEpoch, by which a consumer finds out that the log was truncated under it (KIP-320).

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
    async fn handle(self, call: &RequestContext<'_>) -> OffsetForLeaderEpochResponse {
        let is_behind = |image: &_| {
            self.topics.iter().any(|asked| {
                let topic = find_authorized_topic(call, &asked.topic, image);
                asked
                    .partitions
                    .iter()
                    .any(|asked| is_client_epoch_ahead(image, topic, asked.partition, asked.current_leader_epoch))
            })
        };
        call.broker.wait_for_metadata(is_behind).await;
        // A deposed leader knows nothing of later epochs, and a consumer would take that for a truncation.
        let (image, mut all) = (call.broker.replicas.image(), Vec::new());
        for (topic, asked) in self
            .topics
            .iter()
            .filter_map(|asked| Some((find_authorized_topic(call, &asked.topic, &image).ok()?, asked)))
        {
            all.extend(asked.partitions.iter().map(|asked| PartitionId::new(topic.id, asked.partition)));
        }
        let unconfirmed = call.broker.replicas.unconfirmed_leaderships(all).await;
        let topics = self.topics.into_iter().map(|topic| {
            let partitions = topic
                .partitions
                .iter()
                .map(|asked| epoch_end_offset(call, &topic.topic, asked, &unconfirmed))
                .collect();
            OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(partitions)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }
}

fn find_authorized_topic<'a>(
    call: &RequestContext<'_>,
    name: &str,
    image: &'a MetadataImage,
) -> Result<&'a Arc<Topic>, ErrorCode> {
    match call.is_allowed(Operation::ClusterAction, Resource::Cluster) {
        true => find_topic(image, name),
        false => call.authorized_topic_named(Operation::Describe, name, image),
    }
}

fn epoch_end_offset(
    call: &RequestContext<'_>,
    topic: &str,
    asked: &OffsetForLeaderPartition,
    unconfirmed: &BTreeSet<PartitionId>,
) -> EpochEndOffset {
    let replica = find_authorized_topic(call, topic, &call.broker.replicas.image())
        .and_then(|topic| call.broker.find_replica(topic, asked.partition));
    let believed = LeaderEpoch::from_wire(asked.current_leader_epoch);
    let end = replica.and_then(|replica| {
        let end = replica.end_of_epoch(LeaderEpoch(asked.leader_epoch), believed)?;
        if unconfirmed.contains(&replica.id()) { Err(ErrorCode::NotLeaderOrFollower) } else { Ok(end) }
    });
    let answer = EpochEndOffset::default().with_partition(asked.partition).with_error_code(error_code(&end));
    match end {
        Ok(Some(end)) if asked.leader_epoch >= 0 => {
            answer.with_leader_epoch(LeaderEpoch::to_wire(end.epoch)).with_end_offset(end.end_offset.0)
        }
        _ => answer,
    }
}
