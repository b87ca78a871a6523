//! The timelines of all nodes as one. Each knows only its own truncations, and nothing from before its start.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_controller::timeline::{TimelineEntry, TimelineEvent};
use floodmark_metadata::is_internal_topic;
use floodmark_security::{Caller, Operation, Resource};
use floodmark_wire::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

/// The entries of brokers and controllers are in every scope.
#[derive(Clone, Serialize, Deserialize)]
pub enum TimelineScope {
    Cluster,
    Partition(String, i32),
}

/// One event, and those like it that the same change brought to other partitions.
#[derive(Clone, Serialize, Deserialize)]
pub struct TimelineRow {
    pub at_ms: i64,
    pub event: TimelineEvent,
    pub partition: Option<(Arc<str>, i32)>,
    pub others: usize,
    /// Whether there may have been still more, which are forgotten.
    pub is_cut_short: bool,
    version: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TimelineRequest {
    caller: Caller,
    scope: TimelineScope,
    max_rows: usize,
}

impl TimelineRow {
    /// The same for the lines that are to be shown as one, whichever node they are from.
    fn merge_key(&self) -> (u64, TimelineEvent) {
        match self.event {
            TimelineEvent::Controller { .. } => (0, self.event),
            TimelineEvent::Elected(id, _, cause) => (self.version, TimelineEvent::Elected(id, LeaderEpoch(0), cause)),
            TimelineEvent::Truncated { broker, .. } => {
                (self.version, TimelineEvent::Truncated { broker, from: Offset(0), to: Offset(0) })
            }
            event => (self.version, event),
        }
    }

    /// The least stands for its like.
    fn representative_rank(&self) -> Option<(bool, &str, i32)> {
        self.partition.as_ref().map(|(topic, index)| (is_internal_topic(topic), &**topic, *index))
    }
}

impl InspectionRequest for TimelineRequest {
    type Response = Vec<TimelineRow>;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Vec<TimelineRow>> {
        let Self { caller, scope, max_rows: most } = self;
        Some(inspector.authorized_view(caller).run_blocking(move |sight| sight.local_timeline_rows(&scope, most)).await)
    }
}

impl AuthorizedView {
    /// Newest first.
    pub async fn timeline(&self, scope: TimelineScope, most: usize) -> Vec<TimelineRow> {
        let answers = self
            .inspector
            .request_from_all(TimelineRequest { caller: self.caller.clone(), scope, max_rows: most })
            .await;
        let agree = |kept: &mut TimelineRow, other: TimelineRow| {
            let (at_ms, version) = (kept.at_ms.min(other.at_ms), kept.version.min(other.version));
            let fuller = if other.others > kept.others { other } else { kept.clone() };
            *kept = TimelineRow { at_ms, version, ..fuller };
        };
        merge_rows(answers.into_iter().filter_map(|(_, lines)| lines).flatten(), most, agree)
    }

    fn local_timeline_rows(&self, scope: &TimelineScope, most: usize) -> Vec<TimelineRow> {
        let (entries, forgotten_through) = self.inspector.control.timeline.entries();
        let line = |TimelineEntry { at_ms, version, partition, event }| {
            let partition = match partition {
                Some(id) => Some((
                    self.image.topic(id.topic).filter(|topic| self.may_describe_topic(topic))?.name.clone(),
                    id.index,
                )),
                None => None,
            };
            let is_cut_short = match (scope, &partition) {
                (TimelineScope::Partition(name, index), Some(own)) if (&*own.0, own.1) != (name, *index) => {
                    return None;
                }
                (TimelineScope::Cluster, Some(_)) => version <= forgotten_through,
                _ => false,
            };
            Some(TimelineRow { at_ms, event, partition, others: 0, is_cut_short, version })
        };
        let add = |kept: &mut TimelineRow, other: TimelineRow| {
            let others = kept.others + 1;
            if other.representative_rank() < kept.representative_rank() {
                *kept = other;
            }
            kept.others = others;
        };
        let sees_quorum = self.is_allowed(Operation::Describe, Resource::Cluster);
        let is_seen = |entry: &TimelineEntry| sees_quorum || !matches!(entry.event, TimelineEvent::Controller { .. });
        merge_rows(entries.into_iter().filter(is_seen).filter_map(line), most, add)
    }
}

fn merge_rows(
    lines: impl Iterator<Item = TimelineRow>,
    most: usize,
    combine: impl Fn(&mut TimelineRow, TimelineRow),
) -> Vec<TimelineRow> {
    let mut unlike = BTreeMap::new();
    for line in lines {
        match unlike.get_mut(&line.merge_key()) {
            Some(kept) => combine(kept, line),
            None => drop(unlike.insert(line.merge_key(), line)),
        }
    }
    let mut lines = Vec::from_iter(unlike.into_values());
    lines.sort_by_key(|line| std::cmp::Reverse((line.version, line.event)));
    lines.truncate(most);
    lines
}
