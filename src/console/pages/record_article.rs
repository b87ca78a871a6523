//! One record, as the record browser and the search show it.

use floodmark_inspection::{RecordField, RecordView, TransactionState};
use floodmark_wire::records::TransactionResult;
use maud::{Markup, html};

use super::components::{Tone, chip};
use super::formatting::{format_bytes, format_count, format_time};
use super::record_format::RecordFormat;

/// `title` names the record's place.
pub fn record_article(title: Markup, record: &RecordView, format: RecordFormat) -> Markup {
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
        article.aborted[matches!(record.transaction, TransactionState::Aborted)] {
            div.about {
                strong { (title) }
                time { (format_time(record.timestamp, "%F %T%.3f UTC")) }
                @match record.transaction {
                    TransactionState::Committed => (chip(Tone::Plain, "committed")),
                    TransactionState::Aborted => (chip(Tone::Bad, "aborted")),
                    TransactionState::Unstable => (chip(Tone::Warn, "not yet committed")),
                    TransactionState::NotTransactional | TransactionState::Marker(_) => {}
                }
            }
            @match record.transaction {
                TransactionState::Marker(TransactionResult::Commit) => div {
                    (chip(Tone::Good, "a transaction commits"))
                },
                TransactionState::Marker(TransactionResult::Abort) => div { (chip(Tone::Bad, "a transaction aborts")) },
                _ => dl {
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
