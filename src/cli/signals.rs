//! Waiting for a signal that asks the process to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Returns a future that completes at the first SIGTERM, SIGHUP or Ctrl-C after this call, even if the signal arrives
/// before the future is awaited.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    // Installing a SIGHUP handler would undo `nohup`, and the process would stop when its terminal closes.
    let mut hangup = if is_hangup_ignored() { None } else { Some(listen(SignalKind::hangup())?) };
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
    })
}

/// Whether the process was started with SIGHUP ignored, as by `nohup`.
#[allow(unsafe_code, reason = "neither the standard library nor tokio can ask how a signal is handled")]
pub fn is_hangup_ignored() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only writes the current one into it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
