//! Connections between nodes: the handshake, and requests over a pool of connections.
//!
//! Nodes use Kafka's framing and Kafka's listeners, so a Kafka file needs no extra port, but what the frames hold is
//! our own. This crate carries messages without knowing what they mean.

mod connection;
mod handshake;
mod multiplexed;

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
pub use handshake::{Channel, FormatLevels, MAX_HELLO_BYTES, is_hello, refuse_hello};
pub use multiplexed::{MultiplexedClient, serve_multiplexed};

/// More than this many idle connections to one node are closed.
const MAX_IDLE_CONNECTIONS: usize = 8;
const SPARE_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// One node's dealings with the others.
pub struct Peers {
    host: Host,
    pub node_authorizer: NodeAuthorizer,
    warnings: RateLimitedLog,
    /// When a node that speaks another protocol was last logged.
    protocol_mismatch_logged_at: Mutex<Option<Instant>>,
    cluster_id: OnceLock<ClusterId>,
    format_levels: Mutex<FormatLevels>,
    /// Raised once a node that this one has dialled proves to be at a level that this one does not understand.
    unsupported_format_signal: FatalSignal,
    idle_connections: Mutex<BTreeMap<Address, Vec<PeerConnection>>>,
    /// Each with the time at which it began.
    spare_connects: Mutex<BTreeMap<Address, (Instant, Task)>>,
    foreign_cluster_nodes: watch::Sender<BTreeMap<Address, ClusterId>>,
}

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
    /// Whether the machine is there, and nothing listens on the port.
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
    pub fn new(host: Host, kinship: NodeAuthorizer, newest: FormatLevel, outdated: FatalSignal) -> Self {
        Self {
            unsupported_format_signal: outdated,
            host,
            node_authorizer: kinship,
            warnings: RateLimitedLog::default(),
            protocol_mismatch_logged_at: Mutex::default(),
            spare_connects: Mutex::default(),
            cluster_id: OnceLock::new(),
            format_levels: Mutex::new(FormatLevels { in_use: FormatLevel::default(), newest }),
            idle_connections: Mutex::default(),
            foreign_cluster_nodes: watch::Sender::new(BTreeMap::new()),
        }
    }

    /// From now on, nodes of any other cluster are refused. A node that has never been in one accepts any.
    pub fn join_cluster(&self, id: ClusterId) {
        self.cluster_id.get_or_init(|| id);
    }

    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.cluster_id.get().copied()
    }

    pub fn format_levels(&self) -> FormatLevels {
        *self.format_levels.lock()
    }

    /// From now on, nodes that do not understand `level` are refused. It fails if this one does not.
    pub fn set_format_level(&self, level: FormatLevel) -> Result<(), String> {
        let formats = &mut *self.format_levels.lock();
        level.check_supported(formats.newest).map(|()| formats.in_use = level)
    }

    /// The nodes that, when last dialled, belonged to another cluster.
    pub fn foreign_cluster_nodes(&self) -> watch::Receiver<BTreeMap<Address, ClusterId>> {
        self.foreign_cluster_nodes.subscribe()
    }

    /// One request and its reply, on the control lane. Each call has a connection to itself for as long as it lasts,
    /// so a slow one holds up no other, and cancelling it closes that connection.
    pub async fn call<T: DeserializeOwned>(
        self: &Arc<Self>,
        address: &Address,
        request: &impl Serialize,
    ) -> Result<T, PeerError> {
        let pooled = self.idle_connections.lock().get_mut(address).and_then(Vec::pop);
        let mut connection = match pooled {
            Some(connection) => connection,
            None => {
                self.connect_spare(address);
                self.connect(address, Channel::Control).await?
            }
        };
        let reply = async {
            connection.send(request).await?;
            connection.receive().await
        }
        .await;
        let mut pools = self.idle_connections.lock();
        let pool = pools.entry(address.clone()).or_default();
        match reply {
            Ok(_) if pool.len() < MAX_IDLE_CONNECTIONS => pool.push(connection),
            Ok(_) => {}
            // Whatever broke this connection has most likely broken its fellows.
            Err(_) => pool.clear(),
        }
        reply
    }

    /// TLS and SASL take several round trips, which can be more than a heartbeat waits. Without a dial that outlasts its
    /// caller, two distant nodes would never get a connection.
    fn connect_spare(self: &Arc<Self>, address: &Address) {
        let mut dials = self.spare_connects.lock();
        if self.connector(Channel::Control).is_plaintext()
            || dials.get(address).is_some_and(|(began, _)| began.elapsed() < SPARE_CONNECT_TIMEOUT)
        {
            return;
        }
        let (peers, to) = (self.clone(), address.clone());
        let dial = async move {
            if let Ok(Ok(connection)) = timeout(SPARE_CONNECT_TIMEOUT, peers.connect(&to, Channel::Control)).await {
                peers.idle_connections.lock().entry(to).or_default().push(connection);
            }
        };
        dials.insert(address.clone(), (Instant::now(), self.host.spawn(dial)));
    }
}
