//! Runs the Go load generator in `bench/load` against a cluster.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use floodmark_client::{NewTopic, Partitioner, Producer, ProducerOptions, ProducerRecord};
use serde::Deserialize;
use tokio::process::Command;
use tokio::time::sleep;

use crate::cluster::BenchCluster;
use crate::programs::go_program;
use crate::system::System;
use crate::wait::{MAX_COOL_DOWN, wait_until_quiet};

/// The number of partitions in every pattern that does not say otherwise.
pub const PARTITIONS: i32 = 6;
/// The size of a record in the `Stream`, `Backlog`, `LargeBatches`, `Keyed`, `FixedRate` and `Steady` patterns.
pub const RECORD_BYTES: u64 = 1000;
/// Floodmark flushes its indexes up to five seconds after a write.
pub const BACKGROUND_FLUSH_DELAY: Duration = Duration::from_millis(5500);

/// What the load generator does.
#[derive(Clone, Copy)]
pub enum LoadPattern {
    /// One producer writes as fast as it can, while one consumer reads and checks every record.
    Stream { batch_bytes: u32, is_compressed: bool, max_records: u64 },
    /// One producer writes as fast as it can, and nobody reads.
    Backlog { records: u64 },
    /// One producer writes batches of 1 MiB as fast as it can, and nobody reads.
    LargeBatches { partitions: i32, max_records: u64 },
    /// One producer fills one partition with records whose keys are picked at random, and nobody reads.
    Keyed { records: u64, keys: u64 },
    /// One producer writes a gigabyte of zeros, and nobody reads.
    Zeros,
    /// 32 producers each wait for one record's acknowledgement before sending the next.
    SynchronousProducers,
    /// Like `SynchronousProducers`, but the records are not read back afterwards.
    UnreadProducers,
    /// Like `SynchronousProducers`, but each record goes to a random one of 1,000 partitions. Each partition gets one
    /// record beforehand, so that the creation of its files is not measured.
    ScatteredProducers,
    /// 8 producers each write one record per transaction.
    Transactions,
    /// One producer writes at a steady rate, and the latency to the consumer is measured.
    FixedRate { records_a_second: u32 },
    /// One producer writes at a steady rate until it is told to stop, and nobody reads. Only `SteadyProducer` runs it.
    Steady { records_a_second: u32 },
}

/// What the load generator prints. `fastest`, `median` and `p99` are latencies in milliseconds.
#[derive(Deserialize)]
pub struct LoadResult {
    pub records: u64,
    pub seconds: f64,
    pub fastest: f64,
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
        self.new_topic_with_setting(cluster, load, None).await
    }

    /// Like [`Self::new_topic`], with the name and the value of a topic setting.
    pub async fn new_topic_with_setting(
        &self,
        cluster: &BenchCluster<'_>,
        load: LoadPattern,
        setting: Option<(&str, &str)>,
    ) -> Result<String> {
        let number = self.topics_created.get();
        self.topics_created.set(number + 1);
        let name = format!("load{number:04}");
        let settings = Vec::from_iter(setting.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let topic = NewTopic { name, partitions: Some(load.partitions()), settings, ..NewTopic::default() };
        cluster.create_topic(&topic).await?;
        cluster.wait_until_replicated(&topic.name, 0).await?;
        if load.initial_records() > 0 {
            write_initial_records(cluster, &topic.name, load.initial_records()).await?;
        }
        Ok(topic.name)
    }

    /// Runs `load` against a new topic, and then requires every replica to hold every record. If the pattern has a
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
        cluster.wait_until_replicated(topic, load.initial_records() + result.records + markers).await?;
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
        let mut command = self.command(cluster, topic, load, duration);
        let output = command.output().await?;
        ensure!(output.status.success(), "{}: {}", cluster.system, String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// The command that runs `load`. Its process is killed when it is dropped.
    pub fn command(&self, cluster: &BenchCluster<'_>, topic: &str, load: LoadPattern, duration: Duration) -> Command {
        let mut command = Command::new(&self.program);
        command.args([
            "-servers",
            &cluster.bootstrap(),
            "-topic",
            topic,
            &format!("-partitions={}", load.partitions()),
            &format!("-existing={}", load.initial_records()),
            &format!("-duration={}ms", duration.as_millis()),
        ]);
        command.args(load.arguments().split(' ')).kill_on_drop(true);
        command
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

/// Writes `records` to the partitions in turn, and waits until the cluster has done all the work that they cause.
async fn write_initial_records(cluster: &BenchCluster<'_>, topic: &str, records: u64) -> Result<()> {
    let options = ProducerOptions { partitioner: Partitioner::RoundRobin, ..ProducerOptions::default() };
    let mut producer = Producer::new(cluster.client.clone(), topic, options).await?;
    for _ in 0..records {
        producer.push(ProducerRecord { value: Some(&[0; 100]), ..ProducerRecord::default() });
    }
    producer.flush().await?;
    cluster.wait_until_replicated(topic, records).await?;
    wait_for_background_flush(cluster).await
}

/// Waits until everything that was written is on disk, and the cluster is idle.
pub async fn wait_for_background_flush(cluster: &BenchCluster<'_>) -> Result<()> {
    if let System::Floodmark(_) = cluster.system {
        sleep(BACKGROUND_FLUSH_DELAY).await;
    }
    cluster.flush_file_system()?;
    wait_until_quiet(cluster, MAX_COOL_DOWN).await
}

impl LoadPattern {
    fn partitions(self) -> i32 {
        match self {
            Self::ScatteredProducers => 1000,
            Self::LargeBatches { partitions, .. } => partitions,
            Self::Keyed { .. } => 1,
            _ => PARTITIONS,
        }
    }

    /// How many records the topic holds before the load begins.
    fn initial_records(self) -> u64 {
        if let Self::ScatteredProducers = self { self.partitions() as u64 } else { 0 }
    }

    fn arguments(self) -> String {
        match self {
            Self::Stream { batch_bytes, is_compressed, max_records } => {
                format!("-batch={batch_bytes} -zstd={is_compressed} -records={max_records} stream")
            }
            Self::Backlog { records } => format!("-batch={} -records={records} fill", 256 << 10),
            Self::LargeBatches { max_records, .. } => format!("-batch={} -records={max_records} fill", 1 << 20),
            Self::Keyed { records, keys } => format!("-batch={} -records={records} -keys={keys} fill", 256 << 10),
            Self::Zeros => "-batch=1001000 -records=1000 blank".to_owned(),
            Self::SynchronousProducers => "-producers=32 wait".to_owned(),
            Self::UnreadProducers => "-producers=32 -unread wait".to_owned(),
            Self::ScatteredProducers => "-producers=32 -random wait".to_owned(),
            Self::Transactions => "-producers=8 transact".to_owned(),
            Self::FixedRate { records_a_second } => format!("-rate={records_a_second} pace"),
            Self::Steady { records_a_second } => format!("-rate={records_a_second} steady"),
        }
    }
}

impl LoadResult {
    /// Records per second.
    pub fn rate(&self) -> f64 {
        self.records as f64 / self.seconds
    }
}
