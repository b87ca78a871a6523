//! Being asked to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Ends at the first SIGTERM or Ctrl-C after this call, even one that comes before it is awaited.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
