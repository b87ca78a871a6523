//! Three nodes of either system, from the same three files.

use std::cell::{RefCell, RefMut};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodmark_client::{Client, ClientOptions, NewTopic, Producer, ProducerOptions, ProducerRecord};
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use floodmark_wire::{ErrorCode, NodeId};
use tempfile::TempDir;

use crate::network::{Listeners, Network};
use crate::process::ChildProcess;
use crate::system::System;
use crate::wait::wait_until;

pub const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];

/// The nodes are killed, and their data deleted, when this is dropped.
pub struct BenchCluster<'a> {
    pub system: System<'a>,
    pub network: &'a Network,
    nodes: Vec<RefCell<NodeProcess>>,
    pub servers: Vec<Address>,
    pub client: Client,
    pub directory: TempDir,
}

#[derive(Default)]
pub struct ClusterSetup<'a> {
    /// Lines to add to every node's file.
    pub settings: &'a str,
    /// What a client needs under those.
    pub connector: Arc<SecureConnector>,
    pub max_open_files: Option<u32>,
}

struct NodeProcess {
    command: Command,
    process: ChildProcess,
}

impl<'a> BenchCluster<'a> {
    /// `settings` are lines to add to every node's file. Also returns the time from launching the nodes to the first
    /// write that all three acknowledged. Kafka's format step comes before that.
    pub async fn start(system: System<'a>, network: &'a Network, settings: &str) -> Result<(Self, Duration)> {
        Self::start_with(system, network, ClusterSetup { settings, ..ClusterSetup::default() }).await
    }

    pub async fn start_with(
        system: System<'a>,
        network: &'a Network,
        ClusterSetup { settings, connector: dialer, max_open_files }: ClusterSetup<'_>,
    ) -> Result<(Self, Duration)> {
        let (directory, listeners) = (TempDir::with_prefix("floodmark-bench-")?, network.listeners()?);
        let files = write_settings(directory.path(), &listeners, settings)?;
        files.iter().try_for_each(|file| system.format(file))?;
        let servers: Vec<_> = listeners.into_iter().map(|listeners| listeners.broker).collect();
        let client = Client::new(os::current(), ClientOptions { dialer, ..ClientOptions::new(servers.clone()) });
        let (mut cluster, launched) =
            (Self { system, network, nodes: Vec::new(), servers, client, directory }, Instant::now());
        for (id, file) in NODES.into_iter().zip(files) {
            let node = max_open_files.into_iter().fold(system.node_command(&file), with_open_file_limit);
            let (mut command, log) = (network.command_on_node(id, node), File::create(file.with_extension("log"))?);
            let process = ChildProcess::start(command.stdout(log.try_clone()?).stderr(log))?;
            cluster.nodes.push(RefCell::new(NodeProcess { command, process }));
        }
        wait_until("every broker is up", async || {
            Ok(cluster
                .client
                .fetch_metadata(Some(&[]), false)
                .await
                .is_ok_and(|seen| seen.brokers.len() == NODES.len()))
        })
        .await?;
        cluster.client.create_topic(&NewTopic { name: "first".to_owned(), ..NewTopic::default() }).await?;
        let mut producer = Producer::new(cluster.client.clone(), "first", ProducerOptions::default()).await?;
        producer.push(ProducerRecord::default());
        producer.flush().await?;
        Ok((cluster, launched.elapsed()))
    }

    pub fn bootstrap(&self) -> String {
        self.servers.iter().map(Address::to_string).collect::<Vec<_>>().join(",")
    }

