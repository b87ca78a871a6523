//! What a client has cost the broker, in total and lately.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

const SLOT: Duration = Duration::from_secs(2);
/// A rate is the average over the current slot and the five before it.
const SLOT_COUNT: u64 = 6;

/// Amounts, or amounts per second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub requests: f64,
    pub bytes_in: f64,
    pub bytes_out: f64,
    /// Error codes in responses. One response can have many.
    pub errors: f64,
    pub throttled_seconds: f64,
}

/// No timer takes samples. Usage is added to the slot of time in which it happens, so an idle meter costs nothing.
/// Every time is the broker's uptime.
pub(super) struct UsageMeter {
    pub total: Usage,
    created_at: Duration,
    newest_slot: u64,
    /// Indexed by a slot's number modulo [`SLOT_COUNT`].
    slots: [Usage; SLOT_COUNT as usize],
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
        self.errors += other.errors;
        self.throttled_seconds += other.throttled_seconds;
    }
}

impl UsageMeter {
    pub fn new(now: Duration) -> Self {
        Self { total: Usage::default(), created_at: now, newest_slot: slot_at(now), slots: Default::default() }
    }

    pub fn add(&mut self, usage: Usage, now: Duration) {
        let slot = slot_at(now).max(self.newest_slot);
        for passed in (self.newest_slot + 1..=slot).take(SLOT_COUNT as usize) {
            self.slots[(passed % SLOT_COUNT) as usize] = Usage::default();
        }
        self.newest_slot = slot;
        self.slots[(slot % SLOT_COUNT) as usize] += usage;
        self.total += usage;
    }

    /// The usage per second, over the last ten seconds or so.
    pub fn rate(&self, now: Duration) -> Usage {
        let first_slot = slot_at(now).max(self.newest_slot).saturating_sub(SLOT_COUNT - 1);
        let mut sum = Usage::default();
        for slot in first_slot..=self.newest_slot {
            sum += self.slots[(slot % SLOT_COUNT) as usize];
        }
        let since = Duration::from_secs(first_slot * SLOT.as_secs()).max(self.created_at);
        // Without this floor, the first request of a new client would look like a flood.
        let seconds = now.saturating_sub(since).max(SLOT).as_secs_f64();
        Usage {
            requests: sum.requests / seconds,
            bytes_in: sum.bytes_in / seconds,
            bytes_out: sum.bytes_out / seconds,
            errors: sum.errors / seconds,
            throttled_seconds: sum.throttled_seconds / seconds,
        }
    }

    pub fn idle_for(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_secs((self.newest_slot + 1) * SLOT.as_secs()))
    }
}

fn slot_at(now: Duration) -> u64 {
    now.as_secs() / SLOT.as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_is_exact_from_the_start_and_falls_to_zero_when_it_ends() {
        let at = |tenths: u64| Duration::from_millis(100 * tenths);
        let mut meter = UsageMeter::new(at(1000));
        for tenths in 1000..1300 {
            meter.add(Usage { requests: 1.0, ..Usage::default() }, at(tenths));
            let rate = meter.rate(at(tenths + 1)).requests;
            assert!(tenths < 1020 || (rate - 10.0).abs() < 1e-9, "{rate} at {tenths}");
        }
        assert_eq!([1350, 1400].map(|tenths| meter.rate(at(tenths)).requests.round()), [5.0, 0.0]);
        meter.add(Usage { requests: 10.0, ..Usage::default() }, at(9000));
        assert_eq!((meter.rate(at(9000)).requests, meter.total.requests), (1.0, 310.0));
    }
}
