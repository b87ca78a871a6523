//! The page of the chaos controls. Its script fills the shell with the parts that need the token, and posts the
//! `data-fault` of whatever is clicked.

use maud::{DOCTYPE, Markup, html};
use serde_json::json;

use super::demo_load::DEMO_TOPIC;
use super::picture;
use crate::chaos::{ChaosStatus, Fault, NodeReport, NodeState};

const RECENT_FAULTS: usize = 6;

pub fn shell() -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Chaos · Floodmark" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/console.css";
                link rel="stylesheet" href="/chaos.css";
                script type="module" src="/chaos.js" {}
            }
            body {
                header { a.brand href="/" { img src="/icon.svg" alt="" width="22" height="22"; "Floodmark" } }
                p #lost .notice.bad role="alert" hidden {}
                main {
                    h1 { "Chaos " small #outcome role="status" {} }
                    div.halves {
                        div { div #cluster {} (recipes()) }
                        div {
                            section.card.toolbar {
                                label { "Partition " input #partition value={ (DEMO_TOPIC) "-0" } spellcheck="false"; }
                                button #elect-unclean type="button" { "Unclean election" }
                            }
                            div #partition-logs {}
                            section.card { h2 { "What the partition went through" } div #partition-timeline {} }
                        }
                    }
                }
            }
        }
    }
}

fn recipes() -> Markup {
    html! {
        section.card {
            h2 { "Things to try " small { "with the load on, and Heal after each" } }
            dl.recipes {
                dt { "A failover" }
                dd { "Kill the leader. The other replica takes over, and the bars change colour with the epoch." }
                dt { "A truncation" }
                dd {
                    "Isolate the leader. It takes a few more records, which turn red once it has been replaced. Heal, "
                    "and it truncates them."
                }
                dt { "An unclean election" }
                dd {
                    "Kill the follower, let the leader get ahead, and kill the leader too. Start the follower. It lacks "
                    "committed records, so it leads only after an unclean election."
                }
            }
        }
    }
}

/// The picture, the buttons for each node, and the latest faults.
pub fn cluster(status: &ChaosStatus, is_load_running: bool) -> Markup {
    html! {
        section.card {
            div.toolbar {
                button #demo-load type="button" role="switch" aria-checked=(is_load_running.to_string()) {
                    "Demonstration load: " (if is_load_running { "on" } else { "off" })
                }
                (button("Heal", &Fault::Heal {}))
            }
            (picture::render(status))
            p.hint { "Click a link to cut it, or to mend it." }
            table { @for node in &status.nodes { (node_row(node)) } }
        }
        section.card {
            h2 { "Latest faults" }
            @if status.timeline.is_empty() { p.empty { "None yet." } }
            ul.timeline {
                @for entry in status.timeline.iter().rev().take(RECENT_FAULTS) {
                    li { time { (format!("{:.1} s", entry.at_ms as f64 / 1000.0)) } (entry.event) }
                }
            }
        }
    }
}

fn node_row(node: &NodeReport) -> Markup {
    let id = node.id;
    html! {
        tr data-node=(id) {
            td { @if let Some(url) = &node.console_url { a href=(url) { "Node " (id) } } @else { "Node " (id) } }
            td.state { (node.describe()) }
            td.n {
                @match node.state {
                    NodeState::Down => (button("Start", &Fault::Start { node: id })),
                    _ => (button("Kill", &Fault::Kill { node: id.into() })),
                }
                @match node.state {
                    NodeState::Down => button type="button" disabled { "Pause" },
                    NodeState::Paused => (button("Resume", &Fault::Resume { node: id })),
                    _ => (button("Pause", &Fault::Pause { node: id.into() })),
                }
                (button("Isolate", &Fault::Isolate { node: id.into() }))
            }
        }
    }
}

fn button(label: &str, fault: &Fault) -> Markup {
    html! { button type="button" data-fault=(json!(fault)) { (label) } }
}
