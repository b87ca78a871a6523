//! The group coordinator's requests and results, independent of Kafka's wire versions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::Assignor;
use floodmark_security::TopicViewer;
use floodmark_wire::{ErrorCode, PartitionId, TopicId};

/// The member epoch with which a member joins any group but a classic one.
pub const JOIN_EPOCH: i32 = 0;
/// The member epoch with which a member leaves.
pub const LEAVE_EPOCH: i32 = -1;
/// The member epoch with which a static member leaves for a while. It keeps its assignment until its session expires.
pub const STATIC_LEAVE_EPOCH: i32 = -2;

/// A generated member id starts with at most this many bytes of the member's instance id or client id.
const MAX_ID_PREFIX_BYTES: usize = 255;
pub(crate) const BYTES_PER_MEMBER_SLOT: usize = 32 << 10;

/// The member that a request claims to come from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberIdentity {
    /// Empty when a member joins for the first time.
    pub member_id: String,
    /// Set for a static member (KIP-345).
    pub instance_id: Option<String>,
}

/// One protocol that a classic member offers, such as an assignor's name with its subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberProtocol {
    pub name: String,
    pub metadata: Bytes,
}

/// How many slots a member takes out of `max.members.per.partition`. A member with large metadata or many topics takes
/// several, so that the limit on members also limits memory.
pub(crate) fn member_slots<'a>(protocols: &[MemberProtocol], topics: impl IntoIterator<Item = &'a String>) -> usize {
    let protocol_bytes: usize = protocols.iter().map(|protocol| protocol.name.len() + protocol.metadata.len()).sum();
    let topic_bytes: usize = topics.into_iter().map(|name| size_of::<String>() + name.len()).sum();
    1 + (protocol_bytes + topic_bytes) / BYTES_PER_MEMBER_SLOT
}

/// A JoinGroup request.
#[derive(Clone, Debug)]
pub struct JoinGroupParams {
    pub identity: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: String,
    pub protocols: Vec<MemberProtocol>,
    /// Whether the client understands MEMBER_ID_REQUIRED, which makes it join again with an id (KIP-394).
    pub requires_known_member_id: bool,
    /// Whether the client, if it returns as a static leader, understands being told to skip the assignment (KIP-814).
    pub can_skip_assignment: bool,
    /// The client's own explanation of why it joins (KIP-800).
    pub reason: Option<String>,
}

impl JoinGroupParams {
    pub(crate) fn new_member_id(&self, unique_suffix: &str) -> String {
        let name = self.identity.instance_id.as_ref().unwrap_or(&self.client_id);
        format!("{}-{unique_suffix}", &name[..name.floor_char_boundary(MAX_ID_PREFIX_BYTES)])
    }
}

/// A successful JoinGroup response.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JoinGroupResult {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member_id: String,
    /// Empty except in the leader's response.
    pub members: Vec<JoinGroupMember>,
    pub skip_assignment: bool,
    /// Whether the join may have written a record, which must be committed before the response is sent.
    pub(crate) awaits_commit: bool,
}

/// A member as the group's leader sees it, with its metadata for the chosen protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinGroupMember {
    pub identity: MemberIdentity,
    pub metadata: Bytes,
}

/// Why a JoinGroup request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JoinGroupError {
    /// The client must join again with this member id.
    MemberIdRequired(String),
    Error(ErrorCode),
}

impl From<ErrorCode> for JoinGroupError {
    fn from(error: ErrorCode) -> Self {
        Self::Error(error)
    }
}

/// A SyncGroup request.
#[derive(Clone, Debug, Default)]
pub struct SyncGroupParams {
    pub identity: MemberIdentity,
    pub generation: i32,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// Each member's assignment, by member id. Only the leader sends any.
    pub assignments: BTreeMap<String, Bytes>,
}

/// A successful SyncGroup response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncGroupResult {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Bytes,
}

/// An assignment, or any other set of partitions.
pub type PartitionSet = BTreeSet<PartitionId>;

pub fn indexes_by_topic(partitions: &PartitionSet) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for id in partitions {
        topics.entry(id.topic).or_default().push(id.index);
    }
    topics
}

/// A ConsumerGroupHeartbeat request. A field that is `None` has not changed since the member's last heartbeat.
#[derive(Clone, Debug, Default)]
pub struct ConsumerHeartbeat {
    pub identity: MemberIdentity,
    /// The member's epoch, or one of `JOIN_EPOCH`, `LEAVE_EPOCH` and `STATIC_LEAVE_EPOCH`.
    pub member_epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<BTreeSet<String>>,
    /// An empty pattern ends the subscription by pattern.
    pub pattern: Option<String>,
    pub assignor: Option<Assignor>,
    pub owned_partitions: Option<PartitionSet>,
    /// The caller, whose ACLs decide which topics `pattern` matches. `None` if ACLs are not enforced.
    pub viewer: Option<TopicViewer>,
}

/// A ShareGroupHeartbeat request. A field that is `None` has not changed since the member's last heartbeat.
#[derive(Clone, Debug, Default)]
pub struct ShareHeartbeat {
    pub identity: MemberIdentity,
    /// The member's epoch, `JOIN_EPOCH` or `LEAVE_EPOCH`.
    pub member_epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub topics: Option<BTreeSet<String>>,
}

/// A successful ConsumerGroupHeartbeat or ShareGroupHeartbeat response.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConsumerHeartbeatResult {
    pub member_id: String,
    pub member_epoch: i32,
    pub heartbeat_interval: Duration,
    /// `None` if the member already knows its assignment.
    pub assignment: Option<PartitionSet>,
}

/// Who commits or fetches offsets. A negative epoch with no member id means a client that is not a group member.
#[derive(Clone, Debug, Default)]
pub struct OffsetRequester {
    pub identity: MemberIdentity,
    /// The member epoch, or the generation under the classic protocol.
    pub epoch: i32,
    /// Whether the request's version is one that members with a member epoch may use.
    pub supports_member_epochs: bool,
}
