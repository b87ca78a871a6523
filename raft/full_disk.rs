//! Retries writes while the disk is full. openraft treats every storage error as fatal, but a full disk is temporary.

use std::io;
use std::time::Duration;

use floodmark_host::{Host, is_disk_full};
use tokio::time::sleep;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Runs the blocking `job` until it no longer fails for lack of space. Returns its result, and gives `state` back. The
/// other voters continue meanwhile.
pub async fn retry_while_disk_full<S, T>(
    host: &Host,
    mut state: S,
    job: fn(&mut S) -> io::Result<T>,
) -> (io::Result<T>, S)
where
    S: Send + 'static,
    T: Send + 'static,
{
    let mut is_reported = false;
    loop {
        let result;
        (result, state) = host.blocking(move || (job(&mut state), state)).await;
        match result {
            Err(error) if is_disk_full(error.kind()) => {
                if !is_reported {
                    is_reported = true;
                    tracing::error!("this voter's disk is full, and it is waiting for free space: {error}");
                }
            }
            result => return (result, state),
        }
        sleep(RETRY_PAUSE).await;
    }
}
