//! One partition, as it replicates.

use floodmark_inspection::{AuthorizedView, TimelineScope};
use floodmark_wire::ApiError;
use maud::html;

use super::components::{Tone, health_chip, key_figure, partition_query, topic_link};
use super::formatting::{format_brokers, format_list, format_number};
use super::log_bars::{self, OffsetScale};
use super::{Page, timeline};
use crate::query::Query;

const REFRESH_MS: u32 = 250;
const TIMELINE_ROWS: usize = 30;

pub async fn render(query: &Query, sight: &AuthorizedView) -> Result<Page, ApiError> {
    let (topic, index) = (query.text("topic"), query.number("index")?);
    let lines = sight.timeline(TimelineScope::Partition(topic.to_owned(), index), TIMELINE_ROWS);
    let (view, lines) = tokio::join!(biased; sight.partition(topic, index), lines);
    let view = view?;
    let high_watermark = view.leader_offsets().map(|log| format_number(log.high_watermark));
    let body = html! {
        h1 {
            (topic_link(topic)) "-" (index) " " (health_chip(&view.counts))
            a.action href=(partition_query("/records", topic, index).href()) { "Browse records" }
        }
        dl.figures.card {
            @match view.leader {
                Some(leader) => (key_figure("Leader", Tone::Plain, format!("Broker {leader}"))),
                None => (key_figure("Leader", Tone::Bad, "none")),
            }
            (key_figure("Leader epoch", Tone::Plain, format_number(view.leader_epoch)))
            (key_figure("ISR", Tone::Warn.unless_zero(view.counts.under_replicated), format_brokers(&view.in_sync_replicas)))
            @if let Some(least) = view.min_isr { (key_figure("Min ISR", Tone::Bad.unless_zero(view.counts.under_min_isr), least)) }
            (key_figure("High watermark", Tone::Plain, high_watermark.as_deref().unwrap_or("unknown")))
        }
        div {
            @if let Some(wait) = &view.leaderless_reason { p.notice.bad { "It has no leader, and waits " (wait) "." } }
            @if let Some(moving) = &view.reassignment {
                p.notice { "It is moving from brokers " (format_list(&moving.original)) " to " (format_list(&moving.target)) "." }
            }
        }
        section.card #logs {
            h2 { "Each replica's log" }
            @match OffsetScale::whole(&view) {
                Some(scale) => (log_bars::chart(&view, &scale)),
                None => p.empty { "No replica answers." },
            }
            div { @if let Some(scale) = OffsetScale::tail(&view) { h2 { "Their ends, close up" } (log_bars::chart(&view, &scale)) } }
            (log_bars::legend())
        }
        section.card #timeline {
            h2 { "Timeline " small { "last changed because " (view.cause.to_string()) } }
            (timeline::event_list(&lines))
        }
    };
    Ok(Page { refresh_ms: Some(REFRESH_MS), ..Page::new(&format!("{topic}-{index}"), "/topics", body) })
}
