//! The search for records. Each response holds one step's matches, and a link to the next step, which the page's script
//! follows until the user stops it.

use floodmark_inspection::{AuthorizedView, LogPosition, RecordSearch, SearchCursor, SearchStep};
use floodmark_wire::records::RecordFilter;
use floodmark_wire::{ApiError, ErrorCode, Offset, printable};
use maud::{Markup, html};

use super::Page;
use super::components::{menu, partition_query, text_field, topic_link};
use super::formatting::format_number;
use super::record_article::record_article;
use super::record_format::RecordFormat;
use crate::query::Query;

const FIELDS: [(&str, &str); 7] = [
    ("key", "Exact key"),
    ("text", "Text in key or value"),
    ("header", "Header, or NAME=VALUE"),
    ("index", "Partition"),
    ("from", "From offset or UTC time"),
    ("to", "Before offset or UTC time"),
    ("last", "Last N offsets of each partition"),
];

pub async fn render(query: &Query, view: &AuthorizedView) -> Page {
    let topic = query.text("topic");
    let form = html! {
        form {
            input type="hidden" name="topic" value=(topic);
            @for (name, label) in FIELDS { (text_field(query, name, label)) }
            (menu(query, "as", "Shown as", &RecordFormat::CHOICES))
            button { "Search" }
        }
    };
    let heading = html! { h1 { "Search " (topic_link(topic)) } };
    let page =
        Page::with_form(&format!("Search {topic}"), "/topics", heading, form, search_one_step(query, view).await);
    Page { refresh_ms: None, ..page }
}

async fn search_one_step(query: &Query, view: &AuthorizedView) -> Result<Markup, ApiError> {
    let topic = query.text("topic");
    let format = query.choice("as", &RecordFormat::CHOICES)?;
    let search = parse_search(query, view.now_ms())?;
    if search.is_empty() {
        view.topic_view(topic).await?;
        return Ok(html! {
            p.empty { "Give a key, a text, a header or a range. Every partition is searched unless one is named." }
        });
    }
    let step = view.search(topic, search, parse_cursor(query)?).await?;
    let query = query.clone();
    // Formatting large records can take a while, so keep it off the data threads.
    Ok(view.run_blocking(move |_| render_step(&query, &step, format)).await)
}

fn parse_search(query: &Query, now_ms: i64) -> Result<RecordSearch, ApiError> {
    let exact = |name| query.filled(name).map(str::to_owned);
    let offset_or_time = |name| {
        query.log_position(name, now_ms).map(|position| match position {
            Some(LogPosition::Offset(offset)) => (Some(offset), None),
            Some(LogPosition::Time(ms)) => (None, Some(ms)),
            None => (None, None),
        })
    };
    let (from_offset, from_ms) = offset_or_time("from")?;
    let (to_offset, to_ms) = offset_or_time("to")?;
    let has_swapped_offsets = from_offset.zip(to_offset).is_some_and(|(from, to)| from > to);
    let has_swapped_times = from_ms.zip(to_ms).is_some_and(|(from, to)| from > to);
    if has_swapped_offsets || has_swapped_times {
        let problem = format!("The range begins at {:?}, after its end, {:?}.", query.text("from"), query.text("to"));
        return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
    }
    let headers = Vec::from_iter(exact("header"));
    Ok(RecordSearch {
        filter: RecordFilter { from_ms, to_ms, key: exact("key"), text: exact("text"), headers },
        partition: query.optional_number("index")?,
        from_offset,
        to_offset,
        last: query.optional_number("last")?,
    })
}

fn parse_cursor(query: &Query) -> Result<SearchCursor, ApiError> {
    let offsets = query.optional_number("at_offset")?.zip(query.optional_number("at_end")?);
    Ok(SearchCursor {
        partition: query.number("at_partition")?,
        offsets: offsets.map(|(start, end)| Offset(start)..Offset(end)),
    })
}

fn with_cursor(query: &Query, cursor: &SearchCursor) -> Query {
    let query = query.clone().with("at_partition", cursor.partition);
    match &cursor.offsets {
        Some(left) => query.with("at_offset", left.start).with("at_end", left.end),
        None => query.without("at_offset").without("at_end"),
    }
}

fn render_step(query: &Query, step: &SearchStep, format: RecordFormat) -> Markup {
    let topic = query.text("topic");
    html! {
        div.searching {
            span #progress {
                progress value=(step.done_offsets) max=(step.total_offsets.max(1)) {}
                @if step.next.is_some() {
                    (format_number(step.done_offsets)) " of " (format_number(step.total_offsets)) " offsets searched."
                } @else {
                    "The search has ended."
                }
            }
            span #found role="status" {}
            @if let Some(cursor) = &step.next {
                a #continue rel="next" href=(with_cursor(query, cursor).href()) { "Continue" }
            }
            button #stop type="button" hidden { "Stop" }
        }
        div #matches .records {
            @for (index, error) in &step.skipped {
                p.notice.bad { "Partition " (index) " was not searched to its end: " (printable(&error.to_string())) }
            }
            @for (index, record) in &step.matches {
                @let offset = format_number(record.offset);
                @let place = partition_query("/records", topic, *index).with("from", &offset);
                (record_article(html! { a href=(place.href()) { "partition " (index) " at " (offset) } }, record, format))
            }
        }
        script type="module" src="/search.js" {}
    }
}
