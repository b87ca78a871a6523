//! The page of one partition: its leader and ISR, the log of each replica, and its timeline.

use floodmark_inspection::{AuthorizedView, PartitionView};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::components::{Tone, health_chip, key_figure, partition_query, topic_link};
use super::formatting::{format_brokers, format_list, format_number};
use super::log_bars::{self, OffsetScale};
use super::{Page, timeline};
use crate::query::Query;

/// This page refreshes faster than the others, so that replication can be watched as it happens.
const REFRESH_MS: u32 = 250;
const TIMELINE_ROWS: usize = 30;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let topic = query.text("topic");
    let index = query.number("index")?;
    let rows = timeline::render_partition_timeline(view, topic, index, TIMELINE_ROWS);
    let (partition, rows) = tokio::join!(biased; view.partition(topic, index), rows);
    let partition = partition?;
    let body = html! {
        h1 {
            (topic_link(topic)) "-" (index) " " (health_chip(&partition.counts))
            a.action href=(partition_query("/records", topic, index).href()) { "Browse records" }
        }
        (render_partition_logs(&partition))
        section.card #timeline {
            h2 { "Timeline " small { "UTC · last changed because " (partition.cause.to_string()) } }
            (rows)
        }
    };
    Ok(Page { refresh_ms: Some(REFRESH_MS), ..Page::new(&format!("{topic}-{index}"), "/topics", body) })
}

/// The partition's key figures, and the bars of its replicas' logs.
pub fn render_partition_logs(partition: &PartitionView) -> Markup {
    let high_watermark = partition.leader_offsets().map(|log| format_number(log.high_watermark));
    html! {
        dl.figures.card {
            @match partition.leader {
                Some(leader) => (key_figure("Leader", Tone::Bad.unless_zero(partition.counts.offline), format!("Broker {leader}"))),
                None => (key_figure("Leader", Tone::Bad, "none")),
            }
            (key_figure("Leader epoch", Tone::Plain, format_number(partition.leader_epoch)))
            (key_figure(
                "ISR",
                Tone::Warn.unless_zero(partition.counts.under_replicated),
                format_brokers(&partition.in_sync_replicas),
            ))
            @if let Some(min_isr) = partition.min_isr {
                (key_figure("Min ISR", Tone::Bad.unless_zero(partition.counts.under_min_isr), min_isr))
            }
            (key_figure("High watermark", Tone::Plain, high_watermark.as_deref().unwrap_or("unknown")))
        }
        div {
            @if let Some(refusal) = explain_refusal(partition) { p.notice.bad { (refusal) } }
            @if let Some(reassignment) = &partition.reassignment {
                p.notice {
                    "It is moving from brokers " (format_list(&reassignment.original))
                    " to " (format_list(&reassignment.target)) "."
                }
            }
        }
        section.card #logs {
            h2 { "Each replica's log" }
            @match OffsetScale::whole(partition) {
                Some(scale) => (log_bars::chart(partition, &scale)),
                None => p.empty { "No replica answers." },
            }
            div {
                @if let Some(scale) = OffsetScale::tail(partition) {
                    h2 { "Their ends, close up" } (log_bars::chart(partition, &scale))
                }
            }
            (log_bars::legend())
        }
    }
}

/// Says which writes the partition does not take, if any, and for whom it waits.
fn explain_refusal(partition: &PartitionView) -> Option<String> {
    if let Some(reason) = &partition.leaderless_reason {
        return Some(format!("It has no leader, and waits {reason}."));
    }
    if partition.counts.offline > 0 {
        return Some(
            "Its leader does not answer, and there is no controller to elect another. It takes no writes.".to_owned(),
        );
    }
    let awaited = partition
        .replicas
        .iter()
        .filter(|replica| !replica.is_live || !partition.in_sync_replicas.contains(&replica.broker));
    let awaited = format_brokers(&Vec::from_iter(awaited.map(|replica| replica.broker))).to_lowercase();
    let refusal = "It refuses writes with acks=all, and commits nothing, until enough replicas are in sync.";
    (partition.counts.under_min_isr > 0).then(|| format!("{refusal} It waits for {awaited}."))
}
