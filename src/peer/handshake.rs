//! The handshake that opens a connection between nodes.
//!
//! After TLS and SASL, the connecting node sends a [`Hello`] and the other answers with a [`HelloResponse`]. Together
//! they check the protocol version, the cluster id, the format levels, and that the caller may act as a node.

use std::sync::Arc;
use std::time::Duration;

use crate::{AuthenticatedConnection, PeerConnection, PeerError, Peers, message_frame};
use floodmark_host::{Address, warn_rate_limited};
use floodmark_security::{Acls, ConnectionRefusal, OutboundConnection, SecureConnector};
use floodmark_wire::{ClusterId, FormatLevel, Malformed, native};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

/// The first bytes of a hello. Where a Kafka request has its API key, this has -1, which no API will ever have.
const MAGIC: [u8; 4] = *b"\xff\xffFM";
/// Raise this whenever a message between nodes changes. Nodes with different versions refuse each other.
const PROTOCOL_VERSION: u16 = 7;
/// The limit on frames until the handshake has succeeded.
const MAX_HELLO_BYTES: usize = 1024;
const MISMATCH_LOG_INTERVAL: Duration = Duration::from_secs(60);
/// The limit on frames after the handshake: enough for a snapshot of the metadata, or the largest batch.
const MAX_FRAME_BYTES: usize = 1 << 30;

/// What a connection is for. Each channel has its own connections, so that bulk data never queues ahead of a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    /// Raft messages and requests to the controller, on a controller listener.
    Control,
    /// Followers' fetches, on the inter-broker listener.
    Replication,
    /// Requests between transaction coordinators and partition leaders, on the inter-broker listener.
    Transactions,
    /// Queries for the console and the metrics, on the inter-broker listener.
    Inspection,
    /// Control traffic for another voter, which this one passes on. It is on a controller listener.
    Relay,
    /// Requests about share groups, between their coordinators and partition leaders, on the inter-broker listener.
    Shares,
}

/// The first message on a connection, followed in its frame by the sender's [`PROTOCOL_VERSION`]. Its layout must never
/// change, so that every release can find that version.
#[derive(Serialize, Deserialize)]
struct Hello {
    magic: [u8; 4],
    format_levels: FormatLevels,
    cluster_id: Option<ClusterId>,
    channel: Channel,
}

/// The response to a [`Hello`], followed in its frame by the sender's [`PROTOCOL_VERSION`]. The encoding is positional,
/// so add variants only at the end.
#[derive(Serialize, Deserialize)]
enum HelloResponse {
    Accepted,
    /// The responding node belongs to this other cluster.
    OtherCluster(ClusterId),
    /// The listener does not serve the requested channel.
    WrongListener,
    /// One of the two nodes does not understand the format level in use. These are the responding node's levels.
    IncompatibleFormat(FormatLevels),
    /// The caller is not authorized to act as a node.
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
    /// Checks that each of two nodes understands the format level that the other is using.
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

/// Checks the protocol version at the start of `rest`, the bytes that follow a hello or its response. Version 1 sent no
/// number, so a missing one means 1.
fn check_protocol(rest: &[u8]) -> Result<(), String> {
    match native::decode_prefix(rest).map_or(1, |(protocol, _)| protocol) {
        PROTOCOL_VERSION => Ok(()),
        theirs => Err(format!(
            "it speaks protocol {theirs} between nodes, and this release speaks {PROTOCOL_VERSION}; stop every node, \
             and start them all on one release"
        )),
    }
}

/// Whether a connection's first frame comes from a node, and not from a Kafka client.
pub fn is_hello(frame: &[u8]) -> bool {
    frame.starts_with(&MAGIC)
}

/// Builds the refusal for a hello that arrives before the login that the listener requires. Closing without a response
/// would make this node look dead to the caller.
pub(crate) fn refuse_hello() -> ConnectionRefusal {
    ConnectionRefusal {
        reason: "it acted as a node before it had logged in".to_owned(),
        response: message_frame(&(HelloResponse::NotANode, PROTOCOL_VERSION)).finish(),
    }
}

impl Peers {
    pub(crate) fn connector(&self, channel: Channel) -> Arc<SecureConnector> {
        if matches!(channel, Channel::Control | Channel::Relay) {
            self.node_authorizer.to_controllers.current()
        } else {
            self.node_authorizer.to_brokers.current()
        }
    }

    /// A secured connection gets three times `plaintext_timeout`, since TLS and SASL take about three times as many
    /// round trips.
    pub(crate) fn connect_timeout(&self, channel: Channel, plaintext_timeout: Duration) -> Duration {
        if self.connector(channel).is_plaintext() { plaintext_timeout } else { 3 * plaintext_timeout }
    }

    /// Like [`Self::connect`], with a timeout. A secured connection gets longer than `plaintext_timeout`.
    pub async fn connect_within(
        &self,
        address: &Address,
        channel: Channel,
        plaintext_timeout: Duration,
    ) -> Result<PeerConnection, PeerError> {
        let limit = self.connect_timeout(channel, plaintext_timeout);
        timeout(limit, self.connect(address, channel)).await.map_err(std::io::Error::from)?
    }

