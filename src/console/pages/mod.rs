//! The console's pages, each in a file of its own, and the HTML document that surrounds them.

mod components;
mod formatting;
mod groups;
mod log_bars;
mod overview;
mod partition;
mod plots;
mod reassignments;
mod record_format;
mod records;
mod timeline;
mod topic;
mod topics;

use floodmark_inspection::{AuthorizedView, Inspector};
use floodmark_wire::{ApiError, ErrorCode};
use maud::{DOCTYPE, Markup, html};

use crate::query::Query;
use formatting::escape_invisible;
pub use partition::render_partition_logs;
pub use timeline::event_list as render_timeline;

/// The path and label of each link in the navigation bar.
const SECTIONS: [(&str, &str); 5] = [
    ("/", "Overview"),
    ("/topics", "Topics"),
    ("/groups", "Groups"),
    ("/reassignments", "Reassignments"),
    ("/timeline", "Timeline"),
];

/// The content of one page, before [`Page::into_document`] adds the header and navigation.
pub struct Page {
    title: String,
    /// The path of the entry of [`SECTIONS`] to highlight.
    section: &'static str,
    /// How long the script waits before it fetches the page again. `None` for a page that is not refreshed.
    refresh_ms: Option<u32>,
    body: Markup,
}

/// Renders the page at `path`.
pub async fn render(path: &str, query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    match path {
        "/" => Ok(overview::render(view).await),
        "/topics" => Ok(topics::render(query, view).await),
        "/topic" => topic::render(query, view).await,
        "/partition" => partition::render(query, view).await,
        "/records" => records::render(query, view).await,
        "/groups" => Ok(groups::render_list(query, view).await),
        "/group" => groups::render(query, view).await,
        "/reassignments" => reassignments::render(query, view).await,
        "/timeline" => Ok(timeline::render(view).await),
        _ => Err(ApiError::new(ErrorCode::ResourceNotFound, format!("There is no page {path:?}."))),
    }
}

impl Page {
    fn new(title: &str, section: &'static str, body: Markup) -> Self {
        Self { title: escape_invisible(title), section, refresh_ms: Some(1000), body }
    }

    /// A page that shows `error`. It is refreshed like any other, since a leader may be elected or a topic created.
    pub fn for_error(error: &ApiError) -> Self {
        Self::new("Not shown", "", html! { h1 { "Not shown" } (components::error_message(error)) })
    }

    pub fn into_document(self, inspector: &Inspector, view: &AuthorizedView) -> Markup {
        let principal = &view.caller().principal;
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · Floodmark" }
                    link rel="icon" href="/icon.svg";
                    link rel="stylesheet" href="/console.css";
                    script type="module" src="/console.js" {}
                }
                body {
                    header {
                        a.brand href="/" { img src="/icon.svg" alt="" width="22" height="22"; "Floodmark" }
                        nav {
                            @for (path, name) in SECTIONS {
                                a href=(path) aria-current=[(path == self.section).then_some("page")] { (name) }
                            }
                            @if let Some(url) = inspector.chaos_url.get() { a href=(url) { "Chaos" } }
                        }
                        span.who {
                            @if let Some(id) = inspector.node_id() { "node " (id) }
                            @if !principal.is_anonymous() { " · " (escape_invisible(principal.name())) }
                        }
                    }
                    p #lost .notice.bad role="alert" hidden {}
                    main data-refresh=[self.refresh_ms] {
                        div { (node_status_notice(inspector)) }
                        (self.body)
                    }
                }
            }
        }
    }
}

/// A notice at the top of every page if this node is not ready, or is only a controller.
fn node_status_notice(inspector: &Inspector) -> Markup {
    html! {
        @if let Err(reason) = inspector.check_ready() {
            p.notice.bad { "This node is not ready: " (reason) ". What it shows may be out of date." }
        } @else if !inspector.config().roles.broker {
            p.notice { "This node is only a controller. Logs, traffic, records and groups are shown by any broker." }
        }
    }
}
