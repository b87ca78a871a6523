//! What one connection is charged to. A client that is over a quota is answered at once and told how long to wait, and
//! nothing more is read from it for that long (KIP-219).

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use floodmark_security::{Caller, QuotaKind, QuotaMeter, Quotas};
use floodmark_wire::{ApiError, ErrorCode};
use futures_util::FutureExt;
use tokio::time::Instant;

use crate::broker::Broker;

#[derive(Default)]
pub struct ClientQuotaTracker {
    /// `None` in a cluster with no quotas.
    meters: Option<Box<ClientMeters>>,
    /// For the request that is being served.
    throttle_ms: AtomicI32,
    /// Whether the last request was throttled.
    was_last_request_throttled: bool,
}

struct ClientMeters {
    /// The meters were chosen by these two.
    quotas: Quotas,
    client_id: String,
    produced_bytes: Option<QuotaMeter>,
    fetched_bytes: Option<QuotaMeter>,
    request_time: Option<QuotaMeter>,
    mutations: Option<QuotaMeter>,
    /// As in Kafka, the quota on time holds a client back for one window at most.
    max_request_time_throttle: Duration,
}

impl ClientQuotaTracker {
    pub(super) fn begin_request(&mut self, broker: &Broker, caller: &Caller, client_id: &str) {
        self.was_last_request_throttled = std::mem::take(self.throttle_ms.get_mut()) > 0;
        let (image, windows) = (broker.replicas.image(), broker.config.quota_windows);
        let quotas = &image.access.quotas;
        if quotas.count() == 0 {
            self.meters = None;
        } else if self.meters.as_ref().is_none_or(|old| !old.quotas.is_same_as(quotas) || old.client_id != client_id) {
            let meter = |kind, burst| {
                quotas
                    .for_client(kind, caller.principal.name(), client_id)
                    .map(|quota| broker.quota_meters.get(kind, quota, burst))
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

    /// Charges for the time that `work` spends on a thread, and not for its waits. The next request pays.
    pub(super) fn charge_request_time<F: Future>(&self, work: F) -> impl Future<Output = F::Output> {
        let Some(meter) = self.meter(|meters| &meters.request_time) else { return work.left_future() };
        let timed = async move {
            let mut work = pin!(work);
            poll_fn(|context| {
                let (began, progress) = (Instant::now(), work.as_mut().poll(context));
                meter.charge(began.elapsed().as_secs_f64() * 100.0);
                progress
            })
            .await
        };
        Box::pin(timed).right_future()
    }

    pub(super) fn muted_until(&self) -> Option<Instant> {
        let ms = self.throttle_ms();
        (ms > 0).then(|| Instant::now() + Duration::from_millis(ms as u64))
    }

    pub fn throttle_ms(&self) -> i32 {
        self.throttle_ms.load(Relaxed)
    }

    pub fn charge_produced(&self, bytes: usize) {
        self.throttle(self.meter(|meters| &meters.produced_bytes).map(|meter| meter.charge(bytes as f64)));
    }

    pub fn charge_fetched(&self, bytes: usize) {
        self.throttle(self.meter(|meters| &meters.fetched_bytes).map(|meter| meter.charge(bytes as f64)));
    }

    /// The most that a fetch may return. It gets nothing while there is a debt, unless it has just waited its turn.
    pub fn fetch_allowance(&self) -> Option<usize> {
        let Some(meter) = self.meter(|meters| &meters.fetched_bytes) else { return Some(usize::MAX) };
        (self.was_last_request_throttled || meter.throttle_time().is_zero()).then(|| meter.capacity() as usize)
    }

    /// Runs `work`, which creates or deletes `partitions`. A client that `can_be_refused` is, while it is in debt (KIP-599).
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
        let outcome = work.await.inspect_err(|_| meter.refund(partitions as f64));
        self.throttle((!can_be_refused).then(|| meter.throttle_time()));
        outcome
    }

    fn meter(&self, pick: impl FnOnce(&ClientMeters) -> &Option<QuotaMeter>) -> Option<&QuotaMeter> {
        pick(self.meters.as_deref()?).as_ref()
    }

    fn throttle(&self, debt: Option<Duration>) {
        if let Some(debt) = debt {
            self.throttle_ms.fetch_max(debt.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX), Relaxed);
        }
    }
}
