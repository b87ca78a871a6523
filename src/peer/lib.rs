//! A node's connections: accepting them on a listener, the handshake between nodes, and requests over a pool.
//!
//! Nodes use Kafka's framing and Kafka's listeners, so a configuration written for Kafka needs no extra port. The
//! messages inside the frames are Floodmark's own. This crate carries them without knowing what they mean.

mod connection;
mod handshake;
mod listener;
mod multiplexed;
mod relay;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use floodmark_host::{Address, FatalSignal, Host, RateLimitedLog, Task, watch};
use floodmark_security::{ConnectError, NodeAuthorizer};
use floodmark_wire::{ClusterId, FormatLevel, FrameError, Malformed};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

pub use connection::{PeerConnection, message_frame};
pub use handshake::{Channel, FormatLevels, is_hello};
pub use listener::{AcceptOptions, AuthenticatedConnection, SecureListener};
pub use multiplexed::{MultiplexedClient, serve_multiplexed};
pub use relay::Relays;

/// The most idle connections that are pooled for one node. Any more are closed.
const MAX_IDLE_CONNECTIONS: usize = 8;
/// The timeout of a connection attempt that no caller on this node waits for.
const BACKGROUND_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// One node's connections to the other nodes, and the identity that it presents in each handshake.
pub struct Peers {
    host: Host,
    pub node_authorizer: NodeAuthorizer,
    warnings: RateLimitedLog,
    /// When a node that speaks another protocol was last logged.
    protocol_mismatch_logged_at: Mutex<Option<Instant>>,
    cluster_id: OnceLock<ClusterId>,
    format_levels: Mutex<FormatLevels>,
    /// Raised when a node that this one connects to is using a format level that this release does not understand.
    unsupported_format_signal: FatalSignal,
    /// The pool of control connections that [`Self::call`] reuses.
    idle_connections: Mutex<BTreeMap<Address, Vec<PeerConnection>>>,
    /// The latest task started by [`Self::connect_spare`] for each node, with its start time.
    spare_connects: Mutex<BTreeMap<Address, (Instant, Task)>>,
    foreign_cluster_nodes: watch::Sender<BTreeMap<Address, ClusterId>>,
    relays: watch::Sender<Relays>,
}

/// Why talking to another node failed. In the messages, "it" is the other node.
#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("it does not speak Floodmark's protocol: {0}")]
    Malformed(#[from] Malformed),
    #[error("{0}")]
    Refused(String),
}

impl From<ConnectError> for PeerError {
    fn from(error: ConnectError) -> Self {
        match error {
            ConnectError::Io(error) => error.into(),
            ConnectError::Frame(error) => error.into(),
            ConnectError::Refused(reason) => Self::Refused(reason),
        }
    }
}

impl PeerError {
    /// Whether the machine is reachable, but nothing listens on the port.
    pub fn is_connection_refused(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == ErrorKind::ConnectionRefused)
    }

    /// Whether the other end accepted the connection, and then closed or reset it.
    pub fn is_hang_up(&self) -> bool {
        match self {
            Self::Io(error) | Self::Frame(FrameError::Io(error)) => {
                matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof)
            }
            Self::Frame(error) => matches!(error, FrameError::Closed),
            Self::Malformed(_) | Self::Refused(_) => false,
        }
    }
}

impl Peers {
    pub fn new(
        host: Host,
        node_authorizer: NodeAuthorizer,
        newest: FormatLevel,
        unsupported_format_signal: FatalSignal,
    ) -> Self {
        Self {
            unsupported_format_signal,
            host,
            node_authorizer,
            warnings: RateLimitedLog::default(),
            protocol_mismatch_logged_at: Mutex::default(),
            spare_connects: Mutex::default(),
            cluster_id: OnceLock::new(),
            format_levels: Mutex::new(FormatLevels { in_use: FormatLevel::default(), newest }),
            idle_connections: Mutex::default(),
            foreign_cluster_nodes: watch::Sender::new(BTreeMap::new()),
            relays: watch::Sender::new(Relays::new()),
        }
    }

