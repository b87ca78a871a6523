//! The settings of the HTTP listener, which serves probes, metrics and the console.

use std::net::IpAddr;

use floodmark_host::Address;

use crate::table::*;
use crate::{ConfigError, ConfigValues, Listeners, ServerSecurity};

/// The default HTTP port is this far below the first listener's port, so that nodes on one machine get different ones:
/// 8092 for 9092.
const DEFAULT_PORT_OFFSET: u16 = 1000;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// The default HTTP port avoids these, since another node on this machine may be about to bind one.
const COMMON_KAFKA_PORTS: std::ops::Range<u16> = 9092..9200;

/// Where the HTTP listener binds, and how it is secured.
#[derive(Clone, Debug)]
pub struct HttpConfig {
    pub bind: Address,
    /// Whether the user set `http.listener`. If not, a port that is already taken must not keep the node from starting.
    pub is_explicit: bool,
    pub is_console_local_only: bool,
    advertised_url: Option<String>,
    /// The names that a request may give in its `Host` header, in addition to IP addresses and the machine's own name.
    pub allowed_hosts: Vec<String>,
    /// The TLS and SASL settings, copied from one of the node's Kafka listeners.
    pub security: ServerSecurity,
    /// The name of the Kafka listener that `security` is copied from.
    pub listener_name: String,
}

impl HttpConfig {
    /// Returns the URL at which the listener is reached, given the `address` that it is bound to.
    pub fn url(&self, address: &Address) -> String {
        let scheme = if self.security.tls.is_some() { "https" } else { "http" };
        self.advertised_url.clone().unwrap_or_else(|| format!("{scheme}://{address}"))
    }

    /// Returns a warning for the operator if the listener is exposed to the network without enough protection.
    pub fn exposure_warning(&self) -> Option<&'static str> {
        if self.bind.is_loopback() {
            return None;
        }
        if !self.security.authenticates() {
            return (!self.is_console_local_only)
                .then_some("http.listener is open to the network, and requires no authentication");
        }
        self.security.tls.is_none().then_some("http.listener takes passwords from the network with no TLS")
    }

    /// Returns `None` if HTTP is switched off, or the node has no listener to base it on.
    pub(crate) fn read(values: &ConfigValues, listeners: &Listeners) -> Result<Option<Self>, ConfigError> {
        // A broker's controller listener is only for nodes, so it is no guide to how people log in.
        let candidates = if listeners.broker.is_empty() { &listeners.controller } else { &listeners.broker };
        let Some(first) = candidates.first() else { return Ok(None) };
        let bind = match values.text(&HTTP_LISTENER) {
            Some("off") => return Ok(None),
            Some(address) => address.parse().map_err(|problem| values.error(&HTTP_LISTENER, problem))?,
            None => {
                let is_usable = |port: &u16| {
                    *port >= FIRST_UNPRIVILEGED_PORT
                        && !COMMON_KAFKA_PORTS.contains(port)
                        && listeners.all().all(|endpoint| endpoint.bind.port != *port)
                };
                let port = first.bind.port.checked_sub(DEFAULT_PORT_OFFSET).filter(is_usable);
                Address::new("127.0.0.1", port.unwrap_or(0))
            }
        };
        let security_source = match values.text(&HTTP_SECURITY_LISTENER) {
            Some(name) => listeners
                .all()
                .find(|endpoint| endpoint.name.eq_ignore_ascii_case(name))
                .ok_or_else(|| values.error(&HTTP_SECURITY_LISTENER, "there is no listener with that name"))?,
            None => candidates.iter().find(|endpoint| endpoint.security.authenticates()).unwrap_or(first),
        };
        if let Some(invalid) = values.list(&HTTP_ALLOWED_HOSTS).find(|host| !is_host_name(host)) {
            return Err(
                values.error(&HTTP_ALLOWED_HOSTS, format!("{invalid:?} is not a host name; give no scheme or port"))
            );
        }
        let advertised_url = values.text(&HTTP_ADVERTISED_URL).map(|url| url.trim_end_matches('/').to_owned());
        let malformed =
            || values.error(&HTTP_ADVERTISED_URL, "expected http:// or https://, a host, and at most a port");
        let advertised_host = advertised_url.as_deref().map(|url| host_of(url).ok_or_else(malformed)).transpose()?;
        let known = listeners.all().map(|endpoint| endpoint.advertised.host.as_str()).chain([bind.host.as_str()]);
        let hosts = values.list(&HTTP_ALLOWED_HOSTS).chain(known).map(str::to_owned).chain(advertised_host);
        let allowed_hosts = hosts.filter(|host| !host.is_empty()).collect();
        Ok(Some(Self {
            bind,
            is_explicit: values.is_set(&HTTP_LISTENER),
            is_console_local_only: values.get(&HTTP_CONSOLE_LOCAL_ONLY),
            advertised_url,
            allowed_hosts,
            security: security_source.security.clone(),
            listener_name: security_source.name.clone(),
        }))
    }
}

fn is_host_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

/// Returns the host of `url`, or `None` unless the URL consists of just a scheme, a host and perhaps a port.
fn host_of(url: &str) -> Option<String> {
    let authority = url.strip_prefix("http://").or(url.strip_prefix("https://"))?;
    let Address { host, .. } = authority.parse().or_else(|_| format!("{authority}:80").parse()).ok()?;
    (is_host_name(&host) || host.parse::<IpAddr>().is_ok()).then_some(host)
}
