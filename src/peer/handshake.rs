//! The first exchange on a connection between nodes.

use floodmark_host::Address;
use floodmark_wire::{ClusterId, FormatLevel, FrameReader, Malformed, compact};
use serde::{Deserialize, Serialize};

use crate::{Connection, PeerError, Peers};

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
}

/// A later version may add fields at the end.
#[derive(Serialize, Deserialize)]
struct Hello {
    magic: [u8; 4],
    formats: Formats,
    cluster_id: Option<ClusterId>,
    lane: Lane,
}

#[derive(Serialize, Deserialize)]
enum Welcome {
    Accepted,
    OtherCluster(ClusterId),
    WrongListener,
    OtherFormats(Formats),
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

impl Peers {
    pub async fn dial(&self, address: &Address, lane: Lane) -> Result<Connection, PeerError> {
        let socket = self.host.network.connect(address).await?;
        let mut connection =
            Connection { frames: FrameReader::new(socket.reader, MAX_HELLO_BYTES), writer: socket.writer };
        connection.send(&Hello { magic: MAGIC, formats: self.formats(), cluster_id: self.cluster_id(), lane }).await?;
        match connection.receive().await? {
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
        }
    }

    /// Answers `hello`, the first frame of `connection`, on a listener that serves `lanes`.
    pub async fn accept(&self, connection: &mut Connection, hello: &[u8], lanes: &[Lane]) -> Result<Lane, PeerError> {
        if !is_hello(hello) {
            return Err(Malformed::new("its first frame is not a hello").into());
        }
        let (hello, _): (Hello, _) = compact::decode_prefix(hello)?;
        let welcome = match self.cluster_id() {
            Some(ours) if hello.cluster_id.is_some_and(|theirs| theirs != ours) => Welcome::OtherCluster(ours),
            _ if self.formats().check(hello.formats).is_err() => Welcome::OtherFormats(self.formats()),
            _ if !lanes.contains(&hello.lane) => Welcome::WrongListener,
            _ => Welcome::Accepted,
        };
        connection.send(&welcome).await?;
        if !matches!(welcome, Welcome::Accepted) {
            return Err(PeerError::Refused(
                "it is of another cluster or format, or has dialled the wrong listener".to_owned(),
            ));
        }
        connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
        Ok(hello.lane)
    }
}
