//! Which broker holds what, as something to try changes on. No change leaves a partition on fewer racks if it can help it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use floodmark_metadata::is_internal_topic;
use floodmark_wire::NodeId;

use super::PartitionMove;
use crate::cli::snapshot::ClusterSnapshot;

pub struct ReplicaLayout {
    /// Each as a move from where it is to where it would be. They are named by their places in this list.
    pub(super) partitions: Vec<PartitionMove>,
    /// Those that may be given replicas.
    pub(super) brokers: BTreeMap<NodeId, BrokerLoad>,
    racks: BTreeMap<NodeId, Option<String>>,
}

#[derive(Default)]
pub(super) struct BrokerLoad {
    pub bytes: u64,
    /// By size, and then by index, so that equal choices fall on many topics.
    pub replicas: BTreeSet<(u64, i32, usize)>,
}

impl ReplicaLayout {
    pub fn from_snapshot(survey: &ClusterSnapshot) -> Self {
        let live = survey.brokers.values().filter(|broker| !broker.is_fenced);
        let brokers = live.map(|broker| (broker.id, BrokerLoad::default())).collect();
        let racks = survey.brokers.values().map(|broker| (broker.id, broker.rack.clone())).collect();
        let mut layout = Self { partitions: Vec::new(), brokers, racks };
        for (at, place) in survey.partitions.keys().enumerate() {
            let (from, bytes) = (survey.target_replicas(place).unwrap_or_default(), survey.partition_size(place));
            layout.partitions.push(PartitionMove {
                topic_partition: place.clone(),
                from: from.clone(),
                to: Vec::new(),
                bytes,
                directories: Vec::new(),
            });
            layout.set_replicas(at, from);
        }
        layout
    }

    pub fn into_plan(self) -> Vec<PartitionMove> {
        self.partitions.into_iter().filter(|each| each.from != each.to).collect()
    }

    /// The plan, together with the moves that are under way, so that a second run picks up after an interrupted one.
    pub fn into_plan_with_running(self, survey: &ClusterSnapshot) -> Vec<PartitionMove> {
        let with_running = |planned: PartitionMove| match PartitionMove::current(&planned.topic_partition, survey) {
            Some(running) if survey.is_moving(&planned.topic_partition) => {
                let directories = running.directories.into_iter().filter(|(id, _)| planned.to.contains(id)).collect();
                Some(PartitionMove { from: running.from, directories, ..planned })
            }
            _ => (planned.from != planned.to).then_some(planned),
        };
        self.partitions.into_iter().filter_map(with_running).collect()
    }

    /// Takes `leaving` out of the internal topics' partitions that every other broker holds already. They grew to that
    /// size by themselves, and will again when there is another broker.
    pub fn shrink_internal_topics(&mut self, leaving: NodeId) {
        for at in 0..self.partitions.len() {
            let PartitionMove { topic_partition: place, to, .. } = &self.partitions[at];
            let staying = Vec::from_iter(to.iter().copied().filter(|&id| id != leaving));
            let is_everywhere = self.racks.keys().all(|id| *id == leaving || staying.contains(id));
            if is_internal_topic(&place.topic) && is_everywhere && !staying.is_empty() {
                self.set_replicas(at, staying);
            }
        }
    }

    /// Finds other homes for all that `leaving` hold, and gives those nothing more.
    pub fn evacuate(&mut self, leaving: &[NodeId]) -> Result<()> {
        self.brokers.retain(|id, _| !leaving.contains(id));
        for at in self.indexes_by_size_descending() {
            for old in self.partitions[at].to.clone().into_iter().filter(|id| leaving.contains(id)) {
                let PartitionMove { topic_partition: place, to, .. } = &self.partitions[at];
                let problem = || {
                    format!(
                        "{place} has {} replicas, and only {} live brokers would be left for them",
                        to.len(),
                        self.brokers.len()
                    )
                };
                self.replace_replica(at, old, self.best_destination(at, Some(old)).with_context(problem)?);
            }
        }
        Ok(())
    }

