//! Floodmark's memory and CPU time per record, at ten times the backlog and at ten times the groups.

use std::path::Path;

use anyhow::Result;

use super::load::{QueueLoad, QueueLoadGenerator, Supply};
use super::side_by_side::BATCHED_RECORDS;
use super::targets::{Column, Metric, Target, print_table};
use super::{Case, Contender, QueuesOptions};
use crate::cluster::BenchCluster;
use crate::network::Network;
use crate::system::System;
use crate::usage::resident_megabytes;

const GROUPS: u32 = 10;
/// The backlog that each of the many groups drains.
const RECORDS_PER_GROUP: u64 = 50_000;
/// A cost counts as level if it grows by at most a quarter.
const LEVEL: f64 = 0.8;
const TARGETS: [Target; 3] = [(Metric::PeakMemory, Some(LEVEL)), (Metric::Cpu, Some(LEVEL)), (Metric::Rate, None)];

pub async fn run(floodmark: &Path, generator: &QueueLoadGenerator, options: &QueuesOptions) -> Result<()> {
    let backlog =
        |factor: u32| QueueLoad::new(Supply::Backlog(u64::from(factor) * options.records(BATCHED_RECORDS)), 1);
    let groups = |factor: u32| QueueLoad {
        groups: factor * GROUPS,
        workers: 1,
        ..QueueLoad::new(Supply::Backlog(options.records(RECORDS_PER_GROUP)), 1)
    };
    let comparisons = [
        (Case::Backlog, Contender::Floodmark, "the backlog", backlog(1), backlog(10)),
        (Case::Backlog, Contender::Ordered, "the backlog, ordered by key", backlog(1), backlog(10)),
        (Case::Groups, Contender::Floodmark, "the groups", groups(1), groups(10)),
    ];
    let mut small = Column::new("Once");
    let mut large = Column::new("Ten times");
    let mut names = Vec::new();
    for (case, contender, name, small_load, large_load) in comparisons {
        if options.wants(case) && options.includes(contender) {
            measure(floodmark, generator, small_load, contender, name, &mut small).await?;
            measure(floodmark, generator, large_load, contender, name, &mut large).await?;
            names.push(name);
        }
    }
    print_table("Floodmark at ten times the scale", &large, &small, &names, &TARGETS);
    Ok(())
}

/// Runs `load` on a new cluster, so that the peak of memory is this load's alone.
async fn measure(
    floodmark: &Path,
    generator: &QueueLoadGenerator,
    load: QueueLoad,
    contender: Contender,
    name: &str,
    column: &mut Column,
) -> Result<()> {
    let (cluster, _) = BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, "").await?;
    let topic = generator.new_topic(&cluster, load).await?;
    let mut workers = generator.launch_workers(&cluster, &topic, load, contender).await?;
    workers.wait_until_ready().await?;
    let measurement = workers.measure().await?;
    Metric::PeakMemory.record(column, name, resident_megabytes(cluster.pids(), "VmHWM")?);
    Metric::Cpu.record(column, name, measurement.cpu_micros_per_record);
    Metric::Rate.record(column, name, measurement.result.rate());
    Ok(())
}
