//! The groups of one partition of the offsets topic, as a state machine.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_wire::records::Marker;
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, ProducerId};
use tokio::time::Instant;

use crate::Identity;
use crate::group::Group;
use crate::roster::Roster;
use crate::runtime::{Machine, Replayed, Step};
use crate::stored::Kind;

#[derive(Clone)]
pub struct GroupMachine(pub GroupConfig);

#[derive(Default)]
pub struct Table {
    groups: Roster<Group>,
    /// What all their members count for.
    places: usize,
    /// The groups that each open transaction may have committed offsets for.
    transactions: BTreeMap<ProducerId, BTreeSet<Arc<str>>>,
    next_sweep: Option<Instant>,
}

impl Table {
    pub(crate) fn with_group<T>(&mut self, id: &str, config: &GroupConfig, work: impl FnOnce(&mut Group) -> T) -> T {
        let counted = |group: &mut Group| {
            let (before, result) = (group.places(), work(group));
            self.places = self.places + group.places() - before;
            result
        };
        self.groups.with(id, |id| Group::new(id, *config), counted)
    }

    /// Whether the group `id` could exist, and give any `joiner` the places that it needs.
    pub fn check_room(
        &self,
        id: &str,
        joiner: Option<(&Identity, usize)>,
        config: &GroupConfig,
    ) -> Result<(), ApiError> {
        let held = |member| self.groups.get(id).map_or(0, |group| group.places_of(member));
        let places = joiner.map_or(0, |(member, needed)| needed.saturating_sub(held(member)));
        let (code, most, what) = match () {
            () if !self.groups.has_room_for(id, config.max_groups) => {
                (ErrorCode::PolicyViolation, config.max_groups, "groups")
            }
            () if places > 0 && self.places + places > config.max_members => {
                (ErrorCode::GroupMaxSizeReached, config.max_members, "members")
            }
            () => return Ok(()),
        };
        Err(ApiError::new(
            code,
            format!("The coordinator has room for {most} {what}, which is max.{what}.per.partition."),
        ))
    }

    pub fn note_transaction(&mut self, producer: ProducerId, group: &str) {
        self.transactions.entry(producer).or_default().insert(group.into());
    }

    pub(crate) fn existing(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map(|(_, group)| group).filter(|group| group.exists())
    }

    fn each_group(&mut self, config: &GroupConfig, mut work: impl FnMut(&mut Group)) {
        self.groups.ids().iter().for_each(|id| self.with_group(id, config, &mut work));
    }
}

impl Machine for GroupMachine {
    type State = Table;

    fn replay(&self, table: &mut Table, Replayed { key, value, transaction }: Replayed<'_>) -> Result<(), Malformed> {
        let mut key = Cursor(key);
        let Some(kind) = Kind::numbered(key.i16()?) else { return Ok(()) };
        let id = key.string()?;
        transaction.inspect(|&producer| table.note_transaction(producer, id));
        table.with_group(id, &self.0, |group| group.replay(kind, key, value, transaction))
    }

    fn end_transaction(&self, table: &mut Table, marker: Marker) {
        for id in table.transactions.remove(&marker.producer.id).unwrap_or_default() {
            table.with_group(&id, &self.0, |group| group.end_transaction(marker));
        }
    }

    fn start(&self, table: &mut Table, step: &mut Step<'_>) {
        table.each_group(&self.0, |group| group.renew_sessions(step.now, step.image));
        table.next_sweep = Some(step.now + self.0.offset_check_interval);
    }

    fn next_deadline(&self, table: &Table) -> Option<Instant> {
        table.groups.next_wake_up().into_iter().chain(table.next_sweep).min()
    }

    fn expire(&self, table: &mut Table, step: &mut Step<'_>) {
        while let Some(id) = table.groups.take_due(step.now) {
            table.with_group(&id, &self.0, |group| group.expire(step));
        }
        if table.next_sweep.is_some_and(|due| due <= step.now) {
            table.next_sweep = Some(step.now + self.0.offset_check_interval);
            // What cannot be written now is left for the next one.
            table.each_group(&self.0, |group| group.sweep(step).unwrap_or_default());
        }
    }
}
