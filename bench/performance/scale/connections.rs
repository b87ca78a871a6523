//! Measures the cost of many idle connections to one node, and then of a tenth as many consumer groups, each with one
//! polling member.

use std::cell::Cell;
use std::convert::Infallible;

use anyhow::{Result, ensure};
use floodmark_client::{BrokerConnection, Client, ClientOptions, GroupConsumer, NewTopic, StartAt};
use floodmark_host::os;
use futures_util::future::try_join_all;
use kafka_protocol::messages::MetadataRequest;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Costs, idle_cpu, wait_until_flushed};
use crate::cluster::BenchCluster;
use crate::usage::resident_megabytes;
use crate::wait::wait_until;

pub async fn measure(cluster: &BenchCluster<'_>, count: u32, mut costs: Costs<'_>) -> Result<()> {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
    ensure!(
        hard_limit.is_none_or(|hard_limit| hard_limit >= 2 * u64::from(count)),
        "`ulimit -Hn` is too low for {count} connections"
    );
    let host = os::current();
    let resident = || resident_megabytes(cluster.pids().take(1), "VmRSS");
    let before = resident()?;
    let mut connections = Vec::new();
    for _ in 0..count {
        let mut connection = BrokerConnection::connect_plaintext(&host, &cluster.servers[0], "bench").await?;
        connection.call(&MetadataRequest::default(), 9).await?;
        connections.push(connection);
    }
    costs.add("CPU of an idle node, % of a core", idle_cpu(cluster).await?);
    costs.add("resident for each connection, KB", 1e3 * (resident()? - before) / f64::from(count));

    cluster.create_topic(&NewTopic { name: "quiet".to_owned(), ..NewTopic::default() }).await?;
    let groups = count / 10;
    let joined = Cell::new(0);
    let members = try_join_all((0..groups).map(|number| run_group_member(cluster, number, &joined)));
    let measure_groups = async {
        wait_until("every group has formed", async || Ok(joined.get() == groups)).await?;
        wait_until_flushed(cluster).await?;
        costs.add("with the groups: CPU of a node, % of a core", idle_cpu(cluster).await?);
        costs.add("with the groups: resident, MB", resident_megabytes(cluster.pids(), "VmRSS")?);
        anyhow::Ok(())
    };
    tokio::select! {
        // The members never finish, except with an error.
        ended = members => drop(ended?),
        measured = measure_groups => measured?,
    }
    // Check that the broker has kept every idle connection open.
    for connection in &mut connections {
        connection.call(&MetadataRequest::default(), 9).await?;
    }
    Ok(())
}

/// Joins a group of its own, counts itself in `joined`, and polls for ever.
async fn run_group_member(cluster: &BenchCluster<'_>, number: u32, joined: &Cell<u32>) -> Result<Infallible> {
    let client = Client::new(os::current(), ClientOptions::new(cluster.servers.clone()));
    let mut member = GroupConsumer::new(client, &format!("group{number}"), "quiet", StartAt::Earliest);
    member.poll().await?;
    joined.set(joined.get() + 1);
    loop {
        member.poll().await?;
    }
}
