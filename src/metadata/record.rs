//! The records, exactly as the quorum stores them.
//!
//! The encoding is positional, so none of these types may change. A new version of one is a new variant at the end of
//! [`Record`]. The test below pins the bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::TopicOverrides;
use floodmark_host::Address;
use floodmark_wire::*;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    ClusterId(ClusterId),
    /// The first producer id that no broker has been given.
    NextProducerId(ProducerId),
    /// The id generated for the broker that owns a directory.
    GeneratedNodeId(DirectoryId, NodeId),
    Broker(Arc<Broker>),
    Topic(Arc<Topic>),
    Partition(PartitionId, Arc<Partition>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Broker {
    pub id: NodeId,
    /// One for each life of the process, so that nothing said by an earlier life counts for this one.
    pub epoch: BrokerEpoch,
    pub incarnation: IncarnationId,
    pub directories: Vec<DirectoryId>,
    /// The advertised address of each listener, by name.
    pub endpoints: BTreeMap<String, Address>,
    pub rack: Option<String>,
    /// This broker's `min.insync.replicas`, for the topics that set none.
    pub default_min_isr: u32,
    pub state: BrokerState,
    /// What this life may have lost of the last one's data, until every partition has taken that into account.
    pub loss: Option<Loss>,
    /// Whether every partition reflects this record. That can take several batches, and a new controller resumes it.
    pub is_swept: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BrokerState {
    /// Starting, or not heard from. A heartbeat makes it active.
    Fenced,
    Active,
    /// Shutting down, or gone. Only a new life brings it back.
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Loss {
    /// It did not stop cleanly.
    Unsynced,
    /// A data directory is not the one that it had.
    Everything,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub partition_count: i32,
    pub overrides: TopicOverrides,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// In order of preference for leadership.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub in_sync_replicas: Vec<NodeId>,
    /// Those that left the ISR while the high watermark stood still, and so hold every committed record (KIP-966).
    pub eligible_replicas: Vec<NodeId>,
    /// Those that were eligible until they stopped uncleanly.
    pub last_known_replicas: Vec<NodeId>,
    /// The effective `min.insync.replicas`. It is kept here so that leader and controller cannot disagree on it.
    pub min_isr: u32,
    /// The last epoch whose leader could not be proved to hold every committed record.
    pub lossy_epoch: Option<LeaderEpoch>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Put(Record),
    /// Removes the topic's partitions too.
    RemoveTopic(TopicId),
}

const TOPIC_KEY: u8 = 4;

fn key(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[kind][..], &parts.concat()].concat()
}

impl Record {
    /// No key is a prefix of another, except that a topic's is a prefix of its partitions'.
    fn key(&self) -> Vec<u8> {
        match self {
            Self::ClusterId(_) => key(0, &[]),
            Self::NextProducerId(_) => key(1, &[]),
            Self::GeneratedNodeId(directory, _) => key(2, &[&directory.0.to_be_bytes()]),
            Self::Broker(broker) => key(3, &[&broker.id.0.to_be_bytes()]),
            Self::Topic(topic) => key(TOPIC_KEY, &[&topic.id.0.to_be_bytes()]),
            Self::Partition(id, _) => key(TOPIC_KEY, &[&id.topic.0.to_be_bytes(), &id.index.to_be_bytes()]),
        }
    }
}

impl Change {
    /// A key with its new value, or with `None` to remove every key that starts with it.
    pub fn encode(&self) -> (Vec<u8>, Option<Vec<u8>>) {
        match self {
            Self::Put(record) => (record.key(), Some(compact::encode(record))),
            Self::RemoveTopic(id) => (key(TOPIC_KEY, &[&id.0.to_be_bytes()]), None),
        }
    }

    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Self, Malformed> {
        match (key, value) {
            (_, Some(value)) => compact::decode(value).map(Self::Put),
            ([TOPIC_KEY, id @ ..], None) => Ok(Self::RemoveTopic(TopicId(u128::from_be_bytes(Cursor(id).array()?)))),
            _ => Err(Malformed::new(format!("the key {key:?} cannot be removed"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_bytes_never_change() {
        let broker = Broker {
            id: NodeId(1),
            epoch: BrokerEpoch(2),
            incarnation: IncarnationId(3),
            directories: vec![DirectoryId(4)],
            endpoints: [("L".to_owned(), Address::new("h", 5))].into(),
            rack: Some("r".to_owned()),
            default_min_isr: 6,
            state: BrokerState::Stopped,
            loss: Some(Loss::Everything),
            is_swept: true,
        };
        let topic = Topic {
            id: TopicId(7),
            name: "t".into(),
            partition_count: 1,
            overrides: [("k".into(), "v".into())].into(),
        };
        let partition = Partition {
            replicas: vec![NodeId(1), NodeId(2), NodeId(3)],
            leader: Some(NodeId(1)),
            leader_epoch: LeaderEpoch(4),
            partition_epoch: PartitionEpoch(5),
            in_sync_replicas: vec![NodeId(1)],
            eligible_replicas: vec![NodeId(2)],
            last_known_replicas: vec![NodeId(3)],
            min_isr: 2,
            lossy_epoch: Some(LeaderEpoch(3)),
        };
        let pinned: [(Record, &[u8]); 6] = [
            (Record::ClusterId(ClusterId(9)), &[0, 9]),
            (Record::NextProducerId(ProducerId(9)), &[1, 18]),
            (Record::GeneratedNodeId(DirectoryId(9), NodeId(1)), &[2, 9, 2]),
            (Record::Broker(broker.into()), b"\x03\x02\x04\x03\x01\x04\x01\x01L\x01h\x05\x01\x01r\x06\x02\x01\x01\x01"),
            (Record::Topic(topic.into()), b"\x04\x07\x01t\x02\x01\x01k\x01v"),
            (
                Record::Partition(PartitionId::new(TopicId(7), 0), partition.into()),
                &[5, 7, 0, 3, 2, 4, 6, 1, 2, 8, 10, 1, 2, 1, 4, 1, 6, 2, 1, 6],
            ),
        ];
        for (record, bytes) in pinned {
            let change = Change::Put(record);
            let (key, value) = change.encode();
            assert_eq!(value.as_deref(), Some(bytes), "{change:?}");
            assert_eq!(Change::decode(&key, Some(bytes)), Ok(change));
        }
    }
}
