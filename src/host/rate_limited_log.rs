//! Rate limiting for warnings that a remote party can trigger as often as it likes.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How many warnings may be logged in a row. After that, one is logged in each [`INTERVAL`].
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(10);

/// A token bucket for log lines, used through [`warn_rate_limited!`](crate::warn_rate_limited). It stores only the time
/// at which the bucket will be full again.
#[derive(Default)]
pub struct RateLimitedLog(Mutex<Option<Instant>>);

impl RateLimitedLog {
    /// Takes one token, and returns whether there was one to take.
    pub fn try_acquire(&self) -> bool {
        let mut full_at = self.0.lock();
        let now = Instant::now();
        let next_full_at = full_at.unwrap_or(now).max(now) + INTERVAL;
        let is_allowed = next_full_at <= now + BURST * INTERVAL;
        if is_allowed {
            *full_at = Some(next_full_at);
        }
        is_allowed
    }
}

/// Logs a message as a warning if the given [`RateLimitedLog`] allows it, and otherwise at debug level.
#[macro_export]
macro_rules! warn_rate_limited {
    ($log:expr, $($message:tt)*) => {
        if $log.try_acquire() { tracing::warn!($($message)*) } else { tracing::debug!($($message)*) }
    };
}
