//! The first exchange on a connection between nodes.

use std::time::Duration;

use floodmark_host::{Address, warn_rate_limited};
use floodmark_security::{Acls, AuthenticatedConnection, ConnectionRefusal, OutboundConnection, SecureConnector};
use floodmark_wire::{ClusterId, FormatLevel, Malformed, native};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::{PeerConnection, PeerError, Peers, message_frame};

/// Where a Kafka request has its API key, a hello has -1, which no API will ever have.
const MAGIC: [u8; 4] = *b"\xff\xffFM";
/// Raised whenever a message between nodes changes. Nodes with different numbers refuse each other.
const PROTOCOL_VERSION: u16 = 2;
pub const MAX_HELLO_BYTES: usize = 1024;
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
/// Room for a snapshot of the metadata, or the largest batch.
const MAX_FRAME_BYTES: usize = 1 << 30;

/// What a connection is for. Each lane has its own, so that bulk data never queues ahead of a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    /// Raft and the controller, on a controller listener.
    Control,
    /// Followers' fetches, on the inter-broker listener.
    Replication,
    /// Between transaction coordinators and partition leaders, on the inter-broker listener.
    Transactions,
    /// The questions behind the console and the metrics, on the inter-broker listener.
    Inspection,
}

/// It never changes, and is followed by the sender's [`PROTOCOL`].
#[derive(Serialize, Deserialize)]
struct Hello {
    magic: [u8; 4],
    format_levels: FormatLevels,
    cluster_id: Option<ClusterId>,
    channel: Channel,
}

/// It grows only at the end, and is followed by the sender's [`PROTOCOL`].
#[derive(Serialize, Deserialize)]
enum HelloResponse {
    Accepted,
    OtherCluster(ClusterId),
    WrongListener,
    IncompatibleFormat(FormatLevels),
    NotANode,
    IncompatibleProtocol,
}

/// The format level that a node has seen its cluster reach, and the highest that it understands.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FormatLevels {
    pub in_use: FormatLevel,
    pub newest: FormatLevel,
}

impl FormatLevels {
    fn check_compatible(self, theirs: Self) -> Result<(), String> {
        theirs.in_use.check_supported(self.newest)?;
        let outdated = |_| {
            format!(
                "its release understands format levels up to {}, and the cluster is at {}",
                theirs.newest, self.in_use
            )
        };
        self.in_use.check_supported(theirs.newest).map_err(outdated)
    }
}

/// Checks the protocol number that `rest` of a hello or a welcome begins with. The first protocol sent none.
fn check_protocol(rest: &[u8]) -> Result<(), String> {
    match native::decode_prefix(rest).map_or(1, |(protocol, _)| protocol) {
        PROTOCOL_VERSION => Ok(()),
        theirs => Err(format!(
            "it speaks protocol {theirs} between nodes, and this release speaks {PROTOCOL_VERSION}; stop every node, and start \
             them all on one release"
        )),
    }
}

/// Whether a connection's first frame comes from a node, and not from a Kafka client.
pub fn is_hello(frame: &[u8]) -> bool {
    frame.starts_with(&MAGIC)
}

/// For a hello that comes before the login that its listener asks for. Silence would look like a dead process.
pub fn refuse_hello() -> ConnectionRefusal {
    ConnectionRefusal {
        reason: "it acted as a node before it had logged in".to_owned(),
        response: message_frame(&(HelloResponse::NotANode, PROTOCOL_VERSION)).finish(),
    }
}

impl Peers {
    pub(crate) fn connector(&self, lane: Channel) -> &SecureConnector {
        if lane == Channel::Control { &self.node_authorizer.to_controllers } else { &self.node_authorizer.to_brokers }
    }

    /// `patience` is for a plain connection. TLS and SASL take about three times as many round trips.
    pub async fn connect_within(
        &self,
        address: &Address,
        lane: Channel,
        patience: Duration,
    ) -> Result<PeerConnection, PeerError> {
        let patience = if self.connector(lane).is_plaintext() { patience } else { 3 * patience };
        timeout(patience, self.connect(address, lane)).await.map_err(std::io::Error::from)?
    }

