//! Measures how long a node with large logs takes to rejoin the ISRs, after it is killed while a producer writes 10 MB
//! a second.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodmark_wire::NodeId;
use rustix::process::Signal;
use tokio::process::Command;
use tokio::time::sleep;

use super::Costs;
use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::performance::load::{LoadGenerator, LoadPattern};
use crate::wait::{WAIT_TIMEOUT, wait_until};

const LOAD: LoadPattern = LoadPattern::FixedRate { records_a_second: 10_000 };
const BEFORE_THE_KILL: Duration = Duration::from_secs(4);
const LOAD_TIME: Duration = Duration::from_secs(8);

pub async fn measure(
    cluster: &BenchCluster<'_>,
    generator: &LoadGenerator,
    gigabytes: u32,
    rounds: u32,
    mut costs: Costs<'_>,
) -> Result<()> {
    fill_sparsely(cluster, generator, gigabytes).await?;
    for victim in NODES.into_iter().cycle().take(rounds as usize) {
        let topic = generator.new_topic(cluster, LOAD).await?;
        let (_, time) = tokio::try_join!(
            generator.write_and_verify(cluster, &topic, LOAD, LOAD_TIME),
            time_isr_rejoin(cluster, victim)
        )?;
        costs.add("from its start until it is in every ISR, s", time.as_secs_f64());
        cluster.delete_topic_and_files(&topic).await?;
    }
    Ok(())
}

/// Writes `gigabytes` to a new topic. The records are zeros, and are turned into file holes after each gigabyte, so
/// that three replicas take little disk space.
async fn fill_sparsely(cluster: &BenchCluster<'_>, generator: &LoadGenerator, gigabytes: u32) -> Result<()> {
    let topic = generator.new_topic(cluster, LoadPattern::Zeros).await?;
    let mut records = 0;
    for _ in 0..gigabytes {
        records += generator.write(cluster, &topic, LoadPattern::Zeros, WAIT_TIMEOUT).await?.records;
        cluster.wait_until_replicated(&topic, records).await?;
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
    cluster.flush_file_system()
}

/// Kills and restarts `victim`, and returns the time from its restart until it is in every ISR.
async fn time_isr_rejoin(cluster: &BenchCluster<'_>, victim: NodeId) -> Result<Duration> {
    let observer = cluster.client_of(other_nodes(victim)[0]);
    let every_isr_membership_is = async |is_in_sync: bool| {
        let metadata = observer.fetch_metadata(None, false).await?;
        ensure!(!metadata.topics.is_empty(), "there are no topics");
        let mut partitions = metadata.topics.iter().flat_map(|topic| topic.partitions.values());
        Ok(partitions.all(|partition| partition.in_sync_replicas.contains(&victim) == is_in_sync))
    };
    sleep(BEFORE_THE_KILL).await;
    cluster.process(victim).signal(Signal::KILL)?;
    wait_until("the node has ended", async || cluster.process(victim).has_ended()).await?;
    wait_until("the node has left every ISR", async || every_isr_membership_is(false).await).await?;
    let started = Instant::now();
    cluster.restart(victim)?;
    wait_until("the node is in every ISR", async || every_isr_membership_is(true).await).await?;
    Ok(started.elapsed())
}