    /// A client that asks `node` for as long as that answers.
    pub fn client_of(&self, node: NodeId) -> Client {
        Client::new(os::current(), ClientOptions::new(vec![self.servers[node_index(node)].clone()]))
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|node| node.borrow().process.id())
    }

    pub fn process(&self, node: NodeId) -> RefMut<'_, ChildProcess> {
        RefMut::map(self.nodes[node_index(node)].borrow_mut(), |node| &mut node.process)
    }

    /// Starts a node that has ended, and does not wait for it.
    pub fn restart(&self, node: NodeId) -> Result<()> {
        let mut node = self.nodes[node_index(node)].borrow_mut();
        node.process = ChildProcess::start(&mut node.command)?;
        Ok(())
    }

    /// All that `node` has printed.
    pub fn log(&self, node: NodeId) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.directory.path().join(format!("{node}.log")))?).into_owned())
    }

    /// Waits for an election that is under way.
    pub async fn controller(&self) -> Result<NodeId> {
        let ask = || async {
            match self.system {
                System::Floodmark(_) => Ok(self
                    .client
                    .fetch_metadata(Some(&[]), false)
                    .await?
                    .controller
                    .ok_or(ErrorCode::NotController)?),
                // Kafka's Metadata names a broker at random.
                System::Kafka(_) => Ok(self.client.describe_quorum().await?.leader),
            }
        };
        self.client.backoff().retry(ask).await.context("cannot find the controller")
    }

    /// Rides out an election or a pause, after which an earlier attempt may turn out to have worked.
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<()> {
        match self.client.backoff().retry(|| self.client.create_topic(topic)).await {
            Err(error) if error.code() == Some(ErrorCode::TopicAlreadyExists) => Ok(()),
            outcome => outcome.with_context(|| format!("cannot create {}", topic.name)),
        }
    }

    /// Rides out the same as [`Self::create_topic`].
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        let attempt = || async {
            match self.client.delete_topic(topic).await {
                Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => Ok(()),
                outcome => outcome,
            }
        };
        self.client.backoff().retry(attempt).await.with_context(|| format!("cannot delete {topic}"))
    }

    /// Waits until every replica of `topic` is in the ISR and holds all of its `records`.
    pub async fn wait_until_replicated(&self, topic: &str, records: u64) -> Result<()> {
        wait_until(&format!("all replicas of {topic} hold {records} records"), async || {
            let Ok(seen) = self.client.fetch_metadata(Some(&[topic]), false).await else { return Ok(false) };
            let Ok(described) = self.client.describe_topic(&seen, &seen.topics[0]).await else { return Ok(false) };
            let (partitions, replicas) = (described.partitions, NODES.len());
            let logs = partitions.iter().filter(|partition| partition.isr.len() == replicas);
            let ends: Vec<i64> = logs.flat_map(|partition| &partition.logs).filter_map(|log| log.log_end).collect();
            Ok(ends.len() == replicas * partitions.len()
                && ends.iter().sum::<i64>() as u64 == replicas as u64 * records)
        })
        .await
    }

    /// The segments that `node` has of `topic`.
    pub fn segments(&self, node: NodeId, topic: &str) -> Result<Vec<PathBuf>> {
        let (mut segments, prefix) = (Vec::new(), format!("{topic}-"));
        for log in fs::read_dir(self.directory.path().join(node.to_string()))?.flatten() {
            if log.file_name().to_string_lossy().starts_with(&prefix) {
                segments.extend(fs::read_dir(log.path())?.flatten().map(|file| file.path()));
            }
        }
        segments.retain(|file| file.extension().is_some_and(|extension| extension == "log"));
        Ok(segments)
    }

    /// What each node holds of `topic`, which must be the same.
    pub fn stored_bytes(&self, topic: &str) -> Result<u64> {
        let size = |node| self.segments(node, topic)?.iter().map(|file| Ok(fs::metadata(file)?.len())).sum();
        let sizes = NODES.into_iter().map(size).collect::<Result<Vec<u64>>>()?;
        ensure!(sizes.iter().all(|&size| size == sizes[0] && size > 0), "the replicas of {topic} hold {sizes:?} bytes");
        Ok(sizes[0])
    }

    /// Deletes `topic`, and waits until its files are gone and nothing is left to write out, so that no round pays
    /// for the one before.
    pub async fn delete_topic_and_files(&self, topic: &str) -> Result<()> {
        self.delete_topic(topic).await?;
        self.wait_until_files_are_gone(topic).await?;
        self.flush_file_system()
    }

    pub async fn wait_until_files_are_gone(&self, topic: &str) -> Result<()> {
        wait_until("the topic's files are gone", async || {
            let entries = NODES
                .iter()
                .map(|id| fs::read_dir(self.directory.path().join(id.to_string())))
                .collect::<Result<Vec<_>, _>>()?;
            let mut names =
                entries.into_iter().flatten().flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
            Ok(!names.any(|name| name.starts_with(topic) || name.ends_with("-delete")))
        })
        .await
    }

    pub fn flush_file_system(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(self.directory.path())?)?)
    }
}

/// The two nodes that are not `node`.
pub fn other_nodes(node: NodeId) -> [NodeId; 2] {
    [1, 2].map(|step| NODES[(node_index(node) + step) % NODES.len()])
}

/// The place of `node` in [`NODES`].
pub fn node_index(node: NodeId) -> usize {
    node.0 as usize - 1
}

fn with_open_file_limit(command: Command, limit: u32) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!("ulimit -n {limit} && exec \"$@\""), "sh"])
        .arg(command.get_program())
        .args(command.get_args());
    shell
}

fn write_settings(directory: &Path, listeners: &[Listeners], more: &str) -> Result<Vec<PathBuf>> {
    let nodes = NODES.iter().zip(listeners);
    let voters = nodes.clone().map(|(id, node)| format!("{id}@{}", node.controller)).collect::<Vec<_>>().join(",");
    let mut files = Vec::new();
    for (id, Listeners { broker, controller }) in nodes {
        let data = directory.join(id.to_string());
        let settings = format!(
            "node.id={id}\nprocess.roles=broker,controller\nlisteners=PLAINTEXT://{broker},CONTROLLER://{controller}\n\
             controller.listener.names=CONTROLLER\ncontroller.quorum.voters={voters}\nlog.dirs={}\n\
             default.replication.factor=3\nmin.insync.replicas=2\ngroup.initial.rebalance.delay.ms=0\n\
             log.segment.delete.delay.ms=1000\n{more}",
            data.display()
        );
        files.push(data.with_extension("properties"));
        fs::write(data.with_extension("properties"), settings)?;
    }
    Ok(files)
}
