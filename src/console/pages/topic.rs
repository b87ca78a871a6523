//! The page of one topic: its throughput, its partitions and its settings.

use floodmark_inspection::{AuthorizedView, PartitionView, TopicSetting};
use floodmark_wire::{ApiError, printable};
use maud::{Markup, html};

use super::components::{
    Tone, chip, error_message, health_chip, pager, partition_link, partition_query, table, text, trouble_filter,
};
use super::formatting::{format_count, format_list, format_number};
use super::{Page, log_bars, plots};
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let topics = [view.topic_view(query.text("topic")).await?];
    let first = query.number("first")?;
    let [topic] = &topics;
    let page = view.partitions(topic, first, query.flag("troubled"), query.number("skip")?);
    let (page, throughput) = tokio::join!(biased; page, view.throughput(&topics));
    let headings = ["~Partition", "State", "#Leader", "#ISR", "#Replicas", "#High watermark", "Logs", "#"];
    let link = |path| Query::for_path(path).with("topic", &topic.name).href();
    let body = html! {
        h1 {
            (topic.name) " " (health_chip(&topic.counts))
            span.action {
                a href=(link("/search")) { "Search" } " · " a href=(link("/clients")) { "Clients" } " · "
                a href=(link("/timeline")) { "Timeline" }
            }
        }
        (plots::throughput_plots(&throughput))
        section.card #partitions {
            h2 { (format_count(topic.counts.partitions, "partition")) }
            form {
                input type="hidden" name="topic" value=(topic.name);
                input type="number" name="first" min="0" value=[query.optional("first")]
                    placeholder="From partition" aria-label="From partition";
                (trouble_filter(query))
                button { "Show" }
            }
            (table(headings, page.items.iter().map(partition_row), "No partition matches."))
            (pager(query, "skip", &page))
        }
        section.card #settings {
            h2 { "Settings" }
            @match view.settings(topic) {
                Ok(settings) => (settings_list(settings)),
                Err(error) => (error_message(&error)),
            }
        }
    };
    Ok(Page::new(&topic.name, "/topics", body))
}

fn partition_row(partition: &PartitionView) -> [Markup; 8] {
    [
        partition_link(&partition.topic, partition.index),
        health_chip(&partition.counts),
        text(format_list(partition.leader.as_slice())),
        text(format_list(&partition.in_sync_replicas)),
        text(format_list(&Vec::from_iter(partition.replicas.iter().map(|replica| replica.broker)))),
        html! { @if let Some(log) = partition.leader_offsets() { (format_number(log.high_watermark)) } },
        log_bars::miniature(partition),
        html! { a href=(partition_query("/records", &partition.topic, partition.index).href()) { "Records" } },
    ]
}

/// Lists the settings by name, with the topic's own overrides first and highlighted.
fn settings_list(mut settings: Vec<TopicSetting>) -> Markup {
    settings.sort_by_key(|setting| (!setting.is_topic_override, setting.name));
    html! {
        dl.settings { @for TopicSetting { name, value, doc, is_topic_override } in settings {
            div title=(doc) {
                dt { (name) }
                dd {
                    @if is_topic_override {
                        (chip(Tone::Accent, printable(&value)))
                    } @else {
                        (printable(&value))
                    }
                }
            }
        } }
    }
}
