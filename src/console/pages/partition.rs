//! One partition, as it replicates.

use floodmark_inspection::{Scope, Sight};
use floodmark_wire::ApiError;
use maud::html;

use super::bars::{self, Scale};
use super::parts::{Tone, figure, health, of_partition, topic_link};
use super::words::{brokers, list, number};
use super::{Page, timeline};
use crate::query::Query;

const REFRESH_MS: u32 = 250;
const LINES: usize = 30;

pub async fn render(query: &Query, sight: &Sight) -> Result<Page, ApiError> {
    let (topic, index) = (query.text("topic"), query.number("index")?);
    let lines = sight.timeline(Scope::Partition(topic.to_owned(), index), LINES);
    let (view, lines) = tokio::join!(biased; sight.partition(topic, index), lines);
    let view = view?;
    let high_watermark = view.leaders_extent().map(|log| number(log.high_watermark));
    let body = html! {
        h1 {
            (topic_link(topic)) "-" (index) " " (health(&view.census))
            a.action href=(of_partition("/records", topic, index).href()) { "Browse records" }
        }
        dl.figures.card {
            @match view.leader {
                Some(leader) => (figure("Leader", Tone::Plain, format!("Broker {leader}"))),
                None => (figure("Leader", Tone::Bad, "none")),
            }
            (figure("Leader epoch", Tone::Plain, number(view.leader_epoch)))
            (figure("ISR", Tone::Warn.unless_zero(view.census.under_replicated), brokers(&view.in_sync_replicas)))
            @if let Some(least) = view.min_isr { (figure("Min ISR", Tone::Bad.unless_zero(view.census.under_min_isr), least)) }
            (figure("High watermark", Tone::Plain, high_watermark.as_deref().unwrap_or("unknown")))
        }
        div {
            @if let Some(wait) = &view.wait { p.notice.bad { "It has no leader, and waits " (wait) "." } }
            @if let Some(moving) = &view.reassignment {
                p.notice { "It is moving from brokers " (list(&moving.original)) " to " (list(&moving.target)) "." }
            }
        }
        section.card #logs {
            h2 { "Each replica's log" }
            @match Scale::whole(&view) {
                Some(scale) => (bars::chart(&view, &scale)),
                None => p.empty { "No replica answers." },
            }
            div { @if let Some(scale) = Scale::tail(&view) { h2 { "Their ends, close up" } (bars::chart(&view, &scale)) } }
            (bars::legend())
        }
        section.card #timeline {
            h2 { "Timeline " small { "last changed because " (view.cause.to_string()) } }
            (timeline::lines(&lines))
        }
    };
    Ok(Page { refresh_ms: Some(REFRESH_MS), ..Page::new(&format!("{topic}-{index}"), "/topics", body) })
}
