//! Tracking how long writes have recently waited for a flush on this broker. A leader uses this to tell a lagging
//! follower from one whose disk is merely as slow as its own.

use std::time::Duration;

use tokio::time::Instant;

/// The length of a measuring window. A delay is remembered for between one and two windows.
const WINDOW: Duration = Duration::from_secs(30);
/// A delay of at least this length is logged, at most once in each window.
const SLOW_FLUSH: Duration = Duration::from_secs(1);

/// The longest recent time from when a write needed a flush until that flush ended, queueing included.
pub struct FlushDelay {
    window_start: Instant,
    longest_in_window: Duration,
    longest_in_previous_window: Duration,
}

impl FlushDelay {
    pub fn new(now: Instant) -> Self {
        Self { window_start: now, longest_in_window: Duration::ZERO, longest_in_previous_window: Duration::ZERO }
    }

    /// Records one delay. Returns whether it is the first slow flush of its window, and so should be logged.
    pub fn observe(&mut self, delay: Duration, now: Instant) -> bool {
        self.roll_window(now);
        let is_first_slow = delay >= SLOW_FLUSH && self.longest_in_window < SLOW_FLUSH;
        self.longest_in_window = self.longest_in_window.max(delay);
        is_first_slow
    }

    pub fn longest(&mut self, now: Instant) -> Duration {
        self.roll_window(now);
        self.longest_in_window.max(self.longest_in_previous_window)
    }

    fn roll_window(&mut self, now: Instant) {
        let age = now - self.window_start;
        if age >= WINDOW {
            self.longest_in_previous_window = if age < 2 * WINDOW { self.longest_in_window } else { Duration::ZERO };
            self.longest_in_window = Duration::ZERO;
            self.window_start = now;
        }
    }
}
