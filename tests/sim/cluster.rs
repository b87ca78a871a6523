//! A cluster of simulated machines: starting and stopping its nodes, and looking at them.

use std::collections::BTreeMap;
use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use floodmark_broker::{NodeOptions, restore};
use floodmark_client::{BrokerConnection, Client, ClientOptions};
use floodmark_config::{NodeConfig, Properties};
use floodmark_controller::MetadataBackup;
use floodmark_host::{Address, Disk, Host, Task};
use floodmark_metadata::MetadataImage;
use floodmark_wire::guard::Guarded;
use floodmark_wire::records::Batches;
use floodmark_wire::{FormatLevel, NodeId};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::committed_log::{StoredRecord, records_of};
use crate::disk::SimDisk;
use crate::invariants::InvariantChecker;
use crate::network::SimNetwork;
use crate::process::{Computer, Process};
use crate::{EventCounts, Traffic, World};

pub const BROKER_PORT: u16 = 9092;
pub const CONTROLLER_PORT: u16 = 9093;
pub(crate) const DATA_DIRECTORY: &str = "/data";
/// For a node that is given two.
pub const SECOND_DIRECTORY: &str = "/more";
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Node `n` runs on the host `n<n>`. Up to the first three are voters, and any others are brokers alone.
pub struct Cluster {
    pub world: Arc<World>,
    /// The machine that clients run on. No fault cuts it off.
    pub client_host: Host,
    pub(crate) network: Arc<SimNetwork>,
    pub(crate) checker: Arc<InvariantChecker>,
    pub(crate) nodes: BTreeMap<i32, SimNode>,
}

pub(crate) struct SimNode {
    properties: Properties,
    newest_format: FormatLevel,
    pub computer: Arc<Computer>,
    pub disk: Arc<SimDisk>,
    /// Its next recovery may cut committed records.
    pub has_damaged_files: bool,
    pub incarnation: Option<RunningNode>,
}

pub(crate) struct RunningNode {
    pub process: Arc<Process>,
    stop: oneshot::Sender<()>,
    exit: Task<Result<(), String>>,
}

