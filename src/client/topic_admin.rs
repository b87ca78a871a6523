//! Creating topics, adding partitions and deleting topics. Any broker forwards these requests to the controller.

use floodmark_wire::{ApiError, NodeId, text};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::{BrokerId, CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest};

use crate::{Client, Result, single_entry};

/// A topic to create. The broker's defaults apply to the fields that are left unset.
#[derive(Clone, Debug, Default)]
pub struct NewTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    /// The replicas of each partition. An alternative to `partitions` and `replication_factor`.
    pub assignment: Vec<Vec<NodeId>>,
    pub settings: Vec<(String, String)>,
}

impl Client {
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<()> {
        let assignments = (0..).zip(&topic.assignment).map(|(index, replicas)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(replicas.iter().map(|id| BrokerId(id.0)).collect())
        });
        let configs = topic
            .settings
            .iter()
            .map(|(name, value)| CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value))));
        let creatable = CreatableTopic::default()
            .with_name(text(&topic.name))
            .with_num_partitions(topic.partitions.unwrap_or(-1))
            .with_replication_factor(topic.replication_factor.unwrap_or(-1))
            .with_assignments(assignments.collect())
            .with_configs(configs.collect());
        let request =
            CreateTopicsRequest::default().with_topics(vec![creatable]).with_timeout_ms(self.broker_timeout_ms());
        let result = single_entry(self.call_any_broker(&request, 4..=7).await?.topics)?;
        Ok(ApiError::check(result.error_code, result.error_message.as_deref())?)
    }

    /// Adds partitions to a topic, so that it has `count` in total.
    pub async fn create_partitions(&self, name: &str, count: i32) -> Result<()> {
        let topic = CreatePartitionsTopic::default().with_name(text(name)).with_count(count).with_assignments(None);
        let request =
            CreatePartitionsRequest::default().with_topics(vec![topic]).with_timeout_ms(self.broker_timeout_ms());
        let result = single_entry(self.call_any_broker(&request, 0..=3).await?.results)?;
        Ok(ApiError::check(result.error_code, result.error_message.as_deref())?)
    }

    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        let request =
            DeleteTopicsRequest::default().with_topic_names(vec![text(name)]).with_timeout_ms(self.broker_timeout_ms());
        let result = single_entry(self.call_any_broker(&request, 1..=5).await?.responses)?;
        Ok(ApiError::check(result.error_code, result.error_message.as_deref())?)
    }

    /// The timeout to put into a request. It is shorter than the client's own timeout, so that the broker's error
    /// arrives before the client gives up.
    pub(crate) fn broker_timeout_ms(&self) -> i32 {
        (self.options.request_timeout * 4 / 5).as_millis().try_into().unwrap_or(i32::MAX)
    }
}
