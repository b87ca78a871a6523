//! The records that store a consumer group, in Kafka's formats: two for its epochs, and three for each member.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use floodmark_config::Assignor;
use floodmark_wire::{Cursor, Malformed, PartitionId, PutExt, TopicId};

use super::ConsumerGroup;
use super::member::{ConsumerMember, ConsumerMemberMetadata, ConsumerMemberState, CurrentAssignment};
use crate::records::{GroupRecordKind, new_value, read_millis, read_value};
use crate::runtime::CoordinatorRecord;
use crate::{MemberProtocol, PartitionSet, indexes_by_topic};

const VALUE_VERSION: i16 = 0;
const FINGERPRINT_TAG: u32 = 0;
const CLASSIC_MEMBER_TAG: u32 = 0;

impl ConsumerGroup {
    /// The records for everything that has changed since the last [`Self::keep_changes`].
    pub fn pending_records(&self) -> Vec<CoordinatorRecord> {
        let mut records = Vec::new();
        for (id, old) in &self.undo_log {
            let old = old.as_ref();
            let new = self.members.get(id);
            let key = |kind: GroupRecordKind| kind.key(&[&self.id, id]);
            if let Some(value) = encode_if_changed(old, new, |member| &member.current, put_current_assignment) {
                records.push((key(GroupRecordKind::CurrentAssignment), value));
            }
            if let Some(value) = encode_if_changed(old, new, |member| &member.target, put_target_assignment) {
                records.push((key(GroupRecordKind::TargetAssignment), value));
            }
            if let Some(value) = encode_if_changed(old, new, |member| &member.metadata, put_member_metadata) {
                records.push((key(GroupRecordKind::MemberMetadata), value));
            }
        }
        let put_assignment_epoch = |value: &mut Vec<u8>, epoch: &i32| {
            value.put_i32(*epoch);
            value.put_tagged_fields(&[]);
        };
        let put_group_epoch = |value: &mut Vec<u8>, epoch: &i32| {
            value.put_i32(*epoch);
            value.put_tagged_fields(&[(FINGERPRINT_TAG, &self.epochs().topics_fingerprint.to_be_bytes())]);
        };
        let old = self.written_epochs.as_ref();
        let new = self.epochs.as_ref();
        let key = |kind: GroupRecordKind| kind.key(&[&self.id]);
        if let Some(value) = encode_if_changed(old, new, |epochs| &epochs.assignment, put_assignment_epoch) {
            records.push((key(GroupRecordKind::AssignmentEpoch), value));
        }
        if let Some(value) = encode_if_changed(old, new, |epochs| &epochs.group, put_group_epoch) {
            records.push((key(GroupRecordKind::GroupEpoch), value));
        }
        records
    }

    /// Applies one record. `key` is the rest of the record's key, after the group id. After compaction the records can
    /// come in any order, so a member may appear before its group.
    pub fn replay(
        &mut self,
        kind: GroupRecordKind,
        mut key: Cursor<'_>,
        value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let value = value.map(|value| read_value(value, VALUE_VERSION)).transpose()?;
        match (kind, value) {
            (GroupRecordKind::GroupEpoch | GroupRecordKind::AssignmentEpoch, None) => self.epochs = None,
            (GroupRecordKind::AssignmentEpoch, Some(mut value)) => {
                self.epochs.get_or_insert_default().assignment = value.i32()?
            }
            (GroupRecordKind::GroupEpoch, Some(mut value)) => {
                let epochs = self.epochs.get_or_insert_default();
                epochs.group = value.i32()?;
                epochs.topics_fingerprint =
                    value.tagged_fields()?.get_mut(&FINGERPRINT_TAG).map_or(Ok(0), Cursor::i64)?;
            }
            (_, None) => {
                self.replace_member(key.string()?, None);
            }
            (_, Some(mut value)) => {
                let id = key.string()?;
                let mut member: ConsumerMember = self.replace_member(id, None).unwrap_or_default();
                match kind {
                    GroupRecordKind::MemberMetadata => member.metadata = read_member_metadata(&mut value)?,
                    GroupRecordKind::TargetAssignment => member.target = read_partitions(&mut value)?,
                    _ => member.set_current_assignment(read_current_assignment(&mut value)?),
                }
                self.replace_member(id, Some(member));
            }
        }
        self.keep_changes();
        Ok(())
    }
}

/// Compares one part of `old` and `new`. Returns `None` if the part is unchanged, `Some(None)` for a tombstone if `new`
/// is gone, and otherwise the part's encoded value.
fn encode_if_changed<T, P: PartialEq>(
    old: Option<&T>,
    new: Option<&T>,
    part: fn(&T) -> &P,
    put: impl Fn(&mut Vec<u8>, &P),
) -> Option<Option<Vec<u8>>> {
    let encode = |part| {
        let mut value = new_value(VALUE_VERSION);
        put(&mut value, part);
        value
    };
    (old.map(part) != new.map(part)).then(|| new.map(part).map(encode))
}

fn put_nullable_string(value: &mut Vec<u8>, text: Option<&str>) {
    value.put_compact_bytes(text.map(str::as_bytes));
}

fn read_nullable_string(value: &mut Cursor<'_>) -> Result<Option<String>, Malformed> {
    Ok(value.compact_nullable_string()?.map(str::to_owned))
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

fn put_target_assignment(value: &mut Vec<u8>, target: &PartitionSet) {
    put_partitions(value, target);
    value.put_tagged_fields(&[]);
}

fn put_current_assignment(value: &mut Vec<u8>, current: &CurrentAssignment) {
    value.put_i32(current.epoch);
    value.put_i32(current.previous_epoch);
    value.put_i8(current.state as i8);
    put_partitions(value, &current.assigned);
    put_partitions(value, &current.revoking);
    value.put_tagged_fields(&[]);
}

fn read_current_assignment(value: &mut Cursor<'_>) -> Result<CurrentAssignment, Malformed> {
    let epoch = value.i32()?;
    let previous_epoch = value.i32()?;
    let number = value.i8()?;
    let state = [
        ConsumerMemberState::Stable,
        ConsumerMemberState::UnrevokedPartitions,
        ConsumerMemberState::UnreleasedPartitions,
    ]
    .into_iter()
    .find(|&state| state as i8 == number);
    let state = state.ok_or_else(|| Malformed::new(format!("a member has the unknown state {number}")))?;
    Ok(CurrentAssignment {
        epoch,
        previous_epoch,
        state,
        assigned: read_partitions(value)?,
        revoking: read_partitions(value)?,
    })
}

fn put_partitions(value: &mut Vec<u8>, partitions: &PartitionSet) {
    value.put_compact_list(indexes_by_topic(partitions), |value, (topic, indexes)| {
        value.put_u128(topic.0);
        value.put_compact_list(indexes, BufMut::put_i32);
        value.put_tagged_fields(&[]);
    });
}

fn read_partitions(value: &mut Cursor<'_>) -> Result<PartitionSet, Malformed> {
    let read_topic = |value: &mut Cursor<'_>| {
        let topic = TopicId(u128::from_be_bytes(value.array()?));
        let partitions: Vec<_> = value.compact_list(|value| Ok(PartitionId::new(topic, value.i32()?)))?;
        value.tagged_fields()?;
        Ok(partitions)
    };
    Ok(value.compact_list::<_, Vec<_>>(read_topic)?.into_iter().flatten().collect())
}
