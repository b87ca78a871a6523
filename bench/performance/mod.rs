//! The performance benchmark: throughput, CPU cost and latency compared with Kafka, and Floodmark's own costs under
//! interference and at two scales.

mod background_work;
mod disk_floor;
mod durability;
mod fetch;
mod kernel_baseline;
mod load;
mod memory;
mod mirroring;
mod parked_fetches;
mod plot;
mod reading;
mod report;
mod round_trip;
mod scale;
mod side_by_side;
mod slow_sync;
mod steady_producer;
mod workloads;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::figures::Figures;
use crate::java::Java;
use crate::system::System;
use durability::Durability;
use load::LoadGenerator;
pub use load::LoadResult;
use report::PerformanceReport;

#[derive(Args)]
pub struct PerformanceOptions {
    /// Leave out Kafka and the larger scale, and take short rounds
    #[arg(long)]
    quick: bool,
    /// Measure only these parts
    #[arg(long, value_delimiter = ',')]
    parts: Vec<PerformancePart>,
    /// How often each workload is measured on each system [default: 5, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Also run the workloads on Floodmark with write.caching=true, and on Kafka with flush.messages=1. This doubles
    /// their time
    #[arg(long)]
    both_durabilities: bool,
    /// The least time that Kafka's brokers run under load before they are measured. 0 skips the warm-up
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    warm_up: u64,
    /// The directory for the tables, the JSON and the plots
    #[arg(long, value_name = "DIRECTORY", default_value = "target/performance")]
    out: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum PerformancePart {
    /// Batches of 1 MiB
    Large,
    /// Batches of 256 KB, compressed
    Zstd,
    /// Batches of 16 KB
    Small,
    /// 32 producers, each waiting on one record
    Waiting,
    /// 32 producers, each waiting on one record, to random ones of 1,000 partitions
    Scattered,
    /// 8 producers, one record in each transaction
    Transactions,
    /// Latency from producer to consumer, at 500 records a second
    Latency,
    /// Latency from producer to consumer, at rising rates
    Saturation,
    /// What flushed writes cost on this disk, without a broker
    Disk,
    /// Reading batches of 1 MiB while nothing is written
    Reading,
    /// Latency, and the rate of one partition, with a round trip of 10 ms between brokers
    RoundTrip,
    /// A producer's p99 while a replica of another partition catches up on 2 GB
    CatchUp,
    /// A producer's p99 while another partition is compacted
    Compaction,
    /// Latency on 6 and on 1,000 partitions when every flush takes 10 ms
    SlowSync,
    /// The CPU cost of a record beside 300 fetches that wait for more bytes
    ParkedFetches,
    /// 100,000 partitions
    Partitions,
    /// 10,000 connections and 1,000 groups
    Connections,
    /// A node that is killed with 10 GB of logs
    Restart,
    /// Consumers that read a backlog, or have stopped reading
    Neighbours,
    /// floodmark mirror beside MirrorMaker 2
    Mirror,
}

impl PerformanceOptions {
    fn wants(&self, part: PerformancePart) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }

    fn rounds(&self) -> u32 {
        self.rounds.unwrap_or(if self.quick { 1 } else { 5 })
    }

    /// How long a load runs in one round.
    fn round_time(&self) -> Duration {
        Duration::from_secs(if self.quick { 3 } else { 8 })
    }

    fn warm_up(&self) -> Duration {
        Duration::from_secs(self.warm_up)
    }

    fn durabilities(&self) -> &'static [Durability] {
        if self.both_durabilities { &[Durability::Default, Durability::Reversed] } else { &[Durability::Default] }
    }
}

pub async fn run(floodmark: &Path, options: &PerformanceOptions) -> Result<()> {
    let generator = LoadGenerator::build()?;
    let mut report = PerformanceReport::new(&options.out)?;
    let needs_kafka = !options.quick && (side_by_side::is_wanted(options) || options.wants(PerformancePart::RoundTrip));
    let java = needs_kafka.then(Java::with_kafka).transpose()?;
    let mut systems = vec![System::Floodmark(floodmark)];
    systems.extend(java.as_ref().map(System::Kafka));
    if side_by_side::is_wanted(options) {
        side_by_side::run(&systems, &generator, options, &mut report).await?;
    }
    if options.wants(PerformancePart::Disk) && !side_by_side::measures_disk_floor(options) {
        let mut figures = Figures::default();
        for _ in 0..options.rounds() {
            disk_floor::measure(options.round_time(), &mut figures)?;
        }
        disk_floor::add_table(&mut report, figures)?;
    }
    if options.wants(PerformancePart::RoundTrip) {
        round_trip::run(&systems, &generator, options, &mut report).await?;
    }
    if options.wants(PerformancePart::CatchUp) {
        background_work::catch_up::run(floodmark, &generator, options, &mut report).await?;
    }
    if options.wants(PerformancePart::Compaction) {
        background_work::compaction::run(floodmark, &generator, options, &mut report).await?;
    }
    if options.wants(PerformancePart::SlowSync) {
        slow_sync::run(floodmark, &generator, options, &mut report).await?;
    }
    if options.wants(PerformancePart::ParkedFetches) {
        parked_fetches::run(floodmark, &generator, options, &mut report).await?;
    }
    if options.wants(PerformancePart::Mirror) {
        mirroring::run(floodmark, &generator, options, &mut report).await?;
    }
    scale::run(floodmark, &generator, options, &mut report).await
}
