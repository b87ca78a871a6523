//! The first exchange on a connection between nodes.

use std::time::Duration;

use floodmark_host::{Address, complain};
use floodmark_security::{Acls, Dialer, Dialled, Guest, Refusal};
use floodmark_wire::{ClusterId, FormatLevel, Malformed, native};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::{Connection, PeerError, Peers, message_frame};

/// Where a Kafka request has its API key, a hello has -1, which no API will ever have.
const MAGIC: [u8; 4] = *b"\xff\xffFM";
pub const MAX_HELLO_BYTES: usize = 1024;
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

/// A later version may add fields at the end.
#[derive(Serialize, Deserialize)]
struct Hello {
    magic: [u8; 4],
    formats: Formats,
    cluster_id: Option<ClusterId>,
    lane: Lane,
}

/// A later version may add fields at the end of each.
#[derive(Serialize, Deserialize)]
enum Welcome {
    Accepted,
    OtherCluster(ClusterId),
    WrongListener,
    OtherFormats(Formats),
    NotANode,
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

/// Whether a connection's first frame comes from a node, and not from a Kafka client.
pub fn is_hello(frame: &[u8]) -> bool {
    frame.starts_with(&MAGIC)
}

/// For a hello that comes before the login that its listener asks for. Silence would look like a dead process.
pub fn refuse_hello() -> Refusal {
    Refusal {
        reason: "it acted as a node before it had logged in".to_owned(),
        reply: message_frame(&Welcome::NotANode).finish(),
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
        connection.send(&Hello { magic: MAGIC, formats: self.formats(), cluster_id: self.cluster_id(), lane }).await?;
        match native::decode_prefix(&connection.frames.next().await?)?.0 {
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
            Welcome::WrongListener => Err(PeerError::Refused(format!("that listener is not for {lane:?} traffic"))),
            Welcome::NotANode => {
                Err(PeerError::Refused("it does not take this node for one; its log says why".to_owned()))
            }
        }
    }

    /// Answers the hello of `guest`, on a listener that serves `lanes`.
    pub async fn accept(&self, guest: Guest, lanes: &[Lane], acls: &Acls) -> Result<(Connection, Lane), PeerError> {
        let Guest { frames, writer, remote, session, first_frame } = guest;
        if !is_hello(&first_frame) {
            return Err(Malformed::new("its first frame is not a hello").into());
        }
        let ((hello, _), mut connection): ((Hello, _), _) =
            (native::decode_prefix(&first_frame)?, Connection { frames, writer });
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
        connection.send(&welcome).await?;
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
