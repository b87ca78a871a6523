//! Eight producers that each commit one record at a time.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use floodmark_client::NewTopic;
use jepsen::process::output_of;

use crate::cluster::Cluster;
use crate::contest::Contest;
use crate::figures::{Better, Figures};
use crate::network::Network;
use crate::programs::go_program;
use crate::system::System;
use crate::usage::cpu_seconds;

const PARTITIONS: i32 = 6;
const ROUND: Duration = Duration::from_secs(15);
/// What the load prints after its count, in order.
const LATENCIES: [&str; 4] = ["commit, median", "commit, p99", "whole transaction, median", "whole transaction, p99"];

pub async fn run(floodmark: &Path, contest: &Contest) -> Result<()> {
    let load = go_program("transactions/load")?;
    contest.hold(floodmark, async |system, _| measure(system, &load, contest).await).await
}

async fn measure(system: System<'_>, load: &Path, contest: &Contest) -> Result<Figures> {
    let (cluster, mut figures) = (Cluster::start(system, &Network::Loopback, "").await?.0, Figures::default());
    drive(&cluster, load, "warm-up", contest.warm_up(system)).await?;
    for round in 1..=contest.rounds {
        let cpu_before = cpu_seconds(cluster.pids())?;
        let measured = drive(&cluster, load, &format!("round{round}"), ROUND).await?;
        let cpu = cpu_seconds(cluster.pids())? - cpu_before;
        let (&count, latencies) = measured.split_first().context("the load has printed nothing")?;
        eprintln!("{system}: round {round}: {count} transactions, and {latencies:?} ms");
        figures.add("transactions a second", Better::Higher, count / ROUND.as_secs_f64());
        for (name, &latency) in LATENCIES.iter().zip(latencies) {
            figures.add(&format!("{name}, ms"), Better::Lower, latency);
        }
        figures.add("broker CPU for each, µs", Better::Lower, 1e6 * cpu / count);
    }
    Ok(figures)
}

async fn drive(cluster: &Cluster<'_>, load: &Path, topic: &str, time: Duration) -> Result<Vec<f64>> {
    cluster
        .create_topic(&NewTopic { name: topic.to_owned(), partitions: Some(PARTITIONS), ..NewTopic::default() })
        .await?;
    cluster.until_replicated(topic, 0).await?;
    let printed = output_of(Command::new(load).args([&cluster.bootstrap(), topic, &format!("{}s", time.as_secs())]))?;
    let measured: Vec<f64> = printed.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
    // Each transaction is a record and a marker.
    cluster.until_replicated(topic, 2 * measured.first().map_or(0, |&count| count as u64)).await?;
    Ok(measured)
}
