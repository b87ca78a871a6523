//! A memory limit that many connections share (`queued.max.request.bytes`).
//!
//! A connection that finds the budget used up waits. Two rules keep the wait short. A connection that holds its
//! reservation for too long while others wait is closed. And one reservation at a time may overdraw the budget, so that
//! partly read requests cannot deadlock each other.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::watch;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// How long a reservation may be held before its connection can be evicted in favour of waiting ones.
const EVICTION_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// A number of bytes that connections reserve from and release to.
pub struct MemoryBudget {
    limit: usize,
    usage: Mutex<BudgetUsage>,
    waiter_count: watch::Sender<usize>,
    /// Signals waiters whenever a reservation is released.
    releases: watch::Sender<()>,
}

#[derive(Default)]
struct BudgetUsage {
    used: usize,
    /// Whether some reservation is currently the one that may exceed the limit.
    is_overdrawn: bool,
}

/// Bytes reserved from a [`MemoryBudget`], which are released when this is dropped.
pub struct MemoryReservation {
    budget: Arc<MemoryBudget>,
    bytes: usize,
    /// Whether this is the one reservation that may exceed the limit.
    overdraws: bool,
    held_since: Instant,
}

/// Counts its owner in [`MemoryBudget::waiter_count`] until it is dropped.
struct WaiterGuard<'a>(&'a MemoryBudget);

impl MemoryBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            usage: Mutex::default(),
            waiter_count: watch::Sender::new(0),
            releases: watch::Sender::new(()),
        })
    }

    /// Reserves `bytes` at once, even beyond the limit. Use this for memory that is already allocated.
    pub fn reserve_now(self: &Arc<Self>, bytes: usize) -> MemoryReservation {
        self.usage.lock().used += bytes;
        MemoryReservation { budget: self.clone(), bytes, overdraws: false, held_since: Instant::now() }
    }

    pub async fn wait_until_within_limit(&self) {
        self.wait_until(|usage| usage.used <= self.limit).await;
    }

    /// Runs `attempt` under the lock, and again after each release, until it returns true.
    async fn wait_until(&self, mut attempt: impl FnMut(&mut BudgetUsage) -> bool) {
        if !attempt(&mut self.usage.lock()) {
            let _waiter = WaiterGuard::begin(self);
            let mut releases = self.releases.subscribe();
            while !attempt(&mut self.usage.lock()) {
                releases.next_change().await;
            }
        }
    }
}

impl MemoryReservation {
    /// Grows the reservation to `bytes`, but only if half of the budget then stays free. Use this for memory that may
    /// never be needed. Returns whether it grew.
    pub fn grow_if_half_free(&mut self, bytes: usize) -> bool {
        let mut usage = self.budget.usage.lock();
        let extra_bytes = bytes.saturating_sub(self.bytes);
        let leaves_half_free = usage.used + extra_bytes <= self.budget.limit / 2;
        if leaves_half_free {
            usage.used += extra_bytes;
            self.bytes += extra_bytes;
        }
        leaves_half_free
    }

    /// Grows the reservation to `bytes`, waiting until they fit or this reservation may overdraw. This is cancel-safe.
    pub async fn grow(&mut self, bytes: usize) {
        let budget = &self.budget;
        let mut overdraws = self.overdraws;
        let extra_bytes = bytes.saturating_sub(self.bytes);
        let wait_started_at = Instant::now();
        let try_reserve = |usage: &mut BudgetUsage| {
            let fits = usage.used + extra_bytes <= budget.limit;
            if !fits && !usage.is_overdrawn {
                usage.is_overdrawn = true;
                overdraws = true;
            }
            let is_granted = fits || overdraws;
            if is_granted {
                usage.used += extra_bytes;
            }
            is_granted
        };
        budget.wait_until(try_reserve).await;
        self.bytes += extra_bytes;
        self.overdraws = overdraws;
        // Time spent waiting for memory does not count towards eviction.
        self.held_since += wait_started_at.elapsed();
    }

    /// Waits until this reservation has been held for the grace period and another connection is waiting for memory.
    pub async fn wait_until_overdue(&self) {
        sleep_until(self.held_since + EVICTION_GRACE_PERIOD).await;
        self.budget.waiter_count.subscribe().wait_until(|&waiting| waiting > 0).await;
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        let mut usage = self.budget.usage.lock();
        usage.used -= self.bytes;
        if self.overdraws {
            usage.is_overdrawn = false;
        }
        drop(usage);
        if *self.budget.waiter_count.borrow() > 0 {
            self.budget.releases.send(());
        }
    }
}

impl<'a> WaiterGuard<'a> {
    fn begin(budget: &'a MemoryBudget) -> Self {
        // Receivers care only whether the count is zero, so wake them only when that changes.
        budget.waiter_count.send_if_modified(|count| {
            *count += 1;
            *count == 1
        });
        Self(budget)
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.waiter_count.send_if_modified(|count| {
            *count -= 1;
            *count == 0
        });
    }
}
