//! The state of the partitions that are being copied. Rounds start them, and the record copier advances them.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use floodmark_client::TopicPartition;
use floodmark_wire::NodeId;
use tokio::sync::Notify;

use crate::MirrorError;
use crate::position::{CopyPosition, PartitionPair};
use crate::staleness::Staleness;

/// A partition's leader at the source, and its leader at the target.
pub type LeaderRoute = (NodeId, NodeId);

/// One partition that is being copied, from the lookup of its position until its first error. A later round then looks
/// up the position again, and replaces this.
pub struct PartitionCopy {
    pub pair: PartitionPair,
    pub position: Cell<CopyPosition>,
    pub staleness: Cell<Staleness>,
    /// The first error. Once it is set, the record copier skips this partition.
    pub error: OnceCell<MirrorError>,
}

/// All partitions that are being copied, with counters for the progress report.
#[derive(Default)]
pub struct PartitionCopies {
    pub by_partition: RefCell<BTreeMap<TopicPartition, Rc<PartitionCopy>>>,
    /// Wakes the record copier, because a route may need a loop.
    pub copy_started: Notify,
    /// Starts the next round early.
    pub round_needed: Notify,
    pub copied_records: Cell<u64>,
    pub copied_bytes: Cell<u64>,
}

impl PartitionPair {
    pub fn route(&self) -> LeaderRoute {
        (self.source.leader, self.target.leader)
    }
}

impl PartitionCopies {
    /// Starts copying a partition from `position`, replacing its previous state.
    pub fn start(&self, pair: PartitionPair, position: CopyPosition, now_ms: i64) {
        // Keep the previous staleness: what this process has observed is more accurate than the timestamp of the copy's
        // last record.
        let is_same_copy = |previous: &Rc<PartitionCopy>| previous.pair.target.topic_id == pair.target.topic_id;
        let known_staleness =
            self.get(&pair.source.topic_partition).filter(is_same_copy).map(|previous| previous.staleness.get());
        let staleness = Cell::new(known_staleness.unwrap_or_else(|| Staleness::new(&position, now_ms)));
        let copy = PartitionCopy { pair, position: Cell::new(position), staleness, error: OnceCell::new() };
        self.by_partition.borrow_mut().insert(copy.pair.source.topic_partition.clone(), Rc::new(copy));
        self.copy_started.notify_one();
    }

    /// Stops copying a partition, and asks for a round to deal with the error.
    pub fn fail(&self, copy: &PartitionCopy, error: MirrorError) {
        copy.error.get_or_init(|| error);
        self.round_needed.notify_one();
    }

    pub fn get(&self, topic_partition: &TopicPartition) -> Option<Rc<PartitionCopy>> {
        self.by_partition.borrow().get(topic_partition).cloned()
    }

    pub fn active_on_route(&self, route: LeaderRoute) -> Vec<Rc<PartitionCopy>> {
        let is_on_route = |copy: &&Rc<PartitionCopy>| copy.error.get().is_none() && copy.pair.route() == route;
        self.by_partition.borrow().values().filter(is_on_route).cloned().collect()
    }

    pub fn routes(&self) -> BTreeSet<LeaderRoute> {
        self.by_partition.borrow().values().map(|copy| copy.pair.route()).collect()
    }

    /// Returns the end offset of each partition at the target.
    pub fn target_ends(&self) -> BTreeMap<TopicPartition, i64> {
        self.by_partition
            .borrow()
            .iter()
            .map(|(topic_partition, copy)| (topic_partition.clone(), copy.position.get().target_end))
            .collect()
    }
}
