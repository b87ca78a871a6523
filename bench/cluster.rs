//! A three-node cluster of either Floodmark or Kafka. Both systems get the same properties files.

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
use rustix::fs::{Advice, fadvise};
use tempfile::TempDir;

use crate::delay_proxy::DelayProxy;
use crate::network::{Listeners, Network};
use crate::process::ChildProcess;
use crate::system::System;
use crate::wait::wait_until;

pub const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];

/// A running cluster. Dropping it kills the nodes and deletes their data.
pub struct BenchCluster<'a> {
    pub system: System<'a>,
    pub network: &'a Network,
    nodes: Vec<RefCell<NodeProcess>>,
    /// Empty unless the cluster has a round trip between its brokers.
    delay_proxies: Vec<DelayProxy>,
    /// The brokers' addresses, in the order of [`NODES`].
    pub servers: Vec<Address>,
    pub client: Client,
    /// Holds each node's properties file, log output and data directory.
    pub directory: TempDir,
}

/// Optional changes to how a cluster is started.
#[derive(Default)]
pub struct ClusterSetup<'a> {
    /// Lines to add to every node's properties file.
    pub settings: &'a str,
    /// How a client connects to nodes with those settings, such as over TLS.
    pub connector: Arc<SecureConnector>,
    /// A limit on each node's open files, set by `ulimit -n`.
    pub max_open_files: Option<u32>,
    /// A library to load into each node with `LD_PRELOAD`.
    pub preload: Option<&'a Path>,
    /// A round-trip time to add to the connections between brokers. This needs [`Network::Loopback`].
    pub round_trip: Option<Duration>,
}

/// A node's process, and the command that starts it again.
struct NodeProcess {
    command: Command,
    process: ChildProcess,
}

impl<'a> BenchCluster<'a> {
    /// Starts a cluster, with `settings` added to every node's properties file. Also returns the time from launching
    /// the nodes to the first acknowledged write, which does not include formatting Kafka's storage.
    pub async fn start(system: System<'a>, network: &'a Network, settings: &str) -> Result<(Self, Duration)> {
        Self::start_with(system, network, ClusterSetup { settings, ..ClusterSetup::default() }).await
    }

