//! Measuring silence only while someone was listening.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// Nothing that came before the oldest of this many absences counts.
const MAX_REMEMBERED_PAUSES: usize = 64;

/// An observer that was itself paused or starved heard nobody, and must not blame anyone for that.
#[derive(Clone, Debug)]
pub struct PauseAwareClock {
    pause_threshold: Duration,
    observing_since: Instant,
    last_tick: Instant,
    /// Oldest first.
    pauses: VecDeque<Range<Instant>>,
}

impl PauseAwareClock {
    /// Two ticks that are more than `longest_gap` apart show that the observer was away.
    pub fn new(longest_gap: Duration, now: Instant) -> Self {
        Self { pause_threshold: longest_gap, observing_since: now, last_tick: now, pauses: VecDeque::new() }
    }

    pub fn tick(&mut self, now: Instant) {
        if now - self.last_tick > self.pause_threshold {
            self.pauses.push_back(self.last_tick..now);
        }
        if self.pauses.len() > MAX_REMEMBERED_PAUSES {
            self.observing_since = self.pauses.pop_front().map_or(self.observing_since, |oldest| oldest.end);
        }
        self.last_tick = now;
    }

    /// For an observer that has reason to think that it was the one who could not hear.
    pub fn reset(&mut self, now: Instant) {
        *self = Self::new(self.pause_threshold, now);
    }

    /// The time from `event` to the last tick for which the observer was there.
    pub fn observed_time_since(&self, event: Instant) -> Duration {
        let start = event.max(self.observing_since);
        let later = self.pauses.iter().rev().take_while(|absence| absence.end > start);
        (self.last_tick - start).saturating_sub(later.map(|absence| absence.end - absence.start.max(start)).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_are_left_out_and_the_time_between_them_still_counts() {
        let start = Instant::now();
        let mut attention = PauseAwareClock::new(Duration::from_secs(1), start);
        [1, 11, 12, 13, 23, 24].into_iter().for_each(|second| attention.tick(start + Duration::from_secs(second)));
        assert_eq!(
            [0, 5, 13, 30].map(|second| attention.observed_time_since(start + Duration::from_secs(second)).as_secs()),
            [4, 3, 1, 0]
        );
    }
}
