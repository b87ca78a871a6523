//! All three replicas compact a log of 1 GB, of which less than half survives.
//!
//! The log is written with `cleanup.policy=delete`, so that compaction begins only when that setting is changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use floodmark_client::ConfigResource;

use super::{add_round, poll_until};
use crate::cluster::{BenchCluster, NODES};
use crate::figures::Figures;
use crate::network::Network;
use crate::performance::PerformanceOptions;
use crate::performance::load::{LoadGenerator, LoadPattern, wait_for_background_flush};
use crate::performance::memory::touch_free_memory;
use crate::performance::report::PerformanceReport;
use crate::performance::steady_producer::{AcknowledgementTimes, SteadyProducer};
use crate::system::System;
use crate::usage::bytes_read;
use crate::wait::{WAIT_TIMEOUT, becomes_true_within};

const RECORDS: u64 = 1_000_000;
const LOAD: LoadPattern = LoadPattern::Keyed { records: RECORDS, keys: RECORDS / 2 };
const BROKER_SETTINGS: &str = "log.cleaner.backoff.ms=100\n";
/// Only rolled segments are compacted, so the log must have several.
const SEGMENT_BYTES: (&str, &str) = ("segment.bytes", "104857600");
/// Compaction counts as begun once the nodes have read this much, which is several times what the steady producer
/// makes them read in [`MAX_START_DELAY`].
const BYTES_READ_AT_START: u64 = 30_000_000;
const MAX_START_DELAY: Duration = Duration::from_secs(3);

/// A segment file as it was before compaction.
struct OriginalSegment {
    path: PathBuf,
    inode: u64,
}

pub async fn run(
    floodmark: &Path,
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let cluster = BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, BROKER_SETTINGS).await?.0;
    let mut figures = Figures::default();
    for _ in 0..options.rounds() {
        let topic = generator.new_topic_with_setting(&cluster, LOAD, Some(SEGMENT_BYTES)).await?;
        let written = generator.write_and_verify(&cluster, &topic, LOAD, WAIT_TIMEOUT).await?.records;
        ensure!(written == RECORDS, "only {written} records of the log were written in time");
        wait_for_background_flush(&cluster).await?;
        let alone = SteadyProducer::start(&cluster, generator).await?.time_for(options.round_time()).await?;
        let beside_work = time_during_compaction(&cluster, generator, &topic).await?;
        add_round(&mut figures, &alone, &beside_work);
        cluster.delete_topic_and_files(&topic).await?;
    }
    report.add_column("A steady producer while three replicas compact 1 GB each", "Floodmark", figures)
}

async fn time_during_compaction(
    cluster: &BenchCluster<'_>,
    generator: &LoadGenerator,
    topic: &str,
) -> Result<AcknowledgementTimes> {
    let segments = rolled_segments(cluster, topic)?;
    let size_before = cluster.stored_bytes(topic)?;
    touch_free_memory();
    let producer = SteadyProducer::start(cluster, generator).await?;

    let read_before = bytes_read(cluster.pids())?;
    cluster.client.alter_settings(ConfigResource::Topic(topic), &[("cleanup.policy", Some("compact"))]).await?;
    let has_begun = async || Ok(bytes_read(cluster.pids())? - read_before > BYTES_READ_AT_START);
    ensure!(becomes_true_within(MAX_START_DELAY, has_begun).await?, "compaction has not begun");
    ensure!(segments.iter().all(OriginalSegment::exists), "a segment was compacted before the timed period");

    let has_ended = async || Ok(!segments.iter().any(OriginalSegment::exists));
    let times = producer.time_during(poll_until("every rolled segment is compacted", has_ended)).await?;
    for node in NODES {
        let size = cluster.stored_bytes_on(node, topic)?;
        ensure!(size < size_before / 4 * 3, "after compaction, node {node} still has {size} of {size_before} bytes");
    }
    Ok(times)
}

/// All segments of the topic's one partition on all nodes, except the active ones.
fn rolled_segments(cluster: &BenchCluster<'_>, topic: &str) -> Result<Vec<OriginalSegment>> {
    let mut segments = Vec::new();
    for node in NODES {
        let mut paths = cluster.segments(node, topic)?;
        paths.sort();
        paths.pop();
        ensure!(!paths.is_empty(), "node {node} has no rolled segment");
        for path in paths {
            let inode = fs::metadata(&path)?.ino();
            segments.push(OriginalSegment { path, inode });
        }
    }
    Ok(segments)
}

impl OriginalSegment {
    /// Compaction either deletes a segment, or puts a new file in its place.
    fn exists(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }
}
