//! A group as an administrator sees it.

use std::collections::BTreeSet;

use bytes::Bytes;
use floodmark_config::Assignor;
use floodmark_wire::TopicId;

use crate::{MemberIdentity, PartitionSet};

#[derive(Clone, Debug)]
pub struct GroupListing {
    pub id: String,
    pub is_classic: bool,
    pub protocol_type: String,
    /// By Kafka's name for it.
    pub state: &'static str,
}

#[derive(Clone, Debug)]
pub enum GroupDescription {
    Classic {
        listing: GroupListing,
        /// Empty unless the group is stable, as is the members' metadata.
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
    /// Those whose names a description gives away, so that its reader must be allowed to describe them.
    pub fn assigned_topics(&self) -> BTreeSet<TopicId> {
        let Self::Consumer { members, .. } = self else { return BTreeSet::new() };
        members.iter().flat_map(|each| each.assigned.iter().chain(&each.target)).map(|id| id.topic).collect()
    }
}

#[derive(Clone, Debug)]
pub struct ClassicMemberDescription {
    pub identity: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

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
