//! The values of a consumer group's records, in Kafka's formats.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use floodmark_config::Assignor;
use floodmark_wire::{Cursor, Malformed, PutExt};

use super::member::{ConsumerMember, ConsumerMemberMetadata};
use crate::reconciler::{MemberState, RecordFormat, RecordKinds};
use crate::records::{
    GroupRecordKind, put_nullable_string, put_partitions, read_millis, read_nullable_string, read_partitions,
};
use crate::{MemberProtocol, PartitionSet};

const FINGERPRINT_TAG: u32 = 0;
const CLASSIC_MEMBER_TAG: u32 = 0;

impl RecordFormat for ConsumerMemberMetadata {
    const KINDS: RecordKinds = RecordKinds {
        group_epoch: GroupRecordKind::GroupEpoch,
        assignment_epoch: GroupRecordKind::AssignmentEpoch,
        member_metadata: GroupRecordKind::MemberMetadata,
        target_assignment: GroupRecordKind::TargetAssignment,
        current_assignment: GroupRecordKind::CurrentAssignment,
    };
    const STATE_NUMBERS: [(MemberState, i8); 3] =
        [(MemberState::Stable, 0), (MemberState::Unrevoked, 1), (MemberState::Unreleased, 2)];

    fn put_inputs(value: &mut Vec<u8>, topics_fingerprint: &i64) {
        value.put_tagged_fields(&[(FINGERPRINT_TAG, &topics_fingerprint.to_be_bytes())]);
    }

    fn read_inputs(value: &mut Cursor<'_>) -> Result<i64, Malformed> {
        value.tagged_fields()?.get_mut(&FINGERPRINT_TAG).map_or(Ok(0), Cursor::i64)
    }

    fn put_metadata(value: &mut Vec<u8>, metadata: &Self) {
        put_member_metadata(value, metadata);
    }

    fn read_metadata(value: &mut Cursor<'_>) -> Result<Self, Malformed> {
        read_member_metadata(value)
    }

    fn put_target(value: &mut Vec<u8>, target: &PartitionSet) {
        put_partitions(value, target);
        value.put_tagged_fields(&[]);
    }

    fn read_target(value: &mut Cursor<'_>) -> Result<PartitionSet, Malformed> {
        read_partitions(value)
    }

    fn put_held_units(value: &mut Vec<u8>, member: &ConsumerMember) {
        put_partitions(value, &member.current.assigned);
        put_partitions(value, &member.current.revoking);
        value.put_tagged_fields(&[]);
    }

    fn read_held_units(value: &mut Cursor<'_>, member: &mut ConsumerMember) -> Result<(), Malformed> {
        let mut current = member.current.clone();
        current.assigned = read_partitions(value)?;
        current.revoking = read_partitions(value)?;
        member.set_current_assignment(current);
        Ok(())
    }
}

fn put_member_metadata(value: &mut Vec<u8>, metadata: &ConsumerMemberMetadata) {
    put_nullable_string(value, metadata.instance_id.as_deref());
    put_nullable_string(value, metadata.rack.as_deref());
    value.put_compact_string(&metadata.client_id);
    value.put_compact_string(&metadata.client_host);
    value.put_compact_list(&metadata.topics, |value, topic| value.put_compact_string(topic));
    put_nullable_string(value, metadata.pattern.as_deref());
    value.put_i32(metadata.rebalance_timeout.as_millis() as i32);
    put_nullable_string(value, metadata.assignor.map(Assignor::name));
    let Some((session_timeout, protocols)) = &metadata.classic else {
        value.put_tagged_fields(&[]);
        return;
    };
    // The first byte of a nullable struct is 1 if the struct is present.
    let mut classic = vec![1];
    classic.put_i32(session_timeout.as_millis() as i32);
    classic.put_compact_list(protocols, |classic, protocol| {
        classic.put_compact_string(&protocol.name);
        classic.put_compact_bytes(Some(&protocol.metadata));
        classic.put_tagged_fields(&[]);
    });
    classic.put_tagged_fields(&[]);
    value.put_tagged_fields(&[(CLASSIC_MEMBER_TAG, &classic)]);
}

fn read_member_metadata(value: &mut Cursor<'_>) -> Result<ConsumerMemberMetadata, Malformed> {
    Ok(ConsumerMemberMetadata {
        instance_id: read_nullable_string(value)?,
        rack: read_nullable_string(value)?,
        client_id: value.compact_string()?.to_owned(),
        client_host: value.compact_string()?.to_owned(),
        topics: value.compact_list(|value| value.compact_string().map(str::to_owned))?,
        pattern: read_nullable_string(value)?,
        viewer: None,
        rebalance_timeout: read_millis(value)?,
        assignor: value.compact_nullable_string()?.and_then(Assignor::from_name),
        classic: value.tagged_fields()?.get_mut(&CLASSIC_MEMBER_TAG).map(read_classic_metadata).transpose()?,
    })
}

fn read_classic_metadata(classic: &mut Cursor<'_>) -> Result<(Duration, Vec<MemberProtocol>), Malformed> {
    let protocol = |classic: &mut Cursor<'_>| {
        let name = classic.compact_string()?.to_owned();
        let metadata = classic.compact_bytes()?.unwrap_or_default();
        classic.tagged_fields()?;
        Ok(MemberProtocol { name, metadata: Bytes::copy_from_slice(metadata) })
    };
    let _is_present = classic.i8()?;
    Ok((read_millis(classic)?, classic.compact_list(protocol)?))
}
