//! Runs the share-group loads of the Go load generator in `bench/load`.

use std::cell::Cell;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodmark_client::{ConfigResource, NewTopic};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::Contender;
use crate::cluster::{BenchCluster, NODES};
use crate::performance::LoadResult;
use crate::programs::go_program;
use crate::usage::cpu_seconds;
use crate::wait::wait_until;

pub const WORKERS: u32 = 32;
const KEYS: u32 = 10_000;
/// The rate at which latency is measured, in records a second. Both systems sustain it on two cores.
pub const FIXED_RATE: u32 = 500;

/// What the share groups are given to do.
#[derive(Clone, Copy)]
pub struct QueueLoad {
    pub supply: Supply,
    pub partitions: i32,
    pub groups: u32,
    /// The members of each group.
    pub workers: u32,
    /// Whether a worker fetches and acknowledges one record at a time, instead of up to about 500.
    pub is_singly: bool,
}

/// Where the records come from.
#[derive(Clone, Copy)]
pub enum Supply {
    /// The topic holds this many records before the workers start.
    Backlog(u64),
    /// A producer writes at [`FIXED_RATE`] for this long, while the workers run.
    FixedRate(Duration),
}

impl QueueLoad {
    /// One group of [`WORKERS`] workers that acknowledge in batches.
    pub fn new(supply: Supply, partitions: i32) -> Self {
        Self { supply, partitions, groups: 1, workers: WORKERS, is_singly: false }
    }
}

/// The compiled load generator.
pub struct QueueLoadGenerator {
    program: PathBuf,
    names_used: Cell<u32>,
}

/// A load generator whose workers join their groups, and then wait. Dropping this kills the process.
pub struct Workers<'a> {
    cluster: &'a BenchCluster<'a>,
    _process: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

/// What one run of the workers has measured.
pub struct Measurement {
    pub result: LoadResult,
    /// The CPU time of all nodes for each accepted record, in microseconds.
    pub cpu_micros_per_record: f64,
}

impl QueueLoadGenerator {
    pub fn build() -> Result<Self> {
        Ok(Self { program: go_program("load")?, names_used: Cell::new(0) })
    }

    /// Creates a topic for `load`, writes its backlog if it has one, and returns its name.
    pub async fn new_topic(&self, cluster: &BenchCluster<'_>, load: QueueLoad) -> Result<String> {
        let name = self.new_name("jobs");
        let topic = NewTopic { name, partitions: Some(load.partitions), ..NewTopic::default() };
        cluster.create_topic(&topic).await?;
        cluster.wait_until_replicated(&topic.name, 0).await?;
        if let Supply::Backlog(records) = load.supply {
            let mut command = self.command(cluster, &topic.name, load);
            let status = command.arg("enqueue").stdout(Stdio::null()).status().await?;
            ensure!(status.success(), "{}: the load generator could not write {records} records", cluster.system);
            cluster.wait_until_replicated(&topic.name, records).await?;
            cluster.flush_file_system()?;
        }
        Ok(topic.name)
    }

    /// Starts workers in new groups, which begin at the start of `topic`.
    pub async fn launch_workers<'a>(
        &self,
        cluster: &'a BenchCluster<'a>,
        topic: &str,
        load: QueueLoad,
        contender: Contender,
    ) -> Result<Workers<'a>> {
        let is_ordered = contender == Contender::Ordered;
        let groups = Vec::from_iter((0..load.groups).map(|_| self.new_name("workers")));
        for group in &groups {
            configure_group(cluster, group, is_ordered).await?;
        }
        let mut command = self.command(cluster, topic, load);
        command.args([
            format!("-groups={}", groups.join(",")),
            format!("-workers={}", load.workers),
            format!("-singly={}", load.is_singly),
            format!("-ordered={is_ordered}"),
        ]);
        command.arg(if let Supply::Backlog(_) = load.supply { "drain" } else { "dispatch" });
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) = process.stdin.take().zip(process.stdout.take()).context("a pipe is missing")?;
        Ok(Workers { cluster, _process: process, input, output: BufReader::new(output).lines() })
    }

    fn command(&self, cluster: &BenchCluster<'_>, topic: &str, load: QueueLoad) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["-servers", &cluster.bootstrap(), "-topic", topic]).kill_on_drop(true);
        command.args([format!("-partitions={}", load.partitions), format!("-keys={KEYS}")]);
        match load.supply {
            Supply::Backlog(records) => command.arg(format!("-records={records}")),
            Supply::FixedRate(time) => {
                command.args([format!("-rate={FIXED_RATE}"), format!("-duration={}ms", time.as_millis())])
            }
        };
        command
    }

    fn new_name(&self, prefix: &str) -> String {
        let number = self.names_used.get();
        self.names_used.set(number + 1);
        format!("{prefix}{number:04}")
    }
}

/// Gives a new group its settings, and waits until every node has them.
async fn configure_group(cluster: &BenchCluster<'_>, group: &str, is_ordered: bool) -> Result<()> {
    const OFFSET_RESET: &str = "share.auto.offset.reset";
    let mut settings = vec![(OFFSET_RESET, Some("earliest"))];
    if is_ordered {
        settings.push(("floodmark.share.ordering", Some("key")));
    }
    let resource = ConfigResource::Group(group);
    let altered = cluster.client.alter_settings(resource, &settings).await;
    altered.with_context(|| format!("{}: cannot configure {group}", cluster.system))?;
    for node in NODES {
        let client = cluster.client_of(node);
        // The settings of one request apply together, so one of them stands for all.
        wait_until(&format!("node {node} has the settings of {group}"), async || {
            let shown = client.describe_settings(resource).await?;
            Ok(shown.iter().any(|setting| setting.name == OFFSET_RESET && setting.value.as_deref() == Some("earliest")))
        })
        .await?;
    }
    Ok(())
}

impl Workers<'_> {
    /// Waits until every worker has its partitions.
    pub async fn wait_until_ready(&mut self) -> Result<()> {
        let line = self.read_line().await?;
        ensure!(line == "ready", "the load generator printed {line:?} instead of \"ready\"");
        Ok(())
    }

    /// Lets the ready workers run until every record is accepted. The load generator fails unless each group got each
    /// record exactly once, and every acceptance was confirmed.
    pub async fn measure(mut self) -> Result<Measurement> {
        let cpu_before = cpu_seconds(self.cluster.pids())?;
        self.input.write_all(b"start\n").await.context("the load generator has ended early")?;
        let result: LoadResult = serde_json::from_str(&self.read_line().await?)?;
        let cpu = cpu_seconds(self.cluster.pids())? - cpu_before;
        Ok(Measurement { cpu_micros_per_record: 1e6 * cpu / result.records as f64, result })
    }

    async fn read_line(&mut self) -> Result<String> {
        let line = self.output.next_line().await?;
        line.with_context(|| format!("{}: the load generator has failed, and says why above", self.cluster.system))
    }
}
