//! An in-memory model of which broker holds which replica, on which changes are tried to make a plan. Where there is a
//! choice, no change leaves a partition on fewer racks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use floodmark_metadata::is_internal_topic;
use floodmark_wire::NodeId;

use super::PartitionMove;
use crate::cli::snapshot::ClusterSnapshot;

/// The planned placement of every partition's replicas.
pub struct ReplicaLayout {
    /// Every partition, as a move from its current replicas to its planned ones. The methods identify a partition by
    /// its `index` in this list.
    pub(super) partitions: Vec<PartitionMove>,
    /// The brokers that may be given replicas, with what is planned for each.
    pub(super) brokers: BTreeMap<NodeId, BrokerLoad>,
    /// The rack of every registered broker, including those that are down.
    racks: BTreeMap<NodeId, Option<String>>,
}

/// The replicas that are planned for one broker.
#[derive(Default)]
pub(super) struct BrokerLoad {
    pub bytes: u64,
    /// Each replica's size, partition number, and index in [`ReplicaLayout::partitions`]. Sorting equal sizes by
    /// partition number spreads the choices among them over many topics.
    pub replicas: BTreeSet<(u64, i32, usize)>,
}

impl ReplicaLayout {
    /// Starts from where each partition will be when its current reassignment, if any, completes.
    pub fn from_snapshot(snapshot: &ClusterSnapshot) -> Self {
        let open = snapshot.brokers.values().filter(|broker| !broker.is_fenced && !snapshot.is_cordoned(broker.id));
        let brokers = open.map(|broker| (broker.id, BrokerLoad::default())).collect();
        let racks = snapshot.brokers.values().map(|broker| (broker.id, broker.rack.clone())).collect();
        let mut layout = Self { partitions: Vec::new(), brokers, racks };
        for (index, topic_partition) in snapshot.partitions.keys().enumerate() {
            let from = snapshot.target_replicas(topic_partition).unwrap_or_default();
            let bytes = snapshot.partition_size(topic_partition);
            layout.partitions.push(PartitionMove {
                topic_partition: topic_partition.clone(),
                from: from.clone(),
                to: Vec::new(),
                bytes,
                directories: Vec::new(),
            });
            layout.set_replicas(index, from);
        }
        layout
    }

    /// Returns the moves of the partitions whose replicas have changed.
    pub fn into_plan(self) -> Vec<PartitionMove> {
        self.partitions.into_iter().filter(|planned| planned.from != planned.to).collect()
    }

    /// Like [`Self::into_plan`], but also includes the moves that are already in progress, so that a second run resumes
    /// an interrupted one.
    pub fn into_plan_with_running(self, snapshot: &ClusterSnapshot) -> Vec<PartitionMove> {
        let with_running = |planned: PartitionMove| match PartitionMove::current(&planned.topic_partition, snapshot) {
            Some(running) if snapshot.is_moving(&planned.topic_partition) => {
                let directories = running.directories.into_iter().filter(|(id, _)| planned.to.contains(id)).collect();
                Some(PartitionMove { from: running.from, directories, ..planned })
            }
            _ => (planned.from != planned.to).then_some(planned),
        };
        self.partitions.into_iter().filter_map(with_running).collect()
    }

    /// Removes `leaving`, without a replacement, from each partition of an internal topic that every other broker
    /// already holds. Internal topics grow automatically, and will grow again when a broker is added.
    pub fn shrink_internal_topics(&mut self, leaving: NodeId) {
        for index in 0..self.partitions.len() {
            let PartitionMove { topic_partition, to, .. } = &self.partitions[index];
            let staying = Vec::from_iter(to.iter().copied().filter(|&id| id != leaving));
            let is_everywhere = self.racks.keys().all(|id| *id == leaving || staying.contains(id));
            if is_internal_topic(&topic_partition.topic) && is_everywhere && !staying.is_empty() {
                self.set_replicas(index, staying);
            }
        }
    }

    /// Moves all replicas off the brokers in `leaving`, and gives those brokers no new ones.
    pub fn evacuate(&mut self, leaving: &[NodeId]) -> Result<()> {
        self.brokers.retain(|id, _| !leaving.contains(id));
        for index in self.indexes_by_size_descending() {
            for old in self.partitions[index].to.clone().into_iter().filter(|id| leaving.contains(id)) {
                let PartitionMove { topic_partition, to, .. } = &self.partitions[index];
                let problem = || {
                    format!(
                        "{topic_partition} has {} replicas, and only {} live brokers without a cordon would be left for them",
                        to.len(),
                        self.brokers.len()
                    )
                };
                let new = self.best_destination(index, Some(old)).with_context(problem)?;
                self.replace_replica(index, old, new);
            }
        }
        Ok(())
    }

