//! The performance benchmark: throughput, CPU cost and latency compared with Kafka, and Floodmark's own costs at two
//! scales.

mod kernel_baseline;
mod load;
mod memory;
mod mirroring;
mod plot;
mod report;
mod scale;
mod side_by_side;
mod workloads;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::java::Java;
use crate::system::System;
use load::LoadGenerator;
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
    /// 32 producers, each waiting on one record, with flush.messages=1
    Durable,
    /// 32 producers, each waiting on one record, to random ones of 1,000 partitions
    Scattered,
    /// 8 producers, one record in each transaction
    Transactions,
    /// Latency from producer to consumer, at 500 records a second
    Latency,
    /// Latency from producer to consumer, at rising rates
    Saturation,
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
}

pub async fn run(floodmark: &Path, options: &PerformanceOptions) -> Result<()> {
    let generator = LoadGenerator::build()?;
    let mut report = PerformanceReport::new(&options.out)?;
    if side_by_side::is_wanted(options) {
        let java = (!options.quick).then(Java::with_kafka).transpose()?;
        let systems = [System::Floodmark(floodmark)].into_iter().chain(java.as_ref().map(System::Kafka));
        side_by_side::run(systems.collect(), &generator, options, &mut report).await?;
    }
    if options.wants(PerformancePart::Mirror) {
        mirroring::run(floodmark, &generator, options, &mut report).await?;
    }
    scale::run(floodmark, &generator, options, &mut report).await
}
