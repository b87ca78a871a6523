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
const GRACE: Duration = Duration::from_secs(2);

pub struct Budget {
    limit: usize,
    state: Mutex<State>,
    waiting: watch::Sender<usize>,
    /// Changes whenever something is given back to a budget that others wait for.
    returns: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    used: usize,
    is_overdrawn: bool,
}

/// A part of a budget, which goes back to it when this is dropped.
pub struct Claim {
    budget: Arc<Budget>,
    bytes: usize,
    overdraws: bool,
    since: Instant,
}

struct Waiting<'a>(&'a Budget);

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let (waiting, returns) = (watch::Sender::new(0), watch::Sender::new(()));
        Arc::new(Self { limit, state: Mutex::default(), waiting, returns })
    }

    /// For memory that is in use already, and so cannot wait.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Claim {
        self.state.lock().used += bytes;
        Claim { budget: self.clone(), bytes, overdraws: false, since: Instant::now() }
    }

    pub async fn until_within_limit(&self) {
        self.until(|state| state.used <= self.limit).await;
    }

    async fn until(&self, mut attempt: impl FnMut(&mut State) -> bool) {
        if !attempt(&mut self.state.lock()) {
            let (_waiting, mut returns) = (Waiting::begin(self), self.returns.subscribe());
            while !attempt(&mut self.state.lock()) {
                returns.next_change().await;
            }
        }
    }
}

impl Claim {
    /// Grows to `bytes` only if that leaves half of the budget, for memory that may never be used.
    pub fn grow_if_plentiful(&mut self, bytes: usize) -> bool {
        let (mut state, more) = (self.budget.state.lock(), bytes.saturating_sub(self.bytes));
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
        let attempt = |state: &mut State| {
            let fits = state.used + more <= budget.limit;
            overdraws |= !fits && !std::mem::replace(&mut state.is_overdrawn, true);
            state.used += if fits || overdraws { more } else { 0 };
            fits || overdraws
        };
        budget.until(attempt).await;
        // The wait was not its own fault.
        (self.bytes, self.overdraws, self.since) = (self.bytes + more, overdraws, self.since + began.elapsed());
    }

    /// Ends when it has been held for long, and others are waiting.
    pub async fn overdue(&self) {
        sleep_until(self.since + GRACE).await;
        self.budget.waiting.subscribe().wait_until(|&waiting| waiting > 0).await;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.budget.state.lock();
        state.used -= self.bytes;
        state.is_overdrawn &= !self.overdraws;
        drop(state);
        if *self.budget.waiting.borrow() > 0 {
            self.budget.returns.send(());
        }
    }
}

impl<'a> Waiting<'a> {
    fn begin(budget: &'a Budget) -> Self {
        budget.waiting.send_if_modified(|waiting| std::mem::replace(waiting, *waiting + 1) == 0);
        Self(budget)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.send_if_modified(|waiting| std::mem::replace(waiting, *waiting - 1) == 1);
    }
}
