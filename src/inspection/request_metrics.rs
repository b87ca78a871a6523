//! Metrics of Kafka requests: how long each API takes, and which errors its responses carry.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_metrics::{Exposition, Histogram};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::ApiKey;
use parking_lot::Mutex;
use tokio::time::Instant;

/// How many API keys have a histogram. A request with a key outside this range is not timed.
const API_KEY_SLOTS: usize = 128;

/// The request metrics of one broker.
pub struct RequestMetrics {
    /// Indexed by API key.
    durations: [Histogram; API_KEY_SLOTS],
    /// The count for each API key and error code.
    errors: Mutex<BTreeMap<(i16, i16), u64>>,
}

/// Times one request, and records its duration when it is dropped.
pub struct RequestTimer {
    metrics: Arc<RequestMetrics>,
    api_key: i16,
    started_at: Instant,
}

impl Default for RequestMetrics {
    fn default() -> Self {
        Self { durations: std::array::from_fn(|_| Histogram::default()), errors: Mutex::default() }
    }
}

impl RequestMetrics {
    pub fn start_timer(self: &Arc<Self>, api_key: i16) -> RequestTimer {
        RequestTimer { metrics: self.clone(), api_key, started_at: Instant::now() }
    }

    pub fn record_error(&self, api_key: i16, code: i16) {
        *self.errors.lock().entry((api_key, code)).or_default() += 1;
    }

    pub(crate) fn expose(&self, out: &mut Exposition) {
        let api = |key: i16| ApiKey::try_from(key).map_or(key.to_string(), |api| format!("{api:?}"));
        let help =
            "The time from reading a request to having its response, with any wait for replicas, records or members.";
        let mut family = out.histogram("floodmark_request_duration_seconds", help);
        for (key, durations) in (0..).zip(&self.durations).filter(|(_, durations)| !durations.is_empty()) {
            family.add_histogram(&[("api", &api(key))], durations);
        }
        let mut family =
            out.counter("floodmark_request_errors_total", "The error codes in responses. One response can have many.");
        for ((key, code), count) in self.errors.lock().clone() {
            let error = ErrorCode::try_from_code(code).map_or(code.to_string(), |error| format!("{error:?}"));
            family.add(&[("api", &api(key)), ("error", &error)], count);
        }
    }
}

impl Drop for RequestTimer {
    fn drop(&mut self) {
        if let Some(durations) = self.metrics.durations.get(self.api_key as usize) {
            durations.observe(self.started_at.elapsed());
        }
    }
}
