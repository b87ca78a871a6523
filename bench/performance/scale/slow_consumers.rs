//! Measures how a producer's latency is affected by consumers that read old data from disk, or that have stopped
//! reading their sockets.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use floodmark_wire::records::BatchHeader;
use tokio::time::{MissedTickBehavior, interval};

use super::Costs;
use crate::cluster::BenchCluster;
use crate::performance::fetch::{FETCH_VERSION, connect_to_leader, fetch_request, fetched_partition};
use crate::performance::load::{LoadGenerator, LoadPattern, PARTITIONS};
use crate::usage::resident_megabytes;

const LOAD: LoadPattern = LoadPattern::FixedRate { records_a_second: 500 };
const LOAD_TIME: Duration = Duration::from_secs(6);
const BACKLOG_BYTES: u64 = 1_000_000_000;
/// One batch at this interval is about what a gigabit link carries. Any faster, and the reader itself would take up a
/// core.
const TIME_BETWEEN_BATCHES: Duration = Duration::from_millis(8);

pub async fn measure(
    cluster: &BenchCluster<'_>,
    generator: &LoadGenerator,
    stalled: u32,
    rounds: u32,
    mut costs: Costs<'_>,
) -> Result<()> {
    let backlog = generator.create_filled_topic(cluster, BACKLOG_BYTES).await?;
    let p99 = async || anyhow::Ok(generator.run_on_temporary_topic(cluster, LOAD, LOAD_TIME).await?.p99);
    for _ in 0..rounds {
        costs.add("p99 alone, ms", p99().await?);

        let beside_a_reader = tokio::select! {
            p99 = p99() => p99?,
            Err(error) = read_from_the_disk(cluster, &backlog) => return Err(error),
        };
        costs.add("p99 beside a reader of the backlog, ms", beside_a_reader);

        // Each stalled consumer sends one large Fetch, and never reads the response.
        let mut connections = Vec::new();
        for partition in (0..PARTITIONS).cycle().take(stalled as usize) {
            let mut connection = connect_to_leader(cluster, &backlog, partition).await?;
            connection.send(&fetch_request(&backlog, partition, 0, 50 << 20), FETCH_VERSION).await?;
            connections.push(connection);
        }
        costs.add("p99 beside the stalled, ms", p99().await?);
        costs.add("resident beside the stalled, MB", resident_megabytes(cluster.pids(), "VmRSS")?);
    }
    Ok(())
}

/// Reads `topic` over and over, dropping its segments from the page cache before each pass.
async fn read_from_the_disk(cluster: &BenchCluster<'_>, topic: &str) -> Result<Infallible> {
    let mut ticker = interval(TIME_BETWEEN_BATCHES);
    ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        cluster.evict_from_page_cache(topic)?;
        for partition in 0..PARTITIONS {
            let mut connection = connect_to_leader(cluster, topic, partition).await?;
            let mut offset = 0;
            let mut end = 1;
            while offset < end {
                ticker.tick().await;
                let request = fetch_request(topic, partition, offset, 1);
                let fetched = fetched_partition(connection.call(&request, FETCH_VERSION).await?)?;
                offset = BatchHeader::parse(&fetched.records.unwrap_or_default())?.end_offset().0;
                end = fetched.high_watermark;
            }
        }
    }
}
