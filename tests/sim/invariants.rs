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

use floodmark_metadata::Image;
use floodmark_replication::Event;
use floodmark_wire::{BrokerEpoch, LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;

use crate::World;
use crate::disk::SimDisk;
use crate::ledger::{Ledger, Segments};

pub struct Checker {
    world: Arc<World>,
    pub(crate) state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub disks: BTreeMap<NodeId, Arc<SimDisk>>,
    /// Whether the faults go beyond what the settings promise to survive.
    pub may_lose_records: bool,
    pub is_off: bool,
    pub counts: Counts,
    /// The partitions that have lost committed records.
    pub bereaved: BTreeSet<PartitionId>,
    /// The newest metadata that any node has.
    pub image: Arc<Image>,
    images: BTreeMap<u64, Arc<Image>>,
    ledgers: BTreeMap<PartitionId, Ledger>,
    /// The nodes that have lost data, each with the life that did.
    unreported: BTreeMap<NodeId, Option<BrokerEpoch>>,
    /// The node that has lost a file. It may stay electable with a gap in its log until another can stand in.
    lacks_a_file: Option<NodeId>,
}

/// Evidence that a run did what it was meant to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub elections: usize,
    /// The elections that were decided by comparing logs.
    pub comparisons: usize,
    /// The elections that recorded a possible loss.
    pub lossy_elections: usize,
    pub truncations: usize,
    pub deduplicated: usize,
    pub repairs: usize,
    pub compactions: usize,
    /// The reassignments that dropped a replica or added one, and the logs that changed directory.
    pub moves: usize,
    pub relocations: usize,
}

impl Checker {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), state: Mutex::default() })
    }

    pub fn note_loss(&self, node: NodeId) {
        let mut state = self.state.lock();
        let life = state.image.broker(node).map(|broker| broker.epoch);
        state.unreported.insert(node, life);
    }

    pub fn note_missing_file(&self, node: NodeId) {
        self.state.lock().lacks_a_file = Some(node);
    }

    pub fn witness(&self, event: &dyn Any) {
        let state = &mut *self.state.lock();
        let verdict = match (event.downcast_ref::<Arc<Image>>(), event.downcast_ref::<Event>()) {
            (Some(image), _) => state.apply(image),
            (_, Some(&event)) => state.take(event),
            _ => Ok(()),
        };
        if let (Err(violation), false) = (verdict, state.is_off) {
            self.world.fail(violation);
        }
    }
}

impl State {
    fn take(&mut self, event: Event) -> Result<(), String> {
        match event {
            Event::Committed { node, partition, leader_epoch, is_leader, end } => {
                return self.commit(node, partition, leader_epoch, is_leader, end);
            }
            Event::Truncated => self.counts.truncations += 1,
            Event::Deduplicated => self.counts.deduplicated += 1,
            Event::Repaired => self.counts.repairs += 1,
            Event::Relocated => self.counts.relocations += 1,
            Event::Compacted => self.counts.compactions += 1,
        }
        Ok(())
    }

    fn commit(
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
            self.bereaved.insert(id);
            return Ok(());
        }
        let (log, name) = (self.segments(node, id), self.name(id));
        let ledger = self.ledgers.entry(id).or_insert_with(Ledger::new);
        let (agreed, committed) = (ledger.agreement(&log, false), ledger.end());
        // The winner of a later unclean election may bring back, with its high watermark, what an earlier one gave up.
        let may_extend = is_leader || self.bereaved.contains(&id);
        let may_have_gap = self.lacks_a_file == Some(node);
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
        self.check_electable(id).map_err(|lack| format!("a high watermark moved too soon: {lack}"))
    }

    fn apply(&mut self, image: &Arc<Image>) -> Result<(), String> {
        if self.image.cluster_id.is_some_and(|ours| image.cluster_id != Some(ours)) {
            return Ok(());
        }
        // A quorum that was founded anew with the same cluster id has a history of its own.
        if self.image.position().zip(image.position()).is_some_and(|(ours, theirs)| !theirs.has_origin_of(ours)) {
            return Ok(());
        }
        if *self.images.entry(image.version).or_insert(image.clone()) != *image {
            return Err(format!("the metadata has forked: version {} was decided twice", image.version));
        }
        if image.version <= self.image.version {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.image, image.clone());
        self.unreported
            .retain(|&node, life| image.active_broker(node).is_none_or(|broker| Some(broker.epoch) == *life));
        self.ledgers.retain(|&id, _| image.partition(id).is_some());
        for id in Vec::from_iter(self.ledgers.keys().copied()) {
            let Some((old, new)) = before.partition(id).zip(image.partition(id)) else { continue };
            let [from, to] = [old, new].map(|partition| BTreeSet::from_iter(partition.original_replicas()));
            self.counts.moves += usize::from(from != to);
            if let Some(leader) = new.leader.filter(|_| new.leader != old.leader) {
                self.counts.elections += 1;
                self.counts.comparisons += usize::from(!old.is_electable(leader));
                if new.lossy_epoch != old.lossy_epoch {
                    self.write_off(id, leader)?;
                }
            }
            self.check_electable(id)
                .map_err(|lack| format!("a replica could be elected without committed records: {lack}"))?;
        }
        Ok(())
    }

    fn write_off(&mut self, id: PartitionId, leader: NodeId) -> Result<(), String> {
        self.counts.lossy_elections += 1;
        let (log, name) = (self.segments(leader, id), self.name(id));
        let ledger = self.ledgers.get_mut(&id).unwrap();
        let (kept, committed) = (ledger.agreement(&log, false), ledger.end());
        if kept < committed && self.may_lose_records {
            ledger.truncate(kept);
            self.bereaved.insert(id);
        } else if kept < committed && !self.unreported.contains_key(&leader) && self.lacks_a_file != Some(leader) {
            return Err(format!("committed records are lost: node {leader} leads {name} with {kept} of {committed}"));
        }
        Ok(())
    }

    fn check_electable(&self, id: PartitionId) -> Result<(), String> {
        let (partition, ledger) = (self.image.partition(id).unwrap(), &self.ledgers[&id]);
        let is_bound = |node: &&NodeId| {
            partition.is_electable(**node) && !self.unreported.contains_key(node) && self.lacks_a_file != Some(**node)
        };
        for &node in partition.replicas.iter().filter(is_bound) {
            let held = ledger.agreement(&self.segments(node, id), partition.is_durable);
            if held < ledger.end() {
                let how = if partition.is_durable { "synced" } else { "written" };
                return Err(format!(
                    "node {node} has {how} {} up to {held}, and {} is committed",
                    self.name(id),
                    ledger.end()
                ));
            }
        }
        Ok(())
    }

    fn segments(&self, node: NodeId, id: PartitionId) -> Segments {
        Segments::on(&self.disks[&node], &self.image.topic(id.topic).unwrap().name, id)
    }

    fn name(&self, id: PartitionId) -> String {
        format!("{}-{}", self.image.topic(id.topic).unwrap().name, id.index)
    }
}
