//! One node of a local cluster, and one run of that node.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result};
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::{Address, watch};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::connection::NodeConnection;
use super::directory::ClusterDirectory;
use super::ports::ReservedPorts;

pub struct ClusterNode {
    pub id: u16,
    /// Where clients and other brokers reach the node.
    pub address: Address,
    pub console_url: Option<String>,
    /// The file that receives the output of the node's process.
    pub log_path: PathBuf,
    /// `None` if the node is only a broker.
    pub(crate) controller_port: Option<u16>,
    pub(crate) config: NodeConfig,
    latest_incarnation: Mutex<Option<Arc<Incarnation>>>,
}

/// One run of a node, in a child process or on threads of this one.
pub struct Incarnation {
    pid: Option<u32>,
    pub connection: NodeConnection,
    orders: mpsc::UnboundedSender<NodeOrder>,
    is_ending: AtomicBool,
    exit: watch::Sender<Option<NodeExit>>,
}

/// What an incarnation is told to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeOrder {
    Stop,
    Kill,
    /// Undoes a SIGSTOP that somebody has sent to the node's process.
    Continue,
}

/// What a launcher has started.
pub struct LaunchedNode {
    pub pid: Option<u32>,
    /// Carries out the orders, and completes when the node has ended.
    pub exit: BoxFuture<'static, NodeExit>,
}

/// How a node has ended.
#[derive(Clone, Debug)]
pub struct NodeExit {
    pub node: u16,
    /// The exit status, with the node's last error if it had one.
    pub summary: String,
    /// The node's last error, or else whatever else is known.
    pub reason: String,
    pub has_panicked: bool,
}

impl ClusterNode {
    /// Also writes the node's properties file.
    pub(super) fn new(
        id: u16,
        properties: &Properties,
        ports: &ReservedPorts,
        directory: &ClusterDirectory,
    ) -> Result<Self> {
        let settings_file = directory.settings_file(id);
        write_owner_only(&settings_file, &properties.to_file_text())
            .with_context(|| format!("cannot write {}", settings_file.display()))?;
        let config = NodeConfig::new(properties)?;
        let index = usize::from(id - 1);
        Ok(Self {
            id,
            address: ports.clients[index].clone(),
            console_url: config.http.as_ref().map(|http| http.url(&http.bind)),
            log_path: directory.log_file(id),
            controller_port: ports.controllers.get(index).map(|address| address.port),
            config,
            latest_incarnation: Mutex::default(),
        })
    }

    /// `None` while the node is down, or if it has no process of its own.
    pub fn pid(&self) -> Option<u32> {
        self.incarnation()?.pid
    }

    /// `None` while the node is down.
    pub(crate) fn incarnation(&self) -> Option<Arc<Incarnation>> {
        self.latest_incarnation.lock().clone().filter(|incarnation| incarnation.exit.borrow().is_none())
    }

    /// The last line of the node's log that is a warning or an error.
    pub(crate) fn last_warning(&self) -> Option<String> {
        let log = fs::read_to_string(&self.log_path).ok()?;
        log.lines().rfind(|line| line.contains("WARN") || line.contains("ERROR")).map(str::to_owned)
    }

    pub(super) fn begin_incarnation(
        &self,
        pid: Option<u32>,
        connection: NodeConnection,
        orders: mpsc::UnboundedSender<NodeOrder>,
    ) -> Arc<Incarnation> {
        let incarnation =
            Incarnation { pid, connection, orders, is_ending: false.into(), exit: watch::Sender::new(None) };
        self.latest_incarnation.lock().insert(Arc::new(incarnation)).clone()
    }
}

impl Incarnation {
    /// Ends the node as SIGKILL does, and waits for that.
    pub async fn kill(&self) {
        self.order(NodeOrder::Kill);
        self.exited().await;
    }

    /// Asks the node to shut down cleanly.
    pub fn request_stop(&self) {
        self.order(NodeOrder::Stop);
    }

    pub fn continue_process(&self) {
        self.order(NodeOrder::Continue);
    }

    pub(super) fn order(&self, order: NodeOrder) {
        self.is_ending.fetch_or(order != NodeOrder::Continue, SeqCst);
        // This fails only if the node has ended already.
        let _ = self.orders.send(order);
    }

    /// Whether the node has been told to end.
    pub fn is_ending(&self) -> bool {
        self.is_ending.load(SeqCst)
    }

    pub async fn exited(&self) -> NodeExit {
        self.exit.subscribe().wait_for(Option::clone).await
    }

    pub(super) fn record_exit(&self, exit: NodeExit) {
        self.connection.close();
        self.exit.send(Some(exit));
    }
}

/// Writes a file that only its owner can read, because settings may contain passwords.
fn write_owner_only(path: &Path, content: &str) -> std::io::Result<()> {
    let mut file = File::options().create(true).write(true).truncate(true).mode(0o600).open(path)?;
    // `mode` applies only to a file that is newly created.
    file.set_permissions(fs::Permissions::from_mode(0o600))?;
    file.write_all(content.as_bytes())
}
