//! Routes each request by its path, after the access checks that the path requires.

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

/// How many pages, and separately how many scrapes, are built or sent at a time. Their cost grows with the cluster.
const MAX_CONCURRENT_RESPONSES: usize = 4;
/// The limit for producing one response, including the wait for a permit.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const HTML: &str = "text/html; charset=utf-8";

/// The request handler that all connections share.
pub struct Routes {
    pub access_control: HttpAccessControl,
    pub inspector: Arc<Inspector>,
    page_permits: Arc<Semaphore>,
    scrape_permits: Arc<Semaphore>,
}

impl Routes {
    pub fn new(access_control: HttpAccessControl, inspector: Arc<Inspector>) -> Self {
        let new_semaphore = || Arc::new(Semaphore::new(MAX_CONCURRENT_RESPONSES));
        Self { access_control, inspector, page_permits: new_semaphore(), scrape_permits: new_semaphore() }
    }

    pub async fn respond(&self, request: &HttpRequest, identity: &TlsIdentity) -> HttpResponse {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let handle = async {
            self.access_control.check_host(request)?;
            if let Some(response) = self.respond_to_public_path(path).await {
                return Ok(response);
            }
            if path != "/metrics" {
                self.access_control.check_may_see_console(identity)?;
            }
            let acls_not_loaded = || {
                HttpResponse::text(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "This node has yet to load the current users and ACLs.",
                )
            };
            let access = self.inspector.access().ok_or_else(acls_not_loaded)?;
            let caller = self.access_control.authenticate(request, identity, &access).await?;
            let permits = if path == "/metrics" { &self.scrape_permits } else { &self.page_permits };
            // This fails only if the semaphore is closed, which it never is.
            let permit = permits.clone().acquire_owned().await.ok();
            let mut response = self
                .respond_to_protected_path(path, &Query::parse(path, query), &self.inspector.authorized_view(caller))
                .await;
            response.hold_permit_if_large(permit);
            Ok(response)
        };
        match timeout(REQUEST_TIMEOUT, handle).await {
            Ok(Ok(response) | Err(response)) => response,
            Err(_) => HttpResponse::text(StatusCode::SERVICE_UNAVAILABLE, "This node is too busy to respond."),
        }
    }

    /// Serves the probes and the static files, which need no authentication. Returns `None` for any other path.
    async fn respond_to_public_path(&self, path: &str) -> Option<HttpResponse> {
        let asset = |content_type, content: &'static str| HttpResponse::new(StatusCode::OK, content_type, content);
        let probe = |outcome: Result<(), &str>| match outcome {
            Ok(()) => HttpResponse::text(StatusCode::OK, "ok"),
            Err(reason) => HttpResponse::text(StatusCode::SERVICE_UNAVAILABLE, reason),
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

    /// Serves the metrics and the pages, under the caller's ACLs.
    async fn respond_to_protected_path(&self, path: &str, query: &Query, view: &AuthorizedView) -> HttpResponse {
        match path {
            "/metrics" => match view.metrics().await {
                Ok(text) => HttpResponse::new(StatusCode::OK, Exposition::CONTENT_TYPE, text),
                Err(error) => HttpResponse::text(http_status_for(&error), &error.to_string()),
            },
            "/elsewhere" => HttpResponse::text(StatusCode::OK, &view.other_console_urls().await.join("\n")),
            _ => {
                let (status, page) = match pages::render(path, query, view).await {
                    Ok(page) => (StatusCode::OK, page),
                    Err(error) => (http_status_for(&error), pages::Page::for_error(&error)),
                };
                HttpResponse::new(status, HTML, page.into_document(&self.inspector, view).into_string())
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
