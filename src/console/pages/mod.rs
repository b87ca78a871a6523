//! The console's pages, each in a file of its own, and the HTML document that surrounds them.

mod clients;
mod components;
mod formatting;
mod group;
mod groups;
mod log_bars;
mod overview;
mod partition;
mod plots;
mod queues;
mod reassignments;
mod record_article;
mod record_format;
mod records;
mod search;
mod timeline;
mod topic;
mod topics;

use floodmark_inspection::{AuthorizedView, Inspector};
use floodmark_wire::{ApiError, ErrorCode, RELEASE, printable};
use maud::{DOCTYPE, Markup, html};

use crate::query::Query;
pub use partition::render_partition_logs;
pub use timeline::render_partition_timeline;

/// The path and label of each link in the navigation bar.
const SECTIONS: [(&str, &str); 6] = [
    ("/", "Overview"),
    ("/topics", "Topics"),
    ("/groups", "Groups"),
    ("/clients", "Clients"),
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
    /// The error that the page shows, which decides the HTTP status.
    pub error: Option<ErrorCode>,
    body: Markup,
}

/// Renders the page at `path`.
pub async fn render(path: &str, query: &Query, view: &AuthorizedView) -> Result<Page, ApiError> {
    match path {
        "/" => Ok(overview::render(view).await),
        "/topics" => topics::render(query, view).await,
        "/topic" => topic::render(query, view).await,
        "/partition" => partition::render(query, view).await,
        "/records" => records::render(query, view).await,
        "/search" => Ok(search::render(query, view).await),
        "/groups" => groups::render(query, view).await,
        "/group" => group::render(query, view).await,
        "/clients" => clients::render(query, view).await,
        "/reassignments" => reassignments::render(query, view).await,
        "/timeline" => Ok(timeline::render(query, view).await),
        _ => Err(ApiError::new(ErrorCode::ResourceNotFound, format!("There is no page {path:?}."))),
    }
}

impl Page {
    fn new(title: &str, section: &'static str, body: Markup) -> Self {
        Self { title: printable(title), section, refresh_ms: Some(1000), error: None, body }
    }

    /// A page with a form, which stays there to be corrected if `results` is an error.
    fn with_form(
        title: &str,
        section: &'static str,
        heading: Markup,
        form: Markup,
        results: Result<Markup, ApiError>,
    ) -> Self {
        let error = results.as_ref().err().map(ApiError::code);
        let results = results.unwrap_or_else(|error| components::error_message(&error));
        Self { error, ..Self::new(title, section, html! { (heading) section.card { (form) div { (results) } } }) }
    }

    /// A page that shows `error`. It is refreshed like any other, since a leader may be elected or a topic created.
    pub fn for_error(error: &ApiError) -> Self {
        let body = html! { h1 { "Not shown" } (components::error_message(error)) };
        Self { error: Some(error.code()), ..Self::new("Not shown", "", body) }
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
                            @if let Some(id) = inspector.node_id() { "node " (id) " · " } (RELEASE)
                            @if !principal.is_anonymous() { " · " (printable(principal.name())) }
                        }
                    }
                    p #lost .notice.bad role="alert" hidden {}
                    p #paused .notice role="status" hidden { "Updates are paused while text is selected." }
                    main data-refresh=[self.refresh_ms] {
                        div { (node_status_notice(inspector, view)) }
                        (self.body)
                    }
                }
            }
        }
    }
}

/// A notice at the top of every page if this node is not ready, has no controller, or is only a controller.
fn node_status_notice(inspector: &Inspector, view: &AuthorizedView) -> Markup {
    html! {
        @if view.lacks_controller() {
            p.notice.bad {
                "This node has no controller, so the cluster may have lost its quorum. Leaders and ISRs are shown as they "
                "last were, and judged by the brokers that still answer."
            }
        }
        @if let Err(reason) = inspector.check_ready() {
            p.notice.bad { "This node is not ready: " (reason) ". What it shows may be out of date." }
        } @else if !inspector.config().roles.broker {
            p.notice { "This node is only a controller. Logs, traffic, records and groups are shown by any broker." }
        }
    }
}
