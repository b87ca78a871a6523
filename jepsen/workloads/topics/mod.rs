//! The `topics` workload: topics are created, grown, deleted and created again, and every node must show the same
//! history of them.

mod checks;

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
use crate::clients::admin::Admin;
use crate::clients::socket::{NodeSocket, protocol_string};
use crate::history::{HistoryEvent, Micros, OperationOutcome};
use crate::observer::{CONTROLLER, ObservedTopic};
use crate::run::{Run, wait_until};

pub const WORKLOAD: Workload =
    Workload { name: "topics", topics: &[], start, settle: |_| (), finish, check: checks::check };
const PREFIX: &str = "passing.";
/// The changes that are made to each topic name. There are few, since the checker must allow for any that timed out to
/// take effect later, in any order.
const STEPS: [TopicChange; 6] = [
    TopicChange::Create(1),
    TopicChange::Grow(2),
    TopicChange::Delete,
    TopicChange::Create(3),
    TopicChange::Grow(4),
    TopicChange::Delete,
];
const INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum TopicChange {
    /// Creates the topic with this many partitions.
    Create(usize),
    /// Grows the topic to this many partitions.
    Grow(usize),
    Delete,
}

/// A request to change a topic, with its outcome. The requests for one name never overlap.
#[derive(Serialize, Deserialize)]
struct TopicChangeAttempt {
    topic: String,
    change: TopicChange,
    began_us: Micros,
    outcome: OperationOutcome,
    /// Whether the topic exists, if the error code says so.
    #[serde(skip_serializing_if = "Option::is_none")]
    exists: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// The node that the request was sent to, if it went to that node alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    via: Option<Node>,
}

impl HistoryEvent for TopicChangeAttempt {
    const KIND: &str = "topic-change";
}

/// A topic as a Metadata response shows it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct TopicState {
    id: String,
    /// The replicas of each partition.
    replicas: Vec<Vec<Node>>,
}

/// Recorded when a node's Metadata response shows a topic differently from its previous one.
#[derive(Serialize, Deserialize)]
struct TopicShown {
    node: Node,
    topic: String,
    /// `None` if the topic is gone.
    state: Option<TopicState>,
}

impl HistoryEvent for TopicShown {
    const KIND: &str = "topic-shown";
}

/// All of this workload's topics that one node shows at the end of the run.
#[derive(Serialize, Deserialize)]
struct TopicsShownAtEnd {
    node: Node,
    topics: BTreeMap<String, TopicState>,
}

impl HistoryEvent for TopicsShownAtEnd {
    const KIND: &str = "topics-at-end";
}

fn start(run: &Arc<Run>) {
    run.spawn_client("topic-changer", |run| change_topics(run));
    run.spawn_client("minority-creator", |run| {
        create_topics_on_isolated_nodes(run);
        Ok(())
    });
    run.spawn_client("topic-watcher", |run| {
        record_what_is_shown(run);
        Ok(())
    });
}

fn change_topics(run: &Run) -> Result<()> {
    let admin = Admin::new(run)?;
    // Every fourth topic stays, and must still be there at the end.
    let steps = (0..).flat_map(|number| {
        STEPS[..STEPS.len() - usize::from(number % 4 == 0)].iter().map(move |change| (number, *change))
    });
    for (number, change) in steps.take_while(|_| run.is_under_load()) {
        let topic = format!("{PREFIX}{number}");
        let began_us = run.history.now();
        let key = run.next_value();
        let outcome = OperationOutcome::Unknown;
        let attempt = TopicChangeAttempt {
            topic: topic.clone(),
            change,
            began_us,
            outcome,
            exists: None,
            error: None,
            via: None,
        };
        run.history.begin(key, &attempt);
        let result = match change {
            TopicChange::Create(partitions) => admin.create(&topic, partitions as i32, &[]),
            TopicChange::Grow(partitions) => admin.grow(&topic, partitions as i32),
            TopicChange::Delete => admin.delete(&topic),
        };
        let exists = match result {
            Err(RDKafkaErrorCode::TopicAlreadyExists) => Some(true),
            Err(RDKafkaErrorCode::UnknownTopicOrPartition) => Some(false),
            _ => None,
        };
        // No error proves that the change failed. A broker that retries forwarding a change can get even the two errors
        // above, because its first attempt has made the change.
        let (outcome, error) = match result {
            Ok(()) => (OperationOutcome::Ok, None),
            Err(code) => (OperationOutcome::Unknown, Some(code.to_string())),
        };
        run.history.end(key, &TopicChangeAttempt { outcome, exists, error, ..attempt });
        if outcome == OperationOutcome::Ok {
            run.observed.lock().record_acknowledgement(CONTROLLER, began_us);
        }
        sleep(INTERVAL);
    }
    Ok(())
}

/// Asks isolated nodes to create topics, which they must never acknowledge.
fn create_topics_on_isolated_nodes(run: &Run) {
    while run.is_under_load() {
        let minority = run.observed.lock().minority.clone();
        if let Some(node) = fastrand::choice(minority) {
            let topic = format!("{PREFIX}minority.{}", run.next_value());
            let began_us = run.history.now();
            let new = CreatableTopic::default()
                .with_name(protocol_string(&topic))
                .with_num_partitions(1)
                .with_replication_factor(-1);
            let request = CreateTopicsRequest::default().with_topics(vec![new]).with_timeout_ms(1000);
            // A request that gets no response has an unknown outcome, like one that is refused.
            let responses = NodeSocket::to(run, node).call(&request, 7).unwrap_or_default().topics;
            let is_created = responses.first().is_some_and(|response| response.error_code == 0);
            let change = TopicChange::Create(1);
            let outcome = if is_created { OperationOutcome::Ok } else { OperationOutcome::Unknown };
            run.history.record(&TopicChangeAttempt {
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
    let mut last = BTreeMap::<Node, BTreeMap<String, TopicState>>::new();
    while run.is_under_load() {
        for (node, new) in shown_since(run, 0) {
            let old = last.insert(node, new.clone()).unwrap_or_default();
            for topic in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                if old.get(topic) != new.get(topic) {
                    run.history.record(&TopicShown { node, topic: topic.clone(), state: new.get(topic).cloned() });
                }
            }
        }
        sleep(Duration::from_millis(50));
    }
}

/// This workload's topics as each node shows them, for the nodes that have answered a request sent at or after `since`.
fn shown_since(run: &Run, since: Micros) -> BTreeMap<Node, BTreeMap<String, TopicState>> {
    let state = |(name, topic): (&String, &ObservedTopic)| {
        let replicas = topic.partitions.iter().map(|partition| partition.replicas.clone()).collect();
        name.starts_with(PREFIX).then(|| (name.clone(), TopicState { id: topic.id.clone(), replicas }))
    };
    let observed = run.observed.lock();
    let views = observed.metadata_by_node.iter().filter(|(_, view)| view.requested_at >= since);
    views.map(|(node, view)| (*node, view.topics.iter().filter_map(state).collect())).collect()
}

/// Gives the nodes time to agree, and then records what each shows, whether or not they do.
fn finish(run: &Run) -> Result<()> {
    let since = run.history.now();
    let mut shown = BTreeMap::new();
    wait_until(run.setup.recovery_timeout(), || {
        shown = shown_since(run, since);
        shown.len() == run.setup.nodes && shown.values().all(|topics| Some(topics) == shown.values().next())
    });
    for (node, topics) in shown {
        run.history.record(&TopicsShownAtEnd { node, topics });
    }
    Ok(())
}
