//! When a replication connection's task yields: during long loops, so that its keepalives go on while it works through
//! thousands of partitions, and before it sends.

use std::time::Duration;

use tokio::task::yield_now;
use tokio::time::Instant;

/// The longest that a loop runs without yielding. It is far below the silence that removes a follower from an ISR.
const SLICE_LENGTH: Duration = Duration::from_millis(10);

/// Tracks how long a loop has run. One task both sends and receives on a connection, so a loop that never yields would
/// stop the other direction, and make a healthy follower look silent.
pub struct TimeSlice {
    start: Instant,
}

impl TimeSlice {
    pub fn start() -> Self {
        Self { start: Instant::now() }
    }

    /// Lets the other direction of the connection run, if this slice is used up.
    pub async fn yield_if_elapsed(&mut self) {
        if self.start.elapsed() >= SLICE_LENGTH {
            yield_now().await;
            self.start = Instant::now();
        }
    }
}

/// Lets the tasks that are ready run first, and those whose sockets are readable. A task calls this before it sends
/// whatever has gathered, so that under load one system call serves many requests. When idle it adds no wait.
pub async fn let_ready_tasks_run() {
    yield_now().await;
}
