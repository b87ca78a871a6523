//! A topic as each of its replicas sees it.

use std::collections::BTreeMap;

use floodmark_wire::{NodeId, text};
use futures_util::future::join_all;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{BrokerId, ListOffsetsRequest};
use serde::Serialize;

use crate::consumer::{LATEST, fetch_request};
use crate::{Client, Cluster, Result, TopicInfo};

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
    pub async fn describe_topic(&self, cluster: &Cluster, topic: &TopicInfo) -> Result<TopicDescription> {
        let ask = async |&broker: &NodeId| (broker, self.replica_offsets(broker, topic).await.unwrap_or_default());
        let offsets: BTreeMap<_, _> = join_all(cluster.brokers.keys().map(ask)).await.into_iter().collect();
        let partitions = topic.partitions.iter().map(|(&partition, info)| {
            let unknown = |broker| ReplicaDescription { broker, log_end: None, high_watermark: None };
            let log_of = |&broker| {
                offsets.get(&broker).and_then(|logs| logs.get(&partition)).copied().unwrap_or(unknown(broker))
            };
            PartitionDescription {
                partition,
                leader: info.leader,
                leader_epoch: info.leader_epoch,
                replicas: info.replicas.clone(),
                isr: info.in_sync_replicas.clone(),
                out_of_sync: info.replicas.iter().copied().filter(|id| !info.in_sync_replicas.contains(id)).collect(),
                logs: info.replicas.iter().map(log_of).collect(),
            }
        });
        let (partitions, configs) = (partitions.collect(), self.topic_overrides(&topic.name).await?);
        Ok(TopicDescription { name: topic.name.clone(), id: topic.id.to_string(), configs, partitions })
    }

    /// A fetch at the end of a replica's log returns no records, and says where its high watermark is.
    async fn replica_offsets(&self, broker: NodeId, topic: &TopicInfo) -> Result<BTreeMap<i32, ReplicaDescription>> {
        let address = self.address_of(Some(broker))?;
        let held = topic.partitions.iter().filter(|(_, info)| info.replicas.contains(&broker));
        let partitions =
            held.map(|(&index, _)| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(LATEST));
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
        let fetched = self.call(&address, &fetch_request(&topic.name, &log_ends().await?, 0), 11..=12).await?;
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
