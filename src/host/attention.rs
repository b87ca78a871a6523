//! Measuring silence only while someone was listening.

use std::time::Duration;

use tokio::time::Instant;

/// An observer that was itself paused or starved heard nobody, and must not blame anyone for that.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    longest_gap: Duration,
    last_tick: Instant,
    unbroken_since: Instant,
}

impl Attention {
    /// Two ticks that are more than `longest_gap` apart show that the observer was away.
    pub fn new(longest_gap: Duration, now: Instant) -> Self {
        Self { longest_gap, last_tick: now, unbroken_since: now }
    }

    pub fn tick(&mut self, now: Instant) {
        if now - self.last_tick > self.longest_gap {
            self.unbroken_since = now;
        }
        self.last_tick = now;
    }

    /// The time from `event` to the last tick, leaving out all that came before the observer was last away.
    pub fn since(&self, event: Instant) -> Duration {
        self.last_tick - event.max(self.unbroken_since)
    }
}
