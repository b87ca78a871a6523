//! The partitions that are being copied.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use floodmark_client::Place;
use floodmark_wire::NodeId;
use tokio::sync::Notify;

use crate::Trouble;
use crate::seam::{Pair, Seam};
use crate::staleness::Staleness;

/// A leader at the source, and one at the target.
pub type Route = (NodeId, NodeId);

/// One partition, from an examination of its seam until the first trouble. It is then examined anew.
pub struct Flow {
    pub pair: Pair,
    pub seam: Cell<Seam>,
    pub staleness: Cell<Staleness>,
    pub trouble: OnceCell<Trouble>,
}

#[derive(Default)]
pub struct Flows {
    pub all: RefCell<BTreeMap<Place, Rc<Flow>>>,
    pub has_new: Notify,
    pub has_trouble: Notify,
    pub copied_records: Cell<u64>,
    pub copied_bytes: Cell<u64>,
}

impl Pair {
    pub fn route(&self) -> Route {
        (self.source.leader, self.target.leader)
    }
}

impl Flows {
    pub fn begin(&self, pair: Pair, seam: Seam, now_ms: i64) {
        // What this process has seen is better evidence than the timestamp of the copy's last record.
        let is_same_copy = |former: &Rc<Flow>| former.pair.target.topic_id == pair.target.topic_id;
        let known = self.get(&pair.source.place).filter(is_same_copy).map(|former| former.staleness.get());
        let staleness = Cell::new(known.unwrap_or_else(|| Staleness::new(&seam, now_ms)));
        let flow = Flow { pair, seam: Cell::new(seam), staleness, trouble: OnceCell::new() };
        self.all.borrow_mut().insert(flow.pair.source.place.clone(), Rc::new(flow));
        self.has_new.notify_one();
    }

    pub fn end(&self, flow: &Flow, trouble: Trouble) {
        flow.trouble.get_or_init(|| trouble);
        self.has_trouble.notify_one();
    }

    pub fn get(&self, place: &Place) -> Option<Rc<Flow>> {
        self.all.borrow().get(place).cloned()
    }

    pub fn on(&self, route: Route) -> Vec<Rc<Flow>> {
        let is_on_route = |flow: &&Rc<Flow>| flow.trouble.get().is_none() && flow.pair.route() == route;
        self.all.borrow().values().filter(is_on_route).cloned().collect()
    }

    pub fn routes(&self) -> BTreeSet<Route> {
        self.all.borrow().values().map(|flow| flow.pair.route()).collect()
    }

    /// Where each copy ends.
    pub fn ends(&self) -> BTreeMap<Place, i64> {
        self.all.borrow().iter().map(|(place, flow)| (place.clone(), flow.seam.get().end)).collect()
    }
}
