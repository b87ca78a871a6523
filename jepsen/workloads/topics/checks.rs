//! The checks of the `topics` workload: the responses to the changes of a topic, and all that the nodes showed of it,
//! must fit one history.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{TopicChange, TopicChangeAttempt, TopicShown, TopicsShownAtEnd};
use crate::Node;
use crate::checker::{Anomaly, AnomalyCause, Findings, MINORITY_ACKNOWLEDGEMENT, ParsedHistory};
use crate::history::{HistoryEntry, LineNumber, OperationOutcome};

const MIN_CHANGES: usize = 5;
/// The most changes of one topic with an unknown outcome. The search for an order is exponential in their number.
const MAX_UNKNOWN_OUTCOMES: usize = 12;

const LOST_CHANGE: Anomaly = Anomaly {
    name: "lost-topic-change",
    meaning: "No order of the changes to a topic explains the replies to them and its state at the end.",
    cause: AnomalyCause::Bug,
};
const FORK: Anomaly = Anomaly {
    name: "metadata-fork",
    meaning: "Two nodes have shown histories of a topic that cannot both be true.",
    cause: AnomalyCause::Bug,
};
const REGRESSION: Anomaly = Anomaly {
    name: "metadata-regression",
    meaning: "One node showed a topic with fewer partitions than before, or again after it was gone.",
    cause: AnomalyCause::Bug,
};

pub fn check(parsed: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let changes = parsed.history.entries::<TopicChangeAttempt>()?;
    let shown = parsed.history.entries::<TopicShown>()?;
    let ends = parsed.history.entries::<TopicsShownAtEnd>()?;
    let acknowledged: Vec<_> = changes.iter().filter(|attempt| attempt.outcome == OperationOutcome::Ok).collect();
    findings.require("acknowledged changes of topics", acknowledged.len(), MIN_CHANGES);
    findings.require_at_end("nodes that listed their topics at the end", ends.len(), parsed.setup.nodes);
    for (attempt, via) in acknowledged.iter().filter_map(|attempt| Some((attempt, attempt.via?))) {
        if let Some(injected) = parsed.isolations_during(via, attempt.began_us, attempt.at).next() {
            let text = format!("node {via} changed the topic {} without a quorum", attempt.topic);
            findings.add(&MINORITY_ACKNOWLEDGEMENT, text, [attempt.line, injected.line]);
        }
    }
    let names = (changes.iter().map(|attempt| &attempt.topic)).chain(shown.iter().map(|shown| &shown.topic));
    for name in BTreeSet::from_iter(names.chain(ends.iter().flat_map(|end| end.topics.keys()))) {
        let changes = Vec::from_iter(changes.iter().filter(|attempt| attempt.topic == *name));
        let shown = Vec::from_iter(shown.iter().filter(|shown| shown.topic == *name));
        check_changes(name, &changes, ends.first(), findings)?;
        check_agreement(name, &shown, findings);
        if let Some(end) = ends.first() {
            check_shown_states_were_requested(name, &changes, &shown, end, findings);
        }
        if let Some(other) = ends.iter().find(|other| other.topics.get(name) != ends[0].topics.get(name)) {
            let text = format!("nodes {} and {} still differ on {name} at the end", ends[0].node, other.node);
            findings.add(&FORK, text, [ends[0].line, other.line]);
        }
    }
    Ok(())
}

/// A state that a topic might be in: its partition count (`None` if it does not exist), and the indexes of the changes
/// of unknown outcome that may still take effect.
type PossibleState = (Option<usize>, BTreeSet<usize>);

impl TopicChange {
    /// Returns the partition count after this change, which is `Some(None)` after a deletion. Returns `None` if the
    /// broker would refuse the change.
    fn apply(self, partitions: Option<usize>) -> Option<Option<usize>> {
        match (self, partitions) {
            (Self::Create(count), None) => Some(Some(count)),
            (Self::Grow(count), Some(before)) if before < count => Some(Some(count)),
            (Self::Delete, Some(_)) => Some(None),
            _ => None,
        }
    }
}

/// Replays the changes of one topic, tracking every state that it might be in. It is an anomaly if no state is left, or
/// if none matches the topic at the `end`.
fn check_changes(
    name: &str,
    changes: &[&HistoryEntry<TopicChangeAttempt>],
    end: Option<&HistoryEntry<TopicsShownAtEnd>>,
    findings: &mut Findings,
) -> Result<()> {
    let unknown = changes.iter().filter(|attempt| attempt.outcome == OperationOutcome::Unknown).count();
    anyhow::ensure!(
        unknown <= MAX_UNKNOWN_OUTCOMES,
        "{unknown} changes of {name} have no known outcome, which are too many to put in order"
    );
    let mut possible = BTreeSet::from([(None, BTreeSet::new())]);
    for (index, attempt) in changes.iter().enumerate() {
        let step = |(partitions, mut pending): PossibleState| match attempt.outcome {
            OperationOutcome::Ok => Some((attempt.change.apply(partitions)?, pending)),
            OperationOutcome::Failed => Some((partitions, pending)),
            OperationOutcome::Unknown => {
                pending.insert(index);
                Some((partitions, pending))
            }
        };
        possible = with_late_effects(possible.into_iter().filter_map(step).collect(), changes);
        possible.retain(|(partitions, _)| attempt.exists.is_none_or(|exists| exists == partitions.is_some()));
        if possible.is_empty() {
            let text = format!("the reply to {:?} of {name} contradicts those before it", attempt.change);
            findings.add(&LOST_CHANGE, text, changes[..=index].iter().map(|attempt| attempt.line));
            return Ok(());
        }
        possible = with_late_effects(possible, changes);
    }
    let Some(end) = end else { return Ok(()) };
    let found = end.topics.get(name).map(|state| state.replicas.len());
    if possible.iter().all(|(partitions, _)| *partitions != found) {
        let text =
            found.map_or(format!("{name} is gone at the end"), |count| format!("{name} ends with {count} partitions"));
        findings.add(&LOST_CHANGE, text, changes.iter().map(|attempt| attempt.line).chain([end.line]));
    }
    Ok(())
}

