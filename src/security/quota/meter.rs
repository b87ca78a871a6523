//! Token buckets that may go into debt. The time that it takes to pay a debt off is the throttle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_wire::native;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use super::{QuotaEntity, QuotaKind};

/// What `throttle_time_ms` can say.
const MAX_THROTTLE_TIME: Duration = Duration::from_millis(i32::MAX as u64);

/// Clones share one bucket.
#[derive(Clone)]
pub struct QuotaMeter(Arc<Mutex<TokenBucket>>);

struct TokenBucket {
    per_second: f64,
    capacity: f64,
    tokens: f64,
    filled_at: Instant,
}

/// The meters of one broker.
#[derive(Default)]
pub struct QuotaMeters(Mutex<MeterTable>);

#[derive(Default)]
struct MeterTable {
    /// By a digest, since a client id can be long.
    meters: BTreeMap<Vec<u8>, QuotaMeter>,
    prune_at_len: usize,
}

impl QuotaMeters {
    pub fn get(&self, kind: QuotaKind, (entity, per_second): (QuotaEntity, f64), burst: Duration) -> QuotaMeter {
        let (key, table) = (digest(&SHA256, &native::encode(&(kind, entity))), &mut *self.0.lock());
        if table.meters.len() >= table.prune_at_len {
            table.meters.retain(|_, meter| Arc::strong_count(&meter.0) > 1 || !meter.is_full());
            table.prune_at_len = 2 * table.meters.len() + 64;
        }
        let meter = table.meters.entry(key.as_ref().to_vec()).or_insert_with(|| QuotaMeter::new(per_second, burst));
        meter.with_refilled_bucket(|bucket| {
            (bucket.per_second, bucket.capacity) = (per_second, per_second * burst.as_secs_f64())
        });
        meter.clone()
    }
}

impl QuotaMeter {
    pub fn new(per_second: f64, burst: Duration) -> Self {
        let capacity = per_second * burst.as_secs_f64();
        Self(Arc::new(Mutex::new(TokenBucket { per_second, capacity, tokens: capacity, filled_at: Instant::now() })))
    }

    /// Returns the debt.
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

    /// The most that builds up.
    pub fn capacity(&self) -> f64 {
        self.0.lock().capacity
    }

    fn is_full(&self) -> bool {
        self.with_refilled_bucket(|bucket| bucket.tokens >= bucket.capacity)
    }

    fn with_refilled_bucket<T>(&self, work: impl FnOnce(&mut TokenBucket) -> T) -> T {
        let (bucket, now) = (&mut *self.0.lock(), Instant::now());
        let earned = bucket.per_second * (now - std::mem::replace(&mut bucket.filled_at, now)).as_secs_f64();
        bucket.tokens = bucket.capacity.min(bucket.tokens + earned);
        work(bucket)
    }
}
