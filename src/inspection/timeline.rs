//! The timeline's events as one caller may see them.

use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

use floodmark_metadata::timeline::{
    AdminAction, AdminChange, Event, EventDetail, PartitionEvent, Sentence, ValueChange,
};
use floodmark_metadata::{BrokerState, PartitionChangeCause};
use floodmark_security::{Operation, Resource};
use floodmark_wire::NodeId;
use serde::{Deserialize, Serialize};

use crate::AuthorizedView;

/// The limits on one page. They keep a response to a few megabytes.
const MAX_EVENTS: usize = 1000;
const MAX_LISTED_ITEMS: usize = 5000;

/// Which events to show. Each condition that is set must hold.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EventFilter {
    pub from_ms: Option<i64>,
    /// The time before which the events must lie.
    pub to_ms: Option<i64>,
    pub topic: Option<String>,
    /// Leaves out the elections, ISR changes and truncations of the topic's other partitions.
    pub partition: Option<i32>,
    pub group: Option<String>,
    /// With or without the prefix `User:`.
    pub principal: Option<String>,
    pub only_administrative: bool,
    /// Whether the events of brokers and controllers are shown too, whatever `topic` is.
    pub with_node_events: bool,
}

/// Where a page begins, by serial number, and in which direction it goes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum EventCursor {
    /// Oldest first.
    After(u64),
    /// Newest first.
    Before(u64),
}

#[derive(Serialize, Deserialize)]
pub struct EventPage {
    pub events: Vec<EventView>,
    pub has_more: bool,
    /// The serial number of the newest event in the timeline, whether or not the caller may see it.
    pub newest_serial: u64,
    /// Whether the node hears no controller, so that newer events may be missing.
    pub may_be_stale: bool,
}

/// One event, without what the caller may not see.
#[derive(Serialize, Deserialize)]
pub struct EventView {
    pub serial: u64,
    pub at_ms: i64,
    pub kind: String,
    pub sentence: Sentence,
    pub severity: Severity,
    pub principal: Option<String>,
    pub address: Option<IpAddr>,
    pub client_id: Option<String>,
    pub topic: Option<Arc<str>>,
    pub group: Option<Arc<str>>,
    pub node: Option<NodeId>,
    pub values: Vec<ValueChange>,
    pub partitions: Vec<(Arc<str>, i32)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Severity {
    Routine,
    Recovery,
    Notable,
    Warning,
    Harm,
}

impl EventCursor {
    pub const NEWEST: Self = Self::Before(u64::MAX);
}

impl AuthorizedView {
    /// Up to `limit` events, from this node's copy of the metadata.
    pub async fn events(&self, filter: EventFilter, cursor: EventCursor, limit: usize) -> EventPage {
        self.run_blocking(move |view| {
            let timeline = &view.image.timeline;
            let candidates: Box<dyn Iterator<Item = _>> = match cursor {
                EventCursor::After(serial) => Box::new(timeline.range((Bound::Excluded(serial), Bound::Unbounded))),
                EventCursor::Before(serial) => Box::new(timeline.range(..serial).rev()),
            };
            let mut page = EventPage {
                events: Vec::new(),
                has_more: false,
                newest_serial: timeline.newest_serial(),
                may_be_stale: view.inspector.control.health.view().has_lost_controller,
            };
            let mut listed_items = 0;
            for event in candidates.filter_map(|(serial, event)| view.view_event(serial, event, &filter)) {
                page.has_more = page.events.len() >= limit.min(MAX_EVENTS) || listed_items >= MAX_LISTED_ITEMS;
                if page.has_more {
                    break;
                }
                listed_items += event.values.len() + event.partitions.len();
                page.events.push(event);
            }
            page
        })
        .await
    }

    /// When this node last had a controller, if it has none now. No event can record that while it lasts.
    pub fn controller_lost_at_ms(&self) -> Option<i64> {
        self.inspector.control.event_reporter.controller_lost_at_ms()
    }

    /// `None` if the event does not pass the filter, or the caller may not see it.
    fn view_event(&self, serial: u64, event: &Event, filter: &EventFilter) -> Option<EventView> {
        if filter.from_ms.is_some_and(|from| event.at_ms < from) || filter.to_ms.is_some_and(|to| event.at_ms >= to) {
            return None;
        }
        let may_describe_cluster = || self.is_allowed(Operation::Describe, Resource::Cluster);
        let shows_node_events = filter.topic.is_none() || filter.with_node_events;
        let view = |detail: &EventDetail, node| EventView::new(serial, event.at_ms, detail, node);
        match &event.detail {
            EventDetail::Admin(change) => self.view_admin_change(serial, event.at_ms, change, filter),
            _ if filter.only_administrative || filter.group.is_some() || filter.principal.is_some() => None,
            &EventDetail::Broker(node, _) => shows_node_events.then(|| view(&event.detail, Some(node))),
            &EventDetail::NewController { node, .. } | &EventDetail::QuorumRegained { node, .. } => {
                (shows_node_events && may_describe_cluster()).then(|| view(&event.detail, Some(node)))
            }
            &EventDetail::Partitions { event, ref partitions, omitted } => {
                let shown = partitions.iter().filter(|partition| {
                    filter.topic.as_ref().is_none_or(|topic| **topic == *partition.topic)
                        && filter.partition.is_none_or(|index| index == partition.index)
                        && self.is_allowed(Operation::Describe, Resource::Topic(&partition.topic))
                });
                let shown = Vec::from_iter(shown.cloned());
                if shown.is_empty() {
                    return None;
                }
                let partitions = shown.iter().map(|partition| (partition.topic.clone(), partition.index)).collect();
                let omitted = if filter.topic.is_none() && may_describe_cluster() { omitted } else { 0 };
                let detail = EventDetail::Partitions { event, partitions: shown, omitted };
                Some(EventView { partitions, ..view(&detail, event.broker()) })
            }
        }
    }

