//! Measures both systems with a round trip of 10 ms between their brokers. Clients and the controller quorum connect
//! without a delay.

mod link;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::PerformanceOptions;
use super::load::{LoadGenerator, LoadPattern, RECORD_BYTES};
use super::memory::touch_free_memory;
use super::report::PerformanceReport;
use super::steady_producer::SteadyProducer;
use crate::cluster::{BenchCluster, ClusterSetup, NODES};
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::network::Network;
use crate::system::System;
use crate::wait::{MAX_COOL_DOWN, wait_until_quiet};

const ROUND_TRIP: Duration = Duration::from_millis(10);
const ONE_PARTITION: LoadPattern = LoadPattern::LargeBatches { partitions: 1, max_records: 1_000_000 };

pub async fn run(
    systems: &[System<'_>],
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let mut clusters = Vec::new();
    for &system in systems {
        let setup = ClusterSetup { round_trip: Some(ROUND_TRIP), ..ClusterSetup::default() };
        let cluster = BenchCluster::start_with(system, &Network::Loopback, setup).await?.0;
        if let System::Kafka(_) = system {
            warm_up(&cluster, generator, options.warm_up()).await?;
        }
        clusters.push(cluster);
    }
    let mut columns = Vec::from_iter(systems.iter().map(|system| (system.to_string(), Figures::default())));
    let mut link_alone = Figures::default();
    for _ in 0..options.rounds() {
        for (cluster, (_, figures)) in clusters.iter().zip(&mut columns) {
            measure_latency(cluster, generator, options.round_time(), figures).await?;
            measure_throughput(cluster, generator, options.round_time(), figures).await?;
            wait_until_quiet(cluster, MAX_COOL_DOWN).await?;
        }
        link::measure(ROUND_TRIP, &mut link_alone)?;
    }
    report.add_table("A round trip of 10 ms between brokers", columns, "Times better")?;
    report.add_column("The delayed link", "The proxy alone", link_alone)
}

/// Gives Kafka's JIT compiler both small and large requests, for at least `time`.
async fn warm_up(cluster: &BenchCluster<'_>, generator: &LoadGenerator, time: Duration) -> Result<()> {
    eprintln!("{}: warming up for {} s", cluster.system, time.as_secs());
    let began = Instant::now();
    while began.elapsed() < time {
        generator.run_on_temporary_topic(cluster, LoadPattern::SynchronousProducers, Duration::from_secs(15)).await?;
        generator.run_on_temporary_topic(cluster, ONE_PARTITION, Duration::from_secs(5)).await?;
    }
    wait_until_quiet(cluster, MAX_COOL_DOWN).await
}

async fn measure_latency(
    cluster: &BenchCluster<'_>,
    generator: &LoadGenerator,
    time: Duration,
    figures: &mut Figures,
) -> Result<()> {
    let times = SteadyProducer::start(cluster, generator).await?.time_for(time).await?;
    eprintln!("{}: acknowledged in a median of {:.2} ms", cluster.system, times.median_ms);
    let round_trips = times.median_ms / (1e3 * ROUND_TRIP.as_secs_f64());
    ensure!(round_trips >= 1.0, "{} acknowledges in less than a round trip", cluster.system);
    figures.add("500 records a second: median until acknowledged, ms", Lower, times.median_ms);
    figures.add("500 records a second: p99 until acknowledged, ms", Lower, times.p99_ms);
    Ok(())
}

async fn measure_throughput(
    cluster: &BenchCluster<'_>,
    generator: &LoadGenerator,
    time: Duration,
    figures: &mut Figures,
) -> Result<()> {
    touch_free_memory();
    let delayed_before = cluster.delayed_bytes();
    let result = generator.run_on_temporary_topic(cluster, ONE_PARTITION, time).await?;
    let delayed = cluster.delayed_bytes() - delayed_before;
    let replicated = (NODES.len() as u64 - 1) * result.records * RECORD_BYTES;
    ensure!(delayed >= replicated, "the followers got {replicated} bytes, but only {delayed} were delayed");
    let megabytes_a_second = result.rate() * RECORD_BYTES as f64 / 1e6;
    eprintln!("{}: one partition: {megabytes_a_second:.0} MB/s", cluster.system);
    figures.add("one partition, batches of 1 MiB: MB/s", Higher, megabytes_a_second);
    Ok(())
}
