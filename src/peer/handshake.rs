//! The first exchange on a connection between nodes.

use floodmark_host::Address;
use floodmark_wire::{ClusterId, FrameReader, Malformed, compact};
use serde::{Deserialize, Serialize};

use crate::{Connection, PeerError, Peers};

/// Where a Kafka request has its API key, a hello has -1, which no API will ever have.
const MAGIC: [u8; 4] = *b"\xff\xffFM";
const PROTOCOL_VERSION: u16 = 1;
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
    protocol_version: u16,
    lane: Lane,
    cluster_id: Option<ClusterId>,
}

#[derive(Serialize, Deserialize)]
enum Welcome {
    Accepted { protocol_version: u16 },
    OtherCluster(ClusterId),
    WrongListener,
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
        connection
            .send(&Hello { magic: MAGIC, protocol_version: PROTOCOL_VERSION, lane, cluster_id: self.cluster_id() })
            .await?;
        match connection.receive().await? {
            Welcome::Accepted { .. } => {
                self.strangers.send_if_modified(|strangers| strangers.remove(address).is_some());
                connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
                Ok(connection)
            }
            Welcome::OtherCluster(id) => {
                self.strangers.send_if_modified(|strangers| strangers.insert(address.clone(), id) != Some(id));
                Err(PeerError::Refused(format!("it belongs to another cluster, {id}")))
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
            _ if !lanes.contains(&hello.lane) => Welcome::WrongListener,
            _ => Welcome::Accepted { protocol_version: hello.protocol_version.min(PROTOCOL_VERSION) },
        };
        connection.send(&welcome).await?;
        if !matches!(welcome, Welcome::Accepted { .. }) {
            return Err(PeerError::Refused("it is of another cluster, or has dialled the wrong listener".to_owned()));
        }
        connection.frames.set_max_frame_bytes(MAX_FRAME_BYTES);
        Ok(hello.lane)
    }
}
