//! Telling the user about a partition that cannot be read.

use std::time::Duration;

use anyhow::{Result, ensure};
use floodmark_client::StalledPartition;
use tokio::time::Instant;

use crate::cli::print_stderr;

/// A partition that has been unreadable for less than this is assumed to be in a leader election, and is not reported.
const LONG_STALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct StallReporter {
    /// When the last reported stall began, so that each stall is reported once.
    reported_start: Option<Instant>,
}

impl StallReporter {
    /// Warns, once per stall, about a partition that has been unreadable for [`LONG_STALL`].
    pub fn report(&mut self, longest_stall: Option<&StalledPartition>) {
        if let Some(StalledPartition { topic_partition, since, error }) = longest_stall
            && since.elapsed() >= LONG_STALL
            && self.reported_start != Some(*since)
        {
            self.reported_start = Some(*since);
            print_stderr(format_args!("warning: {topic_partition} cannot be read, and is being tried again: {error}"));
        }
    }

    /// Whether every partition can be read. Fails if one has been unreadable for [`LONG_STALL`].
    pub fn is_reading_everything(longest_stall: Option<&StalledPartition>) -> Result<bool> {
        let Some(StalledPartition { topic_partition, since, error }) = longest_stall else { return Ok(true) };
        ensure!(
            since.elapsed() < LONG_STALL,
            "--timeout-ms has run out while {topic_partition} cannot be read: {error}"
        );
        Ok(false)
    }
}
