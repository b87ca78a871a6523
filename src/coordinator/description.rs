//! Read-only descriptions of groups and their members, for the admin APIs and the console.

use std::collections::BTreeSet;

use bytes::Bytes;
use floodmark_config::Assignor;
use floodmark_wire::TopicId;

use crate::{MemberIdentity, PartitionSet};

/// A group's entry in ListGroups.
#[derive(Clone, Debug)]
pub struct GroupListing {
    pub id: String,
    pub is_classic: bool,
    pub protocol_type: String,
    /// Kafka's name for the group's state.
    pub state: &'static str,
}

/// A group with its members, under whichever protocol it uses.
#[derive(Clone, Debug)]
pub enum GroupDescription {
    Classic {
        listing: GroupListing,
        /// The chosen protocol's name. It is empty unless the group is stable, and so is each member's metadata.
        protocol: String,
        members: Vec<ClassicMemberDescription>,
    },
    Consumer {
        listing: GroupListing,
        epoch: i32,
        assignment_epoch: i32,
        assignor: Assignor,
        members: Vec<ConsumerMemberDescription>,
    },
}

impl GroupDescription {
    /// The topics in any member's current or target assignment. The description reveals their names, so its reader must
    /// be allowed to describe them.
    pub fn assigned_topics(&self) -> BTreeSet<TopicId> {
        let Self::Consumer { members, .. } = self else { return BTreeSet::new() };
        members.iter().flat_map(|member| member.assigned.iter().chain(&member.target)).map(|id| id.topic).collect()
    }
}

/// A member of a classic group.
#[derive(Clone, Debug)]
pub struct ClassicMemberDescription {
    pub identity: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

/// A member of a consumer group. During a migration it may itself use the classic protocol.
#[derive(Clone, Debug)]
pub struct ConsumerMemberDescription {
    pub identity: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub is_classic: bool,
    pub epoch: i32,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    pub assigned: PartitionSet,
    pub target: PartitionSet,
}
