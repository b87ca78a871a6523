//! The first exchange on a connection between nodes.

use std::time::Duration;

use floodmark_host::{Address, complain};
use floodmark_security::{Acls, Dialer, Dialled, Guest, Refusal};
use floodmark_wire::{ClusterId, FormatLevel, Malformed, native};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::{Connection, PeerError, Peers, message_frame};

/// Where a Kafka request has its API key, a hello has -1, which no API will ever have.
const MAGIC: [u8; 4] = *b"\xff\xffFM";
/// Raised whenever a message between nodes changes. Nodes with different numbers refuse each other.
const PROTOCOL: u16 = 2;
pub const MAX_HELLO_BYTES: usize = 1024;
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
/// Room for a snapshot of the metadata, or the largest batch.
const MAX_FRAME_BYTES: usize = 1 << 30;

/// What a connection is for. Each lane has its own, so that bulk data never queues ahead of a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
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
    formats: Formats,
    cluster_id: Option<ClusterId>,
    lane: Lane,
}

/// It grows only at the end, and is followed by the sender's [`PROTOCOL`].
#[derive(Serialize, Deserialize)]
enum Welcome {
    Accepted,
    OtherCluster(ClusterId),
    WrongListener,
    OtherFormats(Formats),
    NotANode,
    OtherProtocol,
}

/// The format level that a node has seen its cluster reach, and the highest that it understands.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Formats {
    pub in_use: FormatLevel,
    pub newest: FormatLevel,
}

impl Formats {
    fn check(self, theirs: Self) -> Result<(), String> {
        theirs.in_use.check(self.newest)?;
        let outdated = |_| {
            format!(
                "its release understands format levels up to {}, and the cluster is at {}",
                theirs.newest, self.in_use
            )
        };
        self.in_use.check(theirs.newest).map_err(outdated)
    }
}

/// Checks the protocol number that `rest` of a hello or a welcome begins with. The first protocol sent none.
fn check_protocol(rest: &[u8]) -> Result<(), String> {
    match native::decode_prefix(rest).map_or(1, |(protocol, _)| protocol) {
        PROTOCOL => Ok(()),
        theirs => Err(format!(
            "it speaks protocol {theirs} between nodes, and this release speaks {PROTOCOL}; stop every node, and start \
             them all on one release"
        )),
    }
}

/// Whether a connection's first frame comes from a node, and not from a Kafka client.
pub fn is_hello(frame: &[u8]) -> bool {
    frame.starts_with(&MAGIC)
}

/// For a hello that comes before the login that its listener asks for. Silence would look like a dead process.
pub fn refuse_hello() -> Refusal {
    Refusal {
        reason: "it acted as a node before it had logged in".to_owned(),
        reply: message_frame(&(Welcome::NotANode, PROTOCOL)).finish(),
    }
}

impl Peers {
    pub(crate) fn dialer(&self, lane: Lane) -> &Dialer {
        if lane == Lane::Control { &self.kinship.to_controllers } else { &self.kinship.to_brokers }
    }

    /// `patience` is for a plain connection. TLS and SASL take about three times as many round trips.
    pub async fn dial_within(
        &self,
        address: &Address,
        lane: Lane,
        patience: Duration,
    ) -> Result<Connection, PeerError> {
        let patience = if self.dialer(lane).is_plain() { patience } else { 3 * patience };
        timeout(patience, self.dial(address, lane)).await.map_err(std::io::Error::from)?
    }

    pub async fn dial(&self, address: &Address, lane: Lane) -> Result<Connection, PeerError> {
        let Dialled { mut frames, writer, .. } = self.dialer(lane).dial(&self.host, address).await?;
        frames.set_max_frame_bytes(MAX_HELLO_BYTES);
        let mut connection = Connection { frames, writer };
        let hello = Hello { magic: MAGIC, formats: self.formats(), cluster_id: self.cluster_id(), lane };
        connection.send(&(hello, PROTOCOL)).await?;
        let frame = connection.frames.next().await?;
        let (welcome, used) = native::decode_prefix(&frame)?;
        if let Err(reason) = check_protocol(&frame[used..]) {
            self.report_other_protocol(&address.host, &reason);
            return Err(PeerError::Refused(reason));
        }
        match welcome {
            Welcome::Accepted => {
                self.strangers.send_if_modified(|strangers| strangers.remove(address).is_some());
                connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
                Ok(connection)
            }
            Welcome::OtherCluster(id) => {
                self.strangers.send_if_modified(|strangers| strangers.insert(address.clone(), id) != Some(id));
                Err(PeerError::Refused(format!("it belongs to another cluster, {id}")))
            }
            Welcome::OtherFormats(theirs) => {
                theirs.in_use.check(self.formats().newest).unwrap_or_else(|reason| self.outdated.raise(reason));
                Err(PeerError::Refused(self.formats().check(theirs).err().unwrap_or_default()))
            }
            Welcome::OtherProtocol => Err(PeerError::Refused("it does not take this node's protocol".to_owned())),
            Welcome::WrongListener => Err(PeerError::Refused(format!("that listener is not for {lane:?} traffic"))),
            Welcome::NotANode => {
                Err(PeerError::Refused("it does not take this node for one; its log says why".to_owned()))
            }
        }
    }

    /// Such a node dials and is dialled many times a second, so this logs one line a minute.
    fn report_other_protocol(&self, host: &str, reason: &str) {
        let mut reported = self.other_protocol_reported.lock();
        if reported.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
            *reported = Some(Instant::now());
            drop(reported);
            tracing::error!("the node at {host} is refused: {reason}");
        }
    }

    /// Answers the hello of `guest`, on a listener that serves `lanes`.
    pub async fn accept(&self, guest: Guest, lanes: &[Lane], acls: &Acls) -> Result<(Connection, Lane), PeerError> {
        let Guest { frames, writer, remote, session, first_frame } = guest;
        if !is_hello(&first_frame) {
            return Err(Malformed::new("its first frame is not a hello").into());
        }
        let (hello, used): (Hello, _) = native::decode_prefix(&first_frame)?;
        let mut connection = Connection { frames, writer };
        if let Err(reason) = check_protocol(&first_frame[used..]) {
            self.report_other_protocol(&remote.ip().to_string(), &reason);
            connection.send(&(Welcome::OtherProtocol, PROTOCOL)).await?;
            return Err(PeerError::Refused(reason));
        }
        let is_node = self.kinship.recognizes(&session, self.dialer(hello.lane), acls);
        if !is_node {
            let who = &session.caller().principal;
            complain!(self.complaints, "{who} at {remote} is refused as a node; if it is one, add it to super.users");
        }
        let welcome = match self.cluster_id() {
            _ if !is_node => Welcome::NotANode,
            Some(ours) if hello.cluster_id.is_some_and(|theirs| theirs != ours) => Welcome::OtherCluster(ours),
            _ if self.formats().check(hello.formats).is_err() => Welcome::OtherFormats(self.formats()),
            _ if !lanes.contains(&hello.lane) => Welcome::WrongListener,
            _ => Welcome::Accepted,
        };
        connection.send(&(&welcome, PROTOCOL)).await?;
        if !matches!(welcome, Welcome::Accepted) {
            return Err(PeerError::Refused(
                "it is no node, is of another cluster or format, or has dialled the wrong listener".to_owned(),
            ));
        }
        connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
        connection.frames.set_budget(None);
        Ok((connection, hello.lane))
    }
}
