//! The faults that last until they are healed, and what they come to for each node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use floodmark_faults::protocol::{LinkFaults, NodeFaults, Peer, RequestRule};

use super::target::LinkEnd;
use crate::cluster::ClusterNode;

pub const MAX_REQUEST_RULES: usize = 1000;

/// A [`LinkEnd`] whose node has been found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    Node(u16),
    Clients,
}

/// Except for a pause, a fault stays in effect when its node restarts.
#[derive(Clone, Default)]
pub struct ActiveFaults {
    pub paused: BTreeSet<u16>,
    pub full_disks: BTreeSet<u16>,
    pub flush_delays_ms: BTreeMap<u16, u32>,
    /// Each cut is the sender, and the end that hears nothing of it.
    pub cuts: BTreeSet<(Endpoint, Endpoint)>,
    /// Each key has its lower end first.
    pub link_delays_ms: BTreeMap<(Endpoint, Endpoint), u32>,
    /// Each rule with its description.
    pub request_rules: Vec<(RequestRule, String)>,
}

impl ActiveFaults {
    pub fn cut_both_ways(&mut self, one: Endpoint, other: Endpoint) {
        self.cuts.extend([(one, other), (other, one)]);
    }

    pub fn set_delay(&mut self, one: Endpoint, other: Endpoint, ms: u32) {
        let link = (one.min(other), one.max(other));
        self.link_delays_ms.insert(link, ms);
        self.link_delays_ms.retain(|_, &mut ms| ms > 0);
    }

    pub fn reconnect(&mut self, one: Endpoint, other: Endpoint) {
        self.cuts.retain(|&cut| cut != (one, other) && cut != (other, one));
        self.set_delay(one, other, 0);
    }

    /// At the limit, this forgets the rules whose count is used up. Returns whether another rule fits.
    pub fn make_room_for_request_rule(&mut self) -> bool {
        if self.request_rules.len() >= MAX_REQUEST_RULES {
            self.request_rules.retain(|(rule, _)| rule.max_hits != Some(rule.hits()));
        }
        self.request_rules.len() < MAX_REQUEST_RULES
    }

    pub fn link(&self, from: Endpoint, to: Endpoint) -> LinkFaults {
        let delay_ms = self.link_delays_ms.get(&(from.min(to), from.max(to))).copied().unwrap_or(0);
        LinkFaults {
            is_outbound_cut: self.cuts.contains(&(from, to)),
            is_inbound_cut: self.cuts.contains(&(to, from)),
            delay: Duration::from_millis(delay_ms.into()),
        }
    }

    /// Whether the node is neither paused, nor short of disk space, nor cut off from another node.
    pub fn leaves_working(&self, id: u16) -> bool {
        let is_cut_from_node = |&(from, to): &(Endpoint, Endpoint)| {
            [from, to].contains(&Endpoint::Node(id)) && ![from, to].contains(&Endpoint::Clients)
        };
        !self.paused.contains(&id) && !self.full_disks.contains(&id) && !self.cuts.iter().any(is_cut_from_node)
    }

    pub fn for_node(&self, id: u16, all_nodes: &[ClusterNode]) -> NodeFaults {
        let mut links = BTreeMap::from([(Peer::Clients, self.link(Endpoint::Node(id), Endpoint::Clients))]);
        for other in all_nodes {
            for port in other.controller_port.into_iter().chain([other.address.port]) {
                links.insert(Peer::Port(port), self.link(Endpoint::Node(id), Endpoint::Node(other.id)));
            }
        }
        links.retain(|_, faults| *faults != LinkFaults::default());
        NodeFaults {
            is_paused: self.paused.contains(&id),
            is_disk_full: self.full_disks.contains(&id),
            flush_delay: Duration::from_millis(self.flush_delays_ms.get(&id).copied().unwrap_or(0).into()),
            links,
            request_rules: self.request_rules.iter().map(|(rule, _)| rule.clone()).collect(),
        }
    }
}

impl From<Endpoint> for LinkEnd {
    fn from(endpoint: Endpoint) -> Self {
        match endpoint {
            Endpoint::Node(id) => id.into(),
            Endpoint::Clients => Self::Clients,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(id) => write!(formatter, "node {id}"),
            Self::Clients => write!(formatter, "the clients"),
        }
    }
}
