//! Where partitions start and end, and the offset of a time.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest};

use crate::{Client, Result, StartAt, TopicInfo, check_error_code, single_entry};

pub(crate) const LATEST_TIMESTAMP: i64 = -1;
pub(crate) const EARLIEST_TIMESTAMP: i64 = -2;

impl Client {
    /// The offset that `start` stands for in each of `partitions`.
    pub async fn resolve_offsets(&self, topic: &str, partitions: &[i32], start: StartAt) -> Result<BTreeMap<i32, i64>> {
        let attempt = || async {
            let topic = self.fetch_topic_metadata(topic).await?;
            let look_up = |timestamp| self.list_offsets(&topic, partitions, timestamp);
            match start {
                StartAt::Earliest => look_up(EARLIEST_TIMESTAMP).await,
                StartAt::Latest => look_up(LATEST_TIMESTAMP).await,
                // The end is asked for first, or a record written between the two questions would be missed.
                StartAt::Time(time) => {
                    let (mut offsets, found) = (look_up(LATEST_TIMESTAMP).await?, look_up(time.max(0)).await?);
                    offsets.extend(found.into_iter().filter(|&(_, offset)| offset >= 0));
                    Ok(offsets)
                }
                StartAt::Offset(offset) => {
                    let (starts, ends) = (look_up(EARLIEST_TIMESTAMP).await?, look_up(LATEST_TIMESTAMP).await?);
                    let check = |(index, start): (i32, i64)| match start..=ends[&index] {
                        range if range.contains(&offset) => Ok((index, offset)),
                        range => {
                            let problem =
                                format!("cannot read {}-{index} at offset {offset}, outside {range:?}", topic.name);
                            Err(ApiError::new(ErrorCode::OffsetOutOfRange, problem).into())
                        }
                    };
                    starts.into_iter().map(check).collect()
                }
            }
        };
        self.backoff().retry(attempt).await
    }

    /// With one request to each leader. It has an offset for every one of `partitions`, and for no other.
    async fn list_offsets(&self, topic: &TopicInfo, partitions: &[i32], timestamp: i64) -> Result<BTreeMap<i32, i64>> {
        let (mut by_leader, mut offsets) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeMap::new());
        for &index in partitions {
            by_leader.entry(topic.partition_at_leader(index)?.leader).or_default().insert(index);
        }
        for (leader, indexes) in by_leader {
            // With the epoch named, no offset is given that belongs to a later epoch than this client knows of.
            let ask = |&index| {
                ListOffsetsPartition::default()
                    .with_partition_index(index)
                    .with_current_leader_epoch(topic.partitions[&index].leader_epoch)
                    .with_timestamp(timestamp)
            };
            let asked = ListOffsetsTopic::default()
                .with_name(text(&topic.name))
                .with_partitions(indexes.iter().map(ask).collect());
            let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![asked]);
            let request = request.with_isolation_level(self.options.reads_committed.into());
            let answers =
                single_entry(self.call(&self.cached_address(Some(leader))?, &request, 2..=7).await?.topics)?.partitions;
            let mut answers = BTreeMap::from_iter(answers.into_iter().map(|answer| (answer.partition_index, answer)));
            for index in indexes {
                let answer = single_entry(Vec::from_iter(answers.remove(&index)))?;
                offsets.insert(index, check_error_code(answer.error_code).map(|()| answer.offset)?);
            }
        }
        Ok(offsets)
    }
}
