//! Waiting out a full disk. To openraft every storage error is fatal, and this one passes.

use std::io;
use std::time::Duration;

use floodmark_host::{Host, is_disk_full};
use tokio::time::sleep;

const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Runs a blocking `job` until the disk has room for it, and gives back its `state`. The other voters go on meanwhile.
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
                if !std::mem::replace(&mut is_reported, true) {
                    tracing::error!("this voter waits for room on its disk: {error}");
                }
            }
            result => return (result, state),
        }
        sleep(RETRY_PAUSE).await;
    }
}
