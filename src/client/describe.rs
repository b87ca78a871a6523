//! Describing a topic in detail, including the offsets of every replica.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_wire::{ErrorCode, NodeId, text};
use futures_util::future::join_all;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, DescribeTopicPartitionsRequest, ListOffsetsRequest};
use serde::Serialize;

use crate::consumer::basic_fetch_request;
use crate::offsets::LATEST_TIMESTAMP;
use crate::{Client, ClusterMetadata, Result, TopicInfo, check_error_code, single_entry};

/// With this as its replica id, a client may ask a follower for the end of its log.
const DEBUGGING_REPLICA: BrokerId = BrokerId(-2);

/// A topic with its settings and partitions, as `floodmark topics describe` shows it.
#[derive(Clone, Debug, Serialize)]
pub struct TopicDescription {
    pub name: String,
    pub id: String,
    /// The settings that are overridden on the topic itself.
    pub configs: BTreeMap<String, String>,
    pub partitions: Vec<PartitionDescription>,
}

/// One partition of a [`TopicDescription`].
#[derive(Clone, Debug, Serialize)]
pub struct PartitionDescription {
    pub partition: i32,
    pub leader: Option<NodeId>,
    /// If the partition has no leader, the brokers whose return would allow an election: the eligible leader replicas
    /// and the last known ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<NodeId>,
    pub leader_epoch: i32,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    pub out_of_sync: Vec<NodeId>,
    pub logs: Vec<ReplicaDescription>,
}

/// The offsets and the size of one replica. They are `None` if its broker did not report them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ReplicaDescription {
    pub broker: NodeId,
    pub log_start: Option<i64>,
    pub log_end: Option<i64>,
    pub high_watermark: Option<i64>,
    /// [`Client::describe_topic`] leaves this out, because a broker reports the sizes of all topics at once.
    pub bytes: Option<u64>,
}

impl Client {
    /// Describes `topic`, asking every broker in `cluster` for the offsets of its replicas.
    pub async fn describe_topic(&self, cluster: &ClusterMetadata, topic: &TopicInfo) -> Result<TopicDescription> {
        // If a broker fails to respond, its replicas are described with unknown offsets.
        let fetch_offsets =
            async |&broker: &NodeId| (broker, self.fetch_replica_offsets(broker, topic).await.unwrap_or_default());
        let offsets: BTreeMap<_, _> = join_all(cluster.brokers.keys().map(fetch_offsets)).await.into_iter().collect();
        let mut awaited = match self.describe_awaited_brokers(topic).await {
            // Older versions of Kafka do not support DescribeTopicPartitions.
            Err(error) if error.code() == Some(ErrorCode::UnsupportedVersion) => BTreeMap::new(),
            awaited => awaited?,
        };
        let partitions = topic.partitions.iter().map(|(&partition, info)| {
            let unknown = |broker| ReplicaDescription {
                broker,
                log_start: None,
                log_end: None,
                high_watermark: None,
                bytes: None,
            };
            let log_of = |&broker| {
                offsets.get(&broker).and_then(|logs| logs.get(&partition)).copied().unwrap_or(unknown(broker))
            };
            PartitionDescription {
                partition,
                leader: info.leader,
                waiting_for: awaited.remove(&partition).into_iter().flatten().collect(),
                leader_epoch: info.leader_epoch,
                replicas: info.replicas.clone(),
                isr: info.in_sync_replicas.clone(),
                out_of_sync: info.replicas.iter().copied().filter(|id| !info.in_sync_replicas.contains(id)).collect(),
                logs: info.replicas.iter().map(log_of).collect(),
            }
        });
        let partitions = partitions.collect();
        let configs = self.describe_topic_overrides(&topic.name).await?;
        Ok(TopicDescription { name: topic.name.clone(), id: topic.id.to_string(), configs, partitions })
    }

    /// Finds the brokers that each leaderless partition is waiting for (KIP-966). The response is paginated, so each
    /// request starts at the next leaderless partition that is not yet covered.
    async fn describe_awaited_brokers(&self, topic: &TopicInfo) -> Result<BTreeMap<i32, BTreeSet<NodeId>>> {
        let is_leaderless = |index: &i32| topic.partitions.get(index).is_some_and(|info| info.leader.is_none());
        let mut awaited = BTreeMap::new();
        for index in topic.partitions.keys().copied().filter(is_leaderless) {
            if awaited.contains_key(&index) {
                continue;
            }
            let request = DescribeTopicPartitionsRequest::default()
                .with_topics(vec![TopicRequest::default().with_name(text(&topic.name))])
                .with_cursor(Some(Cursor::default().with_topic_name(text(&topic.name)).with_partition_index(index)));
            let page = single_entry(self.call_any_broker(&request, 0..=0).await?.topics)?;
            check_error_code(page.error_code)?;
            for partition in page.partitions.into_iter().filter(|partition| is_leaderless(&partition.partition_index)) {
                let brokers = partition.eligible_leader_replicas.into_iter().chain(partition.last_known_elr).flatten();
                awaited.insert(partition.partition_index, brokers.map(|id| NodeId(id.0)).collect());
            }
        }
        Ok(awaited)
    }

    /// Fetches the offsets of each replica of `topic` on `broker`.
    async fn fetch_replica_offsets(
        &self,
        broker: NodeId,
        topic: &TopicInfo,
    ) -> Result<BTreeMap<i32, ReplicaDescription>> {
        let address = self.cached_address(Some(broker))?;
        let hosted = topic.partitions.iter().filter(|(_, info)| info.replicas.contains(&broker));
        let partitions = hosted.map(|(&index, _)| {
            ListOffsetsPartition::default().with_partition_index(index).with_timestamp(LATEST_TIMESTAMP)
        });
        let topics =
            vec![ListOffsetsTopic::default().with_name(text(&topic.name)).with_partitions(partitions.collect())];
        let request = ListOffsetsRequest::default().with_replica_id(DEBUGGING_REPLICA).with_topics(topics);
        let fetch_log_ends = async || -> Result<BTreeMap<i32, i64>> {
            let response = self.call(&address, &request, 1..=7).await?;
            let results =
                response.topics.into_iter().flat_map(|topic| topic.partitions).filter(|result| result.error_code == 0);
            Ok(results.map(|result| (result.partition_index, result.offset)).collect())
        };
        // A fetch at the end of a replica's log returns no records, but reports the start and the high watermark.
        let fetch_request = basic_fetch_request(&topic.name, &fetch_log_ends().await?, 0);
        let fetched = self.call(&address, &fetch_request, 11..=12).await?;
        let results =
            fetched.responses.into_iter().flat_map(|topic| topic.partitions).filter(|result| result.error_code == 0);
        let results = BTreeMap::from_iter(results.map(|result| (result.partition_index, result)));
        let describe = |(index, log_end)| {
            let log_start = results.get(&index).map(|result| result.log_start_offset);
            let high_watermark = results.get(&index).map(|result| result.high_watermark);
            (index, ReplicaDescription { broker, log_start, log_end: Some(log_end), high_watermark, bytes: None })
        };
        // Fetch the log ends again, so that a busy log is never shown with its high watermark past its end.
        Ok(fetch_log_ends().await?.into_iter().map(describe).collect())
    }
}
