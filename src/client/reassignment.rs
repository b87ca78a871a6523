//! Starting, cancelling and listing partition reassignments.

use floodmark_wire::{ApiError, NodeId};
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, BrokerId, ListPartitionReassignmentsRequest};

use crate::topic_partition::group_by_topic;
use crate::{Client, Result, TopicPartition, check_error_with_message};

/// How many partitions one request lists. This is well below the broker's limit.
const PARTITIONS_PER_REQUEST: usize = 5000;

/// A reassignment that is in progress.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OngoingReassignment {
    pub topic_partition: TopicPartition,
    /// The union of the original and the target replicas.
    pub replicas: Vec<NodeId>,
    pub adding_replicas: Vec<NodeId>,
    pub removing_replicas: Vec<NodeId>,
}

impl OngoingReassignment {
    /// The replicas that the partition will have when the reassignment completes.
    pub fn target_replicas(&self) -> Vec<NodeId> {
        self.replicas.iter().copied().filter(|id| !self.removing_replicas.contains(id)).collect()
    }
}

impl Client {
    /// Reassigns each partition to the given replicas, or cancels its reassignment if they are `None`. Returns the
    /// partitions that were rejected.
    pub async fn alter_reassignments(
        &self,
        moves: &[(TopicPartition, Option<Vec<NodeId>>)],
    ) -> Result<Vec<(TopicPartition, ApiError)>> {
        let mut rejected = Vec::new();
        for chunk in moves.chunks(PARTITIONS_PER_REQUEST) {
            let partitions = chunk.iter().map(|(topic_partition, replicas)| {
                let replicas = replicas.as_ref().map(|ids| ids.iter().map(|id| BrokerId(id.0)).collect());
                let entry = ReassignablePartition::default()
                    .with_partition_index(topic_partition.partition)
                    .with_replicas(replicas);
                (&*topic_partition.topic, entry)
            });
            let topics = group_by_topic(partitions)
                .map(|(name, partitions)| ReassignableTopic::default().with_name(name).with_partitions(partitions));
            let request = AlterPartitionReassignmentsRequest::default()
                .with_topics(topics.collect())
                .with_timeout_ms(self.broker_timeout_ms());
            let attempt = || async {
                let response = self.call_any_broker(&request, 0..=1).await?;
                check_error_with_message(response.error_code, &response.error_message).map(|()| response.responses)
            };
            for topic in self.backoff().retry(attempt).await? {
                for result in &topic.partitions {
                    if let Err(error) = ApiError::check(result.error_code, result.error_message.as_deref()) {
                        rejected.push((TopicPartition::new(&topic.name, result.partition_index), error));
                    }
                }
            }
        }
        Ok(rejected)
    }

    /// Lists the reassignments in progress, sorted by partition.
    pub async fn list_reassignments(&self) -> Result<Vec<OngoingReassignment>> {
        let request =
            ListPartitionReassignmentsRequest::default().with_topics(None).with_timeout_ms(self.broker_timeout_ms());
        let attempt = || async {
            let response = self.call_any_broker(&request, 0..=0).await?;
            check_error_with_message(response.error_code, &response.error_message).map(|()| response.topics)
        };
        let to_node_ids = |ids: &[BrokerId]| ids.iter().map(|id| NodeId(id.0)).collect();
        let mut reassignments = Vec::new();
        for topic in self.backoff().retry(attempt).await? {
            reassignments.extend(topic.partitions.iter().map(|partition| OngoingReassignment {
                topic_partition: TopicPartition::new(&topic.name, partition.partition_index),
                replicas: to_node_ids(&partition.replicas),
                adding_replicas: to_node_ids(&partition.adding_replicas),
                removing_replicas: to_node_ids(&partition.removing_replicas),
            }));
        }
        reassignments.sort_by(|one, other| one.topic_partition.cmp(&other.topic_partition));
        Ok(reassignments)
    }
}
