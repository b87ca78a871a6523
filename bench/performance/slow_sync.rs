//! Measures whether Floodmark's latency grows with the number of active partitions when every flush takes 10 ms.

use std::path::Path;

use anyhow::{Result, ensure};

use super::PerformanceOptions;
use super::load::{LoadGenerator, LoadPattern};
use super::report::PerformanceReport;
use crate::cluster::{BenchCluster, ClusterSetup};
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::network::Network;
use crate::programs::c_library;
use crate::system::System;

const SYNC_MS: u32 = 10;
const LOADS: [(&str, LoadPattern); 2] =
    [("6 partitions", LoadPattern::SynchronousProducers), ("1,000 partitions", LoadPattern::ScatteredProducers)];

pub async fn run(
    floodmark: &Path,
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let library = c_library("performance/slow_sync.c", &format!("SYNC_MS={SYNC_MS}"))?;
    let setup = ClusterSetup { preload: Some(&library), ..ClusterSetup::default() };
    let cluster = BenchCluster::start_with(System::Floodmark(floodmark), &Network::Loopback, setup).await?.0;
    let mut columns = Vec::from(LOADS.map(|(name, _)| (name.to_owned(), Figures::default())));
    for _ in 0..options.rounds() {
        for ((name, load), (_, figures)) in LOADS.into_iter().zip(&mut columns) {
            let result = generator.run_on_temporary_topic(&cluster, load, options.round_time()).await?;
            eprintln!("slow flushes, {name}: median {:.2} ms", result.median);
            ensure!(result.fastest >= f64::from(SYNC_MS), "a record was acknowledged sooner than a slow flush can end");
            figures.add("median until acknowledged, ms", Lower, result.median);
            figures.add("p99 until acknowledged, ms", Lower, result.p99);
            figures.add("records a second", Higher, result.rate());
        }
    }
    report.add_table("32 waiting producers when every flush takes 10 ms", columns, "Times worse")
}
