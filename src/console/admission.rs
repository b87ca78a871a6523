//! Whether a request is meant for this node, and who it is from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use floodmark_config::HttpConfig;
use floodmark_host::{Complaints, Host, complain};
use floodmark_security::{Access, Caller, Credentials, Denial, Porter, Visitor};
use http::StatusCode;
use http::uri::Authority;

use crate::exchange::{Request, Response};

pub struct Admission {
    pub porter: Porter,
    names: Vec<String>,
    is_console_local_only: bool,
    complaints: Complaints,
}

impl Admission {
    pub fn new(host: &Host, config: &HttpConfig) -> Result<Self, String> {
        let porter = Porter::open(host, &config.security).map_err(|problem| format!("http.listener: {problem}"))?;
        let names = config.hosts.iter().cloned().chain(["localhost".to_owned(), host.host_name()]).collect();
        Ok(Self {
            porter,
            names,
            is_console_local_only: config.is_console_local_only,
            complaints: Complaints::default(),
        })
    }

    /// A web page can have its own name resolve to this machine, and would then read the console as part of its site.
    /// It cannot do that with an address.
    pub fn check_host(&self, request: &Request) -> Result<(), Response> {
        let authority =
            request.host.as_deref().filter(|host| !host.contains('@')).and_then(|host| host.parse::<Authority>().ok());
        let authority = authority
            .ok_or_else(|| Response::text(StatusCode::BAD_REQUEST, "The Host header is missing or malformed."))?;
        let name = authority.host().trim_end_matches('.');
        let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if is_address || self.names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            return Ok(());
        }
        let problem =
            format!("This node does not go by the name {name:?}. If it should, add that to http.allowed.hosts.");
        Err(Response::text(StatusCode::MISDIRECTED_REQUEST, &problem))
    }

    /// Other loopback addresses do not count as local: a service mesh's proxy passes the network's traffic on from those.
    pub fn check_may_see_console(&self, visitor: &Visitor) -> Result<(), Response> {
        let is_local = visitor.address() == Ipv4Addr::LOCALHOST || visitor.address() == Ipv6Addr::LOCALHOST;
        if self.is_console_local_only && !is_local {
            let problem = "The console is served only on this node's own machine, by http.console.local.only.";
            return Err(Response::text(StatusCode::FORBIDDEN, problem));
        }
        Ok(())
    }

    pub async fn identify(&self, request: &Request, visitor: &Visitor, access: &Access) -> Result<Caller, Response> {
        let credentials = request.authorization.as_deref().and_then(parse_credentials);
        self.porter.identify(visitor, credentials, access).await.map_err(|denial| match denial {
            Denial::NoCertificate => Response::text(StatusCode::FORBIDDEN, "This takes a client certificate."),
            Denial::NoCredentials => Response::text(
                StatusCode::UNAUTHORIZED,
                "Log in with a Kafka user's name and password, or with no name and a token.",
            ),
            Denial::WrongCredentials(reason) => {
                complain!(self.complaints, "refused an HTTP request from {}: {reason}", visitor.address());
                Response::text(StatusCode::UNAUTHORIZED, "The credentials are wrong.")
            }
        })
    }
}

/// A browser can only ask for a name and a password, so with no name the password is a token.
fn parse_credentials(header: &str) -> Option<Credentials> {
    let (scheme, rest) = header.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(Credentials::Token(rest.trim().into())),
        "basic" => match String::from_utf8(BASE64.decode(rest.trim()).ok()?).ok()?.split_once(':')? {
            ("", token) => Some(Credentials::Token(token.into())),
            (user, password) => Some(Credentials::Password { user: user.to_owned(), password: password.into() }),
        },
        _ => None,
    }
}
