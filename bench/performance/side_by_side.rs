//! Runs the workloads on Floodmark and Kafka. Both clusters stay up and are measured alternately, so that a machine
//! whose speed drifts favours neither.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::durability::Durability;
use super::load::{LoadGenerator, LoadPattern};
use super::plot::Curve;
use super::report::PerformanceReport;
use super::workloads::{WORKLOADS, Workload};
use super::{PerformanceOptions, PerformancePart, disk_floor, kernel_baseline, reading};
use crate::cluster::BenchCluster;
use crate::figures::{Better, Figures, RatioColumn};
use crate::network::Network;
use crate::system::System;
use crate::usage::resident_megabytes;
use crate::wait::{MAX_COOL_DOWN, wait_until_quiet};

const MAX_WARM_UP: Duration = Duration::from_secs(900);
const WARM_UP_STEP: Duration = Duration::from_secs(15);
/// The warm-up may end once no rate has beaten its best by this factor for two steps.
const SIGNIFICANT_GROWTH: f64 = 1.05;
/// The rates of the saturation test, in records per second.
const RATES: [u32; 10] = [500, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 150_000, 200_000, 300_000];

/// One column of the table: a system, and when it flushes.
struct Column<'a> {
    cluster: &'a BenchCluster<'a>,
    durability: Durability,
    figures: Figures,
}

pub fn is_wanted(options: &PerformanceOptions) -> bool {
    options.wants(PerformancePart::Saturation)
        || options.wants(PerformancePart::Reading)
        || wanted_workloads(options).next().is_some()
}

fn wanted_workloads(options: &PerformanceOptions) -> impl Iterator<Item = &'static Workload> {
    WORKLOADS.iter().filter(|workload| options.wants(workload.part))
}

