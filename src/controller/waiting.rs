//! Logging what a node is waiting for, without logging anything when the wait is short.

use std::time::Duration;

const FIRST_LOG_DELAY: Duration = Duration::from_secs(1);
const MAX_LOG_INTERVAL: Duration = Duration::from_secs(60);

/// Awaits `future`, and logs "waiting for `reason`" at growing intervals meanwhile.
pub async fn log_while_waiting<T>(future: impl Future<Output = T>, reason: impl Fn() -> String) -> T {
    let mut future = std::pin::pin!(future);
    let mut log_delay = FIRST_LOG_DELAY;
    loop {
        match tokio::time::timeout(log_delay, &mut future).await {
            Ok(value) => return value,
            Err(_) => tracing::info!("waiting for {}", reason()),
        }
        log_delay = MAX_LOG_INTERVAL.min(4 * log_delay);
    }
}
