//! A group as an administrator sees it.

use std::collections::BTreeSet;

use bytes::Bytes;
use floodmark_config::Assignor;
use floodmark_wire::TopicId;

use crate::{Identity, Partitions};

#[derive(Clone, Debug)]
pub struct Listing {
    pub id: String,
    pub is_classic: bool,
    pub protocol_type: String,
    /// By Kafka's name for it.
    pub state: &'static str,
}

#[derive(Clone, Debug)]
pub enum Description {
    Classic {
        listing: Listing,
        /// Empty unless the group is stable, as is the members' metadata.
        protocol: String,
        members: Vec<ClassicMember>,
    },
    Consumer {
        listing: Listing,
        epoch: i32,
        assignment_epoch: i32,
        assignor: Assignor,
        members: Vec<ConsumerMember>,
    },
}

impl Description {
    /// Those whose names a description gives away, so that its reader must be allowed to describe them.
    pub fn assigned_topics(&self) -> BTreeSet<TopicId> {
        let Self::Consumer { members, .. } = self else { return BTreeSet::new() };
        members.iter().flat_map(|each| each.assigned.iter().chain(&each.target)).map(|id| id.topic).collect()
    }
}

#[derive(Clone, Debug)]
pub struct ClassicMember {
    pub identity: Identity,
    pub client_id: String,
    pub client_host: String,
    pub metadata: Bytes,
    pub assignment: Bytes,
}

#[derive(Clone, Debug)]
pub struct ConsumerMember {
    pub identity: Identity,
    pub client_id: String,
    pub client_host: String,
    pub rack: Option<String>,
    pub is_classic: bool,
    pub epoch: i32,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    pub assigned: Partitions,
    pub target: Partitions,
}