    pub fn set_replication_factor(&mut self, topic: &str, factor: usize) -> Result<()> {
        for at in self.indexes_by_size_descending() {
            while self.partitions[at].topic_partition.topic == topic && self.partitions[at].to.len() != factor {
                let mut replicas = self.partitions[at].to.clone();
                if replicas.len() < factor {
                    let problem = || {
                        format!(
                            "the replication factor {factor} cannot be reached with {} live brokers",
                            self.brokers.len()
                        )
                    };
                    replicas.push(self.best_destination(at, None).with_context(problem)?);
                } else {
                    let spared = self.best_replica_to_remove(at);
                    replicas.retain(|id| Some(*id) != spared);
                }
                self.set_replicas(at, replicas);
            }
        }
        Ok(())
    }

    /// Moves replicas that share a rack to racks that have none.
    pub(super) fn spread_over_racks(&mut self) {
        for at in 0..self.partitions.len() {
            while let Some(old) =
                self.best_replica_to_remove(at).filter(|&old| self.count_replicas_in_same_rack(at, old, Some(old)) > 0)
                && let Some(new) = self
                    .best_destination(at, Some(old))
                    .filter(|&new| self.count_replicas_in_same_rack(at, new, Some(old)) == 0)
            {
                self.replace_replica(at, old, new);
            }
        }
    }

    pub(super) fn may_move(&self, at: usize, old: NodeId, new: NodeId) -> bool {
        !self.partitions[at].to.contains(&new)
            && self.count_replicas_in_same_rack(at, new, Some(old))
                <= self.count_replicas_in_same_rack(at, old, Some(old))
    }

    pub(super) fn replace_replica(&mut self, at: usize, old: NodeId, new: NodeId) {
        self.set_replicas(at, self.partitions[at].to.iter().map(|&id| if id == old { new } else { id }).collect());
    }

    /// How many replicas and bytes a broker holds. One that may be given nothing counts as the fullest.
    pub(super) fn load(&self, id: NodeId) -> (usize, u64) {
        self.brokers.get(&id).map_or((usize::MAX, 0), |holdings| (holdings.replicas.len(), holdings.bytes))
    }

    fn set_replicas(&mut self, at: usize, replicas: Vec<NodeId>) {
        let PartitionMove { topic_partition: place, to, bytes, .. } = &mut self.partitions[at];
        let (entry, old) = ((*bytes, place.partition, at), std::mem::replace(to, replicas));
        for id in old {
            self.brokers
                .get_mut(&id)
                .into_iter()
                .for_each(|held| held.bytes -= u64::from(held.replicas.remove(&entry)) * entry.0);
        }
        for id in &*to {
            self.brokers
                .get_mut(id)
                .into_iter()
                .for_each(|held| held.bytes += u64::from(held.replicas.insert(entry)) * entry.0);
        }
    }

    fn best_destination(&self, at: usize, leaving: Option<NodeId>) -> Option<NodeId> {
        let others = self.brokers.keys().copied().filter(|id| !self.partitions[at].to.contains(id));
        others.min_by_key(|&id| (self.count_replicas_in_same_rack(at, id, leaving), self.load(id)))
    }

    /// One that is down, or else one that shares its rack, and the leader only if nothing else decides.
    fn best_replica_to_remove(&self, at: usize) -> Option<NodeId> {
        let replicas = &self.partitions[at].to;
        let rank = |&id: &NodeId| {
            (
                !self.brokers.contains_key(&id),
                self.count_replicas_in_same_rack(at, id, Some(id)),
                Some(&id) != replicas.first(),
                self.load(id),
            )
        };
        replicas.iter().copied().max_by_key(rank)
    }

    /// How many of a partition's replicas, other than that on `without`, are in the rack of `id`.
    fn count_replicas_in_same_rack(&self, at: usize, id: NodeId, without: Option<NodeId>) -> usize {
        self.partitions[at]
            .to
            .iter()
            .filter(|&&other| Some(other) != without && self.racks.get(&other) == self.racks.get(&id))
            .count()
    }

    fn indexes_by_size_descending(&self) -> Vec<usize> {
        let mut all = Vec::from_iter(0..self.partitions.len());
        all.sort_by_key(|&at| std::cmp::Reverse(self.partitions[at].bytes));
        all
    }
}