    pub async fn connect(&self, address: &Address, lane: Channel) -> Result<PeerConnection, PeerError> {
        let OutboundConnection { mut frames, writer, .. } = self.connector(lane).connect(&self.host, address).await?;
        frames.set_max_frame_bytes(MAX_HELLO_BYTES);
        let mut connection = PeerConnection { frames, writer };
        let hello =
            Hello { magic: MAGIC, format_levels: self.format_levels(), cluster_id: self.cluster_id(), channel: lane };
        connection.send(&(hello, PROTOCOL_VERSION)).await?;
        let frame = connection.frames.next().await?;
        let (welcome, used) = native::decode_prefix(&frame)?;
        if let Err(reason) = check_protocol(&frame[used..]) {
            self.log_protocol_mismatch(&address.host, &reason);
            return Err(PeerError::Refused(reason));
        }
        match welcome {
            HelloResponse::Accepted => {
                self.foreign_cluster_nodes.send_if_modified(|strangers| strangers.remove(address).is_some());
                connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
                Ok(connection)
            }
            HelloResponse::OtherCluster(id) => {
                self.foreign_cluster_nodes
                    .send_if_modified(|strangers| strangers.insert(address.clone(), id) != Some(id));
                Err(PeerError::Refused(format!("it belongs to another cluster, {id}")))
            }
            HelloResponse::IncompatibleFormat(theirs) => {
                theirs
                    .in_use
                    .check_supported(self.format_levels().newest)
                    .unwrap_or_else(|reason| self.unsupported_format_signal.raise(reason));
                Err(PeerError::Refused(self.format_levels().check_compatible(theirs).err().unwrap_or_default()))
            }
            HelloResponse::IncompatibleProtocol => {
                Err(PeerError::Refused("it does not take this node's protocol".to_owned()))
            }
            HelloResponse::WrongListener => {
                Err(PeerError::Refused(format!("that listener is not for {lane:?} traffic")))
            }
            HelloResponse::NotANode => {
                Err(PeerError::Refused("it does not take this node for one; its log says why".to_owned()))
            }
        }
    }

    /// Such a node dials and is dialled many times a second, so this logs one line a minute.
    fn log_protocol_mismatch(&self, host: &str, reason: &str) {
        let mut reported = self.protocol_mismatch_logged_at.lock();
        if reported.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
            *reported = Some(Instant::now());
            drop(reported);
            tracing::error!("the node at {host} is refused: {reason}");
        }
    }

    /// Answers the hello of `guest`, on a listener that serves `lanes`.
    pub async fn accept(
        &self,
        guest: AuthenticatedConnection,
        lanes: &[Channel],
        acls: &Acls,
    ) -> Result<(PeerConnection, Channel), PeerError> {
        let AuthenticatedConnection { frames, writer, remote, session, first_frame } = guest;
        if !is_hello(&first_frame) {
            return Err(Malformed::new("its first frame is not a hello").into());
        }
        let (hello, used): (Hello, _) = native::decode_prefix(&first_frame)?;
        let mut connection = PeerConnection { frames, writer };
        if let Err(reason) = check_protocol(&first_frame[used..]) {
            self.log_protocol_mismatch(&remote.ip().to_string(), &reason);
            connection.send(&(HelloResponse::IncompatibleProtocol, PROTOCOL_VERSION)).await?;
            return Err(PeerError::Refused(reason));
        }
        let is_node = self.node_authorizer.is_node(&session, self.connector(hello.channel), acls);
        if !is_node {
            let who = &session.caller().principal;
            warn_rate_limited!(
                self.warnings,
                "{who} at {remote} is refused as a node; if it is one, add it to super.users"
            );
        }
        let welcome = match self.cluster_id() {
            _ if !is_node => HelloResponse::NotANode,
            Some(ours) if hello.cluster_id.is_some_and(|theirs| theirs != ours) => HelloResponse::OtherCluster(ours),
            _ if self.format_levels().check_compatible(hello.format_levels).is_err() => {
                HelloResponse::IncompatibleFormat(self.format_levels())
            }
            _ if !lanes.contains(&hello.channel) => HelloResponse::WrongListener,
            _ => HelloResponse::Accepted,
        };
        connection.send(&(&welcome, PROTOCOL_VERSION)).await?;
        if !matches!(welcome, HelloResponse::Accepted) {
            return Err(PeerError::Refused(
                "it is no node, is of another cluster or format, or has dialled the wrong listener".to_owned(),
            ));
        }
        connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
        connection.frames.set_budget(None);
        Ok((connection, hello.channel))
    }
}
