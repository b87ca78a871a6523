//! Merges the timelines of all nodes into one. No single node has all the events: each knows only its own truncations,
//! and nothing from before it started.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_controller::timeline::{TimelineEntry, TimelineEvent};
use floodmark_metadata::is_internal_topic;
use floodmark_security::{Caller, Operation, Resource};
use floodmark_wire::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

/// Which partitions' events a timeline shows. The events of brokers and controllers are in every scope.
#[derive(Clone, Serialize, Deserialize)]
pub enum TimelineScope {
    Cluster,
    /// One partition, by topic name and index.
    Partition(String, i32),
}

/// One row of a timeline: an event, which also stands for like events that the same metadata change caused in other
/// partitions.
#[derive(Clone, Serialize, Deserialize)]
pub struct TimelineRow {
    pub at_ms: i64,
    pub event: TimelineEvent,
    /// The topic name and index of the partition, unless the event is about a broker or the controller.
    pub partition: Option<(Arc<str>, i32)>,
    /// How many other partitions had a like event.
    pub others: usize,
    /// Whether `others` may be too low, because the node has evicted some events of that change.
    pub is_cut_short: bool,
    /// The metadata version at which the event happened.
    version: u64,
}

/// Asks a node for the newest rows of its own timeline.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TimelineRequest {
    caller: Caller,
    scope: TimelineScope,
    max_rows: usize,
}

impl TimelineRow {
    /// A key that is equal for the rows that are shown as one, whichever node or partition they are from.
    fn merge_key(&self) -> (u64, TimelineEvent) {
        match self.event {
            // Nodes notice a new controller at different metadata versions.
            TimelineEvent::Controller { .. } => (0, self.event),
            TimelineEvent::Elected(id, _, cause) => (self.version, TimelineEvent::Elected(id, LeaderEpoch(0), cause)),
            TimelineEvent::Truncated { broker, .. } => {
                (self.version, TimelineEvent::Truncated { broker, from: Offset(0), to: Offset(0) })
            }
            event => (self.version, event),
        }
    }

    /// Among rows that are merged, the one with the lowest rank names the partition. User topics go before internal
    /// ones.
    fn representative_rank(&self) -> Option<(bool, &str, i32)> {
        self.partition.as_ref().map(|(topic, index)| (is_internal_topic(topic), &**topic, *index))
    }
}

impl InspectionRequest for TimelineRequest {
    type Response = Vec<TimelineRow>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Vec<TimelineRow>> {
        let Self { caller, scope, max_rows } = self;
        Some(
            inspector
                .authorized_view(caller)
                .run_blocking(move |view| view.local_timeline_rows(&scope, max_rows))
                .await,
        )
    }
}

impl AuthorizedView {
    /// The newest `max_rows` rows of the merged timeline, newest first.
    pub async fn timeline(&self, scope: TimelineScope, max_rows: usize) -> Vec<TimelineRow> {
        let responses =
            self.inspector.request_from_all(TimelineRequest { caller: self.caller.clone(), scope, max_rows }).await;
        // When several nodes report the same event, keep the earliest time and the most complete count.
        let combine_reports = |kept: &mut TimelineRow, other: TimelineRow| {
            let at_ms = kept.at_ms.min(other.at_ms);
            let version = kept.version.min(other.version);
            let fuller = if other.others > kept.others { other } else { kept.clone() };
            *kept = TimelineRow { at_ms, version, ..fuller };
        };
        merge_rows(responses.into_iter().filter_map(|(_, rows)| rows).flatten(), max_rows, combine_reports)
    }

    /// This node's own rows, without the events that the caller may not see.
    fn local_timeline_rows(&self, scope: &TimelineScope, max_rows: usize) -> Vec<TimelineRow> {
        let (entries, evicted_through_version) = self.inspector.control.timeline.entries();
        let to_row = |TimelineEntry { at_ms, version, partition, event }| {
            let partition = match partition {
                Some(id) => {
                    let topic = self.image.topic(id.topic).filter(|topic| self.may_describe_topic(topic))?;
                    Some((topic.name.clone(), id.index))
                }
                None => None,
            };
            let is_cut_short = match (scope, &partition) {
                (TimelineScope::Partition(name, index), Some(partition))
                    if (&*partition.0, partition.1) != (name, *index) =>
                {
                    return None;
                }
                (TimelineScope::Cluster, Some(_)) => version <= evicted_through_version,
                _ => false,
            };
            Some(TimelineRow { at_ms, event, partition, others: 0, is_cut_short, version })
        };
        let add_partition = |kept: &mut TimelineRow, other: TimelineRow| {
            let others = kept.others + 1;
            if other.representative_rank() < kept.representative_rank() {
                *kept = other;
            }
            kept.others = others;
        };
        let may_see_quorum = self.is_allowed(Operation::Describe, Resource::Cluster);
        let is_visible =
            |entry: &TimelineEntry| may_see_quorum || !matches!(entry.event, TimelineEvent::Controller { .. });
        merge_rows(entries.into_iter().filter(is_visible).filter_map(to_row), max_rows, add_partition)
    }
}

/// Combines the rows that have the same merge key, and returns the newest `max_rows` of the result.
fn merge_rows(
    rows: impl Iterator<Item = TimelineRow>,
    max_rows: usize,
    combine: impl Fn(&mut TimelineRow, TimelineRow),
) -> Vec<TimelineRow> {
    let mut rows_by_key = BTreeMap::new();
    for row in rows {
        match rows_by_key.get_mut(&row.merge_key()) {
            Some(kept) => combine(kept, row),
            None => {
                rows_by_key.insert(row.merge_key(), row);
            }
        }
    }
    let mut rows = Vec::from_iter(rows_by_key.into_values());
    rows.sort_by_key(|row| std::cmp::Reverse((row.version, row.event)));
    rows.truncate(max_rows);
    rows
}
