//! The metadata records, exactly as the quorum stores them.
//!
//! The encoding is positional, so the layout of these types must not change. A new version of one is a new variant at
//! the end of [`MetadataRecord`]. The tests below pin the bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{OverrideScope, Overrides};
use floodmark_host::Address;
use floodmark_security::{AccessEntry, AccessKey};
use floodmark_wire::*;
use serde::{Deserialize, Serialize};

use crate::decide::BrokerIdAndEpoch;
use crate::timeline::Event;
use crate::{ControllerHistory, PartitionChangeCause, deletions};

/// One entry of the metadata. Putting a record replaces the one with the same key.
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
    /// The setting overrides of a broker, a group or a subscription. They are never empty: the record is removed instead.
    Overrides(OverridesOwner, Arc<Overrides>),
    FormatLevel(FormatLevel),
    /// The version at which the metadata was last restored from a backup.
    Restored(u64),
    /// An ACL, a user's credential or a quota.
    Access(AccessEntry),
    /// The `cluster.id` that the cluster was formed with, if it was given one.
    ClusterName(Arc<str>),
    /// A topic's deletion: how many topics were deleted before it, and its id.
    DeletedTopic(u64, TopicId),
    ControllerHistory(Arc<ControllerHistory>),
    /// An event of the timeline, with its serial number.
    Event(u64, Arc<Event>),
    /// Whether all of a broker's log directories are cordoned, as the broker last said.
    Cordoned(NodeId, bool),
}

/// Something that can have setting overrides, and has no record of its own to keep them in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OverridesOwner {
    Broker(NodeId),
    Group(Arc<str>),
    /// A subscription to clients' metrics, by its name.
    Subscription(Arc<str>),
}

/// The settings that apply to the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterSettings {
    pub overrides: Overrides,
    /// `unclean.leader.election.enable` in the active controller's properties file.
    pub controller_allows_unclean_election: bool,
    /// Whether some `min.insync.replicas` has changed, and not every partition reflects that yet.
    pub needs_reconciliation: bool,
}

/// A broker's registration and state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerRegistration {
    pub id: NodeId,
    /// Rises with each incarnation, so that no request from an earlier incarnation counts for this one.
    pub epoch: BrokerEpoch,
    /// The random id of this run of the broker's process.
    pub incarnation: IncarnationId,
    pub directories: Vec<DirectoryId>,
    /// The advertised address of each listener, by name.
    pub endpoints: BTreeMap<String, Address>,
    pub rack: Option<String>,
    /// This broker's `min.insync.replicas`, for the topics that set none, or [`Self::MIN_ISR_UNSET`].
    pub default_min_isr: u32,
    /// This broker's `unclean.leader.election.enable`, for the topics that do not set it.
    pub allows_unclean_election: bool,
    /// The highest format level that the broker understands.
    pub newest_format: FormatLevel,
    pub state: BrokerState,
    /// What this incarnation may lack of the previous one's data. Cleared once every partition has been reconciled.
    pub losses: PossibleLosses,
    /// Whether every partition reflects this record. Reconciling can take several batches, and a new controller resumes
    /// it.
    pub is_reconciled: bool,
}

/// Whether a broker is in service. Only an active broker can lead a partition or join an ISR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum BrokerState {
    /// The broker is starting, dead, or has long sent no heartbeat. It can ask to become active.
    Fenced,
    Active,
    /// The broker is shutting down or has done so. Only a new registration brings it back.
    Stopped,
    /// The broker has briefly sent no heartbeat. It counts as fenced, except that it stays in an ISR that has no other
    /// follower.
    Silent,
    /// The broker is no longer listed or given partitions. Its record stays, so that a return with less data is
    /// noticed.
    Unregistered,
}

/// What a broker may have lost from its logs between two incarnations.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PossibleLosses {
    /// The loss that any of the logs may have had. `None` after a clean shutdown.
    pub all_logs: Option<PossibleLoss>,
    /// The logs that may have lost more than `all_logs` says.
    pub by_partition: BTreeMap<PartitionId, PossibleLoss>,
}