    /// Sets this node's cluster, after which nodes of any other cluster are refused. Until then, any cluster is
    /// accepted.
    pub fn join_cluster(&self, id: ClusterId) {
        self.cluster_id.get_or_init(|| id);
    }

    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.cluster_id.get().copied()
    }

    pub fn format_levels(&self) -> FormatLevels {
        *self.format_levels.lock()
    }

    /// Records the cluster's format level, after which nodes that do not understand it are refused. Fails if this node
    /// does not understand it.
    pub fn set_format_level(&self, level: FormatLevel) -> Result<(), String> {
        let mut levels = self.format_levels.lock();
        level.check_supported(levels.newest)?;
        levels.in_use = level;
        Ok(())
    }

    /// Watches the nodes that belonged to another cluster when this node last connected to them.
    pub fn foreign_cluster_nodes(&self) -> watch::Receiver<BTreeMap<Address, ClusterId>> {
        self.foreign_cluster_nodes.subscribe()
    }

    /// Sends one request on the control channel and returns its response. Each call has a connection to itself while it
    /// lasts, so a slow call delays no other. Cancelling a call closes its connection.
    pub async fn call<T: DeserializeOwned>(
        self: &Arc<Self>,
        address: &Address,
        request: &impl Serialize,
    ) -> Result<T, PeerError> {
        let mut relays = self.relays.subscribe();
        let relay = relays.borrow().get(address).cloned();
        tokio::select! {
            biased;
            () = relays.wait_until(|relays| relays.get(address) != relay.as_ref()) => {
                Err(PeerError::Refused("the path to it has changed".to_owned()))
            }
            response = self.call_through(address, relay.as_ref(), request) => response,
        }
    }

    async fn call_through<T: DeserializeOwned>(
        self: &Arc<Self>,
        address: &Address,
        relay: Option<&Address>,
        request: &impl Serialize,
    ) -> Result<T, PeerError> {
        let pooled = self.idle_connections.lock().get_mut(address).and_then(Vec::pop);
        let mut connection = match pooled {
            Some(connection) => connection,
            None => {
                self.connect_spare(address, relay.cloned());
                self.connect_to_voter(address, relay).await?
            }
        };
        let response = async {
            connection.send(request).await?;
            connection.receive().await
        }
        .await;
        let mut pools = self.idle_connections.lock();
        let pool = pools.entry(address.clone()).or_default();
        match response {
            Ok(_) if pool.len() < MAX_IDLE_CONNECTIONS => pool.push(connection),
            Ok(_) => {}
            // Whatever broke this connection has most likely broken the other connections to that node.
            Err(_) => pool.clear(),
        }
        response
    }

    /// Opens one more connection for the pool, in the background, if the control channel is secured.
    ///
    /// TLS and SASL take several round trips, which can exceed a heartbeat's timeout. Without an attempt that outlives
    /// its caller, two distant nodes would never get a connection.
    fn connect_spare(self: &Arc<Self>, address: &Address, relay: Option<Address>) {
        let mut spare_connects = self.spare_connects.lock();
        if self.connector(Channel::Control).is_plaintext()
            || spare_connects
                .get(address)
                .is_some_and(|(started_at, _)| started_at.elapsed() < BACKGROUND_CONNECT_TIMEOUT)
        {
            return;
        }
        let peers = self.clone();
        let target = address.clone();
        let connect = async move {
            let connected = timeout(BACKGROUND_CONNECT_TIMEOUT, peers.connect_to_voter(&target, relay.as_ref())).await;
            // A failure is not reported here, since the caller's own attempt to connect meets it too.
            if let Ok(Ok(connection)) = connected
                && peers.relays.borrow().get(&target) == relay.as_ref()
            {
                peers.idle_connections.lock().entry(target).or_default().push(connection);
            }
        };
        spare_connects.insert(address.clone(), (Instant::now(), self.host.spawn(connect)));
    }
}
