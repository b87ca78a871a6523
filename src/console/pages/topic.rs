//! One topic: its throughput, its partitions and its settings.

use floodmark_inspection::{PartitionView, Sight, TopicSetting};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::parts::{Tone, chip, health, of_partition, pager, partition_link, problem, table, trouble_filter};
use super::words::{count, list, number, visible};
use super::{Page, bars, plots};
use crate::query::Query;

pub async fn render(query: &Query, sight: &Sight) -> Result<Page, ApiError> {
    let (topics, first) = ([sight.topic_view(query.text("topic")).await?], query.number("first")?);
    let [topic] = &topics;
    let (page, rates) =
        tokio::join!(biased; sight.partitions(topic, first, query.flag("troubled")), sight.throughput(&topics));
    let headings = ["Partition", "State", "#Leader", "#ISR", "#Replicas", "#High watermark", "Logs", ""];
    let body = html! {
        h1 { (topic.name) " " (health(&topic.census)) }
        (plots::plots(&rates.concat()))
        section.card #partitions {
            h2 { (count(topic.census.partitions, "partition")) }
            form {
                input type="hidden" name="topic" value=(topic.name);
                input type="number" name="first" min="0" value=[query.optional("first")] placeholder="From partition" aria-label="From partition";
                (trouble_filter(query))
                button { "Show" }
            }
            (table(&headings, html! { @for view in &page.items { (row(view)) } }, "There is no such partition."))
            (pager(query, "first", page.items.last().filter(|_| page.has_more).map(|last| last.index + 1)))
        }
        section.card #settings {
            h2 { "Settings" }
            @match sight.settings(topic) { Ok(all) => (settings(all)), Err(error) => (problem(&error)) }
        }
    };
    Ok(Page::new(&topic.name, "/topics", body))
}

fn row(view: &PartitionView) -> Markup {
    html! {
        tr {
            td { (partition_link(&view.topic, view.index)) }
            td { (health(&view.census)) }
            td.n { (list(view.leader.as_slice())) }
            td.n { (list(&view.in_sync_replicas)) }
            td.n { (list(&Vec::from_iter(view.replicas.iter().map(|replica| replica.broker)))) }
            td.n { @if let Some(log) = view.leaders_extent() { (number(log.high_watermark)) } }
            td { (bars::miniature(view)) }
            td.n { a href=(of_partition("/records", &view.topic, view.index).href()) { "Records" } }
        }
    }
}

fn settings(mut all: Vec<TopicSetting>) -> Markup {
    all.sort_by_key(|setting| (!setting.is_own, setting.name));
    html! {
        dl.settings { @for TopicSetting { name, value, doc, is_own } in all {
            div title=(doc) { dt { (name) } dd { @if is_own { (chip(Tone::Accent, visible(&value))) } @else { (visible(&value)) } } }
        } }
    }
}
