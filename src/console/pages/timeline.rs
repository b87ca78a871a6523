//! Elections, ISR changes and truncations, each with its reason.

use floodmark_controller::timeline::TimelineEvent;
use floodmark_inspection::{AuthorizedView, TimelineRow, TimelineScope};
use floodmark_metadata::{BrokerState, PartitionChangeCause};
use maud::{Markup, html};

use super::Page;
use super::components::{Tone, dot, partition_link};
use super::formatting::{format_count, format_number, format_time};

const MAX_ROWS: usize = 200;

pub async fn render(sight: &AuthorizedView) -> Page {
    let all = sight.timeline(TimelineScope::Cluster, MAX_ROWS).await;
    Page::new(
        "Timeline",
        "/timeline",
        html! { h1 { "Timeline " small { "UTC, newest first" } } section.card { (event_list(&all)) } },
    )
}

pub fn event_list(lines: &[TimelineRow]) -> Markup {
    html! {
        @if lines.is_empty() {
            p.empty { "Nothing has happened since the nodes started." }
        } @else {
            ol.timeline { @for line in lines {
                @let (tone, what, cause) = describe_event(line);
                li {
                    time title=(format_time(line.at_ms, "%F %T%.3f UTC")) { (format_time(line.at_ms, "%T%.3f")) }
                    (dot(tone))
                    span {
                        (what)
                        @if let Some(cause) = cause { span.cause { ", because " (cause.to_string()) } }
                    }
                }
            } }
        }
    }
}

fn describe_event(line: &TimelineRow) -> (Tone, Markup, Option<PartitionChangeCause>) {
    let subject = html! {
        @if let Some((topic, index)) = &line.partition { (partition_link(topic, *index)) }
        @if line.others > 0 { " and " @if line.is_cut_short { "at least " } (format_count(line.others, "other partition")) }
    };
    match line.event {
        TimelineEvent::Broker(id, state) => {
            let tone = if state == BrokerState::Active {
                Tone::Good
            } else if state.is_fenced() {
                Tone::Bad
            } else {
                Tone::Plain
            };
            (tone, html! { "Broker " (id) " " (state.describe_transition()) }, None)
        }
        TimelineEvent::Controller { node, term } => {
            (Tone::Accent, html! { "Node " (node) " is the controller, in term " (term) }, None)
        }
        TimelineEvent::LeftIsr(id, cause) => {
            (Tone::Warn, html! { "Broker " (id) " leaves the ISR of " (subject) }, Some(cause))
        }
        TimelineEvent::JoinedIsr(id, cause) => {
            (Tone::Good, html! { "Broker " (id) " joins the ISR of " (subject) }, Some(cause))
        }
        TimelineEvent::LostLeader(cause) => (Tone::Bad, html! { "No leader is left for " (subject) }, Some(cause)),
        TimelineEvent::Elected(id, epoch, cause) => {
            let is_unclean = cause == PartitionChangeCause::UncleanElection;
            let what = html! {
                "Broker " (id) " is elected " @if is_unclean { strong { "uncleanly " } } "to lead " (subject)
                @if line.others == 0 { " in epoch " (epoch) }
            };
            (if is_unclean { Tone::Bad } else { Tone::Accent }, what, Some(cause))
        }
        TimelineEvent::Truncated { broker, from, to } => {
            let what = html! {
                "Broker " (broker) " truncates " (subject)
                @if line.others == 0 { " from offset " (format_number(from)) " to " (format_number(to)) }
                span.cause { ", dropping what the leader may not have" }
            };
            (Tone::Bad, what, None)
        }
    }
}
