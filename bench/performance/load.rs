//! Runs the Go load generator in `bench/load` against a cluster.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use floodmark_client::NewTopic;
use serde::Deserialize;
use tokio::process::Command;

use crate::cluster::BenchCluster;
use crate::programs::go_program;

/// The number of partitions in every pattern but `ScatteredProducers`.
pub const PARTITIONS: i32 = 6;
/// The size of a record in the `Stream`, `Backlog` and `FixedRate` patterns.
pub const RECORD_BYTES: u64 = 1000;

/// What the load generator does.
#[derive(Clone, Copy)]
pub enum LoadPattern {
    /// One producer writes as fast as it can, while one consumer reads and checks every record.
    Stream { batch_bytes: u32, is_compressed: bool, max_records: u64 },
    /// One producer writes as fast as it can, and nobody reads.
    Backlog { records: u64 },
    /// One producer writes a gigabyte of zeros, and nobody reads.
    Zeros,
    /// 32 producers each wait for one record's acknowledgement before sending the next. `is_durable` sets
    /// `flush.messages=1` on the topic.
    SynchronousProducers { is_durable: bool },
    /// Like `SynchronousProducers`, but each record goes to a random one of 1,000 partitions.
    ScatteredProducers,
    /// 8 producers each write one record per transaction.
    Transactions,
    /// One producer writes at a steady rate, and the latency to the consumer is measured.
    FixedRate { records_a_second: u32 },
}

/// What the load generator prints. `median` and `p99` are latencies in milliseconds.
#[derive(Deserialize)]
pub struct LoadResult {
    pub records: u64,
    pub seconds: f64,
    pub median: f64,
    pub p99: f64,
}

/// The compiled load generator.
pub struct LoadGenerator {
    program: PathBuf,
    topics_created: Cell<u32>,
}

impl LoadGenerator {
    pub fn build() -> Result<Self> {
        Ok(Self { program: go_program("load")?, topics_created: Cell::new(0) })
    }

    /// Creates a topic that suits `load`, waits until its replicas are in sync, and returns its name.
    pub async fn new_topic(&self, cluster: &BenchCluster<'_>, load: LoadPattern) -> Result<String> {
        let number = self.topics_created.get();
        self.topics_created.set(number + 1);
        let name = format!("load{number:04}");
        let is_durable = matches!(load, LoadPattern::SynchronousProducers { is_durable: true });
        let settings = Vec::from_iter(is_durable.then(|| ("flush.messages".to_owned(), "1".to_owned())));
        let topic = NewTopic { name, partitions: Some(load.partitions()), settings, ..NewTopic::default() };
        cluster.create_topic(&topic).await?;
        cluster.wait_until_replicated(&topic.name, 0).await?;
        Ok(topic.name)
    }

    /// Runs `load` against an empty topic, and then requires every replica to hold every record. If the pattern has a
    /// consumer, the generator itself fails unless that got every record.
    pub async fn write_and_verify(
        &self,
        cluster: &BenchCluster<'_>,
        topic: &str,
        load: LoadPattern,
        duration: Duration,
    ) -> Result<LoadResult> {
        let result = self.write(cluster, topic, load, duration).await?;
        let markers = if matches!(load, LoadPattern::Transactions) { result.records } else { 0 };
        cluster.wait_until_replicated(topic, result.records + markers).await?;
        // Only the check that all replicas have the same size matters here.
        cluster.stored_bytes(topic)?;
        Ok(result)
    }

    /// Runs `load` without checking the replicas, so the topic need not be empty.
    pub async fn write(
        &self,
        cluster: &BenchCluster<'_>,
        topic: &str,
        load: LoadPattern,
        duration: Duration,
    ) -> Result<LoadResult> {
        let mut command = Command::new(&self.program);
        command.args([
            "-servers",
            &cluster.bootstrap(),
            "-topic",
            topic,
            &format!("-partitions={}", load.partitions()),
            &format!("-duration={}ms", duration.as_millis()),
        ]);
        let output = command.args(load.arguments().split(' ')).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}: {}", cluster.system, String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// Creates a topic, runs and verifies `load` on it, and deletes it.
    pub async fn run_on_temporary_topic(
        &self,
        cluster: &BenchCluster<'_>,
        load: LoadPattern,
        duration: Duration,
    ) -> Result<LoadResult> {
        let topic = self.new_topic(cluster, load).await?;
        let result = self.write_and_verify(cluster, &topic, load, duration).await?;
        cluster.delete_topic_and_files(&topic).await?;
        Ok(result)
    }

    /// Creates a topic that holds `bytes` of records, all flushed to disk, and returns its name.
    pub async fn create_filled_topic(&self, cluster: &BenchCluster<'_>, bytes: u64) -> Result<String> {
        let load = LoadPattern::Backlog { records: bytes / RECORD_BYTES };
        let topic = self.new_topic(cluster, load).await?;
        self.write_and_verify(cluster, &topic, load, Duration::from_secs(3600)).await?;
        cluster.flush_file_system()?;
        Ok(topic)
    }
}

impl LoadPattern {
    fn partitions(self) -> i32 {
        if let Self::ScatteredProducers = self { 1000 } else { PARTITIONS }
    }

    fn arguments(self) -> String {
        match self {
            Self::Stream { batch_bytes, is_compressed, max_records } => {
                format!("-batch={batch_bytes} -zstd={is_compressed} -records={max_records} stream")
            }
            Self::Backlog { records } => format!("-batch={} -records={records} fill", 256 << 10),
            Self::Zeros => "-batch=1001000 -records=1000 blank".to_owned(),
            Self::SynchronousProducers { .. } => "-producers=32 wait".to_owned(),
            Self::ScatteredProducers => "-producers=32 -random wait".to_owned(),
            Self::Transactions => "-producers=8 transact".to_owned(),
            Self::FixedRate { records_a_second } => format!("-rate={records_a_second} pace"),
        }
    }
}

impl LoadResult {
    /// Records per second.
    pub fn rate(&self) -> f64 {
        self.records as f64 / self.seconds
    }
}