/// The most that a log may have lost, from least to worst. This type is stored, so a new variant must go last, and then
/// needs a hand-written `Ord`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PossibleLoss {
    /// The process died, and the machine kept its page cache.
    Unlikely,
    /// The machine restarted, so whatever was not flushed may be gone.
    Unflushed,
    /// Recovery truncated a tail that may have been flushed, or nothing is known of how the last incarnation ended.
    Unknown,
    /// Flushed data is damaged or gone, or the disk has been replaced.
    Certain,
}

impl BrokerRegistration {
    /// The `default_min_isr` of a broker whose properties file has no `min.insync.replicas`. The setting cannot be 0.
    pub const MIN_ISR_UNSET: u32 = 0;
}

impl BrokerState {
    /// Whether the broker is out of service, and can return without registering again.
    pub fn is_fenced(self) -> bool {
        matches!(self, Self::Fenced | Self::Silent)
    }
}

impl PossibleLosses {
    pub fn for_partition(&self, partition: PartitionId) -> Option<PossibleLoss> {
        self.all_logs.max(self.by_partition.get(&partition).copied())
    }

    /// Keeps the worse of the two losses for each log.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.all_logs = self.all_logs.max(other.all_logs);
        for (&partition, &loss) in &other.by_partition {
            let merged = self.by_partition.entry(partition).or_insert(loss);
            *merged = loss.max(*merged);
        }
    }
}

/// A topic's record. Each of its partitions has a record of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: Arc<str>,
    pub partition_count: i32,
    pub overrides: Overrides,
}

impl Topic {
    /// A hash of the topic's id and partition count. Ids are random, so XOR combines these into one for a set of
    /// topics.
    pub fn fingerprint(&self) -> u128 {
        (self.id.0 | 1).wrapping_mul(2 * self.partition_count as u128 + 1)
    }
}

/// A partition's replicas, its leader, and which replicas could be elected next.
///
/// The controller elects from the ISR if it can, and then from the eligible replicas. If none of those is alive, it
/// compares logs, and trusts the intact replicas first and then the other last known ones. Electing any other replica
/// is an unclean election.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// The assigned replicas, in order of preference for leadership.
    pub replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    /// Rises when the leader changes, and whenever the leader must forget a replica's position.
    pub leader_epoch: LeaderEpoch,
    /// Rises with every change to this record.
    pub partition_epoch: PartitionEpoch,
    /// The ISR, including the leader. The high watermark waits for every member.
    pub in_sync_replicas: Vec<NodeId>,
    /// The replicas that left the ISR while the high watermark stood still, and so hold every committed record
    /// (KIP-966).
    pub eligible_replicas: Vec<NodeId>,
    /// The replicas that were eligible until they shut down uncleanly.
    pub last_known_replicas: Vec<NodeId>,
    /// The last known replicas whose shutdown, though unclean, cannot have cost a committed record.
    pub intact_replicas: Vec<NodeId>,
    /// The effective `min.insync.replicas`. It is kept here so that leader and controller cannot disagree on it.
    pub min_isr: u32,
    /// Whether every committed record is flushed on every replica that could be elected.
    pub is_durable: bool,
    /// The last leader epoch whose leader could not be proved to hold every committed record. A follower truncates
    /// committed records only if they are from before this epoch.
    pub lossy_epoch: Option<LeaderEpoch>,
    /// The replicas whose directory has failed, each with the broker epoch in which it did.
    pub offline_replicas: Vec<BrokerIdAndEpoch>,
    pub reassignment: Option<Reassignment>,
    /// Why this record last changed.
    pub cause: PartitionChangeCause,
}

/// A reassignment in progress. Meanwhile the partition's replicas are `target`, followed by the ones to be removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reassignment {
    pub original: Vec<NodeId>,
    pub target: Vec<NodeId>,
}

/// One step of a batch: a record to put, or records to remove.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MetadataChange {
    Put(MetadataRecord),
    /// Removes the topic's partitions too.
    RemoveTopic(TopicId),
    RemoveOverrides(OverridesOwner),
    RemoveAccess(AccessKey),
    RemoveEvent(u64),
}