    pub async fn start_with(
        system: System<'a>,
        network: &'a Network,
        ClusterSetup { settings, connector, max_open_files, preload, round_trip }: ClusterSetup<'_>,
    ) -> Result<(Self, Duration)> {
        let directory = TempDir::with_prefix("floodmark-bench-")?;
        let listeners = network.listeners()?;
        let files = write_settings(directory.path(), &listeners, round_trip.is_some(), settings)?;
        for file in &files {
            system.format(file)?;
        }
        let mut delay_proxies = Vec::new();
        if let Some(round_trip) = round_trip {
            for node in &listeners {
                let target = node.inter_broker.to_string();
                delay_proxies.push(DelayProxy::start(&node.delay_proxy.to_string(), &target, round_trip)?);
            }
        }
        let servers: Vec<_> = listeners.into_iter().map(|listeners| listeners.broker).collect();
        let client = Client::new(os::current(), ClientOptions { connector, ..ClientOptions::new(servers.clone()) });
        let mut cluster = Self { system, network, nodes: Vec::new(), delay_proxies, servers, client, directory };
        let launched = Instant::now();
        for (id, file) in NODES.into_iter().zip(files) {
            let mut node = system.node_command(&file);
            if let Some(limit) = max_open_files {
                node = with_open_file_limit(node, limit);
            }
            let mut command = network.command_on_node(id, node);
            if let Some(library) = preload {
                command.env("LD_PRELOAD", library);
            }
            let log = File::create(file.with_extension("log"))?;
            let process = ChildProcess::start(command.stdout(log.try_clone()?).stderr(log))?;
            cluster.nodes.push(RefCell::new(NodeProcess { command, process }));
        }
        wait_until("every broker is up", async || {
            Ok(cluster
                .client
                .fetch_metadata(Some(&[]), false)
                .await
                .is_ok_and(|metadata| metadata.brokers.len() == NODES.len()))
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

    /// A client that bootstraps from `node`, and keeps asking it for metadata for as long as it responds.
    pub fn client_of(&self, node: NodeId) -> Client {
        Client::new(os::current(), ClientOptions::new(vec![self.servers[node_index(node)].clone()]))
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|node| node.borrow().process.id())
    }

    pub fn process(&self, node: NodeId) -> RefMut<'_, ChildProcess> {
        RefMut::map(self.nodes[node_index(node)].borrow_mut(), |node| &mut node.process)
    }

    /// The bytes that the brokers have sent each other with an added round trip.
    pub fn delayed_bytes(&self) -> u64 {
        self.delay_proxies.iter().map(DelayProxy::forwarded_bytes).sum()
    }

    /// Starts a node whose process has exited, without waiting for it to become ready.
    pub fn restart(&self, node: NodeId) -> Result<()> {
        let mut node = self.nodes[node_index(node)].borrow_mut();
        node.process = ChildProcess::start(&mut node.command)?;
        Ok(())
    }

    /// Everything that `node` has printed.
    pub fn log(&self, node: NodeId) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.directory.path().join(format!("{node}.log")))?).into_owned())
    }

    /// Returns the active controller. If an election is under way, waits for its result.
    pub async fn controller(&self) -> Result<NodeId> {
        let find_controller = || async {
            match self.system {
                System::Floodmark(_) => Ok(self
                    .client
                    .fetch_metadata(Some(&[]), false)
                    .await?
                    .controller
                    .ok_or(ErrorCode::NotController)?),
                // Kafka's Metadata response names a random broker as the controller, so ask for the quorum's leader.
                System::Kafka(_) => Ok(self.client.describe_quorum().await?.leader),
            }
        };
        self.client.backoff().retry(find_controller).await.context("cannot find the controller")
    }

    /// Creates a topic, retrying through an election or a pause. An attempt that seemed to fail may have worked, so
    /// TOPIC_ALREADY_EXISTS counts as success.
    pub async fn create_topic(&self, topic: &NewTopic) -> Result<()> {
        match self.client.backoff().retry(|| self.client.create_topic(topic)).await {
            Err(error) if error.code() == Some(ErrorCode::TopicAlreadyExists) => Ok(()),
            result => result.with_context(|| format!("cannot create {}", topic.name)),
        }
    }

    /// Deletes a topic, retrying through an election or a pause. An attempt that seemed to fail may have worked, so an
    /// unknown topic counts as success.
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        let attempt = || async {
            match self.client.delete_topic(topic).await {
                Err(error) if error.code() == Some(ErrorCode::UnknownTopicOrPartition) => Ok(()),
                result => result,
            }
        };
        self.client.backoff().retry(attempt).await.with_context(|| format!("cannot delete {topic}"))
    }

    /// Waits until every replica of `topic` is in the ISR, and each node's log end offsets add up to `records`.
    pub async fn wait_until_replicated(&self, topic: &str, records: u64) -> Result<()> {
        wait_until(&format!("all replicas of {topic} hold {records} records"), async || {
            let Ok(metadata) = self.client.fetch_metadata(Some(&[topic]), false).await else { return Ok(false) };
            let Ok(described) = self.client.describe_topic(&metadata, &metadata.topics[0]).await else {
                return Ok(false);
            };
            let partitions = described.partitions;
            let replicas = NODES.len();
            let logs = partitions.iter().filter(|partition| partition.isr.len() == replicas);
            let ends: Vec<i64> = logs.flat_map(|partition| &partition.logs).filter_map(|log| log.log_end).collect();
            Ok(ends.len() == replicas * partitions.len()
                && ends.iter().sum::<i64>() as u64 == replicas as u64 * records)
        })
        .await
    }

    /// The paths of the segment files of `topic` on `node`.
    pub fn segments(&self, node: NodeId, topic: &str) -> Result<Vec<PathBuf>> {
        let mut segments = Vec::new();
        let prefix = format!("{topic}-");
        for log in fs::read_dir(self.directory.path().join(node.to_string()))?.flatten() {
            if log.file_name().to_string_lossy().starts_with(&prefix) {
                segments.extend(fs::read_dir(log.path())?.flatten().map(|file| file.path()));
            }
        }
        segments.retain(|file| file.extension().is_some_and(|extension| extension == "log"));
        Ok(segments)
    }

    /// Drops the flushed parts of the segments of `topic` from the page cache.
    pub fn evict_from_page_cache(&self, topic: &str) -> Result<()> {
        for node in NODES {
            for segment in self.segments(node, topic)? {
                fadvise(File::open(segment)?, 0, None, Advice::DontNeed)?;
            }
        }
        Ok(())
    }

    pub fn stored_bytes_on(&self, node: NodeId, topic: &str) -> Result<u64> {
        self.segments(node, topic)?.iter().map(|file| Ok(fs::metadata(file)?.len())).sum()
    }

    /// The size of `topic` on one node. Fails unless it is the same on every node, and not zero.
    pub fn stored_bytes(&self, topic: &str) -> Result<u64> {
        let size = |node| self.stored_bytes_on(node, topic);
        let sizes = NODES.into_iter().map(size).collect::<Result<Vec<u64>>>()?;
        ensure!(sizes.iter().all(|&size| size == sizes[0] && size > 0), "the replicas of {topic} hold {sizes:?} bytes");
        Ok(sizes[0])
    }

    /// Deletes `topic`, and waits until its files are gone and no dirty pages are left, so that the next round does not
    /// pay for this one.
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

    /// Writes out all dirty pages of the file system that holds the nodes' data.
    pub fn flush_file_system(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(self.directory.path())?)?)
    }
}

