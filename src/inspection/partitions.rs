//! Views of partitions: their metadata, combined with the log offsets that each replica reports.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_metadata::{Partition, PartitionChangeCause, Reassignment, Topic};
use floodmark_replication::LogOffsets;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, LeaderEpoch, NodeId, PartitionId};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector, Paged, PartitionCounts, PartitionFacts, TopicView};

/// When `Inspector::last_seen_offsets` has grown past this many replicas, it is cleared.
const MAX_LAST_SEEN_OFFSETS: usize = 4096;

/// One partition, as a caller may see it.
pub struct PartitionView {
    pub topic: Arc<str>,
    pub index: i32,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub in_sync_replicas: Vec<NodeId>,
    /// The replicas, with the preferred leader first.
    pub replicas: Vec<ReplicaView>,
    /// The counts for this partition alone, which say whether it is offline, under-replicated and so on.
    pub counts: PartitionCounts,
    /// Why the partition's metadata last changed.
    pub cause: PartitionChangeCause,
    /// If the partition has no leader, what it is waiting for, as words that complete "it waits …".
    pub leaderless_reason: Option<String>,
    /// `None` unless the caller may describe the topic's settings.
    pub min_isr: Option<u32>,
    /// The reassignment in progress. Always `None` unless the caller may describe the cluster.
    pub reassignment: Option<Reassignment>,
    id: PartitionId,
}

/// One replica of a [`PartitionView`].
pub struct ReplicaView {
    pub broker: NodeId,
    /// Whether the replica's broker is up, and its log directory has not failed.
    pub is_live: bool,
    /// Whether the broker has just reported `offsets`.
    pub has_responded: bool,
    /// The offsets of the replica's log. If the broker has not responded, they are the last that this node saw, if any.
    /// The log's size is 0 unless the caller may describe the cluster.
    pub offsets: Option<LogOffsets>,
    /// When the broker reported `offsets`.
    pub seen_at_ms: Option<i64>,
}

/// Asks a broker for the log offsets of its replicas of these partitions.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LogOffsetsRequest(Vec<PartitionId>);

impl InspectionRequest for LogOffsetsRequest {
    type Response = Vec<(PartitionId, LogOffsets)>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let replicas = &inspector.broker.get()?.replicas;
        Some(self.0.into_iter().filter_map(|id| Some((id, replicas.get(id)?.reader().log_offsets()))).collect())
    }
}

impl PartitionView {
    /// The offsets of the leader's log, if there is a leader and it has responded.
    pub fn leader_offsets(&self) -> Option<&LogOffsets> {
        let leader =
            self.replicas.iter().find(|replica| Some(replica.broker) == self.leader && replica.has_responded)?;
        leader.offsets.as_ref()
    }
}

impl AuthorizedView {
    pub async fn partition(&self, name: &str, index: i32) -> Result<PartitionView, ApiError> {
        let mut views = [self.partition_without_offsets(name, index)?];
        self.fill_in_log_offsets(&mut views).await;
        let [view] = views;
        Ok(view)
    }

    /// Like [`Self::partition`], without asking the replicas for their offsets.
    pub fn partition_without_offsets(&self, name: &str, index: i32) -> Result<PartitionView, ApiError> {
        let topic = self.topic(name)?;
        Ok(self.partition_view_from_metadata(&topic, index, self.partition_record(&topic, index)?))
    }

    /// One page of a topic's partitions from the index `first` on. `only_troubled` leaves out the healthy ones.
    pub async fn partitions(
        &self,
        topic: &TopicView,
        first: i32,
        only_troubled: bool,
        skipped: usize,
    ) -> Paged<PartitionView> {
        let topic = topic.topic.clone();
        let build_page = move |view: &Self| {
            let partitions = view.image.partitions_of(topic.id, first);
            let selected = partitions
                .filter(|&(index, record)| !(only_troubled && view.judge(&topic, index, record).is_healthy()));
            Paged::of(selected, skipped).map(|(index, record)| view.partition_view_from_metadata(&topic, index, record))
        };
        let mut page: Paged<_> = self.run_blocking(build_page).await;
        self.fill_in_log_offsets(&mut page.items).await;
        page
    }

