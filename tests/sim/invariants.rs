//! Checks the replication invariants whenever a high watermark moves or any node applies metadata. The checks read the
//! bytes on the disks, and do not rely on what the nodes report about them.
//!
//! 1. Every replica that could be elected holds every committed record, unless it has lost data and the controller has
//!    not yet been told.
//! 2. A high watermark moves only over records that all electable replicas hold. On a durable partition they must also
//!    have flushed those records.
//! 3. Replicas are identical below their high watermarks.
//! 4. No committed record disappears, unless an election records a possible loss and the injected faults exceed what
//!    the settings promise to survive.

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

/// Receives the events that nodes report to the simulator, and fails the run when an invariant is broken.
pub struct InvariantChecker {
    world: Arc<World>,
    pub(crate) state: Mutex<CheckerState>,
}

/// What the checker knows about one cluster.
#[derive(Default)]
pub(crate) struct CheckerState {
    pub disks: BTreeMap<NodeId, Arc<SimDisk>>,
    /// Whether the faults go beyond what the settings promise to survive.
    pub may_lose_records: bool,
    /// Whether a broken invariant is ignored instead of failing the run.
    pub ignores_violations: bool,
    pub counts: EventCounts,
    /// The partitions that have lost committed records.
    pub partitions_with_loss: BTreeSet<PartitionId>,
    /// The newest metadata image that any node has applied.
    pub image: Arc<MetadataImage>,
    /// The epoch in which each node has last committed records of each partition as its leader.
    pub leading_epochs: BTreeMap<(NodeId, PartitionId), LeaderEpoch>,
    /// Every image seen so far, to detect two different images with the same version.
    images_by_version: BTreeMap<u64, Arc<MetadataImage>>,
    committed_logs: BTreeMap<PartitionId, CommittedLog>,
    /// The nodes that have lost data which the controller does not know of yet, each with its broker epoch at the time
    /// of the loss. An entry is removed once the broker is active with another epoch.
    unreported_losses: BTreeMap<NodeId, Option<BrokerEpoch>>,
    /// The node from which a file was deleted. It may stay electable with a gap in its log until another replica can
    /// replace it.
    node_with_missing_file: Option<NodeId>,
}

/// How often each kind of event has happened. Tests use the counts to prove that a run exercised what it was meant to.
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
    /// The completed reassignments that removed a replica or added one.
    pub reassignments: usize,
    pub log_directory_moves: usize,
}

impl InvariantChecker {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), state: Mutex::default() })
    }

    /// Exempts `node` from the invariants about committed records until it is active with a new broker epoch.
    pub fn record_data_loss(&self, node: NodeId) {
        let mut state = self.state.lock();
        let broker_epoch = state.image.broker(node).map(|broker| broker.epoch);
        state.unreported_losses.insert(node, broker_epoch);
    }

    pub fn record_missing_file(&self, node: NodeId) {
        self.state.lock().node_with_missing_file = Some(node);
    }

    /// Checks the invariants after an event that a node has reported. Events of other types are ignored.
    pub fn on_event(&self, event: &dyn Any) {
        let state = &mut *self.state.lock();
        let result = if let Some(image) = event.downcast_ref::<Arc<MetadataImage>>() {
            state.on_metadata_image(image)
        } else if let Some(&event) = event.downcast_ref::<ReplicaEvent>() {
            state.on_replication_event(event)
        } else {
            Ok(())
        };
        if let Err(violation) = result
            && !state.ignores_violations
        {
            self.world.fail(violation);
        }
    }
}

