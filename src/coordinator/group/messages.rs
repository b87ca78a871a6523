//! What goes into a group, and what comes out.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use floodmark_wire::{ErrorCode, TopicId};

/// Who a request says that it is from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// Empty in a first join.
    pub member_id: String,
    pub instance_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

#[derive(Clone, Debug)]
pub struct Join {
    pub identity: Identity,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: String,
    pub protocols: Vec<Protocol>,
    /// Whether the client understands being sent away to come back with an id (KIP-394).
    pub takes_id_first: bool,
    /// Whether, as a returning static leader, it understands being told not to assign (KIP-814).
    pub can_skip_assignment: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Joined {
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub member_id: String,
    /// For the leader only.
    pub members: Vec<JoinedMember>,
    pub skip_assignment: bool,
    pub(crate) was_recorded: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinedMember {
    pub identity: Identity,
    pub metadata: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JoinRefusal {
    /// Join again with this id.
    MemberIdRequired(String),
    Error(ErrorCode),
}

impl From<ErrorCode> for JoinRefusal {
    fn from(error: ErrorCode) -> Self {
        Self::Error(error)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Sync {
    pub identity: Identity,
    pub generation: i32,
    pub protocol_type: Option<String>,
    pub protocol: Option<String>,
    /// From the leader only, by member id.
    pub assignments: BTreeMap<String, Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synced {
    pub protocol_type: String,
    pub protocol: String,
    pub assignment: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicPartition {
    pub topic: String,
    pub index: i32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommittedOffset {
    pub offset: i64,
    pub leader_epoch: i32,
    pub metadata: String,
    /// The offset is void once its topic's name belongs to another id.
    pub topic_id: TopicId,
}
