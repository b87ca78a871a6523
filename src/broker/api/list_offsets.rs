//! ListOffsets. v4 adds leader epochs, v5 OFFSET_NOT_AVAILABLE, and v7 to v9 a special timestamp each.

use floodmark_replication::OffsetQuery;
use floodmark_storage::TimedOffset;
use floodmark_wire::{ErrorCode, LeaderEpoch};
use kafka_protocol::messages::list_offsets_request::ListOffsetsPartition;
use kafka_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use kafka_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};

use super::shared::repeated;
use super::{Call, Handler};
use crate::broker::find_topic;

/// A tool that gives this as its replica id may ask any replica for the end of its log.
const DEBUGGING_REPLICA: i32 = -2;

impl Handler for ListOffsetsRequest {
    async fn handle(self, call: &Call<'_>) -> ListOffsetsResponse {
        let asked = self
            .topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|partition| (&topic.name, partition.partition_index)));
        let (repeated, mut topics) = (repeated(asked), Vec::new());
        for topic in &self.topics {
            let mut partitions = Vec::new();
            for asked in &topic.partitions {
                let found = match repeated.contains(&(&topic.name, asked.partition_index)) {
                    true => Err(ErrorCode::InvalidRequest),
                    false => find(call, &topic.name, asked, self.replica_id.0 == DEBUGGING_REPLICA).await,
                };
                let answer = ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
                partitions.push(match found {
                    Ok(Some(found)) => answer
                        .with_offset(found.offset.0)
                        .with_timestamp(found.timestamp)
                        .with_leader_epoch(LeaderEpoch::to_wire(found.leader_epoch.filter(|_| call.head.version >= 4))),
                    Ok(None) => answer,
                    Err(ErrorCode::OffsetNotAvailable) if call.head.version < 5 => {
                        answer.with_error_code(ErrorCode::LeaderNotAvailable.code())
                    }
                    Err(error) => answer.with_error_code(error.code()),
                });
            }
            topics.push(ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions));
        }
        ListOffsetsResponse::default().with_topics(topics)
    }
}

async fn find(
    call: &Call<'_>,
    topic: &str,
    asked: &ListOffsetsPartition,
    is_debugging: bool,
) -> Result<Option<TimedOffset>, ErrorCode> {
    let query = match (asked.timestamp, call.head.version) {
        (time @ 0.., _) => OffsetQuery::AtOrAfter(time),
        (-1, _) if is_debugging => OffsetQuery::LogEnd,
        (-1, _) => OffsetQuery::Latest,
        // -4 asks for the earliest local offset, and nothing here is anywhere else.
        (-2, _) | (-4, 8..) => OffsetQuery::Earliest,
        (-3, 7..) => OffsetQuery::MaxTimestamp,
        (-5, 9..) => OffsetQuery::LatestTiered,
        _ => return Err(ErrorCode::UnsupportedVersion),
    };
    let replica = call.broker.replica(find_topic(&call.broker.replicas.image(), topic)?, asked.partition_index)?;
    replica.find_offset(query, LeaderEpoch::from_wire(asked.current_leader_epoch)).await
}
