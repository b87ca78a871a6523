//! Tests of the checks of the `groups` workload.

use serde_json::json;

use crate::script::{Script, script_with};

fn group() -> Script {
    script_with(json!({"workloads": ["groups"]}))
}

impl Script {
    fn commit(self, offset: i64, outcome: &str) -> Self {
        self.add("commit", json!({"client": "member", "partition": "queue-0", "offset": offset, "outcome": outcome}))
    }

    fn committed(self, offset: i64) -> Self {
        self.add("committed", json!({"via": 1, "partition": "queue-0", "offset": offset}))
    }
}

#[test]
fn stale_commit() {
    let both = group().commit(1, "ok").commit(2, "ok");
    both.clone().committed(1).assert_anomalies("stale-commit");
    both.clone().committed(-1).assert_anomalies("stale-commit");
    both.committed(1).with(json!({"began_us": 0})).assert_legal();
}

#[test]
fn a_commit_of_unknown_outcome_counts_once_it_has_been_shown() {
    let doubtful = group().commit(1, "ok").commit(2, "unknown");
    doubtful.clone().committed(1).committed(2).assert_legal();
    doubtful.committed(2).committed(1).assert_anomalies("stale-commit");
}

#[test]
fn an_offset_may_go_back_by_a_later_or_a_delayed_commit() {
    group().commit(2, "ok").commit(1, "ok").committed(1).assert_legal();
    group().commit(1, "unknown").commit(2, "ok").committed(1).assert_legal();
}

#[test]
fn lost_commit() {
    let at_end = |outcome| group().commit(1, "ok").commit(2, outcome).committed(1).with(json!({"is_final": true}));
    at_end("ok").assert_anomalies("lost-commit");
    at_end("unknown").assert_legal();
}

#[test]
fn phantom_commit() {
    group().committed(1).commit(1, "ok").assert_anomalies("phantom-commit");
    group().committed(1).commit(1, "ok").with(json!({"began_us": 0})).assert_legal();
}

#[test]
fn group_skip() {
    let given = |records| group().written(2).poll(records).with(json!({"reading": "subscribed"}));
    given(&[(1, 2)]).commit(2, "ok").ends_with(&[(0, 1), (1, 2)]).assert_anomalies("group-skip");
    given(&[(0, 1)]).commit(1, "ok").ends_with(&[(0, 1), (1, 2)]).assert_legal();
}
