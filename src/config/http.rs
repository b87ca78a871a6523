//! The listener for probes, metrics and the console.

use std::net::IpAddr;

use floodmark_host::Address;

use crate::table::*;
use crate::{ConfigError, ConfigValues, Listeners, ServerSecurity};

/// By default its port is this much below the first listener's, so that nodes on one machine differ: 8092 for 9092.
const DEFAULT_PORT_OFFSET: u16 = 1000;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// Another node on this machine may be about to ask for one.
const COMMON_KAFKA_PORTS: std::ops::Range<u16> = 9092..9200;

#[derive(Clone, Debug)]
pub struct HttpConfig {
    pub bind: Address,
    /// Unless it was asked for, a port that is taken must not keep a node from starting.
    pub is_explicit: bool,
    pub is_console_local_only: bool,
    advertised_url: Option<String>,
    /// The names, beside addresses and the machine's own, that a request may give as its `Host`.
    pub allowed_hosts: Vec<String>,
    /// That of one of Kafka's listeners.
    pub security: ServerSecurity,
    /// That listener's.
    pub listener_name: String,
}

impl HttpConfig {
    /// By which it is reached, when it listens at `address`.
    pub fn url(&self, address: &Address) -> String {
        let scheme = if self.security.tls.is_some() { "https" } else { "http" };
        self.advertised_url.clone().unwrap_or_else(|| format!("{scheme}://{address}"))
    }

    /// What an operator should know of how it is reached.
    pub fn exposure_warning(&self) -> Option<&'static str> {
        match () {
            () if self.bind.is_loopback() => None,
            () if self.is_console_local_only && !self.security.authenticates() => None,
            () if !self.security.authenticates() => {
                Some("http.listener is open to the network, and asks nobody who they are")
            }
            () if self.security.tls.is_none() => Some("http.listener takes passwords from the network with no TLS"),
            () => None,
        }
    }

    pub(crate) fn read(values: &ConfigValues, listeners: &Listeners) -> Result<Option<Self>, ConfigError> {
        let all = || listeners.broker.iter().chain(&listeners.controller);
        // A broker's controller listener is for nodes, and says nothing of how people log in.
        let own = if listeners.broker.is_empty() { &listeners.controller } else { &listeners.broker };
        let Some(first) = own.first() else { return Ok(None) };
        let bind = match values.text(&HTTP_LISTENER) {
            Some("off") => return Ok(None),
            Some(address) => address.parse().map_err(|problem| values.error(&HTTP_LISTENER, problem))?,
            None => {
                let is_spare = |port: &u16| {
                    *port >= FIRST_UNPRIVILEGED_PORT
                        && !COMMON_KAFKA_PORTS.contains(port)
                        && all().all(|each| each.bind.port != *port)
                };
                let port = first.bind.port.checked_sub(DEFAULT_PORT_OFFSET).filter(is_spare);
                Address::new("127.0.0.1", port.unwrap_or(0))
            }
        };
        let model = match values.text(&HTTP_SECURITY_LISTENER) {
            Some(name) => all()
                .find(|each| each.name.eq_ignore_ascii_case(name))
                .ok_or_else(|| values.error(&HTTP_SECURITY_LISTENER, "listeners has none of that name"))?,
            None => own.iter().find(|each| each.security.authenticates()).unwrap_or(first),
        };
        if let Some(odd) = values.list(&HTTP_ALLOWED_HOSTS).find(|host| !is_host_name(host)) {
            return Err(
                values.error(&HTTP_ALLOWED_HOSTS, format!("{odd:?} is not a host name; give no scheme or port"))
            );
        }
        let advertised_url = values.text(&HTTP_ADVERTISED_URL).map(|url| url.trim_end_matches('/').to_owned());
        let malformed =
            || values.error(&HTTP_ADVERTISED_URL, "expected http:// or https://, a host, and at most a port");
        let advertised_host = advertised_url.as_deref().map(|url| host_of(url).ok_or_else(malformed)).transpose()?;
        let known = all().map(|each| each.advertised.host.as_str()).chain([bind.host.as_str()]);
        let hosts = values.list(&HTTP_ALLOWED_HOSTS).chain(known).map(str::to_owned).chain(advertised_host);
        let hosts = hosts.filter(|host| !host.is_empty()).collect();
        let (security, listener_name) = (model.security.clone(), model.name.clone());
        Ok(Some(Self {
            bind,
            is_explicit: values.is_set(&HTTP_LISTENER),
            is_console_local_only: values.get(&HTTP_CONSOLE_LOCAL_ONLY),
            advertised_url,
            allowed_hosts: hosts,
            security,
            listener_name,
        }))
    }
}

fn is_host_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

fn host_of(url: &str) -> Option<String> {
    let authority = url.strip_prefix("http://").or(url.strip_prefix("https://"))?;
    let Address { host, .. } = authority.parse().or_else(|_| format!("{authority}:80").parse()).ok()?;
    (is_host_name(&host) || host.parse::<IpAddr>().is_ok()).then_some(host)
}
