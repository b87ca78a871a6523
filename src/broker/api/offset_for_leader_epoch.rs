//! OffsetForLeaderEpoch, by which a consumer finds out that the log was truncated under it (KIP-320).

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_metadata::{Image, Topic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, LeaderEpoch, PartitionId, error_code};
use kafka_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use kafka_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use super::{Call, Handler};
use crate::failover::is_later_epoch;
use crate::topics::find_topic;

impl Handler for OffsetForLeaderEpochRequest {
    async fn handle(self, call: &Call<'_>) -> OffsetForLeaderEpochResponse {
        let is_behind = |image: &_| {
            self.topics.iter().any(|asked| {
                let topic = find(call, &asked.topic, image);
                asked
                    .partitions
                    .iter()
                    .any(|asked| is_later_epoch(image, topic, asked.partition, asked.current_leader_epoch))
            })
        };
        call.broker.catch_up(is_behind).await;
        // A deposed leader knows nothing of later epochs, and a consumer would take that for a truncation.
        let (image, mut all) = (call.broker.replicas.image(), Vec::new());
        for (topic, asked) in
            self.topics.iter().filter_map(|asked| Some((find(call, &asked.topic, &image).ok()?, asked)))
        {
            all.extend(asked.partitions.iter().map(|asked| PartitionId::new(topic.id, asked.partition)));
        }
        let unconfirmed = call.broker.replicas.unconfirmed(all).await;
        let topics = self.topics.into_iter().map(|topic| {
            let partitions =
                topic.partitions.iter().map(|asked| answer(call, &topic.topic, asked, &unconfirmed)).collect();
            OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(partitions)
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    }
}

fn find<'a>(call: &Call<'_>, name: &str, image: &'a Image) -> Result<&'a Arc<Topic>, ErrorCode> {
    match call.may(Operation::ClusterAction, Resource::Cluster) {
        true => find_topic(image, name),
        false => call.topic_named(Operation::Describe, name, image),
    }
}

fn answer(
    call: &Call<'_>,
    topic: &str,
    asked: &OffsetForLeaderPartition,
    unconfirmed: &BTreeSet<PartitionId>,
) -> EpochEndOffset {
    let replica =
        find(call, topic, &call.broker.replicas.image()).and_then(|topic| call.broker.replica(topic, asked.partition));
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
