//! The groups of one partition of the offsets topic, as a state machine.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_wire::records::TransactionMarker;
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, ProducerId};
use tokio::time::Instant;

use crate::MemberIdentity;
use crate::group::Group;
use crate::records::GroupRecordKind;
use crate::runtime::{CoordinatorStateMachine, ReplayedRecord, StepContext};
use crate::timer_map::TimerMap;

#[derive(Clone)]
pub struct GroupStateMachine(pub GroupConfig);

#[derive(Default)]
pub struct GroupTable {
    groups: TimerMap<Group>,
    /// What all their members count for.
    member_slots: usize,
    /// The groups that each open transaction may have committed offsets for.
    groups_by_producer: BTreeMap<ProducerId, BTreeSet<Arc<str>>>,
    next_offset_expiry_check: Option<Instant>,
}

impl GroupTable {
    pub(crate) fn with_group<T>(&mut self, id: &str, config: &GroupConfig, work: impl FnOnce(&mut Group) -> T) -> T {
        let counted = |group: &mut Group| {
            let (before, result) = (group.member_slots(), work(group));
            self.member_slots = self.member_slots + group.member_slots() - before;
            result
        };
        self.groups.with_item(id, |id| Group::new(id, *config), counted)
    }

    /// Whether the group `id` could exist, and give any `joiner` the places that it needs.
    pub fn check_capacity(
        &self,
        id: &str,
        joiner: Option<(&MemberIdentity, usize)>,
        config: &GroupConfig,
    ) -> Result<(), ApiError> {
        let held = |member| self.groups.get(id).map_or(0, |group| group.member_slots_of(member));
        let places = joiner.map_or(0, |(member, needed)| needed.saturating_sub(held(member)));
        let (code, most, what) = match () {
            () if !self.groups.has_capacity_for(id, config.max_groups) => {
                (ErrorCode::PolicyViolation, config.max_groups, "groups")
            }
            () if places > 0 && self.member_slots + places > config.max_members => {
                (ErrorCode::GroupMaxSizeReached, config.max_members, "members")
            }
            () => return Ok(()),
        };
        Err(ApiError::new(
            code,
            format!("The coordinator has room for {most} {what}, which is max.{what}.per.partition."),
        ))
    }

    pub fn track_transaction(&mut self, producer: ProducerId, group: &str) {
        self.groups_by_producer.entry(producer).or_default().insert(group.into());
    }

    pub(crate) fn existing_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map(|(_, group)| group).filter(|group| group.exists())
    }

    fn for_each_group(&mut self, config: &GroupConfig, mut work: impl FnMut(&mut Group)) {
        self.groups.ids().iter().for_each(|id| self.with_group(id, config, &mut work));
    }
}

impl CoordinatorStateMachine for GroupStateMachine {
    type State = GroupTable;

    fn replay(
        &self,
        table: &mut GroupTable,
        ReplayedRecord { key, value, transaction }: ReplayedRecord<'_>,
    ) -> Result<(), Malformed> {
        let mut key = Cursor(key);
        let Some(kind) = GroupRecordKind::from_number(key.i16()?) else { return Ok(()) };
        let id = key.string()?;
        transaction.inspect(|&producer| table.track_transaction(producer, id));
        table.with_group(id, &self.0, |group| group.replay(kind, key, value, transaction))
    }

    fn end_transaction(&self, table: &mut GroupTable, marker: TransactionMarker) {
        for id in table.groups_by_producer.remove(&marker.producer.id).unwrap_or_default() {
            table.with_group(&id, &self.0, |group| group.end_transaction(marker));
        }
    }

    fn on_loaded(&self, table: &mut GroupTable, step: &mut StepContext<'_>) {
        table.for_each_group(&self.0, |group| group.renew_sessions(step.now, step.image));
        table.next_offset_expiry_check = Some(step.now + self.0.offset_check_interval);
    }

    fn next_deadline(&self, table: &GroupTable) -> Option<Instant> {
        table.groups.next_wake_up().into_iter().chain(table.next_offset_expiry_check).min()
    }

    fn expire(&self, table: &mut GroupTable, step: &mut StepContext<'_>) {
        while let Some(id) = table.groups.take_due(step.now) {
            table.with_group(&id, &self.0, |group| group.expire(step));
        }
        if table.next_offset_expiry_check.is_some_and(|due| due <= step.now) {
            table.next_offset_expiry_check = Some(step.now + self.0.offset_check_interval);
            // What cannot be written now is left for the next one.
            table.for_each_group(&self.0, |group| group.expire_offsets(step).unwrap_or_default());
        }
    }
}
