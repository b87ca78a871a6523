//! The access checks of the HTTP listener: whether a request is addressed to this node, and who has sent it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, HOST, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use floodmark_config::HttpConfig;
use floodmark_host::{Host, RateLimitedLog, warn_rate_limited};
use floodmark_security::{AccessMetadata, Caller, HttpAuthError, HttpAuthenticator, HttpCredentials, TlsIdentity};

use crate::http::text_response;

/// Why a request is not served, as a status and a sentence.
pub struct Refusal {
    status: StatusCode,
    problem: String,
}

impl Refusal {
    pub fn new(status: StatusCode, problem: impl Into<String>) -> Self {
        Self { status, problem: problem.into() }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = [(WWW_AUTHENTICATE, r#"Basic realm="Floodmark", charset="UTF-8""#)];
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some(challenge);
        (challenge, text_response(self.status, &self.problem)).into_response()
    }
}

/// Checks requests against the listener's settings.
pub struct HttpAccessControl {
    pub authenticator: Arc<HttpAuthenticator>,
    allowed_host_names: Vec<String>,
    is_console_local_only: bool,
    refusal_log: RateLimitedLog,
}

impl HttpAccessControl {
    pub fn new(host: &Host, config: &HttpConfig) -> Result<Self, String> {
        let authenticator =
            HttpAuthenticator::open(host, &config.security).map_err(|problem| format!("http.listener: {problem}"))?;
        let allowed_host_names =
            config.allowed_hosts.iter().cloned().chain(["localhost".to_owned(), host.host_name()]).collect();
        Ok(Self {
            authenticator: Arc::new(authenticator),
            allowed_host_names,
            is_console_local_only: config.is_console_local_only,
            refusal_log: RateLimitedLog::default(),
        })
    }

    /// Refuses a `Host` header that is neither an IP address nor one of this node's names. This prevents DNS rebinding:
    /// a web page can make its own name resolve to this machine, and could then read the console as part of its own
    /// site. It cannot do that with an IP address.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let only_host = headers.get(HOST).filter(|_| headers.get_all(HOST).iter().count() == 1);
        let authority = only_host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let authority = authority
            .filter(|authority| !authority.as_str().contains('@'))
            .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "A request needs one well-formed Host header."))?;
        let name = authority.host().trim_end_matches('.');
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address || self.allowed_host_names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            return Ok(());
        }
        let problem =
            format!("This node does not go by the name {name:?}. If it should, add that to http.allowed.hosts.");
        Err(Refusal::new(StatusCode::MISDIRECTED_REQUEST, problem))
    }

    /// Enforces `http.console.local.only`. Only 127.0.0.1 and ::1 count as local, because a service mesh's proxy
    /// forwards traffic from the network from other loopback addresses.
    pub fn check_may_see_console(&self, identity: &TlsIdentity) -> Result<(), Refusal> {
        let is_local = identity.address() == Ipv4Addr::LOCALHOST || identity.address() == Ipv6Addr::LOCALHOST;
        if self.is_console_local_only && !is_local {
            let problem = "The console is served only on this node's own machine, because of http.console.local.only.";
            return Err(Refusal::new(StatusCode::FORBIDDEN, problem));
        }
        Ok(())
    }

    /// Identifies the caller by the TLS certificate or the `Authorization` header.
    pub async fn authenticate(
        &self,
        headers: &HeaderMap,
        identity: &TlsIdentity,
        access: &AccessMetadata,
    ) -> Result<Caller, Refusal> {
        let credentials = headers.get(AUTHORIZATION).and_then(|header| parse_credentials(header.to_str().ok()?));
        self.authenticator.authenticate(identity, credentials, access).await.map_err(|error| match error {
            HttpAuthError::NoCertificate => Refusal::new(StatusCode::FORBIDDEN, "A client certificate is required."),
            HttpAuthError::NoCredentials => Refusal::new(
                StatusCode::UNAUTHORIZED,
                "Log in with a Kafka user's name and password, or with no name and a token.",
            ),
            HttpAuthError::WrongCredentials(reason) => {
                warn_rate_limited!(self.refusal_log, "refused an HTTP request from {}: {reason}", identity.address());
                Refusal::new(StatusCode::UNAUTHORIZED, "The credentials are wrong.")
            }
        })
    }
}

/// Parses an `Authorization` header. A browser can prompt only for a name and a password, so Basic credentials with an
/// empty name carry a token as the password.
fn parse_credentials(header: &str) -> Option<HttpCredentials> {
    let (scheme, rest) = header.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(HttpCredentials::Token(rest.trim().into())),
        "basic" => {
            let decoded = String::from_utf8(BASE64.decode(rest.trim()).ok()?).ok()?;
            match decoded.split_once(':')? {
                ("", token) => Some(HttpCredentials::Token(token.into())),
                (user, password) => {
                    Some(HttpCredentials::Password { user: user.to_owned(), password: password.into() })
                }
            }
        }
        _ => None,
    }
}
