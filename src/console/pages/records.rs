//! The record browser, a page that shows a few records of one partition.

use floodmark_inspection::{AuthorizedView, LogPosition, RecordWindow, RecordsStart};
use floodmark_wire::{ApiError, Offset};
use maud::{Markup, html};

use super::Page;
use super::components::{menu, partition_link, partition_query, text};
use super::formatting::{format_number, format_time};
use super::record_article::record_article;
use super::record_format::RecordFormat;
use crate::query::Query;

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let topic = query.text("topic");
    let index = query.number("index")?;
    let heading = html! {
        h1 {
            "Records of " (partition_link(topic, index))
            a.action href=(partition_query("/search", topic, index).href()) { "Search" }
        }
    };
    let form = html! {
        form {
            input type="hidden" name="topic" value=(topic);
            input type="hidden" name="index" value=(index);
            input.wide name="from" value=(query.text("from")) aria-label="From" placeholder="An offset, or 2026-01-31 09:30 in UTC";
            (menu(query, "as", "Shown as", &RecordFormat::CHOICES))
            button { "Show" }
        }
    };
    let results = record_list(query, view, topic, index).await;
    let page = Page::with_form(&format!("Records of {topic}-{index}"), "/topics", heading, form, results);
    // Refresh only when the newest records are shown, since older ones do not change.
    let shows_newest = query.filled_name("from").is_none() && !query.flag("before");
    Ok(Page { refresh_ms: page.refresh_ms.filter(|_| shows_newest), ..page })
}

async fn record_list(query: &Query, view: &AuthorizedView, topic: &str, index: i32) -> Result<Markup, ApiError> {
    let format = query.choice("as", &RecordFormat::CHOICES)?;
    let position = query.log_position("from", view.now_ms())?;
    let start = match position {
        Some(position) => RecordsStart::From(position),
        None => {
            query.optional_number("before")?.map_or(RecordsStart::NEWEST, |offset| RecordsStart::Before(Offset(offset)))
        }
    };
    let mut window = view.records(topic, index, start).await?;
    let records = std::mem::take(&mut window.records);
    let format_all = move |_: &AuthorizedView| {
        html! { @for record in &records { (record_article(text(format_number(record.offset)), record, format)) } }
    };
    // Formatting large records can take a while, so keep it off the data threads.
    let records = view.run_blocking(format_all).await;
    Ok(html! {
        p.empty {
            "Log start " (format_number(window.log_start)) ", high watermark " (format_number(window.high_watermark)) ". "
            @if let Some(position) = position { (explain_position(position, &window)) }
        }
        (pager(query, &window))
        div.records {
            (records)
            @if records.0.is_empty() {
                p.empty { "There is no record from offset " (format_number(window.from)) " on." }
            }
        }
    })
}

/// Says how a position was understood, and whether the records begin somewhere else.
fn explain_position(position: LogPosition, window: &RecordWindow) -> Markup {
    html! {
        @match position {
            LogPosition::Time(ms) => { "Showing the records from " (format_time(ms, "%F %T%.3f UTC")) "." }
            LogPosition::Offset(offset) if offset < window.log_start => {
                span.warn { "Offset " (format_number(offset)) " has been deleted, so these are the oldest records." }
            }
            LogPosition::Offset(offset) if offset > window.high_watermark => {
                span.warn { "Offset " (format_number(offset)) " is past the end of the log." }
            }
            LogPosition::Offset(_) => {}
        }
    }
}

fn pager(query: &Query, window: &RecordWindow) -> Markup {
    let newest = query.clone().without("from").without("before");
    let from = |offset: Offset| newest.clone().with("from", format_number(offset)).href();
    html! {
        nav.pager {
            a href=(from(window.log_start)) { "Oldest" }
            @if window.from > window.log_start {
                a rel="prev" href=(newest.clone().with("before", window.from).href()) { "Earlier" }
            }
            @if window.next < window.high_watermark { a rel="next" href=(from(window.next)) { "Later" } }
            a href=(newest.href()) { "Newest, live" }
        }
    }
}
