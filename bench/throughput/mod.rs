//! The throughput benchmark: speed, CPU time and memory, under Kafka's own performance tools.

mod measure;

use std::path::Path;

use anyhow::Result;
use clap::Args;

use crate::comparison::ComparisonOptions;

#[derive(Args)]
pub struct ThroughputOptions {
    #[command(flatten)]
    comparison: ComparisonOptions,
    /// How many records of 1,000 bytes one round writes and reads. The disk must hold three copies
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    records: u64,
    /// Use TLS on every connection, those between nodes too
    #[arg(long)]
    tls: bool,
}

pub async fn run(floodmark: &Path, options: &ThroughputOptions) -> Result<()> {
    options
        .comparison
        .compare_systems(floodmark, async |system, java| measure::measure(system, java, options).await)
        .await
}
