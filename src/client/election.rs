//! Requesting leader elections with ElectLeaders (KIP-460). Any broker forwards the request to the controller.

use floodmark_wire::ApiError;
use kafka_protocol::messages::ElectLeadersRequest;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;

use crate::topic_partition::group_by_topic;
use crate::{Client, Result};

/// The kind of election. Each variant has its value in the ElectLeaders request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElectionType {
    /// Makes the partition's first replica the leader, if it is in sync.
    Preferred = 0,
    /// Elects a live replica of a leaderless partition, even one that lacks acknowledged records.
    Unclean = 1,
}

/// The result of the election in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ElectionResult {
    pub topic: String,
    pub partition: i32,
    /// The error is `ElectionNotNeeded` if the partition already had a suitable leader.
    pub outcome: std::result::Result<(), ApiError>,
}

impl Client {
    /// Holds elections for `partitions`, or for all partitions that need one if that is `None`. The results are sorted
    /// by partition.
    pub async fn elect_leaders(
        &self,
        election: ElectionType,
        partitions: Option<&[(&str, i32)]>,
    ) -> Result<Vec<ElectionResult>> {
        let request = ElectLeadersRequest::default()
            .with_election_type(election as i8)
            .with_topic_partitions(partitions.map(to_topic_partitions))
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.call_any_broker(&request, 1..=2).await?;
        ApiError::check(response.error_code, Some("the elections could not be held"))?;
        let results = response.replica_election_results.iter().flat_map(|topic| {
            topic.partition_result.iter().map(|result| ElectionResult {
                topic: topic.topic.to_string(),
                partition: result.partition_id,
                outcome: ApiError::check(result.error_code, result.error_message.as_deref()),
            })
        });
        let mut results: Vec<_> = results.collect();
        results.sort_by(|one, other| (&one.topic, one.partition).cmp(&(&other.topic, other.partition)));
        Ok(results)
    }
}

fn to_topic_partitions(partitions: &[(&str, i32)]) -> Vec<TopicPartitions> {
    let entry = |(topic, indexes)| TopicPartitions::default().with_topic(topic).with_partitions(indexes);
    group_by_topic(partitions.iter().copied()).map(entry).collect()
}
