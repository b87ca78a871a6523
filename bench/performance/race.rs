//! The systems side by side. All stay up and take turns, so that a machine whose speed drifts favours none.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::load::{Load, Loader};
use super::plot::Curve;
use super::report::Report;
use super::workloads::{WORKLOADS, Workload};
use super::{Options, Part, floor};
use crate::cluster::Cluster;
use crate::figures::{Better, Figures};
use crate::network::Network;
use crate::system::System;
use crate::usage::resident_megabytes;
use crate::wait::until_quiet;

const ROUND: Duration = Duration::from_secs(8);
const SHORT_ROUND: Duration = Duration::from_secs(3);
const LEAST_WARM_UP: Duration = Duration::from_secs(180);
const MOST_WARM_UP: Duration = Duration::from_secs(900);
const WARM_UP_STEP: Duration = Duration::from_secs(15);
/// A rate is level once it has not grown by this much in two steps.
const GROWTH: f64 = 1.05;
/// A compiler or a collector that is still at work would slow the next system's turn.
const AFTERMATH: Duration = Duration::from_secs(10);
const RATES: [u32; 10] = [500, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 150_000, 200_000, 300_000];

pub fn is_wanted(options: &Options) -> bool {
    options.wants(Part::Saturation) || wanted(options).next().is_some()
}

fn wanted(options: &Options) -> impl Iterator<Item = &'static Workload> {
    WORKLOADS.iter().filter(|workload| options.wants(workload.part))
}

pub async fn run(systems: Vec<System<'_>>, loader: &Loader, options: &Options, report: &mut Report) -> Result<()> {
    let mut clusters = Vec::new();
    for system in systems {
        let cluster = Cluster::start(system, &Network::Loopback, "").await?.0;
        if let System::Kafka(_) = system {
            warm_up(&cluster, loader, options).await?;
        }
        clusters.push(cluster);
    }
    let time = if options.quick { SHORT_ROUND } else { ROUND };
    let mut columns = Vec::from_iter(clusters.iter().map(|cluster| (cluster.system.to_string(), Figures::default())));
    let mut kernel = Figures::default();
    for workload in (0..options.rounds()).flat_map(|_| wanted(options)) {
        for (cluster, (_, figures)) in clusters.iter().zip(&mut columns) {
            workload.measure(cluster, loader, time, figures).await?;
            until_quiet(cluster, AFTERMATH).await?;
        }
        if workload.part == Part::Large {
            kernel.add("batches of 1 MiB: CPU, s/GB", Better::Lower, floor::cpu_seconds_per_gigabyte()?);
        }
    }
    for (cluster, (_, figures)) in clusters.iter().zip(&mut columns) {
        figures.add("peak resident per node, MB", Better::Lower, resident_megabytes(cluster.pids(), "VmHWM")?);
    }
    report.add_table("Speed and cost", columns, "Times better")?;
    if options.wants(Part::Large) {
        report.add_table("The kernel's floor", vec![("System calls alone".to_owned(), kernel)], "")?;
    }
    if options.wants(Part::Saturation) {
        for cluster in &clusters {
            report.add_curve(saturate(cluster, loader, time / 2).await?)?;
        }
    }
    Ok(())
}

/// It is the number of requests that warms a compiler, and each kind has code of its own.
async fn warm_up(cluster: &Cluster<'_>, loader: &Loader, options: &Options) -> Result<()> {
    let is_of_small_requests = |load: &Load| matches!(load, Load::Waiting { is_durable: false } | Load::Transactions);
    let (began, mut best, mut level_steps) = (Instant::now(), [0.0; 2], 0);
    while began.elapsed() < LEAST_WARM_UP || level_steps < 2 && began.elapsed() < MOST_WARM_UP {
        for load in wanted(options).map(|workload| workload.load).filter(|load| !is_of_small_requests(load)) {
            loader.run(cluster, load, Duration::from_secs(2)).await?;
        }
        level_steps += 1;
        let loads = WORKLOADS.iter().map(|workload| workload.load).filter(is_of_small_requests);
        for (load, best) in loads.zip(&mut best) {
            let rate = loader.run(cluster, load, WARM_UP_STEP).await?.rate();
            eprintln!(
                "{}: warming up, {rate:.0} records a second after {} s",
                cluster.system,
                began.elapsed().as_secs()
            );
            if rate > GROWTH * *best {
                (*best, level_steps) = (rate, 0);
            }
        }
    }
    until_quiet(cluster, AFTERMATH).await
}

/// Raises the rate until the system, or the client beside it, falls behind.
async fn saturate(cluster: &Cluster<'_>, loader: &Loader, time: Duration) -> Result<Curve> {
    let mut points = Vec::new();
    for records_a_second in RATES {
        let outcome = loader.run(cluster, Load::Pace { records_a_second }, time).await?;
        eprintln!("{}: {:.0} records a second: p99 {:.2} ms", cluster.system, outcome.rate(), outcome.p99);
        points.push((outcome.rate(), outcome.p99));
        if outcome.rate() < 0.9 * f64::from(records_a_second) {
            break;
        }
    }
    Ok(Curve { system: cluster.system.to_string(), points })
}
