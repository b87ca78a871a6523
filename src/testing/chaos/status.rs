//! What `floodmark chaos status` shows: the nodes, and the faults that are in effect.

use std::collections::BTreeSet;

use floodmark_faults::protocol::RequestRule;
use serde::{Deserialize, Serialize};

use super::observer::Observation;
use super::{Chaos, LinkEnd, TimelineEntry};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChaosStatus {
    pub nodes: Vec<NodeReport>,
    pub controller: Option<u16>,
    /// Each direction of a link that has a fault.
    pub links: Vec<LinkStatus>,
    pub requests: Vec<RequestRuleStatus>,
    pub timeline: Vec<TimelineEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeReport {
    pub id: u16,
    pub state: NodeState,
    /// Why a node is in the state `not-ready`.
    pub reason: Option<String>,
    pub pid: Option<u32>,
    pub address: String,
    pub console_url: Option<String>,
    pub is_disk_full: bool,
    pub flush_delay_ms: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeState {
    Ready,
    /// The node runs, but serves no clients.
    NotReady,
    Paused,
    Down,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    pub from: LinkEnd,
    pub to: LinkEnd,
    pub is_cut: bool,
    pub delay_ms: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RequestRuleStatus {
    pub description: String,
    /// How many requests have had the fault.
    pub hits: u64,
}

impl NodeReport {
    /// The state in words, with the faults of the node's disk.
    pub fn describe(&self) -> String {
        let mut text = match self.state {
            NodeState::Ready => "ready".to_owned(),
            NodeState::NotReady => format!("not ready: {}", self.reason.as_deref().unwrap_or_default()),
            NodeState::Paused => "paused".to_owned(),
            NodeState::Down => "down".to_owned(),
        };
        text.extend(self.is_disk_full.then_some(", disk full"));
        text.extend((self.flush_delay_ms > 0).then(|| format!(", flushes take {} ms longer", self.flush_delay_ms)));
        text
    }
}

impl Chaos {
    pub async fn status(&self) -> ChaosStatus {
        let observation = Observation::take(&self.cluster).await;
        let faults = self.faults.lock().clone();
        let nodes = self.cluster.nodes().iter().map(|node| {
            let (state, reason) = match observation.nodes.get(&node.id) {
                None => (NodeState::Down, None),
                Some(_) if faults.paused.contains(&node.id) => (NodeState::Paused, None),
                Some((_, Ok(status))) if status.not_ready.is_none() => (NodeState::Ready, None),
                Some((_, Ok(status))) => (NodeState::NotReady, status.not_ready.clone()),
                Some((_, Err(problem))) => (NodeState::NotReady, Some(problem.clone())),
            };
            NodeReport {
                id: node.id,
                state,
                reason,
                pid: node.pid(),
                address: node.address.to_string(),
                console_url: node.console_url.clone(),
                is_disk_full: faults.full_disks.contains(&node.id),
                flush_delay_ms: faults.flush_delays_ms.get(&node.id).copied().unwrap_or(0),
            }
        });
        let delayed = faults.link_delays_ms.keys().flat_map(|&(one, other)| [(one, other), (other, one)]);
        let links = BTreeSet::from_iter(delayed.chain(faults.cuts.iter().copied())).into_iter().map(|(from, to)| {
            let link = faults.link(from, to);
            LinkStatus {
                from: from.into(),
                to: to.into(),
                is_cut: link.is_outbound_cut,
                delay_ms: link.delay.as_millis() as u32,
            }
        });
        let rule_status = |(rule, description): &(RequestRule, String)| RequestRuleStatus {
            description: description.clone(),
            hits: rule.hits(),
        };
        ChaosStatus {
            nodes: nodes.collect(),
            controller: observation.controller(),
            links: links.collect(),
            requests: faults.request_rules.iter().map(rule_status).collect(),
            timeline: self.timeline(),
        }
    }
}