    /// Adds or removes replicas until each partition of `topic` has `factor` of them.
    pub fn set_replication_factor(&mut self, topic: &str, factor: usize) -> Result<()> {
        for index in self.indexes_by_size_descending() {
            while self.partitions[index].topic_partition.topic == topic && self.partitions[index].to.len() != factor {
                let mut replicas = self.partitions[index].to.clone();
                if replicas.len() < factor {
                    let problem = || {
                        format!(
                            "the replication factor {factor} cannot be reached with {} live brokers without a cordon",
                            self.brokers.len()
                        )
                    };
                    replicas.push(self.best_destination(index, None).with_context(problem)?);
                } else {
                    let removed = self.best_replica_to_remove(index);
                    replicas.retain(|id| Some(*id) != removed);
                }
                self.set_replicas(index, replicas);
            }
        }
        Ok(())
    }

    /// Moves replicas that share a rack to racks that have no replica of their partition.
    pub(super) fn spread_over_racks(&mut self) {
        for index in 0..self.partitions.len() {
            while let Some(old) = self
                .best_replica_to_remove(index)
                .filter(|&old| self.count_replicas_in_same_rack(index, old, Some(old)) > 0)
                && let Some(new) = self
                    .best_destination(index, Some(old))
                    .filter(|&new| self.count_replicas_in_same_rack(index, new, Some(old)) == 0)
            {
                self.replace_replica(index, old, new);
            }
        }
    }

    /// Whether the partition's replica may move from `old` to `new`: `new` has none yet, and its rack has no more of
    /// the other replicas than the rack of `old`.
    pub(super) fn may_move(&self, index: usize, old: NodeId, new: NodeId) -> bool {
        !self.partitions[index].to.contains(&new)
            && self.count_replicas_in_same_rack(index, new, Some(old))
                <= self.count_replicas_in_same_rack(index, old, Some(old))
    }

    pub(super) fn replace_replica(&mut self, index: usize, old: NodeId, new: NodeId) {
        self.set_replicas(
            index,
            self.partitions[index].to.iter().map(|&id| if id == old { new } else { id }).collect(),
        );
    }

    /// The number of replicas and the bytes planned for a broker. A broker that may not be given replicas counts as the
    /// fullest.
    pub(super) fn load(&self, id: NodeId) -> (usize, u64) {
        self.brokers.get(&id).map_or((usize::MAX, 0), |load| (load.replicas.len(), load.bytes))
    }

    /// Replaces a partition's planned replicas, and updates the brokers' loads.
    fn set_replicas(&mut self, index: usize, replicas: Vec<NodeId>) {
        let PartitionMove { topic_partition, to, bytes, .. } = &mut self.partitions[index];
        let entry = (*bytes, topic_partition.partition, index);
        let previous = std::mem::replace(to, replicas);
        for id in previous {
            if let Some(load) = self.brokers.get_mut(&id)
                && load.replicas.remove(&entry)
            {
                load.bytes -= *bytes;
            }
        }
        for id in &*to {
            if let Some(load) = self.brokers.get_mut(id)
                && load.replicas.insert(entry)
            {
                load.bytes += *bytes;
            }
        }
    }

    /// Chooses the broker for a new replica, which replaces the one on `leaving` if that is given. Prefers the rack
    /// with the fewest replicas of the partition, and then the lowest load.
    fn best_destination(&self, index: usize, leaving: Option<NodeId>) -> Option<NodeId> {
        let candidates = self.brokers.keys().copied().filter(|id| !self.partitions[index].to.contains(id));
        candidates.min_by_key(|&id| (self.count_replicas_in_same_rack(index, id, leaving), self.load(id)))
    }

    /// Chooses the replica to remove from a partition. Prefers one whose broker is down or cordoned, then one that shares its rack,
    /// then one that is not the preferred leader, and then the most loaded broker.
    fn best_replica_to_remove(&self, index: usize) -> Option<NodeId> {
        let replicas = &self.partitions[index].to;
        let rank = |&id: &NodeId| {
            let is_unavailable = !self.brokers.contains_key(&id);
            let others_in_rack = self.count_replicas_in_same_rack(index, id, Some(id));
            let is_follower = Some(&id) != replicas.first();
            (is_unavailable, others_in_rack, is_follower, self.load(id))
        };
        replicas.iter().copied().max_by_key(rank)
    }

    /// Counts the partition's replicas that are in the same rack as broker `id`, leaving out the one on `excluded`.
    fn count_replicas_in_same_rack(&self, index: usize, id: NodeId, excluded: Option<NodeId>) -> usize {
        self.partitions[index]
            .to
            .iter()
            .filter(|&&other| Some(other) != excluded && self.racks.get(&other) == self.racks.get(&id))
            .count()
    }

    fn indexes_by_size_descending(&self) -> Vec<usize> {
        let mut indexes = Vec::from_iter(0..self.partitions.len());
        indexes.sort_by_key(|&index| std::cmp::Reverse(self.partitions[index].bytes));
        indexes
    }
}
