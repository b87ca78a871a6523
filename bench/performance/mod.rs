//! Speed, cost and latency beside Kafka, and Floodmark's cost at two scales.

mod floor;
mod load;
mod memory;
mod mirroring;
mod plot;
mod race;
mod report;
mod scale;
mod workloads;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::java::Java;
use crate::system::System;
use load::Loader;
use report::Report;

#[derive(Args)]
pub struct Options {
    /// Leave out Kafka and the larger scale, and take short rounds
    #[arg(long)]
    quick: bool,
    /// Measure only these
    #[arg(long, value_delimiter = ',')]
    parts: Vec<Part>,
    /// How often each workload is measured on each system [default: 5, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// The directory for the tables, the JSON and the plots
    #[arg(long, value_name = "DIRECTORY", default_value = "target/performance")]
    out: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Batches of 1 MiB
    Large,
    /// Batches of 256 KB, compressed
    Zstd,
    /// Batches of 16 KB
    Small,
    /// 32 producers, each waiting on one record
    Waiting,
    /// The same with flush.messages=1
    Durable,
    /// 8 producers, one record in each transaction
    Transactions,
    /// From producer to consumer, at 500 records a second
    Latency,
    /// That latency at rising rates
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

impl Options {
    fn wants(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }

    fn rounds(&self) -> u32 {
        self.rounds.unwrap_or(if self.quick { 1 } else { 5 })
    }
}

pub async fn run(floodmark: &Path, options: &Options) -> Result<()> {
    let (loader, mut report) = (Loader::build()?, Report::new(&options.out)?);
    if race::is_wanted(options) {
        let java = (!options.quick).then(Java::with_kafka).transpose()?;
        let systems = [System::Floodmark(floodmark)].into_iter().chain(java.as_ref().map(System::Kafka));
        race::run(systems.collect(), &loader, options, &mut report).await?;
    }
    if options.wants(Part::Mirror) {
        mirroring::run(floodmark, &loader, options, &mut report).await?;
    }
    scale::run(floodmark, &loader, options, &mut report).await
}
