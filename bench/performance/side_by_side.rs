//! Runs the workloads on Floodmark and Kafka. Both clusters stay up and are measured alternately, so that a machine
//! whose speed drifts favours neither.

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
/// The warm-up may end once no rate has beaten its best by this factor for two steps.
const SIGNIFICANT_GROWTH: f64 = 1.05;
/// The longest wait for a cluster to go idle after its round. A JIT compiler or garbage collector that is still busy
/// would slow the other system's round.
const MAX_COOL_DOWN: Duration = Duration::from_secs(10);
/// The rates of the saturation test, in records per second.
const RATES: [u32; 10] = [500, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 150_000, 200_000, 300_000];

pub fn is_wanted(options: &PerformanceOptions) -> bool {
    options.wants(PerformancePart::Saturation) || wanted_workloads(options).next().is_some()
}

fn wanted_workloads(options: &PerformanceOptions) -> impl Iterator<Item = &'static Workload> {
    WORKLOADS.iter().filter(|workload| options.wants(workload.part))
}

pub async fn run(
    systems: Vec<System<'_>>,
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let mut clusters = Vec::new();
    for system in systems {
        let cluster = BenchCluster::start(system, &Network::Loopback, "").await?.0;
        if let System::Kafka(_) = system {
            warm_up(&cluster, generator, options).await?;
        }
        clusters.push(cluster);
    }
    let time = if options.quick { SHORT_ROUND } else { ROUND };
    let mut columns = Vec::from_iter(clusters.iter().map(|cluster| (cluster.system.to_string(), Figures::default())));
    let mut kernel = Figures::default();
    for workload in (0..options.rounds()).flat_map(|_| wanted_workloads(options)) {
        for (cluster, (_, figures)) in clusters.iter().zip(&mut columns) {
            workload.measure(cluster, generator, time, figures).await?;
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
            report.add_curve(saturate(cluster, generator, time / 2).await?)?;
        }
    }
    Ok(())
}

/// Puts Kafka under load until its throughput stops growing. The JIT compiler reacts to the number of requests, and
/// each kind of request has its own code, so every wanted workload runs and those with small requests run longest.
async fn warm_up(cluster: &BenchCluster<'_>, generator: &LoadGenerator, options: &PerformanceOptions) -> Result<()> {
    let has_small_requests = |load: &LoadPattern| {
        matches!(load, LoadPattern::SynchronousProducers { is_durable: false } | LoadPattern::Transactions)
    };
    let began = Instant::now();
    let mut best = [0.0; 2];
    let mut steps_without_growth = 0;
    while began.elapsed() < MIN_WARM_UP || steps_without_growth < 2 && began.elapsed() < MAX_WARM_UP {
        for load in wanted_workloads(options).map(|workload| workload.load).filter(|load| !has_small_requests(load)) {
            generator.run_on_temporary_topic(cluster, load, Duration::from_secs(2)).await?;
        }
        steps_without_growth += 1;
        let loads = WORKLOADS.iter().map(|workload| workload.load).filter(has_small_requests);
        for (load, best) in loads.zip(&mut best) {
            let rate = generator.run_on_temporary_topic(cluster, load, WARM_UP_STEP).await?.rate();
            eprintln!(
                "{}: warming up, {rate:.0} records a second after {} s",
                cluster.system,
                began.elapsed().as_secs()
            );
            if rate > SIGNIFICANT_GROWTH * *best {
                *best = rate;
                steps_without_growth = 0;
            }
        }
    }
    wait_until_quiet(cluster, MAX_COOL_DOWN).await
}

/// Measures latency at rising rates, until the system or the load generator falls behind.
async fn saturate(cluster: &BenchCluster<'_>, generator: &LoadGenerator, time: Duration) -> Result<Curve> {
    let mut points = Vec::new();
    for records_a_second in RATES {
        let result =
            generator.run_on_temporary_topic(cluster, LoadPattern::FixedRate { records_a_second }, time).await?;
        eprintln!("{}: {:.0} records a second: p99 {:.2} ms", cluster.system, result.rate(), result.p99);
        points.push((result.rate(), result.p99));
        if result.rate() < 0.9 * f64::from(records_a_second) {
            break;
        }
    }
    Ok(Curve { system: cluster.system.to_string(), points })
}
