//! Draws the nodes on a circle around their clients, with a line for each link.

use std::f64::consts::TAU;

use maud::{Markup, html};
use serde_json::json;

use crate::chaos::{ChaosStatus, Fault, LinkEnd, NodeState};

/// With more nodes than this, the lines could not be told apart.
const MAX_NODES: usize = 9;
const CENTRE: (f64, f64) = (200.0, 160.0);
const RADIUS: f64 = 120.0;

pub fn render(status: &ChaosStatus) -> Markup {
    let nodes = &status.nodes[..status.nodes.len().min(MAX_NODES)];
    let position = |index: usize| {
        let angle = TAU * index as f64 / nodes.len() as f64;
        ((CENTRE.0 + 1.3 * RADIUS * angle.sin()).round(), (CENTRE.1 - RADIUS * angle.cos()).round())
    };
    let mut ends =
        Vec::from_iter(nodes.iter().enumerate().map(|(index, node)| (LinkEnd::from(node.id), position(index))));
    ends.push((LinkEnd::Clients, CENTRE));
    let height = ends.iter().map(|(_, (_, y))| y + 44.0).fold(0.0, f64::max);
    html! {
        svg.picture viewBox={ "0 0 400 " (height) } role="group" aria-label="The nodes and their links" {
            @for (index, one) in ends.iter().enumerate() {
                @for other in &ends[index + 1..] { (link(status, one, other)) }
            }
            @for (index, node) in nodes.iter().enumerate() {
                @let (x, y) = position(index);
                g class={ "node " (state_class(node.state)) } {
                    circle cx=(x) cy=(y) r="32" {}
                    text.id x=(x) y=(y - 6.0) { (node.id) }
                    text x=(x) y=(y + 12.0) {
                        @match node.state {
                            NodeState::Ready if status.controller == Some(node.id) => "controller",
                            NodeState::Ready => "ready",
                            NodeState::NotReady => "not ready",
                            NodeState::Paused => "paused",
                            NodeState::Down => "down",
                        }
                    }
                }
            }
            g.node.plain {
                rect x=(CENTRE.0 - 28.0) y=(CENTRE.1 - 12.0) width="56" height="24" rx="12" {}
                text x=(CENTRE.0) y=(CENTRE.1) { "clients" }
            }
        }
        @if nodes.len() < status.nodes.len() { p.hint { "The picture shows the first " (MAX_NODES) " nodes." } }
    }
}

fn state_class(state: NodeState) -> &'static str {
    match state {
        NodeState::Ready => "good",
        NodeState::NotReady | NodeState::Paused => "warn",
        NodeState::Down => "bad",
    }
}

fn link(
    status: &ChaosStatus,
    (one, (x1, y1)): &(LinkEnd, (f64, f64)),
    (other, (x2, y2)): &(LinkEnd, (f64, f64)),
) -> Markup {
    let faults = Vec::from_iter(
        status
            .links
            .iter()
            .filter(|link| (&link.from, &link.to) == (one, other) || (&link.from, &link.to) == (other, one)),
    );
    let cuts = Vec::from_iter(faults.iter().filter(|link| link.is_cut));
    let (class, label) = match (&cuts[..], faults.first()) {
        ([], None) => ("", String::new()),
        ([], Some(delayed)) => ("warn", format!("{} ms", delayed.delay_ms)),
        ([cut], _) => ("bad", format!("{} → {} cut", cut.from, cut.to)),
        _ => ("bad", "cut".to_owned()),
    };
    let (verb, fault) = if faults.is_empty() {
        ("Cut", Fault::Cut { from: one.clone(), to: other.clone(), one_way: false })
    } else {
        ("Mend", Fault::Reconnect { from: one.clone(), to: other.clone() })
    };
    html! {
        g class={ "link " (class) } role="button" tabindex="0" data-fault=(json!(fault)) {
            title { (verb) " the link between " (one) " and " (other) }
            line.target x1=(x1) y1=(y1) x2=(x2) y2=(y2) {}
            line x1=(x1) y1=(y1) x2=(x2) y2=(y2) {}
            text x=((x1 + x2) / 2.0) y=((y1 + y2) / 2.0) { (label) }
        }
    }
}
