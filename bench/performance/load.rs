//! Running the program in `bench/load` against a topic of its own.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use floodmark_client::NewTopic;
use serde::Deserialize;
use tokio::process::Command;

use crate::cluster::BenchCluster;
use crate::programs::go_program;

pub const PARTITIONS: i32 = 6;
/// Of a stream, and at a steady pace.
pub const RECORD_BYTES: u64 = 1000;

#[derive(Clone, Copy)]
pub enum LoadPattern {
    Stream {
        batch_bytes: u32,
        is_compressed: bool,
        max_records: u64,
    },
    /// A stream that nobody reads.
    Backlog {
        records: u64,
    },
    /// A gigabyte of zeros that nobody reads.
    Zeros,
    SynchronousProducers {
        is_durable: bool,
    },
    Transactions,
    FixedRate {
        records_a_second: u32,
    },
}

/// Times are in milliseconds.
#[derive(Deserialize)]
pub struct LoadResult {
    pub records: u64,
    pub seconds: f64,
    pub median: f64,
    pub p99: f64,
}

pub struct LoadGenerator {
    program: PathBuf,
    topics_created: Cell<u32>,
}

impl LoadGenerator {
    pub fn build() -> Result<Self> {
        Ok(Self { program: go_program("load")?, topics_created: Cell::new(0) })
    }

    pub async fn new_topic(&self, cluster: &BenchCluster<'_>, load: LoadPattern) -> Result<String> {
        let name = format!("load{:04}", self.topics_created.replace(self.topics_created.get() + 1));
        let is_durable = matches!(load, LoadPattern::SynchronousProducers { is_durable: true });
        let settings = Vec::from_iter(is_durable.then(|| ("flush.messages".to_owned(), "1".to_owned())));
        let topic = NewTopic { name, partitions: Some(PARTITIONS), settings, ..NewTopic::default() };
        cluster.create_topic(&topic).await?;
        cluster.wait_until_replicated(&topic.name, 0).await?;
        Ok(topic.name)
    }

    /// It fails unless a consumer has got every record, and every replica holds them.
    pub async fn write_and_verify(
        &self,
        cluster: &BenchCluster<'_>,
        topic: &str,
        load: LoadPattern,
        time: Duration,
    ) -> Result<LoadResult> {
        let outcome = self.write(cluster, topic, load, time).await?;
        let markers = if matches!(load, LoadPattern::Transactions) { outcome.records } else { 0 };
        cluster.wait_until_replicated(topic, outcome.records + markers).await?;
        cluster.stored_bytes(topic).map(|_| outcome)
    }

    /// The same without the look at the replicas, for a topic that has been written to before.
    pub async fn write(
        &self,
        cluster: &BenchCluster<'_>,
        topic: &str,
        load: LoadPattern,
        time: Duration,
    ) -> Result<LoadResult> {
        let mut command = Command::new(&self.program);
        command.args(["-servers", &cluster.bootstrap(), "-topic", topic, &format!("-duration={}ms", time.as_millis())]);
        let output = command.args(load.arguments().split(' ')).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}: {}", cluster.system, String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// Drives a new topic, and then deletes it.
    pub async fn run_on_temporary_topic(
        &self,
        cluster: &BenchCluster<'_>,
        load: LoadPattern,
        time: Duration,
    ) -> Result<LoadResult> {
        let topic = self.new_topic(cluster, load).await?;
        let outcome = self.write_and_verify(cluster, &topic, load, time).await?;
        cluster.delete_topic_and_files(&topic).await.map(|()| outcome)
    }

    /// A new topic with so much in it, all of which is on the disk.
    pub async fn create_filled_topic(&self, cluster: &BenchCluster<'_>, bytes: u64) -> Result<String> {
        let load = LoadPattern::Backlog { records: bytes / RECORD_BYTES };
        let topic = self.new_topic(cluster, load).await?;
        self.write_and_verify(cluster, &topic, load, Duration::from_secs(3600)).await?;
        cluster.flush_file_system().map(|()| topic)
    }
}

impl LoadPattern {
    fn arguments(self) -> String {
        match self {
            Self::Stream { batch_bytes, is_compressed, max_records } => {
                format!("-batch={batch_bytes} -zstd={is_compressed} -records={max_records} stream")
            }
            Self::Backlog { records } => format!("-batch={} -records={records} fill", 256 << 10),
            Self::Zeros => "-batch=1001000 -records=1000 blank".to_owned(),
            Self::SynchronousProducers { .. } => "-producers=32 wait".to_owned(),
            Self::Transactions => "-producers=8 transact".to_owned(),
            Self::FixedRate { records_a_second } => format!("-rate={records_a_second} pace"),
        }
    }
}

impl LoadResult {
    pub fn rate(&self) -> f64 {
        self.records as f64 / self.seconds
    }
}
