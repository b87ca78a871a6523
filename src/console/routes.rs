//! What is at each path.

use std::sync::Arc;
use std::time::Duration;

use floodmark_inspection::{AuthorizedView, Exposition, Inspector};
use floodmark_security::TlsIdentity;
use floodmark_wire::{ApiError, ErrorCode};
use http::StatusCode;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::access_control::HttpAccessControl;
use crate::http_messages::{HttpRequest, HttpResponse};
use crate::pages;
use crate::query::Query;

/// Pages and scrapes cost what the cluster is large, so only this many of each are made or sent at a time.
const MAX_CONCURRENT_RESPONSES: usize = 4;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const HTML: &str = "text/html; charset=utf-8";

pub struct Routes {
    pub access_control: HttpAccessControl,
    pub inspector: Arc<Inspector>,
    page_permits: Arc<Semaphore>,
    scrape_permits: Arc<Semaphore>,
}

impl Routes {
    pub fn new(admission: HttpAccessControl, inspector: Arc<Inspector>) -> Self {
        let turns = || Arc::new(Semaphore::new(MAX_CONCURRENT_RESPONSES));
        Self { access_control: admission, inspector, page_permits: turns(), scrape_permits: turns() }
    }

    pub async fn respond(&self, request: &HttpRequest, visitor: &TlsIdentity) -> HttpResponse {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let answer = async {
            self.access_control.check_host(request)?;
            if let Some(response) = self.respond_to_public_path(path).await {
                return Ok(response);
            }
            if path != "/metrics" {
                self.access_control.check_may_see_console(visitor)?;
            }
            let unsure =
                || HttpResponse::text(StatusCode::SERVICE_UNAVAILABLE, "This node has yet to learn who may see what.");
            let access = self.inspector.access().ok_or_else(unsure)?;
            let caller = self.access_control.authenticate(request, visitor, &access).await?;
            let turns = if path == "/metrics" { &self.scrape_permits } else { &self.page_permits };
            let turn = turns.clone().acquire_owned().await.ok();
            let mut response = self
                .respond_to_protected_path(path, &Query::parse(path, query), &self.inspector.authorized_view(caller))
                .await;
            response.hold_permit_if_large(turn);
            Ok(response)
        };
        let busy = |_| Err(HttpResponse::text(StatusCode::SERVICE_UNAVAILABLE, "This node is too busy to say."));
        timeout(REQUEST_TIMEOUT, answer).await.unwrap_or_else(busy).unwrap_or_else(|refusal| refusal)
    }

    async fn respond_to_public_path(&self, path: &str) -> Option<HttpResponse> {
        let asset = |content_type, content: &'static str| HttpResponse::new(StatusCode::OK, content_type, content);
        let probe = |outcome: Result<(), &str>| match outcome {
            Ok(()) => HttpResponse::text(StatusCode::OK, "ok"),
            Err(why) => HttpResponse::text(StatusCode::SERVICE_UNAVAILABLE, why),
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

    async fn respond_to_protected_path(&self, path: &str, query: &Query, sight: &AuthorizedView) -> HttpResponse {
        match path {
            "/metrics" => match sight.metrics().await {
                Ok(text) => HttpResponse::new(StatusCode::OK, Exposition::CONTENT_TYPE, text),
                Err(error) => HttpResponse::text(http_status_for(&error), &error.to_string()),
            },
            "/elsewhere" => HttpResponse::text(StatusCode::OK, &sight.other_console_urls().await.join("\n")),
            _ => {
                let (status, page) = match pages::render(path, query, sight).await {
                    Ok(page) => (StatusCode::OK, page),
                    Err(error) => (http_status_for(&error), pages::Page::for_error(&error)),
                };
                HttpResponse::new(status, HTML, page.into_document(&self.inspector, sight).into_string())
            }
        }
    }
}

fn http_status_for(error: &ApiError) -> StatusCode {
    use ErrorCode::*;
    match error.code() {
        TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed => StatusCode::FORBIDDEN,
        UnknownTopicOrPartition | GroupIdNotFound | ResourceNotFound => StatusCode::NOT_FOUND,
        InvalidRequest => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
