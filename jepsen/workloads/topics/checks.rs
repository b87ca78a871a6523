//! The replies to the changes of a topic, and all that the nodes show of it, must fit one history.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{TopicChange, TopicChangeAttempt, TopicShown, TopicsShownAtEnd};
use crate::Node;
use crate::checker::{Anomaly, AnomalyCause, Findings, MINORITY_ACKNOWLEDGEMENT, ParsedHistory};
use crate::history::{HistoryEntry, LineNumber, OperationOutcome};

const MIN_CHANGES: usize = 5;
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

pub fn check(case: &ParsedHistory, findings: &mut Findings) -> Result<()> {
    let (changes, shown) = (case.history.entries::<TopicChangeAttempt>()?, case.history.entries::<TopicShown>()?);
    let ends = case.history.entries::<TopicsShownAtEnd>()?;
    let acknowledged: Vec<_> = changes.iter().filter(|changed| changed.outcome == OperationOutcome::Ok).collect();
    findings.require("acknowledged changes of topics", acknowledged.len(), MIN_CHANGES);
    findings.require_at_end("nodes that listed their topics at the end", ends.len(), case.setup.nodes);
    for (changed, via) in acknowledged.iter().filter_map(|changed| Some((changed, changed.via?))) {
        if let Some(blow) = case.isolations_during(via, changed.began_us, changed.at).next() {
            let text = format!("node {via} changed the topic {} without a quorum", changed.topic);
            findings.add(&MINORITY_ACKNOWLEDGEMENT, text, [changed.line, blow.line]);
        }
    }
    let names = (changes.iter().map(|changed| &changed.topic)).chain(shown.iter().map(|shown| &shown.topic));
    for name in BTreeSet::from_iter(names.chain(ends.iter().flat_map(|end| end.topics.keys()))) {
        let changes = Vec::from_iter(changes.iter().filter(|changed| changed.topic == *name));
        let shown = Vec::from_iter(shown.iter().filter(|shown| shown.topic == *name));
        check_changes(name, &changes, ends.first(), findings)?;
        check_agreement(name, &shown, findings);
        ends.first().inspect(|end| check_shown_states_were_requested(name, &changes, &shown, end, findings));
        if let Some(other) = ends.iter().find(|other| other.topics.get(name) != ends[0].topics.get(name)) {
            let text = format!("nodes {} and {} still differ on {name} at the end", ends[0].node, other.node);
            findings.add(&FORK, text, [ends[0].line, other.line]);
        }
    }
    Ok(())
}

/// How a topic might be: its number of partitions, and the changes, by place, that may yet take effect.
type PossibleState = (Option<usize>, BTreeSet<usize>);

impl TopicChange {
    /// `None` if it would be refused.
    fn apply(self, partitions: Option<usize>) -> Option<Option<usize>> {
        match (self, partitions) {
            (Self::Create(count), None) => Some(Some(count)),
            (Self::Grow(count), Some(before)) if before < count => Some(Some(count)),
            (Self::Delete, Some(_)) => Some(None),
            _ => None,
        }
    }
}

fn check_changes(
    name: &str,
    changes: &[&HistoryEntry<TopicChangeAttempt>],
    end: Option<&HistoryEntry<TopicsShownAtEnd>>,
    findings: &mut Findings,
) -> Result<()> {
    let unknown = changes.iter().filter(|changed| changed.outcome == OperationOutcome::Unknown).count();
    anyhow::ensure!(
        unknown <= MAX_UNKNOWN_OUTCOMES,
        "{unknown} changes of {name} have no known outcome, which are too many to put in order"
    );
    let mut possible = BTreeSet::from([(None, BTreeSet::new())]);
    for (place, changed) in changes.iter().enumerate() {
        let step = |(partitions, mut pending): PossibleState| match changed.outcome {
            OperationOutcome::Ok => Some((changed.change.apply(partitions)?, pending)),
            OperationOutcome::Failed => Some((partitions, pending)),
            OperationOutcome::Unknown => pending.insert(place).then_some((partitions, pending)),
        };
        possible = with_late_effects(possible.into_iter().filter_map(step).collect(), changes);
        possible.retain(|(partitions, _)| changed.exists.is_none_or(|exists| exists == partitions.is_some()));
        if possible.is_empty() {
            let text = format!("the reply to {:?} of {name} contradicts those before it", changed.change);
            findings.add(&LOST_CHANGE, text, changes[..=place].iter().map(|changed| changed.line));
            return Ok(());
        }
        possible = with_late_effects(possible, changes);
    }
    let Some(end) = end else { return Ok(()) };
    let found = end.topics.get(name).map(|state| state.replicas.len());
    if possible.iter().all(|(partitions, _)| *partitions != found) {
        let text =
            found.map_or(format!("{name} is gone at the end"), |count| format!("{name} ends with {count} partitions"));
        findings.add(&LOST_CHANGE, text, changes.iter().map(|changed| changed.line).chain([end.line]));
    }
    Ok(())
}

