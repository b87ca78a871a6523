//! The single record that stores a classic group: Kafka's `GroupMetadata`.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
use floodmark_wire::{Cursor, ErrorCode, Malformed, PutExt};

use super::{ClassicGroup, ClassicGroupState, ClassicMember, ClassicMemberMetadata};
use crate::MemberProtocol;
use crate::records::{GroupRecordKind, new_value, read_millis, read_value};
use crate::runtime::{CoordinatorRecord, StepContext};

const VALUE_VERSION: i16 = 3;

impl ClassicGroup {
    /// Writes the current generation to the journal.
    pub(super) fn write_group_record(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        self.recorded_ms = Some(step.wall_clock_ms);
        step.journal.append(&mut std::iter::once(self.encode_record(self.generation, step.wall_clock_ms)))
    }

    /// The record for a group that has just been downgraded and has yet to rebalance. It names the next generation, so
    /// that a new coordinator that loads it makes every member join again.
    pub fn record_before_rebalance(&self, now_ms: i64) -> CoordinatorRecord {
        self.encode_record(self.generation.wrapping_add(1), now_ms)
    }

    fn encode_record(&self, generation: i32, now_ms: i64) -> CoordinatorRecord {
        let mut value = new_value(VALUE_VERSION);
        value.put_string(&self.protocol_type);
        value.put_i32(generation);
        value.put_nullable_string(self.protocol.as_deref());
        value.put_nullable_string(self.leader.as_deref());
        value.put_i64(now_ms);
        value.put_i32(self.members.len() as i32);
        for (id, member @ ClassicMember { metadata, .. }) in &self.members {
            value.put_string(id);
            value.put_nullable_string(metadata.instance_id.as_deref());
            value.put_string(&metadata.client_id);
            value.put_string(&metadata.client_host);
            value.put_i32(metadata.rebalance_timeout.as_millis() as i32);
            value.put_i32(metadata.session_timeout.as_millis() as i32);
            let subscription = self.protocol.as_ref().and_then(|name| member.protocol_metadata(name));
            value.put_sized_bytes(subscription.map_or(&[], |bytes| bytes));
            value.put_sized_bytes(&metadata.assignment);
        }
        (GroupRecordKind::ClassicGroup.key(&[&self.id]), Some(value))
    }

    /// The tombstone for the group's record. `None` in generation 0, when there can be no record.
    pub fn tombstone(&self) -> Option<CoordinatorRecord> {
        (self.generation != 0).then(|| (GroupRecordKind::ClassicGroup.key(&[&self.id]), None))
    }

    /// Replaces the group's state with that of a record. A `value` of `None` is a tombstone.
    pub fn replay(&mut self, value: Option<&[u8]>) -> Result<(), Malformed> {
        self.reset();
        let Some(mut value) = value.map(|value| read_value(value, VALUE_VERSION)).transpose()? else { return Ok(()) };
        self.protocol_type = value.string()?.to_owned();
        self.generation = value.i32()?;
        self.protocol = value.nullable_string()?.map(str::to_owned);
        self.leader = value.nullable_string()?.map(str::to_owned);
        self.recorded_ms = Some(value.i64()?);
        self.members = value
            .list::<_, BTreeMap<_, _>>(|value| read_member(value, self.protocol.as_deref().unwrap_or_default()))?;
        self.state = if self.members.is_empty() { ClassicGroupState::Empty } else { ClassicGroupState::Stable };
        Ok(())
    }
}

fn read_member(value: &mut Cursor<'_>, protocol: &str) -> Result<(String, ClassicMember), Malformed> {
    let id = value.string()?.to_owned();
    let metadata = ClassicMemberMetadata {
        instance_id: value.nullable_string()?.map(str::to_owned),
        client_id: value.string()?.to_owned(),
        client_host: value.string()?.to_owned(),
        rebalance_timeout: read_millis(value)?,
        session_timeout: read_millis(value)?,
        protocols: vec![MemberProtocol { name: protocol.to_owned(), metadata: Bytes::copy_from_slice(value.bytes()?) }],
        assignment: Bytes::copy_from_slice(value.bytes()?),
    };
    Ok((id, ClassicMember { metadata, ..ClassicMember::default() }))
}
