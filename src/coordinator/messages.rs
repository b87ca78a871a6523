//! What goes into a group, and what comes out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::Assignor;
use floodmark_security::TopicViewer;
use floodmark_wire::{ErrorCode, PartitionId, TopicId};

/// A member id starts with at most this much of the client's own name.
const MAX_ID_PREFIX_BYTES: usize = 255;
const BYTES_PER_MEMBER_SLOT: usize = 32 << 10;

/// Who a request says that it is from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberIdentity {
    /// Empty in a first join.
    pub member_id: String,
    pub instance_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberProtocol {
    pub name: String,
    pub metadata: Bytes,
}

/// A member that says much about itself counts as several, so that a limit on members is one on memory.
pub(crate) fn member_slots<'a>(protocols: &[MemberProtocol], topics: impl IntoIterator<Item = &'a String>) -> usize {
    let of_protocols = protocols.iter().map(|each| each.name.len() + each.metadata.len());
    1 + of_protocols.chain(topics.into_iter().map(|name| size_of::<String>() + name.len())).sum::<usize>()
        / BYTES_PER_MEMBER_SLOT
}

#[derive(Clone, Debug)]
pub struct JoinGroupParams {
    pub identity: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: String,
    pub protocols: Vec<MemberProtocol>,
    /// Whether the client understands being sent away to come back with an id (KIP-394).
    pub requires_known_member_id: bool,
    /// Whether, as a returning static leader, it understands being told not to assign (KIP-814).
    pub can_skip_assignment: bool,
}

impl JoinGroupParams {
    pub(crate) fn new_member_id(&self, unique: &str) -> String {
        let name = self.identity.instance_id.as_ref().unwrap_or(&self.client_id);
        format!("{}-{unique}", &name[..name.floor_char_boundary(MAX_ID_PREFIX_BYTES)])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JoinGroupResult {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member_id: String,
    /// For the leader only.
    pub members: Vec<JoinGroupMember>,
    pub skip_assignment: bool,
    /// Whether the reply must wait for a record to commit.
    pub(crate) awaits_commit: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinGroupMember {
    pub identity: MemberIdentity,
    pub metadata: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JoinGroupError {
    /// Join again with this id.
    MemberIdRequired(String),
    Error(ErrorCode),
}

impl From<ErrorCode> for JoinGroupError {
    fn from(error: ErrorCode) -> Self {
        Self::Error(error)
    }
}

#[derive(Clone, Debug, Default)]
pub struct SyncGroupParams {
    pub identity: MemberIdentity,
    pub generation: i32,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// From the leader only, by member id.
    pub assignments: BTreeMap<String, Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyncGroupResult {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Bytes,
}

pub type PartitionSet = BTreeSet<PartitionId>;

pub fn indexes_by_topic(partitions: &PartitionSet) -> BTreeMap<TopicId, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.iter().for_each(|id| topics.entry(id.topic).or_default().push(id.index));
    topics
}

/// The one request of the consumer protocol. What is `None` has not changed since the last.
#[derive(Clone, Debug, Default)]
pub struct ConsumerHeartbeat {
    pub identity: MemberIdentity,
    /// The member's, or one of the three below.
    pub member_epoch: i32,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<BTreeSet<String>>,
    /// An empty one ends the subscription by pattern.
    pub pattern: Option<String>,
    pub assignor: Option<Assignor>,
    pub owned_partitions: Option<PartitionSet>,
    /// There is one wherever ACLs are enforced.
    pub viewer: Option<TopicViewer>,
}

impl ConsumerHeartbeat {
    pub const JOIN_EPOCH: i32 = 0;
    pub const LEAVE_EPOCH: i32 = -1;
    /// A static member that will be back, and keeps its partitions for as long as its session lasts.
    pub const STATIC_LEAVE_EPOCH: i32 = -2;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConsumerHeartbeatResult {
    pub member_id: String,
    pub member_epoch: i32,
    pub heartbeat_interval: Duration,
    pub assignment: Option<PartitionSet>,
}

/// Who commits or fetches offsets. A negative epoch with no member is from outside the group.
#[derive(Clone, Debug, Default)]
pub struct OffsetRequester {
    pub identity: MemberIdentity,
    /// Or generation.
    pub epoch: i32,
    /// Whether the request's version is one that members of the consumer protocol may use.
    pub supports_member_epochs: bool,
}