impl CheckerState {
    fn on_replication_event(&mut self, event: ReplicaEvent) -> Result<(), String> {
        match event {
            ReplicaEvent::Committed { node, partition, leader_epoch, is_leader, end } => {
                if is_leader {
                    self.leading_epochs.insert((node, partition), leader_epoch);
                }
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

    /// Checks a replica whose high watermark has moved to `end`, and adds newly committed batches to the reference log.
    fn on_high_watermark(
        &mut self,
        node: NodeId,
        id: PartitionId,
        epoch: LeaderEpoch,
        is_leader: bool,
        end: Offset,
    ) -> Result<(), String> {
        let Some(partition) = self.image.partition(id) else { return Ok(()) };
        // An unclean election does not stop the old leader and its followers from committing more records, which are
        // then lost.
        if self.may_lose_records && Some(epoch) < partition.lossy_epoch {
            self.partitions_with_loss.insert(id);
            return Ok(());
        }
        let log = self.segments(node, id);
        let name = self.partition_name(id);
        let committed_log = self.committed_logs.entry(id).or_insert_with(CommittedLog::new);
        let matching_end = committed_log.matching_end_offset(&log, false);
        let committed_end = committed_log.end_offset();
        // Normally only a leader commits new records. But the winner of a later unclean election may bring back, with
        // its high watermark, records that an earlier one had discarded.
        let may_extend = is_leader || self.partitions_with_loss.contains(&id);
        let may_have_gap = self.node_with_missing_file == Some(node);
        let lacks_committed_records = matching_end < end.min(committed_end) && !may_have_gap;
        let is_ahead_of_leader = end > committed_end && !may_extend;
        if lacks_committed_records || is_ahead_of_leader {
            return Err(format!(
                "replicas disagree: {name} on node {node} has the high watermark {end}, but matches the committed \
                 records only up to offset {matching_end}"
            ));
        }
        if end <= committed_end {
            return Ok(());
        }
        committed_log.extend(&log, end);
        if !is_leader {
            return Ok(());
        }
        self.check_electable_replicas(id).map_err(|violation| format!("a high watermark moved too soon: {violation}"))
    }

    /// Checks a metadata image that a node has applied. If it is the newest so far, checks every partition against it.
    fn on_metadata_image(&mut self, image: &Arc<MetadataImage>) -> Result<(), String> {
        // Ignore the metadata of another cluster.
        if self.image.cluster_id.is_some_and(|known| image.cluster_id != Some(known)) {
            return Ok(());
        }
        // A quorum that was formed anew with the same cluster id has an unrelated history, so ignore that too.
        if let Some(known) = self.image.position()
            && let Some(reported) = image.position()
            && !reported.has_same_first_epoch(known)
        {
            return Ok(());
        }
        if *self.images_by_version.entry(image.version).or_insert(image.clone()) != *image {
            return Err(format!("the metadata has forked: version {} was decided twice", image.version));
        }
        if image.version <= self.image.version {
            return Ok(());
        }
        let previous_image = std::mem::replace(&mut self.image, image.clone());
        self.unreported_losses.retain(|&node, broker_epoch| {
            image.active_broker(node).is_none_or(|broker| Some(broker.epoch) == *broker_epoch)
        });
        self.committed_logs.retain(|&id, _| image.partition(id).is_some());
        for id in Vec::from_iter(self.committed_logs.keys().copied()) {
            let Some((old, new)) = previous_image.partition(id).zip(image.partition(id)) else { continue };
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
                .map_err(|violation| format!("a replica could be elected without committed records: {violation}"))?;
        }
        Ok(())
    }

    /// Handles an election that recorded a possible loss. If the new leader really lacks committed records, either the
    /// test must have allowed that, or the leader must have lost data that it has not yet reported.
    fn on_lossy_election(&mut self, id: PartitionId, leader: NodeId) -> Result<(), String> {
        self.counts.lossy_elections += 1;
        let log = self.segments(leader, id);
        let name = self.partition_name(id);
        let committed_log = self.committed_logs.get_mut(&id).unwrap();
        let matching_end = committed_log.matching_end_offset(&log, false);
        let committed_end = committed_log.end_offset();
        if matching_end < committed_end && self.may_lose_records {
            committed_log.truncate(matching_end);
            self.partitions_with_loss.insert(id);
        } else if matching_end < committed_end && !self.is_exempt(leader) {
            return Err(format!(
                "committed records are lost: node {leader} leads {name} with records up to offset {matching_end}, \
                 but {committed_end} is committed"
            ));
        }
        Ok(())
    }

    /// Whether an injected fault excuses `node` from holding every committed record.
    fn is_exempt(&self, node: NodeId) -> bool {
        self.unreported_losses.contains_key(&node) || self.node_with_missing_file == Some(node)
    }

    /// Checks that every replica that could be elected holds every committed record of the partition.
    fn check_electable_replicas(&self, id: PartitionId) -> Result<(), String> {
        let partition = self.image.partition(id).unwrap();
        let committed_log = &self.committed_logs[&id];
        let must_be_complete = |node: &&NodeId| partition.is_electable(**node) && !self.is_exempt(**node);
        for &node in partition.replicas.iter().filter(must_be_complete) {
            let matching_end = committed_log.matching_end_offset(&self.segments(node, id), partition.is_durable);
            if matching_end < committed_log.end_offset() {
                let verb = if partition.is_durable { "flushed" } else { "written" };
                return Err(format!(
                    "node {node} has {verb} {} up to {matching_end}, and {} is committed",
                    self.partition_name(id),
                    committed_log.end_offset()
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
