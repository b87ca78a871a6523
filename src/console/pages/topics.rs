//! The page that lists the topics, with the health and throughput of each.

use floodmark_inspection::AuthorizedView;
use maud::html;

use super::Page;
use super::components::{health_chip, pager, table, topic_link, trouble_filter};
use super::formatting::format_number;
use super::plots::{BYTES_IN, BYTES_OUT, curve, latest_rate};
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Page {
    let name_substring = query.text("name").trim().to_owned();
    let after = query.text("after").to_owned();
    let page = view.topics(name_substring, after, query.flag("troubled")).await;
    let rates = view.throughput(&page.items).await;
    let rows = html! {
        @for (topic, rates) in page.items.iter().zip(&rates) {
            tr {
                td.text { (topic_link(&topic.name)) }
                td { (health_chip(&topic.counts)) }
                td.n { (format_number(topic.counts.partitions)) }
                td.n { (topic.replication_factor) }
                td.n { (latest_rate(rates, BYTES_IN, "B/s")) }
                td.n { (latest_rate(rates, BYTES_OUT, "B/s")) }
                td { (curve(rates, BYTES_IN)) }
            }
        }
    };
    let headings = ["Topic", "State", "#Partitions", "#Copies", "#Written", "#Read", "Written, last 2 min"];
    let body = html! {
        h1 { "Topics" }
        section.card {
            form {
                input type="search" name="name" value=(query.text("name"))
                    placeholder="Part of a name" aria-label="Part of a name";
                (trouble_filter(query))
                button { "Find" }
            }
            (table(&headings, rows, "There is no such topic."))
            (pager(query, "after", page.items.last().filter(|_| page.has_more).map(|last| &last.name)))
        }
    };
    Page::new("Topics", "/topics", body)
}
