//! The page that lists the topics, with the health and throughput of each.

use floodmark_inspection::{AuthorizedView, NameSearch};
use floodmark_wire::ApiError;
use maud::html;

use super::Page;
use super::components::{health_chip, pager, table, text, text_field, topic_link, trouble_filter};
use super::formatting::{format_count, format_number};
use super::plots::{BYTES_IN, BYTES_OUT, curve, gap_notice, recent_rate};
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let page = view.topics(NameSearch::new(query.text("name")), query.flag("troubled"), query.number("skip")?).await;
    let throughput = view.throughput(&page.items).await;
    let rows = page.items.iter().zip(&throughput.series).map(|(topic, rates)| {
        [
            topic_link(&topic.name),
            health_chip(&topic.counts),
            text(format_number(topic.counts.partitions)),
            text(topic.replication_factor),
            text(recent_rate(rates, BYTES_IN, "B/s")),
            text(recent_rate(rates, BYTES_OUT, "B/s")),
            curve(rates, BYTES_IN, &throughput.gaps),
        ]
    });
    let headings = ["~Topic", "State", "#Partitions", "#Copies", "#Written", "#Read", "Written, last 2 min"];
    let when_empty = if !view.has_caught_up() {
        "This node cannot tell yet which topics exist."
    } else if query.filled_name("name").is_some() || query.flag("troubled") {
        "No topic matches."
    } else {
        "There are no topics to show."
    };
    let body = html! {
        h1 { "Topics " small { @if view.has_caught_up() { (format_count(page.total, "topic")) } } }
        section.card {
            form { (text_field(query, "name", "Part of a name")) (trouble_filter(query)) button { "Find" } }
            (table(headings, rows, when_empty))
            (pager(query, "skip", &page))
            (gap_notice(&throughput.gaps))
        }
    };
    Ok(Page::new("Topics", "/topics", body))
}
