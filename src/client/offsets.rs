//! Looking up offsets with ListOffsets: the start or end of a partition, or the offset for a timestamp.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest};

use crate::{Client, Result, StartAt, TopicInfo, single_entry};

/// The special ListOffsets timestamp that requests the end of a partition.
pub(crate) const LATEST_TIMESTAMP: i64 = -1;
/// The special ListOffsets timestamp that requests the start of a partition.
pub(crate) const EARLIEST_TIMESTAMP: i64 = -2;

impl Client {
    /// Returns the offset that `start` stands for in each of `partitions`. An explicit offset that lies outside a
    /// partition is an error.
    pub async fn resolve_offsets(&self, topic: &str, partitions: &[i32], start: StartAt) -> Result<BTreeMap<i32, i64>> {
        let attempt = || async {
            let topic = self.fetch_topic_metadata(topic).await?;
            let look_up = |timestamp| self.list_offsets(&topic, partitions, timestamp);
            match start {
                StartAt::Earliest => look_up(EARLIEST_TIMESTAMP).await,
                StartAt::Latest => look_up(LATEST_TIMESTAMP).await,
                // A partition with no record that recent starts at its end. The end is looked up first. In the other
                // order, a record written between the two requests would be skipped.
                StartAt::Time(time) => {
                    let mut offsets = look_up(LATEST_TIMESTAMP).await?;
                    let found = look_up(time.max(0)).await?;
                    offsets.extend(found.into_iter().filter(|&(_, offset)| offset >= 0));
                    Ok(offsets)
                }
                StartAt::Offset(offset) => {
                    let starts = look_up(EARLIEST_TIMESTAMP).await?;
                    let ends = look_up(LATEST_TIMESTAMP).await?;
                    let mut offsets = BTreeMap::new();
                    for (index, log_start) in starts {
                        let range = log_start..=ends[&index];
                        if !range.contains(&offset) {
                            let problem =
                                format!("cannot read {}-{index} at offset {offset}, outside {range:?}", topic.name);
                            return Err(ApiError::new(ErrorCode::OffsetOutOfRange, problem).into());
                        }
                        offsets.insert(index, offset);
                    }
                    Ok(offsets)
                }
            }
        };
        self.backoff().retry(attempt).await
    }

    /// Sends one ListOffsets request to each leader. The result has an offset for every one of `partitions`, and for no
    /// other partition.
    async fn list_offsets(&self, topic: &TopicInfo, partitions: &[i32], timestamp: i64) -> Result<BTreeMap<i32, i64>> {
        let mut by_leader = BTreeMap::<_, BTreeSet<_>>::new();
        for &index in partitions {
            by_leader.entry(topic.partition_at_leader(index)?.leader).or_default().insert(index);
        }
        let mut offsets = BTreeMap::new();
        for (leader, indexes) in by_leader {
            // Sending the leader epoch ensures that no returned offset belongs to a later epoch than this client knows.
            let to_request_partition = |&index| {
                ListOffsetsPartition::default()
                    .with_partition_index(index)
                    .with_current_leader_epoch(topic.partitions[&index].leader_epoch)
                    .with_timestamp(timestamp)
            };
            let request_topic = ListOffsetsTopic::default()
                .with_name(text(&topic.name))
                .with_partitions(indexes.iter().map(to_request_partition).collect());
            let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![request_topic]);
            let request = request.with_isolation_level(self.options.reads_committed.into());
            let response = self.call(&self.cached_address(Some(leader))?, &request, 2..=7).await?;
            let results = single_entry(response.topics)?.partitions;
            let mut results = BTreeMap::from_iter(results.into_iter().map(|result| (result.partition_index, result)));
            for index in indexes {
                let result = single_entry(results.remove(&index))?;
                if let Some(code) = ErrorCode::try_from_code(result.error_code) {
                    let problem = format!("broker {leader} cannot give the offsets of {}-{index}", topic.name);
                    return Err(ApiError::new(code, problem).into());
                }
                offsets.insert(index, result.offset);
            }
        }
        Ok(offsets)
    }
}
