//! A cluster of simulated machines, and the things that can be done to it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use floodmark_broker::{NodeOptions, run};
use floodmark_client::{Client, ClientOptions, Connection};
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::{Address, Disk, Host, Task};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::World;
use crate::disk::SimDisk;
use crate::network::{Route, SimNetwork};
use crate::process::Process;

pub const BROKER_PORT: u16 = 9092;
pub const CONTROLLER_PORT: u16 = 9093;
const DATA_DIRECTORY: &str = "/data";
const PATIENCE: Duration = Duration::from_secs(120);

/// Node `n` runs on the host `n<n>`. Up to the first three are voters, and any others are brokers alone.
pub struct Cluster {
    pub world: Arc<World>,
    /// The machine that clients run on. No fault cuts it off.
    pub client_host: Host,
    network: Arc<SimNetwork>,
    nodes: BTreeMap<i32, Node>,
}

struct Node {
    properties: Properties,
    disk: Arc<SimDisk>,
    life: Option<Life>,
}

struct Life {
    process: Arc<Process>,
    stop: oneshot::Sender<()>,
    exit: Task<Result<(), String>>,
}

fn host_name(id: i32) -> String {
    format!("n{id}")
}

impl Cluster {
    /// Machines that are set up and not yet started.
    pub fn new(world: &Arc<World>, size: i32, overrides: &[(&str, &str)]) -> Self {
        let voters: Vec<_> = (1..=size.min(3)).map(|id| format!("{id}@{}:{CONTROLLER_PORT}", host_name(id))).collect();
        let node = |id: i32| {
            let controller = if id <= 3 { format!(",CONTROLLER://:{CONTROLLER_PORT}") } else { String::new() };
            let settings = [
                ("node.id", id.to_string()),
                ("listeners", format!("PLAINTEXT://:{BROKER_PORT}{controller}")),
                ("controller.quorum.voters", voters.join(",")),
                ("log.dirs", DATA_DIRECTORY.to_owned()),
                ("default.replication.factor", voters.len().to_string()),
                ("offsets.topic.replication.factor", voters.len().to_string()),
                ("offsets.topic.num.partitions", "3".to_owned()),
                ("min.insync.replicas", "2".to_owned()),
            ];
            let mut properties = Properties::default();
            settings
                .iter()
                .map(|(key, value)| (*key, value.as_str()))
                .chain(overrides.iter().copied())
                .for_each(|(key, value)| properties.set(key, value, "test"));
            (id, Node { properties, disk: SimDisk::new(world), life: None })
        };
        let network = SimNetwork::new(world);
        let client_host = Host::new(SimDisk::new(world), network.interface("client"), Process::new(world, "client"));
        Self { world: world.clone(), client_host, network, nodes: (1..=size).map(node).collect() }
    }

    /// A cluster in which every node knows that every node is serving.
    pub async fn started(world: &Arc<World>, size: i32, overrides: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(world, size, overrides);
        (1..=size).for_each(|id| cluster.start(id));
        cluster.until_all_active().await;
        cluster
    }

    pub async fn until_all_active(&self) {
        for &id in self.nodes.keys() {
            let client = self.client_of(&[id]);
            let sees_all = async || {
                client.cluster(Some(&[]), false).await.ok().filter(|seen| seen.brokers.len() == self.nodes.len())
            };
            eventually("every broker is active", sees_all).await;
        }
    }

    pub fn set(&mut self, id: i32, key: &str, value: &str) {
        self.node(id).properties.set(key, value, "test");
    }

    pub fn is_running(&self, id: i32) -> bool {
        self.nodes[&id].life.is_some()
    }

    pub fn start(&mut self, id: i32) {
        let (process, network) = (Process::new(&self.world, &host_name(id)), self.network.interface(&host_name(id)));
        let node = self.node(id);
        let (host, store) = (Host::new(node.disk.clone(), network, process.clone()), node.disk.open_applied_store());
        let config = NodeConfig::new(&node.properties).unwrap();
        let (options, (stop, stopped)) =
            (NodeOptions { host: host.clone(), config, open_store: Box::new(|_| Ok(store)) }, oneshot::channel());
        let exit = host.spawn(async {
            run(options, drop, async { drop(stopped.await) }).await.map_err(|error| error.to_string())
        });
        assert!(node.life.replace(Life { process, stop, exit }).is_none(), "node {id} is running already");
    }

