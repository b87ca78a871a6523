//! Holding the copying for replicas outside the ISR to a rate (KIP-73).
//!
//! The leader enforces both its own rate and its follower's, which that divides among its leaders. So what is sent is
//! paid for before anything more is read, however many partitions are waiting.

use std::time::Duration;

use floodmark_config::ThrottleRates;
use tokio::time::Instant;

use crate::replicas::ReplicaContext;

/// How much of a second's worth is sent at a time, and may be saved up.
const PORTIONS_PER_SECOND: u64 = 10;

/// A debt in bytes, and not in time, so that a new rate applies to what is already owed.
#[derive(Default)]
pub struct RateLimiter {
    owed_bytes: f64,
    updated_at: Option<Instant>,
}

/// One broker's.
#[derive(Default)]
pub struct BrokerThrottles {
    pub rates: ThrottleRates,
    /// How many leaders its throttled followers are catching up from.
    pub throttled_leader_count: usize,
    leader_limiter: RateLimiter,
}

/// Which of the two lists of a topic name the ends of one transfer.
#[derive(Clone, Copy, Default)]
pub struct ThrottledSides {
    pub leader: bool,
    pub follower: bool,
}

/// What lets records through to one follower.
pub struct SessionThrottle<'a> {
    context: &'a ReplicaContext,
    pub follower_rate: Option<u64>,
    follower_limiter: RateLimiter,
}

impl RateLimiter {
    /// The bytes that may go now, or how long to wait.
    pub fn allowance(&mut self, rate: u64, now: Instant) -> Result<usize, Duration> {
        let (per_second, portion) = (rate.max(1) as f64, (rate / PORTIONS_PER_SECOND).max(1));
        let elapsed = self.updated_at.replace(now).map_or(Duration::ZERO, |then| now - then);
        self.owed_bytes = (self.owed_bytes - per_second * elapsed.as_secs_f64()).max(-(portion as f64));
        match self.owed_bytes > 0.0 {
            true => Err(Duration::from_secs_f64((self.owed_bytes / per_second).clamp(0.001, 0.25))),
            false => Ok(portion.try_into().unwrap_or(usize::MAX)),
        }
    }

    pub fn charge(&mut self, bytes: usize) {
        self.owed_bytes += bytes as f64;
    }
}

impl BrokerThrottles {
    /// What each of its leaders may send.
    pub fn follower_share(&self) -> Option<u64> {
        self.rates.follower.map(|rate| rate / self.throttled_leader_count.max(1) as u64)
    }
}

impl<'a> SessionThrottle<'a> {
    pub fn new(shared: &'a ReplicaContext) -> Self {
        Self { context: shared, follower_rate: None, follower_limiter: RateLimiter::default() }
    }

    /// The same as [`Pace::allowance`], by every rate that applies.
    pub fn allowance(&mut self, throttled: ThrottledSides) -> Result<usize, Duration> {
        let mut bytes = usize::MAX;
        self.for_each_limiter(throttled, |pace, rate| {
            pace.allowance(rate, Instant::now()).map(|most| bytes = bytes.min(most))
        })?;
        Ok(bytes)
    }

    pub fn charge(&mut self, throttled: ThrottledSides, bytes: usize) {
        let _ = self.for_each_limiter(throttled, |pace, _| {
            pace.charge(bytes);
            Ok(())
        });
    }

    fn for_each_limiter(
        &mut self,
        throttled: ThrottledSides,
        mut act: impl FnMut(&mut RateLimiter, u64) -> Result<(), Duration>,
    ) -> Result<(), Duration> {
        if throttled.leader {
            let BrokerThrottles { rates, leader_limiter: leading, .. } = &mut *self.context.throttles.lock();
            rates.leader.map_or(Ok(()), |rate| act(leading, rate))?;
        }
        self.follower_rate.filter(|_| throttled.follower).map_or(Ok(()), |rate| act(&mut self.follower_limiter, rate))
    }
}
