//! Waiting for a signal that asks the process to stop.

use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

/// After Ctrl-C, work that is in progress gets this long to finish. A consumer can then commit or accept the records
/// that it was printing.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// [`stop_requested`] for a command that finishes a step before it stops.
pub struct StopSignal {
    signal: Pin<Box<dyn Future<Output = ()>>>,
    pub has_arrived: bool,
}

impl StopSignal {
    pub fn listen() -> Result<Self> {
        Ok(Self { signal: Box::pin(stop_requested()?), has_arrived: false })
    }

    /// Waits for the signal, unless it has arrived already.
    pub async fn wait(&mut self) {
        if !self.has_arrived {
            self.signal.as_mut().await;
            self.has_arrived = true;
        }
    }

    /// Runs `work`. Returns `None` if it is still not done when the signal and the grace period have passed.
    pub async fn run_with_grace_period<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let grace_period_over = async {
            self.wait().await;
            sleep(GRACE_PERIOD).await;
        };
        tokio::select! {
            output = work => Some(output),
            () = grace_period_over => None,
        }
    }
}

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
