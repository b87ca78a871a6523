//! What must hold at every step. It is checked whenever a high watermark moves or any node applies metadata, against
//! the bytes on the disks and not against what the nodes say of them.
//!
//! 1. Every replica that could be elected holds every committed record, unless it has lost data in a way that the
//!    controller has yet to hear of.
//! 2. A high watermark moves only over records that all of those hold, and on a durable partition have synced.
//! 3. Replicas agree below their high watermarks.
//! 4. Nothing committed disappears, unless an election records that it may have and the faults were enough for it.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_metadata::MetadataImage;
use floodmark_replication::ReplicaEvent;
use floodmark_wire::{BrokerEpoch, LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;

use crate::World;
use crate::committed_log::{CommittedLog, ReplicaSegments};
use crate::disk::SimDisk;

pub struct InvariantChecker {
    world: Arc<World>,
    pub(crate) state: Mutex<CheckerState>,
}

#[derive(Default)]
pub(crate) struct CheckerState {
    pub disks: BTreeMap<NodeId, Arc<SimDisk>>,
    /// Whether the faults go beyond what the settings promise to survive.
    pub may_lose_records: bool,
    pub ignores_violations: bool,
    pub counts: EventCounts,
    /// The partitions that have lost committed records.
    pub partitions_with_loss: BTreeSet<PartitionId>,
    /// The newest metadata that any node has.
    pub image: Arc<MetadataImage>,
    images_by_version: BTreeMap<u64, Arc<MetadataImage>>,
    committed_logs: BTreeMap<PartitionId, CommittedLog>,
    /// The nodes that have lost data, each with the life that did.
    unreported_losses: BTreeMap<NodeId, Option<BrokerEpoch>>,
    /// The node that has lost a file. It may stay electable with a gap in its log until another can stand in.
    node_with_missing_file: Option<NodeId>,
}

/// Evidence that a run did what it was meant to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventCounts {
    pub elections: usize,
    /// The elections that were decided by comparing logs.
    pub elections_by_log_comparison: usize,
    /// The elections that recorded a possible loss.
    pub lossy_elections: usize,
    pub truncations: usize,
    pub deduplicated_retries: usize,
    pub repairs: usize,
    pub compactions: usize,
    /// The reassignments that dropped a replica or added one, and the logs that changed directory.
    pub reassignments: usize,
    pub log_directory_moves: usize,
}

impl InvariantChecker {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), state: Mutex::default() })
    }

    pub fn record_data_loss(&self, node: NodeId) {
        let mut state = self.state.lock();
        let life = state.image.broker(node).map(|broker| broker.epoch);
        state.unreported_losses.insert(node, life);
    }

    pub fn record_missing_file(&self, node: NodeId) {
        self.state.lock().node_with_missing_file = Some(node);
    }

    pub fn on_event(&self, event: &dyn Any) {
        let state = &mut *self.state.lock();
        let verdict = match (event.downcast_ref::<Arc<MetadataImage>>(), event.downcast_ref::<ReplicaEvent>()) {
            (Some(image), _) => state.on_metadata_image(image),
            (_, Some(&event)) => state.on_replication_event(event),
            _ => Ok(()),
        };
        if let (Err(violation), false) = (verdict, state.ignores_violations) {
            self.world.fail(violation);
        }
    }
}

impl CheckerState {
    fn on_replication_event(&mut self, event: ReplicaEvent) -> Result<(), String> {
        match event {
            ReplicaEvent::Committed { node, partition, leader_epoch, is_leader, end } => {
                return self.on_high_watermark(node, partition, leader_epoch, is_leader, end);
            }
            ReplicaEvent::Truncated => self.counts.truncations += 1,
            ReplicaEvent::Deduplicated => self.counts.deduplicated_retries += 1,
            ReplicaEvent::Repaired => self.counts.repairs += 1,
            ReplicaEvent::MovedDirectory => self.counts.log_directory_moves += 1,
            ReplicaEvent::Compacted => self.counts.compactions += 1,
        }
        Ok(())
    }

