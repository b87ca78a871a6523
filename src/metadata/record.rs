//! The records, exactly as the quorum stores them.
//!
//! The encoding is positional, so none of these types may change. A new version of one is a new variant at the end of
//! [`Record`]. The test below pins the bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::Overrides;
use floodmark_host::Address;
use floodmark_security::{AccessEntry, AccessKey};
use floodmark_wire::*;
use serde::{Deserialize, Serialize};

use crate::decide::BrokerIdAndEpoch;
use crate::{ControllerHistory, PartitionChangeCause, deletions};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MetadataRecord {
    ClusterId(ClusterId),
    /// The first producer id that no broker has been given.
    NextProducerId(ProducerId),
    /// The id generated for the broker that owns a directory.
    GeneratedNodeId(DirectoryId, NodeId),
    Broker(Arc<BrokerRegistration>),
    Topic(Arc<Topic>),
    Partition(PartitionId, Arc<Partition>),
    Settings(Arc<ClusterSettings>),
    /// Never empty.
    Overrides(OverridesOwner, Arc<Overrides>),
    FormatLevel(FormatLevel),
    /// The version at which the metadata was last restored from a backup.
    Restored(u64),
    /// An ACL, a user's credential or a quota.
    Access(AccessEntry),
    /// The `cluster.id` that the cluster was formed with, if it was given one.
    ClusterName(Arc<str>),
    /// How many topics were deleted before this one, and its id.
    DeletedTopic(u64, TopicId),
    ControllerHistory(Arc<ControllerHistory>),
}

/// What has settings of its own and no record to keep them in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OverridesOwner {
    Broker(NodeId),
    Group(Arc<str>),
}

