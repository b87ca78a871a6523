//! Judges whether partitions are offline, under-replicated and so on, and counts them.

use std::collections::BTreeSet;
use std::ops::AddAssign;

use floodmark_metadata::{Partition, Topic};
use floodmark_wire::NodeId;

use crate::AuthorizedView;

/// How far the metadata can be trusted about which brokers are up.
#[derive(Clone, Debug)]
pub enum Liveness {
    /// A controller takes a dead broker out of its leaderships and ISRs within moments.
    KeptByController,
    /// There is no controller, so the metadata may name dead brokers. These are the brokers that answer.
    Observed(BTreeSet<NodeId>),
    /// There is no controller, and the brokers cannot be asked.
    Unknown,
}

/// What the metadata says of one partition.
#[derive(Clone, Copy)]
pub struct PartitionFacts<'a> {
    pub topic: &'a str,
    pub index: i32,
    pub leader: Option<NodeId>,
    pub in_sync_replicas: &'a [NodeId],
    /// Leaves out the replicas that a reassignment is adding.
    pub replication_factor: usize,
    pub min_isr: usize,
    pub is_reassigning: bool,
}

/// How many partitions are in each state. A partition without a live leader counts as offline, and not also as
/// under-replicated or under its minimum ISR.
#[derive(Clone, Copy, Debug, Default)]
pub struct PartitionCounts {
    pub topics: usize,
    pub partitions: usize,
    pub offline: usize,
    pub under_min_isr: usize,
    pub under_replicated: usize,
    pub reassigning: usize,
    /// The partitions whose leader may be dead. They are in none of the states above.
    pub unknown: usize,
}

impl Liveness {
    /// Whether a broker may be up, if the metadata says that it is.
    pub fn may_be_up(&self, broker: NodeId) -> bool {
        match self {
            Self::Observed(answering) => answering.contains(&broker),
            Self::KeptByController | Self::Unknown => true,
        }
    }
}

impl<'a> PartitionFacts<'a> {
    pub(crate) fn from_metadata(topic: &'a Topic, index: i32, partition: &'a Partition) -> Self {
        Self {
            topic: &topic.name,
            index,
            leader: partition.leader,
            in_sync_replicas: &partition.in_sync_replicas,
            replication_factor: partition.original_replicas().len(),
            min_isr: partition.min_isr as usize,
            is_reassigning: partition.reassignment.is_some(),
        }
    }

    pub fn name(&self) -> (String, i32) {
        (self.topic.to_owned(), self.index)
    }

    /// The counts for this partition alone.
    pub fn judge(&self, liveness: &Liveness) -> PartitionCounts {
        let counts =
            PartitionCounts { partitions: 1, reassigning: self.is_reassigning.into(), ..PartitionCounts::default() };
        if !self.leader.is_some_and(|leader| liveness.may_be_up(leader)) {
            return PartitionCounts { offline: 1, ..counts };
        }
        if matches!(liveness, Liveness::Unknown) {
            return PartitionCounts { unknown: 1, ..counts };
        }
        let live_count = self.in_sync_replicas.iter().filter(|&&id| liveness.may_be_up(id)).count();
        // Without a controller, the leader cannot drop a dead follower from the ISR, and so commits nothing.
        let is_stalled = live_count < self.in_sync_replicas.len();
        PartitionCounts {
            under_min_isr: (live_count < self.min_isr || is_stalled).into(),
            under_replicated: (live_count < self.replication_factor).into(),
            ..counts
        }
    }
}

impl PartitionCounts {
    pub fn is_healthy(&self) -> bool {
        self.offline + self.under_min_isr + self.under_replicated + self.unknown == 0
    }
}

impl AddAssign for PartitionCounts {
    fn add_assign(&mut self, other: Self) {
        self.topics += other.topics;
        self.partitions += other.partitions;
        self.offline += other.offline;
        self.under_min_isr += other.under_min_isr;
        self.under_replicated += other.under_replicated;
        self.reassigning += other.reassigning;
        self.unknown += other.unknown;
    }
}

impl AuthorizedView {
    pub(crate) fn partition_facts<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = PartitionFacts<'a>> {
        let partitions = self.image.partitions_of(topic.id, 0);
        partitions.map(|(index, partition)| PartitionFacts::from_metadata(topic, index, partition))
    }

    pub(crate) fn count_partitions<'a>(&self, topics: impl IntoIterator<Item = &'a Topic>) -> PartitionCounts {
        let mut counts = PartitionCounts::default();
        for topic in topics {
            counts.topics += 1;
            for partition in self.partition_facts(topic) {
                counts += partition.judge(&self.liveness);
            }
        }
        counts
    }
}