    fn view_admin_change(
        &self,
        serial: u64,
        at_ms: i64,
        change: &AdminChange,
        filter: &EventFilter,
    ) -> Option<EventView> {
        let is_wanted = |wanted: &Option<String>, name: &Option<Arc<str>>| {
            wanted.as_deref().is_none_or(|wanted| Some(wanted) == name.as_deref())
        };
        if !is_wanted(&filter.topic, &change.topic) || !is_wanted(&filter.group, &change.group) {
            return None;
        }
        let subjects = [change.topic.as_deref().map(Resource::Topic), change.group.as_deref().map(Resource::Group)];
        let mut subjects = Vec::from_iter(subjects.into_iter().flatten());
        // As in Kafka, only those who may describe the cluster see reassignments and log directories.
        let is_about_placement =
            matches!(change.action, AdminAction::Reassign | AdminAction::CancelReassignment) || change.node.is_some();
        if subjects.is_empty() || is_about_placement {
            subjects.push(Resource::Cluster);
        }
        let may = |operation| subjects.iter().all(|&subject| self.is_allowed(operation, subject));
        if !may(Operation::Describe) {
            return None;
        }
        let may_see_actor = self.is_allowed(Operation::Describe, Resource::Cluster);
        let actor = change.actor.as_ref().filter(|_| may_see_actor);
        let principal = actor.map(|actor| &actor.caller.principal);
        if let Some(wanted) = filter.principal.as_deref()
            && !principal.is_some_and(|principal| [principal.as_str(), principal.name()].contains(&wanted))
        {
            return None;
        }
        let mut shown = change.clone();
        if has_settings(change.action) && !may(Operation::DescribeConfigs) {
            shown.values.clear();
        }
        let view = EventView::new(serial, at_ms, &EventDetail::Admin(shown.clone()), change.node);
        Some(EventView {
            sentence: if change.actor.is_some() && !may_see_actor {
                shown.sentence("A client".to_owned())
            } else {
                view.sentence
            },
            principal: principal.map(|principal| principal.as_str().to_owned()),
            address: actor.map(|actor| actor.caller.address),
            client_id: actor.map(|actor| actor.client_id.clone()),
            topic: shown.topic,
            group: shown.group,
            values: shown.values,
            ..view
        })
    }
}

/// Whether the action's values are among those that need the permission to describe settings.
fn has_settings(action: AdminAction) -> bool {
    use AdminAction::*;
    matches!(action, CreateTopic | DeleteTopic | ChangeSettings | ChangeLogLevels | ChangeQuotas | ChangeSubscription)
}

impl EventView {
    fn new(serial: u64, at_ms: i64, detail: &EventDetail, node: Option<NodeId>) -> Self {
        Self {
            serial,
            at_ms,
            kind: detail.kind().to_owned(),
            sentence: detail.sentence(),
            severity: Severity::of(detail),
            principal: None,
            address: None,
            client_id: None,
            topic: None,
            group: None,
            node,
            values: Vec::new(),
            partitions: Vec::new(),
        }
    }
}

impl Severity {
    fn of(detail: &EventDetail) -> Self {
        match detail {
            EventDetail::Broker(_, BrokerState::Active) | EventDetail::QuorumRegained { .. } => Self::Recovery,
            EventDetail::Broker(_, state) if state.is_fenced() => Self::Harm,
            EventDetail::Broker(..) | EventDetail::Admin(_) => Self::Routine,
            EventDetail::NewController { .. } => Self::Notable,
            EventDetail::Partitions { event, .. } => match event {
                PartitionEvent::LeftIsr(..) => Self::Warning,
                PartitionEvent::JoinedIsr(..) | PartitionEvent::ReassignmentEnded => Self::Recovery,
                PartitionEvent::Elected(_, PartitionChangeCause::UncleanElection)
                | PartitionEvent::LostLeader(_)
                | PartitionEvent::Truncated(_) => Self::Harm,
                PartitionEvent::Elected(..) => Self::Notable,
            },
        }
    }
}