pub async fn run(
    systems: &[System<'_>],
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let mut clusters = Vec::new();
    for &system in systems {
        let cluster = BenchCluster::start(system, &Network::Loopback, "").await?.0;
        if let System::Kafka(_) = system {
            warm_up(&cluster, generator, options).await?;
        }
        clusters.push(cluster);
    }
    if options.wants(PerformancePart::Reading) {
        compare_reading(&clusters, generator, options, report).await?;
    }
    if options.wants(PerformancePart::Saturation) {
        for cluster in &clusters {
            report.add_curve(saturate(cluster, generator, options.round_time() / 2).await?)?;
        }
    }
    if wanted_workloads(options).next().is_some() {
        compare_workloads(&clusters, generator, options, report).await?;
    }
    Ok(())
}

/// Whether the disk's floor is measured here, in the same rounds as the workloads that it is compared with.
pub fn measures_disk_floor(options: &PerformanceOptions) -> bool {
    options.wants(PerformancePart::Disk) && wanted_workloads(options).next().is_some()
}

async fn compare_workloads(
    clusters: &[BenchCluster<'_>],
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let mut columns = Vec::new();
    for &durability in options.durabilities() {
        columns.extend(clusters.iter().map(|cluster| Column { cluster, durability, figures: Figures::default() }));
    }
    let mut kernel = Figures::default();
    let mut disk = Figures::default();
    for _ in 0..options.rounds() {
        if measures_disk_floor(options) {
            disk_floor::measure(options.round_time(), &mut disk)?;
        }
        for workload in wanted_workloads(options).filter(|workload| !workload.has_many_partitions()) {
            measure_in_turns(workload, &mut columns, generator, options).await?;
            if workload.part == PerformancePart::Large {
                kernel.add("batches of 1 MiB: CPU, s/GB", Better::Lower, kernel_baseline::cpu_seconds_per_gigabyte()?);
            }
        }
    }
    for workload in wanted_workloads(options).filter(|workload| workload.has_many_partitions()) {
        for _ in 0..options.rounds() {
            measure_in_turns(workload, &mut columns, generator, options).await?;
        }
    }
    // A cluster's peak covers both of its columns, and is shown in the first.
    for column in columns.iter_mut().filter(|column| column.durability == Durability::Default) {
        let peak = resident_megabytes(column.cluster.pids(), "VmHWM")?;
        column.figures.add("peak resident per node, MB", Better::Lower, peak);
    }

    let ratios = ratio_columns(&columns);
    let with_heading = |column: Column<'_>| (column.durability.column_heading(column.cluster.system), column.figures);
    report.add_table_with_ratios("Speed and cost", columns.into_iter().map(with_heading).collect(), &ratios)?;
    if options.wants(PerformancePart::Large) {
        report.add_column("The kernel's floor", "System calls alone", kernel)?;
    }
    if measures_disk_floor(options) {
        disk_floor::add_table(report, disk)?;
    }
    Ok(())
}

/// Runs one round of `workload` for each column.
async fn measure_in_turns(
    workload: &Workload,
    columns: &mut [Column<'_>],
    generator: &LoadGenerator,
    options: &PerformanceOptions,
) -> Result<()> {
    for column in columns.iter_mut().filter(|column| workload.runs_with(column.durability)) {
        let Column { cluster, durability, figures } = column;
        workload.measure(cluster, generator, *durability, options.round_time(), figures).await?;
        wait_until_quiet(cluster, MAX_COOL_DOWN).await?;
    }
    Ok(())
}

/// Compares Floodmark with Kafka at their defaults and at equal durability, as far as `columns` allows.
fn ratio_columns(columns: &[Column<'_>]) -> Vec<RatioColumn<'static>> {
    let position = |is_kafka: bool, durability: Durability| {
        columns.iter().position(|column| {
            matches!(column.cluster.system, System::Kafka(_)) == is_kafka && column.durability == durability
        })
    };
    let comparisons = [
        ("Times better", Durability::Default, Durability::Default),
        ("Times better, both flush", Durability::Default, Durability::Reversed),
        ("Times better, neither flushes", Durability::Reversed, Durability::Default),
    ];
    let ratio = |(heading, floodmark, kafka)| {
        Some(RatioColumn { heading, subject: position(false, floodmark)?, baseline: position(true, kafka)? })
    };
    comparisons.into_iter().filter_map(ratio).collect()
}

async fn compare_reading(
    clusters: &[BenchCluster<'_>],
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let mut columns = Vec::from_iter(clusters.iter().map(|cluster| (cluster.system.to_string(), Figures::default())));
    for _ in 0..options.rounds() {
        for (cluster, (_, figures)) in clusters.iter().zip(&mut columns) {
            reading::measure(cluster, generator, options.round_time(), figures).await?;
            wait_until_quiet(cluster, MAX_COOL_DOWN).await?;
        }
    }
    report.add_table("Reading batches of 1 MiB while nothing is written", columns, "Times better")
}

/// Puts Kafka under load until its throughput stops growing. The JIT compiler reacts to the number of requests, and
/// each kind of request has its own code, so every wanted kind runs and the small ones run longest.
async fn warm_up(cluster: &BenchCluster<'_>, generator: &LoadGenerator, options: &PerformanceOptions) -> Result<()> {
    if options.warm_up().is_zero() {
        return Ok(());
    }
    let has_small_requests =
        |load: &LoadPattern| matches!(load, LoadPattern::SynchronousProducers | LoadPattern::Transactions);
    let began = Instant::now();
    let mut best = [0.0; 2];
    let mut steps_without_growth = 0;
    while began.elapsed() < options.warm_up() || steps_without_growth < 2 && began.elapsed() < MAX_WARM_UP {
        let workloads = wanted_workloads(options).filter(|workload| !workload.has_many_partitions());
        for load in workloads.map(|workload| workload.load).filter(|load| !has_small_requests(load)) {
            generator.run_on_temporary_topic(cluster, load, Duration::from_secs(2)).await?;
        }
        if options.wants(PerformancePart::Reading) {
            reading::measure(cluster, generator, Duration::from_secs(2), &mut Figures::default()).await?;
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
