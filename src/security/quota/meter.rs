//! Measuring usage against a quota, with token buckets that may go into debt. A client is throttled for as long as the
//! bucket takes to repay its debt.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_wire::native;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use super::{QuotaEntity, QuotaKind};

/// The largest value that a response's `throttle_time_ms` can hold.
const MAX_THROTTLE_TIME: Duration = Duration::from_millis(i32::MAX as u64);

/// The token bucket for one quota. Clones share the same bucket.
#[derive(Clone)]
pub struct QuotaMeter(Arc<Mutex<TokenBucket>>);

struct TokenBucket {
    per_second: f64,
    capacity: f64,
    /// Negative while the bucket is in debt.
    tokens: f64,
    filled_at: Instant,
}

/// All of one broker's meters, so that connections with the same quota entity share one.
#[derive(Default)]
pub struct QuotaMeters(Mutex<MeterTable>);

#[derive(Default)]
struct MeterTable {
    /// Keyed by a digest of the quota kind and entity, since a client id can be long.
    meters: BTreeMap<Vec<u8>, QuotaMeter>,
    /// The table size at which unused meters are next removed.
    prune_at_len: usize,
}

impl QuotaMeters {
    /// Returns the meter for a quota, creating it if necessary, and updates it to the given rate.
    pub fn get(&self, kind: QuotaKind, (entity, per_second): (QuotaEntity, f64), burst: Duration) -> QuotaMeter {
        let key = digest(&SHA256, &native::encode(&(kind, entity)));
        let table = &mut *self.0.lock();
        if table.meters.len() >= table.prune_at_len {
            // A full bucket that no connection holds is no different from a new one, so it can be dropped.
            table.meters.retain(|_, meter| Arc::strong_count(&meter.0) > 1 || !meter.is_full());
            table.prune_at_len = 2 * table.meters.len() + 64;
        }
        let meter = table.meters.entry(key.as_ref().to_vec()).or_insert_with(|| QuotaMeter::new(per_second, burst));
        meter.with_refilled_bucket(|bucket| {
            bucket.per_second = per_second;
            bucket.capacity = per_second * burst.as_secs_f64();
        });
        meter.clone()
    }
}

impl QuotaMeter {
    pub fn new(per_second: f64, burst: Duration) -> Self {
        let capacity = per_second * burst.as_secs_f64();
        Self(Arc::new(Mutex::new(TokenBucket { per_second, capacity, tokens: capacity, filled_at: Instant::now() })))
    }

    /// Takes `amount` from the bucket, and returns the time for which the client must be throttled.
    pub fn charge(&self, amount: f64) -> Duration {
        self.with_refilled_bucket(|bucket| {
            bucket.tokens -= amount;
            let seconds = if bucket.tokens < 0.0 { -bucket.tokens / bucket.per_second } else { 0.0 };
            Duration::try_from_secs_f64(seconds).map_or(MAX_THROTTLE_TIME, |debt| debt.min(MAX_THROTTLE_TIME))
        })
    }

    pub fn refund(&self, amount: f64) {
        self.charge(-amount);
    }

    pub fn throttle_time(&self) -> Duration {
        self.charge(0.0)
    }

    /// The most tokens that the bucket can accumulate.
    pub fn capacity(&self) -> f64 {
        self.0.lock().capacity
    }

    fn is_full(&self) -> bool {
        self.with_refilled_bucket(|bucket| bucket.tokens >= bucket.capacity)
    }

    /// Adds the tokens earned since the last refill, and runs `work` on the locked bucket.
    fn with_refilled_bucket<T>(&self, work: impl FnOnce(&mut TokenBucket) -> T) -> T {
        let bucket = &mut *self.0.lock();
        let now = Instant::now();
        let earned = bucket.per_second * (now - bucket.filled_at).as_secs_f64();
        bucket.filled_at = now;
        bucket.tokens = bucket.capacity.min(bucket.tokens + earned);
        work(bucket)
    }
}