    /// Connects to another node and performs the handshake. There is no timeout: the caller must set one.
    pub async fn connect(&self, address: &Address, channel: Channel) -> Result<PeerConnection, PeerError> {
        let OutboundConnection { mut frames, writer, .. } =
            self.connector(channel).connect(&self.host, address).await?;
        frames.set_max_frame_bytes(MAX_HELLO_BYTES);
        let mut connection = PeerConnection { frames, writer };
        let hello = Hello { magic: MAGIC, format_levels: self.format_levels(), cluster_id: self.cluster_id(), channel };
        connection.send(&(hello, PROTOCOL_VERSION)).await?;
        let frame = connection.frames.next().await?;
        let (response, decoded_bytes) = native::decode_prefix(&frame)?;
        if let Err(reason) = check_protocol(&frame[decoded_bytes..]) {
            self.log_protocol_mismatch(&address.host, &reason);
            return Err(PeerError::Refused(reason));
        }
        match response {
            HelloResponse::Accepted => {
                self.foreign_cluster_nodes.send_if_modified(|nodes| nodes.remove(address).is_some());
                connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
                Ok(connection)
            }
            HelloResponse::OtherCluster(id) => {
                self.foreign_cluster_nodes.send_if_modified(|nodes| nodes.insert(address.clone(), id) != Some(id));
                Err(PeerError::Refused(format!("it belongs to another cluster, {id}")))
            }
            HelloResponse::IncompatibleFormat(theirs) => {
                if let Err(reason) = theirs.in_use.check_supported(self.format_levels().newest) {
                    // The cluster has moved to a format that this release cannot read, so this node must stop.
                    self.unsupported_format_signal.raise(reason);
                }
                let reason = self.format_levels().check_compatible(theirs).err().unwrap_or_default();
                Err(PeerError::Refused(reason))
            }
            HelloResponse::IncompatibleProtocol => {
                Err(PeerError::Refused("it does not support this node's protocol version".to_owned()))
            }
            HelloResponse::WrongListener => Err(PeerError::Refused(format!(
                "that listener is not for {channel:?} traffic; check that the address has the port of the right \
                     listener, which for a controller is the one in controller.listener.names"
            ))),
            HelloResponse::NotANode => Err(PeerError::Refused(
                "it does not accept this node as a member of the cluster; its log says why".to_owned(),
            )),
        }
    }

    /// Logs that a node speaks another protocol version, at most once a minute: connections to and from such a node are
    /// retried many times a second.
    fn log_protocol_mismatch(&self, host: &str, reason: &str) {
        let mut logged_at = self.protocol_mismatch_logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() >= MISMATCH_LOG_INTERVAL) {
            *logged_at = Some(Instant::now());
            drop(logged_at);
            tracing::error!("the node at {host} is refused: {reason}");
        }
    }

    /// Performs the accepting side of the handshake, on a listener that serves `channels`.
    pub async fn accept(
        &self,
        accepted: AuthenticatedConnection,
        channels: &[Channel],
        acls: &Acls,
    ) -> Result<(PeerConnection, Channel), PeerError> {
        let AuthenticatedConnection { frames, writer, remote, session, first_frame } = accepted;
        if !is_hello(&first_frame) {
            return Err(Malformed::new("its first frame is not a hello").into());
        }
        let (hello, decoded_bytes): (Hello, _) = native::decode_prefix(&first_frame)?;
        let mut connection = PeerConnection { frames, writer };
        if let Err(reason) = check_protocol(&first_frame[decoded_bytes..]) {
            self.log_protocol_mismatch(&remote.ip().to_string(), &reason);
            connection.send(&(HelloResponse::IncompatibleProtocol, PROTOCOL_VERSION)).await?;
            return Err(PeerError::Refused(reason));
        }
        let is_node = self.node_authorizer.is_node(&session, &self.connector(hello.channel), acls);
        if !is_node {
            let principal = &session.caller().principal;
            warn_rate_limited!(
                self.warnings,
                "{principal} at {remote} is refused as a node; if it is one, add it to super.users"
            );
        }
        let response = match self.cluster_id() {
            _ if !is_node => HelloResponse::NotANode,
            Some(ours) if hello.cluster_id.is_some_and(|theirs| theirs != ours) => HelloResponse::OtherCluster(ours),
            _ if self.format_levels().check_compatible(hello.format_levels).is_err() => {
                HelloResponse::IncompatibleFormat(self.format_levels())
            }
            _ if !channels.contains(&hello.channel) => HelloResponse::WrongListener,
            _ => HelloResponse::Accepted,
        };
        connection.send(&(&response, PROTOCOL_VERSION)).await?;
        if !matches!(response, HelloResponse::Accepted) {
            return Err(PeerError::Refused(
                "it is not authorized as a node, belongs to another cluster, has an incompatible format level, \
                 or connected to the wrong listener"
                    .to_owned(),
            ));
        }
        connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
        // Traffic between nodes does not count against the clients' memory budget.
        connection.frames.set_budget(None);
        Ok((connection, hello.channel))
    }
}
