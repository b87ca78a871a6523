//! The timeline of elections, ISR changes, truncations and broker states, as a page and as a list for other pages.

use floodmark_controller::timeline::TimelineEvent;
use floodmark_inspection::{AuthorizedView, TimelineRow, TimelineScope};
use floodmark_metadata::{BrokerState, PartitionChangeCause};
use maud::{Markup, html};

use super::Page;
use super::components::{Tone, dot, partition_link};
use super::formatting::{format_count, format_number, format_time};

const MAX_ROWS: usize = 200;

pub async fn render(view: &AuthorizedView) -> Page {
    let rows = view.timeline(TimelineScope::Cluster, MAX_ROWS).await;
    Page::new(
        "Timeline",
        "/timeline",
        html! { h1 { "Timeline " small { "UTC, newest first" } } section.card { (event_list(&rows)) } },
    )
}

pub fn event_list(rows: &[TimelineRow]) -> Markup {
    html! {
        @if rows.is_empty() {
            p.empty { "Nothing has happened since the nodes started." }
        } @else {
            ol.timeline { @for row in rows {
                @let (tone, description, cause) = describe_event(row);
                li {
                    time title=(format_time(row.at_ms, "%F %T%.3f UTC")) { (format_time(row.at_ms, "%T%.3f")) }
                    (dot(tone))
                    span {
                        (description)
                        @if let Some(cause) = cause { span.cause { ", because " (cause.to_string()) } }
                    }
                }
            } }
        }
    }
}

/// Returns the colour of a row, the sentence that says what happened, and the cause if there is one.
fn describe_event(row: &TimelineRow) -> (Tone, Markup, Option<PartitionChangeCause>) {
    let subject = html! {
        @if let Some((topic, index)) = &row.partition { (partition_link(topic, *index)) }
        @if row.others > 0 {
            " and " @if row.is_cut_short { "at least " } (format_count(row.others, "other partition"))
        }
    };
    match row.event {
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
            let description = html! {
                "Broker " (id) " is elected " @if is_unclean { strong { "uncleanly " } } "to lead " (subject)
                @if row.others == 0 { " in epoch " (epoch) }
            };
            (if is_unclean { Tone::Bad } else { Tone::Accent }, description, Some(cause))
        }
        TimelineEvent::Truncated { broker, from, to } => {
            let description = html! {
                "Broker " (broker) " truncates " (subject)
                @if row.others == 0 { " from offset " (format_number(from)) " to " (format_number(to)) }
                span.cause { ", dropping what the leader may not have" }
            };
            (Tone::Bad, description, None)
        }
    }
}
