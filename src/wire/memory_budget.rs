//! Memory that many connections share, so that together they cannot take more than a limit.
//!
//! A connection that finds none waits. It does not wait long, because one that has sat on its claim while others waited
//! is closed; nor for ever, because one claim at a time may overdraw.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::watch;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// How long a claim may be held while others wait.
const EVICTION_GRACE_PERIOD: Duration = Duration::from_secs(2);

pub struct MemoryBudget {
    limit: usize,
    usage: Mutex<BudgetUsage>,
    waiter_count: watch::Sender<usize>,
    /// Changes whenever something is given back to a budget that others wait for.
    releases: watch::Sender<()>,
}

#[derive(Default)]
struct BudgetUsage {
    used: usize,
    is_overdrawn: bool,
}

/// A part of a budget, which goes back to it when this is dropped.
pub struct MemoryReservation {
    budget: Arc<MemoryBudget>,
    bytes: usize,
    overdraws: bool,
    held_since: Instant,
}

struct WaiterGuard<'a>(&'a MemoryBudget);

impl MemoryBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        let (waiting, returns) = (watch::Sender::new(0), watch::Sender::new(()));
        Arc::new(Self { limit, usage: Mutex::default(), waiter_count: waiting, releases: returns })
    }

    /// For memory that is in use already, and so cannot wait.
    pub fn reserve_now(self: &Arc<Self>, bytes: usize) -> MemoryReservation {
        self.usage.lock().used += bytes;
        MemoryReservation { budget: self.clone(), bytes, overdraws: false, held_since: Instant::now() }
    }

    pub async fn wait_until_within_limit(&self) {
        self.wait_until(|state| state.used <= self.limit).await;
    }

    async fn wait_until(&self, mut attempt: impl FnMut(&mut BudgetUsage) -> bool) {
        if !attempt(&mut self.usage.lock()) {
            let (_waiting, mut returns) = (WaiterGuard::begin(self), self.releases.subscribe());
            while !attempt(&mut self.usage.lock()) {
                returns.next_change().await;
            }
        }
    }
}

impl MemoryReservation {
    /// Grows to `bytes` only if that leaves half of the budget, for memory that may never be used.
    pub fn grow_if_half_free(&mut self, bytes: usize) -> bool {
        let (mut state, more) = (self.budget.usage.lock(), bytes.saturating_sub(self.bytes));
        let is_plentiful = state.used + more <= self.budget.limit / 2;
        if is_plentiful {
            (state.used, self.bytes) = (state.used + more, self.bytes + more);
        }
        is_plentiful
    }

    /// Nothing is lost if this is cancelled.
    pub async fn grow(&mut self, bytes: usize) {
        let (budget, mut overdraws) = (&self.budget, self.overdraws);
        let (more, began) = (bytes.saturating_sub(self.bytes), Instant::now());
        let attempt = |state: &mut BudgetUsage| {
            let fits = state.used + more <= budget.limit;
            overdraws |= !fits && !std::mem::replace(&mut state.is_overdrawn, true);
            state.used += if fits || overdraws { more } else { 0 };
            fits || overdraws
        };
        budget.wait_until(attempt).await;
        // The wait was not its own fault.
        (self.bytes, self.overdraws, self.held_since) =
            (self.bytes + more, overdraws, self.held_since + began.elapsed());
    }

    /// Ends when it has been held for long, and others are waiting.
    pub async fn wait_until_overdue(&self) {
        sleep_until(self.held_since + EVICTION_GRACE_PERIOD).await;
        self.budget.waiter_count.subscribe().wait_until(|&waiting| waiting > 0).await;
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        let mut state = self.budget.usage.lock();
        state.used -= self.bytes;
        state.is_overdrawn &= !self.overdraws;
        drop(state);
        if *self.budget.waiter_count.borrow() > 0 {
            self.budget.releases.send(());
        }
    }
}

impl<'a> WaiterGuard<'a> {
    fn begin(budget: &'a MemoryBudget) -> Self {
        budget.waiter_count.send_if_modified(|waiting| std::mem::replace(waiting, *waiting + 1) == 0);
        Self(budget)
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.waiter_count.send_if_modified(|waiting| std::mem::replace(waiting, *waiting - 1) == 1);
    }
}
