//! Keeping a replication connection's signs of life going while its task works through thousands of partitions.

use std::time::Duration;

use tokio::task::yield_now;
use tokio::time::Instant;

/// Far below the silence for which a follower is dropped from an ISR.
const SLICE_LENGTH: Duration = Duration::from_millis(10);

/// One task sends and receives on a connection, so a loop that never waits would pass for the follower's silence.
pub struct TimeSlice {
    start: Instant,
}

impl TimeSlice {
    pub fn start() -> Self {
        Self { start: Instant::now() }
    }

    /// Lets the other half of the task run, if it has not for a while.
    pub async fn yield_if_elapsed(&mut self) {
        if self.start.elapsed() >= SLICE_LENGTH {
            yield_now().await;
            self.start = Instant::now();
        }
    }
}
