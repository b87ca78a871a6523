//! Speed, CPU time and memory, under Kafka's own performance tools.

mod measure;
mod report;
mod usage;

use std::path::Path;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use crate::java::Java;
use crate::system::System;

#[derive(Args)]
pub struct Options {
    /// Run one system alone
    #[arg(long)]
    only: Option<Contender>,
    /// How long each system is driven before it is measured. Kafka's compiler needs about three minutes on two cores
    #[arg(long, value_name = "SECONDS", default_value_t = 180)]
    warm_up: u64,
    /// How often each workload is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How many records of 1,000 bytes one round writes and reads. The disk must hold three copies
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    records: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Contender {
    Floodmark,
    Kafka,
}

pub async fn run(floodmark: &Path, options: &Options) -> Result<()> {
    let java = Java::with_kafka()?;
    let systems = [(Contender::Floodmark, System::Floodmark(floodmark)), (Contender::Kafka, System::Kafka(&java))];
    let mut results = Vec::new();
    for (_, system) in systems.into_iter().filter(|&(name, _)| options.only.is_none_or(|only| only == name)) {
        results.push((system, measure::measure(system, &java, options).await.with_context(|| system.to_string())?));
    }
    println!("{}", report::table(&results));
    Ok(())
}
