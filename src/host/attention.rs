//! Measuring silence only while someone was listening.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

/// Nothing that came before the oldest of this many absences counts.
const REMEMBERED_ABSENCES: usize = 64;

/// An observer that was itself paused or starved heard nobody, and must not blame anyone for that.
#[derive(Clone, Debug)]
pub struct Attention {
    longest_gap: Duration,
    since: Instant,
    last_tick: Instant,
    /// Oldest first.
    absences: VecDeque<Range<Instant>>,
}

impl Attention {
    /// Two ticks that are more than `longest_gap` apart show that the observer was away.
    pub fn new(longest_gap: Duration, now: Instant) -> Self {
        Self { longest_gap, since: now, last_tick: now, absences: VecDeque::new() }
    }

    pub fn tick(&mut self, now: Instant) {
        if now - self.last_tick > self.longest_gap {
            self.absences.push_back(self.last_tick..now);
        }
        if self.absences.len() > REMEMBERED_ABSENCES {
            self.since = self.absences.pop_front().map_or(self.since, |oldest| oldest.end);
        }
        self.last_tick = now;
    }

    /// For an observer that has reason to think that it was the one who could not hear.
    pub fn start_over(&mut self, now: Instant) {
        *self = Self::new(self.longest_gap, now);
    }

    /// The time from `event` to the last tick for which the observer was there.
    pub fn since(&self, event: Instant) -> Duration {
        let start = event.max(self.since);
        let later = self.absences.iter().rev().take_while(|absence| absence.end > start);
        (self.last_tick - start).saturating_sub(later.map(|absence| absence.end - absence.start.max(start)).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_absences_are_left_out_and_erase_nothing() {
        let start = Instant::now();
        let mut attention = Attention::new(Duration::from_secs(1), start);
        [1, 11, 12, 13, 23, 24].into_iter().for_each(|second| attention.tick(start + Duration::from_secs(second)));
        assert_eq!(
            [0, 5, 13, 30].map(|second| attention.since(start + Duration::from_secs(second)).as_secs()),
            [4, 3, 1, 0]
        );
    }
}
