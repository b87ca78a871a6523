//! A new replica copies 2 GB that its leader has to read from disk.
//!
//! The replica is added by a reassignment. Restarting a node would also move the steady producer's leaders.

use std::path::Path;

use anyhow::{Result, ensure};
use floodmark_client::{NewTopic, TopicPartition};
use floodmark_wire::NodeId;

use super::{add_round, poll_until};
use crate::cluster::{BenchCluster, NODES};
use crate::figures::Figures;
use crate::network::Network;
use crate::performance::PerformanceOptions;
use crate::performance::load::{LoadGenerator, LoadPattern, RECORD_BYTES, wait_for_background_flush};
use crate::performance::memory::touch_free_memory;
use crate::performance::report::PerformanceReport;
use crate::performance::steady_producer::{AcknowledgementTimes, SteadyProducer};
use crate::system::System;
use crate::usage::bytes_read_from_disk;
use crate::wait::{WAIT_TIMEOUT, wait_until};

const TOPIC: &str = "backlog";
const RECORDS: u64 = 2_000_000;
const BYTES: u64 = RECORDS * RECORD_BYTES;
const LEADER: NodeId = NODES[0];
const NEW_REPLICA: NodeId = NODES[1];

pub async fn run(
    floodmark: &Path,
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let cluster = BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, "").await?.0;
    write_backlog(&cluster, generator).await?;
    let mut figures = Figures::default();
    for _ in 0..options.rounds() {
        wait_for_background_flush(&cluster).await?;
        let alone = SteadyProducer::start(&cluster, generator).await?.time_for(options.round_time()).await?;
        let beside_work = time_during_catch_up(&cluster, generator).await?;
        add_round(&mut figures, &alone, &beside_work);
        reassign(&cluster, &[LEADER]).await?;
        wait_until("the new replica is deleted", async || Ok(cluster.segments(NEW_REPLICA, TOPIC)?.is_empty())).await?;
    }
    report.add_column("A steady producer while a replica catches up on 2 GB", "Floodmark", figures)
}

async fn write_backlog(cluster: &BenchCluster<'_>, generator: &LoadGenerator) -> Result<()> {
    let settings = vec![("min.insync.replicas".to_owned(), "1".to_owned())];
    let topic = NewTopic { name: TOPIC.to_owned(), assignment: vec![vec![LEADER]], settings, ..NewTopic::default() };
    cluster.create_topic(&topic).await?;
    let load = LoadPattern::LargeBatches { partitions: 1, max_records: RECORDS };
    let written = generator.write(cluster, TOPIC, load, WAIT_TIMEOUT).await?.records;
    ensure!(written == RECORDS, "only {written} records of the backlog were written in time");
    Ok(())
}

async fn time_during_catch_up(cluster: &BenchCluster<'_>, generator: &LoadGenerator) -> Result<AcknowledgementTimes> {
    cluster.evict_from_page_cache(TOPIC)?;
    touch_free_memory();
    let producer = SteadyProducer::start(cluster, generator).await?;
    let leader_pid = cluster.process(LEADER).id();
    let read_by_leader = || bytes_read_from_disk([leader_pid].into_iter());
    let catch_up = async {
        let read_before = read_by_leader()?;
        reassign(cluster, &[LEADER, NEW_REPLICA]).await?;
        poll_until("the new replica is in the ISR", async || {
            let metadata = cluster.client.fetch_topic_metadata(TOPIC).await?;
            Ok(metadata.partition(0)?.in_sync_replicas.contains(&NEW_REPLICA))
        })
        .await?;
        let read = read_by_leader()? - read_before;
        ensure!(read >= BYTES / 10 * 9, "the leader read only {read} of {BYTES} bytes from disk in the timed period");
        Ok(())
    };
    producer.time_during(catch_up).await
}

/// Starts a reassignment of the backlog's partition.
async fn reassign(cluster: &BenchCluster<'_>, replicas: &[NodeId]) -> Result<()> {
    let reassignment = (TopicPartition::new(TOPIC, 0), Some(replicas.to_vec()));
    let rejected = cluster.client.alter_reassignments(&[reassignment]).await?;
    ensure!(rejected.is_empty(), "the reassignment was rejected: {rejected:?}");
    Ok(())
}
