//! The state machine for one partition of the offsets topic: a table of the groups that hash to it.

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

/// Connects a [`GroupTable`] to the coordinator runtime.
#[derive(Clone)]
pub struct GroupStateMachine(pub Arc<GroupConfig>);

/// All the groups of one shard.
#[derive(Default)]
pub struct GroupTable {
    groups: TimerMap<Group>,
    /// The member slots that all the groups use together. See [`crate::messages::member_slots`].
    member_slots: usize,
    /// For each producer with an open transaction, the groups in which it may have pending offsets.
    groups_by_producer: BTreeMap<ProducerId, BTreeSet<Arc<str>>>,
    next_offset_expiry_check: Option<Instant>,
}

impl GroupTable {
    /// Runs `work` on the group `id`, which is created if necessary, and keeps the count of member slots up to date.
    pub(crate) fn with_group<T>(
        &mut self,
        id: &str,
        config: &Arc<GroupConfig>,
        work: impl FnOnce(&mut Group) -> T,
    ) -> T {
        let work_and_count = |group: &mut Group| {
            let slots_before = group.member_slots();
            let result = work(group);
            group.record_rebalances();
            self.member_slots = self.member_slots + group.member_slots() - slots_before;
            result
        };
        self.groups.with_item(id, |id| Group::new(id, config.clone()), work_and_count)
    }

    /// Checks that the shard has capacity for the group `id`, and for a joining member that needs the given number of
    /// slots.
    pub fn check_capacity(
        &self,
        id: &str,
        joiner: Option<(&MemberIdentity, usize)>,
        config: &GroupConfig,
    ) -> Result<(), ApiError> {
        let held = |member| self.groups.get(id).map_or(0, |group| group.member_slots_of(member));
        let extra_slots = joiner.map_or(0, |(member, needed)| needed.saturating_sub(held(member)));
        let at_limit = |code, limit: usize, what: &str| {
            let problem = format!("The coordinator has reached max.{what}.per.partition, which is {limit}.");
            Err(ApiError::new(code, problem))
        };
        if !self.groups.has_capacity_for(id, config.max_groups) {
            return at_limit(ErrorCode::PolicyViolation, config.max_groups, "groups");
        }
        if extra_slots > 0 && self.member_slots + extra_slots > config.max_members {
            return at_limit(ErrorCode::GroupMaxSizeReached, config.max_members, "members");
        }
        Ok(())
    }

    /// Records that `producer` has pending offsets in `group`, so that its marker is applied there.
    pub fn track_transaction(&mut self, producer: ProducerId, group: &str) {
        self.groups_by_producer.entry(producer).or_default().insert(group.into());
    }

    pub(crate) fn existing_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map(|(_, group)| group).filter(|group| group.exists())
    }

    fn for_each_group(&mut self, config: &Arc<GroupConfig>, mut work: impl FnMut(&mut Group)) {
        for id in self.groups.ids() {
            self.with_group(&id, config, &mut work);
        }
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
        if let Some(producer) = transaction {
            table.track_transaction(producer, id);
        }
        table.with_group(id, &self.0, |group| group.replay(kind, key, value, transaction))
    }

    fn end_transaction(&self, table: &mut GroupTable, marker: TransactionMarker) {
        for id in table.groups_by_producer.remove(&marker.producer.id).unwrap_or_default() {
            table.with_group(&id, &self.0, |group| group.end_transaction(marker));
        }
    }

    fn on_loaded(&self, table: &mut GroupTable, step: &mut StepContext<'_>) {
        table.for_each_group(&self.0, |group| group.on_loaded(step));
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
            table.for_each_group(&self.0, |group| {
                // Offsets whose tombstones cannot be written now are left for the next check.
                let _ = group.expire_offsets(step);
            });
        }
    }
}
