//! A group's members, under whichever protocol they use, and the operations that every protocol has.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{Cursor, ErrorCode, Malformed, PartitionId};
use tokio::time::Instant;

use crate::classic::ClassicGroup;
use crate::consumer::ConsumerGroup;
use crate::rebalances::RebalanceNote;
use crate::records::GroupRecordKind;
use crate::runtime::CoordinatorRecord;
use crate::share::ShareGroup;
use crate::streams::StreamsGroup;
use crate::{
    CommittedOffset, GroupDescription, GroupKind, GroupListing, MemberIdentity, OffsetRequester, TopicPartition,
};

/// A group's members. A group that has never had any has a vacant classic membership.
#[allow(clippy::large_enum_variant, reason = "every group starts as classic, and that needs no allocation")]
pub(super) enum Membership {
    Classic(ClassicGroup),
    Consumer(Box<ConsumerGroup>),
    Streams(Box<StreamsGroup>),
    Share(Box<ShareGroup>),
}

impl Membership {
    pub fn new(kind: GroupKind, id: &Arc<str>, config: &Arc<GroupConfig>) -> Self {
        match kind {
            GroupKind::Classic => Self::Classic(ClassicGroup::new(id.clone(), config.clone())),
            GroupKind::Consumer => Self::Consumer(ConsumerGroup::new(id.clone(), config.consumers).into()),
            GroupKind::Streams => Self::Streams(StreamsGroup::new(id.clone(), config.clone()).into()),
            GroupKind::Share => Self::Share(ShareGroup::new(id.clone(), config.shares).into()),
        }
    }

    pub fn kind(&self) -> GroupKind {
        match self {
            Self::Classic(_) => GroupKind::Classic,
            Self::Consumer(_) => GroupKind::Consumer,
            Self::Streams(_) => GroupKind::Streams,
            Self::Share(_) => GroupKind::Share,
        }
    }

    /// Whether this is indistinguishable from a membership that never existed.
    pub fn is_vacant(&self) -> bool {
        match self {
            Self::Classic(group) => group.is_vacant(),
            Self::Consumer(group) => group.reconciler.is_vacant(),
            Self::Streams(group) => group.is_vacant(),
            Self::Share(group) => group.is_vacant(),
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Classic(group) => group.is_empty(),
            Self::Consumer(group) => group.reconciler.is_empty(),
            Self::Streams(group) => group.reconciler.is_empty(),
            Self::Share(group) => group.reconciler.is_empty(),
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match self {
            Self::Classic(group) => group.next_deadline(),
            Self::Consumer(group) => group.reconciler.next_deadline(),
            Self::Streams(group) => group.reconciler.next_deadline(),
            Self::Share(group) => group.reconciler.next_deadline(),
        }
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &MetadataImage) {
        match self {
            Self::Classic(group) => group.renew_sessions(now),
            Self::Consumer(group) => group.renew_sessions(now, image),
            Self::Streams(group) => group.renew_sessions(now, image),
            Self::Share(group) => group.renew_sessions(now, image),
        }
    }

    pub fn member_slots(&self) -> usize {
        match self {
            Self::Classic(group) => group.member_slots(),
            Self::Consumer(group) => group.reconciler.member_slots(),
            Self::Streams(group) => group.reconciler.member_slots() + group.topology_slots(),
            Self::Share(group) => group.reconciler.member_slots(),
        }
    }

    pub fn member_slots_of(&self, member: &MemberIdentity) -> usize {
        match self {
            Self::Classic(group) => group.member_slots_of(member),
            Self::Consumer(group) => group.reconciler.member_slots_of(member),
            // Every joining member brings the topology, which the group keeps only once.
            Self::Streams(group) => group.reconciler.member_slots_of(member) + group.topology_slots(),
            Self::Share(group) => group.reconciler.member_slots_of(member),
        }
    }

    pub fn listing(&self) -> GroupListing {
        match self {
            Self::Classic(group) => group.listing(),
            Self::Consumer(group) => group.listing(),
            Self::Streams(group) => group.listing(),
            Self::Share(group) => group.listing(),
        }
    }

    pub fn describe(&mut self, image: &MetadataImage) -> GroupDescription {
        match self {
            Self::Classic(group) => group.describe(),
            Self::Consumer(group) => group.describe(),
            Self::Streams(group) => GroupDescription::Streams(group.describe(image)),
            Self::Share(group) => GroupDescription::Share(group.describe()),
        }
    }

    pub fn take_rebalance_notes(&mut self) -> Vec<RebalanceNote> {
        match self {
            Self::Classic(group) => group.take_rebalance_notes(),
            Self::Consumer(group) => group.reconciler.take_rebalance_notes(),
            Self::Streams(group) => group.reconciler.take_rebalance_notes(),
            Self::Share(group) => group.reconciler.take_rebalance_notes(),
        }
    }

    /// The topics that the members read. `None` if the members are not consumers that commit offsets.
    pub fn subscribed_topics(&mut self, image: &MetadataImage) -> Option<BTreeSet<String>> {
        match self {
            Self::Classic(group) => group.subscribed_topics(image),
            Self::Consumer(group) => Some(group.subscribed_topics(image)),
            Self::Streams(group) => Some(group.subscribed_topics()),
            Self::Share(_) => None,
        }
    }

    pub fn validate_offset_commit(
        &mut self,
        requester: &OffsetRequester,
        offsets: &[(TopicPartition, CommittedOffset)],
        now: Instant,
    ) -> Result<(), ErrorCode> {
        match self {
            Self::Classic(group) => group.validate_offset_commit(&requester.identity, requester.epoch, now),
            Self::Consumer(group) => {
                let ids = offsets.iter().map(|(partition, offset)| PartitionId::new(offset.topic_id, partition.index));
                group.validate_offset_commit(requester, ids)
            }
            Self::Streams(group) => group.validate_offset_commit(requester, offsets.iter().map(|(named, _)| named)),
            Self::Share(_) => Err(ErrorCode::GroupIdNotFound),
        }
    }

    pub fn validate_offset_fetch(&self, requester: &OffsetRequester) -> Result<(), ErrorCode> {
        match self {
            Self::Classic(_) | Self::Share(_) => Ok(()),
            Self::Consumer(group) => group.reconciler.validate_offset_fetch(requester),
            Self::Streams(group) => group.reconciler.validate_offset_fetch(requester),
        }
    }

    /// The tombstones that delete all of this membership's records, apart from a share group's delivery states.
    pub fn tombstones(&self) -> Vec<CoordinatorRecord> {
        match self {
            Self::Classic(group) => Vec::from_iter(group.tombstone()),
            Self::Consumer(group) => group.reconciler.tombstones(),
            Self::Streams(group) => group.tombstones(),
            Self::Share(group) => group.reconciler.tombstones(),
        }
    }

    /// Applies a record, which must belong to this kind of group.
    pub fn replay(&mut self, kind: GroupRecordKind, key: Cursor<'_>, value: Option<&[u8]>) -> Result<(), Malformed> {
        match self {
            Self::Classic(group) => group.replay(value),
            Self::Consumer(group) => group.reconciler.replay(kind, key, value),
            Self::Streams(group) => group.replay(kind, key, value),
            Self::Share(group) => group.replay(kind, key, value),
        }
    }
}
