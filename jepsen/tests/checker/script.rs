//! A builder for the histories that the tests check. Each line comes a millisecond after the one before.

use jepsen::checker::{CheckResult, ParsedHistory, RunVerdict, check_history};
use jepsen::history::History;
use serde_json::{Value, json};

/// A history under construction.
#[derive(Clone)]
pub struct Script {
    lines: Vec<Value>,
    pub now: u64,
}

/// Starts a history of three Floodmark nodes with the partition `queue-0`. `changes` overrides keys of its setup line.
pub fn script_with(changes: Value) -> Script {
    let setup = json!({
        "system": "floodmark", "nodes": 3, "replicas": 3, "seconds": 1, "seed": 0, "faults": [], "targets": ["any"],
        "workloads": ["queue"], "acks": "all", "durable": false, "write_caching": false,
        "unclean": false, "settings": [], "loopback": false,
    });
    let empty = Script { lines: Vec::new(), now: 0 };
    empty.add("setup", setup).with(changes).add("placement", json!({"partition": "queue-0", "replicas": [1, 2, 3]}))
}

pub fn script() -> Script {
    script_with(json!({}))
}

impl Script {
    /// Appends a line for an operation that began one microsecond before it ended.
    pub fn add(mut self, kind: &str, fields: Value) -> Self {
        self.now += 1000;
        self.lines.push(json!({"at_us": self.now, "kind": kind, "began_us": self.now - 1}));
        self.with(fields)
    }

    /// Adds or overrides keys of the last line.
    pub fn with(mut self, fields: Value) -> Self {
        let last = self.lines.last_mut().unwrap().as_object_mut().unwrap();
        last.extend(fields.as_object().unwrap().clone());
        self
    }

    pub fn after_seconds(self, seconds: u64) -> Self {
        Self { now: self.now + seconds * 1_000_000, ..self }
    }

    /// Appends a send of unknown outcome.
    pub fn unknown(self, value: u64) -> Self {
        self.add("send", json!({"client": "writer", "partition": "queue-0", "value": value, "outcome": "unknown"}))
    }

    pub fn acknowledged(self, offset: i64, value: u64) -> Self {
        self.unknown(value).with(json!({"outcome": "ok", "offset": offset}))
    }

    /// Appends acknowledged sends of the values 1 to `count`, starting at offset 0.
    pub fn written(self, count: u64) -> Self {
        (1..=count).fold(self, |script, value| script.acknowledged(value as i64 - 1, value))
    }

    pub fn poll(self, records: &[(i64, u64)]) -> Self {
        self.add("poll", json!({"client": "reader", "reading": "assigned", "partition": "queue-0", "records": records}))
    }

    /// Sets the client of the last line.
    pub fn by(self, client: &str) -> Self {
        self.with(json!({"client": client}))
    }

    /// Appends a fault that began just before it ended.
    pub fn fault(self, fault: &str, nodes: &[i32]) -> Self {
        let fields = json!({"fault": fault, "target": "any", "nodes": nodes, "hits": 1, "ended_us": self.now + 1000});
        self.add("fault", fields)
    }

    pub fn settled(self) -> Self {
        self.add("settled", json!({}))
    }

    /// Appends the final read and the end of the run.
    pub fn ends_with(self, records: &[(i64, u64)]) -> Self {
        self.poll(records).by("final").with(json!({"reading": "final"})).add("end", json!({}))
    }

    pub fn replica(self, node: i32, batches: &[(i64, u32)]) -> Self {
        self.add("replica", json!({"partition": "queue-0", "node": node, "batches": batches}))
    }

    pub fn text(&self) -> String {
        self.lines.iter().map(|line| format!("{line}\n")).collect()
    }

    pub fn check(&self) -> (ParsedHistory, CheckResult) {
        let parsed = ParsedHistory::new(History::parse(&self.text()).unwrap()).unwrap();
        let result = check_history(&parsed).unwrap();
        (parsed, result)
    }

    pub fn verdict(&self) -> RunVerdict {
        self.check().1.verdict
    }

    /// Asserts that the checker finds exactly the `expected` anomalies, listed in the order of their names. Exempt ones
    /// are in parentheses, after the others.
    #[track_caller]
    pub fn assert_anomalies(&self, expected: &str) {
        let names = self.check().1.anomalies.into_iter().map(|found| match found.exemption {
            Some(_) => format!("({})", found.anomaly.name),
            None => found.anomaly.name.to_owned(),
        });
        assert_eq!(Vec::from_iter(names).join(" "), expected, "\n{}", self.text());
    }

    #[track_caller]
    pub fn assert_legal(&self) {
        self.assert_anomalies("");
    }
}
