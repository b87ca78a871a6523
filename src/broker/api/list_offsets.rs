//! ListOffsets. v2 adds the isolation level, v4 leader epochs, v5 OFFSET_NOT_AVAILABLE, and v7 to v9 a special timestamp each.

use std::collections::BTreeSet;

use floodmark_replication::{IsolationLevel, OffsetQuery};
use floodmark_security::{Operation, Resource};
use floodmark_storage::TimestampAndOffset;
use floodmark_wire::{ErrorCode, LeaderEpoch, PartitionId};
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::shared::find_duplicates;
use super::{Handler, RequestContext};
use crate::failover::is_client_epoch_ahead;
use crate::topics::find_topic;

/// A tool that gives this as its replica id may ask any replica for the end of its log.
const DEBUGGING_REPLICA_ID: i32 = -2;
const LATEST_TIMESTAMP: i64 = -1;

impl Handler for ListOffsetsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> ListOffsetsResponse {
        let is_behind = |image: &_| {
            self.topics.iter().any(|asked| {
                let topic = call.authorized_topic_named(Operation::Describe, &asked.name, image);
                asked
                    .partitions
                    .iter()
                    .any(|asked| is_client_epoch_ahead(image, topic, asked.partition_index, asked.current_leader_epoch))
            })
        };
        call.broker.wait_for_metadata(is_behind).await;
        let is_debugging = self.replica_id.0 == DEBUGGING_REPLICA_ID;
        let unconfirmed = if is_debugging { BTreeSet::new() } else { find_unconfirmed_leaderships(call, &self).await };
        let asked = self
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|partition| (&topic.name, partition.partition_index)));
        let (repeated, mut answered, mut topics) = (find_duplicates(asked), BTreeSet::new(), Vec::new());
        for topic in &self.topics {
            let mut partitions = Vec::new();
            for asked in topic.partitions.iter().filter(|asked| answered.insert((&topic.name, asked.partition_index))) {
                let found = match repeated.contains(&(&topic.name, asked.partition_index)) {
                    true => Err(ErrorCode::InvalidRequest),
                    false => find_offset(call, &self, &topic.name, asked, &unconfirmed).await,
                };
                let answer = ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
                partitions.push(match found {
                    Ok(Some(found)) => {
                        answer.with_offset(found.offset.0).with_timestamp(found.timestamp).with_leader_epoch(
                            LeaderEpoch::to_wire(found.leader_epoch.filter(|_| call.header.version >= 4)),
                        )
                    }
                    Ok(None) => answer,
                    Err(ErrorCode::OffsetNotAvailable) if call.header.version < 5 => {
                        answer.with_error_code(ErrorCode::LeaderNotAvailable.code())
                    }
                    Err(error) => answer.with_error_code(error.code()),
                });
            }
            topics.push(ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions));
        }
        topics.retain(|topic| !topic.partitions.is_empty());
        ListOffsetsResponse::default().with_topics(topics)
    }
}

/// A deposed leader's end is stale, so each that is asked for one first makes sure that it has no successor. Returns
/// those that could not.
async fn find_unconfirmed_leaderships(
    call: &RequestContext<'_>,
    request: &ListOffsetsRequest,
) -> BTreeSet<PartitionId> {
    let (image, mut ends) = (call.broker.replicas.image(), Vec::new());
    for (topic, asked) in request
        .topics
        .iter()
        .filter_map(|asked| Some((call.authorized_topic_named(Operation::Describe, &asked.name, &image).ok()?, asked)))
    {
        let latest = asked.partitions.iter().filter(|asked| asked.timestamp == LATEST_TIMESTAMP);
        ends.extend(latest.map(|asked| PartitionId::new(topic.id, asked.partition_index)));
    }
    call.broker.replicas.unconfirmed_leaderships(ends).await
}

async fn find_offset(
    call: &RequestContext<'_>,
    request: &ListOffsetsRequest,
    topic: &str,
    asked: &ListOffsetsPartition,
    unconfirmed: &BTreeSet<PartitionId>,
) -> Result<Option<TimestampAndOffset>, ErrorCode> {
    call.authorize(Operation::Describe, Resource::Topic(topic))?;
    let query = match (asked.timestamp, call.header.version) {
        (time @ 0.., _) => OffsetQuery::AtOrAfter(time),
        (LATEST_TIMESTAMP, _) if request.replica_id.0 == DEBUGGING_REPLICA_ID => OffsetQuery::LogEnd,
        (LATEST_TIMESTAMP, _) => OffsetQuery::Latest,
        // -4 asks for the earliest local offset, and nothing here is anywhere else.
        (-2, _) | (-4, 8..) => OffsetQuery::Earliest,
        (-3, 7..) => OffsetQuery::MaxTimestamp,
        (-5, 9..) => OffsetQuery::LatestTiered,
        _ => return Err(ErrorCode::UnsupportedVersion),
    };
    let replica = call.broker.find_replica(find_topic(&call.broker.replicas.image(), topic)?, asked.partition_index)?;
    let found = replica
        .find_offset(
            query,
            IsolationLevel::from_wire(request.isolation_level),
            LeaderEpoch::from_wire(asked.current_leader_epoch),
        )
        .await?;
    if unconfirmed.contains(&replica.id()) { Err(ErrorCode::NotLeaderOrFollower) } else { Ok(found) }
}
