//! The systems side by side. All stay up and take turns, so that a machine whose speed drifts favours none.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::load::{LoadGenerator, LoadPattern};
use super::plot::Curve;
use super::report::PerformanceReport;
use super::workloads::{WORKLOADS, Workload};
use super::{PerformanceOptions, PerformancePart, kernel_baseline};
use crate::cluster::BenchCluster;
use crate::figures::{Better, Figures};
use crate::network::Network;
use crate::system::System;
use crate::usage::resident_megabytes;
use crate::wait::wait_until_quiet;

const ROUND: Duration = Duration::from_secs(8);
const SHORT_ROUND: Duration = Duration::from_secs(3);
const MIN_WARM_UP: Duration = Duration::from_secs(180);
const MAX_WARM_UP: Duration = Duration::from_secs(900);
const WARM_UP_STEP: Duration = Duration::from_secs(15);
/// A rate is level once it has not grown by this much in two steps.
const SIGNIFICANT_GROWTH: f64 = 1.05;
/// A compiler or a collector that is still at work would slow the next system's turn.
const MAX_COOL_DOWN: Duration = Duration::from_secs(10);
const RATES: [u32; 10] = [500, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 150_000, 200_000, 300_000];

pub fn is_wanted(options: &PerformanceOptions) -> bool {
    options.wants(PerformancePart::Saturation) || wanted_workloads(options).next().is_some()
}

fn wanted_workloads(options: &PerformanceOptions) -> impl Iterator<Item = &'static Workload> {
    WORKLOADS.iter().filter(|workload| options.wants(workload.part))
}

pub async fn run(
    systems: Vec<System<'_>>,
    loader: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let mut clusters = Vec::new();
    for system in systems {
        let cluster = BenchCluster::start(system, &Network::Loopback, "").await?.0;
        if let System::Kafka(_) = system {
            warm_up(&cluster, loader, options).await?;
        }
        clusters.push(cluster);
    }
    let time = if options.quick { SHORT_ROUND } else { ROUND };
    let mut columns = Vec::from_iter(clusters.iter().map(|cluster| (cluster.system.to_string(), Figures::default())));
    let mut kernel = Figures::default();
    for workload in (0..options.rounds()).flat_map(|_| wanted_workloads(options)) {
        for (cluster, (_, figures)) in clusters.iter().zip(&mut columns) {
            workload.measure(cluster, loader, time, figures).await?;
            wait_until_quiet(cluster, MAX_COOL_DOWN).await?;
        }
        if workload.part == PerformancePart::Large {
            kernel.add("batches of 1 MiB: CPU, s/GB", Better::Lower, kernel_baseline::cpu_seconds_per_gigabyte()?);
        }
    }
    for (cluster, (_, figures)) in clusters.iter().zip(&mut columns) {
        figures.add("peak resident per node, MB", Better::Lower, resident_megabytes(cluster.pids(), "VmHWM")?);
    }
    report.add_table("Speed and cost", columns, "Times better")?;
    if options.wants(PerformancePart::Large) {
        report.add_table("The kernel's floor", vec![("System calls alone".to_owned(), kernel)], "")?;
    }
    if options.wants(PerformancePart::Saturation) {
        for cluster in &clusters {
            report.add_curve(saturate(cluster, loader, time / 2).await?)?;
        }
    }
    Ok(())
}

/// It is the number of requests that warms a compiler, and each kind has code of its own.
async fn warm_up(cluster: &BenchCluster<'_>, loader: &LoadGenerator, options: &PerformanceOptions) -> Result<()> {
    let is_of_small_requests = |load: &LoadPattern| {
        matches!(load, LoadPattern::SynchronousProducers { is_durable: false } | LoadPattern::Transactions)
    };
    let (began, mut best, mut level_steps) = (Instant::now(), [0.0; 2], 0);
    while began.elapsed() < MIN_WARM_UP || level_steps < 2 && began.elapsed() < MAX_WARM_UP {
        for load in wanted_workloads(options).map(|workload| workload.load).filter(|load| !is_of_small_requests(load)) {
            loader.run_on_temporary_topic(cluster, load, Duration::from_secs(2)).await?;
        }
        level_steps += 1;
        let loads = WORKLOADS.iter().map(|workload| workload.load).filter(is_of_small_requests);
        for (load, best) in loads.zip(&mut best) {
            let rate = loader.run_on_temporary_topic(cluster, load, WARM_UP_STEP).await?.rate();
            eprintln!(
                "{}: warming up, {rate:.0} records a second after {} s",
                cluster.system,
                began.elapsed().as_secs()
            );
            if rate > SIGNIFICANT_GROWTH * *best {
                (*best, level_steps) = (rate, 0);
            }
        }
    }
    wait_until_quiet(cluster, MAX_COOL_DOWN).await
}

/// Raises the rate until the system, or the client beside it, falls behind.
async fn saturate(cluster: &BenchCluster<'_>, loader: &LoadGenerator, time: Duration) -> Result<Curve> {
    let mut points = Vec::new();
    for records_a_second in RATES {
        let outcome = loader.run_on_temporary_topic(cluster, LoadPattern::FixedRate { records_a_second }, time).await?;
        eprintln!("{}: {:.0} records a second: p99 {:.2} ms", cluster.system, outcome.rate(), outcome.p99);
        points.push((outcome.rate(), outcome.p99));
        if outcome.rate() < 0.9 * f64::from(records_a_second) {
            break;
        }
    }
    Ok(Curve { system: cluster.system.to_string(), points })
}
