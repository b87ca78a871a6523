//! Serves an axum router on a host's listener, within limits that keep a careless client from holding its resources.

mod socket_writer;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use floodmark_host::{Host, Listener, Socket, Task};
use floodmark_security::HttpAuthenticator;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::time::{sleep, timeout};
use tower_service::Service;

use socket_writer::AsyncSocketWriter;

/// At this limit a new connection closes the oldest one, so that idle sockets cannot lock out a probe.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// The timeout for each of the TLS handshake, the wait for the next request, and sending a response.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(500);
/// The headers of every response. They keep a page from being cached, loading anything from another origin, running
/// inline scripts, or being shown in a frame.
const SECURITY_HEADERS: [(HeaderName, &str); 5] = [
    (header::CACHE_CONTROL, "no-store"),
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
];

/// What every connection of one listener is served with.
#[derive(Clone)]
pub struct HttpServer {
    pub router: Router,
    /// If set, it performs the TLS handshake, and each request gets an `Arc<TlsIdentity>` as an extension.
    pub authenticator: Option<Arc<HttpAuthenticator>>,
}

/// A response with one line of plain text.
pub fn text_response(status: StatusCode, line: &str) -> Response {
    (status, format!("{line}\n")).into_response()
}

impl HttpServer {
    /// Serves `listener` until the task is dropped.
    pub fn spawn(self, host: &Host, listener: Box<dyn Listener>) -> Task {
        host.spawn(self.accept_connections(host.clone(), listener))
    }

    async fn accept_connections(self, host: Host, mut listener: Box<dyn Listener>) {
        let mut connections = VecDeque::<Task>::new();
        loop {
            let socket = match listener.accept().await {
                Ok(socket) => socket,
                Err(error) => {
                    tracing::debug!("cannot accept an HTTP connection: {error}");
                    sleep(ACCEPT_ERROR_BACKOFF).await;
                    continue;
                }
            };
            connections.retain(|connection| !connection.is_finished());
            if connections.len() == MAX_CONNECTIONS {
                // Dropping the task closes its connection.
                connections.pop_front();
            }
            let remote = socket.remote;
            let server = self.clone();
            connections.push_back(host.spawn(async move {
                if let Err(error) = server.serve_connection(socket).await {
                    tracing::debug!("closed the HTTP connection from {remote}: {error}");
                }
            }));
            // Yield, so that a burst of new connections does not keep the accepted ones from running.
            tokio::task::yield_now().await;
        }
    }

    /// Serves the requests of one connection in order, until the client closes it or a timeout passes.
    async fn serve_connection(self, socket: Socket) -> io::Result<()> {
        let (socket, identity) = match &self.authenticator {
            Some(authenticator) => {
                let (socket, identity) = timeout(IO_TIMEOUT, authenticator.accept(socket)).await??;
                (socket, Some(Arc::new(identity)))
            }
            None => (socket, None),
        };
        let respond = |mut request: Request<Incoming>| {
            if let Some(identity) = &identity {
                request.extensions_mut().insert(identity.clone());
            }
            let response = self.router.clone().call(request.map(Body::new));
            async { response.await.map(with_security_headers) }
        };
        let stream = tokio::io::join(socket.reader, AsyncSocketWriter::new(socket.writer, IO_TIMEOUT));
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IO_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
        // A probe made with netcat closes its sending side before it reads.
        builder.half_close(true);
        // Otherwise hyper copies a body and drops the original, whose owner may hold a permit until it has been sent.
        builder.writev(true);
        // A script may match the names of the headers exactly.
        builder.title_case_headers(true);
        builder.serve_connection(TokioIo::new(stream), service_fn(respond)).await.map_err(io::Error::other)
    }
}

fn with_security_headers(mut response: Response) -> Response {
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
