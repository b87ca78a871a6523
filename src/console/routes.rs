//! Routes each request by its path, after the access checks that the path requires.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::{ALLOW, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use floodmark_inspection::{AuthorizedView, Exposition, Inspector};
use floodmark_security::TlsIdentity;
use floodmark_wire::ErrorCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::access_control::{HttpAccessControl, Refusal};
use crate::http::text_response;
use crate::query::Query;
use crate::{assets, pages};

/// How many pages, and separately how many scrapes, are built or sent at a time. Their cost grows with the cluster.
const MAX_CONCURRENT_RESPONSES: usize = 4;
/// A response up to this size gives up its permit before it is sent.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// The limit for producing one response, including the wait for a permit.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The state that all requests share.
struct Routes {
    access_control: HttpAccessControl,
    inspector: Arc<Inspector>,
    page_permits: Arc<Semaphore>,
    scrape_permits: Arc<Semaphore>,
}

type SharedRoutes = State<Arc<Routes>>;
type Identity = Extension<Arc<TlsIdentity>>;

/// The probes and the static files need no authentication. The metrics and the pages are served under the caller's ACLs.
pub fn router(access_control: HttpAccessControl, inspector: Arc<Inspector>) -> Router {
    let new_semaphore = || Arc::new(Semaphore::new(MAX_CONCURRENT_RESPONSES));
    let routes =
        Arc::new(Routes { access_control, inspector, page_permits: new_semaphore(), scrape_permits: new_semaphore() });
    Router::new()
        .route("/livez", get(async |routes: SharedRoutes| probe(routes.inspector.check_alive())))
        .route("/readyz", get(async |routes: SharedRoutes| probe(routes.inspector.check_ready())))
        .route("/readyz/in-sync", get(async |routes: SharedRoutes| probe(routes.inspector.check_in_sync().await)))
        .route("/metrics", get(metrics))
        .route("/elsewhere", get(other_consoles))
        .with_state(routes.clone())
        .merge(assets::router())
        .fallback_service(get(page).with_state(routes.clone()))
        .layer(middleware::from_fn_with_state(routes, check_request))
}

/// Refuses all but a GET or HEAD for this node, and limits the time that the response may take.
async fn check_request(routes: SharedRoutes, request: Request, next: Next) -> Result<Response, Refusal> {
    // The body of a refused request is not read, so its connection cannot be used again.
    let close = [(CONNECTION, "close")];
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let problem = "The console is read-only: it accepts only GET and HEAD.";
        let refusal = text_response(StatusCode::METHOD_NOT_ALLOWED, problem);
        return Ok((close, [(ALLOW, "GET, HEAD")], refusal).into_response());
    }
    let headers = request.headers();
    if headers.contains_key(TRANSFER_ENCODING) || headers.get(CONTENT_LENGTH).is_some_and(|length| length != "0") {
        return Ok((close, text_response(StatusCode::BAD_REQUEST, "A request must have no body.")).into_response());
    }
    routes.access_control.check_host(headers)?;
    let too_busy = |_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "This node is too busy to respond.");
    timeout(REQUEST_TIMEOUT, next.run(request)).await.map_err(too_busy)
}

fn probe(outcome: Result<(), &str>) -> Response {
    match outcome {
        Ok(()) => text_response(StatusCode::OK, "ok"),
        Err(reason) => text_response(StatusCode::SERVICE_UNAVAILABLE, reason),
    }
}

async fn metrics(routes: SharedRoutes, identity: Identity, headers: HeaderMap) -> Result<Response, Refusal> {
    let (view, permit) = routes.admit(&identity, &headers, &routes.scrape_permits).await?;
    let text = view.metrics().await.map_err(|error| Refusal::new(http_status_for(error.code()), error.to_string()))?;
    Ok(([(CONTENT_TYPE, Exposition::CONTENT_TYPE)], body_with_permit(text, permit)).into_response())
}

async fn other_consoles(routes: SharedRoutes, identity: Identity, headers: HeaderMap) -> Result<Response, Refusal> {
    routes.access_control.check_may_see_console(&identity)?;
    let (view, _permit) = routes.admit(&identity, &headers, &routes.page_permits).await?;
    Ok(text_response(StatusCode::OK, &view.other_console_urls().await.join("\n")))
}

async fn page(routes: SharedRoutes, identity: Identity, headers: HeaderMap, uri: Uri) -> Result<Response, Refusal> {
    routes.access_control.check_may_see_console(&identity)?;
    let (view, permit) = routes.admit(&identity, &headers, &routes.page_permits).await?;
    let view = view.with_observed_liveness().await;
    let query = Query::parse(uri.path(), uri.query().unwrap_or_default());
    let page = pages::render(uri.path(), &query, &view).await.unwrap_or_else(|error| pages::Page::for_error(&error));
    let status = page.error.map_or(StatusCode::OK, http_status_for);
    let document = page.into_document(&routes.inspector, &view).into_string();
    Ok((status, Html(body_with_permit(document, permit))).into_response())
}

impl Routes {
    /// Authenticates the caller, waits for one of `permits`, and returns the cluster as that caller may see it.
    async fn admit(
        &self,
        identity: &TlsIdentity,
        headers: &HeaderMap,
        permits: &Arc<Semaphore>,
    ) -> Result<(AuthorizedView, Option<OwnedSemaphorePermit>), Refusal> {
        let acls_not_loaded =
            || Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "This node has yet to load the current users and ACLs.");
        let access = self.inspector.access().ok_or_else(acls_not_loaded)?;
        let caller = self.access_control.authenticate(headers, identity, &access).await?;
        // This fails only if the semaphore is closed, which it never is.
        let permit = permits.clone().acquire_owned().await.ok();
        Ok((self.inspector.authorized_view(caller), permit))
    }
}

/// Keeps `permit` until a large body has been sent, which limits how many of those are in memory. A small body costs
/// little to keep, and a client that does not read it must not block other clients.
fn body_with_permit(text: String, permit: Option<OwnedSemaphorePermit>) -> Bytes {
    struct Owner {
        text: String,
        _permit: Option<OwnedSemaphorePermit>,
    }
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }
    let permit = permit.filter(|_| text.len() > SMALL_BODY_BYTES);
    Bytes::from_owner(Owner { text, _permit: permit })
}

fn http_status_for(code: ErrorCode) -> StatusCode {
    use ErrorCode::*;
    match code {
        TopicAuthorizationFailed | GroupAuthorizationFailed | ClusterAuthorizationFailed => StatusCode::FORBIDDEN,
        UnknownTopicOrPartition | GroupIdNotFound | ResourceNotFound => StatusCode::NOT_FOUND,
        InvalidRequest => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}
