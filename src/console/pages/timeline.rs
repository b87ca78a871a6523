//! The timeline of administrative changes, elections, ISR changes and truncations, as a page and as a list for other
//! pages.

use floodmark_inspection::{AuthorizedView, EventCursor, EventFilter, EventView, Severity};
use floodmark_wire::ApiError;
use maud::{Markup, html};

use super::Page;
use super::components::{Tone, dot, partition_link, text_field};
use super::formatting::format_time;
use crate::query::Query;

const PAGE_EVENTS: usize = 100;
const FIELDS: [(&str, &str); 5] = [
    ("topic", "Topic"),
    ("group", "Group"),
    ("principal", "Principal"),
    ("from", "From, in UTC"),
    ("to", "To, in UTC"),
];

pub async fn render(query: &Query, view: &AuthorizedView) -> Page {
    let form = html! {
        form {
            @for (name, label) in FIELDS {
                (text_field(query, name, label))
            }
            label { input type="checkbox" name="admin" checked[query.flag("admin")]; "Only administrative changes" }
            button { "Show" }
        }
    };
    let heading = html! { h1 { "Timeline " small { "UTC, newest first" } } };
    Page::with_form("Timeline", "/timeline", heading, form, event_page(query, view).await)
}

async fn event_page(query: &Query, view: &AuthorizedView) -> Result<Markup, ApiError> {
    let filter = EventFilter {
        from_ms: query.time("from", view.now_ms())?,
        to_ms: query.time("to", view.now_ms())?,
        topic: query.filled_name("topic"),
        group: query.filled("group").map(str::to_owned),
        principal: query.filled_name("principal"),
        only_administrative: query.flag("admin"),
        ..EventFilter::default()
    };
    let cursor = match query.optional_number("after")? {
        Some(serial) => EventCursor::After(serial),
        None => query.optional_number("before")?.map_or(EventCursor::NEWEST, EventCursor::Before),
    };
    let mut page = view.events(filter, cursor, PAGE_EVENTS).await;
    let (has_newer, has_older) = match cursor {
        EventCursor::After(_) => {
            page.events.reverse();
            (page.has_more, true)
        }
        EventCursor::Before(serial) => (serial <= page.newest_serial, page.has_more),
    };
    let newest = query.clone().without("after").without("before");
    let link = |key, event: &EventView| newest.clone().with(key, event.serial).href();
    Ok(html! {
        (event_list(view, &page.events, !has_newer))
        nav.pager {
            @if query.flag("after") || query.flag("before") { a href=(newest.href()) { "Newest" } }
            @if let Some(first) = page.events.first().filter(|_| has_newer) {
                a rel="prev" href=(link("after", first)) { "Newer" }
            }
            @if let Some(last) = page.events.last().filter(|_| has_older) {
                a rel="next" href=(link("before", last)) { "Older" }
            }
        }
    })
}

/// The newest events of one partition, among those of the brokers and the controllers.
pub async fn render_partition_timeline(view: &AuthorizedView, topic: &str, index: i32, limit: usize) -> Markup {
    let filter = EventFilter {
        topic: Some(topic.to_owned()),
        partition: Some(index),
        with_node_events: true,
        ..EventFilter::default()
    };
    event_list(view, &view.events(filter, EventCursor::NEWEST, limit).await.events, true)
}

/// `events` are newest first. If they reach the present, a lost quorum comes before them.
pub fn event_list(view: &AuthorizedView, events: &[EventView], reaches_present: bool) -> Markup {
    let now_ms = view.now_ms();
    let controller_lost_at_ms = view.controller_lost_at_ms().filter(|_| reaches_present);
    html! {
        ol.timeline {
            @if let Some(at_ms) = controller_lost_at_ms {
                li {
                    (event_time(at_ms, now_ms)) (dot(Tone::Bad))
                    span {
                        "This node loses the controller"
                        span.cause { ", and nothing is recorded until a quorum is back" }
                    }
                }
            }
            @for EventView { at_ms, sentence, severity, .. } in events {
                li {
                    (event_time(*at_ms, now_ms))
                    (dot(tone_of(*severity)))
                    span {
                        (sentence.opening)
                        @if let Some((topic, index)) = &sentence.partition { (partition_link(topic, *index)) }
                        (sentence.closing)
                        span.cause { (sentence.explanation) }
                    }
                }
            }
        }
        @if events.is_empty() { p.empty { "There is no event to show." } }
    }
}

/// A time in UTC, with its date unless that is today's.
pub fn event_time(at_ms: i64, now_ms: i64) -> Markup {
    let is_today = format_time(at_ms, "%F") == format_time(now_ms, "%F");
    let shown = format_time(at_ms, if is_today { "%T%.3f" } else { "%F %T" });
    html! { time title=(format_time(at_ms, "%F %T%.3f UTC")) { (shown) } }
}

fn tone_of(severity: Severity) -> Tone {
    match severity {
        Severity::Routine => Tone::Plain,
        Severity::Recovery => Tone::Good,
        Severity::Notable => Tone::Accent,
        Severity::Warning => Tone::Warn,
        Severity::Harm => Tone::Bad,
    }
}
