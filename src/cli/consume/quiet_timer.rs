//! Measuring the time without a record, for `--timeout-ms`.

use std::time::Duration;

use tokio::time::Instant;

pub struct QuietTimer {
    timeout: Option<Duration>,
    quiet_since: Option<Instant>,
}

impl QuietTimer {
    pub fn new(timeout_ms: Option<u32>) -> Self {
        Self { timeout: timeout_ms.map(|ms| Duration::from_millis(ms.into())), quiet_since: None }
    }

    /// Notes whether a poll was quiet, and returns whether polls have been quiet for the whole timeout.
    pub fn has_expired(&mut self, is_quiet: bool) -> bool {
        if !is_quiet {
            self.quiet_since = None;
        }
        let quiet_for = self.quiet_since.get_or_insert_with(Instant::now).elapsed();
        is_quiet && self.timeout.is_some_and(|timeout| quiet_for >= timeout)
    }
}
