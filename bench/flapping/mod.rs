//! The flapping test: Floodmark's short timeouts must not mistake a busy machine, or a pause of the whole cluster, for
//! a failure.

mod events;
mod isr_changes;
mod load;
mod many_partitions;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use comfy_table::{Table, presets};
use rustix::process::Signal;
use tokio::time::sleep;

use self::events::FailoverEvents;
use self::load::SaturatingLoad;
use self::many_partitions::ManyPartitionsLoad;
use crate::cluster::{BenchCluster, NODES, other_nodes};
use crate::network::Network;
use crate::process::ChildProcess;
use crate::system::System;
use crate::wait::wait_until;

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
    /// Instead of writing and reading at full speed, write a small record to each of this many partitions every
    /// second. Any ISR change then also fails the run
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    partitions: Option<u32>,
}

pub async fn run(floodmark: &Path, options: &FlappingOptions) -> Result<()> {
    let (cluster, _) = BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, "").await?;
    let before = FailoverEvents::logged_by(&cluster)?;
    let busy_loop = |_| ChildProcess::start(Command::new("sh").args(["-c", "while :; do :; done"]));
    let busy_loops = (0..BUSY_LOOPS).map(busy_loop).collect::<Result<Vec<_>>>()?;

    match options.partitions {
        None => run_saturating_load(&cluster, busy_loops, before, options).await,
        Some(partitions) => run_many_partitions(&cluster, partitions, busy_loops, before, options).await,
    }
}

async fn run_saturating_load(
    cluster: &BenchCluster<'_>,
    busy_loops: Vec<ChildProcess>,
    before: FailoverEvents,
    options: &FlappingOptions,
) -> Result<()> {
    let load = SaturatingLoad::new(cluster);
    let progress = || vec![load.totals().records_written, load.totals().records_read];
    let load_result = load.run_during(load_then_pause(cluster, progress, before, options)).await;
    drop(busy_loops);
    let totals = load.totals();
    let events = FailoverEvents::logged_by(cluster)?.since(before);
    let rows = [
        ("records written", totals.records_written),
        ("records read", totals.records_read),
        ("MB written", totals.megabytes_written() as u64),
    ];
    println!("{}", table(totals.leader_elections, events, &rows));

    load_result?;
    ensure!(totals.leader_elections + events.controller_elections + events.fencings == 0, "the cluster flapped");
    FailoverEvents::ensure_they_are_logged(cluster).await?;
    Ok(())
}

async fn run_many_partitions(
    cluster: &BenchCluster<'_>,
    partitions: u32,
    busy_loops: Vec<ChildProcess>,
    before: FailoverEvents,
    options: &FlappingOptions,
) -> Result<()> {
    let load = ManyPartitionsLoad::create(cluster, partitions).await?;
    let load_result = load.run_during(load_then_pause(cluster, || load.records_written(), before, options)).await;
    drop(busy_loops);
    let events = FailoverEvents::logged_by(cluster)?.since(before);
    let leader_elections = load.leader_elections().await?;
    let isr_changes = isr_changes::count(cluster, &NODES).await?;
    let mut rows = vec![("ISR changes", isr_changes), ("records written", load.records_written().iter().sum())];
    let first_records = load.first_record_times();
    if let Some(slowest) = first_records.last() {
        let median = first_records[first_records.len() / 2];
        rows.push(("first record to a partition: median, ms", median.as_millis() as u64));
        rows.push(("first record to a partition: slowest, ms", slowest.as_millis() as u64));
        rows.push(("later records: slowest, with pauses, ms", load.slowest_later_record().as_millis() as u64));
    }
    println!("{}", table(leader_elections, events, &rows));

    load_result?;
    let flaps = leader_elections + events.controller_elections + events.fencings + events.isr_shrinks + isr_changes;
    ensure!(flaps == 0, "the cluster flapped");
    let frozen = FailoverEvents::ensure_they_are_logged(cluster).await?;
    wait_until("a real failure shows in the metrics as an ISR change", async || {
        Ok(isr_changes::count(cluster, &other_nodes(frozen)).await? > 0)
    })
    .await
}

/// Lets the load run, and then pauses and resumes the whole cluster several times. Fails unless each of the counters
/// that `progress` returns grows in every minute of load and after every pause.
async fn load_then_pause(
    cluster: &BenchCluster<'_>,
    progress: impl Fn() -> Vec<u64>,
    before: FailoverEvents,
    options: &FlappingOptions,
) -> Result<()> {
    let run_and_require_progress = async |period: &str, duration| {
        let start = progress();
        sleep(duration).await;
        let events = FailoverEvents::logged_by(cluster)?.since(before);
        eprintln!("after {period}: {events}");
        let has_progressed = progress().into_iter().zip(start).all(|(now, start)| now > start);
        ensure!(has_progressed, "the load stood still in {period}");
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

fn table(leader_elections: u64, events: FailoverEvents, load_rows: &[(&str, u64)]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(["Figure", "Value"]);
    let failover_rows = [
        ("partition leader elections", leader_elections),
        ("controller elections", events.controller_elections),
        ("fencings", events.fencings),
        ("ISR shrinks", events.isr_shrinks),
    ];
    for (figure, value) in failover_rows.iter().chain(load_rows) {
        table.add_row([figure.to_string(), value.to_string()]);
    }
    table
}