    /// One page of the partitions that are being reassigned, after skipping the first `skipped`.
    pub async fn reassignments(&self, skipped: usize) -> Result<Paged<PartitionView>, ApiError> {
        self.require_permission(Operation::Describe, Resource::Cluster)?;
        let build_page = move |view: &Self| {
            let partitions = view
                .visible_topics()
                .flat_map(|topic| view.image.partitions_of(topic.id, 0).map(move |partition| (topic, partition)));
            let reassigning = partitions.filter(|(_, (_, record))| record.reassignment.is_some());
            Paged::of(reassigning, skipped)
                .map(|(topic, (index, record))| view.partition_view_from_metadata(topic, index, record))
        };
        let mut page: Paged<_> = self.run_blocking(build_page).await;
        self.fill_in_log_offsets(&mut page.items).await;
        Ok(page)
    }

    pub(crate) fn partition_record(&self, topic: &Topic, index: i32) -> Result<&Arc<Partition>, ApiError> {
        self.image.partition(PartitionId::new(topic.id, index)).ok_or_else(|| {
            let problem = format!("{} has no partition {index}; it has {}.", topic.name, topic.partition_count);
            ApiError::new(ErrorCode::UnknownTopicOrPartition, problem)
        })
    }

    fn judge(&self, topic: &Topic, index: i32, record: &Partition) -> PartitionCounts {
        PartitionFacts::from_metadata(topic, index, record).judge(&self.liveness)
    }

    /// Builds a view without log offsets, which [`Self::fill_in_log_offsets`] adds.
    fn partition_view_from_metadata(&self, topic: &Topic, index: i32, record: &Arc<Partition>) -> PartitionView {
        let replica = |&broker| {
            let is_live = self.image.live_replica(record, broker).is_some() && self.liveness.may_be_up(broker);
            ReplicaView { broker, is_live, has_responded: false, offsets: None, seen_at_ms: None }
        };
        PartitionView {
            topic: topic.name.clone(),
            index,
            leader: record.leader,
            leader_epoch: record.leader_epoch,
            in_sync_replicas: record.in_sync_replicas.clone(),
            replicas: record.replicas.iter().map(replica).collect(),
            counts: self.judge(topic, index, record),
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

    /// Asks every live replica's broker for its log offsets, with one request to each broker.
    async fn fill_in_log_offsets(&self, views: &mut [PartitionView]) {
        let mut partitions_by_broker = BTreeMap::<NodeId, Vec<PartitionId>>::new();
        for view in &*views {
            for replica in view.replicas.iter().filter(|replica| replica.is_live) {
                partitions_by_broker.entry(replica.broker).or_default().push(view.id);
            }
        }
        let now_ms = self.now_ms();
        let request_offsets = async |(broker, ids)| {
            let response = self.inspector.request_from(broker, LogOffsetsRequest(ids)).await.unwrap_or_default();
            response.into_iter().map(move |(id, offsets)| ((id, broker), (offsets, now_ms)))
        };
        let responses = join_all(partitions_by_broker.into_iter().map(request_offsets)).await;
        let reported = BTreeMap::from_iter(responses.into_iter().flatten());
        let may_see_sizes = self.is_allowed(Operation::Describe, Resource::Cluster);
        let redact_size =
            |log: &LogOffsets| LogOffsets { bytes: if may_see_sizes { log.bytes } else { 0 }, ..log.clone() };
        let last_seen = &mut *self.inspector.last_seen_offsets.lock();
        for view in views {
            for replica in &mut view.replicas {
                let key = (view.id, replica.broker);
                replica.has_responded = reported.contains_key(&key);
                let newest = reported.get(&key).or(last_seen.get(&key));
                replica.offsets = newest.map(|(offsets, _)| redact_size(offsets));
                replica.seen_at_ms = newest.map(|&(_, at_ms)| at_ms);
            }
        }
        if last_seen.len() > MAX_LAST_SEEN_OFFSETS {
            last_seen.clear();
        }
        last_seen.extend(reported);
    }
}
