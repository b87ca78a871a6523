//! Telling the operator that a disk is slow, without filling the log.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A healthy disk completes an fsync in a few milliseconds, and a busy one in tens of milliseconds.
const SLOW_THRESHOLD: Duration = Duration::from_millis(300);
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

/// Logs slow disk operations, at most once a minute. It stores the time of the last log line.
#[derive(Default)]
pub struct SlowDiskLog(Mutex<Option<Instant>>);

impl SlowDiskLog {
    /// Logs that `operation` took `duration`, if that is slow and nothing was logged in the last minute.
    pub fn log_if_slow(&self, operation: &str, duration: Duration) {
        if duration < SLOW_THRESHOLD {
            return;
        }
        let mut logged_at = self.0.lock();
        if logged_at.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
            *logged_at = Some(Instant::now());
            drop(logged_at);
            tracing::info!("{operation} took {duration:.1?}: the disk is slow, or the machine is overloaded");
        }
    }
}
