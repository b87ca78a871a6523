//! The record of the faults that a cluster has had.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// The schedule takes about half a day to fill this.
const MAX_ENTRIES: usize = 20_000;

pub struct Timeline {
    started_at: Instant,
    entries: VecDeque<TimelineEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TimelineEntry {
    /// When the event was complete, counted from when the cluster became ready.
    pub at_ms: u64,
    pub event: String,
}

impl Timeline {
    pub fn new() -> Self {
        Self { started_at: Instant::now(), entries: VecDeque::new() }
    }

    pub fn record(&mut self, event: String) {
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
        }
        self.entries.push_back(TimelineEntry { at_ms: self.started_at.elapsed().as_millis() as u64, event });
    }

    /// Oldest first.
    pub fn entries(&self) -> Vec<TimelineEntry> {
        self.entries.iter().cloned().collect()
    }
}
