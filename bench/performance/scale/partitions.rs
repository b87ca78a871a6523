//! Measures the cost of many partitions, a tenth of which hold data.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use floodmark_client::{
    BrokerConnection, NewTopic, Partitioner, Producer, ProducerOptions, ProducerRecord, TopicPartition,
};
use floodmark_host::os;
use floodmark_wire::{NodeId, text};
use futures_util::future::try_join_all;
use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use rustix::process::Signal;
use tokio::time::sleep;

use super::console::time_slowest_request;
use super::{Costs, idle_cpu, wait_until_flushed};
use crate::cluster::{BenchCluster, NODES, node_index, other_nodes};
use crate::usage::resident_megabytes;
use crate::wait::wait_until;

const PARTITIONS_PER_TOPIC: i32 = 1000;
/// A broker with many active partitions spreads their background flushes over this time.
const LONGEST_FLUSH_DEFERRAL: Duration = Duration::from_secs(60);
const LATEST: i64 = -1;
const PAGES: [&str; 9] = [
    "/",
    "/topics?troubled=on",
    "/topic?topic=many0",
    "/partition?topic=many0&index=999",
    "/records?topic=many0&index=999",
    "/groups",
    "/group?id=all",
    "/reassignments",
    "/timeline",
];

pub async fn measure(cluster: &BenchCluster<'_>, partitions: u32, mut costs: Costs<'_>) -> Result<()> {
    let topics = Vec::from_iter((0..partitions as i32 / PARTITIONS_PER_TOPIC).map(|number| format!("many{number}")));
    let began = Instant::now();
    for name in topics.clone() {
        cluster.create_topic(&NewTopic { name, partitions: Some(PARTITIONS_PER_TOPIC), ..NewTopic::default() }).await?;
    }
    let options = ProducerOptions { partitioner: Partitioner::RoundRobin, ..ProducerOptions::default() };
    let with_data = topics.iter().step_by(10).map(|topic| Producer::new(cluster.client.clone(), topic, options));
    let mut producers = try_join_all(with_data).await?;
    write_to_each_partition(&mut producers).await?;
    wait_for_all_leaders(cluster, &topics, &NODES.map(node_index)).await?;
    let writable = began.elapsed();
    costs.add("from the first CreateTopics until writable, s", writable.as_secs_f64());
    sleep(LONGEST_FLUSH_DEFERRAL).await;
    wait_until_flushed(cluster).await?;
    costs.add("CPU of an idle node, % of a core", idle_cpu(cluster).await?);
    costs.add("resident per idle node, MB", resident_megabytes(cluster.pids(), "VmRSS")?);
    costs.add("slowest scrape, ms", time_slowest_request(cluster, &NODES, &["/metrics"]).await?.0);

    let victim = cluster.controller().await?;
    let killed = Instant::now();
    cluster.process(victim).signal(Signal::KILL)?;
    write_to_each_partition(&mut producers).await?;
    costs.add("from kill -9 until those with data acknowledge, s", killed.elapsed().as_secs_f64());
    wait_for_all_leaders(cluster, &topics, &other_nodes(victim).map(node_index)).await?;
    costs.add("from kill -9 until all answer, s", killed.elapsed().as_secs_f64());
    measure_console_with_a_group(cluster, &topics, &other_nodes(victim), costs).await
}

/// Commits an offset for every partition in one group, and then times a metrics scrape and the console's pages.
async fn measure_console_with_a_group(
    cluster: &BenchCluster<'_>,
    topics: &[String],
    nodes: &[NodeId],
    mut costs: Costs<'_>,
) -> Result<()> {
    for topic in topics {
        let offsets = (0..PARTITIONS_PER_TOPIC).map(|index| (TopicPartition::new(topic, index), 0)).collect();
        cluster.client.commit_offsets("all", &offsets).await?;
    }
    wait_until_flushed(cluster).await?;
    let (time, scrape) = time_slowest_request(cluster, nodes, &["/metrics"]).await?;
    ensure!(
        scrape.matches("floodmark_group_lag{").count() == topics.len() * PARTITIONS_PER_TOPIC as usize,
        "some lag is missing"
    );
    costs.add("then slowest scrape with the lag of each, ms", time);
    costs.add("then slowest page of the console, ms", time_slowest_request(cluster, nodes, &PAGES).await?.0);
    Ok(())
}

async fn write_to_each_partition(producers: &mut [Producer]) -> Result<()> {
    for producer in producers.iter_mut() {
        for _ in 0..PARTITIONS_PER_TOPIC {
            producer.push(ProducerRecord { value: Some(&[0; 100]), ..ProducerRecord::default() });
        }
    }
    let deliveries = try_join_all(producers.iter_mut().map(Producer::flush)).await?;
    ensure!(
        deliveries.iter().all(|batches| batches.len() == PARTITIONS_PER_TOPIC as usize),
        "a partition was left out"
    );
    Ok(())
}

/// Waits until every partition's leader responds to ListOffsets, which only a leader that is ready to serve does.
/// `servers` are indexes into the cluster's brokers.
async fn wait_for_all_leaders(cluster: &BenchCluster<'_>, topics: &[String], servers: &[usize]) -> Result<()> {
    let host = os::current();
    let mut connections = Vec::new();
    for &server in servers {
        connections.push(BrokerConnection::connect_plaintext(&host, &cluster.servers[server], "bench").await?);
    }
    for topic in topics {
        let mut leaderless = BTreeSet::from_iter(0..PARTITIONS_PER_TOPIC);
        wait_until("every partition has a leader that answers", async || {
            for connection in &mut connections {
                let latest =
                    |&index| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(LATEST);
                let request_topic = ListOffsetsTopic::default()
                    .with_name(text(topic))
                    .with_partitions(leaderless.iter().map(latest).collect());
                let request =
                    ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![request_topic]);
                let partitions =
                    connection.call(&request, 7).await?.topics.into_iter().flat_map(|topic| topic.partitions);
                for partition in partitions.filter(|partition| partition.error_code == 0) {
                    leaderless.remove(&partition.partition_index);
                }
            }
            Ok(leaderless.is_empty())
        })
        .await?;
    }
    Ok(())
}
