//! Floodmark beside Apache Kafka: each in turn, from the same settings, driven by Kafka's own performance tools.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "benchmarks run on the real machine")]

mod cluster;
mod java;
mod measure;
mod report;
mod usage;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::java::Java;

/// Runs three nodes of each system on this machine, and prints their figures side by side. Needs Linux, Java 17 and
/// Maven.
#[derive(Parser)]
pub struct Options {
    /// Run one system alone
    #[arg(long)]
    only: Option<System>,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum System {
    Floodmark,
    Kafka,
}

/// The programs that a run starts.
pub struct Programs {
    floodmark: PathBuf,
    java: Java,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("bench/ has no parent")?;
    let programs = Programs { floodmark: build_floodmark(root)?, java: Java::with_kafka(root)? };
    let mut results = Vec::new();
    for system in
        [System::Floodmark, System::Kafka].into_iter().filter(|&system| options.only.is_none_or(|only| only == system))
    {
        results.push((
            system,
            measure::measure(system, &programs, &options).await.with_context(|| format!("{system:?}"))?,
        ));
    }
    println!("{}", report::table(&results));
    Ok(())
}

fn build_floodmark(root: &Path) -> Result<PathBuf> {
    let status = Command::new(env!("CARGO"))
        .current_dir(root)
        .args(["build", "--release", "--locked", "-p", "floodmark"])
        .status()?;
    ensure!(status.success(), "Floodmark does not build");
    let this_program = std::env::current_exe()?;
    Ok(this_program.ancestors().nth(2).context("this program is not in a target directory")?.join("release/floodmark"))
}
