//! What every fault has in common: its aim, its timing, and its line in the history.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::{Fault, InjectedFault, Target};
use crate::Node;
use crate::observer::{CONTROLLER, COORDINATOR};
use crate::run::{Run, wait_until};
use crate::setup::join;

pub struct Injection<'a> {
    pub run: &'a Run,
    pub rng: Rng,
    /// All the nodes: first the one aimed at, and then the others in a random order.
    pub node_order: Vec<Node>,
    /// The partition whose leader is aimed at, or else the coordinator's.
    pub partition: String,
    /// Whether it is the only fault of its round.
    pub is_alone: bool,
    pub injected: InjectedFault,
}

impl<'a> Injection<'a> {
    pub fn aim(run: &'a Run, fault: Fault, is_alone: bool, mut rng: Rng) -> Self {
        let (mut order, mut target) =
            (Vec::from_iter(run.setup.node_ids()), *rng.choice(&run.setup.targets).unwrap_or(&Target::Any));
        rng.shuffle(&mut order);
        let partition = rng.choice(run.placements()).filter(|_| target != Target::Coordinator);
        let partition = partition.map_or(COORDINATOR.to_owned(), |placement| placement.partition);
        let role = if target == Target::Controller { CONTROLLER } else { &partition };
        match run.observed.lock().leader(role).filter(|_| target != Target::Any) {
            Some(victim) => order.sort_by_key(|node| *node != victim),
            None => target = Target::Any,
        }
        let (began_us, none) = (run.history.now(), Vec::new);
        let blow = InjectedFault {
            fault,
            target,
            nodes: none(),
            began_us,
            ended_us: began_us,
            hits: 0,
            minority: none(),
            majority: none(),
        };
        Self { run, rng, node_order: order, partition, is_alone, injected: blow }
    }

    pub fn victim(&self) -> Node {
        self.node_order[0]
    }

    /// The first `count` nodes of the order, and the rest.
    pub fn split_nodes(&self, count: usize) -> (Vec<Node>, Vec<Node>) {
        (self.node_order[..count].to_vec(), self.node_order[count..].to_vec())
    }

    /// For once the fault is in force.
    pub fn begin(&mut self, nodes: &[Node]) {
        (self.injected.began_us, self.injected.nodes) = (self.run.history.now(), nodes.to_vec());
        self.injected.nodes.sort();
        let InjectedFault { fault, target, nodes, .. } = &self.injected;
        let aim = if *target == Target::Any { String::new() } else { format!(" ({target} {})", self.victim()) };
        let (whom, count) = (format!("{}{aim}", join(nodes, ", ")), self.run.observed.lock().acknowledgement_count);
        self.run.print_progress(&format!(
            "{}{fault:<16} on {whom:<32}{count:>7} acknowledged",
            if self.is_alone { " " } else { "+" }
        ));
    }

    /// Lets the fault last for some time in this range of milliseconds.
    pub fn wait(&mut self, range: Range<u64>) {
        sleep(Duration::from_millis(self.rng.u64(range)));
        self.injected.ended_us = self.run.history.now();
    }

    /// Lets the fault last a while. If it is alone, that is at least until all the nodes that it spares serve again.
    pub fn hold(&mut self) {
        let spared = Vec::from_iter(self.run.setup.node_ids().filter(|node| !self.injected.nodes.contains(node)));
        self.hold_until_served_by(spared);
    }

    /// Lets the fault last a while. If it is alone and `spared` is a majority, that is at least until those nodes serve.
    pub fn hold_until_served_by(&mut self, spared: Vec<Node>) {
        self.wait(if self.is_alone { 1000..3000 } else { 100..3500 });
        let Self { run, injected: blow, .. } = self;
        if self.is_alone && 2 * spared.len() > run.setup.nodes {
            wait_until(run.setup.recovery_timeout(), || run.is_served_since(blow.began_us, &spared));
            (blow.majority, blow.ended_us) = (spared, run.history.now());
        }
    }

    pub fn end(&mut self, hits: u64) {
        self.injected.hits = hits;
        self.run.history.record(&self.injected);
    }
}
