//! Parses requests and encodes responses, for as much of HTTP/1.1 as a read-only server needs: GET and HEAD, with no
//! request bodies.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use floodmark_host::{Payload, SocketReader};
use http::StatusCode;
use tokio::io::AsyncReadExt;
use tokio::sync::OwnedSemaphorePermit;

const MAX_HEAD_BYTES: usize = 64 << 10;
/// A response up to this size gives up its permit before it is sent.
const SMALL_BODY_BYTES: usize = 256 << 10;
const MAX_HEADERS: usize = 100;
/// The headers of every response. They keep a page from being cached, loading anything from another origin, running
/// inline scripts, or being shown in a frame.
const SECURITY_HEADERS: &str = "Cache-Control: no-store\r\n\
    Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'\r\n\
    Cross-Origin-Resource-Policy: same-origin\r\n\
    Referrer-Policy: no-referrer\r\n\
    X-Content-Type-Options: nosniff\r\n";

/// Reads one request after another from a connection.
pub struct HttpRequestReader {
    reader: SocketReader,
    buffer: BytesMut,
}

/// The parts of a request that the console uses.
pub struct HttpRequest {
    /// The path and the query string.
    pub target: String,
    pub host: Option<String>,
    pub authorization: Option<String>,
    pub is_head: bool,
    pub keep_alive: bool,
}

/// A complete response, with its body in memory.
pub struct HttpResponse {
    status: StatusCode,
    content_type: &'static str,
    body: Bytes,
    /// A permit that is held until the body has been sent, which limits how many large bodies are in memory.
    permit: Option<OwnedSemaphorePermit>,
}

impl HttpRequestReader {
    pub fn new(reader: SocketReader) -> Self {
        Self { reader, buffer: BytesMut::new() }
    }

    /// Reads the next request. The inner error is the response to a request that is refused. The caller must then close
    /// the connection, since it is unknown where the next request would begin.
    pub async fn read_request(&mut self) -> io::Result<Result<HttpRequest, HttpResponse>> {
        loop {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut head = httparse::Request::new(&mut headers);
            match head.parse(&self.buffer) {
                Ok(httparse::Status::Complete(len)) => {
                    let request = HttpRequest::new(&head);
                    self.buffer.advance(len);
                    return Ok(request);
                }
                Ok(httparse::Status::Partial) if self.buffer.len() < MAX_HEAD_BYTES => {}
                Ok(httparse::Status::Partial) => {
                    let problem = format!("The request's headers are over {MAX_HEAD_BYTES} bytes.");
                    return Ok(Err(HttpResponse::text(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, &problem)));
                }
                Err(problem) => {
                    return Ok(Err(HttpResponse::text(
                        StatusCode::BAD_REQUEST,
                        &format!("This is not HTTP: {problem}."),
                    )));
                }
            }
            self.buffer.reserve(4096);
            if self.reader.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}

impl HttpRequest {
    fn new(head: &httparse::Request<'_, '_>) -> Result<Self, HttpResponse> {
        let headers_named =
            |name: &'static str| head.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
        let header = |name| headers_named(name).next().map(|header| String::from_utf8_lossy(header.value).into_owned());
        if !matches!(head.method, Some("GET" | "HEAD")) {
            return Err(HttpResponse::text(
                StatusCode::METHOD_NOT_ALLOWED,
                "The console is read-only: it accepts only GET and HEAD.",
            ));
        }
        let has_body =
            header("transfer-encoding").is_some() || headers_named("content-length").any(|length| length.value != b"0");
        if has_body || headers_named("host").count() > 1 {
            return Err(HttpResponse::text(
                StatusCode::BAD_REQUEST,
                "A request must have no body, and only one Host header.",
            ));
        }
        let wants_close = header("connection").is_some_and(|options| options.to_ascii_lowercase().contains("close"));
        Ok(Self {
            target: head.path.unwrap_or_default().to_owned(),
            host: header("host"),
            authorization: header("authorization"),
            is_head: head.method == Some("HEAD"),
            keep_alive: head.version == Some(1) && !wants_close,
        })
    }
}

impl HttpResponse {
    pub fn new(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self { status, content_type, body: body.into(), permit: None }
    }

    pub fn text(status: StatusCode, line: &str) -> Self {
        Self::new(status, "text/plain; charset=utf-8", format!("{line}\n"))
    }

    /// Keeps `permit` until the response has been sent, but only if the body is large. A small body costs little to
    /// keep, and a client that does not read it must not block other clients.
    pub fn hold_permit_if_large(&mut self, permit: Option<OwnedSemaphorePermit>) {
        self.permit = permit.filter(|_| self.body.len() > SMALL_BODY_BYTES);
    }

    /// Returns the bytes to send, and the permit to hold until they are sent. `with_body` is false for HEAD.
    pub fn encode(self, keep_alive: bool, with_body: bool) -> (Payload, Option<OwnedSemaphorePermit>) {
        let Self { status, content_type, body, permit } = self;
        let status_headers = match status {
            StatusCode::UNAUTHORIZED => "WWW-Authenticate: Basic realm=\"Floodmark\", charset=\"UTF-8\"\r\n",
            StatusCode::METHOD_NOT_ALLOWED => "Allow: GET, HEAD\r\n",
            _ => "",
        };
        let len = body.len();
        let connection = if keep_alive { "keep-alive" } else { "close" };
        let mut payload = Payload::from(Bytes::from(format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {len}\r\nConnection: {connection}\r\n\
             {status_headers}{SECURITY_HEADERS}\r\n"
        )));
        payload.push(if with_body { body } else { Bytes::new() });
        (payload, permit)
    }
}
