//! Turning the timeout fields of requests into durations and deadlines.

use std::time::Duration;

use tokio::time::Instant;

/// The timeout for an admin request that gives none.
const DEFAULT_ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Converts a request's timeout field. A negative value counts as zero.
pub fn duration_from_millis(ms: i32) -> Duration {
    Duration::from_millis(ms.max(0) as u64)
}

/// The deadline for an admin request. Pass 0 if the request has no timeout field, to get the default.
pub fn admin_deadline(timeout_ms: i32) -> Instant {
    Instant::now() + if timeout_ms > 0 { duration_from_millis(timeout_ms) } else { DEFAULT_ADMIN_TIMEOUT }
}