    fn on_high_watermark(
        &mut self,
        node: NodeId,
        id: PartitionId,
        epoch: LeaderEpoch,
        is_leader: bool,
        end: Offset,
    ) -> Result<(), String> {
        let Some(partition) = self.image.partition(id) else { return Ok(()) };
        // An unclean election does not stop the old leader and its followers, wherever they are, from going on.
        if self.may_lose_records && Some(epoch) < partition.lossy_epoch {
            self.partitions_with_loss.insert(id);
            return Ok(());
        }
        let (log, name) = (self.segments(node, id), self.partition_name(id));
        let ledger = self.committed_logs.entry(id).or_insert_with(CommittedLog::new);
        let (agreed, committed) = (ledger.matching_end_offset(&log, false), ledger.end_offset());
        // The winner of a later unclean election may bring back, with its high watermark, what an earlier one gave up.
        let may_extend = is_leader || self.partitions_with_loss.contains(&id);
        let may_have_gap = self.node_with_missing_file == Some(node);
        if agreed < end.min(committed) && !may_have_gap || end > committed && !may_extend {
            return Err(format!(
                "replicas disagree: {name} on node {node} has the high watermark {end}, and what was committed only up to {agreed}"
            ));
        }
        if end <= committed {
            return Ok(());
        }
        ledger.extend(&log, end);
        if !is_leader {
            return Ok(());
        }
        self.check_electable_replicas(id).map_err(|lack| format!("a high watermark moved too soon: {lack}"))
    }

    fn on_metadata_image(&mut self, image: &Arc<MetadataImage>) -> Result<(), String> {
        if self.image.cluster_id.is_some_and(|ours| image.cluster_id != Some(ours)) {
            return Ok(());
        }
        // A quorum that was founded anew with the same cluster id has a history of its own.
        if self.image.position().zip(image.position()).is_some_and(|(ours, theirs)| !theirs.has_same_first_epoch(ours))
        {
            return Ok(());
        }
        if *self.images_by_version.entry(image.version).or_insert(image.clone()) != *image {
            return Err(format!("the metadata has forked: version {} was decided twice", image.version));
        }
        if image.version <= self.image.version {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.image, image.clone());
        self.unreported_losses
            .retain(|&node, life| image.active_broker(node).is_none_or(|broker| Some(broker.epoch) == *life));
        self.committed_logs.retain(|&id, _| image.partition(id).is_some());
        for id in Vec::from_iter(self.committed_logs.keys().copied()) {
            let Some((old, new)) = before.partition(id).zip(image.partition(id)) else { continue };
            let [from, to] = [old, new].map(|partition| BTreeSet::from_iter(partition.original_replicas()));
            self.counts.reassignments += usize::from(from != to);
            if let Some(leader) = new.leader.filter(|_| new.leader != old.leader) {
                self.counts.elections += 1;
                self.counts.elections_by_log_comparison += usize::from(!old.is_electable(leader));
                if new.lossy_epoch != old.lossy_epoch {
                    self.on_lossy_election(id, leader)?;
                }
            }
            self.check_electable_replicas(id)
                .map_err(|lack| format!("a replica could be elected without committed records: {lack}"))?;
        }
        Ok(())
    }

    fn on_lossy_election(&mut self, id: PartitionId, leader: NodeId) -> Result<(), String> {
        self.counts.lossy_elections += 1;
        let (log, name) = (self.segments(leader, id), self.partition_name(id));
        let ledger = self.committed_logs.get_mut(&id).unwrap();
        let (kept, committed) = (ledger.matching_end_offset(&log, false), ledger.end_offset());
        if kept < committed && self.may_lose_records {
            ledger.truncate(kept);
            self.partitions_with_loss.insert(id);
        } else if kept < committed
            && !self.unreported_losses.contains_key(&leader)
            && self.node_with_missing_file != Some(leader)
        {
            return Err(format!("committed records are lost: node {leader} leads {name} with {kept} of {committed}"));
        }
        Ok(())
    }

    fn check_electable_replicas(&self, id: PartitionId) -> Result<(), String> {
        let (partition, ledger) = (self.image.partition(id).unwrap(), &self.committed_logs[&id]);
        let is_bound = |node: &&NodeId| {
            partition.is_electable(**node)
                && !self.unreported_losses.contains_key(node)
                && self.node_with_missing_file != Some(**node)
        };
        for &node in partition.replicas.iter().filter(is_bound) {
            let held = ledger.matching_end_offset(&self.segments(node, id), partition.is_durable);
            if held < ledger.end_offset() {
                let how = if partition.is_durable { "synced" } else { "written" };
                return Err(format!(
                    "node {node} has {how} {} up to {held}, and {} is committed",
                    self.partition_name(id),
                    ledger.end_offset()
                ));
            }
        }
        Ok(())
    }

    fn segments(&self, node: NodeId, id: PartitionId) -> ReplicaSegments {
        ReplicaSegments::find(&self.disks[&node], &self.image.topic(id.topic).unwrap().name, id)
    }

    fn partition_name(&self, id: PartitionId) -> String {
        format!("{}-{}", self.image.topic(id.topic).unwrap().name, id.index)
    }
}
