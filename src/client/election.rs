//! Asking for partitions' leaders to be elected (KIP-460). Any broker forwards this to the controller.

use floodmark_wire::ApiError;
use kafka_protocol::messages::ElectLeadersRequest;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;

use crate::topic_partition::group_by_topic;
use crate::{Client, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElectionType {
    /// Hands a partition to its first replica, if that is in sync.
    Preferred = 0,
    /// Gives a leaderless partition to a live replica, even one that lacks acknowledged records.
    Unclean = 1,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ElectionResult {
    pub topic: String,
    pub partition: i32,
    /// `ElectionNotNeeded` if the partition already had the leader that was asked for.
    pub outcome: std::result::Result<(), ApiError>,
}

impl Client {
    /// Holds an election for the given partitions, or else for all that need one. The results come sorted.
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
        results.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        Ok(results)
    }
}

fn to_topic_partitions(partitions: &[(&str, i32)]) -> Vec<TopicPartitions> {
    let entry = |(topic, indexes)| TopicPartitions::default().with_topic(topic).with_partitions(indexes);
    group_by_topic(partitions.iter().copied()).map(entry).collect()
}
