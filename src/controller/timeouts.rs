//! The timeouts of failure detection, which are all derived from `broker.session.timeout.ms`.

use std::time::Duration;

use floodmark_config::SessionConfig;
use floodmark_host::PauseAwareClock;
use tokio::time::Instant;

/// Kafka's default `broker.session.timeout.ms`.
const KAFKA_SESSION_TIMEOUT: Duration = Duration::from_secs(9);

/// The timeouts of failure detection. They all scale with the session timeout, so only one setting needs changing on a
/// noisy host.
#[derive(Clone, Copy, Debug)]
pub struct FailureTimeouts {
    /// How long a broker may be silent before it is fenced.
    pub session_timeout: Duration,
    /// A longer session timeout, for cases where acting too soon could do harm. It is at least Kafka's default.
    pub extended_session_timeout: Duration,
    /// Whether a leader's only remaining follower gets the extended session timeout. It does not if the user set the
    /// session timeout.
    pub extends_last_follower_session: bool,
    pub heartbeat_interval: Duration,
    /// How long a controller may act as one after a majority of voters last confirmed its leadership.
    pub controller_lease: Duration,
}

impl FailureTimeouts {
    pub fn new(session: SessionConfig) -> Self {
        Self {
            session_timeout: session.timeout,
            extended_session_timeout: session.timeout.max(KAFKA_SESSION_TIMEOUT),
            extends_last_follower_session: !session.is_timeout_set,
            heartbeat_interval: session.heartbeat_interval,
            controller_lease: session.timeout * 3 / 5,
        }
    }

    /// How long a request may wait for a silent broker to be replaced, before it gets a retriable error.
    pub fn failover_timeout(&self) -> Duration {
        (2 * self.session_timeout).clamp(Duration::from_secs(2), Duration::from_secs(10))
    }

    /// How long heartbeats or views may fail to arrive before their sender is suspected.
    pub fn suspicion_timeout(&self) -> Duration {
        (self.session_timeout + self.heartbeat_interval) / 2
    }

    /// How long a node may hear from no other before it considers itself isolated. By then the others have replaced it.
    pub fn isolation_timeout(&self) -> Duration {
        self.session_timeout * 3 / 2
    }

    /// How often a failure detector runs.
    pub fn tick_interval(&self) -> Duration {
        self.session_timeout / 20
    }

    /// How long a broker may keep sending heartbeats while one of its jobs makes no progress. This is many session
    /// timeouts, since a busy disk can legitimately take that long.
    pub fn stall_timeout(&self) -> Duration {
        self.extended_session_timeout.max(30 * self.session_timeout)
    }

    /// Creates the clock for a failure detector that runs every [`Self::tick_interval`].
    pub fn pause_aware_clock(&self, now: Instant) -> PauseAwareClock {
        PauseAwareClock::new(self.session_timeout / 3, now)
    }
}
