//! A local cluster's ports, directory and nodes. Nothing here knows which faults are in effect.

mod child_process;
mod connection;
mod directory;
mod node;
mod ports;
mod readiness;
mod settings;
mod threads;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result, bail, ensure};
use floodmark_config::Properties;
use floodmark_faults::protocol::{NodeFaults, NodeSetup};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use connection::NodeConnection;
pub use directory::{ClusterDirectory, chaos_directory};
pub use node::{ClusterNode, Incarnation, NodeExit};
use node::{LaunchedNode, NodeOrder};
use ports::ReservedPorts;
use readiness::ReadinessCheck;
pub use readiness::WantedTopic;
pub use settings::no_effect_note;

use crate::chaos::WriteLedger;

const MAX_NODES: u16 = 100;

/// What a local cluster is built from.
pub struct ClusterOptions {
    pub node_count: u16,
    /// The first node's client port. With 0, every port is a free one.
    pub first_port: u16,
    /// `None` stands for a new temporary directory.
    pub data_dir: Option<PathBuf>,
    /// The user's settings for every node.
    pub settings: Properties,
    pub launcher: Launcher,
    /// Whether the nodes report every write that they acknowledge.
    pub tracks_writes: bool,
}

/// Where the nodes run.
pub enum Launcher {
    /// Each is a child process of `program`, which must be the `floodmark` binary.
    ChildProcesses {
        program: PathBuf,
        has_own_process_group: bool,
    },
    Threads,
}

/// The nodes of a cluster, and what is held for them until they have stopped.
pub struct LocalCluster {
    /// Warnings about the user's settings.
    pub notes: Vec<String>,
    pub(crate) directory: ClusterDirectory,
    pub(crate) readiness: ReadinessCheck,
    /// `None` unless writes are tracked.
    pub(crate) ledger: Option<Arc<Mutex<WriteLedger>>>,
    nodes: Vec<ClusterNode>,
    launcher: Launcher,
    chaos_url: String,
    unexpected_exits: mpsc::UnboundedSender<NodeExit>,
    first_panic: Arc<Mutex<Option<NodeExit>>>,
    is_stopping: AtomicBool,
    _ports: ReservedPorts,
}

impl LocalCluster {
    pub(crate) fn new(
        options: ClusterOptions,
        chaos_url: String,
        unexpected_exits: mpsc::UnboundedSender<NodeExit>,
    ) -> Result<Self> {
        let ClusterOptions { node_count, first_port, data_dir, settings, launcher, tracks_writes } = options;
        ensure!((1..=MAX_NODES).contains(&node_count), "a cluster has from 1 to {MAX_NODES} nodes, not {node_count}");
        let mut ports = ReservedPorts::for_nodes(node_count, first_port)?;
        let directory = match data_dir {
            Some(path) => ClusterDirectory::open(&path, node_count)?,
            None => ClusterDirectory::create_temporary()?,
        };
        let (all_properties, notes) = settings::build_node_properties(&settings, &mut ports, &directory)?;
        let readiness = ReadinessCheck::new(&ports.clients, &all_properties[0])?;
        let new_node = |(id, properties)| ClusterNode::new(id, properties, &ports, &directory);
        let nodes = (1..).zip(&all_properties).map(new_node).collect::<Result<_>>()?;
        ports.hand_over_to_nodes();
        Ok(Self {
            notes,
            directory,
            readiness,
            ledger: tracks_writes.then(Arc::default),
            nodes,
            launcher,
            chaos_url,
            unexpected_exits,
            first_panic: Arc::default(),
            is_stopping: AtomicBool::new(false),
            _ports: ports,
        })
    }

    /// The nodes, in order of id.
    pub fn nodes(&self) -> &[ClusterNode] {
        &self.nodes
    }

    pub fn node(&self, id: u16) -> Result<&ClusterNode> {
        let node = self.nodes.iter().find(|node| node.id == id);
        node.with_context(|| format!("there is no node {id}; the ids are from 1 to {}", self.nodes.len()))
    }

    /// The brokers' addresses, as a value for `bootstrap.servers`.
    pub fn bootstrap_servers(&self) -> String {
        Vec::from_iter(self.nodes.iter().map(|node| node.address.to_string())).join(",")
    }

    pub fn data_dir(&self) -> &Path {
        self.directory.path()
    }

    /// The arguments of a `floodmark serve` that runs a node outside this cluster's control, and stops with it.
    pub fn serve_arguments(&self, id: u16) -> [PathBuf; 3] {
        [self.directory.settings_file(id), "--stop-with".into(), self.directory.lock_file()]
    }

    /// The nodes that have been started and have not exited.
    pub(crate) fn running(&self) -> Vec<(u16, Arc<Incarnation>)> {
        self.nodes.iter().filter_map(|node| Some((node.id, node.incarnation()?))).collect()
    }

    /// Starts a node that is down, with `faults` in effect from its first moment.
    pub(crate) fn start_node(&self, id: u16, faults: NodeFaults) -> Result<Arc<Incarnation>> {
        ensure!(!self.is_stopping.load(SeqCst), "the cluster is stopping");
        let node = self.node(id)?;
        let setup = NodeSetup { faults, tracks_writes: self.ledger.is_some(), chaos_url: Some(self.chaos_url.clone()) };
        let (connection, socket) = NodeConnection::open(&setup, self.ledger.clone())?;
        let (order_sender, orders) = mpsc::unbounded_channel::<NodeOrder>();
        let LaunchedNode { pid, exit } = match &self.launcher {
            Launcher::ChildProcesses { program, has_own_process_group } => {
                child_process::launch(node, program, &self.serve_arguments(id), *has_own_process_group, socket, orders)
            }
            Launcher::Threads => threads::launch(node, socket, orders),
        }
        .with_context(|| format!("cannot start node {id}"))?;
        let incarnation = node.begin_incarnation(pid, connection, order_sender);

        let watched = incarnation.clone();
        let unexpected_exits = self.unexpected_exits.clone();
        let first_panic = self.first_panic.clone();
        tokio::spawn(async move {
            let exit = exit.await;
            if exit.has_panicked {
                first_panic.lock().get_or_insert(exit.clone());
            }
            if exit.has_panicked || !watched.is_ending() {
                // This fails only once the supervisor is gone.
                let _ = unexpected_exits.send(exit.clone());
            }
            watched.record_exit(exit);
        });
        Ok(incarnation)
    }

    pub(crate) fn check_no_panic(&self) -> Result<()> {
        match &*self.first_panic.lock() {
            Some(exit) => bail!("node {} panicked: {}", exit.node, exit.reason),
            None => Ok(()),
        }
    }

    pub(crate) async fn stop(&self) -> Result<()> {
        self.is_stopping.store(true, SeqCst);
        let running = self.running();
        for (_, node) in &running {
            // A clean shutdown would only take time to save what is about to be removed.
            node.order(if self.directory.is_temporary() { NodeOrder::Kill } else { NodeOrder::Stop });
            // That ends the node's faults, which could keep it from stopping.
            node.connection.close();
        }
        for (_, node) in &running {
            node.exited().await;
        }
        self.directory.clean_up()
    }
}
