//! The timelines of all nodes as one. Each knows only its own truncations, and nothing from before its start.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_controller::timeline::{Entry, Event};
use floodmark_metadata::is_internal_topic;
use floodmark_security::{Caller, Operation, Resource};
use floodmark_wire::{LeaderEpoch, Offset};
use serde::{Deserialize, Serialize};

use crate::questions::Question;
use crate::{Inspector, Sight};

/// The entries of brokers and controllers are in every scope.
#[derive(Clone, Serialize, Deserialize)]
pub enum Scope {
    Cluster,
    Partition(String, i32),
}

/// One event, and those like it that the same change brought to other partitions.
#[derive(Clone, Serialize, Deserialize)]
pub struct Line {
    pub at_ms: i64,
    pub event: Event,
    pub partition: Option<(Arc<str>, i32)>,
    pub others: usize,
    /// Whether there may have been still more, which are forgotten.
    pub is_cut_short: bool,
    version: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recall {
    caller: Caller,
    scope: Scope,
    most: usize,
}

impl Line {
    /// The same for the lines that are to be shown as one, whichever node they are from.
    fn likeness(&self) -> (u64, Event) {
        match self.event {
            Event::Controller { .. } => (0, self.event),
            Event::Elected(id, _, cause) => (self.version, Event::Elected(id, LeaderEpoch(0), cause)),
            Event::Truncated { broker, .. } => {
                (self.version, Event::Truncated { broker, from: Offset(0), to: Offset(0) })
            }
            event => (self.version, event),
        }
    }

    /// The least stands for its like.
    fn rank(&self) -> Option<(bool, &str, i32)> {
        self.partition.as_ref().map(|(topic, index)| (is_internal_topic(topic), &**topic, *index))
    }
}

impl Question for Recall {
    type Answer = Vec<Line>;

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Vec<Line>> {
        let Self { caller, scope, most } = self;
        Some(inspector.sight(caller).walk(move |sight| sight.own_lines(&scope, most)).await)
    }
}

impl Sight {
    /// Newest first.
    pub async fn timeline(&self, scope: Scope, most: usize) -> Vec<Line> {
        let answers = self.inspector.ask_all(Recall { caller: self.caller.clone(), scope, most }).await;
        let agree = |kept: &mut Line, other: Line| {
            let (at_ms, version) = (kept.at_ms.min(other.at_ms), kept.version.min(other.version));
            let fuller = if other.others > kept.others { other } else { kept.clone() };
            *kept = Line { at_ms, version, ..fuller };
        };
        merge(answers.into_iter().filter_map(|(_, lines)| lines).flatten(), most, agree)
    }

    fn own_lines(&self, scope: &Scope, most: usize) -> Vec<Line> {
        let (entries, forgotten_through) = self.inspector.control.timeline.entries();
        let line = |Entry { at_ms, version, partition, event }| {
            let partition = match partition {
                Some(id) => Some((self.image.topic(id.topic).filter(|topic| self.sees(topic))?.name.clone(), id.index)),
                None => None,
            };
            let is_cut_short = match (scope, &partition) {
                (Scope::Partition(name, index), Some(own)) if (&*own.0, own.1) != (name, *index) => return None,
                (Scope::Cluster, Some(_)) => version <= forgotten_through,
                _ => false,
            };
            Some(Line { at_ms, event, partition, others: 0, is_cut_short, version })
        };
        let add = |kept: &mut Line, other: Line| {
            let others = kept.others + 1;
            if other.rank() < kept.rank() {
                *kept = other;
            }
            kept.others = others;
        };
        let sees_quorum = self.may(Operation::Describe, Resource::Cluster);
        let is_seen = |entry: &Entry| sees_quorum || !matches!(entry.event, Event::Controller { .. });
        merge(entries.into_iter().filter(is_seen).filter_map(line), most, add)
    }
}

fn merge(lines: impl Iterator<Item = Line>, most: usize, combine: impl Fn(&mut Line, Line)) -> Vec<Line> {
    let mut unlike = BTreeMap::new();
    for line in lines {
        match unlike.get_mut(&line.likeness()) {
            Some(kept) => combine(kept, line),
            None => drop(unlike.insert(line.likeness(), line)),
        }
    }
    let mut lines = Vec::from_iter(unlike.into_values());
    lines.sort_by_key(|line| std::cmp::Reverse((line.version, line.event)));
    lines.truncate(most);
    lines
}
