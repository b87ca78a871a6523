//! The record browser, a page that shows a few records of one partition.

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

pub async fn render(query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    let topic = query.text("topic");
    let index = query.number("index")?;
    let start = parse_start(query.text("from").trim())?;
    let format = RecordFormat::from_name(query.text("as"))?;
    let mut window = view.records(topic, index, start).await?;
    let records = std::mem::take(&mut window.records);
    // Formatting large records can take a while, so keep it off the data threads.
    let records =
        view.run_blocking(move |_| html! { @for record in &records { (record_article(record, format)) } }).await;
    let body = html! {
        h1 {
            "Records of " (partition_link(topic, index)) " "
            small {
                "log start " (format_number(window.log_start))
                ", high watermark " (format_number(window.high_watermark))
            }
        }
        section.card {
            form {
                input type="hidden" name="topic" value=(topic);
                input type="hidden" name="index" value=(index);
                input.wide name="from" value=(query.text("from"))
                    aria-label="From" placeholder="An offset, or 2026-01-31 09:30";
                select name="as" aria-label="Shown as" {
                    @for (choice, name, label) in RecordFormat::ALL {
                        option value=(name) selected[choice == format] { (label) }
                    }
                }
                button { "Show" }
            }
            (pager(query, &window))
            div.records {
                (records)
                @if records.0.is_empty() {
                    p.empty { "There is no record from offset " (format_number(window.from)) " on." }
                }
            }
        }
    };
    let page = Page::new(&format!("Records of {topic}-{index}"), "/topics", body);
    // Refresh only when the newest records are shown, since older ones do not change.
    Ok(Page { refresh_ms: page.refresh_ms.filter(|_| matches!(start, RecordsStart::Newest)), ..page })
}

/// Parses the "from" field, which is empty for the newest records, an offset, or a time. A time without a zone is in
/// UTC, like the times on the page.
fn parse_start(text: &str) -> Result<RecordsStart, ApiError> {
    if text.is_empty() {
        return Ok(RecordsStart::Newest);
    }
    if let Ok(offset @ 0..) = text.replace(',', "").parse() {
        return Ok(RecordsStart::Offset(Offset(offset)));
    }
    let in_utc = |civil: civil::DateTime| tz::Offset::UTC.to_timestamp(civil);
    match text.parse::<Timestamp>().or_else(|_| text.parse().and_then(in_utc)) {
        Ok(time) => Ok(RecordsStart::Time(time.as_millisecond())),
        Err(_) => Err(invalid_request(format!("{text:?} is neither an offset nor a time such as 2026-01-31 09:30."))),
    }
}

fn pager(query: &Query, window: &RecordWindow) -> Markup {
    let from = |offset: Offset| query.clone().with("from", offset).href();
    html! {
        nav.pager {
            a href=(from(window.log_start)) { "Oldest" }
            @if window.from > window.log_start {
                @let earlier = window.from + -(RecordWindow::MAX_RECORDS as i64);
                a rel="prev" href=(from(window.log_start.max(earlier))) { "Earlier" }
            }
            @if window.next < window.high_watermark { a rel="next" href=(from(window.next)) { "Later" } }
            a href=(query.clone().without("from").href()) { "Newest, live" }
        }
    }
}

fn record_article(record: &RecordView, format: RecordFormat) -> Markup {
    let text = |field: Option<&RecordField>, format: RecordFormat| {
        let Some(field) = field else { return html! { em { "null" } } };
        html! {
            (format.render(&field.head))
            @if field.head.len() < field.len { em { " … clipped; it has " (format_bytes(field.len as u64)) } }
        }
    };
    // JSON formatting applies only to the value.
    let key_and_header_format = if format == RecordFormat::Hex { format } else { RecordFormat::Text };
    html! {
        article {
            div.about {
                strong { (format_number(record.offset)) }
                time { (format_time(record.timestamp, "%F %T%.3f")) }
                @if record.is_transactional && record.verdict.is_none() { (chip(Tone::Plain, "in a transaction")) }
            }
            @match record.verdict {
                Some(TransactionResult::Commit) => div { (chip(Tone::Good, "a transaction commits")) },
                Some(TransactionResult::Abort) => div { (chip(Tone::Bad, "a transaction aborts")) },
                None => dl {
                    @if record.key.is_some() {
                        dt { "key" } dd { pre { (text(record.key.as_ref(), key_and_header_format)) } }
                    }
                    dt { "value" }
                    dd {
                        pre.value.hex[format == RecordFormat::Hex] { (text(record.value.as_ref(), format)) }
                    }
                    @for (name, value) in &record.headers {
                        dt { "header" }
                        dd {
                            pre {
                                (text(Some(name), RecordFormat::Text)) ": "
                                (text(value.as_ref(), key_and_header_format))
                            }
                        }
                    }
                    @if record.header_count > record.headers.len() {
                        dt {}
                        dd {
                            em { "and " (format_count(record.header_count - record.headers.len(), "more header")) }
                        }
                    }
                },
            }
        }
    }
}
