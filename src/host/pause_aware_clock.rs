//! A clock for failure detection, which leaves out the time for which this process was itself paused.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// The most pauses that are remembered. Time before a forgotten pause is no longer counted.
const MAX_REMEMBERED_PAUSES: usize = 64;

/// Measures how long a peer has been silent, counting only the time for which the observer was running.
///
/// An observer that was paused or starved of CPU could not hear from anyone, and must not suspect its peers for that.
/// The observer calls [`Self::tick`] regularly, and a long gap between two ticks counts as a pause.
#[derive(Clone, Debug)]
pub struct PauseAwareClock {
    pause_threshold: Duration,
    /// Time before this instant is not counted.
    observing_since: Instant,
    last_tick: Instant,
    /// The gaps between ticks that exceeded the threshold, oldest first.
    pauses: VecDeque<Range<Instant>>,
}

impl PauseAwareClock {
    /// Creates a clock that treats a gap of more than `pause_threshold` between two ticks as a pause.
    pub fn new(pause_threshold: Duration, now: Instant) -> Self {
        Self { pause_threshold, observing_since: now, last_tick: now, pauses: VecDeque::new() }
    }

    /// Records that the observer is running at `now`.
    pub fn tick(&mut self, now: Instant) {
        if now - self.last_tick > self.pause_threshold {
            self.pauses.push_back(self.last_tick..now);
        }
        if self.pauses.len() > MAX_REMEMBERED_PAUSES {
            self.observing_since = self.pauses.pop_front().map_or(self.observing_since, |oldest| oldest.end);
        }
        self.last_tick = now;
    }

    /// Discards all time observed so far. An observer calls this when it suspects that it was the one that was
    /// isolated.
    pub fn reset(&mut self, now: Instant) {
        *self = Self::new(self.pause_threshold, now);
    }

    /// Returns the time from `event` to the last tick, minus the pauses in between.
    pub fn observed_time_since(&self, event: Instant) -> Duration {
        let start = event.max(self.observing_since);
        let pauses_since_start = self.pauses.iter().rev().take_while(|pause| pause.end > start);
        let paused: Duration = pauses_since_start.map(|pause| pause.end - pause.start.max(start)).sum();
        (self.last_tick - start).saturating_sub(paused)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_are_left_out_and_the_time_between_them_still_counts() {
        let start = Instant::now();
        let mut clock = PauseAwareClock::new(Duration::from_secs(1), start);
        for second in [1, 11, 12, 13, 23, 24] {
            clock.tick(start + Duration::from_secs(second));
        }
        assert_eq!(
            [0, 5, 13, 30].map(|second| clock.observed_time_since(start + Duration::from_secs(second)).as_secs()),
            [4, 3, 1, 0]
        );
    }
}
