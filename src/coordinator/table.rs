//! The groups of one partition of the offsets topic, as a state machine.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_metadata::Image;
use floodmark_wire::{Cursor, Malformed};
use tokio::time::Instant;

use crate::Listing;
use crate::group::Group;
use crate::runtime::{Machine, Step};
use crate::stored::Kind;

#[derive(Clone)]
pub struct GroupMachine(pub GroupConfig);

#[derive(Default)]
pub struct Table {
    groups: BTreeMap<Arc<str>, Entry>,
    /// When to look at each group next. That may be too early, since a heartbeat does not move it.
    wake_ups: BTreeSet<(Instant, Arc<str>)>,
    next_sweep: Option<Instant>,
}

struct Entry {
    group: Group,
    wake_up: Option<Instant>,
}

impl Table {
    /// A group that does not exist is an empty one, which is kept only if `work` gives it something to remember.
    pub(crate) fn with_group<T>(&mut self, id: &str, config: &GroupConfig, work: impl FnOnce(&mut Group) -> T) -> T {
        let id = self.groups.get_key_value(id).map_or_else(|| id.into(), |(known, _)| known.clone());
        let entry = self
            .groups
            .entry(id.clone())
            .or_insert_with(|| Entry { group: Group::new(id.clone(), *config), wake_up: None });
        let result = work(&mut entry.group);
        if let Some(deadline) =
            entry.group.next_deadline().filter(|&deadline| entry.wake_up.is_none_or(|set| deadline < set))
        {
            if let Some(later) = entry.wake_up.replace(deadline) {
                self.wake_ups.remove(&(later, id.clone()));
            }
            self.wake_ups.insert((deadline, id));
        } else if entry.wake_up.is_none() && entry.group.is_blank() {
            self.groups.remove(&id);
        }
        result
    }

    pub fn listings(&self) -> Vec<Listing> {
        self.groups.values().filter(|entry| entry.group.exists()).map(|entry| entry.group.listing()).collect()
    }

    fn each_group(&mut self, config: &GroupConfig, mut work: impl FnMut(&mut Group)) {
        Vec::from_iter(self.groups.keys().cloned()).iter().for_each(|id| self.with_group(id, config, &mut work));
    }
}

impl Machine for GroupMachine {
    type State = Table;

    fn replay(&self, table: &mut Table, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        let mut key = Cursor(key);
        let Some(kind) = Kind::numbered(key.i16()?) else { return Ok(()) };
        let id = key.string()?;
        table.with_group(id, &self.0, |group| group.replay(kind, key, value))
    }

    fn start(&self, table: &mut Table, now: Instant, image: &Image) {
        table.each_group(&self.0, |group| group.renew_sessions(now, image));
        table.next_sweep = Some(now + self.0.offset_check_interval);
    }

    fn next_deadline(&self, table: &Table) -> Option<Instant> {
        table.wake_ups.first().map(|&(deadline, _)| deadline).into_iter().chain(table.next_sweep).min()
    }

    fn expire(&self, table: &mut Table, step: &mut Step<'_>) {
        while table.wake_ups.first().is_some_and(|&(deadline, _)| deadline <= step.now)
            && let Some((_, id)) = table.wake_ups.pop_first()
        {
            table.groups.entry(id.clone()).and_modify(|entry| entry.wake_up = None);
            table.with_group(&id, &self.0, |group| group.expire(step));
        }
        if table.next_sweep.is_some_and(|due| due <= step.now) {
            table.next_sweep = Some(step.now + self.0.offset_check_interval);
            // What cannot be written now is left for the next one.
            table.each_group(&self.0, |group| group.sweep(step).unwrap_or_default());
        }
    }
}
