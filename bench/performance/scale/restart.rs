//! A node with large logs is killed while a producer writes 10 MB a second, and started again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodmark_wire::NodeId;
use rustix::process::Signal;
use tokio::process::Command;
use tokio::time::sleep;

use super::Costs;
use crate::cluster::{Cluster, NODES, others};
use crate::performance::load::{Load, Loader};
use crate::wait::{PATIENCE, until};

const LOAD: Load = Load::Pace { records_a_second: 10_000 };
const BEFORE_THE_KILL: Duration = Duration::from_secs(4);
const LOAD_TIME: Duration = Duration::from_secs(8);

pub async fn measure(
    cluster: &Cluster<'_>,
    loader: &Loader,
    gigabytes: u32,
    rounds: u32,
    mut costs: Costs<'_>,
) -> Result<()> {
    fill_sparsely(cluster, loader, gigabytes).await?;
    for victim in NODES.into_iter().cycle().take(rounds as usize) {
        let topic = loader.new_topic(cluster, LOAD).await?;
        let (_, time) = tokio::try_join!(loader.drive(cluster, &topic, LOAD, LOAD_TIME), time_return(cluster, victim))?;
        costs.add("from its start until it is in every ISR, s", time.as_secs_f64());
        cluster.discard(&topic).await?;
    }
    Ok(())
}

/// The records are zeros, which are turned into holes as they come, so that three copies take little of the disk.
async fn fill_sparsely(cluster: &Cluster<'_>, loader: &Loader, gigabytes: u32) -> Result<()> {
    let (topic, mut records) = (loader.new_topic(cluster, Load::Blank).await?, 0);
    for _ in 0..gigabytes {
        records += loader.write(cluster, &topic, Load::Blank, PATIENCE).await?.records;
        cluster.until_replicated(&topic, records).await?;
        for node in NODES {
            for segment in cluster.segments(node, &topic)? {
                let status = Command::new("fallocate").arg("--dig-holes").arg(&segment).status().await;
                let status = status.context("cannot run fallocate, of util-linux")?;
                ensure!(status.success(), "cannot make holes in {}", segment.display());
            }
        }
    }
    let stored = cluster.stored_bytes(&topic)?;
    ensure!(stored >= u64::from(gigabytes) * 1_000_000_000, "each node has only {stored} bytes");
    cluster.until_written_out()
}

async fn time_return(cluster: &Cluster<'_>, victim: NodeId) -> Result<Duration> {
    let witness = cluster.client_of(others(victim)[0]);
    let is_everywhere = async |is_in_sync: bool| {
        let seen = witness.cluster(None, false).await?;
        ensure!(!seen.topics.is_empty(), "there are no topics");
        let mut partitions = seen.topics.iter().flat_map(|topic| topic.partitions.values());
        Ok(partitions.all(|partition| partition.in_sync_replicas.contains(&victim) == is_in_sync))
    };
    sleep(BEFORE_THE_KILL).await;
    cluster.process(victim).signal(Signal::KILL)?;
    until("the node has ended", async || cluster.process(victim).has_ended()).await?;
    until("it has left every ISR", async || is_everywhere(false).await).await?;
    let started = Instant::now();
    cluster.restart(victim)?;
    until("it is in every ISR", async || is_everywhere(true).await).await?;
    Ok(started.elapsed())
}