/// What holds for the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterSettings {
    pub overrides: Overrides,
    /// `unclean.leader.election.enable` in the active controller's file.
    pub controller_allows_unclean_election: bool,
    /// Whether some `min.insync.replicas` has changed, and not every partition reflects that yet.
    pub needs_reconciliation: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerRegistration {
    pub id: NodeId,
    /// One for each life of the process, so that nothing said by an earlier life counts for this one.
    pub epoch: BrokerEpoch,
    pub incarnation: IncarnationId,
    pub directories: Vec<DirectoryId>,
    /// The advertised address of each listener, by name.
    pub endpoints: BTreeMap<String, Address>,
    pub rack: Option<String>,
    /// This broker's `min.insync.replicas`, for the topics that set none, or [`Broker::MIN_ISR_UNSET`].
    pub default_min_isr: u32,
    /// This broker's `unclean.leader.election.enable`, likewise.
    pub allows_unclean_election: bool,
    pub newest_format: FormatLevel,
    pub state: BrokerState,
    /// What this life may lack of the last one's data, until every partition has taken that into account.
    pub losses: PossibleLosses,
    /// Whether every partition reflects this record. That can take several batches, and a new controller resumes it.
    pub is_reconciled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum BrokerState {
    /// Starting, dead, or long unheard. It can ask to be active.
    Fenced,
    Active,
    /// Shutting down, or gone. Only a new life brings it back.
    Stopped,
    /// Briefly unheard. It is as if fenced, except that it keeps its place in an ISR that has no other follower.
    Silent,
    /// Stopped, and no longer shown or given partitions. The record stays, so that a return with less is noticed.
    Unregistered,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PossibleLosses {
    /// `None` after a clean stop.
    pub all_logs: Option<PossibleLoss>,
    /// The logs that fared worse.
    pub by_partition: BTreeMap<PartitionId, PossibleLoss>,
}

/// The most that a log may have lost, least first. It is stored, so a new one goes last and needs an `Ord` by hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PossibleLoss {
    /// The process died, and the machine kept its page cache.
    Unlikely,
    /// The machine restarted.
    Unflushed,
    /// Recovery cut off a tail that may have been synced, or nothing is known of how the last life ended.
    Unknown,
    /// Synced data is damaged or gone, or the disk is another one.
    Certain,
}

impl BrokerRegistration {
    /// Stands for a file that has no `min.insync.replicas`. The setting itself cannot be 0.
    pub const MIN_ISR_UNSET: u32 = 0;
}

impl BrokerState {
    /// Whether it is out of service, and can return in the same life.
    pub fn is_fenced(self) -> bool {
        matches!(self, Self::Fenced | Self::Silent)
    }
}

impl PossibleLosses {
    pub fn for_partition(&self, partition: PartitionId) -> Option<PossibleLoss> {
        self.all_logs.max(self.by_partition.get(&partition).copied())
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.all_logs = self.all_logs.max(other.all_logs);
        for (&partition, &loss) in &other.by_partition {
            self.by_partition.entry(partition).and_modify(|ours| *ours = loss.max(*ours)).or_insert(loss);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub partition_count: i32,
    pub overrides: Overrides,
}

impl Topic {
    /// Of its id and its size. Ids are random, so XOR makes one for a set of topics.
    pub fn fingerprint(&self) -> u128 {
        (self.id.0 | 1).wrapping_mul(2 * self.partition_count as u128 + 1)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Those of the last known replicas whose stop, though unclean, can have cost no committed record.
    pub intact_replicas: Vec<NodeId>,
    /// The effective `min.insync.replicas`. It is kept here so that leader and controller cannot disagree on it.
    pub min_isr: u32,
    /// Whether every committed record is synced on every replica that could be elected.
    pub is_durable: bool,
    /// The last epoch whose leader could not be proved to hold every committed record.
    pub lossy_epoch: Option<LeaderEpoch>,
    /// The replicas whose directory has failed, each in the life in which it did.
    pub offline_replicas: Vec<BrokerIdAndEpoch>,
    pub reassignment: Option<Reassignment>,
    pub cause: PartitionChangeCause,
}

/// While one lasts, the partition's replicas are those of `target`, followed by those that will go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    pub original: Vec<NodeId>,
    pub target: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MetadataChange {
    Put(MetadataRecord),
    /// Removes the topic's partitions too.
    RemoveTopic(TopicId),
    RemoveOverrides(OverridesOwner),
    RemoveAccess(AccessKey),
}

const TOPIC_KEY: u8 = 4;
const OVERRIDES_KEY: u8 = 6;
const ACCESS_KEY: u8 = 9;

fn key(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[kind][..], &parts.concat()].concat()
}

impl MetadataRecord {
    /// No key is a prefix of another, except that a topic's is a prefix of its partitions'.
    fn key(&self) -> Vec<u8> {
        match self {
            Self::ClusterId(_) => key(0, &[]),
            Self::NextProducerId(_) => key(1, &[]),
            Self::GeneratedNodeId(directory, _) => key(2, &[&directory.0.to_be_bytes()]),
            Self::Broker(broker) => key(3, &[&broker.id.0.to_be_bytes()]),
            Self::Topic(topic) => key(TOPIC_KEY, &[&topic.id.0.to_be_bytes()]),
            Self::Partition(id, _) => key(TOPIC_KEY, &[&id.topic.0.to_be_bytes(), &id.index.to_be_bytes()]),
            Self::Settings(_) => key(5, &[]),
            Self::Overrides(owner, _) => key(OVERRIDES_KEY, &[&native::encode(owner)]),
            Self::FormatLevel(_) => key(7, &[]),
            Self::Restored(_) => key(8, &[]),
            Self::Access(entry) => key(ACCESS_KEY, &[&native::encode(&entry.key())]),
            Self::ClusterName(_) => key(10, &[]),
            Self::DeletedTopic(serial, _) => key(11, &[&deletions::slot_of(*serial).to_be_bytes()]),
            Self::ControllerHistory(_) => key(12, &[]),
        }
    }
}

impl MetadataChange {
    /// A key with its new value, or with `None` to remove every key that starts with it.
    pub fn encode(&self) -> (Vec<u8>, Option<Vec<u8>>) {
        match self {
            Self::Put(record) => (record.key(), Some(native::encode(record))),
            Self::RemoveTopic(id) => (key(TOPIC_KEY, &[&id.0.to_be_bytes()]), None),
            Self::RemoveOverrides(owner) => (key(OVERRIDES_KEY, &[&native::encode(owner)]), None),
            Self::RemoveAccess(entry) => (key(ACCESS_KEY, &[&native::encode(entry)]), None),
        }
    }

    pub(crate) fn size_bytes(&self) -> usize {
        let (key, value) = self.encode();
        key.len() + value.map_or(0, |value| value.len())
    }

    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Self, Malformed> {
        match (key, value) {
            (_, Some(value)) => native::decode(value).map(Self::Put),
            ([TOPIC_KEY, id @ ..], None) => Ok(Self::RemoveTopic(TopicId(u128::from_be_bytes(Cursor(id).array()?)))),
            ([OVERRIDES_KEY, owner @ ..], None) => native::decode(owner).map(Self::RemoveOverrides),
            ([ACCESS_KEY, entry @ ..], None) => native::decode(entry).map(Self::RemoveAccess),
            _ => Err(Malformed::new(format!("the key {key:?} cannot be removed"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use floodmark_config::ScramHash;
    use floodmark_security::{Acl, QuotaEntity, QuotaKind};

    use super::*;

    #[test]
    fn the_stored_bytes_never_change() {
        let broker = BrokerRegistration {
            id: NodeId(1),
            epoch: BrokerEpoch(2),
            incarnation: IncarnationId(3),
            directories: vec![DirectoryId(4)],
            endpoints: [("L".to_owned(), Address::new("h", 5))].into(),
            rack: Some("r".to_owned()),
            default_min_isr: 6,
            allows_unclean_election: false,
            newest_format: FormatLevel(1),
            state: BrokerState::Stopped,
            losses: PossibleLosses {
                all_logs: Some(PossibleLoss::Unflushed),
                by_partition: [(PartitionId::new(TopicId(7), 0), PossibleLoss::Certain)].into(),
            },
            is_reconciled: true,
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
            intact_replicas: vec![NodeId(3)],
            min_isr: 2,
            is_durable: true,
            lossy_epoch: Some(LeaderEpoch(3)),
            offline_replicas: vec![broker.id_and_epoch()],
            reassignment: Some(Reassignment { original: vec![NodeId(3)], target: vec![NodeId(1)] }),
            cause: PartitionChangeCause::Broker(NodeId(2), BrokerState::Silent),
        };
        let settings = ClusterSettings {
            overrides: topic.overrides.clone(),
            controller_allows_unclean_election: true,
            needs_reconciliation: false,
        };
        let acl = Acl::from_wire(["t", "U:a", "*"], [2, 4, 3, 3]).unwrap();
        let entity = QuotaEntity::from_wire([("user", Some("a")), ("client-id", None)].into_iter()).unwrap();
        let credential = native::decode(&[7, 1, 2, 1, 3, 1, 4]).map(Arc::new).unwrap();
        let pinned: [(MetadataRecord, &[u8]); 16] = [
            (MetadataRecord::DeletedTopic(3, TopicId(7)), &[12, 3, 7]),
            (
                MetadataRecord::ControllerHistory(ControllerHistory::default().with_epoch(5, 6).into()),
                &[13, 5, 0, 1, 5, 6],
            ),
            (MetadataRecord::ClusterName("c".into()), b"\x0b\x01c"),
            (MetadataRecord::Access(AccessEntry::Acl(acl)), b"\x0a\x00\x00\x01t\x01\x03U:a\x01*\x01\x01"),
            (
                MetadataRecord::Access(AccessEntry::User("a".into(), ScramHash::Sha512, credential)),
                b"\x0a\x01\x01a\x01\x07\x01\x02\x01\x03\x01\x04",
            ),
            (
                MetadataRecord::Access(AccessEntry::Quota(entity, QuotaKind::Mutations, 9)),
                b"\x0a\x02\x02\x00\x01\x01a\x01\x00\x03\x09",
            ),
            (MetadataRecord::FormatLevel(FormatLevel(1)), &[8, 2]),
            (MetadataRecord::Restored(9), &[9, 9]),
            (
                MetadataRecord::Overrides(OverridesOwner::Group("g".into()), topic.overrides.clone().into()),
                b"\x07\x01\x01g\x01\x01k\x01v",
            ),
            (MetadataRecord::Settings(settings.into()), b"\x06\x01\x01k\x01v\x01\x00"),
            (MetadataRecord::ClusterId(ClusterId(9)), &[0, 9]),
            (MetadataRecord::NextProducerId(ProducerId(9)), &[1, 18]),
            (MetadataRecord::GeneratedNodeId(DirectoryId(9), NodeId(1)), &[2, 9, 2]),
            (
                MetadataRecord::Broker(broker.into()),
                b"\x03\x02\x04\x03\x01\x04\x01\x01L\x01h\x05\x01\x01r\x06\x00\x02\x02\x01\x01\x01\x07\x00\x03\x01",
            ),
            (MetadataRecord::Topic(topic.into()), b"\x04\x07\x01t\x02\x01\x01k\x01v"),
            (
                MetadataRecord::Partition(PartitionId::new(TopicId(7), 0), partition.into()),
                &[
                    5, 7, 0, 3, 2, 4, 6, 1, 2, 8, 10, 1, 2, 1, 4, 1, 6, 1, 6, 2, 1, 1, 6, 1, 2, 4, 1, 1, 6, 1, 2, 1, 4,
                    3,
                ],
            ),
        ];
        let wide = |kind: u8, id: u8, rest: &[u8]| [&[kind][..], &[0; 15], &[id], rest].concat();
        let keys = [
            &[11, 0, 0, 0, 0, 0, 0, 0, 3][..],
            &[12],
            &[10],
            b"\x09\x00\x00\x01t\x01\x03U:a\x01*\x01\x01",
            b"\x09\x01\x01a\x01",
            b"\x09\x02\x02\x00\x01\x01a\x01\x00\x03",
            &[7],
            &[8],
            b"\x06\x01\x01g",
            &[5],
            &[0],
            &[1],
            &wide(2, 9, &[]),
            &[3, 0, 0, 0, 1],
            &wide(4, 7, &[]),
            &wide(4, 7, &[0; 4]),
        ];
        for ((record, bytes), pinned_key) in pinned.into_iter().zip(keys) {
            let change = MetadataChange::Put(record);
            let (key, value) = change.encode();
            assert_eq!(key, pinned_key, "{change:?}");
            assert_eq!(value.as_deref(), Some(bytes), "{change:?}");
            assert_eq!(MetadataChange::decode(&key, Some(bytes)), Ok(change));
        }
    }

    #[test]
    fn stored_variants_keep_their_numbers() {
        fn names<T: serde::de::DeserializeOwned + std::fmt::Debug>() -> String {
            let variants = (0..).map_while(|number| native::decode_prefix::<T>(&[number, 0, 0]).ok());
            String::from_iter(
                variants.map(|(variant, _)| format!("{} ", format!("{variant:?}").split('(').next().unwrap())),
            )
        }
        assert!(names::<OverridesOwner>().starts_with("Broker Group "));
        assert!(names::<PossibleLoss>().starts_with("Unlikely Unsynced Unknown Certain "));
        assert!(names::<BrokerState>().starts_with("Fenced Active Stopped Silent Unregistered "));
        assert!(names::<PartitionChangeCause>().starts_with(
            "Creation Broker MinIsrChanged DurabilityChanged FollowersCaughtUp FollowersLag LeaderCannotWrite \
             NoFollowerIsHeard PreferredReplica Damage FailedDirectory Reassignment LogsCompared UncleanElection Restore "
        ));
    }
}
