//! Floodmark's short timeouts must not mistake a busy machine, or a pause of the whole cluster, for a failure.

mod events;
mod load;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use comfy_table::{Table, presets};
use rustix::process::Signal;
use tokio::time::sleep;

use self::events::FailoverEvents;
use self::load::{LoadTotals, SaturatingLoad};
use crate::cluster::{BenchCluster, NODES};
use crate::network::Network;
use crate::process::ChildProcess;
use crate::system::System;

const BUSY_LOOPS: usize = 2;
/// Long enough for any accusation that a pause gave rise to.
const TIME_AFTER_A_PAUSE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct FlappingOptions {
    /// How long the load runs before the first pause
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = value_parser!(u64).range(1..))]
    duration: u64,
    /// How often all three nodes are paused, with the load still running
    #[arg(long, default_value_t = 3)]
    pauses: u32,
    /// How long each pause lasts
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = value_parser!(u64).range(1..=20))]
    pause: u64,
}

pub async fn run(floodmark: &Path, options: &FlappingOptions) -> Result<()> {
    let (cluster, _) = BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, "").await?;
    let before = FailoverEvents::logged_by(&cluster)?;
    let busy_loop = |_| ChildProcess::start(Command::new("sh").args(["-c", "while :; do :; done"]));
    let busy_loops = (0..BUSY_LOOPS).map(busy_loop).collect::<Result<Vec<_>>>()?;

    let load = SaturatingLoad::new(&cluster);
    let outcome = load.run_during(load_then_pause(&cluster, &load, before, options)).await;
    drop(busy_loops);
    let (totals, events) = (load.totals(), FailoverEvents::logged_by(&cluster)?.since(before));
    println!("{}", table(totals, events));

    outcome?;
    ensure!(totals.leader_elections + events.controller_elections + events.fencings == 0, "the cluster flapped");
    FailoverEvents::ensure_they_are_logged(&cluster).await
}

/// Lets the load run, and then pauses the cluster. Records must be written and read in every stretch.
async fn load_then_pause(
    cluster: &BenchCluster<'_>,
    load: &SaturatingLoad<'_>,
    before: FailoverEvents,
    options: &FlappingOptions,
) -> Result<()> {
    let let_run = async |stretch: &str, duration| {
        let start = load.totals();
        sleep(duration).await;
        let (now, events) = (load.totals(), FailoverEvents::logged_by(cluster)?.since(before));
        eprintln!("after {stretch}: {:.0} MB written, {events}", now.megabytes_written());
        ensure!(
            now.records_written > start.records_written && now.records_read > start.records_read,
            "the load stood still in {stretch}"
        );
        Ok(())
    };
    for start in (0..options.duration).step_by(60) {
        let end = options.duration.min(start + 60);
        let_run(&format!("{end} s of load"), Duration::from_secs(end - start)).await?;
    }
    for pause in 1..=options.pauses {
        NODES.into_iter().try_for_each(|node| cluster.process(node).signal(Signal::STOP))?;
        sleep(Duration::from_secs(options.pause)).await;
        NODES.into_iter().try_for_each(|node| cluster.process(node).signal(Signal::CONT))?;
        let_run(&format!("pause {pause}"), TIME_AFTER_A_PAUSE).await?;
    }
    Ok(())
}

fn table(totals: LoadTotals, events: FailoverEvents) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(["Figure", "Count"]);
    for (figure, count) in [
        ("partition leader elections", totals.leader_elections),
        ("controller elections", events.controller_elections),
        ("fencings", events.fencings),
        ("ISR shrinks", events.isr_shrinks),
        ("records written", totals.records_written),
        ("records read", totals.records_read),
        ("MB written", totals.megabytes_written() as u64),
    ] {
        table.add_row([figure.to_owned(), count.to_string()]);
    }
    table
}
