//! Tests of the checks on availability, recovery and replicas, and of what makes a run inconclusive.

use jepsen::checker::RunVerdict;
use serde_json::{Value, json};

use crate::script::{Script, script, script_with};

#[test]
fn minority_acknowledgement() {
    let with_fault = |via: i32, began: u64| {
        let sent = script().written(1).with(json!({"via": via}));
        sent.fault("isolate", &[1]).with(json!({"minority": [1], "began_us": began}))
    };
    with_fault(1, 0).assert_anomalies("minority-acknowledgement");
    with_fault(2, 0).assert_legal();
    // The send began just before the node was isolated.
    with_fault(1, script().written(1).now).assert_legal();
}

#[test]
fn a_minority_that_holds_two_replicas_may_acknowledge() {
    let with_fault = |minority: [i32; 2]| {
        let sent = script_with(json!({"nodes": 5})).written(1).with(json!({"via": 1}));
        sent.fault("split", &minority).with(json!({"minority": minority, "began_us": 0}))
    };
    with_fault([1, 2]).assert_legal();
    with_fault([1, 4]).assert_anomalies("minority-acknowledgement");
}

#[test]
fn majority_stall() {
    let with_fault =
        |script: Script, majority: Value| script.fault("kill", &[1]).with(json!({"majority": majority, "began_us": 0}));
    with_fault(script().unknown(1), json!([2, 3])).assert_anomalies("majority-stall");
    with_fault(script().written(1).with(json!({"via": 1})), json!([2, 3])).assert_anomalies("majority-stall");
    with_fault(script().written(1), json!([2, 3])).assert_legal();
    with_fault(script_with(json!({"nodes": 5})).unknown(1), json!([3, 4, 5])).assert_legal();
}

#[test]
fn no_recovery() {
    script()
        .fault("kill", &[1])
        .settled()
        .with(json!({"complaint": "node 1 does not answer"}))
        .assert_anomalies("no-recovery");
    script().fault("kill", &[1]).settled().assert_legal();
}

#[test]
fn crash_and_fatal_error() {
    script().add("crash", json!({"node": 1, "status": "signal: 6"})).assert_anomalies("crash");
    script().add("fatal", json!({"client": "writer", "error": "out of order"})).assert_anomalies("fatal-error");
    script().fault("kill", &[1]).unknown(1).with(json!({"error": "timed out"})).assert_legal();
}

#[test]
fn divergent_replicas() {
    let first = script().replica(1, &[(0, 7), (1, 8)]);
    first.clone().replica(2, &[(0, 7), (1, 9)]).assert_anomalies("divergent-replicas");
    first.clone().replica(2, &[(0, 7)]).assert_anomalies("divergent-replicas");
    first.clone().replica(2, &[(0, 7), (1, 8), (2, 9)]).assert_anomalies("divergent-replicas");
    first.replica(2, &[(0, 7), (1, 8)]).assert_legal();
}

/// Returns the verdict on a complete, valid history in which the first occurrence of `from` is replaced by `to`.
fn verdict_with_replacement(from: &str, to: &str) -> RunVerdict {
    let elected = json!({"of": "queue-0", "epoch": 1, "leader": 2});
    let run = script_with(json!({"faults": ["kill"]})).written(50).fault("kill", &[1]).add("leader", elected).settled();
    let records = Vec::from_iter((0..50).zip(1..));
    let run = run.poll(&records).add("latest", json!({"via": 1, "partition": "queue-0", "offset": 50}));
    let run = (1..=3).fold(run, |run, node| run.replica(node, &[(0, 7)]));
    let text = run.ends_with(&records).text();
    assert!(text.contains(from));
    let history = jepsen::history::History::parse(&text.replacen(from, to, 1)).unwrap();
    jepsen::checker::check_history(&jepsen::checker::ParsedHistory::new(history).unwrap()).unwrap().verdict
}

#[test]
fn a_run_is_valid_only_if_it_has_tested_something() {
    assert_eq!(verdict_with_replacement("", ""), RunVerdict::Valid);
    for (from, to) in [
        (r#""outcome":"ok""#, r#""outcome":"unknown""#),
        (r#""hits":1"#, r#""hits":0"#),
        (r#"["kill"]"#, r#"["kill+pause"]"#),
        (r#""leader":2"#, r#""leader":null"#),
        (r#""kind":"replica""#, r#""kind":"settled""#),
        (r#""kind":"latest""#, r#""kind":"settled""#),
        (r#""kind":"poll""#, r#""kind":"settled""#),
        (r#""kind":"end""#, r#""kind":"settled""#),
    ] {
        assert_eq!(verdict_with_replacement(from, to), RunVerdict::Inconclusive, "{to}");
    }
}

#[test]
fn isolating_a_leader_must_bring_a_truncation_and_a_deduplicated_retry() {
    let inconclusive_reasons =
        |script: Script| script.ends_with(&[(0, 1), (1, 2)]).check().1.inconclusive_reasons.join("\n");
    let with_fault = |node: i32| {
        let probed = script().written(1).with(json!({"via": 1})).acknowledged(1, 2);
        probed.fault("isolate", &[node]).with(json!({"minority": [node], "majority": [3 - node, 3]}))
    };
    let repaired = with_fault(1).unknown(3).with(json!({"via": 1, "error": "RequestTimedOut"}));
    let repaired = repaired.add("retry", json!({"via": 2, "partition": "queue-0", "value": 1, "offset": 0}));
    for wanted in ["truncated probes", "deduplicated retries"] {
        assert!(inconclusive_reasons(with_fault(1)).contains(wanted));
        assert!(
            !inconclusive_reasons(with_fault(2)).contains(wanted)
                && !inconclusive_reasons(repaired.clone()).contains(wanted)
        );
    }
}

#[test]
fn a_line_that_no_check_reads_is_refused() {
    let history = jepsen::history::History::parse(&script().add("Send", json!({})).text()).unwrap();
    let error = jepsen::checker::check_history(&jepsen::checker::ParsedHistory::new(history).unwrap()).err().unwrap();
    assert_eq!(error.to_string(), r#"line 3 is of the unknown kind "Send""#);
}
