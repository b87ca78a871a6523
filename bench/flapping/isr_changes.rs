//! Counts the replicas that have joined or left an ISR for any reason, from the nodes' metrics.

use anyhow::{Context, Result, ensure};
use floodmark_wire::NodeId;

use crate::cluster::BenchCluster;
use crate::console;

const COUNTER: &str = "floodmark_cluster_isr_changes_total{";

/// The ISR changes in the whole cluster since it started, according to whichever of `nodes` has seen the most.
pub async fn count(cluster: &BenchCluster<'_>, nodes: &[NodeId]) -> Result<u64> {
    let mut most = 0;
    for &node in nodes {
        let metrics = console::get(&console::address(cluster, node)?, "/metrics").await?;
        ensure!(metrics.contains(COUNTER), "node {node} has no metric for ISR changes");
        let mut changes = 0;
        for line in metrics.lines().filter(|line| line.starts_with(COUNTER)) {
            let (_, value) = line.rsplit_once(' ').context("a metric has no value")?;
            changes += value.parse::<u64>()?;
        }
        most = most.max(changes);
    }
    Ok(most)
}