pub(crate) fn host_name(id: i32) -> String {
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
                ("transaction.state.log.replication.factor", voters.len().to_string()),
                ("transaction.state.log.num.partitions", "2".to_owned()),
                ("min.insync.replicas", "2".to_owned()),
            ];
            let mut properties = Properties::default();
            settings
                .iter()
                .map(|(key, value)| (*key, value.as_str()))
                .chain(overrides.iter().copied())
                .for_each(|(key, value)| properties.set(key, value, "test"));
            let (computer, disk) = (Computer::new(&host_name(id)), SimDisk::new(world));
            (
                id,
                SimNode {
                    properties,
                    newest_format: FormatLevel::NEWEST,
                    computer,
                    disk,
                    has_damaged_files: false,
                    incarnation: None,
                },
            )
        };
        let (network, checker) = (SimNetwork::new(world), InvariantChecker::new(world));
        let client_disk = SimDisk::new(world);
        let client = Process::new(world, &Computer::new("client"), &client_disk, &checker);
        let client_host = Host::new(client_disk, network.interface("client"), client);
        let cluster =
            Self { world: world.clone(), client_host, network, checker, nodes: (1..=size).map(node).collect() };
        cluster.register_disks_with_checker();
        cluster
    }

    /// A cluster in which every node knows that every node is serving.
    pub async fn started(world: &Arc<World>, size: i32, overrides: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(world, size, overrides);
        (1..=size).for_each(|id| cluster.start(id));
        cluster.wait_until_all_active().await;
        cluster
    }

    pub async fn wait_until_all_active(&self) {
        for &id in self.nodes.keys() {
            let client = self.client_via(&[id]);
            let sees_all = async || {
                client.fetch_metadata(Some(&[]), false).await.ok().filter(|seen| seen.brokers.len() == self.nodes.len())
            };
            eventually("every broker is active", sees_all).await;
        }
    }

    pub fn set_property(&mut self, id: i32, key: &str, value: &str) {
        self.node_mut(id).properties.set(key, value, "test");
    }

    /// Takes a setting out of every node's file, from that node's next start.
    pub fn unset_property(&mut self, key: &str) {
        for node in self.nodes.values_mut() {
            let mut kept = Properties::default();
            for property in node.properties.iter().filter(|property| property.key != key) {
                kept.set(&property.key, &property.value, &property.origin);
            }
            node.properties = kept;
        }
    }

    /// Makes one of the nodes beyond the third a controller too, which joins as an observer.
    pub fn give_controller_role(&mut self, id: i32) {
        let founders = Vec::from_iter((1..=3).map(|id| format!("{}:{CONTROLLER_PORT}", host_name(id))));
        self.set_property(id, "listeners", &format!("PLAINTEXT://:{BROKER_PORT},CONTROLLER://:{CONTROLLER_PORT}"));
        self.set_property(id, "controller.quorum.voters", "");
        self.set_property(id, "controller.quorum.bootstrap.servers", &founders.join(","));
    }

    /// Takes the broker role from one of the first three nodes.
    pub fn make_dedicated_controller(&mut self, id: i32) {
        self.set_property(id, "process.roles", "controller");
        self.set_property(id, "listeners", &format!("CONTROLLER://:{CONTROLLER_PORT}"));
    }

    /// From its next start, the node is of a release that understands format levels up to this one.
    pub fn install_release(&mut self, id: i32, newest_format: i16) {
        self.node_mut(id).newest_format = FormatLevel(newest_format);
    }

    /// Saves a voter's metadata to `file` on the disk of node `to`.
    pub fn back_up_metadata(&self, id: i32, to: i32, file: &str) {
        MetadataBackup::read(&*self.disk(id), Path::new(DATA_DIRECTORY))
            .unwrap()
            .save(&*self.disk(to), Path::new(file))
            .unwrap();
    }

    /// Makes a stopped node the only voter.
    pub fn restore_quorum(&self, id: i32, file: Option<&str>) -> Result<(), String> {
        let (node, network) = (&self.nodes[&id], self.network.interface(&host_name(id)));
        let process = Process::new(&self.world, &node.computer, &node.disk, &self.checker);
        let host = Host::new(node.disk.clone(), network, process);
        restore(&host, &NodeConfig::new(&node.properties).unwrap(), file.map(Path::new), &node.disk.store_opener())
            .map(drop)
            .map_err(|error| error.to_string())
    }

    pub fn ids(&self) -> Vec<i32> {
        self.nodes.keys().copied().collect()
    }

    pub fn is_running(&self, id: i32) -> bool {
        self.nodes[&id].incarnation.is_some()
    }

    pub fn start(&mut self, id: i32) {
        if self.network.faults.send_if_modified(|faults| faults.powered_off.remove(&host_name(id))) {
            self.reset_connections(id);
        }
        if self.nodes[&id].has_damaged_files {
            self.checker.record_data_loss(NodeId(id));
        }
        let process = Process::new(&self.world, &self.nodes[&id].computer, &self.nodes[&id].disk, &self.checker);
        let network = self.network.interface(&host_name(id));
        let node = self.node_mut(id);
        let host = Host::new(node.disk.clone(), network, process.clone());
        let config = NodeConfig::new(&node.properties).unwrap();
        let (options, (stop, stopped)) = (
            NodeOptions {
                newest_format: node.newest_format,
                ..NodeOptions::new(host.clone(), config, node.disk.store_opener())
            },
            oneshot::channel(),
        );
        let exit = host.spawn(async {
            let run = async { floodmark_broker::Node::new(options)?.run(drop, async { drop(stopped.await) }).await };
            run.await.map_err(|error| error.to_string())
        });
        assert!(
            node.incarnation.replace(RunningNode { process, stop, exit }).is_none(),
            "node {id} is running already"
        );
    }

    /// As SIGTERM does.
    pub async fn stop(&mut self, id: i32) {
        self.resume(id);
        self.stop_without_resuming(id).await;
    }

    /// Sends SIGTERM, and leaves stuck whatever is stuck.
    pub async fn stop_without_resuming(&mut self, id: i32) {
        self.terminate(id, pending()).await;
    }

    /// As a service manager does: SIGTERM, and kill -9 if the node still runs after `limit`.
    pub async fn stop_within(&mut self, id: i32, limit: Duration) {
        self.resume(id);
        self.terminate(id, sleep(limit)).await;
    }

    async fn terminate(&mut self, id: i32, time_to_kill: impl Future<Output = ()>) {
        let RunningNode { process, stop, exit } = self.node_mut(id).incarnation.take().unwrap();
        drop(stop);
        tokio::select! {
            biased;
            outcome = exit => assert_eq!(outcome, Ok(()), "node {id}"),
            () = time_to_kill => tracing::info!("node {id} has not stopped in time, and is killed"),
        }
        process.kill().await;
    }

    /// As kill -9 does: the page cache survives, and the kernel closes the sockets.
    pub async fn kill(&mut self, id: i32) {
        let RunningNode { process, stop: _never_sent, exit } = self.node_mut(id).incarnation.take().unwrap();
        if exit.is_finished() {
            panic!("node {id} had stopped by itself: {:?}", exit.await);
        }
        process.kill().await;
    }

    pub fn has_stopped_by_itself(&self, id: i32) -> bool {
        self.nodes[&id].incarnation.as_ref().is_some_and(|life| life.exit.is_finished())
    }

    /// Waits for a node to stop by itself, and returns why.
    pub async fn wait_for_failure(&mut self, id: i32) -> String {
        let RunningNode { process, stop: _never_sent, exit } = self.node_mut(id).incarnation.take().unwrap();
        let reason = exit.await.unwrap_err();
        process.kill().await;
        reason
    }

    /// The newest metadata that any node has.
    pub fn image(&self) -> Arc<MetadataImage> {
        self.checker.state.lock().image.clone()
    }

    pub fn counts(&self) -> EventCounts {
        self.checker.state.lock().counts
    }

    /// What has been sent, either way, on connections to `port` since this was last called.
    pub fn take_traffic(&self, port: u16) -> Traffic {
        self.network.traffic.lock().remove(&port).unwrap_or_default()
    }

    pub(crate) fn register_disks_with_checker(&self) {
        self.checker.state.lock().disks =
            self.nodes.iter().map(|(&id, node)| (NodeId(id), node.disk.clone())).collect();
    }

    pub fn disk(&self, id: i32) -> Arc<dyn Disk> {
        self.nodes[&id].disk.clone()
    }

    /// The content of a partition's segments on one node, such as that of `orders-0`.
    pub fn log_bytes(&self, id: i32, partition: &str) -> Vec<u8> {
        let (disk, directory) = (self.disk(id), self.nodes[&id].disk.log_directory(partition));
        let segments = disk.list(&directory).unwrap_or_default().into_iter().filter(|name| name.ends_with(".log"));
        segments.flat_map(|name| disk.read(&directory.join(name), u64::MAX).unwrap().unwrap()).collect()
    }

    /// The records in those segments.
    pub fn stored_records(&self, id: i32, partition: &str) -> Vec<StoredRecord> {
        Batches(self.log_bytes(id, partition).into()).flat_map(|batch| records_of(&batch.unwrap())).collect()
    }

    pub fn client(&self) -> Client {
        self.client_via(&self.ids())
    }

    /// A client that asks these nodes first.
    pub fn client_via(&self, ids: &[i32]) -> Client {
        new_client(&self.client_host, ids)
    }

    /// One that skips aborted transactions, and stops at open ones.
    pub fn read_committed_client(&self) -> Client {
        Client::new(self.client_host.clone(), ClientOptions { reads_committed: true, ..client_options(&self.ids()) })
    }

    /// Each client that it makes asks the nodes in an order of its own.
    pub(crate) fn client_factory(&self) -> Box<dyn Fn() -> Client> {
        let (host, ids) = (self.client_host.clone(), self.ids());
        Box::new(move || {
            let (before, after) = ids.split_at(host.random() as usize % ids.len());
            new_client(&host, &[after, before].concat())
        })
    }

    pub async fn connect(&self, id: i32) -> BrokerConnection {
        self.raw_client().connect(id).await.unwrap()
    }

    pub(crate) fn raw_client(&self) -> RawClient {
        RawClient { host: self.client_host.clone(), node_count: self.nodes.len() as i32 }
    }

    pub(crate) fn node_mut(&mut self, id: i32) -> &mut SimNode {
        self.nodes.get_mut(&id).unwrap()
    }
}

