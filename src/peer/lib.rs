//! Connections between nodes: the handshake, and requests over a pool of connections.
//!
//! Nodes use Kafka's framing and Kafka's listeners, so a Kafka file needs no extra port, but what the frames hold is
//! our own. This crate carries messages without knowing what they mean.

mod connection;
mod exchange;
mod handshake;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use floodmark_host::{Address, Complaints, Fatal, Host, Task, watch};
use floodmark_security::{DialError, Kinship};
use floodmark_wire::{ClusterId, FormatLevel, FrameError, Malformed};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

pub use connection::{Connection, message_frame};
pub use exchange::{Exchange, answer_all};
pub use handshake::{Formats, Lane, MAX_HELLO_BYTES, is_hello, refuse_hello};

/// More than this many idle connections to one node are closed.
const MAX_IDLE_CONNECTIONS: usize = 8;
const SPARE_DIAL_TIMEOUT: Duration = Duration::from_secs(2);

/// One node's dealings with the others.
pub struct Peers {
    host: Host,
    pub kinship: Kinship,
    complaints: Complaints,
    /// When a node that speaks another protocol was last logged.
    other_protocol_reported: Mutex<Option<Instant>>,
    cluster_id: OnceLock<ClusterId>,
    formats: Mutex<Formats>,
    /// Raised once a node that this one has dialled proves to be at a level that this one does not understand.
    outdated: Fatal,
    idle: Mutex<BTreeMap<Address, Vec<Connection>>>,
    /// Each with the time at which it began.
    spare_dials: Mutex<BTreeMap<Address, (Instant, Task)>>,
    strangers: watch::Sender<BTreeMap<Address, ClusterId>>,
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

impl From<DialError> for PeerError {
    fn from(error: DialError) -> Self {
        match error {
            DialError::Io(error) => error.into(),
            DialError::Frame(error) => error.into(),
            DialError::Refused(reason) => Self::Refused(reason),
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
    pub fn new(host: Host, kinship: Kinship, newest: FormatLevel, outdated: Fatal) -> Self {
        Self {
            outdated,
            host,
            kinship,
            complaints: Complaints::default(),
            other_protocol_reported: Mutex::default(),
            spare_dials: Mutex::default(),
            cluster_id: OnceLock::new(),
            formats: Mutex::new(Formats { in_use: FormatLevel::default(), newest }),
            idle: Mutex::default(),
            strangers: watch::Sender::new(BTreeMap::new()),
        }
    }

    /// From now on, nodes of any other cluster are refused. A node that has never been in one accepts any.
    pub fn join_cluster(&self, id: ClusterId) {
        self.cluster_id.get_or_init(|| id);
    }

    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.cluster_id.get().copied()
    }

    pub fn formats(&self) -> Formats {
        *self.formats.lock()
    }

    /// From now on, nodes that do not understand `level` are refused. It fails if this one does not.
    pub fn use_format(&self, level: FormatLevel) -> Result<(), String> {
        let formats = &mut *self.formats.lock();
        level.check(formats.newest).map(|()| formats.in_use = level)
    }

    /// The nodes that, when last dialled, belonged to another cluster.
    pub fn strangers(&self) -> watch::Receiver<BTreeMap<Address, ClusterId>> {
        self.strangers.subscribe()
    }

    /// One request and its reply, on the control lane. Each call has a connection to itself for as long as it lasts,
    /// so a slow one holds up no other, and cancelling it closes that connection.
    pub async fn call<T: DeserializeOwned>(
        self: &Arc<Self>,
        address: &Address,
        request: &impl Serialize,
    ) -> Result<T, PeerError> {
        let pooled = self.idle.lock().get_mut(address).and_then(Vec::pop);
        let mut connection = match pooled {
            Some(connection) => connection,
            None => {
                self.dial_spare(address);
                self.dial(address, Lane::Control).await?
            }
        };
        let reply = async {
            connection.send(request).await?;
            connection.receive().await
        }
        .await;
        let mut pools = self.idle.lock();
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
    fn dial_spare(self: &Arc<Self>, address: &Address) {
        let mut dials = self.spare_dials.lock();
        if self.dialer(Lane::Control).is_plain()
            || dials.get(address).is_some_and(|(began, _)| began.elapsed() < SPARE_DIAL_TIMEOUT)
        {
            return;
        }
        let (peers, to) = (self.clone(), address.clone());
        let dial = async move {
            if let Ok(Ok(connection)) = timeout(SPARE_DIAL_TIMEOUT, peers.dial(&to, Lane::Control)).await {
                peers.idle.lock().entry(to).or_default().push(connection);
            }
        };
        dials.insert(address.clone(), (Instant::now(), self.host.spawn(dial)));
    }
}
