//! Asking for partitions' leaders to be elected (KIP-460). Any broker forwards this to the controller.

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::ElectLeadersRequest;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;

use crate::{Client, Result, check};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Election {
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
        election: Election,
        partitions: Option<&[(&str, i32)]>,
    ) -> Result<Vec<ElectionResult>> {
        let request = ElectLeadersRequest::default()
            .with_election_type(election as i8)
            .with_topic_partitions(partitions.map(by_topic))
            .with_timeout_ms(self.broker_timeout_ms());
        let response = self.call_any(&request, 1..=2).await?;
        check(response.error_code)?;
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

fn by_topic(partitions: &[(&str, i32)]) -> Vec<TopicPartitions> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for &(topic, index) in partitions {
        topics.entry(topic).or_default().push(index);
    }
    let entry = |(topic, indexes)| TopicPartitions::default().with_topic(text(topic)).with_partitions(indexes);
    topics.into_iter().map(entry).collect()
}
