//! Takes the same measurements of Floodmark and then of Kafka, and prints them side by side.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use crate::figures::{self, Figures};
use crate::java::Java;
use crate::system::System;

#[derive(Args)]
pub struct ComparisonOptions {
    /// Run one system alone
    #[arg(long)]
    only: Option<SystemChoice>,
    /// How long each system runs under load before it is measured. Kafka's JIT needs about three minutes on two cores
    #[arg(long, value_name = "SECONDS", default_value_t = 180)]
    warm_up: u64,
    /// How often each workload is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum SystemChoice {
    Floodmark,
    Kafka,
}

impl ComparisonOptions {
    /// Runs `measure` on each chosen system, and prints a table of the results.
    pub async fn compare_systems(
        &self,
        floodmark: &Path,
        measure: impl AsyncFn(System<'_>, &Java) -> Result<Figures>,
    ) -> Result<()> {
        let java = Java::with_kafka()?;
        let systems =
            [(SystemChoice::Floodmark, System::Floodmark(floodmark)), (SystemChoice::Kafka, System::Kafka(&java))];
        let mut results = Vec::new();
        for (_, system) in systems.into_iter().filter(|&(name, _)| self.only.is_none_or(|only| only == name)) {
            results.push((system.to_string(), measure(system, &java).await.with_context(|| system.to_string())?));
        }
        println!("{}", figures::table(&results, "Times better"));
        Ok(())
    }

    /// Prints that the warm-up of `system` begins, and returns how long it should last.
    pub fn announce_warm_up(&self, system: System<'_>) -> Duration {
        eprintln!("{system}: warming up for {} s", self.warm_up);
        Duration::from_secs(self.warm_up)
    }
}
