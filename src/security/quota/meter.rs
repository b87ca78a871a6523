//! Token buckets that may go into debt. The time that it takes to pay a debt off is the throttle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_wire::native;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use super::{Entity, QuotaKind};

/// What `throttle_time_ms` can say.
const LONGEST_DEBT: Duration = Duration::from_millis(i32::MAX as u64);

/// Clones share one bucket.
#[derive(Clone)]
pub struct Meter(Arc<Mutex<Bucket>>);

struct Bucket {
    per_second: f64,
    capacity: f64,
    tokens: f64,
    filled_at: Instant,
}

/// The meters of one broker.
#[derive(Default)]
pub struct Meters(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// By a digest, since a client id can be long.
    meters: BTreeMap<Vec<u8>, Meter>,
    sweep_at: usize,
}

impl Meters {
    pub fn get(&self, kind: QuotaKind, (entity, per_second): (Entity, f64), burst: Duration) -> Meter {
        let (key, table) = (digest(&SHA256, &native::encode(&(kind, entity))), &mut *self.0.lock());
        if table.meters.len() >= table.sweep_at {
            table.meters.retain(|_, meter| Arc::strong_count(&meter.0) > 1 || !meter.is_as_new());
            table.sweep_at = 2 * table.meters.len() + 64;
        }
        let meter = table.meters.entry(key.as_ref().to_vec()).or_insert_with(|| Meter::new(per_second, burst));
        meter.with(|bucket| (bucket.per_second, bucket.capacity) = (per_second, per_second * burst.as_secs_f64()));
        meter.clone()
    }
}

impl Meter {
    pub fn new(per_second: f64, burst: Duration) -> Self {
        let capacity = per_second * burst.as_secs_f64();
        Self(Arc::new(Mutex::new(Bucket { per_second, capacity, tokens: capacity, filled_at: Instant::now() })))
    }

    /// Returns the debt.
    pub fn charge(&self, amount: f64) -> Duration {
        self.with(|bucket| {
            bucket.tokens -= amount;
            let seconds = if bucket.tokens < 0.0 { -bucket.tokens / bucket.per_second } else { 0.0 };
            Duration::try_from_secs_f64(seconds).map_or(LONGEST_DEBT, |debt| debt.min(LONGEST_DEBT))
        })
    }

    pub fn refund(&self, amount: f64) {
        self.charge(-amount);
    }

    pub fn debt(&self) -> Duration {
        self.charge(0.0)
    }

    /// The most that builds up.
    pub fn capacity(&self) -> f64 {
        self.0.lock().capacity
    }

    fn is_as_new(&self) -> bool {
        self.with(|bucket| bucket.tokens >= bucket.capacity)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Bucket) -> T) -> T {
        let (bucket, now) = (&mut *self.0.lock(), Instant::now());
        let earned = bucket.per_second * (now - std::mem::replace(&mut bucket.filled_at, now)).as_secs_f64();
        bucket.tokens = bucket.capacity.min(bucket.tokens + earned);
        work(bucket)
    }
}
