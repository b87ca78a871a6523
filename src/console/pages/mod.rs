//! The pages, a file each, and the frame around them.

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

const SECTIONS: [(&str, &str); 5] = [
    ("/", "Overview"),
    ("/topics", "Topics"),
    ("/groups", "Groups"),
    ("/reassignments", "Reassignments"),
    ("/timeline", "Timeline"),
];

pub struct Page {
    title: String,
    /// The path of the section that it belongs to.
    section: &'static str,
    /// The pause before the script fetches it again, if it does.
    refresh_ms: Option<u32>,
    body: Markup,
}

pub async fn render(path: &str, query: &Query, sight: &AuthorizedView) -> Result<Page, ApiError> {
    match path {
        "/" => Ok(overview::render(sight).await),
        "/topics" => Ok(topics::render(query, sight).await),
        "/topic" => topic::render(query, sight).await,
        "/partition" => partition::render(query, sight).await,
        "/records" => records::render(query, sight).await,
        "/groups" => Ok(groups::render_list(query, sight).await),
        "/group" => groups::render(query, sight).await,
        "/reassignments" => reassignments::render(query, sight).await,
        "/timeline" => Ok(timeline::render(sight).await),
        _ => Err(ApiError::new(ErrorCode::ResourceNotFound, format!("There is no page {path:?}."))),
    }
}

impl Page {
    fn new(title: &str, section: &'static str, body: Markup) -> Self {
        Self { title: escape_invisible(title), section, refresh_ms: Some(1000), body }
    }

    /// It is fetched again like any other, since a leader may be elected or a topic created.
    pub fn for_error(error: &ApiError) -> Self {
        Self::new("Not shown", "", html! { h1 { "Not shown" } (components::error_message(error)) })
    }

    pub fn into_document(self, inspector: &Inspector, sight: &AuthorizedView) -> Markup {
        let principal = &sight.caller().principal;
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

fn node_status_notice(inspector: &Inspector) -> Markup {
    html! {
        @if let Err(why) = inspector.check_ready() {
            p.notice.bad { "This node is not ready: " (why) ". What it shows may be out of date." }
        } @else if !inspector.config().roles.broker {
            p.notice { "This node is only a controller. Logs, traffic, records and groups are shown by any broker." }
        }
    }
}
