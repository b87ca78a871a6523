//! Read-only descriptions of groups and their members, for the admin APIs and the console.

use std::collections::BTreeSet;

use bytes::Bytes;
use floodmark_config::Assignor;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::embedded_protocol::{PROTOCOL_TYPE, assigned_partitions};
use crate::streams::SourceTopics;
use crate::{
    MemberIdentity, PartitionSet, RebalanceHistory, ShareMemberMetadata, StreamsGroupDescription,
    StreamsMemberDescription, TaskRole,
};

/// The protocol that a group's members use. Kafka calls it the group's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GroupKind {
    /// JoinGroup and SyncGroup. A group that only has offsets is classic too.
    Classic,
    /// ConsumerGroupHeartbeat (KIP-848).
    Consumer,
    /// StreamsGroupHeartbeat (KIP-1071).
    Streams,
    /// ShareGroupHeartbeat (KIP-932).
    Share,
}

impl GroupKind {
    /// The name that ListGroups gives.
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Consumer => "consumer",
            Self::Streams => "streams",
            Self::Share => "share",
        }
    }
}

/// A group's entry in ListGroups.
#[derive(Clone, Debug)]
pub struct GroupListing {
    pub id: String,
    pub kind: GroupKind,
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
    Streams(StreamsGroupDescription),
    Share(ShareGroupDescription),
}

/// All that the console and the metrics show of a group.
pub struct GroupSnapshot {
    pub description: GroupDescription,
    pub offsets: Vec<(PartitionId, Offset)>,
    pub rebalances: RebalanceHistory,
}

/// A member under any protocol, with the partitions that it has now.
pub struct AssignedMember {
    pub identity: MemberIdentity,
    pub client_id: String,
    pub client_host: String,
    pub partitions: PartitionSet,
    /// The partitions of a streams member's standby tasks.
    pub standby_partitions: PartitionSet,
}

impl GroupDescription {
    /// The error for a caller that wanted the group `id` to be of another kind, or to exist.
    pub fn not_found_error(id: &str, found: Option<&Self>) -> ApiError {
        let problem = match found {
            Some(
                Self::Classic { listing, .. }
                | Self::Consumer { listing, .. }
                | Self::Streams(StreamsGroupDescription { listing, .. })
                | Self::Share(ShareGroupDescription { listing, .. }),
            ) => format!("Group {id:.300} has the {} protocol.", listing.kind.name()),
            None => format!("Group {id:.300} does not exist."),
        };
        ApiError::new(ErrorCode::GroupIdNotFound, problem)
    }

    /// A classic member that is no consumer, such as a Connect worker, has no partitions. A member of a streams group
    /// has the partitions that its active tasks read.
    pub fn into_assigned_members(self, image: &MetadataImage) -> (GroupListing, Vec<AssignedMember>) {
        match self {
            Self::Classic { listing, members, .. } => {
                let is_consumer = listing.protocol_type == PROTOCOL_TYPE;
                let assign = |ClassicMemberDescription { identity, client_id, client_host, assignment, .. }| {
                    let partitions =
                        if is_consumer { assigned_partitions(&assignment, image) } else { PartitionSet::new() };
                    AssignedMember {
                        identity,
                        client_id,
                        client_host,
                        partitions,
                        standby_partitions: PartitionSet::new(),
                    }
                };
                (listing, members.into_iter().map(assign).collect())
            }
            Self::Consumer { listing, members, .. } => {
                let assign =
                    |ConsumerMemberDescription { identity, client_id, client_host, assigned, .. }| AssignedMember {
                        identity,
                        client_id,
                        client_host,
                        partitions: assigned,
                        standby_partitions: PartitionSet::new(),
                    };
                (listing, members.into_iter().map(assign).collect())
            }
            Self::Streams(StreamsGroupDescription { listing, topology, members, .. }) => {
                let sources = SourceTopics::new(&topology, image);
                let assign = |StreamsMemberDescription { member_id, metadata, assigned, .. }| AssignedMember {
                    identity: MemberIdentity { member_id, instance_id: metadata.instance_id },
                    client_id: metadata.client_id,
                    client_host: metadata.client_host,
                    partitions: sources.partition_ids(&assigned, TaskRole::Active),
                    standby_partitions: sources.partition_ids(&assigned, TaskRole::Standby),
                };
                (listing, members.into_iter().map(assign).collect())
            }
            Self::Share(ShareGroupDescription { listing, members, .. }) => {
                let assign = |ShareMemberDescription { member_id, metadata, assigned, .. }| AssignedMember {
                    identity: MemberIdentity { member_id, instance_id: None },
                    client_id: metadata.client_id,
                    client_host: metadata.client_host,
                    partitions: assigned,
                    standby_partitions: PartitionSet::new(),
                };
                (listing, members.into_iter().map(assign).collect())
            }
        }
    }

    /// The topics in any member's current or target assignment. The description reveals their names, so its reader must
    /// be allowed to describe them.
    pub fn assigned_topics(&self) -> BTreeSet<TopicId> {
        match self {
            Self::Consumer { members, .. } => {
                let partitions = members.iter().flat_map(|member| member.assigned.iter().chain(&member.target));
                partitions.map(|id| id.topic).collect()
            }
            Self::Share(group) => group.members.iter().flat_map(|member| &member.assigned).map(|id| id.topic).collect(),
            Self::Classic { .. } | Self::Streams(_) => BTreeSet::new(),
        }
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

#[derive(Clone, Debug)]
pub struct ShareGroupDescription {
    pub listing: GroupListing,
    pub epoch: i32,
    pub assignment_epoch: i32,
    pub members: Vec<ShareMemberDescription>,
}

#[derive(Clone, Debug)]
pub struct ShareMemberDescription {
    pub member_id: String,
    pub metadata: ShareMemberMetadata,
    pub epoch: i32,
    pub assigned: PartitionSet,
}
