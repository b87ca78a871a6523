//! The flapping test: Floodmark's short timeouts must not mistake a busy machine, or a pause of the whole cluster, for
//! a failure.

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

/// How many processes compete with the nodes for CPU time.
const BUSY_LOOPS: usize = 2;
/// Long enough for any suspicion that a pause caused to result in an election or a fencing.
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
    let load_result = load.run_during(load_then_pause(&cluster, &load, before, options)).await;
    drop(busy_loops);
    let totals = load.totals();
    let events = FailoverEvents::logged_by(&cluster)?.since(before);
    println!("{}", table(totals, events));

    load_result?;
    ensure!(totals.leader_elections + events.controller_elections + events.fencings == 0, "the cluster flapped");
    FailoverEvents::ensure_they_are_logged(&cluster).await
}

/// Lets the load run, and then pauses and resumes the whole cluster several times. Fails unless records are both
/// written and read in every minute of load and after every pause.
async fn load_then_pause(
    cluster: &BenchCluster<'_>,
    load: &SaturatingLoad<'_>,
    before: FailoverEvents,
    options: &FlappingOptions,
) -> Result<()> {
    let run_and_require_progress = async |period: &str, duration| {
        let start = load.totals();
        sleep(duration).await;
        let now = load.totals();
        let events = FailoverEvents::logged_by(cluster)?.since(before);
        eprintln!("after {period}: {:.0} MB written, {events}", now.megabytes_written());
        ensure!(
            now.records_written > start.records_written && now.records_read > start.records_read,
            "the load stood still in {period}"
        );
        Ok(())
    };
    for start in (0..options.duration).step_by(60) {
        let end = options.duration.min(start + 60);
        run_and_require_progress(&format!("{end} s of load"), Duration::from_secs(end - start)).await?;
    }
    for pause in 1..=options.pauses {
        for node in NODES {
            cluster.process(node).signal(Signal::STOP)?;
        }
        sleep(Duration::from_secs(options.pause)).await;
        for node in NODES {
            cluster.process(node).signal(Signal::CONT)?;
        }
        run_and_require_progress(&format!("pause {pause}"), TIME_AFTER_A_PAUSE).await?;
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
