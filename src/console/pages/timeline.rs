//! Elections, ISR changes and truncations, each with its reason.

use floodmark_controller::timeline::Event;
use floodmark_inspection::{Line, Scope, Sight};
use floodmark_metadata::{BrokerState, Cause};
use maud::{Markup, html};

use super::Page;
use super::parts::{Tone, dot, partition_link};
use super::words::{count, number, time};

const LINES: usize = 200;

pub async fn render(sight: &Sight) -> Page {
    let all = sight.timeline(Scope::Cluster, LINES).await;
    Page::new(
        "Timeline",
        "/timeline",
        html! { h1 { "Timeline " small { "UTC, newest first" } } section.card { (lines(&all)) } },
    )
}

pub fn lines(lines: &[Line]) -> Markup {
    html! {
        @if lines.is_empty() {
            p.empty { "Nothing has happened since the nodes started." }
        } @else {
            ol.timeline { @for line in lines {
                @let (tone, what, cause) = describe(line);
                li {
                    time title=(time(line.at_ms, "%F %T%.3f UTC")) { (time(line.at_ms, "%T%.3f")) }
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

fn describe(line: &Line) -> (Tone, Markup, Option<Cause>) {
    let subject = html! {
        @if let Some((topic, index)) = &line.partition { (partition_link(topic, *index)) }
        @if line.others > 0 { " and " @if line.is_cut_short { "at least " } (count(line.others, "other partition")) }
    };
    match line.event {
        Event::Broker(id, state) => {
            let tone = if state == BrokerState::Active {
                Tone::Good
            } else if state.is_fenced() {
                Tone::Bad
            } else {
                Tone::Plain
            };
            (tone, html! { "Broker " (id) " " (state.news()) }, None)
        }
        Event::Controller { node, term } => {
            (Tone::Accent, html! { "Node " (node) " is the controller, in term " (term) }, None)
        }
        Event::LeftIsr(id, cause) => {
            (Tone::Warn, html! { "Broker " (id) " leaves the ISR of " (subject) }, Some(cause))
        }
        Event::JoinedIsr(id, cause) => {
            (Tone::Good, html! { "Broker " (id) " joins the ISR of " (subject) }, Some(cause))
        }
        Event::LostLeader(cause) => (Tone::Bad, html! { "No leader is left for " (subject) }, Some(cause)),
        Event::Elected(id, epoch, cause) => {
            let is_unclean = cause == Cause::UncleanElection;
            let what = html! {
                "Broker " (id) " is elected " @if is_unclean { strong { "uncleanly " } } "to lead " (subject)
                @if line.others == 0 { " in epoch " (epoch) }
            };
            (if is_unclean { Tone::Bad } else { Tone::Accent }, what, Some(cause))
        }
        Event::Truncated { broker, from, to } => {
            let what = html! {
                "Broker " (broker) " truncates " (subject)
                @if line.others == 0 { " from offset " (number(from)) " to " (number(to)) }
                span.cause { ", dropping what the leader may not have" }
            };
            (Tone::Bad, what, None)
        }
    }
}
