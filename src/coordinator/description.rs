//! Read-only descriptions of groups and their members, for the admin APIs and the console.

use std::collections::BTreeSet;

use bytes::Bytes;
use floodmark_config::Assignor;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{Offset, PartitionId, TopicId};

use crate::embedded_protocol::{PROTOCOL_TYPE, assigned_partitions};
use crate::{MemberIdentity, PartitionSet, RebalanceHistory};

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

/// All that the console and the metrics show of a group.
pub struct GroupSnapshot {
    pub description: GroupDescription,
    pub offsets: Vec<(PartitionId, Offset)>,
    pub rebalances: RebalanceHistory,
}

/// A member under either protocol, with the partitions that it has now.
pub struct AssignedMember {
    pub identity: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub partitions: PartitionSet,
}

impl GroupDescription {
    /// A classic member that is no consumer, such as a Connect worker, has no partitions.
    pub fn into_assigned_members(self, image: &MetadataImage) -> (GroupListing, Vec<AssignedMember>) {
        match self {
            Self::Classic { listing, members, .. } => {
                let is_consumer = listing.protocol_type == PROTOCOL_TYPE;
                let assign = |ClassicMemberDescription { identity, client_id, client_host, assignment, .. }| {
                    let partitions =
                        if is_consumer { assigned_partitions(&assignment, image) } else { PartitionSet::new() };
                    AssignedMember { identity, client_id, client_host, partitions }
                };
                (listing, members.into_iter().map(assign).collect())
            }
            Self::Consumer { listing, members, .. } => {
                let assign = |ConsumerMemberDescription { identity, client_id, client_host, assigned, .. }| {
                    AssignedMember { identity, client_id, client_host, partitions: assigned }
                };
                (listing, members.into_iter().map(assign).collect())
            }
        }
    }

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
