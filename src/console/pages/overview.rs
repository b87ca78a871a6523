//! The cluster at a glance.

use floodmark_controller::{Member, QuorumReport};
use floodmark_inspection::{BrokerView, Census, Directory, Scope, Sight};
use floodmark_metadata::BrokerState;
use maud::{Markup, html};

use super::parts::{Tone, chip, figure, problem, table};
use super::words::{bytes, list, number, visible};
use super::{Page, plots, timeline};

const RECENT_LINES: usize = 8;

pub async fn render(sight: &Sight) -> Page {
    let lines = sight.timeline(Scope::Cluster, RECENT_LINES);
    let (census, brokers, quorum, rates, lines) =
        tokio::join!(biased; sight.census(), sight.brokers(), sight.quorum(), sight.total_throughput(), lines);
    let body = html! {
        h1 { "Cluster " small { (visible(&sight.cluster_name().unwrap_or_default())) } }
        (figures(&census, &brokers))
        (plots::plots(&rates))
        section.card #brokers { h2 { "Brokers" } (broker_table(&brokers)) }
        div.halves {
            section.card #quorum {
                @match &quorum {
                    Ok(report) => { h2 { "Quorum " small { "term " (report.term) } } (quorum_table(report)) }
                    Err(error) => { h2 { "Quorum" } (problem(error)) }
                }
            }
            section.card { h2 { "Lately " small { a href="/timeline" { "more" } } } (timeline::lines(&lines)) }
        }
    };
    Page::new("Overview", "/", body)
}

fn figures(census: &Census, brokers: &[BrokerView]) -> Markup {
    let active = brokers.iter().filter(|broker| broker.state == BrokerState::Active).count();
    let troubled = |count| html! { @if count == 0 { "0" } @else { a href="/topics?troubled=on" { (number(count)) } } };
    html! {
        dl.figures.card {
            (figure("Brokers up", Tone::Bad.unless_zero(brokers.len() - active), format!("{active} of {}", brokers.len())))
            (figure("Topics", Tone::Plain, number(census.topics)))
            (figure("Partitions", Tone::Plain, number(census.partitions)))
            (figure("Under-replicated", Tone::Warn.unless_zero(census.under_replicated), troubled(census.under_replicated)))
            (figure("Under min ISR", Tone::Bad.unless_zero(census.under_min_isr), troubled(census.under_min_isr)))
            (figure("Offline", Tone::Bad.unless_zero(census.offline), troubled(census.offline)))
        }
    }
}

fn broker_table(brokers: &[BrokerView]) -> Markup {
    let rows = html! {
        @for BrokerView { id, state, rack, addresses, has_answered, url, directories, leaderships, replicas } in brokers {
            tr {
                td { @if let Some(url) = url { a href=(url) { "Broker " (id) } } @else { "Broker " (id) } }
                td { (state_chip(*state, *has_answered)) }
                td { (list(addresses)) }
                td { (visible(rack.as_deref().unwrap_or_default())) }
                td.n { (number(leaderships)) }
                td.n { (number(replicas)) }
                td.n {
                    @for directory in directories.iter().flatten() { (room(directory)) }
                    @if *has_answered && directories.is_none() { (chip(Tone::Bad, "no answer")) }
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

fn state_chip(state: BrokerState, has_answered: bool) -> Markup {
    match state {
        BrokerState::Active if has_answered => chip(Tone::Good, "up"),
        BrokerState::Active => chip(Tone::Warn, "active, not heard from here"),
        BrokerState::Silent => chip(Tone::Bad, "silent"),
        BrokerState::Fenced => chip(Tone::Bad, "down"),
        BrokerState::Stopped | BrokerState::Unregistered => chip(Tone::Plain, "stopped"),
    }
}

fn room(Directory { path, space }: &Directory) -> Markup {
    html! {
        div title=(path) {
            @if let Some((usable, total)) = *space { (bytes(usable)) " of " (bytes(total)) } @else { (chip(Tone::Bad, "failed")) }
        }
    }
}

fn quorum_table(report: &QuorumReport) -> Markup {
    let row = |&Member { id, log_end, silence, .. }: &Member, role: Markup| {
        html! {
            tr {
                td { "Node " (id) }
                td { (role) }
                td.n { @if let Some(end) = log_end { (number(report.committed_end.saturating_sub(end))) } @else { "unknown" } }
                td.n {
                    @match silence.map(|silence| silence.as_secs()) {
                        Some(0) => "now",
                        Some(seconds) => (chip(Tone::Bad, format!("{} s ago", number(seconds)))),
                        None => (chip(Tone::Bad, "not in this term")),
                    }
                }
            }
        }
    };
    let rows = html! {
        @for voter in &report.voters {
            (row(voter, if voter.id == report.leader { chip(Tone::Accent, "controller") } else { chip(Tone::Plain, "voter") }))
        }
        @for observer in &report.observers { (row(observer, html! { "observer" })) }
    };
    table(&["Node", "Role", "#Entries behind", "#Heard"], rows, "")
}
