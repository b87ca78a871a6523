//! As much of HTTP/1.1 as a read-only server needs: GET and HEAD, with no request bodies.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use floodmark_host::{Payload, SocketReader};
use http::StatusCode;
use tokio::io::AsyncReadExt;
use tokio::sync::OwnedSemaphorePermit;

const MAX_HEAD_BYTES: usize = 64 << 10;
const SMALL_BODY_BYTES: usize = 256 << 10;
const MAX_HEADERS: usize = 100;
/// A page can load nothing from elsewhere, run nothing that is written in it, and be framed by nobody.
const SECURITY_HEADERS: &str = "Cache-Control: no-store\r\n\
    Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'\r\n\
    Cross-Origin-Resource-Policy: same-origin\r\n\
    Referrer-Policy: no-referrer\r\n\
    X-Content-Type-Options: nosniff\r\n";

pub struct HttpRequestReader {
    reader: SocketReader,
    buffer: BytesMut,
}

pub struct HttpRequest {
    pub target: String,
    pub host: Option<String>,
    pub authorization: Option<String>,
    pub is_head: bool,
    pub keep_alive: bool,
}

pub struct HttpResponse {
    status: StatusCode,
    content_type: &'static str,
    body: Bytes,
    /// Held until the body has been sent.
    permit: Option<OwnedSemaphorePermit>,
}

impl HttpRequestReader {
    pub fn new(reader: SocketReader) -> Self {
        Self { reader, buffer: BytesMut::new() }
    }

    /// After a refusal the connection is good for nothing more.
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
                    let problem = format!("The request's head is over {MAX_HEAD_BYTES} bytes.");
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
        let all = |name: &'static str| head.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
        let header = |name| all(name).next().map(|header| String::from_utf8_lossy(header.value).into_owned());
        if !matches!(head.method, Some("GET" | "HEAD")) {
            return Err(HttpResponse::text(StatusCode::METHOD_NOT_ALLOWED, "Nothing can be changed here."));
        }
        let has_body =
            header("transfer-encoding").is_some() || all("content-length").any(|length| length.value != b"0");
        if has_body || all("host").count() > 1 {
            return Err(HttpResponse::text(StatusCode::BAD_REQUEST, "A request has no body, and one Host."));
        }
        let is_last = header("connection").is_some_and(|options| options.to_ascii_lowercase().contains("close"));
        Ok(Self {
            target: head.path.unwrap_or_default().to_owned(),
            host: header("host"),
            authorization: header("authorization"),
            is_head: head.method == Some("HEAD"),
            keep_alive: head.version == Some(1) && !is_last,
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

    /// A small body costs little to keep, and a caller who does not read it must not block the others.
    pub fn hold_permit_if_large(&mut self, turn: Option<OwnedSemaphorePermit>) {
        self.permit = turn.filter(|_| self.body.len() > SMALL_BODY_BYTES);
    }

    pub fn encode(self, keeps_alive: bool, with_body: bool) -> (Payload, Option<OwnedSemaphorePermit>) {
        let Self { status, content_type, body, permit: turn } = self;
        let required = match status {
            StatusCode::UNAUTHORIZED => "WWW-Authenticate: Basic realm=\"Floodmark\", charset=\"UTF-8\"\r\n",
            StatusCode::METHOD_NOT_ALLOWED => "Allow: GET, HEAD\r\n",
            _ => "",
        };
        let (len, connection) = (body.len(), if keeps_alive { "keep-alive" } else { "close" });
        let mut payload = Payload::from(Bytes::from(format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {len}\r\nConnection: {connection}\r\n\
             {required}{SECURITY_HEADERS}\r\n"
        )));
        payload.push(if with_body { body } else { Bytes::new() });
        (payload, turn)
    }
}
