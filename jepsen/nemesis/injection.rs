//! What all faults have in common: choosing the victim, timing, and writing the fault's line in the history.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::{Fault, InjectedFault, Target};
use crate::Node;
use crate::observer::{CONTROLLER, COORDINATOR};
use crate::run::{Run, wait_until};
use crate::setup::join;

/// One fault while it is being injected. A fault's function calls [`Self::begin`], then one of the methods that let
/// time pass, and then [`Self::end`].
pub struct Injection<'a> {
    pub run: &'a Run,
    pub rng: Rng,
    /// All the nodes: first the victim, and then the others in a random order.
    pub node_order: Vec<Node>,
    /// The partition for faults that need one: a random workload partition, or the offsets partition if the target is
    /// the coordinator or there is no other.
    pub partition: String,
    /// Whether this is the only fault of its round.
    pub is_alone: bool,
    /// The line for the history, which is filled in as the fault goes on.
    pub injected: InjectedFault,
}

impl<'a> Injection<'a> {
    /// Picks a target and finds the node that has that role. If there is none, the victim is a random node.
    pub fn aim(run: &'a Run, fault: Fault, is_alone: bool, mut rng: Rng) -> Self {
        let mut node_order = Vec::from_iter(run.setup.node_ids());
        let mut target = *rng.choice(&run.setup.targets).unwrap_or(&Target::Any);
        rng.shuffle(&mut node_order);
        let partition = rng.choice(run.placements()).filter(|_| target != Target::Coordinator);
        let partition = partition.map_or(COORDINATOR.to_owned(), |placement| placement.partition);
        let role = if target == Target::Controller { CONTROLLER } else { &partition };
        match run.observed.lock().leader(role).filter(|_| target != Target::Any) {
            Some(victim) => node_order.sort_by_key(|node| *node != victim),
            None => target = Target::Any,
        }
        let began_us = run.history.now();
        let injected = InjectedFault {
            fault,
            target,
            nodes: Vec::new(),
            began_us,
            ended_us: began_us,
            hits: 0,
            minority: Vec::new(),
            majority: Vec::new(),
        };
        Self { run, rng, node_order, partition, is_alone, injected }
    }

    pub fn victim(&self) -> Node {
        self.node_order[0]
    }

    /// Returns the first `count` nodes of `node_order`, and the rest.
    pub fn split_nodes(&self, count: usize) -> (Vec<Node>, Vec<Node>) {
        (self.node_order[..count].to_vec(), self.node_order[count..].to_vec())
    }

    /// Notes the start time and prints a progress line. Call this once the fault is in force on `nodes`.
    pub fn begin(&mut self, nodes: &[Node]) {
        self.injected.began_us = self.run.history.now();
        self.injected.nodes = nodes.to_vec();
        self.injected.nodes.sort();
        let InjectedFault { fault, target, nodes, .. } = &self.injected;
        let aim = if *target == Target::Any { String::new() } else { format!(" ({target} {})", self.victim()) };
        let victims = format!("{}{aim}", join(nodes, ", "));
        let count = self.run.observed.lock().acknowledgement_count;
        let overlap_sign = if self.is_alone { " " } else { "+" };
        self.run.print_progress(&format!("{overlap_sign}{fault:<16} on {victims:<32}{count:>7} acknowledged"));
    }

    /// Lets the fault last for a random number of milliseconds in `range`, and moves its end time up to the present.
    pub fn wait(&mut self, range: Range<u64>) {
        sleep(Duration::from_millis(self.rng.u64(range)));
        self.injected.ended_us = self.run.history.now();
    }

    /// Like [`Self::hold_until_served_by`], for all the nodes that the fault does not affect.
    pub fn hold(&mut self) {
        let spared = Vec::from_iter(self.run.setup.node_ids().filter(|node| !self.injected.nodes.contains(node)));
        self.hold_until_served_by(spared);
    }

    /// Lets the fault last for a random time. If it is alone in its round and `spared` is a majority, it also lasts
    /// until those nodes serve writes, or until the recovery timeout.
    pub fn hold_until_served_by(&mut self, spared: Vec<Node>) {
        self.wait(if self.is_alone { 1000..3000 } else { 100..3500 });
        let Self { run, injected, .. } = self;
        if self.is_alone && 2 * spared.len() > run.setup.nodes {
            wait_until(run.setup.recovery_timeout(), || run.is_served_since(injected.began_us, &spared));
            injected.majority = spared;
            injected.ended_us = run.history.now();
        }
    }

    /// Records the fault in the history.
    pub fn end(&mut self, hits: u64) {
        self.injected.hits = hits;
        self.run.history.record(&self.injected);
    }
}
