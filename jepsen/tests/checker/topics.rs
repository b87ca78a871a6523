//! Tests of the checks of the `topics` workload.

use serde_json::{Value, json};

use crate::script::{Script, script_with};

fn topics() -> Script {
    script_with(json!({"workloads": ["topics"]}))
}

fn state(id: &str, partitions: usize) -> Value {
    json!({"id": id, "replicas": vec![[1, 2, 3]; partitions]})
}

impl Script {
    fn change(self, change: Value, outcome: &str) -> Self {
        self.add("topic-change", json!({"topic": "t", "change": change, "outcome": outcome}))
    }

    fn create(self, outcome: &str) -> Self {
        self.change(json!({"create": 1}), outcome)
    }

    fn shown(self, node: i32, state: Value) -> Self {
        self.add("topic-shown", json!({"node": node, "topic": "t", "state": state}))
    }

    fn at_end(self, node: i32, partitions: usize) -> Self {
        let topics = if partitions == 0 { json!({}) } else { json!({"t": state("a", partitions)}) };
        self.add("topics-at-end", json!({"node": node, "topics": topics}))
    }
}

#[test]
fn lost_topic_change() {
    topics().create("ok").at_end(1, 0).assert_anomalies("lost-topic-change");
    topics().create("unknown").at_end(1, 0).assert_legal();
    topics().create("ok").change(json!({"grow": 2}), "ok").at_end(1, 1).assert_anomalies("lost-topic-change");
    topics().create("ok").change(json!({"grow": 2}), "unknown").at_end(1, 1).assert_legal();
    topics().create("ok").change(json!("delete"), "ok").at_end(1, 1).assert_anomalies("lost-topic-change");
    topics().at_end(1, 1).assert_anomalies("lost-topic-change");
}

#[test]
fn a_change_that_timed_out_may_take_effect_later_and_only_once() {
    let late = topics().change(json!("delete"), "unknown").create("ok").create("ok");
    late.assert_legal();
    late.create("ok").assert_anomalies("lost-topic-change");
}

#[test]
fn a_refusal_says_whether_the_topic_exists() {
    let absent = json!({"exists": false});
    topics()
        .create("ok")
        .change(json!({"grow": 2}), "unknown")
        .with(absent.clone())
        .assert_anomalies("lost-topic-change");
    topics().create("ok").change(json!("delete"), "unknown").with(absent).assert_legal();
}

#[test]
fn a_change_of_unknown_outcome_must_stay_once_it_has_been_shown() {
    let shown = topics().create("unknown").shown(1, state("a", 1));
    shown.clone().at_end(1, 0).assert_anomalies("lost-topic-change");
    shown.clone().change(json!("delete"), "unknown").at_end(1, 0).assert_legal();
    shown.clone().shown(2, state("b", 1)).at_end(1, 1).assert_anomalies("lost-topic-change");
    let grown = shown.change(json!({"grow": 2}), "unknown").shown(1, state("a", 2));
    grown.clone().at_end(1, 1).assert_anomalies("lost-topic-change");
    grown.at_end(1, 2).assert_legal();
}

#[test]
fn metadata_fork() {
    let first = topics().shown(1, state("a", 1)).shown(1, state("b", 1));
    first.clone().shown(2, state("b", 1)).shown(2, state("a", 1)).assert_anomalies("metadata-fork");
    first.clone().shown(2, json!({"id": "a", "replicas": [[3, 2, 1]]})).assert_anomalies("metadata-fork");
    first.shown(2, state("a", 2)).shown(2, state("b", 1)).shown(3, state("b", 1)).assert_legal();
    topics().create("unknown").at_end(1, 1).at_end(2, 0).assert_anomalies("metadata-fork");
    topics().create("unknown").at_end(1, 1).at_end(2, 1).assert_legal();
}

#[test]
fn metadata_regression() {
    let shown = topics().shown(1, state("a", 2));
    shown.clone().shown(1, state("a", 1)).assert_anomalies("metadata-regression");
    shown.clone().shown(2, state("a", 1)).assert_legal();
    shown.clone().shown(1, Value::Null).shown(1, state("a", 2)).assert_anomalies("metadata-regression");
    shown.shown(1, Value::Null).shown(1, state("b", 1)).assert_legal();
}

#[test]
fn no_minority_creates_a_topic() {
    let create_on_isolated_node = |outcome| {
        let changed = topics().create(outcome).with(json!({"via": 1}));
        changed.fault("isolate", &[1]).with(json!({"minority": [1], "began_us": 0}))
    };
    create_on_isolated_node("ok").assert_anomalies("minority-acknowledgement");
    create_on_isolated_node("unknown").assert_legal();
}
