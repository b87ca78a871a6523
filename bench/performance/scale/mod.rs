//! Measures how Floodmark's costs grow. Each part runs on a new cluster, at one size and then at ten times that size.

mod connections;
mod console;
mod partitions;
mod restart;
mod slow_consumers;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::load::{BACKGROUND_FLUSH_DELAY, LoadGenerator};
use super::report::PerformanceReport;
use super::{PerformanceOptions, PerformancePart};
use crate::cluster::{BenchCluster, ClusterSetup};
use crate::figures::{Better, Figures};
use crate::network::Network;
use crate::system::System;
use crate::usage::cpu_seconds;
use crate::wait::{WAIT_TIMEOUT, wait_until_quiet};

const IDLE_TIME: Duration = Duration::from_secs(10);

/// Collects figures for which lower is better.
struct Costs<'a>(&'a mut Figures);

pub async fn run(
    floodmark: &Path,
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let parts = [
        (PerformancePart::Partitions, "Partitions", 10_000, "partitions"),
        (PerformancePart::Connections, "Connections and groups", 1_000, "connections"),
        (PerformancePart::Restart, "A restart under load", 1, "GB on each node"),
        (PerformancePart::Neighbours, "Consumers that are behind or have stalled", 10, "stalled consumers"),
    ];
    for (part, title, smaller, unit) in parts.into_iter().filter(|&(part, ..)| options.wants(part)) {
        let mut columns = Vec::new();
        for size in [smaller].into_iter().chain((!options.quick).then_some(10 * smaller)) {
            eprintln!("{title}: {size} {unit}");
            let setup = ClusterSetup {
                max_open_files: (part == PerformancePart::Partitions).then_some(4096),
                ..ClusterSetup::default()
            };
            let cluster = BenchCluster::start_with(System::Floodmark(floodmark), &Network::Loopback, setup).await?.0;
            let mut figures = Figures::default();
            let costs = Costs(&mut figures);
            match part {
                PerformancePart::Partitions => partitions::measure(&cluster, size, costs).await?,
                PerformancePart::Connections => connections::measure(&cluster, size, costs).await?,
                PerformancePart::Restart => {
                    restart::measure(&cluster, generator, size, options.rounds(), costs).await?
                }
                _ => slow_consumers::measure(&cluster, generator, size, options.rounds(), costs).await?,
            }
            columns.push((format!("{size} {unit}"), figures));
        }
        report.add_table(title, columns, "Growth")?;
    }
    Ok(())
}

impl Costs<'_> {
    fn add(&mut self, name: &str, value: f64) {
        eprintln!("  {name}: {value:.2}");
        self.0.add(name, Better::Lower, value);
    }
}

/// Waits until the background flushes and the checkpoint that follows them are done.
async fn wait_until_flushed(cluster: &BenchCluster<'_>) -> Result<()> {
    for _ in 0..2 {
        sleep(BACKGROUND_FLUSH_DELAY).await;
        wait_until_quiet(cluster, WAIT_TIMEOUT).await?;
    }
    Ok(())
}

/// The CPU use of the busiest node over [`IDLE_TIME`], in percent of a core.
async fn idle_cpu(cluster: &BenchCluster<'_>) -> Result<f64> {
    let cpu_of_each_node = || cluster.pids().map(|pid| cpu_seconds([pid].into_iter())).collect::<Result<Vec<_>>>();
    let before = cpu_of_each_node()?;
    sleep(IDLE_TIME).await;
    let busiest = cpu_of_each_node()?.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    Ok(100.0 * busiest / IDLE_TIME.as_secs_f64())
}
