//! Telling the operator that a disk is slow, without filling the log.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A healthy disk syncs in a few milliseconds, and a busy one in some tens.
const SLOW_THRESHOLD: Duration = Duration::from_millis(300);
const REPORT_INTERVAL: Duration = Duration::from_secs(60);

/// Holds the time of the last report.
#[derive(Default)]
pub struct SlowDiskLog(Mutex<Option<Instant>>);

impl SlowDiskLog {
    /// Logs that `what` took `time`, if that is slow and nothing was logged in the last minute.
    pub fn log_if_slow(&self, what: &str, time: Duration) {
        if time < SLOW_THRESHOLD {
            return;
        }
        let mut reported = self.0.lock();
        if reported.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
            *reported = Some(Instant::now());
            drop(reported);
            tracing::info!("{what} took {time:.1?}: the disk is slow, or the machine is overloaded");
        }
    }
}
