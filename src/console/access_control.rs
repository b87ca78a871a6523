//! Whether a request is meant for this node, and who it is from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use floodmark_config::HttpConfig;
use floodmark_host::{Host, RateLimitedLog, warn_rate_limited};
use floodmark_security::{AccessMetadata, Caller, HttpAuthError, HttpAuthenticator, HttpCredentials, TlsIdentity};
use http::StatusCode;
use http::uri::Authority;

use crate::http_messages::{HttpRequest, HttpResponse};

pub struct HttpAccessControl {
    pub authenticator: HttpAuthenticator,
    allowed_host_names: Vec<String>,
    is_console_local_only: bool,
    refusal_log: RateLimitedLog,
}

impl HttpAccessControl {
    pub fn new(host: &Host, config: &HttpConfig) -> Result<Self, String> {
        let porter =
            HttpAuthenticator::open(host, &config.security).map_err(|problem| format!("http.listener: {problem}"))?;
        let names = config.allowed_hosts.iter().cloned().chain(["localhost".to_owned(), host.host_name()]).collect();
        Ok(Self {
            authenticator: porter,
            allowed_host_names: names,
            is_console_local_only: config.is_console_local_only,
            refusal_log: RateLimitedLog::default(),
        })
    }

    /// A web page can have its own name resolve to this machine, and would then read the console as part of its site.
    /// It cannot do that with an address.
    pub fn check_host(&self, request: &HttpRequest) -> Result<(), HttpResponse> {
        let authority =
            request.host.as_deref().filter(|host| !host.contains('@')).and_then(|host| host.parse::<Authority>().ok());
        let authority = authority
            .ok_or_else(|| HttpResponse::text(StatusCode::BAD_REQUEST, "The Host header is missing or malformed."))?;
        let name = authority.host().trim_end_matches('.');
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address || self.allowed_host_names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            return Ok(());
        }
        let problem =
            format!("This node does not go by the name {name:?}. If it should, add that to http.allowed.hosts.");
        Err(HttpResponse::text(StatusCode::MISDIRECTED_REQUEST, &problem))
    }

    /// Other loopback addresses do not count as local: a service mesh's proxy passes the network's traffic on from those.
    pub fn check_may_see_console(&self, visitor: &TlsIdentity) -> Result<(), HttpResponse> {
        let is_local = visitor.address() == Ipv4Addr::LOCALHOST || visitor.address() == Ipv6Addr::LOCALHOST;
        if self.is_console_local_only && !is_local {
            let problem = "The console is served only on this node's own machine, by http.console.local.only.";
            return Err(HttpResponse::text(StatusCode::FORBIDDEN, problem));
        }
        Ok(())
    }

    pub async fn authenticate(
        &self,
        request: &HttpRequest,
        visitor: &TlsIdentity,
        access: &AccessMetadata,
    ) -> Result<Caller, HttpResponse> {
        let credentials = request.authorization.as_deref().and_then(parse_credentials);
        self.authenticator.authenticate(visitor, credentials, access).await.map_err(|denial| match denial {
            HttpAuthError::NoCertificate => {
                HttpResponse::text(StatusCode::FORBIDDEN, "This takes a client certificate.")
            }
            HttpAuthError::NoCredentials => HttpResponse::text(
                StatusCode::UNAUTHORIZED,
                "Log in with a Kafka user's name and password, or with no name and a token.",
            ),
            HttpAuthError::WrongCredentials(reason) => {
                warn_rate_limited!(self.refusal_log, "refused an HTTP request from {}: {reason}", visitor.address());
                HttpResponse::text(StatusCode::UNAUTHORIZED, "The credentials are wrong.")
            }
        })
    }
}

/// A browser can only ask for a name and a password, so with no name the password is a token.
fn parse_credentials(header: &str) -> Option<HttpCredentials> {
    let (scheme, rest) = header.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(HttpCredentials::Token(rest.trim().into())),
        "basic" => match String::from_utf8(BASE64.decode(rest.trim()).ok()?).ok()?.split_once(':')? {
            ("", token) => Some(HttpCredentials::Token(token.into())),
            (user, password) => Some(HttpCredentials::Password { user: user.to_owned(), password: password.into() }),
        },
        _ => None,
    }
}
