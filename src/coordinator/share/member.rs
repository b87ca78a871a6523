//! One member of a share group, and the values of its records, in Kafka's formats.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::BufMut;
use floodmark_wire::{Cursor, Malformed, PartitionId, PutExt};

use crate::messages::member_slots;
use crate::reconciler::{Member, MemberMetadata, MemberState, RecordFormat, RecordKinds};
use crate::records::{GroupRecordKind, put_nullable_string, put_partitions, read_nullable_string, read_partitions};
use crate::{MemberAtFault, PartitionSet, ShareHeartbeat};

pub type ShareMember = Member<ShareMemberMetadata>;

/// What a member has said about itself in its heartbeats.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ShareMemberMetadata {
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub topics: BTreeSet<String>,
}

impl ShareMemberMetadata {
    /// Applies a heartbeat. The fields that it omits keep their values.
    pub(super) fn updated_by(self, request: ShareHeartbeat) -> Self {
        Self {
            rack: request.rack.or(self.rack),
            client_id: request.client_id,
            client_host: request.client_host,
            topics: request.topics.unwrap_or(self.topics),
        }
    }
}

impl MemberMetadata for ShareMemberMetadata {
    type Unit = PartitionId;
    /// Members share partitions, so none ever waits for another.
    type Claim = ();
    /// The fingerprint of the subscribed topics.
    type AssignmentInputs = i64;
    const MAX_SIZE_SETTING: &'static str = "group.share.max.size";

    fn claims(&self, _: &PartitionId) -> impl Iterator<Item = ()> {
        std::iter::empty()
    }

    fn instance_id(&self) -> Option<&str> {
        None
    }

    /// A member never has to revoke anything.
    fn rebalance_timeout(&self) -> Duration {
        Duration::ZERO
    }

    fn member_slots(&self) -> usize {
        member_slots(&[], &self.topics)
    }

    fn at_fault(&self, member_id: &str) -> MemberAtFault {
        MemberAtFault::new(member_id, &self.client_id, &self.client_host)
    }
}

impl RecordFormat for ShareMemberMetadata {
    const KINDS: RecordKinds = RecordKinds {
        group_epoch: GroupRecordKind::ShareGroupEpoch,
        assignment_epoch: GroupRecordKind::ShareAssignmentEpoch,
        member_metadata: GroupRecordKind::ShareMemberMetadata,
        target_assignment: GroupRecordKind::ShareTargetAssignment,
        current_assignment: GroupRecordKind::ShareCurrentAssignment,
    };
    const STATE_NUMBERS: [(MemberState, i8); 3] =
        [(MemberState::Stable, 0), (MemberState::Unrevoked, 1), (MemberState::Unreleased, 2)];

    fn put_inputs(value: &mut Vec<u8>, topics_fingerprint: &i64) {
        value.put_i64(*topics_fingerprint);
        value.put_tagged_fields(&[]);
    }

    fn read_inputs(value: &mut Cursor<'_>) -> Result<i64, Malformed> {
        value.i64()
    }

    fn put_metadata(value: &mut Vec<u8>, metadata: &Self) {
        put_nullable_string(value, metadata.rack.as_deref());
        value.put_compact_string(&metadata.client_id);
        value.put_compact_string(&metadata.client_host);
        value.put_compact_list(&metadata.topics, |value, topic| value.put_compact_string(topic));
        value.put_tagged_fields(&[]);
    }

    fn read_metadata(value: &mut Cursor<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            rack: read_nullable_string(value)?,
            client_id: value.compact_string()?.to_owned(),
            client_host: value.compact_string()?.to_owned(),
            topics: value.compact_list(|value| value.compact_string().map(str::to_owned))?,
        })
    }

    fn put_target(value: &mut Vec<u8>, target: &PartitionSet) {
        put_partitions(value, target);
        value.put_tagged_fields(&[]);
    }

    fn read_target(value: &mut Cursor<'_>) -> Result<PartitionSet, Malformed> {
        read_partitions(value)
    }

    fn put_held_units(value: &mut Vec<u8>, member: &ShareMember) {
        Self::put_target(value, &member.current.assigned);
    }

    fn read_held_units(value: &mut Cursor<'_>, member: &mut ShareMember) -> Result<(), Malformed> {
        member.current.assigned = read_partitions(value)?;
        Ok(())
    }
}
