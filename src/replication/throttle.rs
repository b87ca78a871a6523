//! Holding the copying for replicas outside the ISR to a rate (KIP-73).
//!
//! The leader enforces both its own rate and its follower's, which that divides among its leaders. So what is sent is
//! paid for before anything more is read, however many partitions are waiting.

use std::time::Duration;

use floodmark_config::Rates;
use tokio::time::Instant;

use crate::replicas::Shared;

/// How much of a second's worth is sent at a time, and may be saved up.
const PORTIONS_A_SECOND: u64 = 10;

/// A debt in bytes, and not in time, so that a new rate applies to what is already owed.
#[derive(Default)]
pub struct Pace {
    owed: f64,
    as_of: Option<Instant>,
}

/// One broker's.
#[derive(Default)]
pub struct Throttles {
    pub rates: Rates,
    /// How many leaders its throttled followers are catching up from.
    pub sources: usize,
    leading: Pace,
}

/// Which of the two lists of a topic name the ends of one transfer.
#[derive(Clone, Copy, Default)]
pub struct Throttled {
    pub leader: bool,
    pub follower: bool,
}

/// What lets records through to one follower.
pub struct Gate<'a> {
    shared: &'a Shared,
    pub follower_rate: Option<u64>,
    following: Pace,
}

impl Pace {
    /// The bytes that may go now, or how long to wait.
    pub fn allowance(&mut self, rate: u64, now: Instant) -> Result<usize, Duration> {
        let (per_second, portion) = (rate.max(1) as f64, (rate / PORTIONS_A_SECOND).max(1));
        let elapsed = self.as_of.replace(now).map_or(Duration::ZERO, |then| now - then);
        self.owed = (self.owed - per_second * elapsed.as_secs_f64()).max(-(portion as f64));
        match self.owed > 0.0 {
            true => Err(Duration::from_secs_f64((self.owed / per_second).clamp(0.001, 0.25))),
            false => Ok(portion.try_into().unwrap_or(usize::MAX)),
        }
    }

    pub fn charge(&mut self, bytes: usize) {
        self.owed += bytes as f64;
    }
}

impl Throttles {
    /// What each of its leaders may send.
    pub fn follower_share(&self) -> Option<u64> {
        self.rates.follower.map(|rate| rate / self.sources.max(1) as u64)
    }
}

impl<'a> Gate<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, follower_rate: None, following: Pace::default() }
    }

    /// The same as [`Pace::allowance`], by every rate that applies.
    pub fn allowance(&mut self, throttled: Throttled) -> Result<usize, Duration> {
        let mut bytes = usize::MAX;
        self.for_each_pace(throttled, |pace, rate| {
            pace.allowance(rate, Instant::now()).map(|most| bytes = bytes.min(most))
        })?;
        Ok(bytes)
    }

    pub fn charge(&mut self, throttled: Throttled, bytes: usize) {
        let _ = self.for_each_pace(throttled, |pace, _| {
            pace.charge(bytes);
            Ok(())
        });
    }

    fn for_each_pace(
        &mut self,
        throttled: Throttled,
        mut act: impl FnMut(&mut Pace, u64) -> Result<(), Duration>,
    ) -> Result<(), Duration> {
        if throttled.leader {
            let Throttles { rates, leading, .. } = &mut *self.shared.throttles.lock();
            rates.leader.map_or(Ok(()), |rate| act(leading, rate))?;
        }
        self.follower_rate.filter(|_| throttled.follower).map_or(Ok(()), |rate| act(&mut self.following, rate))
    }
}