/// The two nodes that are not `node`.
pub fn other_nodes(node: NodeId) -> [NodeId; 2] {
    [1, 2].map(|step| NODES[(node_index(node) + step) % NODES.len()])
}

/// The index of `node` in [`NODES`].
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

/// Writes a properties file for each node, and returns their paths.
fn write_settings(
    directory: &Path,
    listeners: &[Listeners],
    has_delay_proxies: bool,
    extra_settings: &str,
) -> Result<Vec<PathBuf>> {
    let nodes = NODES.iter().zip(listeners);
    let voters = nodes.clone().map(|(id, node)| format!("{id}@{}", node.controller)).collect::<Vec<_>>().join(",");
    let mut files = Vec::new();
    for (id, node) in nodes {
        let listener_settings = listener_settings(node, has_delay_proxies);
        let data = directory.join(id.to_string());
        let settings = format!(
            "node.id={id}\nprocess.roles=broker,controller\n{listener_settings}\
             controller.listener.names=CONTROLLER\ncontroller.quorum.voters={voters}\nlog.dirs={}\n\
             default.replication.factor=3\nmin.insync.replicas=2\ngroup.initial.rebalance.delay.ms=0\n\
             log.segment.delete.delay.ms=1000\n{extra_settings}",
            data.display()
        );
        files.push(data.with_extension("properties"));
        fs::write(data.with_extension("properties"), settings)?;
    }
    Ok(files)
}

/// The settings for a node's listeners. With a delay proxy, other brokers get a listener of their own, and the node
/// advertises the proxy's address for it.
fn listener_settings(listeners: &Listeners, has_delay_proxy: bool) -> String {
    let Listeners { broker, controller, inter_broker, delay_proxy } = listeners;
    if !has_delay_proxy {
        return format!("listeners=PLAINTEXT://{broker},CONTROLLER://{controller}\n");
    }
    format!(
        "listeners=PLAINTEXT://{broker},CONTROLLER://{controller},BROKERS://{inter_broker}\n\
         advertised.listeners=PLAINTEXT://{broker},BROKERS://{delay_proxy}\n\
         listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,BROKERS:PLAINTEXT\n\
         inter.broker.listener.name=BROKERS\n"
    )
}
