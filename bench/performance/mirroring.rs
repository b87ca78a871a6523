//! `floodmark mirror` and MirrorMaker 2, each copying backlogs between the same two Floodmark clusters.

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
/// Tuned for speed, and to outlast the pause in which a backlog is written.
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

/// A tool, which is paused whenever it is not being measured, and the topic that it copies.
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
    loader: &LoadGenerator,
    options: &PerformanceOptions,
    report: &mut PerformanceReport,
) -> Result<()> {
    let start = async || anyhow::Ok(BenchCluster::start(System::Floodmark(floodmark), &Network::Loopback, "").await?.0);
    let sites = ClusterPair { source: start().await?, target: start().await?, generator: loader };
    let (from, to) = (sites.source.bootstrap(), sites.target.bootstrap());
    let ours = |topic: &str| {
        let mut command = Command::new(floodmark);
        command.args(["mirror", "--from", &from, "--to", &to, "--topics", topic]);
        Ok(command)
    };
    let theirs = |topic: &str| {
        let file = sites.source.directory.path().join("mm2.properties");
        let own = format!("source.bootstrap.servers={from}\ntarget.bootstrap.servers={to}\ntopics={topic}");
        fs::write(&file, own + MIRROR_MAKER_SETTINGS)?;
        Java::mirror_maker(&file)
    };

    let mut copiers = vec![sites.start_tool("floodmark mirror", ours).await?];
    if !options.quick {
        let (mut copier, began) = (sites.start_tool("MirrorMaker 2", theirs).await?, Instant::now());
        while began.elapsed() < WARM_UP {
            sites.copy_backlog(&mut copier).await?;
        }
        copiers.push(MirrorTool { figures: Figures::default(), ..copier });
    }
    for _ in 0..options.rounds() {
        for copier in &mut copiers {
            sites.copy_backlog(copier).await?;
        }
    }
    let columns = copiers.into_iter().map(|copier| (copier.name.to_owned(), copier.figures));
    report.add_table("Mirroring", columns.collect(), "Times better")
}

impl ClusterPair<'_> {
    async fn start_tool(&self, name: &'static str, command: impl Fn(&str) -> Result<Command>) -> Result<MirrorTool> {
        let topic = self.generator.new_topic(&self.source, BACKLOG).await?;
        let process = ChildProcess::start(command(&topic)?.stdout(Stdio::null()).stderr(Stdio::null()))?;
        wait_until("the copy exists", async || Ok(self.target.client.fetch_topic_metadata(&topic).await.is_ok()))
            .await?;
        let mut copier = MirrorTool { name, process, topic, figures: Figures::default() };
        copier.process.signal(Signal::STOP).map(|()| copier)
    }

    async fn copy_backlog(&self, MirrorTool { name, process, topic, figures }: &mut MirrorTool) -> Result<()> {
        let records = self.generator.write(&self.source, topic, BACKLOG, Duration::from_secs(30)).await?.records;
        let (wanted, pid) = (end_offsets(&self.source, topic).await?, [process.id()]);
        let (began, cpu_before) = (Instant::now(), cpu_seconds(pid.into_iter())?);
        process.signal(Signal::CONT)?;
        wait_until("the backlog is copied", async || Ok(end_offsets(&self.target, topic).await? == wanted)).await?;
        let (seconds, bytes) = (began.elapsed().as_secs_f64(), (records * RECORD_BYTES) as f64);
        eprintln!("{name}: {:.0} MB/s", bytes / 1e6 / seconds);
        figures.add("MB/s", Higher, bytes / 1e6 / seconds);
        figures.add("its own CPU, s/GB", Lower, (cpu_seconds(pid.into_iter())? - cpu_before) / bytes * 1e9);
        figures.add("its peak resident, MB", Lower, resident_megabytes(pid.into_iter(), "VmHWM")?);
        process.signal(Signal::STOP)?;

        self.target.wait_until_replicated(topic, wanted.values().sum::<i64>() as u64).await?;
        for cluster in [&self.source, &self.target] {
            let seen = cluster.client.fetch_topic_metadata(topic).await?;
            for (&index, &end) in &wanted {
                cluster.client.delete_records(&[(&seen.partition_at_leader(index)?, end)]).await?.remove(0)?;
            }
            cluster.flush_file_system()?;
        }
        Ok(())
    }
}

async fn end_offsets(cluster: &BenchCluster<'_>, topic: &str) -> Result<BTreeMap<i32, i64>> {
    Ok(cluster.client.resolve_offsets(topic, &Vec::from_iter(0..PARTITIONS), StartAt::Latest).await?)
}
