//! Measures what Floodmark's writes cost while fetches wait on the same partitions for more bytes than will arrive.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::select_all;
use kafka_protocol::messages::FetchRequest;
use tokio::time::timeout;

use super::PerformanceOptions;
use super::fetch::{FETCH_VERSION, connect_to_leader, fetch_request, fetched_partition};
use super::load::{LoadGenerator, LoadPattern, PARTITIONS};
use super::report::PerformanceReport;
use crate::cluster::BenchCluster;
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::network::Network;
use crate::system::System;
use crate::usage::cpu_seconds;
use crate::wait::{MAX_COOL_DOWN, WAIT_TIMEOUT, wait_until_quiet};

const LOAD: LoadPattern = LoadPattern::UnreadProducers;
const FETCHES: usize = 300;
/// Far more than a round writes to one partition.
const MIN_BYTES: i32 = 50 << 20;
/// How much longer than a round the fetches wait, so that they outlast the producers' start and the final check.
const EXTRA_WAIT: Duration = Duration::from_secs(5);

pub async fn run(
    floodmark: &Path,
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let cluster = BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, "").await?.0;
    let time = options.round_time();
    let mut alone = Figures::default();
    let mut beside_fetches = Figures::default();
    for _ in 0..options.rounds() {
        let topic = generator.new_topic(&cluster, LOAD).await?;
        measure_writes(&cluster, generator, &topic, time, &mut alone).await?;
        cluster.delete_topic_and_files(&topic).await?;

        let topic = generator.new_topic(&cluster, LOAD).await?;
        let writes = measure_writes(&cluster, generator, &topic, time, &mut beside_fetches);
        park_fetches_during(&cluster, &topic, time + EXTRA_WAIT, writes).await?;
        cluster.delete_topic_and_files(&topic).await?;
    }
    let columns = vec![("No consumers".to_owned(), alone), (format!("{FETCHES} parked fetches"), beside_fetches)];
    report.add_table("32 waiting producers beside parked fetches", columns, "Times worse")
}

async fn measure_writes(
    cluster: &BenchCluster<'_>,
    generator: &LoadGenerator,
    topic: &str,
    time: Duration,
    figures: &mut Figures,
) -> Result<()> {
    wait_until_quiet(cluster, MAX_COOL_DOWN).await?;
    let cpu_before = cpu_seconds(cluster.pids())?;
    let result = generator.write_and_verify(cluster, topic, LOAD, time).await?;
    let cpu_per_record = (cpu_seconds(cluster.pids())? - cpu_before) / result.records as f64;
    figures.add("broker CPU for each record, µs", Lower, 1e6 * cpu_per_record);
    figures.add("records a second", Higher, result.rate());
    Ok(())
}

/// Sends the fetches to the empty `topic`, each on its own connection, and runs `writes`. Fails unless every fetch
/// stays unanswered until the writes have ended, and then returns some of their records.
async fn park_fetches_during(
    cluster: &BenchCluster<'_>,
    topic: &str,
    max_wait: Duration,
    writes: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut connections = Vec::new();
    for partition in (0..PARTITIONS).cycle().take(FETCHES) {
        connections.push((partition, connect_to_leader(cluster, topic, partition).await?));
    }
    let mut responses = Vec::new();
    for (partition, connection) in &mut connections {
        let request = fetch_request(topic, *partition, 0, MIN_BYTES)
            .with_min_bytes(MIN_BYTES)
            .with_max_wait_ms(max_wait.as_millis().try_into()?);
        let correlation_id = connection.send(&request, FETCH_VERSION).await?;
        responses.push(connection.receive::<FetchRequest>(FETCH_VERSION, correlation_id).boxed_local());
    }
    tokio::select! {
        biased;
        _ = select_all(&mut responses) => bail!("a fetch did not stay parked until the writes had ended"),
        result = writes => result?,
    }
    for response in responses {
        let response = timeout(WAIT_TIMEOUT, response).await.context("a parked fetch was never answered")?;
        let records = fetched_partition(response?)?.records.unwrap_or_default();
        ensure!(!records.is_empty(), "a parked fetch has returned none of the records that were written");
    }
    Ok(())
}
