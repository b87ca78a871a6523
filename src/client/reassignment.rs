//! Moving partitions between brokers.

use floodmark_wire::{ApiError, NodeId};
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest};

use crate::topic_partition::group_by_topic;
use crate::{Client, Result, TopicPartition, check_error_with_message};

/// Far within what one request may list.
const PARTITIONS_PER_REQUEST: usize = 5000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OngoingReassignment {
    pub topic_partition: TopicPartition,
    /// The old and the new.
    pub replicas: Vec<NodeId>,
    pub adding_replicas: Vec<NodeId>,
    pub removing_replicas: Vec<NodeId>,
}

impl OngoingReassignment {
    pub fn target_replicas(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|id| !self.removing_replicas.contains(id)).collect()
    }
}

impl Client {
    /// Begins each move, or cancels it if it has no replicas. Returns those that were refused.
    pub async fn alter_reassignments(
        &self,
        moves: &[(TopicPartition, Option<Vec<NodeId>>)],
    ) -> Result<Vec<(TopicPartition, ApiError)>> {
        let mut refused = Vec::new();
        for some in moves.chunks(PARTITIONS_PER_REQUEST) {
            let partitions = some.iter().map(|(place, replicas)| {
                let replicas = replicas.as_ref().map(|ids| ids.iter().map(|id| BrokerId(id.0)).collect());
                (
                    &*place.topic,
                    ReassignablePartition::default().with_partition_index(place.partition).with_replicas(replicas),
                )
            });
            let topics = group_by_topic(partitions)
                .map(|(name, all)| ReassignableTopic::default().with_name(name).with_partitions(all));
            let request = AlterPartitionReassignmentsRequest::default()
                .with_topics(topics.collect())
                .with_timeout_ms(self.broker_timeout_ms());
            let attempt = || async {
                let response = self.call_any_broker(&request, 0..=1).await?;
                check_error_with_message(response.error_code, &response.error_message).map(|()| response.responses)
            };
            for topic in self.backoff().retry(attempt).await? {
                refused.extend(topic.partitions.iter().filter_map(|answer| {
                    let error = ApiError::check(answer.error_code, answer.error_message.as_deref()).err()?;
                    Some((TopicPartition::new(&topic.name, answer.partition_index), error))
                }));
            }
        }
        Ok(refused)
    }

    /// Those under way, in order.
    pub async fn list_reassignments(&self) -> Result<Vec<OngoingReassignment>> {
        let request =
            ListPartitionReassignmentsRequest::default().with_topics(None).with_timeout_ms(self.broker_timeout_ms());
        let attempt = || async {
            let response = self.call_any_broker(&request, 0..=0).await?;
            check_error_with_message(response.error_code, &response.error_message).map(|()| response.topics)
        };
        let (ids, mut all) = (|ids: &[BrokerId]| ids.iter().map(|id| NodeId(id.0)).collect(), Vec::new());
        for topic in self.backoff().retry(attempt).await? {
            all.extend(topic.partitions.iter().map(|each| OngoingReassignment {
                topic_partition: TopicPartition::new(&topic.name, each.partition_index),
                replicas: ids(&each.replicas),
                adding_replicas: ids(&each.adding_replicas),
                removing_replicas: ids(&each.removing_replicas),
            }));
        }
        all.sort_by(|one, other| one.topic_partition.cmp(&other.topic_partition));
        Ok(all)
    }
}