const TOPIC_KEY: u8 = 4;
const OVERRIDES_KEY: u8 = 6;
const ACCESS_KEY: u8 = 9;
const EVENT_KEY: u8 = 13;

/// Builds a record's key from the byte that names its kind, and the parts that identify it.
fn key(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    [&[kind][..], &parts.concat()].concat()
}

impl MetadataRecord {
    /// The key under which the quorum stores this record. No key is a prefix of another, except that a topic's is a
    /// prefix of its partitions' keys.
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
            Self::Event(serial, _) => key(EVENT_KEY, &[&serial.to_be_bytes()]),
            Self::Cordoned(id, _) => key(14, &[&id.0.to_be_bytes()]),
        }
    }
}

impl OverridesOwner {
    pub fn scope(&self) -> OverrideScope {
        match self {
            Self::Broker(_) => OverrideScope::Broker,
            Self::Group(_) => OverrideScope::Group,
            Self::Subscription(_) => OverrideScope::Subscription,
        }
    }
}

impl MetadataChange {
    /// Encodes this change as a key and its new value. A value of `None` removes every key that starts with this one.
    pub fn encode(&self) -> (Vec<u8>, Option<Vec<u8>>) {
        match self {
            Self::Put(record) => (record.key(), Some(native::encode(record))),
            Self::RemoveTopic(id) => (key(TOPIC_KEY, &[&id.0.to_be_bytes()]), None),
            Self::RemoveOverrides(owner) => (key(OVERRIDES_KEY, &[&native::encode(owner)]), None),
            Self::RemoveAccess(entry) => (key(ACCESS_KEY, &[&native::encode(entry)]), None),
            Self::RemoveEvent(serial) => (key(EVENT_KEY, &[&serial.to_be_bytes()]), None),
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
            ([EVENT_KEY, serial @ ..], None) => Ok(Self::RemoveEvent(u64::from_be_bytes(Cursor(serial).array()?))),
            _ => Err(Malformed::new(format!("the key {key:?} cannot be removed"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use floodmark_config::ScramHash;
    use floodmark_security::{Acl, DelegationToken, Principal, QuotaEntity, QuotaKind};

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
        let token = DelegationToken {
            id: "i".to_owned(),
            owner: Principal::user("o"),
            requester: Principal::user("r"),
            renewers: vec![Principal::user("n")],
            issued_ms: 1,
            expires_ms: 2,
            max_ms: 3,
            hmac_digest: vec![9],
        };
        let pinned: [(MetadataRecord, &[u8]); 19] = [
            (MetadataRecord::Cordoned(NodeId(1), true), &[15, 2, 1]),
            (MetadataRecord::Overrides(OverridesOwner::Subscription("s".into()), Arc::default()), b"\x07\x02\x01s\x00"),
            (
                MetadataRecord::Access(AccessEntry::Token(token.into())),
                b"\x0a\x03\x01i\x06User:o\x06User:r\x01\x06User:n\x02\x04\x06\x01\x09",
            ),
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
        let key_with_u128 = |kind: u8, id: u8, rest: &[u8]| [&[kind][..], &[0; 15], &[id], rest].concat();
        let keys = [
            &[14, 0, 0, 0, 1][..],
            b"\x06\x02\x01s",
            b"\x09\x03\x01i",
            &[11, 0, 0, 0, 0, 0, 0, 0, 3],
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
            &key_with_u128(2, 9, &[]),
            &[3, 0, 0, 0, 1],
            &key_with_u128(4, 7, &[]),
            &key_with_u128(4, 7, &[0; 4]),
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
        assert!(names::<PossibleLoss>().starts_with("Unlikely Unflushed Unknown Certain "));
        assert!(names::<BrokerState>().starts_with("Fenced Active Stopped Silent Unregistered "));
        assert!(names::<PartitionChangeCause>().starts_with(
            "Creation Broker MinIsrChanged DurabilityChanged FollowersCaughtUp FollowersLag LeaderCannotWrite \
             NoFollowerResponds PreferredReplica Damage FailedDirectory Reassignment LogsCompared UncleanElection \
             Restore "
        ));
    }
}
