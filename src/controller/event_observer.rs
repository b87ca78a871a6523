//! Counts elections and ISR changes for the metrics, and logs administrative changes, as this node applies them.

use floodmark_metadata::timeline::{EventDetail, PartitionEvent, partition_events};
use floodmark_metadata::{MetadataChange, MetadataImage, MetadataRecord, PartitionChangeCause};
use parking_lot::Mutex;

/// The totals are `None` while the node catches up with metadata from before it started, which is not observed.
#[derive(Default)]
pub struct EventObserver(Mutex<Option<EventTotals>>);

/// Counts of events since this node has caught up.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventTotals {
    pub clean_elections: u64,
    pub unclean_elections: u64,
    pub isr_joins: u64,
    pub isr_departures: u64,
}

impl EventObserver {
    /// Call this once this node's metadata is up to date.
    pub fn start(&self) {
        self.0.lock().get_or_insert_default();
    }

    pub fn totals(&self) -> EventTotals {
        self.0.lock().unwrap_or_default()
    }

    /// `image` is the image that the change is about to be applied to.
    pub(crate) fn observe(&self, image: &MetadataImage, change: &MetadataChange) {
        let Some(totals) = &mut *self.0.lock() else { return };
        match change {
            MetadataChange::Put(MetadataRecord::Event(_, event)) if matches!(event.detail, EventDetail::Admin(_)) => {
                tracing::info!("{}", event.detail.sentence());
            }
            MetadataChange::Put(MetadataRecord::Partition(id, new)) => {
                let Some(old) = image.partition(*id) else { return };
                for event in partition_events(old, new) {
                    totals.count(event);
                }
            }
            _ => {}
        }
    }
}

impl EventTotals {
    fn count(&mut self, event: PartitionEvent) {
        match event {
            PartitionEvent::Elected(_, PartitionChangeCause::UncleanElection) => self.unclean_elections += 1,
            PartitionEvent::Elected(..) => self.clean_elections += 1,
            PartitionEvent::JoinedIsr(..) => self.isr_joins += 1,
            PartitionEvent::LeftIsr(..) => self.isr_departures += 1,
            PartitionEvent::LostLeader(_) | PartitionEvent::Truncated(_) | PartitionEvent::ReassignmentEnded => {}
        }
    }
}
