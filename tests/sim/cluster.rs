//! A cluster of simulated machines: configuring, starting and stopping its nodes, inspecting their state, and creating
//! clients. The methods that inject faults are in `faults.rs`.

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
/// Every node's log directory, unless a test overrides `log.dirs`.
pub(crate) const DATA_DIRECTORY: &str = "/data";
/// The second log directory of a node that is given two.
pub const SECOND_DIRECTORY: &str = "/more";
/// How long [`eventually`] waits, and how long clients retry, in simulated time.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// A simulated cluster. Node ids start at 1, and node 1 runs on the host `n1`, node 2 on `n2`, and so on. By default
/// nodes 1 to 3 are both voters and brokers, and any others are brokers only.
pub struct Cluster {
    pub world: Arc<World>,
    /// The machine that clients run on. No fault isolates it.
    pub client_host: Host,
    pub(crate) network: Arc<SimNetwork>,
    pub(crate) checker: Arc<InvariantChecker>,
    pub(crate) nodes: BTreeMap<i32, SimNode>,
}

/// One machine of the cluster, with the configuration of the node that runs on it.
pub(crate) struct SimNode {
    /// The content of the node's properties file, which is read at each start.
    properties: Properties,
    /// The highest format level that the installed release understands.
    newest_format: FormatLevel,
    pub computer: Arc<Computer>,
    pub disk: Arc<SimDisk>,
    /// Whether a fault has damaged the node's files, so that any later log recovery may truncate committed records.
    pub has_damaged_files: bool,
    /// The node's process, or `None` while the node is stopped.
    pub incarnation: Option<RunningNode>,
}

/// The handles to a node's running process.
pub(crate) struct RunningNode {
    pub process: Arc<Process>,
    /// Dropping this sender asks the node to shut down, as SIGTERM does.
    stop: oneshot::Sender<()>,
    /// Completes when the node exits, with its error message if it failed.
    exit: Task<Result<(), String>>,
}

pub(crate) fn host_name(id: i32) -> String {
    format!("n{id}")
}

