//! Compares `floodmark mirror` with MirrorMaker 2, each copying backlogs between the same two Floodmark clusters.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use floodmark_client::StartAt;
use rustix::process::Signal;

use super::PerformanceOptions;
use super::load::{LoadGenerator, LoadPattern, PARTITIONS, RECORD_BYTES};
use super::report::PerformanceReport;
use crate::cluster::BenchCluster;
use crate::figures::Better::{Higher, Lower};
use crate::figures::Figures;
use crate::java::Java;
use crate::network::Network;
use crate::process::ChildProcess;
use crate::system::System;
use crate::usage::{cpu_seconds, resident_megabytes};
use crate::wait::wait_until;

const BACKLOG: LoadPattern = LoadPattern::Backlog { records: 400_000 };
const WARM_UP: Duration = Duration::from_secs(180);
/// MirrorMaker's settings, tuned for throughput. Its sessions are long enough to survive being frozen while a backlog
/// is written.
const MIRROR_MAKER_SETTINGS: &str = "
clusters=source,target
source->target.enabled=true
replication.policy.class=org.apache.kafka.connect.mirror.IdentityReplicationPolicy
replication.factor=3
tasks.max=2
target.producer.batch.size=524288
target.producer.linger.ms=10
target.producer.send.buffer.bytes=-1
source.consumer.max.poll.records=5000
source.consumer.receive.buffer.bytes=-1
source.session.timeout.ms=40000
target.session.timeout.ms=40000
plugin.discovery=service_load
";

/// A running mirror tool and the topic that it copies. The process is frozen whenever it is not being measured.
struct MirrorTool {
    name: &'static str,
    process: ChildProcess,
    topic: String,
    figures: Figures,
}

struct ClusterPair<'a> {
    source: BenchCluster<'a>,
    target: BenchCluster<'a>,
    generator: &'a LoadGenerator,
}

pub async fn run(
    floodmark: &Path,
    generator: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let start = async || anyhow::Ok(BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, "").await?.0);
    let clusters = ClusterPair { source: start().await?, target: start().await?, generator };
    let from = clusters.source.bootstrap();
    let to = clusters.target.bootstrap();
    let floodmark_mirror = |topic: &str| {
        let mut command = Command::new(floodmark);
        command.args(["mirror", "--from", &from, "--to", &to, "--topics", topic]);
        Ok(command)
    };
    let mirror_maker = |topic: &str| {
        let file = clusters.source.directory.path().join("mm2.properties");
        let connection_settings =
            format!("source.bootstrap.servers={from}\ntarget.bootstrap.servers={to}\ntopics={topic}");
        fs::write(&file, connection_settings + MIRROR_MAKER_SETTINGS)?;
        Java::mirror_maker(&file)
    };

    let mut tools = vec![clusters.start_tool("floodmark mirror", floodmark_mirror).await?];
    if !options.quick {
        let mut tool = clusters.start_tool("MirrorMaker 2", mirror_maker).await?;
        let began = Instant::now();
        while began.elapsed() < WARM_UP {
            clusters.copy_backlog(&mut tool).await?;
        }
        // Discard the figures of the warm-up.
        tools.push(MirrorTool { figures: Figures::default(), ..tool });
    }
    for _ in 0..options.rounds() {
        for tool in &mut tools {
            clusters.copy_backlog(tool).await?;
        }
    }
    let columns = tools.into_iter().map(|tool| (tool.name.to_owned(), tool.figures));
    report.add_table("Mirroring", columns.collect(), "Times better")
}

impl ClusterPair<'_> {
    /// Starts a tool on a new topic, waits until it has created the copy, and freezes it.
    async fn start_tool(&self, name: &'static str, command: impl Fn(&str) -> Result<Command>) -> Result<MirrorTool> {
        let topic = self.generator.new_topic(&self.source, BACKLOG).await?;
        let process = ChildProcess::start(command(&topic)?.stdout(Stdio::null()).stderr(Stdio::null()))?;
        wait_until("the copy exists", async || Ok(self.target.client.fetch_topic_metadata(&topic).await.is_ok()))
            .await?;
        let mut tool = MirrorTool { name, process, topic, figures: Figures::default() };
        tool.process.signal(Signal::STOP)?;
        Ok(tool)
    }

    /// Writes a backlog to the source, measures how the tool copies it, and then deletes the records on both sides to
    /// free the disk space.
    async fn copy_backlog(&self, MirrorTool { name, process, topic, figures }: &mut MirrorTool) -> Result<()> {
        let records = self.generator.write(&self.source, topic, BACKLOG, Duration::from_secs(30)).await?.records;
        let source_ends = end_offsets(&self.source, topic).await?;
        let pid = [process.id()];
        let began = Instant::now();
        let cpu_before = cpu_seconds(pid.into_iter())?;
        process.signal(Signal::CONT)?;
        wait_until("the backlog is copied", async || Ok(end_offsets(&self.target, topic).await? == source_ends))
            .await?;
        let seconds = began.elapsed().as_secs_f64();
        let bytes = (records * RECORD_BYTES) as f64;
        eprintln!("{name}: {:.0} MB/s", bytes / 1e6 / seconds);
        figures.add("MB/s", Higher, bytes / 1e6 / seconds);
        figures.add("its own CPU, s/GB", Lower, (cpu_seconds(pid.into_iter())? - cpu_before) / bytes * 1e9);
        figures.add("its peak resident, MB", Lower, resident_megabytes(pid.into_iter(), "VmHWM")?);
        process.signal(Signal::STOP)?;

        self.target.wait_until_replicated(topic, source_ends.values().sum::<i64>() as u64).await?;
        for cluster in [&self.source, &self.target] {
            let metadata = cluster.client.fetch_topic_metadata(topic).await?;
            for (&index, &end) in &source_ends {
                cluster.client.delete_records(&[(&metadata.partition_at_leader(index)?, end)]).await?.remove(0)?;
            }
            cluster.flush_file_system()?;
        }
        Ok(())
    }
}

async fn end_offsets(cluster: &BenchCluster<'_>, topic: &str) -> Result<BTreeMap<i32, i64>> {
    Ok(cluster.client.resolve_offsets(topic, &Vec::from_iter(0..PARTITIONS), StartAt::Latest).await?)
}
