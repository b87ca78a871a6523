//! Partitions, with the log of each replica.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_metadata::{Cause, Partition, Reassignment, Topic};
use floodmark_replication::Extent;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, PartitionId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::{Census, Inspector, Paged, Sight, TopicView};

const MAX_REMEMBERED_LOGS: usize = 4096;

pub struct PartitionView {
    pub topic: Arc<str>,
    pub index: i32,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub in_sync_replicas: Vec<NodeId>,
    /// In order of preference.
    pub replicas: Vec<ReplicaView>,
    pub census: Census,
    pub cause: Cause,
    /// Without a leader, it completes "it waits …".
    pub wait: Option<String>,
    /// For those who may describe the topic's settings.
    pub min_isr: Option<u32>,
    /// For those who may describe the cluster, as are the sizes of the logs.
    pub reassignment: Option<Reassignment>,
    id: PartitionId,
}

pub struct ReplicaView {
    pub broker: NodeId,
    /// Whether its broker is active, and its directory works.
    pub is_live: bool,
    pub has_answered: bool,
    /// Without an answer, as this node last saw it, if it ever has.
    pub extent: Option<Extent>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Extents(Vec<PartitionId>);

impl Question for Extents {
    type Answer = Vec<(PartitionId, Extent)>;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let replicas = &inspector.broker.get()?.replicas;
        Some(self.0.into_iter().filter_map(|id| Some((id, replicas.get(id)?.extent()))).collect())
    }
}

impl PartitionView {
    pub fn leaders_extent(&self) -> Option<&Extent> {
        self.replicas
            .iter()
            .find(|replica| Some(replica.broker) == self.leader && replica.has_answered)?
            .extent
            .as_ref()
    }
}

impl Sight {
    pub async fn partition(&self, name: &str, index: i32) -> Result<PartitionView, ApiError> {
        let topic = self.topic(name)?;
        let mut views = [self.outline(&topic, index, self.partition_record(&topic, index)?)];
        self.add_logs(&mut views).await;
        let [view] = views;
        Ok(view)
    }

    /// From the index `first` on.
    pub async fn partitions(&self, topic: &TopicView, first: i32, only_troubled: bool) -> Paged<PartitionView> {
        let topic = topic.topic.clone();
        let choose = move |sight: &Self| {
            let all = sight.image.partitions_of(topic.id, first);
            let chosen = all.filter(|(_, record)| !(only_troubled && Census::of_partition(record).is_healthy()));
            chosen.map(|(index, record)| sight.outline(&topic, index, record)).collect()
        };
        let mut page: Paged<_> = self.walk(choose).await;
        self.add_logs(&mut page.items).await;
        page
    }

    /// Those that are being reassigned, but for the first `skipped`.
    pub async fn reassignments(&self, skipped: usize) -> Result<Paged<PartitionView>, ApiError> {
        self.require(Operation::Describe, Resource::Cluster)?;
        let choose = move |sight: &Self| {
            let all = sight
                .topics_seen()
                .flat_map(|topic| sight.image.partitions_of(topic.id, 0).map(move |each| (topic, each)));
            let moving = all.filter(|(_, (_, record))| record.reassignment.is_some()).skip(skipped);
            moving.map(|(topic, (index, record))| sight.outline(topic, index, record)).collect()
        };
        let mut page: Paged<_> = self.walk(choose).await;
        self.add_logs(&mut page.items).await;
        Ok(page)
    }

    pub(crate) fn partition_record(&self, topic: &Topic, index: i32) -> Result<&Arc<Partition>, ApiError> {
        self.image.partition(PartitionId::new(topic.id, index)).ok_or_else(|| {
            let problem = format!("{} has no partition {index}; it has {}.", topic.name, topic.partition_count);
            ApiError::new(ErrorCode::UnknownTopicOrPartition, problem)
        })
    }

    fn outline(&self, topic: &Topic, index: i32, record: &Arc<Partition>) -> PartitionView {
        let replica = |&broker| {
            let is_live = self.image.live_replica(record, broker).is_some();
            ReplicaView { broker, is_live, has_answered: false, extent: None }
        };
        PartitionView {
            topic: topic.name.clone(),
            index,
            leader: record.leader,
            leader_epoch: record.leader_epoch,
            in_sync_replicas: record.in_sync_replicas.clone(),
            replicas: record.replicas.iter().map(replica).collect(),
            census: Census::of_partition(record),
            cause: record.cause,
            wait: record.leader.is_none().then(|| record.describe_wait()),
            min_isr: self.may(Operation::DescribeConfigs, Resource::Topic(&topic.name)).then_some(record.min_isr),
            reassignment: record.reassignment.clone().filter(|_| self.may(Operation::Describe, Resource::Cluster)),
            id: PartitionId::new(topic.id, index),
        }
    }

    async fn add_logs(&self, views: &mut [PartitionView]) {
        let mut wanted = BTreeMap::<NodeId, Vec<PartitionId>>::new();
        for view in &*views {
            let live = view.replicas.iter().filter(|replica| replica.is_live);
            live.for_each(|replica| wanted.entry(replica.broker).or_default().push(view.id));
        }
        let ask = async |(broker, ids)| {
            let extents = self.inspector.ask(broker, Extents(ids)).await.unwrap_or_default();
            extents.into_iter().map(move |(id, extent)| ((id, broker), extent))
        };
        let answers = BTreeMap::from_iter(join_all(wanted.into_iter().map(ask)).await.into_iter().flatten());
        let sees_sizes = self.may(Operation::Describe, Resource::Cluster);
        let censor = |log: &Extent| Extent { bytes: if sees_sizes { log.bytes } else { 0 }, ..log.clone() };
        let last_seen = &mut *self.inspector.last_seen.lock();
        for view in views {
            for replica in &mut view.replicas {
                let key = (view.id, replica.broker);
                replica.has_answered = answers.contains_key(&key);
                replica.extent = answers.get(&key).or(last_seen.get(&key)).map(censor);
            }
        }
        if last_seen.len() > MAX_REMEMBERED_LOGS {
            last_seen.clear();
        }
        last_seen.extend(answers);
    }
}
