//! A topic as each of its replicas sees it.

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

#[derive(Clone, Debug, Serialize)]
pub struct TopicDescription {
    pub name: String,
    pub id: String,
    /// Only those that are set on the topic itself.
    pub configs: BTreeMap<String, String>,
    pub partitions: Vec<PartitionDescription>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PartitionDescription {
    pub partition: i32,
    pub leader: Option<NodeId>,
    /// With no leader, the brokers whose return can bring one: the eligible leader replicas and the last-known ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<NodeId>,
    pub leader_epoch: i32,
    pub replicas: Vec<NodeId>,
    pub isr: Vec<NodeId>,
    pub out_of_sync: Vec<NodeId>,
    pub logs: Vec<ReplicaDescription>,
}

/// The offsets are `None` if the broker did not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ReplicaDescription {
    pub broker: NodeId,
    pub log_end: Option<i64>,
    pub high_watermark: Option<i64>,
}

impl Client {
    pub async fn describe_topic(&self, cluster: &ClusterMetadata, topic: &TopicInfo) -> Result<TopicDescription> {
        let ask =
            async |&broker: &NodeId| (broker, self.fetch_replica_offsets(broker, topic).await.unwrap_or_default());
        let offsets: BTreeMap<_, _> = join_all(cluster.brokers.keys().map(ask)).await.into_iter().collect();
        let mut awaited = match self.describe_awaited_brokers(topic).await {
            // An older Kafka cannot say.
            Err(error) if error.code() == Some(ErrorCode::UnsupportedVersion) => BTreeMap::new(),
            awaited => awaited?,
        };
        let partitions = topic.partitions.iter().map(|(&partition, info)| {
            let unknown = |broker| ReplicaDescription { broker, log_end: None, high_watermark: None };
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
        let (partitions, configs) = (partitions.collect(), self.describe_topic_overrides(&topic.name).await?);
        Ok(TopicDescription { name: topic.name.clone(), id: topic.id.to_string(), configs, partitions })
    }

    /// Whom each leaderless partition waits for (KIP-966). Each page of the reply is asked to start at one of them.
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

    /// A fetch at the end of a replica's log returns no records, and says where its high watermark is.
    async fn fetch_replica_offsets(
        &self,
        broker: NodeId,
        topic: &TopicInfo,
    ) -> Result<BTreeMap<i32, ReplicaDescription>> {
        let address = self.cached_address(Some(broker))?;
        let held = topic.partitions.iter().filter(|(_, info)| info.replicas.contains(&broker));
        let partitions = held.map(|(&index, _)| {
            ListOffsetsPartition::default().with_partition_index(index).with_timestamp(LATEST_TIMESTAMP)
        });
        let topics =
            vec![ListOffsetsTopic::default().with_name(text(&topic.name)).with_partitions(partitions.collect())];
        let request = ListOffsetsRequest::default().with_replica_id(DEBUGGING_REPLICA).with_topics(topics);
        let log_ends = async || -> Result<BTreeMap<i32, i64>> {
            let answers =
                self.call(&address, &request, 1..=7).await?.topics.into_iter().flat_map(|topic| topic.partitions);
            Ok(answers
                .filter(|answer| answer.error_code == 0)
                .map(|answer| (answer.partition_index, answer.offset))
                .collect())
        };
        let fetched = self.call(&address, &basic_fetch_request(&topic.name, &log_ends().await?, 0), 11..=12).await?;
        let answers =
            fetched.responses.into_iter().flat_map(|topic| topic.partitions).filter(|answer| answer.error_code == 0);
        let high_watermarks: BTreeMap<_, _> =
            answers.map(|answer| (answer.partition_index, answer.high_watermark)).collect();
        // Asked again, so that a busy log is never shown with its high watermark past its end.
        let describe = |(index, end)| {
            (
                index,
                ReplicaDescription { broker, log_end: Some(end), high_watermark: high_watermarks.get(&index).copied() },
            )
        };
        Ok(log_ends().await?.into_iter().map(describe).collect())
    }
}