/// For a client that sends its own requests while the cluster is being harmed.
pub(crate) struct RawClient {
    host: Host,
    node_count: i32,
}

impl RawClient {
    async fn connect(&self, id: i32) -> Option<BrokerConnection> {
        BrokerConnection::connect_plaintext(&self.host, &Address::new(host_name(id), BROKER_PORT), "test").await.ok()
    }

    /// One attempt, of two seconds at most.
    pub async fn call<R: Guarded>(&self, id: i32, request: &R, version: i16) -> Option<R::Response> {
        let call = async { self.connect(id).await?.call(request, version).await.ok() };
        timeout(Duration::from_secs(2), call).await.ok()?
    }

    pub fn wall_clock_ms(&self) -> i64 {
        self.host.wall_clock_ms()
    }

    pub fn random_node(&self) -> i32 {
        (self.host.random() % self.node_count as u64) as i32 + 1
    }
}

fn new_client(host: &Host, ids: &[i32]) -> Client {
    Client::new(host.clone(), client_options(ids))
}

fn client_options(ids: &[i32]) -> ClientOptions {
    let options = ClientOptions::new(ids.iter().map(|&id| Address::new(host_name(id), BROKER_PORT)).collect());
    ClientOptions { request_timeout: Duration::from_secs(2), retry_timeout: WAIT_TIMEOUT, ..options }
}

/// Asks until there is an answer, and panics if two simulated minutes bring none.
pub async fn eventually<T>(what: &str, mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(answer) = ask().await {
            return answer;
        }
        assert!(Instant::now() < deadline, "it never came about that {what}");
        sleep(Duration::from_millis(20)).await;
    }
}
