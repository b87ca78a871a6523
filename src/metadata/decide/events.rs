//! Adding events to the timeline.

use floodmark_wire::ApiError;
use serde::{Deserialize, Serialize};

use super::{Command, Decision, DraftBatch};
use crate::MetadataImage;
use crate::timeline::{Actor, Event, find_admin_changes, find_cluster_events};

/// How many of the newest events are searched for an earlier attempt of the same request.
const EVENTS_CHECKED_FOR_RETRY: usize = 2000;

/// Records what a node has done or seen that changes no other metadata, such as a truncation or a group's deletion.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordEvents(pub Vec<Event>);

impl Decision for RecordEvents {
    type Response = ();

    fn decide(self, draft: &mut DraftBatch<'_>) -> Result<(), ApiError> {
        let is_retry = draft.recent_events().any(|recorded| Some(recorded) == self.0.last());
        if !is_retry {
            for event in self.0 {
                draft.record_event(event);
            }
        }
        Ok(())
    }
}

impl Command {
    /// Like [`Self::decide`]. If this is an administrative command, what it changes is also recorded as done by `actor`.
    pub fn decide_and_record(
        self,
        actor: Option<&Actor>,
        now_ms: i64,
        draft: &mut DraftBatch<'_>,
    ) -> Result<Vec<u8>, ApiError> {
        if !self.is_administrative() {
            return self.decide(draft);
        }
        let before = draft.image.clone();
        let first_change = draft.changes.len();
        let response = self.decide(draft)?;
        for change in find_admin_changes(&before, &draft.image, &draft.changes[first_change..]) {
            for event in change.into_events(actor, now_ms) {
                draft.record_event(event);
            }
        }
        Ok(response)
    }

    fn is_administrative(&self) -> bool {
        match self {
            Self::CreateTopic(_)
            | Self::DeleteTopic(_)
            | Self::CreatePartitions(_)
            | Self::ElectLeaders(_)
            | Self::AlterSettings(_)
            | Self::Reassign(_)
            | Self::Unregister(_)
            | Self::RaiseFormat(_)
            | Self::AlterAccess(_)
            | Self::SetTokenExpiry(_)
            | Self::GrowTopic(_) => true,
            Self::GenerateNodeId(_)
            | Self::Register(_)
            | Self::SetBrokerState(_)
            | Self::AllocateProducerIds(_)
            | Self::AlterIsr(_)
            | Self::ReportLogs(_)
            | Self::FindTopic(_)
            | Self::ForfeitLogs(_)
            | Self::TakeOffline(_)
            | Self::UpdateBroker(_)
            | Self::RecordEvents(_) => false,
        }
    }
}

impl DraftBatch<'_> {
    pub fn record_event(&mut self, event: Event) {
        self.put(self.image.timeline.record_for(event, self.image.version));
        while let Some(eviction) = self.image.timeline.next_eviction() {
            self.push(eviction);
        }
    }

    /// Like [`Self::record_event`], unless a recent event says the same, at whatever time.
    pub fn record_event_once(&mut self, event: Event) {
        if !self.recent_events().any(|recorded| recorded.detail == event.detail) {
            self.record_event(event);
        }
    }

    fn recent_events(&self) -> impl Iterator<Item = &Event> {
        self.image.timeline.range(..).rev().take(EVENTS_CHECKED_FOR_RETRY).map(|(_, event)| &**event)
    }

    /// Records what this batch does to brokers and partitions. `before` is the image that the batch began with.
    pub fn record_cluster_events(&mut self, before: &MetadataImage, now_ms: i64) {
        for detail in find_cluster_events(before, &self.image, &self.changes) {
            self.record_event(Event { at_ms: now_ms, detail });
        }
    }
}
