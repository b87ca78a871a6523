//! The chaos controls over HTTP: JSON for programs, and a page for people.
//!
//! They listen on loopback, and everything but the page's empty shell needs the token in an `Authorization` header.
//! Another user cannot read the token. A web page cannot either, and no cookie lends it one.

mod demo_load;
mod endpoint;
mod page;
mod partition_view;
mod picture;

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post, put};
use floodmark_console::assets::{self, CSS, JAVASCRIPT};
use floodmark_console::http::HttpServer;
use floodmark_host::{Host, Listener, Task};
use serde::Serialize;
use serde_json::json;
use subtle::ConstantTimeEq;

use demo_load::DemoLoad;
pub use endpoint::ControlEndpoint;
use partition_view::PartitionViews;

use crate::chaos::{Chaos, Fault, PartitionTarget};

const MAX_BODY_BYTES: usize = 64 << 10;

/// The state that all requests share.
struct Controls {
    chaos: Arc<Chaos>,
    token: String,
    demo_load: DemoLoad,
    partition_views: PartitionViews,
}

type SharedControls = State<Arc<Controls>>;

/// A response of the form `{"error": …}`.
struct Failure(StatusCode, String);

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, json_response(&json!({ "error": self.1 }))).into_response()
    }
}

/// The request was well formed, but the cluster cannot do what it asks.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}"))
    }
}

/// Serves `listener` until the task is dropped.
pub fn serve(host: &Host, listener: Box<dyn Listener>, endpoint: &ControlEndpoint, chaos: Arc<Chaos>) -> Task {
    let controls = Arc::new(Controls {
        chaos,
        token: endpoint.token.clone(),
        demo_load: DemoLoad::new(host.clone()),
        partition_views: PartitionViews::default(),
    });
    let router = Router::new()
        .route("/faults", post(apply_fault))
        .route("/status", get(async |controls: SharedControls| json_response(&controls.chaos.status().await)))
        .route("/demo-load", put(start_demo_load).delete(stop_demo_load))
        .route("/view/cluster", get(view_cluster))
        .route("/view/logs", get(view_logs))
        .route("/view/timeline", get(view_timeline))
        .method_not_allowed_fallback(async || {
            Failure(StatusCode::METHOD_NOT_ALLOWED, "the path does not take this method".to_owned())
        })
        .route_layer(middleware::from_fn_with_state(controls.clone(), require_token))
        .with_state(controls)
        .route("/", get(Html(page::shell().into_string())))
        .route("/chaos.js", get(([(CONTENT_TYPE, JAVASCRIPT)], include_str!("assets/chaos.js"))))
        .route("/chaos.css", get(([(CONTENT_TYPE, CSS)], include_str!("assets/chaos.css"))))
        .merge(assets::router())
        .fallback(async || Failure(StatusCode::NOT_FOUND, "there is no such path; try /faults or /status".to_owned()))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn(require_loopback_name));
    HttpServer { router, authenticator: None }.spawn(host, listener)
}

/// Refuses a web page that has made its own name resolve to this machine.
async fn require_loopback_name(request: Request, next: Next) -> Result<Response, Failure> {
    let authority = request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if !authority.is_some_and(|authority| ["127.0.0.1", "localhost"].contains(&authority.host())) {
        return Err(Failure(StatusCode::MISDIRECTED_REQUEST, "the Host must be 127.0.0.1 or localhost".to_owned()));
    }
    Ok(next.run(request).await)
}

async fn require_token(controls: SharedControls, request: Request, next: Next) -> Response {
    let token = request.headers().get(AUTHORIZATION).and_then(|header| header.as_bytes().strip_prefix(b"Bearer "));
    if token.is_some_and(|token| token.ct_eq(controls.token.as_bytes()).into()) {
        return next.run(request).await;
    }
    let problem = "the request lacks this cluster's token, as the header \"Authorization: Bearer TOKEN\"";
    ([(WWW_AUTHENTICATE, "Bearer")], Failure(StatusCode::UNAUTHORIZED, problem.to_owned())).into_response()
}

fn json_response(value: &impl Serialize) -> Response {
    ([(CONTENT_TYPE, "application/json")], format!("{}\n", json!(value))).into_response()
}

async fn apply_fault(controls: SharedControls, body: Result<Bytes, BytesRejection>) -> Result<Response, Failure> {
    let body = body.map_err(|rejection| Failure(rejection.status(), rejection.body_text()))?;
    let malformed = |error| Failure(StatusCode::BAD_REQUEST, format!("the body is not a fault: {error}"));
    let fault: Fault = serde_json::from_slice(&body).map_err(malformed)?;
    let chaos = controls.chaos.clone();
    // In a task of its own, the fault is not left half applied if the connection is closed.
    let applied = tokio::spawn(async move { chaos.apply(fault).await }).await.map_err(anyhow::Error::from)??;
    Ok(json_response(&applied))
}

async fn start_demo_load(controls: SharedControls) -> Result<StatusCode, Failure> {
    controls.demo_load.start(&controls.chaos.cluster).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn stop_demo_load(controls: SharedControls) -> StatusCode {
    controls.demo_load.stop();
    StatusCode::NO_CONTENT
}

async fn view_cluster(controls: SharedControls) -> Html<String> {
    Html(page::cluster(&controls.chaos.status().await, controls.demo_load.is_running()).into_string())
}

async fn view_logs(controls: SharedControls, uri: Uri) -> Result<Html<String>, Failure> {
    Ok(Html(controls.partition_views.render_logs(&controls.chaos, &partition_in(&uri)?).await?))
}

async fn view_timeline(controls: SharedControls, uri: Uri) -> Result<Html<String>, Failure> {
    Ok(Html(partition_view::render_timeline(&controls.chaos, &partition_in(&uri)?).await?))
}

fn partition_in(uri: &Uri) -> Result<PartitionTarget, Failure> {
    let mut parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let (_, partition) = parameters.find(|(name, _)| name == "partition").unwrap_or_default();
    partition.trim().parse().map_err(|problem| Failure(StatusCode::BAD_REQUEST, problem))
}
