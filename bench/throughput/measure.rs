//! Runs the throughput benchmark on one system.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodmark_client::NewTopic;
use jepsen::process::output_of;
use tokio::time::sleep;

use super::ThroughputOptions;
use crate::cluster::{BenchCluster, ClusterSetup};
use crate::figures::{Better, Figures};
use crate::java::Java;
use crate::network::Network;
use crate::system::System;
use crate::tls::TlsSetup;
use crate::usage::{cpu_seconds, resident_megabytes};

const RECORD_BYTES: u64 = 1000;
const PARTITIONS: i32 = 6;
/// A node counts as idle this long after its last request.
const SETTLING_TIME: Duration = Duration::from_secs(15);
/// Floodmark flushes in the background a few seconds after its writes. The benchmark waits this long, so that the flush
/// counts towards its CPU time and does not overlap with the reads.
const BACKGROUND_WORK_TIME: Duration = Duration::from_secs(6);
/// The batch sizes to measure: Kafka's default `batch.size`, and a common tuned value.
const WORKLOADS: [(&str, u32); 2] = [("16 KB batches", 16 << 10), ("256 KB batches", 256 << 10)];

/// The cluster and the tools of one system's run.
struct ThroughputRun<'a> {
    java: &'a Java,
    cluster: BenchCluster<'a>,
    tls: Option<TlsSetup>,
    topics_created: u32,
}

pub async fn measure(system: System<'_>, java: &Java, options: &ThroughputOptions) -> Result<Figures> {
    let tls = options.tls.then(TlsSetup::new).transpose()?;
    let (settings, connector) =
        tls.as_ref().map(|tls| (tls.settings.as_str(), tls.connector.clone())).unwrap_or_default();
    let setup = ClusterSetup { settings, connector, ..ClusterSetup::default() };
    let (cluster, first_write) = BenchCluster::start_with(system, &Network::Loopback, setup).await?;
    let mut run = ThroughputRun { java, cluster, tls, topics_created: 0 };
    let mut figures = Figures::default();
    figures.add("launch to first acknowledged write, s", Better::Lower, first_write.as_secs_f64());
    sleep(SETTLING_TIME).await;
    figures.add("resident per idle node, MB", Better::Lower, resident_megabytes(run.cluster.pids(), "VmRSS")?);

    run.write_payloads()?;
    run.warm_up(options.comparison.announce_warm_up(system)).await?;
    for round in 1..=options.comparison.rounds {
        for (workload, batch_bytes) in WORKLOADS {
            let [written, read, cpu] = run.round(options.records, batch_bytes).await?;
            eprintln!(
                "{system}: round {round}, {workload}: {written:.0} MB/s in, {read:.0} MB/s out, {cpu:.2} CPU-s/GB"
            );
            figures.add(&format!("{workload}: produce, MB/s"), Better::Higher, written);
            figures.add(&format!("{workload}: consume, MB/s"), Better::Higher, read);
            figures.add(&format!("{workload}: broker CPU, s/GB"), Better::Lower, cpu);
        }
    }

    sleep(SETTLING_TIME).await;
    figures.add(
        "resident per idle node after the load, MB",
        Better::Lower,
        resident_megabytes(run.cluster.pids(), "VmRSS")?,
    );
    figures.add("peak resident per node, MB", Better::Lower, resident_megabytes(run.cluster.pids(), "VmHWM")?);
    Ok(figures)
}

impl ThroughputRun<'_> {
    /// Writes the payload file for ProducerPerformance. Without one, the tool generates each record byte by byte, and
    /// becomes the bottleneck.
    fn write_payloads(&self) -> Result<()> {
        let line = |number: u64| format!("{number:0width$}\n", width = RECORD_BYTES as usize);
        Ok(fs::write(self.cluster.directory.path().join("payloads"), (0..1000).map(line).collect::<String>())?)
    }

    /// Writes and reads in small batches, because it is the number of requests that warms up the JIT compiler.
    async fn warm_up(&mut self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < duration {
            let topic = self.new_topic().await?;
            self.produce(&topic, 300_000, 4096)?;
            self.consume(&topic, 300_000)?;
            self.cluster.delete_topic_and_files(&topic).await?;
        }
        Ok(())
    }

    /// Writes `records` and then reads them. Returns the write and read rates in MB/s, and the CPU seconds per GB of
    /// all three nodes together.
    async fn round(&mut self, records: u64, batch_bytes: u32) -> Result<[f64; 3]> {
        let topic = self.new_topic().await?;
        let cpu_before = cpu_seconds(self.cluster.pids())?;
        let written = self.produce(&topic, records, batch_bytes)?;
        sleep(BACKGROUND_WORK_TIME).await;
        self.cluster.flush_file_system()?;
        let read = self.consume(&topic, records)?;
        let cpu = cpu_seconds(self.cluster.pids())? - cpu_before;
        self.cluster.wait_until_replicated(&topic, records).await?;
        self.cluster.delete_topic_and_files(&topic).await?;
        let megabytes = |records: f64| records * RECORD_BYTES as f64 / 1e6;
        Ok([megabytes(written), megabytes(read), cpu / (megabytes(records as f64) / 1e3)])
    }

    async fn new_topic(&mut self) -> Result<String> {
        self.topics_created += 1;
        let name = format!("load{}", self.topics_created);
        self.cluster
            .client
            .create_topic(&NewTopic { name: name.clone(), partitions: Some(PARTITIONS), ..NewTopic::default() })
            .await?;
        self.cluster.wait_until_replicated(&name, 0).await?;
        Ok(name)
    }

    fn tool(&self, class: &str, topic: &str, records: u64) -> Command {
        let mut tool = self.java.tool(&format!("org.apache.kafka.tools.{class}"));
        tool.args([
            "--bootstrap-server",
            &self.cluster.bootstrap(),
            "--topic",
            topic,
            "--num-records",
            &records.to_string(),
        ]);
        if let Some(tls) = &self.tls {
            tool.arg("--command-config").arg(&tls.client_file);
        }
        tool
    }

    /// Runs ProducerPerformance, and returns its rate in records per second.
    fn produce(&self, topic: &str, records: u64, batch_bytes: u32) -> Result<f64> {
        let mut tool = self.tool("ProducerPerformance", topic, records);
        tool.args(["--throughput", "-1", "--command-property", "acks=all", &format!("batch.size={batch_bytes}")]);
        let output = output_of(tool.arg("--payload-file").arg(self.cluster.directory.path().join("payloads")))?;
        let summary = output.lines().last().and_then(|line| line.strip_prefix(&format!("{records} records sent, ")));
        let rate = summary.and_then(|rest| rest.split(' ').next());
        Ok(rate.with_context(|| format!("not every record was sent:\n{output}"))?.parse()?)
    }

    /// Runs ConsumerPerformance, and returns its rate in records per second, not counting the time to join the group.
    fn consume(&self, topic: &str, records: u64) -> Result<f64> {
        let mut tool = self.tool("ConsumerPerformance", topic, records);
        let output = output_of(tool.args(["--timeout", "60000"]))?;
        let column = |name: &str| -> Result<f64> {
            let (header, values) = output.lines().rev().nth(1).zip(output.lines().last()).unwrap_or_default();
            let found = header.split(", ").zip(values.split(", ")).find(|&(column, _)| column == name);
            Ok(found.with_context(|| format!("there is no {name} in:\n{output}"))?.1.parse()?)
        };
        ensure!(column("data.consumed.in.nMsg")? == records as f64, "not every record was read:\n{output}");
        column("fetch.nMsg.sec")
    }
}
