//! Charges one connection's requests to its client's quotas. A client that is over a quota gets its response at once,
//! with a throttle time, and nothing more is read from it for that long (KIP-219).

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use floodmark_security::{Caller, QuotaKind, QuotaMeter, Quotas};
use floodmark_wire::{ApiError, ErrorCode};
use futures_util::FutureExt;
use tokio::time::Instant;

use crate::server::Server;

/// The quota meters that apply to one connection, and the throttle time of its current request.
#[derive(Default)]
pub struct ClientQuotaTracker {
    /// `None` in a cluster with no quotas.
    meters: Option<Box<ClientMeters>>,
    /// The throttle time of the request that is being served: the longest that any of its quotas demands.
    throttle_ms: AtomicI32,
    was_last_request_throttled: bool,
}

/// The meters for one principal and client id. A meter is `None` if no quota of its kind applies.
struct ClientMeters {
    /// The quotas that the meters were chosen from. They are chosen again if this or `client_id` changes.
    quotas: Quotas,
    client_id: String,
    produced_bytes: Option<QuotaMeter>,
    fetched_bytes: Option<QuotaMeter>,
    request_time: Option<QuotaMeter>,
    mutations: Option<QuotaMeter>,
    /// As in Kafka, the request time quota throttles a client for one window at most.
    max_request_time_throttle: Duration,
}

impl ClientQuotaTracker {
    /// Starts a new request: resets the throttle time, updates the meters, and throttles for the time that earlier
    /// requests used.
    pub(super) fn begin_request(&mut self, server: &Server, caller: &Caller, client_id: &str) {
        self.was_last_request_throttled = std::mem::take(self.throttle_ms.get_mut()) > 0;
        let image = server.image();
        let windows = server.config.quota_windows;
        let quotas = &image.access.quotas;
        if quotas.count() == 0 {
            self.meters = None;
        } else if self.meters.as_ref().is_none_or(|old| !old.quotas.is_same_as(quotas) || old.client_id != client_id) {
            let meter = |kind, burst| {
                quotas
                    .for_client(kind, caller.principal.name(), client_id)
                    .map(|quota| server.quota_meters.get(kind, quota, burst))
            };
            self.meters = Some(Box::new(ClientMeters {
                quotas: quotas.clone(),
                client_id: client_id.to_owned(),
                produced_bytes: meter(QuotaKind::ProducedBytes, windows.burst),
                fetched_bytes: meter(QuotaKind::FetchedBytes, windows.burst),
                request_time: meter(QuotaKind::RequestTime, windows.burst),
                mutations: meter(QuotaKind::Mutations, windows.mutation_burst),
                max_request_time_throttle: windows.single_window,
            }));
        }
        if let Some(meters) = &self.meters {
            self.throttle(
                meters.request_time.as_ref().map(|time| time.throttle_time().min(meters.max_request_time_throttle)),
            );
        }
    }

    /// Runs `work`, and charges the time that it spends on a thread, but not the time that it waits. The charge
    /// throttles the next request.
    pub(super) fn charge_request_time<F: Future>(&self, work: F) -> impl Future<Output = F::Output> {
        let Some(meter) = self.meter(|meters| &meters.request_time) else { return work.left_future() };
        let timed = async move {
            let mut work = pin!(work);
            poll_fn(|context| {
                let started_at = Instant::now();
                let progress = work.as_mut().poll(context);
                // The quota is in percent of one thread.
                meter.charge(started_at.elapsed().as_secs_f64() * 100.0);
                progress
            })
            .await
        };
        Box::pin(timed).right_future()
    }

    /// The time until which the connection must not be read, if the current request is throttled.
    pub(super) fn muted_until(&self) -> Option<Instant> {
        let ms = self.throttle_ms();
        (ms > 0).then(|| Instant::now() + Duration::from_millis(ms as u64))
    }

    pub fn throttle_ms(&self) -> i32 {
        self.throttle_ms.load(Relaxed)
    }

    pub fn throttle_seconds(&self) -> f64 {
        f64::from(self.throttle_ms()) / 1000.0
    }

    pub fn charge_produced(&self, bytes: usize) {
        self.throttle(self.meter(|meters| &meters.produced_bytes).map(|meter| meter.charge(bytes as f64)));
    }

    pub fn charge_fetched(&self, bytes: usize) {
        self.throttle(self.meter(|meters| &meters.fetched_bytes).map(|meter| meter.charge(bytes as f64)));
    }

    /// The most bytes that a fetch may return. `None` means an empty response, because the client is over its quota. A
    /// client that has just waited out a throttle always gets data.
    pub fn fetch_allowance(&self) -> Option<usize> {
        let Some(meter) = self.meter(|meters| &meters.fetched_bytes) else { return Some(usize::MAX) };
        (self.was_last_request_throttled || meter.throttle_time().is_zero()).then(|| meter.capacity() as usize)
    }

    /// Runs `work`, which creates or deletes `partitions` partitions, and charges them to the mutation quota (KIP-599).
    /// A client that is over the quota is refused if `can_be_refused`, and otherwise served and throttled.
    pub async fn charge_mutations<T>(
        &self,
        partitions: usize,
        can_be_refused: bool,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let Some(meter) = self.meter(|meters| &meters.mutations).filter(|_| partitions > 0) else { return work.await };
        if can_be_refused && !meter.throttle_time().is_zero() {
            self.throttle(Some(meter.throttle_time()));
            return Err(ApiError::new(
                ErrorCode::ThrottlingQuotaExceeded,
                "This client is over its controller_mutation_rate.",
            ));
        }
        meter.charge(partitions as f64);
        let outcome = work.await;
        if outcome.is_err() {
            meter.refund(partitions as f64);
        }
        if !can_be_refused {
            self.throttle(Some(meter.throttle_time()));
        }
        outcome
    }

    fn meter(&self, pick: impl FnOnce(&ClientMeters) -> &Option<QuotaMeter>) -> Option<&QuotaMeter> {
        pick(self.meters.as_deref()?).as_ref()
    }

    /// Raises the current request's throttle time to at least `delay`.
    fn throttle(&self, delay: Option<Duration>) {
        if let Some(delay) = delay {
            self.throttle_ms.fetch_max(delay.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX), Relaxed);
        }
    }
}
