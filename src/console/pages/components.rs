//! Pieces of HTML that several pages use.

use floodmark_inspection::{PAGE_SIZE, Paged, PartitionCounts};
use floodmark_wire::{ApiError, printable};
use maud::{Markup, Render, html};

use super::formatting::format_number;
use crate::query::{Choice, Query};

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
/// which is aligned to the right, and one that begins with `~` a column of text that may be long.
///
/// Each cell carries its heading, which a narrow screen shows beside it.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Markup; N]>,
    when_empty: &str,
) -> Markup {
    let rows = Vec::from_iter(rows);
    let label = |heading: &str| heading.trim_start_matches(['#', '~']).to_owned();
    html! {
        @if rows.is_empty() {
            p.empty { (when_empty) }
        } @else {
            div.scroll { table {
                thead { tr { @for heading in headings { th.n[heading.starts_with('#')] { (label(heading)) } } } }
                tbody {
                    @for row in rows {
                        tr {
                            @for (heading, cell) in headings.iter().zip(row) {
                                td.n[heading.starts_with('#')].text[heading.starts_with('~')] data-label=(label(heading)) {
                                    (cell)
                                }
                            }
                        }
                    }
                }
            } }
        }
    }
}

/// A table's cell, or any other text, as HTML.
pub fn text(value: impl Render) -> Markup {
    value.render()
}

/// Which part of a list a page shows, with links to the other pages. The query parameter `key` says how many items to
/// skip.
pub fn pager<T>(query: &Query, key: &str, page: &Paged<T>) -> Markup {
    let Paged { items, skipped, total } = page;
    let end = skipped + items.len();
    let link = |skipped: usize| query.clone().with(key, skipped).href();
    html! {
        nav.pager {
            @if items.len() < *total {
                span { (format_number(skipped + 1)) "–" (format_number(end)) " of " (format_number(total)) }
            }
            @if *skipped > 0 {
                a href=(query.clone().without(key).href()) { "First" }
                a rel="prev" href=(link(skipped.saturating_sub(PAGE_SIZE))) { "Previous" }
            }
            @if end < *total { a rel="next" href=(link(end)) { "Next" } }
        }
    }
}

/// A form's field for text, filled in from the query.
pub fn text_field(query: &Query, name: &str, label: &str) -> Markup {
    html! {
        input type="search" name=(name) value=(query.text(name)) size=(label.len().max(10) + 2)
            placeholder=(label) aria-label=(label);
    }
}

pub fn menu<T>(query: &Query, name: &str, label: &str, choices: &[Choice<T>]) -> Markup {
    html! {
        select name=(name) aria-label=(label) {
            @for (_, value, text) in choices { option value=(value) selected[query.text(name) == *value] { (text) } }
        }
    }
}

pub fn error_message(error: &ApiError) -> Markup {
    html! { p.empty { (printable(&error.message.clone().unwrap_or_else(|| error.to_string()))) } }
}

/// A chip that names the worst state among some partitions, with their count if there is more than one partition.
pub fn health_chip(counts: &PartitionCounts) -> Markup {
    let troubles = [
        (counts.offline, Tone::Bad, "offline"),
        (counts.under_min_isr, Tone::Bad, "under min ISR"),
        (counts.under_replicated, Tone::Warn, "under-replicated"),
        (counts.unknown, Tone::Warn, "unknown"),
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

pub fn group_link(id: &str) -> Markup {
    html! { a href=(Query::for_path("/group").with("id", id).href()) { (chosen_name(id)) } }
}

/// A name that a client has chosen, which may be empty.
pub fn chosen_name(name: &str) -> Markup {
    html! { @if name.is_empty() { em { "the empty id" } } @else { (printable(name)) } }
}
