//! Measures how fast a cluster serves batches of 1 MiB while nothing is being written.
//!
//! The reader parses only the batches' headers, so that it takes as little of the machine as a client can.

use std::process;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use floodmark_client::BrokerConnection;
use floodmark_wire::records::BatchHeader;
use futures_util::future::try_join_all;

use super::fetch::{FETCH_VERSION, connect_to_leader, fetch_request, fetched_partition};
use super::load::{LoadGenerator, LoadPattern, PARTITIONS, RECORD_BYTES, wait_for_background_flush};
use crate::cluster::BenchCluster;
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::usage::{bytes_read_from_disk, cpu_seconds};
use crate::wait::WAIT_TIMEOUT;

const RECORDS: u64 = 500_000;
/// The default of a consumer's `max.partition.fetch.bytes`.
const FETCH_BYTES: i32 = 1 << 20;

/// Fills a new topic, reads it over and over for `time`, and adds the results to `figures`.
pub async fn measure(
    cluster: &BenchCluster<'_>,
    generator: &LoadGenerator,
    time: Duration,
    figures: &mut Figures,
) -> Result<()> {
    let backlog = LoadPattern::LargeBatches { partitions: PARTITIONS, max_records: RECORDS };
    let topic = generator.new_topic(cluster, backlog).await?;
    generator.write_and_verify(cluster, &topic, backlog, WAIT_TIMEOUT).await?;
    wait_for_background_flush(cluster).await?;
    let mut connections = Vec::new();
    for partition in 0..PARTITIONS {
        connections.push(connect_to_leader(cluster, &topic, partition).await?);
    }
    // The first pass is not timed. It brings back whatever has left the page cache.
    read_topic(&mut connections, &topic).await?;

    let reader_cpu = || cpu_seconds([process::id()].into_iter());
    let reader_cpu_before = reader_cpu()?;
    let broker_cpu_before = cpu_seconds(cluster.pids())?;
    let disk_bytes_before = bytes_read_from_disk(cluster.pids())?;
    let began = Instant::now();
    let mut bytes = 0.0;
    while began.elapsed() < time {
        read_topic(&mut connections, &topic).await?;
        bytes += (RECORDS * RECORD_BYTES) as f64;
    }
    let disk_bytes = bytes_read_from_disk(cluster.pids())? - disk_bytes_before;
    let measured = [
        ("MB/s", Higher, bytes / 1e6 / began.elapsed().as_secs_f64()),
        ("broker CPU, s/GB", Lower, (cpu_seconds(cluster.pids())? - broker_cpu_before) / bytes * 1e9),
        ("the reader's CPU, s/GB", Lower, (reader_cpu()? - reader_cpu_before) / bytes * 1e9),
        ("read from disk, %", Lower, 100.0 * disk_bytes as f64 / bytes),
    ];
    for (figure, better, value) in measured {
        eprintln!("{}: reading: {figure}: {value:.2}", cluster.system);
        figures.add(figure, better, value);
    }
    cluster.delete_topic_and_files(&topic).await
}

/// Reads all partitions at the same time, and fails unless they hold exactly the records that were written.
async fn read_topic(connections: &mut [BrokerConnection], topic: &str) -> Result<()> {
    let readers = connections.iter_mut().zip(0..).map(|(connection, index)| read_partition(connection, topic, index));
    let records: u64 = try_join_all(readers).await?.into_iter().sum();
    ensure!(records == RECORDS, "{RECORDS} records were written, and {records} read");
    Ok(())
}

/// Reads a partition from its start to its high watermark, and returns the number of records.
async fn read_partition(connection: &mut BrokerConnection, topic: &str, partition: i32) -> Result<u64> {
    let mut offset = 0;
    let mut records = 0;
    loop {
        let request = fetch_request(topic, partition, offset, FETCH_BYTES);
        let fetched = fetched_partition(connection.call(&request, FETCH_VERSION).await?)?;
        let batches = fetched.records.unwrap_or_default();
        let mut unread = &batches[..];
        // A response may end with part of a batch, which the next fetch asks for again.
        while let Ok(header) = BatchHeader::parse(unread)
            && header.size <= unread.len()
        {
            records += header.record_count as u64;
            offset = header.end_offset().0;
            unread = &unread[header.size..];
        }
        ensure!(unread.len() < batches.len(), "partition {partition} has no whole batch at offset {offset}");
        if offset >= fetched.high_watermark {
            return Ok(records);
        }
    }
}
