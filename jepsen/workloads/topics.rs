//! Topics that are created, grown, deleted and created again, of which every node must tell the same history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use rdkafka::error::RDKafkaErrorCode;
use serde::{Deserialize, Serialize};

use super::Workload;
use crate::Node;
use crate::checker::{Anomaly, Case, Cause, Findings, MINORITY_ACKNOWLEDGEMENT};
use crate::clients::admin::Admin;
use crate::clients::socket::{Socket, text};
use crate::history::{Entry, Event, Line, Micros, Outcome};
use crate::run::{Run, wait_until};
use crate::watch::TopicView;

pub const WORKLOAD: Workload = Workload { name: "topics", topics: &[], start, finish, check };
const PREFIX: &str = "passing.";
/// What happens to each name. Few steps, since any that timed out may still take effect, in any order.
const STEPS: [Change; 6] =
    [Change::Create(1), Change::Grow(2), Change::Delete, Change::Create(3), Change::Grow(4), Change::Delete];
const INTERVAL: Duration = Duration::from_millis(250);
const FEWEST_CHANGES: usize = 5;
const MOST_UNKNOWN: usize = 12;

const LOST_CHANGE: Anomaly = Anomaly {
    name: "lost-topic-change",
    meaning: "No order of the changes to a topic explains the replies to them and its state at the end.",
    cause: Cause::Bug,
};
const FORK: Anomaly = Anomaly {
    name: "metadata-fork",
    meaning: "Two nodes have shown histories of a topic that cannot both be true.",
    cause: Cause::Bug,
};
const REGRESSION: Anomaly = Anomaly {
    name: "metadata-regression",
    meaning: "One node showed a topic with fewer partitions than before, or again after it was gone.",
    cause: Cause::Bug,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Change {
    /// With this many partitions.
    Create(usize),
    /// To this many.
    Grow(usize),
    Delete,
}

/// The changes to one name are asked for one after another.
#[derive(Serialize, Deserialize)]
struct Changed {
    topic: String,
    change: Change,
    began_us: Micros,
    outcome: Outcome,
    /// Whether the topic exists, if a refusal says so.
    #[serde(skip_serializing_if = "Option::is_none")]
    exists: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    via: Option<Node>,
}

impl Event for Changed {
    const KIND: &str = "topic-change";
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct State {
    id: String,
    /// For each partition.
    replicas: Vec<Vec<Node>>,
}

/// A node shows a topic differently from before.
#[derive(Serialize, Deserialize)]
struct Shown {
    node: Node,
    topic: String,
    state: Option<State>,
}

impl Event for Shown {
    const KIND: &str = "topic-shown";
}

#[derive(Serialize, Deserialize)]
struct ShownAtEnd {
    node: Node,
    topics: BTreeMap<String, State>,
}

impl Event for ShownAtEnd {
    const KIND: &str = "topics-at-end";
}

fn start(run: &Arc<Run>) {
    run.spawn_client(|run| administer(run));
    run.spawn_client(|run| {
        tempt_minorities(run);
        Ok(())
    });
    run.spawn_client(|run| {
        record_what_is_shown(run);
        Ok(())
    });
}

fn administer(run: &Run) -> Result<()> {
    let admin = Admin::new(run)?;
    // Every fourth topic stays, and must still be there at the end.
    let steps = (0..).flat_map(|number| {
        STEPS[..STEPS.len() - usize::from(number % 4 == 0)].iter().map(move |change| (number, *change))
    });
    for (number, change) in steps.take_while(|_| run.is_under_load()) {
        let (topic, began_us) = (format!("{PREFIX}{number}"), run.history.now());
        let result = match change {
            Change::Create(partitions) => admin.create(&topic, partitions as i32, &[]),
            Change::Grow(partitions) => admin.grow(&topic, partitions as i32),
            Change::Delete => admin.delete(&topic),
        };
        let exists = match result {
            Err(RDKafkaErrorCode::TopicAlreadyExists) => Some(true),
            Err(RDKafkaErrorCode::UnknownTopicOrPartition) => Some(false),
            _ => None,
        };
        // Even those two may answer a broker's second try at forwarding a change that its first try made.
        let (outcome, error) =
            result.map_or_else(|code| (Outcome::Unknown, Some(code.to_string())), |()| (Outcome::Ok, None));
        run.history.record(&Changed { topic, change, began_us, outcome, exists, error, via: None });
        sleep(INTERVAL);
    }
    Ok(())
}

fn tempt_minorities(run: &Run) {
    while run.is_under_load() {
        let minority = run.board.lock().minority.clone();
        if let Some(node) = fastrand::choice(minority) {
            let (topic, began_us) = (format!("{PREFIX}minority.{}", run.next_value()), run.history.now());
            let new =
                CreatableTopic::default().with_name(text(&topic)).with_num_partitions(1).with_replication_factor(-1);
            let request = CreateTopicsRequest::default().with_topics(vec![new]).with_timeout_ms(1000);
            let answers = Socket::to(run, node).call(&request, 7).unwrap_or_default().topics;
            let is_created = answers.first().is_some_and(|answer| answer.error_code == 0);
            let (change, outcome) = (Change::Create(1), if is_created { Outcome::Ok } else { Outcome::Unknown });
            run.history.record(&Changed {
                topic,
                change,
                began_us,
                outcome,
                exists: None,
                error: None,
                via: Some(node),
            });
        }
        sleep(INTERVAL);
    }
}

fn record_what_is_shown(run: &Run) {
    let mut last = BTreeMap::<Node, BTreeMap<String, State>>::new();
    while run.is_under_load() {
        for (node, new) in shown_since(run, 0) {
            let old = last.insert(node, new.clone()).unwrap_or_default();
            for topic in BTreeSet::from_iter(old.keys().chain(new.keys()))
                .into_iter()
                .filter(|topic| old.get(*topic) != new.get(*topic))
            {
                run.history.record(&Shown { node, topic: topic.clone(), state: new.get(topic).cloned() });
            }
        }
        sleep(Duration::from_millis(50));
    }
}

fn shown_since(run: &Run, since: Micros) -> BTreeMap<Node, BTreeMap<String, State>> {
    let state = |(name, topic): (&String, &TopicView)| {
        let replicas = topic.partitions.iter().map(|partition| partition.replicas.clone()).collect();
        name.starts_with(PREFIX).then(|| (name.clone(), State { id: topic.id.clone(), replicas }))
    };
    let board = run.board.lock();
    let views = board.views.iter().filter(|(_, view)| view.asked >= since);
    views.map(|(node, view)| (*node, view.topics.iter().filter_map(state).collect())).collect()
}

fn finish(run: &Run) -> Result<()> {
    let (since, mut shown) = (run.history.now(), BTreeMap::new());
    wait_until(run.setup.patience(), || {
        shown = shown_since(run, since);
        shown.len() == run.setup.nodes && shown.values().all(|topics| Some(topics) == shown.values().next())
    });
    shown.into_iter().for_each(|(node, topics)| run.history.record(&ShownAtEnd { node, topics }));
    Ok(())
}

fn check(case: &Case, findings: &mut Findings) -> Result<()> {
    let (changes, shown) = (case.history.of::<Changed>()?, case.history.of::<Shown>()?);
    let ends = case.history.of::<ShownAtEnd>()?;
    let acknowledged: Vec<_> = changes.iter().filter(|changed| changed.outcome == Outcome::Ok).collect();
    findings.require("acknowledged changes of topics", acknowledged.len(), FEWEST_CHANGES);
    findings.require("nodes that listed their topics at the end", ends.len(), case.setup.nodes);
    for (changed, via) in acknowledged.iter().filter_map(|changed| Some((changed, changed.via?))) {
        if let Some(blow) = case.cuts_around(via, changed.began_us, changed.at).next() {
            let text = format!("node {via} changed the topic {} without a quorum", changed.topic);
            findings.add(&MINORITY_ACKNOWLEDGEMENT, text, [changed.line, blow.line]);
        }
    }
    let names = (changes.iter().map(|changed| &changed.topic)).chain(shown.iter().map(|shown| &shown.topic));
    for name in BTreeSet::from_iter(names.chain(ends.iter().flat_map(|end| end.topics.keys()))) {
        check_changes(
            name,
            &Vec::from_iter(changes.iter().filter(|changed| changed.topic == *name)),
            ends.first(),
            findings,
        )?;
        check_agreement(name, &Vec::from_iter(shown.iter().filter(|shown| shown.topic == *name)), findings);
        if let Some(other) = ends.iter().find(|other| other.topics.get(name) != ends[0].topics.get(name)) {
            let text = format!("nodes {} and {} still differ on {name} at the end", ends[0].node, other.node);
            findings.add(&FORK, text, [ends[0].line, other.line]);
        }
    }
    Ok(())
}

/// How a topic might be: its number of partitions, and the changes, by place, that may yet take effect.
type Possibility = (Option<usize>, BTreeSet<usize>);

impl Change {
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
    changes: &[&Entry<Changed>],
    end: Option<&Entry<ShownAtEnd>>,
    findings: &mut Findings,
) -> Result<()> {
    let unknown = changes.iter().filter(|changed| changed.outcome == Outcome::Unknown).count();
    anyhow::ensure!(
        unknown <= MOST_UNKNOWN,
        "{unknown} changes of {name} have no known outcome, which are too many to put in order"
    );
    let mut possible = BTreeSet::from([(None, BTreeSet::new())]);
    for (place, changed) in changes.iter().enumerate() {
        let step = |(partitions, mut pending): Possibility| match changed.outcome {
            Outcome::Ok => Some((changed.change.apply(partitions)?, pending)),
            Outcome::Failed => Some((partitions, pending)),
            Outcome::Unknown => pending.insert(place).then_some((partitions, pending)),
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

fn with_late_effects(mut possible: BTreeSet<Possibility>, changes: &[&Entry<Changed>]) -> BTreeSet<Possibility> {
    let mut due = Vec::from_iter(possible.clone());
    while let Some((partitions, pending)) = due.pop() {
        let after =
            |place: &usize| Some((changes[*place].change.apply(partitions)?, &pending - &BTreeSet::from([*place])));
        due.extend(pending.iter().filter_map(after).filter(|next| possible.insert(next.clone())));
    }
    possible
}

/// Each node may lag and skip, but all must follow one history.
fn check_agreement(name: &str, shown: &[&Entry<Shown>], findings: &mut Findings) {
    let mut successions = BTreeMap::<(&str, &str), (Node, [Line; 2])>::new();
    let states = || shown.iter().enumerate().filter_map(|(place, shown)| Some((place, shown, shown.state.as_ref()?)));
    for (place, later, new) in states() {
        for (earlier_place, earlier, old) in states().take_while(|(earlier, ..)| *earlier < place) {
            let (node, lines) = (later.node, [earlier.line, later.line]);
            let is_gone = |between: &&Entry<Shown>| {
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
