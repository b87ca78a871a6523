//! Three nodes of either system, from the same three files.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use floodmark_client::{Client, ClientOptions, NewRecord, NewTopic, Producer, ProducerOptions};
use floodmark_host::{Address, os};
use tempfile::TempDir;

use crate::{Programs, System};

const NODES: usize = 3;
const PATIENCE: Duration = Duration::from_secs(120);

/// The nodes are killed, and their data deleted, when this is dropped.
pub struct Cluster {
    nodes: Vec<Child>,
    servers: Vec<Address>,
    pub client: Client,
    pub directory: TempDir,
}

impl Cluster {
    /// Also returns the time from launching the nodes to the first write that all three acknowledged. Kafka's format
    /// step comes before that.
    pub async fn start(system: System, programs: &Programs) -> Result<(Self, Duration)> {
        let directory = TempDir::with_prefix("floodmark-bench-")?;
        let (files, servers) = write_settings(directory.path())?;
        if system == System::Kafka {
            files.iter().try_for_each(|file| programs.java.format(file))?;
        }
        let client = Client::new(os::current(), ClientOptions::new(servers.clone()));
        let (mut cluster, launched) = (Self { nodes: Vec::new(), servers, client, directory }, Instant::now());
        for file in files {
            let mut command = match system {
                System::Kafka => programs.java.broker(&file),
                System::Floodmark => {
                    let mut command = Command::new(&programs.floodmark);
                    command.arg("serve").arg(&file);
                    command
                }
            };
            let log = File::create(file.with_extension("log"))?;
            cluster.nodes.push(command.stdout(log.try_clone()?).stderr(log).spawn()?);
        }
        until("every broker is up", async || {
            Ok(cluster.client.cluster(Some(&[]), false).await.is_ok_and(|seen| seen.brokers.len() == NODES))
        })
        .await?;
        cluster.client.create_topic(&NewTopic { name: "first".to_owned(), ..NewTopic::default() }).await?;
        let mut producer = Producer::new(cluster.client.clone(), "first", ProducerOptions::default()).await?;
        producer.push(NewRecord::default());
        producer.flush().await?;
        Ok((cluster, launched.elapsed()))
    }

    pub fn bootstrap(&self) -> String {
        self.servers.iter().map(Address::to_string).collect::<Vec<_>>().join(",")
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(Child::id)
    }

    /// Waits until every replica of `topic` is in the ISR and holds all of its `records`.
    pub async fn until_replicated(&self, topic: &str, records: u64) -> Result<()> {
        until(&format!("all replicas of {topic} hold {records} records"), async || {
            let Ok(seen) = self.client.cluster(Some(&[topic]), false).await else { return Ok(false) };
            let partitions = self.client.describe_topic(&seen, &seen.topics[0]).await?.partitions;
            let ends = partitions
                .iter()
                .filter(|partition| partition.isr.len() == NODES)
                .flat_map(|partition| &partition.logs);
            let ends: Vec<i64> = ends.filter_map(|log| log.log_end).collect();
            Ok(ends.len() == NODES * partitions.len() && ends.iter().sum::<i64>() as u64 == NODES as u64 * records)
        })
        .await
    }

    /// Deletes `topic`, and waits until its files are gone and nothing is left to write out, so that no round pays
    /// for the one before.
    pub async fn discard(&self, topic: &str) -> Result<()> {
        self.client.delete_topic(topic).await?;
        until("the topic's files are gone", async || {
            let entries = (1..=NODES)
                .map(|id| fs::read_dir(self.directory.path().join(id.to_string())))
                .collect::<Result<Vec<_>, _>>()?;
            let mut names =
                entries.into_iter().flatten().flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
            Ok(!names.any(|name| name.starts_with(topic) || name.ends_with("-delete")))
        })
        .await?;
        self.until_written_out()
    }

    pub fn until_written_out(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(self.directory.path())?)?)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for node in &mut self.nodes {
            let _ = node.kill();
            let _ = node.wait();
        }
    }
}

fn write_settings(directory: &Path) -> Result<(Vec<PathBuf>, Vec<Address>)> {
    let listeners = (0..2 * NODES).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let addresses = listeners
        .iter()
        .map(|listener| Ok(Address::new("127.0.0.1", listener.local_addr()?.port())))
        .collect::<Result<Vec<_>>>()?;
    let (servers, controllers) = addresses.split_at(NODES);
    let voters = (1..).zip(controllers).map(|(id, address)| format!("{id}@{address}")).collect::<Vec<_>>().join(",");
    let mut files = Vec::new();
    for (id, (server, controller)) in (1..).zip(servers.iter().zip(controllers)) {
        let data = directory.join(id.to_string());
        let settings = format!(
            "node.id={id}\nprocess.roles=broker,controller\nlisteners=PLAINTEXT://{server},CONTROLLER://{controller}\n\
             controller.listener.names=CONTROLLER\ncontroller.quorum.voters={voters}\nlog.dirs={}\n\
             default.replication.factor=3\nmin.insync.replicas=2\ngroup.initial.rebalance.delay.ms=0\n\
             log.segment.delete.delay.ms=1000\n",
            data.display()
        );
        files.push(data.with_extension("properties"));
        fs::write(data.with_extension("properties"), settings)?;
    }
    Ok((files, servers.to_vec()))
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds().await? {
        if start.elapsed() > PATIENCE {
            bail!("it never came about that {what}");
        }
        tokio::time::sleep(Duration::from_millis(5).max(start.elapsed() / 100)).await;
    }
    Ok(())
}