/// Adds every state that can be reached from `possible` when pending changes take effect, in any order.
fn with_late_effects(
    mut possible: BTreeSet<PossibleState>,
    changes: &[&HistoryEntry<TopicChangeAttempt>],
) -> BTreeSet<PossibleState> {
    let mut unexplored = Vec::from_iter(possible.clone());
    while let Some((partitions, pending)) = unexplored.pop() {
        for &index in &pending {
            let Some(partitions_after) = changes[index].change.apply(partitions) else { continue };
            let next = (partitions_after, &pending - &BTreeSet::from([index]));
            if possible.insert(next.clone()) {
                unexplored.push(next);
            }
        }
    }
    possible
}

/// Compares what the nodes showed of one topic. A node may lag and skip states, but all must follow one history.
fn check_agreement(name: &str, shown: &[&HistoryEntry<TopicShown>], findings: &mut Findings) {
    // Pairs of topic ids that one node showed in this order under the same name, with the node and the evidence.
    let mut successions = BTreeMap::<(&str, &str), (Node, [LineNumber; 2])>::new();
    let states = || shown.iter().enumerate().filter_map(|(index, shown)| Some((index, shown, shown.state.as_ref()?)));
    for (index, later, new) in states() {
        for (earlier_index, earlier, old) in states().take_while(|(earlier, ..)| *earlier < index) {
            let node = later.node;
            let lines = [earlier.line, later.line];
            let is_gone = |between: &&HistoryEntry<TopicShown>| {
                between.node == node && between.state.as_ref().is_none_or(|state| state.id != old.id)
            };
            if old.id == new.id && old.replicas.iter().zip(&new.replicas).any(|(old, new)| old != new) {
                findings.add(&FORK, format!("nodes {} and {node} gave {name} different replicas", earlier.node), lines);
            } else if earlier.node != node {
                continue;
            } else if old.id != new.id {
                successions.insert((&old.id, &new.id), (node, lines));
            } else if old.replicas.len() > new.replicas.len() || shown[earlier_index..index].iter().any(is_gone) {
                findings.add(&REGRESSION, format!("node {node} went back to an earlier state of {name}"), lines);
            }
        }
    }
    for (&(first, second), (node, lines)) in successions.iter().filter(|((first, second), _)| first < second) {
        if let Some((other, other_lines)) = successions.get(&(second, first)).filter(|(other, _)| other != node) {
            let text = format!("nodes {node} and {other} saw two topics named {name} in opposite orders");
            findings.add(&FORK, text, lines.iter().chain(other_lines).copied());
        }
    }
}

/// Whatever a node has shown is committed. So each topic id needs a creation, each id that is gone at the `end` needs a
/// deletion, and no topic may have shrunk.
fn check_shown_states_were_requested(
    name: &str,
    changes: &[&HistoryEntry<TopicChangeAttempt>],
    shown: &[&HistoryEntry<TopicShown>],
    end: &HistoryEntry<TopicsShownAtEnd>,
    findings: &mut Findings,
) {
    let attempts = |is_counted: fn(TopicChange) -> bool| {
        changes
            .iter()
            .filter(|attempt| attempt.outcome != OperationOutcome::Failed && is_counted(attempt.change))
            .count()
    };
    let mut shown_ids = BTreeMap::new();
    for entry in shown {
        if let Some(state) = &entry.state {
            shown_ids.insert(&state.id, entry.line);
        }
    }
    let gone = shown_ids.keys().filter(|id| end.topics.get(name).is_none_or(|last| last.id != ***id)).count();
    if shown_ids.len() > attempts(|change| matches!(change, TopicChange::Create(_))) {
        findings.add(
            &LOST_CHANGE,
            format!("{name} was shown with more ids than it was ever created"),
            shown_ids.into_values(),
        );
    } else if gone > attempts(|change| matches!(change, TopicChange::Delete)) {
        findings.add(
            &LOST_CHANGE,
            format!("{name} was shown, and is gone without a deletion"),
            shown_ids.into_values().chain([end.line]),
        );
    }
    let has_shrunk = |shown: &&&HistoryEntry<TopicShown>| {
        let states = shown.state.as_ref().zip(end.topics.get(name));
        states.is_some_and(|(earlier, last)| earlier.id == last.id && earlier.replicas.len() > last.replicas.len())
    };
    if let Some(larger) = shown.iter().find(has_shrunk) {
        findings.add(
            &LOST_CHANGE,
            format!("{name} was shown with more partitions than it ends with"),
            [larger.line, end.line],
        );
    }
}
