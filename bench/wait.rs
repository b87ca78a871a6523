//! Waiting, and giving up.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::signal::unix::{SignalKind, signal};

use crate::cluster::BenchCluster;
use crate::usage::cpu_seconds;

pub const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn wait_until(what: &str, holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    if !becomes_true_within(WAIT_TIMEOUT, holds).await? {
        bail!("it never came about that {what}");
    }
    Ok(())
}

/// Looks every 5 ms at first, and later at intervals of a hundredth of the time waited.
pub async fn becomes_true_within(limit: Duration, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !holds().await? {
        if start.elapsed() > limit {
            return Ok(false);
        }
        tokio::time::sleep(Duration::from_millis(5).max(start.elapsed() / 100)).await;
    }
    Ok(true)
}

/// Waits, for `limit` at most, until the nodes together use under a fifth of a core.
pub async fn wait_until_quiet(cluster: &BenchCluster<'_>, limit: Duration) -> Result<()> {
    const GLANCE: Duration = Duration::from_millis(250);
    let is_quiet = async || {
        let before = cpu_seconds(cluster.pids())?;
        tokio::time::sleep(GLANCE).await;
        Ok(cpu_seconds(cluster.pids())? - before < GLANCE.as_secs_f64() / 5.0)
    };
    becomes_true_within(limit, is_quiet).await.map(drop)
}

/// On SIGINT or SIGTERM it drops `work`, and with it the nodes and their data. A frozen node would not end by itself.
pub async fn unless_interrupted(work: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        biased;
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
        outcome = work => outcome,
    }
}
