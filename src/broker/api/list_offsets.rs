//! ListOffsets. v2 adds the isolation level, v4 leader epochs, and v5 OFFSET_NOT_AVAILABLE. v7, v8, v9 and v11 each add
//! one special timestamp.

use std::collections::BTreeSet;

use floodmark_replication::{IsolationLevel, OffsetQuery};
use floodmark_security::{Operation, Resource};
use floodmark_storage::TimestampAndOffset;
use floodmark_wire::{ErrorCode, LeaderEpoch, PartitionId};
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::{Handler, RequestContext};
use crate::failover::is_client_epoch_ahead;
use crate::service::duplicates::find_duplicates;
use crate::topics::find_topic;

/// A tool that gives this as its replica id may ask any replica for the end of its log.
const DEBUGGING_REPLICA_ID: i32 = -2;
const LATEST_TIMESTAMP: i64 = -1;

impl Handler for ListOffsetsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ListOffsetsResponse {
        let is_behind = |image: &_| {
            self.topics.iter().any(|requested| {
                let topic = context.service.authorized_topic_named(Operation::Describe, &requested.name, image);
                requested.partitions.iter().any(|requested| {
                    is_client_epoch_ahead(image, topic, requested.partition_index, requested.current_leader_epoch)
                })
            })
        };
        context.broker.wait_for_metadata(is_behind).await;
        let is_debugging = self.replica_id.0 == DEBUGGING_REPLICA_ID;
        let unconfirmed =
            if is_debugging { BTreeSet::new() } else { find_unconfirmed_leaderships(context, &self).await };
        let requested = self
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|partition| (&topic.name, partition.partition_index)));
        let duplicates = find_duplicates(requested);
        let mut seen = BTreeSet::new();
        let mut topics = Vec::new();
        for topic in &self.topics {
            let mut partitions = Vec::new();
            for requested in &topic.partitions {
                // A partition that is named twice gets one entry, with an error.
                let key = (&topic.name, requested.partition_index);
                if !seen.insert(key) {
                    continue;
                }
                let found = if duplicates.contains(&key) {
                    Err(ErrorCode::InvalidRequest)
                } else {
                    find_offset(context, &self, &topic.name, requested, &unconfirmed).await
                };
                let response = ListOffsetsPartitionResponse::default().with_partition_index(requested.partition_index);
                partitions.push(match found {
                    Ok(Some(found)) => {
                        let leader_epoch = found.leader_epoch.filter(|_| context.header.version >= 4);
                        response
                            .with_offset(found.offset.0)
                            .with_timestamp(found.timestamp)
                            .with_leader_epoch(LeaderEpoch::to_wire(leader_epoch))
                    }
                    Ok(None) => response,
                    Err(ErrorCode::OffsetNotAvailable) if context.header.version < 5 => {
                        response.with_error_code(ErrorCode::LeaderNotAvailable.code())
                    }
                    Err(error) => response.with_error_code(error.code()),
                });
            }
            topics.push(ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions));
        }
        topics.retain(|topic| !topic.partitions.is_empty());
        ListOffsetsResponse::default().with_topics(topics)
    }
}

/// Runs a leadership check on each partition whose latest offset is requested, because a deposed leader would return a
/// stale offset. Returns the partitions that failed the check.
async fn find_unconfirmed_leaderships(
    context: &RequestContext<'_>,
    request: &ListOffsetsRequest,
) -> BTreeSet<PartitionId> {
    let image = context.broker.replicas.image();
    let mut to_check = Vec::new();
    for requested in &request.topics {
        let Ok(topic) = context.service.authorized_topic_named(Operation::Describe, &requested.name, &image) else {
            continue;
        };
        let latest = requested.partitions.iter().filter(|partition| partition.timestamp == LATEST_TIMESTAMP);
        to_check.extend(latest.map(|partition| PartitionId::new(topic.id, partition.partition_index)));
    }
    context.broker.replicas.unconfirmed_leaderships(to_check).await
}

async fn find_offset(
    context: &RequestContext<'_>,
    request: &ListOffsetsRequest,
    topic: &str,
    requested: &ListOffsetsPartition,
    unconfirmed: &BTreeSet<PartitionId>,
) -> Result<Option<TimestampAndOffset>, ErrorCode> {
    context.service.authorize(Operation::Describe, Resource::Topic(topic))?;
    let query = match (requested.timestamp, context.header.version) {
        (time @ 0.., _) => OffsetQuery::AtOrAfter(time),
        (LATEST_TIMESTAMP, _) if request.replica_id.0 == DEBUGGING_REPLICA_ID => OffsetQuery::LogEnd,
        (LATEST_TIMESTAMP, _) => OffsetQuery::Latest,
        // -4 asks for the earliest local offset. Without tiered storage, that is the earliest offset.
        (-2, _) | (-4, 8..) => OffsetQuery::Earliest,
        (-3, 7..) => OffsetQuery::MaxTimestamp,
        // -6 asks for the first offset that waits to be copied to tiered storage.
        (-5, 9..) | (-6, 11..) => OffsetQuery::Tiered,
        _ => return Err(ErrorCode::UnsupportedVersion),
    };
    let replica =
        context.broker.find_replica(find_topic(&context.broker.replicas.image(), topic)?, requested.partition_index)?;
    let isolation = IsolationLevel::from_wire(request.isolation_level);
    let client_epoch = LeaderEpoch::from_wire(requested.current_leader_epoch);
    let found = replica.reader().find_offset(query, isolation, client_epoch).await?;
    if unconfirmed.contains(&replica.id()) { Err(ErrorCode::NotLeaderOrFollower) } else { Ok(found) }
}
