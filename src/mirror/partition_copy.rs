//! The partitions that are being copied.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use floodmark_client::TopicPartition;
use floodmark_wire::NodeId;
use tokio::sync::Notify;

use crate::MirrorError;
use crate::position::{CopyPosition, PartitionPair};
use crate::staleness::Staleness;

/// A leader at the source, and one at the target.
pub type LeaderRoute = (NodeId, NodeId);

/// One partition, from an examination of its seam until the first trouble. It is then examined anew.
pub struct PartitionCopy {
    pub pair: PartitionPair,
    pub position: Cell<CopyPosition>,
    pub staleness: Cell<Staleness>,
    pub error: OnceCell<MirrorError>,
}

#[derive(Default)]
pub struct PartitionCopies {
    pub by_partition: RefCell<BTreeMap<TopicPartition, Rc<PartitionCopy>>>,
    pub copy_started: Notify,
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
    pub fn start(&self, pair: PartitionPair, seam: CopyPosition, now_ms: i64) {
        // What this process has seen is better evidence than the timestamp of the copy's last record.
        let is_same_copy = |former: &Rc<PartitionCopy>| former.pair.target.topic_id == pair.target.topic_id;
        let known = self.get(&pair.source.topic_partition).filter(is_same_copy).map(|former| former.staleness.get());
        let staleness = Cell::new(known.unwrap_or_else(|| Staleness::new(&seam, now_ms)));
        let flow = PartitionCopy { pair, position: Cell::new(seam), staleness, error: OnceCell::new() };
        self.by_partition.borrow_mut().insert(flow.pair.source.topic_partition.clone(), Rc::new(flow));
        self.copy_started.notify_one();
    }

    pub fn fail(&self, flow: &PartitionCopy, trouble: MirrorError) {
        flow.error.get_or_init(|| trouble);
        self.round_needed.notify_one();
    }

    pub fn get(&self, place: &TopicPartition) -> Option<Rc<PartitionCopy>> {
        self.by_partition.borrow().get(place).cloned()
    }

    pub fn active_on_route(&self, route: LeaderRoute) -> Vec<Rc<PartitionCopy>> {
        let is_on_route = |flow: &&Rc<PartitionCopy>| flow.error.get().is_none() && flow.pair.route() == route;
        self.by_partition.borrow().values().filter(is_on_route).cloned().collect()
    }

    pub fn routes(&self) -> BTreeSet<LeaderRoute> {
        self.by_partition.borrow().values().map(|flow| flow.pair.route()).collect()
    }

    /// Where each copy ends.
    pub fn target_ends(&self) -> BTreeMap<TopicPartition, i64> {
        self.by_partition.borrow().iter().map(|(place, flow)| (place.clone(), flow.position.get().target_end)).collect()
    }
}
