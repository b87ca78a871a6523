//! A map of named items, such as groups or transactional ids, in which each item has a timer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

/// An item that can be stored in a [`TimerMap`].
pub trait TimerMapItem {
    /// When the item next has a timeout to handle.
    fn next_deadline(&self) -> Option<Instant>;
    /// Whether the item holds no state, and can be dropped from the map.
    fn is_vacant(&self) -> bool;
}

/// Items by id, with an index of when each one is next due.
pub struct TimerMap<T> {
    entries: BTreeMap<Arc<str>, TimerMapEntry<T>>,
    /// When to look at each item next. That may be too early, because postponing a deadline, as every heartbeat does,
    /// does not update this index.
    wake_ups: BTreeSet<(Instant, Arc<str>)>,
}

/// An item with its timer.
struct TimerMapEntry<T> {
    item: T,
    /// The item's time in `wake_ups`, if it is there.
    wake_up: Option<Instant>,
}

impl<T> Default for TimerMap<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), wake_ups: BTreeSet::new() }
    }
}

impl<T: TimerMapItem> TimerMap<T> {
    /// Runs `work` on the item `id`, then updates its timer. A missing item is made by `create`, and is kept only if
    /// `work` leaves some state in it.
    pub fn with_item<R>(&mut self, id: &str, create: impl FnOnce(Arc<str>) -> T, work: impl FnOnce(&mut T) -> R) -> R {
        let id = self.entries.get_key_value(id).map_or_else(|| id.into(), |(known, _)| known.clone());
        let entry =
            self.entries.entry(id.clone()).or_insert_with(|| TimerMapEntry { item: create(id.clone()), wake_up: None });
        let result = work(&mut entry.item);
        let is_earlier = |deadline: &Instant| entry.wake_up.is_none_or(|wake_up| *deadline < wake_up);
        if let Some(deadline) = entry.item.next_deadline().filter(is_earlier) {
            if let Some(later) = entry.wake_up.replace(deadline) {
                self.wake_ups.remove(&(later, id.clone()));
            }
            self.wake_ups.insert((deadline, id));
        } else if entry.wake_up.is_none() && entry.item.is_vacant() {
            self.entries.remove(&id);
        }
        result
    }

    /// Whether `id` is already in the map, or the map has fewer than `limit` items.
    pub fn has_capacity_for(&self, id: &str, limit: usize) -> bool {
        self.entries.len() < limit || self.entries.contains_key(id)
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

    /// Returns the id of an item that is due, and clears its timer. The caller must pass the id to [`Self::with_item`],
    /// which sets the timer again.
    pub fn take_due(&mut self, now: Instant) -> Option<Arc<str>> {
        if self.next_wake_up()? > now {
            return None;
        }
        let (_, id) = self.wake_ups.pop_first()?;
        self.entries.get_mut(&id)?.wake_up = None;
        Some(id)
    }
}