impl Cluster {
    /// Sets up `size` nodes without starting them. `overrides` is added to every node's properties.
    pub fn new(world: &Arc<World>, size: i32, overrides: &[(&str, &str)]) -> Self {
        let voters: Vec<_> = (1..=size.min(3)).map(|id| format!("{id}@{}:{CONTROLLER_PORT}", host_name(id))).collect();
        let new_node = |id: i32| {
            let controller_listener = if id <= 3 { format!(",CONTROLLER://:{CONTROLLER_PORT}") } else { String::new() };
            let settings = [
                ("node.id", id.to_string()),
                ("listeners", format!("PLAINTEXT://:{BROKER_PORT}{controller_listener}")),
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
            for (key, value) in &settings {
                properties.set(key, value, "test");
            }
            for (key, value) in overrides {
                properties.set(key, value, "test");
            }
            let node = SimNode {
                properties,
                newest_format: FormatLevel::NEWEST,
                computer: Computer::new(&host_name(id)),
                disk: SimDisk::new(world),
                has_damaged_files: false,
                incarnation: None,
            };
            (id, node)
        };
        let network = SimNetwork::new(world);
        let checker = InvariantChecker::new(world);
        let client_disk = SimDisk::new(world);
        let client = Process::new(world, &Computer::new("client"), &client_disk, &checker);
        let client_host = Host::new(client_disk, network.interface("client"), client);
        let cluster =
            Self { world: world.clone(), client_host, network, checker, nodes: (1..=size).map(new_node).collect() };
        cluster.register_disks_with_checker();
        cluster
    }

    /// Sets up a cluster as [`Self::new`] does, starts every node, and waits until all are active.
    pub async fn started(world: &Arc<World>, size: i32, overrides: &[(&str, &str)]) -> Self {
        let mut cluster = Self::new(world, size, overrides);
        cluster.start_each(1..=size);
        cluster.wait_until_all_active().await;
        cluster
    }

    /// Like [`Self::started`], but every node is a voter, however many there are.
    pub async fn started_as_voters(world: &Arc<World>, size: i32) -> Self {
        let voters = Vec::from_iter((1..=size).map(|id| format!("{id}@{}:{CONTROLLER_PORT}", host_name(id)))).join(",");
        let listeners = format!("PLAINTEXT://:{BROKER_PORT},CONTROLLER://:{CONTROLLER_PORT}");
        Self::started(world, size, &[("controller.quorum.voters", &voters), ("listeners", &listeners)]).await
    }

    /// Waits until every node's Metadata response lists every node as a broker.
    pub async fn wait_until_all_active(&self) {
        for &id in self.nodes.keys() {
            let client = self.client_via(&[id]);
            let sees_all = async || {
                client
                    .fetch_metadata(Some(&[]), false)
                    .await
                    .ok()
                    .filter(|metadata| metadata.brokers.len() == self.nodes.len())
            };
            eventually("every broker is active", sees_all).await;
        }
    }

    /// Sets a key in one node's properties file. It takes effect at that node's next start.
    pub fn set_property(&mut self, id: i32, key: &str, value: &str) {
        self.node_mut(id).properties.set(key, value, "test");
    }

    /// Removes a key from every node's properties file. It takes effect at each node's next start.
    pub fn unset_property(&mut self, key: &str) {
        for node in self.nodes.values_mut() {
            let mut remaining = Properties::default();
            for property in node.properties.iter().filter(|property| property.key != key) {
                remaining.set(&property.key, &property.value, &property.origin);
            }
            node.properties = remaining;
        }
    }

    /// Adds the controller role to a node with an id above 3, which then joins the quorum as an observer.
    pub fn give_controller_role(&mut self, id: i32) {
        let initial_voters = Vec::from_iter((1..=3).map(|id| format!("{}:{CONTROLLER_PORT}", host_name(id))));
        self.set_property(id, "listeners", &format!("PLAINTEXT://:{BROKER_PORT},CONTROLLER://:{CONTROLLER_PORT}"));
        self.set_property(id, "controller.quorum.voters", "");
        self.set_property(id, "controller.quorum.bootstrap.servers", &initial_voters.join(","));
    }

    /// Removes the broker role from one of nodes 1 to 3.
    pub fn make_dedicated_controller(&mut self, id: i32) {
        self.set_property(id, "process.roles", "controller");
        self.set_property(id, "listeners", &format!("CONTROLLER://:{CONTROLLER_PORT}"));
    }

    /// Simulates an upgrade or downgrade: from its next start, the node understands format levels up to
    /// `newest_format`.
    pub fn install_release(&mut self, id: i32, newest_format: i16) {
        self.node_mut(id).newest_format = FormatLevel(newest_format);
    }

    /// Saves a backup of the metadata of voter `id` to `file` on the disk of node `to`.
    pub fn back_up_metadata(&self, id: i32, to: i32, file: &str) {
        let backup = MetadataBackup::read(&*self.disk(id), Path::new(DATA_DIRECTORY)).unwrap();
        backup.save(&*self.disk(to), Path::new(file)).unwrap();
    }

    /// Runs `floodmark quorum restore` on a stopped node, which makes it the only voter of a new quorum. The metadata
    /// comes from the backup in `file`, or without one from the node's own files.
    pub fn restore_quorum(&self, id: i32, file: Option<&str>) -> Result<(), String> {
        let node = &self.nodes[&id];
        let network = self.network.interface(&host_name(id));
        let process = Process::new(&self.world, &node.computer, &node.disk, &self.checker);
        let host = Host::new(node.disk.clone(), network, process);
        let config = NodeConfig::new(&node.properties).unwrap();
        restore(&host, &config, file.map(Path::new), &node.disk.store_opener())
            .map(drop)
            .map_err(|error| error.to_string())
    }

    pub fn ids(&self) -> Vec<i32> {
        self.nodes.keys().copied().collect()
    }

    /// Whether the node has been started and the test has not stopped it since. It may have exited by itself.
    pub fn is_running(&self, id: i32) -> bool {
        self.nodes[&id].incarnation.is_some()
    }

    /// Starts each of these nodes, in order.
    pub fn start_each(&mut self, ids: impl IntoIterator<Item = i32>) {
        for id in ids {
            self.start(id);
        }
    }

    /// Starts a stopped node, and powers its machine on if that is off. Does not wait for the node to become active.
    pub fn start(&mut self, id: i32) {
        let was_powered_off = self.network.faults.send_if_modified(|faults| faults.powered_off.remove(&host_name(id)));
        if was_powered_off {
            // A machine that has rebooted knows none of its old connections.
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
        let options = NodeOptions {
            newest_format: node.newest_format,
            ..NodeOptions::new(host.clone(), config, node.disk.store_opener())
        };
        let (stop, stopped) = oneshot::channel();
        let exit = host.spawn(async {
            // The channel closes without a message, so its error is the signal to stop.
            let stop_signal = async { drop(stopped.await) };
            let run = async { floodmark_broker::Node::new(options)?.run(Box::new(drop), Box::pin(stop_signal)).await };
            run.await.map_err(|error| error.to_string())
        });
        let previous = node.incarnation.replace(RunningNode { process, stop, exit });
        assert!(previous.is_none(), "node {id} is running already");
    }

    /// Shuts a node down cleanly, as SIGTERM does, and waits for it to exit. A paused node is resumed first.
    pub async fn stop(&mut self, id: i32) {
        self.resume(id);
        self.stop_without_resuming(id).await;
    }

    /// Sends SIGTERM without resuming the node's paused threads, and waits for it to exit.
    pub async fn stop_without_resuming(&mut self, id: i32) {
        self.terminate(id, pending()).await;
    }

    /// Stops a node as a service manager does: with SIGTERM, and with kill -9 if it still runs after `limit`.
    pub async fn stop_within(&mut self, id: i32, limit: Duration) {
        self.resume(id);
        self.terminate(id, sleep(limit)).await;
    }

    async fn terminate(&mut self, id: i32, kill_deadline: impl Future<Output = ()>) {
        let RunningNode { process, stop, exit } = self.node_mut(id).incarnation.take().unwrap();
        drop(stop);
        tokio::select! {
            biased;
            outcome = exit => assert_eq!(outcome, Ok(()), "node {id} exited with an error"),
            () = kill_deadline => tracing::info!("node {id} has not stopped in time, and is killed"),
        }
        process.kill().await;
    }

    /// Kills a node as kill -9 does: the page cache survives, and the kernel closes the sockets.
    pub async fn kill(&mut self, id: i32) {
        let RunningNode { process, stop: _never_sent, exit } = self.node_mut(id).incarnation.take().unwrap();
        if exit.is_finished() {
            panic!("node {id} had stopped by itself: {:?}", exit.await);
        }
        process.kill().await;
    }

    pub fn has_stopped_by_itself(&self, id: i32) -> bool {
        self.nodes[&id].incarnation.as_ref().is_some_and(|running| running.exit.is_finished())
    }

    /// Waits for a node to exit with an error by itself, and returns the error message.
    pub async fn wait_for_failure(&mut self, id: i32) -> String {
        let RunningNode { process, stop: _never_sent, exit } = self.node_mut(id).incarnation.take().unwrap();
        let reason = exit.await.unwrap_err();
        process.kill().await;
        reason
    }

    /// The newest metadata image that any node has applied.
    pub fn image(&self) -> Arc<MetadataImage> {
        self.checker.state.lock().image.clone()
    }

    /// How many elections, truncations and other events the run has had so far.
    pub fn counts(&self) -> EventCounts {
        self.checker.state.lock().counts
    }

    /// Returns the traffic in both directions on connections to `port` since the last call, and resets the counts.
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

    /// The concatenated segment files of a partition, such as `orders-0`, on one node. Empty if the node has no folder
    /// for that partition.
    pub fn log_bytes(&self, id: i32, partition: &str) -> Vec<u8> {
        let disk = self.disk(id);
        let directory = self.nodes[&id].disk.log_directory(partition);
        let segments = disk.list(&directory).unwrap_or_default().into_iter().filter(|name| name.ends_with(".log"));
        segments.flat_map(|name| disk.read(&directory.join(name), u64::MAX).unwrap().unwrap()).collect()
    }

    /// The records in the segment files of a partition, such as `orders-0`, on one node.
    pub fn stored_records(&self, id: i32, partition: &str) -> Vec<StoredRecord> {
        Batches(self.log_bytes(id, partition).into()).flat_map(|batch| records_of(&batch.unwrap())).collect()
    }

    /// A new client with every node as a bootstrap server.
    pub fn client(&self) -> Client {
        self.client_via(&self.ids())
    }

    /// A new client with these nodes as its bootstrap servers.
    pub fn client_via(&self, ids: &[i32]) -> Client {
        new_client(&self.client_host, ids)
    }

    /// A new client that gives each request only `request_timeout`.
    pub fn client_with_timeout(&self, request_timeout: Duration) -> Client {
        Client::new(self.client_host.clone(), ClientOptions { request_timeout, ..client_options(&self.ids()) })
    }

    /// A new `read_committed` client, which skips aborted transactions and does not read past open ones.
    pub fn read_committed_client(&self) -> Client {
        Client::new(self.client_host.clone(), ClientOptions { reads_committed: true, ..client_options(&self.ids()) })
    }

    /// Returns a function that creates clients, each with a random node as its first bootstrap server.
    pub(crate) fn client_factory(&self) -> Box<dyn Fn() -> Client> {
        let host = self.client_host.clone();
        let ids = self.ids();
        Box::new(move || {
            let (before, after) = ids.split_at(host.random() as usize % ids.len());
            new_client(&host, &[after, before].concat())
        })
    }

    /// Opens a connection to one broker, on which the test sends its own requests.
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

/// Sends single requests, each on a new connection, and treats a network failure as no response. It is for workloads
/// that build their own requests while faults are being injected.
#[derive(Clone)]
pub(crate) struct RawClient {
    host: Host,
    node_count: i32,
}

impl RawClient {
    pub async fn connect(&self, id: i32) -> Option<BrokerConnection> {
        BrokerConnection::connect_plaintext(&self.host, &Address::new(host_name(id), BROKER_PORT), "test").await.ok()
    }

    /// Sends `request` to node `id` once. Returns `None` if that fails or takes more than two seconds.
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

/// Calls `attempt` until it returns a value, and panics after two simulated minutes without one. `condition` describes
/// what is being waited for, for the panic message.
pub async fn eventually<T>(condition: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting until {condition}");
        sleep(Duration::from_millis(20)).await;
    }
}
