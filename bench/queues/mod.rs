//! The queues benchmark: share groups beside Kafka's, the cost of ordering by key, and the cost of ten times the
//! backlog and the groups. Each figure is printed beside its target.

mod load;
mod scale;
mod side_by_side;
mod targets;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};

use load::QueueLoadGenerator;

#[derive(Args)]
pub struct QueuesOptions {
    /// Take one round of a tenth of the records, and leave out Kafka unless --only names it
    #[arg(long)]
    quick: bool,
    /// Measure only these cases
    #[arg(long, value_delimiter = ',')]
    cases: Vec<Case>,
    /// Measure only these systems
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// How often each case is measured, except for backlog and groups [default: 3, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// How long Kafka's brokers run under load before they are measured
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    warm_up: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Case {
    /// 32 workers drain one partition, and acknowledge in batches
    #[value(name = "batches-1")]
    Batches1,
    /// 32 workers drain six partitions, and acknowledge in batches
    #[value(name = "batches-6")]
    Batches6,
    /// 32 workers drain one partition, one record at a time
    #[value(name = "singly-1")]
    Singly1,
    /// 32 workers drain six partitions, one record at a time
    #[value(name = "singly-6")]
    Singly6,
    /// Latency from write to delivery, with 32 workers on one partition
    #[value(name = "latency-1")]
    Latency1,
    /// Latency from write to delivery, with 32 workers on six partitions
    #[value(name = "latency-6")]
    Latency6,
    /// Floodmark's memory and CPU time at ten times the backlog
    Backlog,
    /// Floodmark's memory and CPU time at ten times the groups
    Groups,
}

/// A system, with the settings of its share groups.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Contender {
    /// Floodmark with its defaults
    Floodmark,
    /// Floodmark with ordering by key
    Ordered,
    /// Kafka with its defaults
    Kafka,
}

impl Contender {
    fn heading(self) -> &'static str {
        match self {
            Self::Floodmark => "Floodmark",
            Self::Ordered => "Floodmark, ordered by key",
            Self::Kafka => "Kafka",
        }
    }
}

impl QueuesOptions {
    fn wants(&self, case: Case) -> bool {
        self.cases.is_empty() || self.cases.contains(&case)
    }

    fn includes(&self, contender: Contender) -> bool {
        if self.only.is_empty() { !self.quick || contender != Contender::Kafka } else { self.only.contains(&contender) }
    }

    fn rounds(&self) -> u32 {
        self.rounds.unwrap_or(if self.quick { 1 } else { 3 })
    }

    /// The size of a backlog that has `full_size` records in a full run.
    fn records(&self, full_size: u64) -> u64 {
        if self.quick { full_size / 10 } else { full_size }
    }

    /// How long latency is measured in one round.
    fn latency_time(&self) -> Duration {
        Duration::from_secs(if self.quick { 2 } else { 5 })
    }
}

pub async fn run(floodmark: &Path, options: &QueuesOptions) -> Result<()> {
    let generator = QueueLoadGenerator::build()?;
    side_by_side::run(floodmark, &generator, options).await?;
    scale::run(floodmark, &generator, options).await
}
