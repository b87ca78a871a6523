//! The longest delay of some kind that this broker has seen lately. A leader uses these to tell a lagging follower from
//! one that is merely as slow as the leader's own disk, or as the other followers.

use std::time::Duration;

use tokio::time::Instant;

/// The length of a measuring window. A delay is remembered for between one and two windows.
const WINDOW: Duration = Duration::from_secs(30);

/// The longest of the delays that were recently observed.
pub struct RecentDelay {
    window_start: Instant,
    longest_in_window: Duration,
    longest_in_previous_window: Duration,
}

impl RecentDelay {
    pub fn new(now: Instant) -> Self {
        Self { window_start: now, longest_in_window: Duration::ZERO, longest_in_previous_window: Duration::ZERO }
    }

    /// Records one delay. Returns the longest that came before it in the current window.
    pub fn observe(&mut self, delay: Duration, now: Instant) -> Duration {
        self.roll_window(now);
        let longest_before = self.longest_in_window;
        self.longest_in_window = longest_before.max(delay);
        longest_before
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
