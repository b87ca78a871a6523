//! Replication throttles, which limit the rate of copying to replicas outside the ISR (KIP-73).
//!
//! The leader enforces both its own rate and the follower's. The follower divides its rate among its leaders, and tells
//! each its share. So every byte sent is charged before anything more is read, however many partitions are waiting.

use std::time::Duration;

use floodmark_config::ThrottleRates;
use tokio::time::Instant;

use crate::replicas::ReplicaContext;

/// A second's worth of bytes is sent in this many portions. At most one portion can be saved up while idle.
const PORTIONS_PER_SECOND: u64 = 10;

/// Holds a flow of bytes to a rate. It keeps the debt in bytes and not in time, so that a new rate also applies to what
/// is already owed.
#[derive(Default)]
pub struct RateLimiter {
    owed_bytes: f64,
    updated_at: Option<Instant>,
}

/// The throttle state that all of a broker's fetchers and fetch sessions share.
#[derive(Default)]
pub struct BrokerThrottles {
    pub rates: ThrottleRates,
    /// How many leaders this broker's throttled followers are catching up from.
    pub throttled_leader_count: usize,
    leader_limiter: RateLimiter,
}

/// Which throttles apply to one transfer: whether the topic lists the sender in
/// `leader.replication.throttled.replicas`, and the receiver in `follower.replication.throttled.replicas`.
#[derive(Clone, Copy, Default)]
pub struct ThrottledSides {
    pub leader: bool,
    pub follower: bool,
}

/// The throttles on one follower's fetch session: the broker-wide leader rate, and this leader's share of the
/// follower's rate.
pub struct SessionThrottle<'a> {
    context: &'a ReplicaContext,
    pub follower_rate: Option<u64>,
    follower_limiter: RateLimiter,
}

impl RateLimiter {
    /// Returns the bytes that may be sent now at `rate` bytes per second, or else how long to wait before asking again.
    pub fn allowance(&mut self, rate: u64, now: Instant) -> Result<usize, Duration> {
        let per_second = rate.max(1) as f64;
        let portion = (rate / PORTIONS_PER_SECOND).max(1);
        let elapsed = self.updated_at.replace(now).map_or(Duration::ZERO, |then| now - then);
        self.owed_bytes = (self.owed_bytes - per_second * elapsed.as_secs_f64()).max(-(portion as f64));
        if self.owed_bytes > 0.0 {
            // The upper bound makes a new rate take effect soon.
            Err(Duration::from_secs_f64((self.owed_bytes / per_second).clamp(0.001, 0.25)))
        } else {
            Ok(portion.try_into().unwrap_or(usize::MAX))
        }
    }

    pub fn charge(&mut self, bytes: usize) {
        self.owed_bytes += bytes as f64;
    }
}

impl BrokerThrottles {
    /// The bytes per second that each leader may send to this broker's throttled followers.
    pub fn follower_share(&self) -> Option<u64> {
        self.rates.follower.map(|rate| rate / self.throttled_leader_count.max(1) as u64)
    }
}

impl<'a> SessionThrottle<'a> {
    pub fn new(context: &'a ReplicaContext) -> Self {
        Self { context, follower_rate: None, follower_limiter: RateLimiter::default() }
    }

    /// Returns the bytes that every applicable throttle allows now, or else how long to wait before asking again.
    pub fn allowance(&mut self, throttled: ThrottledSides) -> Result<usize, Duration> {
        let mut bytes = usize::MAX;
        self.for_each_limiter(throttled, |limiter, rate| {
            bytes = bytes.min(limiter.allowance(rate, Instant::now())?);
            Ok(())
        })?;
        Ok(bytes)
    }

    pub fn charge(&mut self, throttled: ThrottledSides, bytes: usize) {
        // The closure never fails.
        let _ = self.for_each_limiter(throttled, |limiter, _| {
            limiter.charge(bytes);
            Ok(())
        });
    }

    /// Calls `action` with each limiter that applies and its rate, until one call fails.
    fn for_each_limiter(
        &mut self,
        throttled: ThrottledSides,
        mut action: impl FnMut(&mut RateLimiter, u64) -> Result<(), Duration>,
    ) -> Result<(), Duration> {
        if throttled.leader {
            let mut throttles = self.context.throttles.lock();
            if let Some(rate) = throttles.rates.leader {
                action(&mut throttles.leader_limiter, rate)?;
            }
        }
        if throttled.follower
            && let Some(rate) = self.follower_rate
        {
            action(&mut self.follower_limiter, rate)?;
        }
        Ok(())
    }
}
