//! The timeline: who has changed what, and what the cluster has done by itself.
//!
//! Its events are metadata records, so they are replicated, and outlive restarts and the topics that they are about. An
//! event that a metadata change causes is committed in the same batch as that change. Nothing is decided from an event.

mod admin_changes;
mod cluster_changes;
mod event;
#[cfg(test)]
mod tests;
mod wording;

use std::ops::RangeBounds;
use std::sync::Arc;

use floodmark_wire::native;
use rpds::{RedBlackTreeMapSync as Map, RedBlackTreeSetSync as Set};

pub(crate) use admin_changes::find_admin_changes;
pub(crate) use cluster_changes::find_cluster_events;
pub use cluster_changes::{group_partition_events, partition_events};
pub use event::{Actor, AdminAction, AdminChange, AffectedPartition, Event, EventDetail, PartitionEvent, ValueChange};
pub use wording::Sentence;

use crate::{MetadataChange, MetadataRecord};

/// The limits on each [`Category`]. Beyond either, its oldest events are removed.
const MAX_EVENTS: usize = 10_000;
const MAX_BYTES: usize = 2 << 20;

/// The events, by their serial numbers. Those rise with each event, and have gaps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    events: Map<u64, Arc<Event>>,
    /// Indexed by [`Category`].
    categories: [CategoryIndex; 4],
}

/// Each category is limited by itself, so that a flapping broker or a busy consumer cannot push out a topic's deletion.
#[derive(Clone, Copy)]
enum Category {
    Administration,
    Offsets,
    Records,
    Operation,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct CategoryIndex {
    serials: Set<u64>,
    bytes: usize,
}

impl Category {
    fn of(event: &Event) -> Self {
        match &event.detail {
            // A consumer outside a group can look like a reset.
            EventDetail::Admin(AdminChange { action: AdminAction::SetOffsets, .. }) => Self::Offsets,
            // Kafka Streams deletes records all the time.
            EventDetail::Admin(AdminChange { action: AdminAction::DeleteRecords, .. }) => Self::Records,
            EventDetail::Admin(_) => Self::Administration,
            _ => Self::Operation,
        }
    }
}

impl Timeline {
    /// The events whose serial numbers are in `serials`, oldest first.
    pub fn range(&self, serials: impl RangeBounds<u64>) -> impl DoubleEndedIterator<Item = (u64, &Arc<Event>)> {
        self.events.range(serials).map(|(&serial, event)| (serial, event))
    }

    /// 0 if there is no event.
    pub fn newest_serial(&self) -> u64 {
        self.events.last().map_or(0, |(&serial, _)| serial)
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.categories.iter().map(|category| category.bytes).sum()
    }

    pub(crate) fn insert(&mut self, serial: u64, event: Arc<Event>) {
        self.remove(serial);
        let category = &mut self.categories[Category::of(&event) as usize];
        category.serials.insert_mut(serial);
        category.bytes += native::encode(&event).len();
        self.events.insert_mut(serial, event);
    }

    pub(crate) fn remove(&mut self, serial: u64) {
        let Some(event) = self.events.get(&serial) else { return };
        let category = &mut self.categories[Category::of(event) as usize];
        category.serials.remove_mut(&serial);
        category.bytes -= native::encode(event).len();
        self.events.remove_mut(&serial);
    }

    /// The record that adds `event` as the newest. Its serial number is at least the metadata's version, which a restore
    /// moves beyond any number that the lost quorum may have issued.
    pub(crate) fn record_for(&self, event: Event, metadata_version: u64) -> MetadataRecord {
        MetadataRecord::Event(metadata_version.max(self.newest_serial() + 1), Arc::new(event))
    }

    /// The removal of the oldest event in a category that is over its limits, if there is such a category.
    pub(crate) fn next_eviction(&self) -> Option<MetadataChange> {
        let is_full = |category: &&CategoryIndex| category.serials.size() > MAX_EVENTS || category.bytes > MAX_BYTES;
        let oldest = self.categories.iter().find(is_full)?.serials.first()?;
        Some(MetadataChange::RemoveEvent(*oldest))
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = MetadataRecord> {
        self.range(..).map(|(serial, event)| MetadataRecord::Event(serial, event.clone()))
    }
}
