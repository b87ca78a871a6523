//! Floodmark alone, each time in a new cluster, at one size and at ten times that.

mod connections;
mod console;
mod neighbours;
mod partitions;
mod restart;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::load::Loader;
use super::report::Report;
use super::{Options, Part};
use crate::cluster::{Cluster, Setup};
use crate::figures::{Better, Figures};
use crate::network::Network;
use crate::system::System;
use crate::usage::cpu_seconds;
use crate::wait::{PATIENCE, until_quiet};

/// Long enough for a round of background syncs, or the checkpoint after it, to have begun.
const ROUND_OF_SYNCS: Duration = Duration::from_millis(5500);
const IDLE_TIME: Duration = Duration::from_secs(10);

/// Every one is the better for being lower.
struct Costs<'a>(&'a mut Figures);

pub async fn run(floodmark: &Path, loader: &Loader, options: &Options, report: &mut Report) -> Result<()> {
    let parts = [
        (Part::Partitions, "Partitions", 10_000, "partitions"),
        (Part::Connections, "Connections and groups", 1_000, "connections"),
        (Part::Restart, "A restart under load", 1, "GB on each node"),
        (Part::Neighbours, "Consumers that are behind or have stalled", 10, "stalled consumers"),
    ];
    for (part, title, smaller, unit) in parts.into_iter().filter(|&(part, ..)| options.wants(part)) {
        let mut columns = Vec::new();
        for size in [smaller].into_iter().chain((!options.quick).then_some(10 * smaller)) {
            eprintln!("{title}: {size} {unit}");
            let setup = Setup { max_open_files: (part == Part::Partitions).then_some(4096), ..Setup::default() };
            let cluster = Cluster::start_with(System::Floodmark(floodmark), &Network::Loopback, setup).await?.0;
            let mut figures = Figures::default();
            let costs = Costs(&mut figures);
            match part {
                Part::Partitions => partitions::measure(&cluster, size, costs).await?,
                Part::Connections => connections::measure(&cluster, size, costs).await?,
                Part::Restart => restart::measure(&cluster, loader, size, options.rounds(), costs).await?,
                _ => neighbours::measure(&cluster, loader, size, options.rounds(), costs).await?,
            }
            columns.push((format!("{size} {unit}"), figures));
        }
        report.add_table(title, columns, "Growth")?;
    }
    Ok(())
}

impl Costs<'_> {
    fn add(&mut self, name: &str, value: f64) {
        eprintln!("  {name}: {value:.2}");
        self.0.add(name, Better::Lower, value);
    }
}

async fn until_synced(cluster: &Cluster<'_>) -> Result<()> {
    for _ in 0..2 {
        sleep(ROUND_OF_SYNCS).await;
        until_quiet(cluster, PATIENCE).await?;
    }
    Ok(())
}

/// That of the busiest node, in percent of a core.
async fn idle_cpu(cluster: &Cluster<'_>) -> Result<f64> {
    let of_each = || cluster.pids().map(|pid| cpu_seconds([pid].into_iter())).collect::<Result<Vec<_>>>();
    let before = of_each()?;
    sleep(IDLE_TIME).await;
    let most = of_each()?.iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
    Ok(100.0 * most / IDLE_TIME.as_secs_f64())
}