    /// As SIGTERM does.
    pub async fn stop(&mut self, id: i32) {
        let Life { process, stop, exit } = self.node(id).life.take().unwrap();
        drop(stop);
        process.resume();
        assert_eq!(exit.await, Ok(()), "node {id}");
        process.kill().await;
    }

    /// As kill -9 does: the page cache survives, and the kernel closes the sockets.
    pub async fn kill(&mut self, id: i32) {
        let Life { process, stop: _never_sent, exit } = self.node(id).life.take().unwrap();
        if exit.is_finished() {
            panic!("node {id} had stopped by itself: {:?}", exit.await);
        }
        process.kill().await;
    }

    /// Waits for a node to stop by itself, and returns why.
    pub async fn failure(&mut self, id: i32) -> String {
        let Life { process, stop: _never_sent, exit } = self.node(id).life.take().unwrap();
        let reason = exit.await.unwrap_err();
        process.kill().await;
        reason
    }

    pub async fn cut_power(&mut self, id: i32) {
        self.kill(id).await;
        self.reset_connections(id);
        self.node(id).disk.lose_power();
    }

    /// Gives a stopped node a new, empty disk.
    pub fn wipe(&mut self, id: i32) {
        self.node(id).disk = SimDisk::new(&self.world);
    }

    /// Exchanges a stopped node's disk with that of the same node in `other`.
    pub fn swap_disk(&mut self, id: i32, other: &mut Self) {
        std::mem::swap(&mut self.node(id).disk, &mut other.node(id).disk);
    }

    pub fn pause(&self, id: i32) {
        self.nodes[&id].life.as_ref().unwrap().process.pause();
    }

    /// Silences, both ways, the connections between two nodes that go to `port`.
    pub fn block(&self, one: i32, other: i32, port: u16) {
        let route = |from, to| Route { from: host_name(from), to: host_name(to), port };
        self.network
            .blocked
            .send_if_modified(|blocked| blocked.insert(route(one, other)) | blocked.insert(route(other, one)));
    }

    /// Cuts a node off from the other nodes. Clients still reach it.
    pub fn isolate(&self, id: i32) {
        for &other in self.nodes.keys().filter(|&&other| other != id) {
            [BROKER_PORT, CONTROLLER_PORT].into_iter().for_each(|port| self.block(id, other, port));
        }
    }

    pub fn reset_connections(&self, id: i32) {
        self.network.reset(&host_name(id));
    }

    /// Opens every link, and resumes every paused node.
    pub fn heal(&self) {
        self.network.blocked.send(Default::default());
        self.nodes.values().filter_map(|node| node.life.as_ref()).for_each(|life| life.process.resume());
    }

    pub fn disk(&self, id: i32) -> Arc<dyn Disk> {
        self.nodes[&id].disk.clone()
    }

    /// The content of a partition's segments on one node, such as that of `orders-0`.
    pub fn log_bytes(&self, id: i32, partition: &str) -> Vec<u8> {
        let (disk, directory) = (self.disk(id), Path::new(DATA_DIRECTORY).join(partition));
        let segments = disk.list(&directory).unwrap_or_default().into_iter().filter(|name| name.ends_with(".log"));
        segments.flat_map(|name| disk.read(&directory.join(name), u64::MAX).unwrap().unwrap()).collect()
    }

    pub fn client(&self) -> Client {
        self.client_of(&self.nodes.keys().copied().collect::<Vec<_>>())
    }

    /// A client that asks these nodes first.
    pub fn client_of(&self, ids: &[i32]) -> Client {
        let options = ClientOptions::new(ids.iter().map(|&id| Address::new(host_name(id), BROKER_PORT)).collect());
        Client::new(
            self.client_host.clone(),
            ClientOptions { request_timeout: Duration::from_secs(2), retry_timeout: PATIENCE, ..options },
        )
    }

    pub async fn connect(&self, id: i32) -> Connection {
        Connection::open(&self.client_host, &Address::new(host_name(id), BROKER_PORT), "test").await.unwrap()
    }

    fn node(&mut self, id: i32) -> &mut Node {
        self.nodes.get_mut(&id).unwrap()
    }
}

/// Asks until there is an answer, and panics if two simulated minutes bring none.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(answer) = ask().await {
            return answer;
        }
        assert!(Instant::now() < deadline, "it never came about that {what}");
        sleep(Duration::from_millis(20)).await;
    }
}
