//! The page of one topic: its throughput, its partitions and its settings.

use floodmark_inspection::{AuthorizedView, PartitionView, TopicSetting};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::components::{
    Tone, chip, error_message, health_chip, pager, partition_link, partition_query, table, trouble_filter,
};
use super::formatting::{escape_invisible, format_count, format_list, format_number};
use super::{Page, log_bars, plots};
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let topics = [view.topic_view(query.text("topic")).await?];
    let first = query.number("first")?;
    let [topic] = &topics;
    let (page, rates) =
        tokio::join!(biased; view.partitions(topic, first, query.flag("troubled")), view.throughput(&topics));
    let headings = ["Partition", "State", "#Leader", "#ISR", "#Replicas", "#High watermark", "Logs", ""];
    let body = html! {
        h1 { (topic.name) " " (health_chip(&topic.counts)) }
        (plots::throughput_plots(&rates.concat()))
        section.card #partitions {
            h2 { (format_count(topic.counts.partitions, "partition")) }
            form {
                input type="hidden" name="topic" value=(topic.name);
                input type="number" name="first" min="0" value=[query.optional("first")]
                    placeholder="From partition" aria-label="From partition";
                (trouble_filter(query))
                button { "Show" }
            }
            (table(
                &headings,
                html! { @for partition in &page.items { (partition_row(partition)) } },
                "There is no such partition.",
            ))
            (pager(query, "first", page.items.last().filter(|_| page.has_more).map(|last| last.index + 1)))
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

fn partition_row(partition: &PartitionView) -> Markup {
    html! {
        tr {
            td { (partition_link(&partition.topic, partition.index)) }
            td { (health_chip(&partition.counts)) }
            td.n { (format_list(partition.leader.as_slice())) }
            td.n { (format_list(&partition.in_sync_replicas)) }
            td.n { (format_list(&Vec::from_iter(partition.replicas.iter().map(|replica| replica.broker)))) }
            td.n { @if let Some(log) = partition.leader_offsets() { (format_number(log.high_watermark)) } }
            td { (log_bars::miniature(partition)) }
            td.n { a href=(partition_query("/records", &partition.topic, partition.index).href()) { "Records" } }
        }
    }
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
                        (chip(Tone::Accent, escape_invisible(&value)))
                    } @else {
                        (escape_invisible(&value))
                    }
                }
            }
        } }
    }
}
