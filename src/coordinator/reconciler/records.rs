//! The records that store a group's members and epochs: two for the epochs, and three for each member. Each protocol
//! has its own kinds of record, and its own formats for their values.

use std::collections::BTreeSet;

use bytes::BufMut;
use floodmark_wire::{Cursor, Malformed, PutExt};

use super::{Member, MemberMetadata, MemberState, Reconciler};
use crate::records::{GroupRecordKind, new_value, read_value};
use crate::runtime::CoordinatorRecord;

const VALUE_VERSION: i16 = 0;

/// The kinds of one protocol's records.
pub struct RecordKinds {
    pub group_epoch: GroupRecordKind,
    pub assignment_epoch: GroupRecordKind,
    pub member_metadata: GroupRecordKind,
    pub target_assignment: GroupRecordKind,
    pub current_assignment: GroupRecordKind,
}

/// The parts of the records that differ between protocols. Each function handles the rest of a value.
pub trait RecordFormat: MemberMetadata {
    const KINDS: RecordKinds;
    /// The number that is stored for each state.
    const STATE_NUMBERS: [(MemberState, i8); 3];

    /// Follows the group epoch.
    fn put_inputs(value: &mut Vec<u8>, inputs: &Self::AssignmentInputs);
    fn read_inputs(value: &mut Cursor<'_>) -> Result<Self::AssignmentInputs, Malformed>;
    fn put_metadata(value: &mut Vec<u8>, metadata: &Self);
    fn read_metadata(value: &mut Cursor<'_>) -> Result<Self, Malformed>;
    fn put_target(value: &mut Vec<u8>, target: &BTreeSet<Self::Unit>);
    fn read_target(value: &mut Cursor<'_>) -> Result<BTreeSet<Self::Unit>, Malformed>;
    /// Follows the member's epochs and state, with what it is assigned and what it is revoking.
    fn put_held_units(value: &mut Vec<u8>, member: &Member<Self>);
    /// The member's epochs and state have been read already.
    fn read_held_units(value: &mut Cursor<'_>, member: &mut Member<Self>) -> Result<(), Malformed>;
}

impl<M: RecordFormat> Reconciler<M> {
    /// The records for everything that has changed since the last write.
    pub(super) fn pending_records(&self) -> Vec<CoordinatorRecord> {
        let mut records = Vec::new();
        for (id, old) in &self.undo_log {
            match (old, self.members.get(id)) {
                (old, Some(new)) => records.extend(self.member_records(id, old.as_ref(), new)),
                (Some(_), None) => records.extend(self.member_tombstones(id)),
                (None, None) => {}
            }
        }
        let written = self.written_epochs.as_ref();
        if written.is_none_or(|written| written.assignment != self.epochs.assignment) {
            let mut value = new_value(VALUE_VERSION);
            value.put_i32(self.epochs.assignment);
            value.put_tagged_fields(&[]);
            records.push((M::KINDS.assignment_epoch.key(&[&self.group_id]), Some(value)));
        }
        if written.is_none_or(|written| written.group != self.epochs.group) {
            let mut value = new_value(VALUE_VERSION);
            value.put_i32(self.epochs.group);
            M::put_inputs(&mut value, &self.epochs.inputs);
            records.push((M::KINDS.group_epoch.key(&[&self.group_id]), Some(value)));
        }
        records
    }

    /// The tombstones that delete all the members and the epochs.
    pub fn tombstones(&self) -> Vec<CoordinatorRecord> {
        let of_members = self.members.keys().flat_map(|id| self.member_tombstones(id));
        let of_epochs = [M::KINDS.assignment_epoch, M::KINDS.group_epoch].map(|kind| kind.key(&[&self.group_id]));
        of_members.chain(of_epochs.map(|key| (key, None))).collect()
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
        let is_of_epochs = kind == M::KINDS.group_epoch || kind == M::KINDS.assignment_epoch;
        match value {
            None if is_of_epochs => self.written_epochs = None,
            Some(mut value) if is_of_epochs => {
                if kind == M::KINDS.group_epoch {
                    self.epochs.group = value.i32()?;
                    self.epochs.inputs = M::read_inputs(&mut value)?;
                } else {
                    self.epochs.assignment = value.i32()?;
                }
                self.written_epochs = Some(self.epochs.clone());
            }
            None => {
                self.replace_member(key.string()?, None);
            }
            Some(mut value) => {
                let id = key.string()?;
                let mut member = self.replace_member(id, None).unwrap_or_default();
                if kind == M::KINDS.member_metadata {
                    member.metadata = M::read_metadata(&mut value)?;
                } else if kind == M::KINDS.target_assignment {
                    member.target = M::read_target(&mut value)?;
                } else {
                    read_current_assignment(&mut value, &mut member)?;
                }
                self.replace_member(id, Some(member));
            }
        }
        Ok(())
    }

    /// The records for the parts of a member that differ between `old` and `new`.
    fn member_records(&self, id: &str, old: Option<&Member<M>>, new: &Member<M>) -> Vec<CoordinatorRecord> {
        let mut records = Vec::new();
        let mut push = |kind: GroupRecordKind, value| records.push((kind.key(&[&self.group_id, id]), Some(value)));
        if old.is_none_or(|old| old.current != new.current) {
            push(M::KINDS.current_assignment, encode(new, put_current_assignment));
        }
        if old.is_none_or(|old| old.target != new.target) {
            push(M::KINDS.target_assignment, encode(&new.target, M::put_target));
        }
        if old.is_none_or(|old| old.metadata != new.metadata) {
            // Some of the metadata is not stored, and a change to that needs no record.
            let value = encode(&new.metadata, M::put_metadata);
            if old.is_none_or(|old| encode(&old.metadata, M::put_metadata) != value) {
                push(M::KINDS.member_metadata, value);
            }
        }
        records
    }

    fn member_tombstones(&self, id: &str) -> [CoordinatorRecord; 3] {
        let kinds = [M::KINDS.current_assignment, M::KINDS.target_assignment, M::KINDS.member_metadata];
        kinds.map(|kind| (kind.key(&[&self.group_id, id]), None))
    }
}

fn encode<T>(part: &T, put: fn(&mut Vec<u8>, &T)) -> Vec<u8> {
    let mut value = new_value(VALUE_VERSION);
    put(&mut value, part);
    value
}

fn put_current_assignment<M: RecordFormat>(value: &mut Vec<u8>, member: &Member<M>) {
    value.put_i32(member.current.epoch);
    value.put_i32(member.current.previous_epoch);
    let numbered = M::STATE_NUMBERS.into_iter().find(|&(state, _)| state == member.current.state);
    let (_, number) = numbered.expect("every state has a number");
    value.put_i8(number);
    M::put_held_units(value, member);
}

fn read_current_assignment<M: RecordFormat>(value: &mut Cursor<'_>, member: &mut Member<M>) -> Result<(), Malformed> {
    member.current.epoch = value.i32()?;
    member.current.previous_epoch = value.i32()?;
    let number = value.i8()?;
    let numbered = M::STATE_NUMBERS.into_iter().find(|&(_, known)| known == number);
    let (state, _) = numbered.ok_or_else(|| Malformed::new(format!("a member has the unknown state {number}")))?;
    member.current.state = state;
    M::read_held_units(value, member)
}
