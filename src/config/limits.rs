//! The limits on connections, and the windows of quotas, typed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::table::*;
use crate::{ConfigError, ConfigValues};

/// The limits on client connections, and on the memory that their requests take.
#[derive(Clone, Debug, PartialEq)]
pub struct ConnectionLimits {
    pub max_connections: usize,
    pub max_per_address: usize,
    /// Replacements for `max_per_address`, by host name or IP address.
    pub host_overrides: BTreeMap<String, usize>,
    /// The limit on new connections per second, if there is one.
    pub max_per_second: Option<u32>,
    /// The period over which that rate is measured.
    pub rate_window: Duration,
    pub max_idle: Duration,
    pub max_request_bytes: usize,
    /// The memory budget for requests (`queued.max.request.bytes`).
    pub max_buffered_bytes: usize,
}

/// The periods over which unused quota accumulates, and so how large a burst a client may send.
#[derive(Clone, Copy, Debug)]
pub struct QuotaWindows {
    /// The length of one quota window.
    pub single_window: Duration,
    /// The accumulation period for quotas on bytes and request time.
    pub burst: Duration,
    /// The accumulation period for `controller_mutation_rate`.
    pub mutation_burst: Duration,
}

impl ConnectionLimits {
    pub(crate) fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        let parse_override = |item: &str| {
            let parsed = item.rsplit_once(':').and_then(|(host, count)| {
                Some((host.trim().trim_matches(['[', ']']).to_owned(), count.trim().parse().ok()?))
            });
            parsed.ok_or_else(|| values.error(&MAX_CONNECTIONS_OVERRIDES, format!("{item:?} is not HOST:COUNT")))
        };
        let buffered = usize::try_from(values.get::<i64>(&QUEUED_MAX_REQUEST_BYTES)).ok().filter(|&bytes| bytes > 0);
        Ok(Self {
            max_connections: values.get(&MAX_CONNECTIONS),
            max_per_address: values.get(&MAX_CONNECTIONS_PER_IP),
            host_overrides: values.list(&MAX_CONNECTIONS_OVERRIDES).map(parse_override).collect::<Result<_, _>>()?,
            max_per_second: values.get_if_set(&MAX_CONNECTION_RATE),
            rate_window: QuotaWindows::read(values).single_window,
            max_idle: values.millis(&CONNECTIONS_MAX_IDLE_MS),
            max_request_bytes: values.get(&SOCKET_REQUEST_MAX_BYTES),
            max_buffered_bytes: buffered.unwrap_or(usize::MAX / 2),
        })
    }
}

impl QuotaWindows {
    pub(crate) fn read(values: &ConfigValues) -> Self {
        let windows = |count: u64, window_size| Duration::from_secs(count.max(1) * values.get::<u64>(window_size));
        Self {
            single_window: windows(1, &QUOTA_WINDOW_SECONDS),
            burst: windows(values.get::<u64>(&QUOTA_WINDOWS) - 1, &QUOTA_WINDOW_SECONDS),
            mutation_burst: windows(values.get(&MUTATION_WINDOWS), &MUTATION_WINDOW_SECONDS),
        }
    }
}
