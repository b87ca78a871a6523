//! Things by name, such as groups, each with a timer of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

pub trait TimerMapItem {
    fn next_deadline(&self) -> Option<Instant>;
    /// Whether it has nothing to remember.
    fn is_vacant(&self) -> bool;
}

pub struct TimerMap<T> {
    entries: BTreeMap<Arc<str>, TimerMapEntry<T>>,
    /// When to look at each next. That may be too early, since a deadline that is put off does not move it.
    wake_ups: BTreeSet<(Instant, Arc<str>)>,
}

struct TimerMapEntry<T> {
    item: T,
    wake_up: Option<Instant>,
}

impl<T> Default for TimerMap<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), wake_ups: BTreeSet::new() }
    }
}

impl<T: TimerMapItem> TimerMap<T> {
    /// One that does not exist is a `blank` one, which is kept only if `work` gives it something to remember.
    pub fn with_item<R>(&mut self, id: &str, blank: impl FnOnce(Arc<str>) -> T, work: impl FnOnce(&mut T) -> R) -> R {
        let id = self.entries.get_key_value(id).map_or_else(|| id.into(), |(known, _)| known.clone());
        let entry =
            self.entries.entry(id.clone()).or_insert_with(|| TimerMapEntry { item: blank(id.clone()), wake_up: None });
        let result = work(&mut entry.item);
        if let Some(deadline) =
            entry.item.next_deadline().filter(|&deadline| entry.wake_up.is_none_or(|set| deadline < set))
        {
            if let Some(later) = entry.wake_up.replace(deadline) {
                self.wake_ups.remove(&(later, id.clone()));
            }
            self.wake_ups.insert((deadline, id));
        } else if entry.wake_up.is_none() && entry.item.is_vacant() {
            self.entries.remove(&id);
        }
        result
    }

    /// Whether `id` is there already, or there are fewer than `most`.
    pub fn has_capacity_for(&self, id: &str, most: usize) -> bool {
        self.entries.len() < most || self.entries.contains_key(id)
    }

    pub fn get(&self, id: &str) -> Option<&T> {
        self.entries.get(id).map(|entry| &entry.item)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &T)> {
        self.entries.iter().map(|(id, entry)| (id, &entry.item))
    }

    pub fn ids(&self) -> Vec<Arc<str>> {
        self.entries.keys().cloned().collect()
    }

    pub fn next_wake_up(&self) -> Option<Instant> {
        self.wake_ups.first().map(|&(deadline, _)| deadline)
    }

    /// One to look at now. That must be done through [`Self::with`], which sets its timer again.
    pub fn take_due(&mut self, now: Instant) -> Option<Arc<str>> {
        self.next_wake_up().filter(|&deadline| deadline <= now)?;
        let (_, id) = self.wake_ups.pop_first()?;
        self.entries.get_mut(&id)?.wake_up = None;
        Some(id)
    }
}
