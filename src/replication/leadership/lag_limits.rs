//! How long a leader waits for a follower that is behind.

use std::time::Duration;

use floodmark_config::ReplicationConfig;

/// How long a follower may hold up the high watermark before its leader removes it from the ISR.
#[derive(Clone, Copy, Debug)]
pub struct LagLimits {
    /// The limit for a follower that has stopped fetching, if the ISR can spare it.
    pub when_silent: Duration,
    /// Replaces `when_silent` for a former leader that has handed over because no follower could reach it.
    pub when_silent_after_handover: Duration,
    /// How far `when_silent` may grow while the other followers are slow too.
    pub when_silent_under_load: Duration,
    /// The limit for a follower that is fetching but stays behind, if the ISR can spare it.
    pub when_slow: Duration,
    /// The limit when the ISR cannot spare the follower: `replica.lag.time.max.ms`.
    pub when_needed_in_isr: Duration,
}

impl LagLimits {
    pub fn new(config: ReplicationConfig, session_timeout: Duration) -> Self {
        let max_lag = config.max_lag;
        // A limit that the user has set applies in every case, as in Kafka.
        if config.is_max_lag_set {
            return Self {
                when_silent: max_lag,
                when_silent_after_handover: max_lag,
                when_silent_under_load: max_lag,
                when_slow: max_lag,
                when_needed_in_isr: max_lag,
            };
        }
        Self {
            when_silent: max_lag.min(session_timeout),
            when_silent_after_handover: max_lag.min(session_timeout / 3),
            when_silent_under_load: max_lag.min(5 * session_timeout),
            when_slow: max_lag.min(10 * session_timeout),
            when_needed_in_isr: max_lag,
        }
    }
}
