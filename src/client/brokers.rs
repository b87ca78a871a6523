//! Administering brokers: listing and unregistering them, and inspecting their log directories and moving replicas
//! between those.

use bytes::Bytes;
use floodmark_wire::{ApiError, ErrorCode, NodeId, OPERATOR_QUERY_TAG, text};
use kafka_protocol::messages::alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, BrokerId, DescribeClusterRequest, DescribeLogDirsRequest, UnregisterBrokerRequest,
};

use crate::{Client, Result, TopicPartition, check_error_code, check_error_with_message, single_entry};

/// A registered broker, as DescribeCluster reports it.
#[derive(Clone, Debug)]
pub struct BrokerInfo {
    pub id: NodeId,
    pub rack: Option<String>,
    pub is_fenced: bool,
}

/// One log directory of a broker, as DescribeLogDirs reports it.
#[derive(Clone, Debug)]
pub struct LogDirDescription {
    pub path: String,
    pub has_failed: bool,
    /// Whether the directory is to get no new replicas.
    pub is_cordoned: bool,
    /// The usable and the total bytes of the directory's file system, if the broker reports them.
    pub usable_and_total_bytes: Option<(u64, u64)>,
    pub logs: Vec<ReplicaLogInfo>,
}

/// One replica's log in a log directory.
#[derive(Clone, Debug)]
pub struct ReplicaLogInfo {
    pub topic_partition: TopicPartition,
    pub bytes: u64,
    /// Whether this log is the destination of a move from another of the broker's log directories.
    pub is_future: bool,
}

impl Client {
    /// Lists all registered brokers, including fenced ones.
    pub async fn describe_brokers(&self) -> Result<Vec<BrokerInfo>> {
        let response =
            self.call_any_broker(&DescribeClusterRequest::default().with_include_fenced_brokers(true), 2..=2).await?;
        check_error_with_message(response.error_code, &response.error_message)?;
        let brokers = response.brokers.into_iter().map(|broker| BrokerInfo {
            id: NodeId(broker.broker_id.0),
            rack: broker.rack.map(|rack| rack.to_string()),
            is_fenced: broker.is_fenced,
        });
        Ok(brokers.collect())
    }

    pub async fn unregister_broker(&self, broker: NodeId) -> Result<()> {
        let request = UnregisterBrokerRequest::default().with_broker_id(BrokerId(broker.0));
        // Prefer to send the request to a different broker. The unregistered one closes its client connections, perhaps
        // before it has responded.
        let live_brokers = self.fetch_metadata(Some(&[]), false).await?.brokers;
        let response = match live_brokers.iter().find(|(id, _)| **id != broker) {
            Some((_, address)) => self.call(address, &request, 0..=0).await?,
            None => self.call_any_broker(&request, 0..=0).await?,
        };
        check_error_with_message(response.error_code, &response.error_message)
    }

    pub async fn describe_log_dirs(&self, broker: NodeId) -> Result<Vec<LogDirDescription>> {
        let address = self.find_broker_address(broker).await?;
        let response = self.call(&address, &DescribeLogDirsRequest::default().with_topics(None), 1..=5).await?;
        check_error_code(response.error_code)?;
        let directories = response.results.into_iter().map(|directory| {
            let logs = directory.topics.iter().flat_map(|topic| {
                topic.partitions.iter().map(|log| ReplicaLogInfo {
                    topic_partition: TopicPartition::new(&topic.name, log.partition_index),
                    bytes: log.partition_size.max(0) as u64,
                    is_future: log.is_future_key,
                })
            });
            // The broker sends -1 for a size that it does not know.
            let usable_bytes = directory.usable_bytes.try_into().ok();
            let total_bytes = directory.total_bytes.try_into().ok();
            LogDirDescription {
                path: directory.log_dir.to_string(),
                has_failed: directory.error_code != 0,
                is_cordoned: directory.is_cordoned,
                usable_and_total_bytes: usable_bytes.zip(total_bytes),
                logs: logs.collect(),
            }
        });
        Ok(directories.collect())
    }

    /// Sends an operator query to `broker`, or to any broker, and returns the encoded answer. That is `None` from Apache
    /// Kafka, which ignores the tagged field that carries the query.
    pub async fn send_operator_query(&self, broker: Option<NodeId>, query: Bytes) -> Result<Option<Bytes>> {
        let request = DescribeClusterRequest::default().with_unknown_tagged_field(OPERATOR_QUERY_TAG, query);
        let mut response = match broker {
            Some(broker) => self.call(&self.find_broker_address(broker).await?, &request, 0..=2).await?,
            None => self.call_any_broker(&request, 0..=2).await?,
        };
        check_error_with_message(response.error_code, &response.error_message)?;
        Ok(response.unknown_tagged_fields.remove(&OPERATOR_QUERY_TAG))
    }

    /// Moves a broker's replica to the log directory `path`. If the broker has no such replica yet, it will create it
    /// there.
    pub async fn alter_replica_log_dir(
        &self,
        broker: NodeId,
        topic_partition: &TopicPartition,
        path: &str,
    ) -> Result<()> {
        let topic = AlterReplicaLogDirTopic::default()
            .with_name(text(&topic_partition.topic))
            .with_partitions(vec![topic_partition.partition]);
        let request = AlterReplicaLogDirsRequest::default()
            .with_dirs(vec![AlterReplicaLogDir::default().with_path(text(path)).with_topics(vec![topic])]);
        let address = self.find_broker_address(broker).await?;
        let response = self.call(&address, &request, 1..=2).await?;
        let code = single_entry(single_entry(response.results)?.partitions)?.error_code;
        // `ReplicaNotAvailable` means that the broker has remembered the directory for a replica that it does not have
        // yet.
        let code = if code == ErrorCode::ReplicaNotAvailable.code() { 0 } else { code };
        Ok(ApiError::check(code, Some(&format!("broker {broker} cannot keep {topic_partition} in {path:?}")))?)
    }
}
