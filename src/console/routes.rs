//! What is at each path.

use std::sync::Arc;
use std::time::Duration;

use floodmark_inspection::{Exposition, Inspector, Sight};
use floodmark_security::Visitor;
use floodmark_wire::{ApiError, ErrorCode};
use http::StatusCode;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::admission::Admission;
use crate::exchange::{Request, Response};
use crate::pages;
use crate::query::Query;

/// Pages and scrapes cost what the cluster is large, so only this many of each are made or sent at a time.
const MAX_AT_ONCE: usize = 4;
const LONGEST_WORK: Duration = Duration::from_secs(10);
const HTML: &str = "text/html; charset=utf-8";

pub struct Routes {
    pub admission: Admission,
    pub inspector: Arc<Inspector>,
    page_turns: Arc<Semaphore>,
    scrape_turns: Arc<Semaphore>,
}

impl Routes {
    pub fn new(admission: Admission, inspector: Arc<Inspector>) -> Self {
        let turns = || Arc::new(Semaphore::new(MAX_AT_ONCE));
        Self { admission, inspector, page_turns: turns(), scrape_turns: turns() }
    }

    pub async fn answer(&self, request: &Request, visitor: &Visitor) -> Response {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let answer = async {
            self.admission.check_host(request)?;
            if let Some(response) = self.for_anybody(path).await {
                return Ok(response);
            }
            if path != "/metrics" {
                self.admission.check_may_see_console(visitor)?;
            }
            let unsure =
                || Response::text(StatusCode::SERVICE_UNAVAILABLE, "This node has yet to learn who may see what.");
            let access = self.inspector.access().ok_or_else(unsure)?;
            let caller = self.admission.identify(request, visitor, &access).await?;
            let turns = if path == "/metrics" { &self.scrape_turns } else { &self.page_turns };
            let turn = turns.clone().acquire_owned().await.ok();
            let mut response = self.for_caller(path, &Query::parse(path, query), &self.inspector.sight(caller)).await;
            response.hold(turn);
            Ok(response)
        };
        let busy = |_| Err(Response::text(StatusCode::SERVICE_UNAVAILABLE, "This node is too busy to say."));
        timeout(LONGEST_WORK, answer).await.unwrap_or_else(busy).unwrap_or_else(|refusal| refusal)
    }

    async fn for_anybody(&self, path: &str) -> Option<Response> {
        let asset = |content_type, content: &'static str| Response::new(StatusCode::OK, content_type, content);
        let probe = |outcome: Result<(), &str>| match outcome {
            Ok(()) => Response::text(StatusCode::OK, "ok"),
            Err(why) => Response::text(StatusCode::SERVICE_UNAVAILABLE, why),
        };
        Some(match path {
            "/livez" => probe(self.inspector.check_alive()),
            "/readyz" => probe(self.inspector.check_ready()),
            "/readyz/in-sync" => probe(self.inspector.check_in_sync().await),
            "/console.css" => asset("text/css; charset=utf-8", include_str!("assets/console.css")),
            "/console.js" => asset("text/javascript; charset=utf-8", include_str!("assets/console.js")),
            "/icon.svg" => asset("image/svg+xml", include_str!("assets/icon.svg")),
            _ => return None,
        })
    }

    async fn for_caller(&self, path: &str, query: &Query, sight: &Sight) -> Response {
        match path {
            "/metrics" => match sight.metrics().await {
                Ok(text) => Response::new(StatusCode::OK, Exposition::CONTENT_TYPE, text),
                Err(error) => Response::text(status_of(&error), &error.to_string()),
            },
            "/elsewhere" => Response::text(StatusCode::OK, &sight.other_consoles().await.join("\n")),
            _ => {
                let (status, page) = match pages::render(path, query, sight).await {
                    Ok(page) => (StatusCode::OK, page),
                    Err(error) => (status_of(&error), pages::Page::of_error(&error)),
                };
                Response::new(status, HTML, page.frame(&self.inspector, sight).into_string())
            }
        }
    }
}

fn status_of(error: &ApiError) -> StatusCode {
    use ErrorCode::*;
    match error.code() {
        TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed => StatusCode::FORBIDDEN,
        UnknownTopicOrPartition | GroupIdNotFound | ResourceNotFound => StatusCode::NOT_FOUND,
        InvalidRequest => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
