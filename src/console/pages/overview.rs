//! The overview page: the health of the partitions, the throughput, the brokers, the quorum and recent events.

use floodmark_controller::{QuorumMember, QuorumReport};
use floodmark_inspection::{AuthorizedView, BrokerView, DirectoryView, PartitionCounts, TimelineScope};
use floodmark_metadata::BrokerState;
use maud::{Markup, html};

use super::components::{Tone, chip, error_message, key_figure, table};
use super::formatting::{escape_invisible, format_bytes, format_list, format_number};
use super::{Page, plots, timeline};

const RECENT_TIMELINE_ROWS: usize = 8;

pub async fn render(view: &AuthorizedView) -> Page {
    let timeline_rows = view.timeline(TimelineScope::Cluster, RECENT_TIMELINE_ROWS);
    let (counts, brokers, quorum, rates, timeline_rows) = tokio::join!(
        biased;
        view.partition_counts(),
        view.brokers(),
        view.quorum(),
        view.total_throughput(),
        timeline_rows
    );
    let body = html! {
        h1 { "Cluster " small { (escape_invisible(&view.cluster_name().unwrap_or_default())) } }
        (cluster_figures(&counts, &brokers))
        (plots::throughput_plots(&rates))
        section.card #brokers { h2 { "Brokers" } (broker_table(&brokers)) }
        div.halves {
            section.card #quorum {
                @match &quorum {
                    Ok(report) => { h2 { "Quorum " small { "term " (report.term) } } (quorum_table(report)) }
                    Err(error) => { h2 { "Quorum" } (error_message(error)) }
                }
            }
            section.card {
                h2 { "Recent events " small { a href="/timeline" { "more" } } } (timeline::event_list(&timeline_rows))
            }
        }
    };
    Page::new("Overview", "/", body)
}

fn cluster_figures(counts: &PartitionCounts, brokers: &[BrokerView]) -> Markup {
    let active = brokers.iter().filter(|broker| broker.state == BrokerState::Active).count();
    let troubled =
        |count| html! { @if count == 0 { "0" } @else { a href="/topics?troubled=on" { (format_number(count)) } } };
    html! {
        dl.figures.card {
            (key_figure(
                "Brokers up",
                Tone::Bad.unless_zero(brokers.len() - active),
                format!("{active} of {}", brokers.len()),
            ))
            (key_figure("Topics", Tone::Plain, format_number(counts.topics)))
            (key_figure("Partitions", Tone::Plain, format_number(counts.partitions)))
            (key_figure(
                "Under-replicated",
                Tone::Warn.unless_zero(counts.under_replicated),
                troubled(counts.under_replicated),
            ))
            (key_figure("Under min ISR", Tone::Bad.unless_zero(counts.under_min_isr), troubled(counts.under_min_isr)))
            (key_figure("Offline", Tone::Bad.unless_zero(counts.offline), troubled(counts.offline)))
        }
    }
}

fn broker_table(brokers: &[BrokerView]) -> Markup {
    let rows = html! {
        @for BrokerView {
            id, state, rack, addresses, has_responded, console_url, directories, leader_count, replica_count
        } in brokers {
            tr {
                td { @if let Some(url) = console_url { a href=(url) { "Broker " (id) } } @else { "Broker " (id) } }
                td { (state_chip(*state, *has_responded)) }
                td { (format_list(addresses)) }
                td { (escape_invisible(rack.as_deref().unwrap_or_default())) }
                td.n { (format_number(leader_count)) }
                td.n { (format_number(replica_count)) }
                td.n {
                    @for directory in directories.iter().flatten() { (free_space(directory)) }
                    @if *has_responded && directories.is_none() { (chip(Tone::Bad, "no answer")) }
                }
            }
        }
    };
    table(
        &["Broker", "State", "Listeners", "Rack", "#Leaders", "#Replicas", "#Disk free"],
        rows,
        "No broker has registered.",
    )
}

fn state_chip(state: BrokerState, has_responded: bool) -> Markup {
    match state {
        BrokerState::Active if has_responded => chip(Tone::Good, "up"),
        BrokerState::Active => chip(Tone::Warn, "active, but does not answer this node"),
        BrokerState::Silent => chip(Tone::Bad, "silent"),
        BrokerState::Fenced => chip(Tone::Bad, "down"),
        BrokerState::Stopped | BrokerState::Unregistered => chip(Tone::Plain, "stopped"),
    }
}

fn free_space(DirectoryView { path, space }: &DirectoryView) -> Markup {
    html! {
        div title=(path) {
            @if let Some((usable, total)) = *space {
                (format_bytes(usable)) " of " (format_bytes(total))
            } @else {
                (chip(Tone::Bad, "failed"))
            }
        }
    }
}

/// The voters and observers, with how far each is behind the controller and when it was last heard from.
fn quorum_table(report: &QuorumReport) -> Markup {
    let row = |&QuorumMember { id, log_end, silence, .. }: &QuorumMember, role: Markup| {
        html! {
            tr {
                td { "Node " (id) }
                td { (role) }
                td.n {
                    @if let Some(end) = log_end {
                        (format_number(report.committed_end.saturating_sub(end)))
                    } @else {
                        "unknown"
                    }
                }
                td.n {
                    @match silence.map(|silence| silence.as_secs()) {
                        Some(0) => "now",
                        Some(seconds) => (chip(Tone::Bad, format!("{} s ago", format_number(seconds)))),
                        None => (chip(Tone::Bad, "not in this term")),
                    }
                }
            }
        }
    };
    let rows = html! {
        @for voter in &report.voters {
            (row(
                voter,
                if voter.id == report.leader { chip(Tone::Accent, "controller") } else { chip(Tone::Plain, "voter") },
            ))
        }
        @for observer in &report.observers { (row(observer, html! { "observer" })) }
    };
    table(&["Node", "Role", "#Entries behind", "#Heard"], rows, "")
}
