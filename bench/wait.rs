//! Waiting for conditions, with timeouts.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};

use crate::cluster::BenchCluster;
use crate::usage::cpu_seconds;

pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);
/// The longest wait for a cluster to go idle after its round. A JIT compiler or garbage collector that is still busy
/// would slow the other system's round.
pub const MAX_COOL_DOWN: Duration = Duration::from_secs(10);

/// Waits until `condition` is true. Fails after [`WAIT_TIMEOUT`], naming the condition `what`.
pub async fn wait_until(what: &str, condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    if !becomes_true_within(WAIT_TIMEOUT, condition).await? {
        bail!("timed out waiting until {what}");
    }
    Ok(())
}

/// Returns whether `condition` becomes true within `limit`. Polls every 5 ms at first, and later at intervals of a
/// hundredth of the time waited.
pub async fn becomes_true_within(limit: Duration, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !condition().await? {
        if start.elapsed() > limit {
            return Ok(false);
        }
        tokio::time::sleep(Duration::from_millis(5).max(start.elapsed() / 100)).await;
    }
    Ok(true)
}

/// Waits until the nodes together use under a fifth of a core, or until `limit` has passed. Reaching the limit is not
/// an error.
pub async fn wait_until_quiet(cluster: &BenchCluster<'_>, limit: Duration) -> Result<()> {
    const SAMPLE_TIME: Duration = Duration::from_millis(250);
    let is_quiet = async || {
        let before = cpu_seconds(cluster.pids())?;
        tokio::time::sleep(SAMPLE_TIME).await;
        Ok(cpu_seconds(cluster.pids())? - before < SAMPLE_TIME.as_secs_f64() / 5.0)
    };
    becomes_true_within(limit, is_quiet).await?;
    Ok(())
}

/// Runs `work`, and drops it on SIGINT or SIGTERM, which kills the nodes and deletes their data. A frozen node would
/// otherwise be left behind.
pub async fn unless_interrupted(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        biased;
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
        result = work => result,
    }
}