fn with_late_effects(
    mut possible: BTreeSet<PossibleState>,
    changes: &[&HistoryEntry<TopicChangeAttempt>],
) -> BTreeSet<PossibleState> {
    let mut due = Vec::from_iter(possible.clone());
    while let Some((partitions, pending)) = due.pop() {
        let after =
            |place: &usize| Some((changes[*place].change.apply(partitions)?, &pending - &BTreeSet::from([*place])));
        due.extend(pending.iter().filter_map(after).filter(|next| possible.insert(next.clone())));
    }
    possible
}

/// Each node may lag and skip, but all must follow one history.
fn check_agreement(name: &str, shown: &[&HistoryEntry<TopicShown>], findings: &mut Findings) {
    let mut successions = BTreeMap::<(&str, &str), (Node, [LineNumber; 2])>::new();
    let states = || shown.iter().enumerate().filter_map(|(place, shown)| Some((place, shown, shown.state.as_ref()?)));
    for (place, later, new) in states() {
        for (earlier_place, earlier, old) in states().take_while(|(earlier, ..)| *earlier < place) {
            let (node, lines) = (later.node, [earlier.line, later.line]);
            let is_gone = |between: &&HistoryEntry<TopicShown>| {
                between.node == node && between.state.as_ref().is_none_or(|state| state.id != old.id)
            };
            if old.id == new.id && old.replicas.iter().zip(&new.replicas).any(|(old, new)| old != new) {
                findings.add(&FORK, format!("nodes {} and {node} gave {name} different replicas", earlier.node), lines);
            } else if earlier.node != node {
                continue;
            } else if old.id != new.id {
                successions.insert((&old.id, &new.id), (node, lines));
            } else if old.replicas.len() > new.replicas.len() || shown[earlier_place..place].iter().any(is_gone) {
                findings.add(&REGRESSION, format!("node {node} went back to an earlier state of {name}"), lines);
            }
        }
    }
    for (&(first, second), (node, lines)) in successions.iter().filter(|((first, second), _)| first < second) {
        if let Some((other, more)) = successions.get(&(second, first)).filter(|(other, _)| other != node) {
            let text = format!("nodes {node} and {other} saw two topics named {name} in opposite orders");
            findings.add(&FORK, text, lines.iter().chain(more).copied());
        }
    }
}

/// What any node has shown is committed, so it must have been asked for, and can be undone only by a deletion.
fn check_shown_states_were_requested(
    name: &str,
    changes: &[&HistoryEntry<TopicChangeAttempt>],
    shown: &[&HistoryEntry<TopicShown>],
    end: &HistoryEntry<TopicsShownAtEnd>,
    findings: &mut Findings,
) {
    let attempts = |is_meant: fn(TopicChange) -> bool| {
        changes.iter().filter(|changed| changed.outcome != OperationOutcome::Failed && is_meant(changed.change)).count()
    };
    let mut lives = BTreeMap::new();
    lives.extend(shown.iter().filter_map(|shown| shown.state.as_ref().map(|state| (&state.id, shown.line))));
    let gone = lives.keys().filter(|id| end.topics.get(name).is_none_or(|last| last.id != ***id)).count();
    if lives.len() > attempts(|change| matches!(change, TopicChange::Create(_))) {
        findings.add(
            &LOST_CHANGE,
            format!("{name} was shown with more ids than it was ever created"),
            lives.into_values(),
        );
    } else if gone > attempts(|change| matches!(change, TopicChange::Delete)) {
        findings.add(
            &LOST_CHANGE,
            format!("{name} was shown, and is gone without a deletion"),
            lives.into_values().chain([end.line]),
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
