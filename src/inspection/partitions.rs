//! Partitions, with the log of each replica.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_metadata::{Partition, PartitionChangeCause, Reassignment, Topic};
use floodmark_replication::LogOffsets;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, PartitionId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector, Paged, PartitionCounts, TopicView};

const MAX_LAST_SEEN_OFFSETS: usize = 4096;

pub struct PartitionView {
    pub topic: Arc<str>,
    pub index: i32,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub in_sync_replicas: Vec<NodeId>,
    /// In order of preference.
    pub replicas: Vec<ReplicaView>,
    pub counts: PartitionCounts,
    pub cause: PartitionChangeCause,
    /// Without a leader, it completes "it waits …".
    pub leaderless_reason: Option<String>,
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
    pub has_responded: bool,
    /// Without an answer, as this node last saw it, if it ever has.
    pub offsets: Option<LogOffsets>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LogOffsetsRequest(Vec<PartitionId>);

impl InspectionRequest for LogOffsetsRequest {
    type Response = Vec<(PartitionId, LogOffsets)>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replicas = &inspector.broker.get()?.replicas;
        Some(self.0.into_iter().filter_map(|id| Some((id, replicas.get(id)?.log_offsets()))).collect())
    }
}

impl PartitionView {
    pub fn leader_offsets(&self) -> Option<&LogOffsets> {
        self.replicas
            .iter()
            .find(|replica| Some(replica.broker) == self.leader && replica.has_responded)?
            .offsets
            .as_ref()
    }
}

impl AuthorizedView {
    pub async fn partition(&self, name: &str, index: i32) -> Result<PartitionView, ApiError> {
        let topic = self.topic(name)?;
        let mut views = [self.partition_view_from_metadata(&topic, index, self.partition_record(&topic, index)?)];
        self.fill_in_log_offsets(&mut views).await;
        let [view] = views;
        Ok(view)
    }

    /// From the index `first` on.
    pub async fn partitions(&self, topic: &TopicView, first: i32, only_troubled: bool) -> Paged<PartitionView> {
        let topic = topic.topic.clone();
        let choose = move |sight: &Self| {
            let all = sight.image.partitions_of(topic.id, first);
            let chosen =
                all.filter(|(_, record)| !(only_troubled && PartitionCounts::of_partition(record).is_healthy()));
            chosen.map(|(index, record)| sight.partition_view_from_metadata(&topic, index, record)).collect()
        };
        let mut page: Paged<_> = self.run_blocking(choose).await;
        self.fill_in_log_offsets(&mut page.items).await;
        page
    }

    /// Those that are being reassigned, but for the first `skipped`.
    pub async fn reassignments(&self, skipped: usize) -> Result<Paged<PartitionView>, ApiError> {
        self.require_permission(Operation::Describe, Resource::Cluster)?;
        let choose = move |sight: &Self| {
            let all = sight
                .visible_topics()
                .flat_map(|topic| sight.image.partitions_of(topic.id, 0).map(move |each| (topic, each)));
            let moving = all.filter(|(_, (_, record))| record.reassignment.is_some()).skip(skipped);
            moving.map(|(topic, (index, record))| sight.partition_view_from_metadata(topic, index, record)).collect()
        };
        let mut page: Paged<_> = self.run_blocking(choose).await;
        self.fill_in_log_offsets(&mut page.items).await;
        Ok(page)
    }

    pub(crate) fn partition_record(&self, topic: &Topic, index: i32) -> Result<&Arc<Partition>, ApiError> {
        self.image.partition(PartitionId::new(topic.id, index)).ok_or_else(|| {
            let problem = format!("{} has no partition {index}; it has {}.", topic.name, topic.partition_count);
            ApiError::new(ErrorCode::UnknownTopicOrPartition, problem)
        })
    }

    fn partition_view_from_metadata(&self, topic: &Topic, index: i32, record: &Arc<Partition>) -> PartitionView {
        let replica = |&broker| {
            let is_live = self.image.live_replica(record, broker).is_some();
            ReplicaView { broker, is_live, has_responded: false, offsets: None }
        };
        PartitionView {
            topic: topic.name.clone(),
            index,
            leader: record.leader,
            leader_epoch: record.leader_epoch,
            in_sync_replicas: record.in_sync_replicas.clone(),
            replicas: record.replicas.iter().map(replica).collect(),
            counts: PartitionCounts::of_partition(record),
            cause: record.cause,
            leaderless_reason: record.leader.is_none().then(|| record.describe_wait_for_leader()),
            min_isr: self
                .is_allowed(Operation::DescribeConfigs, Resource::Topic(&topic.name))
                .then_some(record.min_isr),
            reassignment: record
                .reassignment
                .clone()
                .filter(|_| self.is_allowed(Operation::Describe, Resource::Cluster)),
            id: PartitionId::new(topic.id, index),
        }
    }

    async fn fill_in_log_offsets(&self, views: &mut [PartitionView]) {
        let mut wanted = BTreeMap::<NodeId, Vec<PartitionId>>::new();
        for view in &*views {
            let live = view.replicas.iter().filter(|replica| replica.is_live);
            live.for_each(|replica| wanted.entry(replica.broker).or_default().push(view.id));
        }
        let ask = async |(broker, ids)| {
            let extents = self.inspector.request_from(broker, LogOffsetsRequest(ids)).await.unwrap_or_default();
            extents.into_iter().map(move |(id, extent)| ((id, broker), extent))
        };
        let answers = BTreeMap::from_iter(join_all(wanted.into_iter().map(ask)).await.into_iter().flatten());
        let sees_sizes = self.is_allowed(Operation::Describe, Resource::Cluster);
        let censor = |log: &LogOffsets| LogOffsets { bytes: if sees_sizes { log.bytes } else { 0 }, ..log.clone() };
        let last_seen = &mut *self.inspector.last_seen_offsets.lock();
        for view in views {
            for replica in &mut view.replicas {
                let key = (view.id, replica.broker);
                replica.has_responded = answers.contains_key(&key);
                replica.offsets = answers.get(&key).or(last_seen.get(&key)).map(censor);
            }
        }
        if last_seen.len() > MAX_LAST_SEEN_OFFSETS {
            last_seen.clear();
        }
        last_seen.extend(answers);
    }
}
