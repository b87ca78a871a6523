//! The record browser.

use floodmark_inspection::{AuthorizedView, RecordField, RecordView, RecordWindow, RecordsStart};
use floodmark_wire::records::TransactionResult;
use floodmark_wire::{ApiError, Offset};
use jiff::{Timestamp, civil, tz};
use maud::{Markup, html};

use super::Page;
use super::components::{Tone, chip, partition_link};
use super::formatting::{format_bytes, format_count, format_number, format_time};
use super::record_format::RecordFormat;
use crate::query::{Query, invalid_request};

pub async fn render(query: &Query, sight: &AuthorizedView) -> Result<Page, ApiError> {
    let (topic, index) = (query.text("topic"), query.number("index")?);
    let (start, form) = (parse_start(query.text("from").trim())?, RecordFormat::from_name(query.text("as"))?);
    let mut window = sight.records(topic, index, start).await?;
    let records = std::mem::take(&mut window.records);
    let records = sight.run_blocking(move |_| html! { @for each in &records { (record_article(each, form)) } }).await;
    let body = html! {
        h1 {
            "Records of " (partition_link(topic, index)) " "
            small { "log start " (format_number(window.log_start)) ", high watermark " (format_number(window.high_watermark)) }
        }
        section.card {
            form {
                input type="hidden" name="topic" value=(topic);
                input type="hidden" name="index" value=(index);
                input.wide name="from" value=(query.text("from")) aria-label="From" placeholder="An offset, or 2026-01-31 09:30";
                select name="as" aria-label="Shown as" {
                    @for (each, name, label) in RecordFormat::ALL { option value=(name) selected[each == form] { (label) } }
                }
                button { "Show" }
            }
            (pager(query, &window))
            div.records {
                (records)
                @if records.0.is_empty() { p.empty { "There is no record from offset " (format_number(window.from)) " on." } }
            }
        }
    };
    let page = Page::new(&format!("Records of {topic}-{index}"), "/topics", body);
    // Only the newest change.
    Ok(Page { refresh_ms: page.refresh_ms.filter(|_| matches!(start, RecordsStart::Newest)), ..page })
}

/// A time without a zone is in UTC, as are those that are shown.
fn parse_start(text: &str) -> Result<RecordsStart, ApiError> {
    let in_utc = |civil: civil::DateTime| tz::Offset::UTC.to_timestamp(civil);
    match text.replace(',', "").parse() {
        _ if text.is_empty() => Ok(RecordsStart::Newest),
        Ok(offset @ 0..) => Ok(RecordsStart::Offset(Offset(offset))),
        _ => match text.parse::<Timestamp>().or_else(|_| text.parse().and_then(in_utc)) {
            Ok(at) => Ok(RecordsStart::Time(at.as_millisecond())),
            Err(_) => {
                Err(invalid_request(format!("{text:?} is neither an offset nor a time such as 2026-01-31 09:30.")))
            }
        },
    }
}

fn pager(query: &Query, window: &RecordWindow) -> Markup {
    let from = |offset: Offset| query.clone().with("from", offset).href();
    html! {
        nav.pager {
            a href=(from(window.log_start)) { "Oldest" }
            @if window.from > window.log_start {
                a rel="prev" href=(from(window.log_start.max(window.from + -(RecordWindow::MAX_RECORDS as i64)))) { "Earlier" }
            }
            @if window.next < window.high_watermark { a rel="next" href=(from(window.next)) { "Later" } }
            a href=(query.clone().without("from").href()) { "Newest, live" }
        }
    }
}

fn record_article(shown: &RecordView, form: RecordFormat) -> Markup {
    let text = |field: Option<&RecordField>, form: RecordFormat| {
        let Some(field) = field else { return html! { em { "null" } } };
        html! {
            (form.render(&field.head))
            @if field.head.len() < field.len { em { " … cut off; it has " (format_bytes(field.len as u64)) } }
        }
    };
    let of_names = if form == RecordFormat::Hex { form } else { RecordFormat::Text };
    html! {
        article {
            div.about {
                strong { (format_number(shown.offset)) }
                time { (format_time(shown.timestamp, "%F %T%.3f")) }
                @if shown.is_transactional && shown.verdict.is_none() { (chip(Tone::Plain, "in a transaction")) }
            }
            @match shown.verdict {
                Some(TransactionResult::Commit) => div { (chip(Tone::Good, "a transaction commits")) },
                Some(TransactionResult::Abort) => div { (chip(Tone::Bad, "a transaction aborts")) },
                None => dl {
                    @if shown.key.is_some() { dt { "key" } dd { pre { (text(shown.key.as_ref(), of_names)) } } }
                    dt { "value" } dd { pre.value.hex[form == RecordFormat::Hex] { (text(shown.value.as_ref(), form)) } }
                    @for (name, value) in &shown.headers {
                        dt { "header" } dd { pre { (text(Some(name), RecordFormat::Text)) ": " (text(value.as_ref(), of_names)) } }
                    }
                    @if shown.header_count > shown.headers.len() {
                        dt {} dd { em { "and " (format_count(shown.header_count - shown.headers.len(), "more header")) } }
                    }
                },
            }
        }
    }
}
