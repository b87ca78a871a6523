//! Warnings that an outsider can cause as often as it likes.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// This many in a row are all heard of, and after that one in each interval.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(10);

/// When the allowance will be whole again.
#[derive(Default)]
pub struct RateLimitedLog(Mutex<Option<Instant>>);

impl RateLimitedLog {
    /// Whether there is room for one more in the log.
    pub fn admit(&self) -> bool {
        let (mut whole_at, now) = (self.0.lock(), Instant::now());
        let next = whole_at.unwrap_or(now).max(now) + INTERVAL;
        let has_room = next <= now + BURST * INTERVAL;
        if has_room {
            *whole_at = Some(next);
        }
        has_room
    }
}

/// Logs a warning if its [`Complaints`] has room, and otherwise the same at debug level.
#[macro_export]
macro_rules! warn_rate_limited {
    ($complaints:expr, $($message:tt)*) => {
        if $complaints.admit() { tracing::warn!($($message)*) } else { tracing::debug!($($message)*) }
    };
}
