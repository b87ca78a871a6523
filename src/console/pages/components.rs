//! Pieces of HTML that several pages use.

use floodmark_inspection::PartitionCounts;
use floodmark_wire::ApiError;
use maud::{Markup, Render, html};

use super::formatting::{escape_invisible, format_number};
use crate::query::Query;

/// The colour of a status, which is a class in the style sheet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Warn,
    Bad,
    Accent,
}

impl Tone {
    /// This tone if `count` is above zero, and otherwise the plain one. Use it for a count of problems.
    pub fn unless_zero(self, count: usize) -> Self {
        if count == 0 { Self::Plain } else { self }
    }

    fn class(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Good => "good",
            Self::Warn => "warn",
            Self::Bad => "bad",
            Self::Accent => "accent",
        }
    }
}

/// A small coloured label.
pub fn chip(tone: Tone, text: impl Render) -> Markup {
    html! { span class={ "chip " (tone.class()) } { (text) } }
}

pub fn dot(tone: Tone) -> Markup {
    html! { span class={ "dot " (tone.class()) } {} }
}

/// A large value with its name, for the row of figures at the top of a page.
pub fn key_figure(name: &str, tone: Tone, value: impl Render) -> Markup {
    html! { div { dt { (name) } dd class=(tone.class()) { (value) } } }
}

/// A table, or the text `when_empty` if there are no rows. A heading that begins with `#` marks a column of numbers,
/// which is aligned to the right.
pub fn table(headings: &[&str], rows: Markup, when_empty: &str) -> Markup {
    html! {
        @if rows.0.is_empty() {
            p.empty { (when_empty) }
        } @else {
            div.scroll { table {
                thead {
                    tr {
                        @for heading in headings {
                            th.n[heading.starts_with('#')] { (heading.trim_start_matches('#')) }
                        }
                    }
                }
                tbody { (rows) }
            } }
        }
    }
}

/// The "First" and "Next" links under a list. `key` is the query parameter that says where a page begins, and `next` is
/// its value for the next page, if there is one.
pub fn pager(query: &Query, key: &str, next: Option<impl ToString>) -> Markup {
    html! {
        nav.pager {
            @if query.optional(key).is_some() { a href=(query.clone().without(key).href()) { "First" } }
            @if let Some(next) = next { a rel="next" href=(query.clone().with(key, next).href()) { "Next" } }
        }
    }
}

pub fn error_message(error: &ApiError) -> Markup {
    html! { p.empty { (escape_invisible(&error.message.clone().unwrap_or_else(|| error.to_string()))) } }
}

/// A chip that names the worst state among some partitions, with their count if there is more than one partition.
pub fn health_chip(counts: &PartitionCounts) -> Markup {
    let troubles = [
        (counts.offline, Tone::Bad, "offline"),
        (counts.under_min_isr, Tone::Bad, "under min ISR"),
        (counts.under_replicated, Tone::Warn, "under-replicated"),
        (counts.reassigning, Tone::Accent, "moving"),
    ];
    match troubles.into_iter().find(|&(count, ..)| count > 0) {
        Some((_, tone, what)) if counts.partitions == 1 => chip(tone, what),
        Some((count, tone, what)) => chip(tone, format!("{} {what}", format_number(count))),
        None => chip(Tone::Good, "healthy"),
    }
}

pub fn topic_link(topic: &str) -> Markup {
    html! { a href=(Query::for_path("/topic").with("topic", topic).href()) { (topic) } }
}

/// The query that opens the page at `path` for one partition.
pub fn partition_query(path: &str, topic: &str, index: i32) -> Query {
    Query::for_path(path).with("topic", topic).with("index", index)
}

pub fn partition_link(topic: &str, index: i32) -> Markup {
    html! { a href=(partition_query("/partition", topic, index).href()) { (topic) "-" (index) } }
}

/// The checkbox that hides healthy topics or partitions.
pub fn trouble_filter(query: &Query) -> Markup {
    html! { label { input type="checkbox" name="troubled" checked[query.flag("troubled")]; "Only those in trouble" } }
}
