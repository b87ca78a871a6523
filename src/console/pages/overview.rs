//! The overview page: the cluster's health, the throughput, the brokers, the quorum and recent events.

use floodmark_controller::{QuorumMember, QuorumReport};
use floodmark_inspection::{
    AuthorizedView, BrokerView, DirectoryView, EventCursor, EventFilter, Liveness, ObservedCluster,
};
use floodmark_metadata::BrokerState;
use floodmark_wire::printable;
use maud::{Markup, html};

use super::components::{Tone, chip, error_message, key_figure, table, text};
use super::formatting::{format_bytes, format_list, format_number};
use super::{Page, plots, timeline};

const RECENT_EVENTS: usize = 8;
const MAX_PROBLEMS_SHOWN: usize = 20;

pub async fn render(view: &AuthorizedView) -> Page {
    let events = view.events(EventFilter::default(), EventCursor::NEWEST, RECENT_EVENTS);
    let (cluster, throughput, events) = tokio::join!(biased; view.observe_cluster(), view.total_throughput(), events);
    let body = html! {
        h1 {
            "Cluster " small { (printable(&view.cluster_name().unwrap_or_default())) } " "
            @if cluster.problems.is_empty() { (chip(Tone::Good, "healthy")) } @else { (chip(Tone::Bad, "not healthy")) }
        }
        div { (problem_list(&cluster)) }
        (cluster_figures(&cluster, view.has_caught_up()))
        (plots::throughput_plots(&throughput))
        section.card #brokers { h2 { "Brokers" } (broker_table(&cluster)) }
        div.halves {
            section.card #quorum {
                @match &cluster.quorum {
                    Ok(report) => { h2 { "Quorum " small { "term " (report.term) } } (quorum_table(report)) }
                    Err(error) => { h2 { "Quorum" } (error_message(error)) }
                }
            }
            section.card {
                h2 { "Recent events " small { "UTC · " a href="/timeline" { "more" } } }
                (timeline::event_list(view, &events.events, true))
            }
        }
    };
    Page::new("Overview", "/", body)
}

/// The problems that `floodmark health` would report.
fn problem_list(ObservedCluster { problems, .. }: &ObservedCluster) -> Markup {
    html! {
        @if !problems.is_empty() {
            ul #problems .notice.bad {
                @for problem in problems.iter().take(MAX_PROBLEMS_SHOWN) { li { (printable(&problem.message)) } }
                @if problems.len() > MAX_PROBLEMS_SHOWN {
                    li {
                        "And " (format_number(problems.len() - MAX_PROBLEMS_SHOWN)) " more, which `floodmark health` lists."
                    }
                }
            }
        }
    }
}

/// A figure that this node cannot know says so, and is never shown as 0.
fn cluster_figures(cluster: &ObservedCluster, has_caught_up: bool) -> Markup {
    let ObservedCluster { counts, brokers, liveness, .. } = cluster;
    let knows_liveness = has_caught_up && !matches!(liveness, Liveness::Unknown);
    let figure = |name, is_known, tone, value| {
        if is_known { key_figure(name, tone, value) } else { key_figure(name, Tone::Warn, "unknown") }
    };
    let troubled = |name, tone: Tone, count| {
        let value = html! { @if count == 0 { "0" } @else { a href="/topics?troubled=on" { (format_number(count)) } } };
        figure(name, knows_liveness, tone.unless_zero(count), value)
    };
    let up = brokers.iter().filter(|broker| broker.is_up).count();
    html! {
        dl.figures.card {
            (figure("Brokers up", knows_liveness, Tone::Bad.unless_zero(brokers.len() - up), html! { (up) " of " (brokers.len()) }))
            (figure("Topics", has_caught_up, Tone::Plain, text(format_number(counts.topics))))
            (figure("Partitions", has_caught_up, Tone::Plain, text(format_number(counts.partitions))))
            (troubled("Under-replicated", Tone::Warn, counts.under_replicated))
            (troubled("Under min ISR", Tone::Bad, counts.under_min_isr))
            (troubled("Offline", Tone::Bad, counts.offline))
        }
    }
}

fn broker_table(cluster: &ObservedCluster) -> Markup {
    let row = |broker: &BrokerView| {
        let BrokerView { id, rack, addresses, report, leader_count, replica_count, .. } = broker;
        let console_url = report.as_ref().and_then(|report| report.console_url.as_ref());
        [
            html! { @if let Some(url) = console_url { a href=(url) { "Broker " (id) } } @else { "Broker " (id) } },
            state_chip(broker, &cluster.liveness),
            html! { @if let Some(report) = report { (printable(&report.release)) } },
            text(format_list(addresses)),
            text(printable(rack.as_deref().unwrap_or_default())),
            text(format_number(leader_count)),
            text(format_number(replica_count)),
            html! {
                @match report.as_ref().map(|report| &report.directories) {
                    Some(Some(directories)) => { @for directory in directories { (free_space(directory)) } }
                    Some(None) => (chip(Tone::Bad, "no answer")),
                    None => {}
                }
            },
        ]
    };
    let headings = ["Broker", "State", "Version", "~Listeners", "Rack", "#Leaders", "#Replicas", "#Disk free"];
    table(headings, cluster.brokers.iter().map(row), "This node knows of no broker.")
}

fn state_chip(broker: &BrokerView, liveness: &Liveness) -> Markup {
    match broker.state {
        BrokerState::Active if matches!(liveness, Liveness::Unknown) => chip(Tone::Warn, "unknown"),
        BrokerState::Active if broker.is_up => chip(Tone::Good, "up"),
        BrokerState::Active => chip(Tone::Bad, "does not answer"),
        BrokerState::Silent => chip(Tone::Bad, "silent"),
        BrokerState::Fenced => chip(Tone::Bad, "down"),
        BrokerState::Stopped | BrokerState::Unregistered => chip(Tone::Plain, "stopped"),
    }
}

fn free_space(DirectoryView { path, has_failed, space }: &DirectoryView) -> Markup {
    html! {
        div title=(path) {
            @if *has_failed {
                (chip(Tone::Bad, "failed"))
            } @else if let Some((usable, total)) = *space {
                (format_bytes(usable)) " of " (format_bytes(total))
            } @else {
                "unknown"
            }
        }
    }
}

/// The voters and observers, with how far each is behind the controller and when it was last heard from.
fn quorum_table(report: &QuorumReport) -> Markup {
    let row = |QuorumMember { id, log_end, silence, release, .. }: &QuorumMember, role: Markup| {
        let heard = match silence.map(|silence| silence.as_secs()) {
            Some(0) => text("now"),
            Some(seconds) => chip(Tone::Bad, format!("{} s ago", format_number(seconds))),
            None => chip(Tone::Bad, "not in this term"),
        };
        let behind =
            log_end.map_or("unknown".to_owned(), |end| format_number(report.committed_end.saturating_sub(end)));
        [html! { "Node " (id) }, role, text(printable(release.as_deref().unwrap_or_default())), text(behind), heard]
    };
    let voters = report.voters.iter().map(|voter| {
        row(
            voter,
            if voter.id == report.leader { chip(Tone::Accent, "controller") } else { chip(Tone::Plain, "voter") },
        )
    });
    let observers = report.observers.iter().map(|observer| row(observer, text("observer")));
    table(["Node", "Role", "Version", "#Entries behind", "#Heard"], voters.chain(observers), "")
}
