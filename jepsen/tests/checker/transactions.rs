//! Tests of the checks on transactions.

use serde_json::json;

use crate::script::{Script, script};

impl Script {
    pub fn within(self, transaction: u64) -> Self {
        self.with(json!({"transaction": transaction, "client": format!("client-{transaction}")}))
    }

    pub fn transaction(self, id: u64, outcome: &str) -> Self {
        self.add("transaction", json!({"id": id, "outcome": outcome}))
    }
}

#[test]
fn aborted_read() {
    let sent = script().written(1).within(1);
    sent.clone().transaction(1, "failed").ends_with(&[(0, 1)]).assert_anomalies("G1a");
    sent.clone().transaction(1, "failed").ends_with(&[]).assert_legal();
    sent.transaction(1, "unknown").ends_with(&[(0, 1)]).assert_legal();
}

#[test]
fn precommitted_read() {
    script().written(1).within(1).poll(&[(0, 1)]).within(1).assert_anomalies("precommitted-read");
    script().written(1).within(1).transaction(1, "ok").poll(&[(0, 1)]).within(2).assert_legal();
}

#[test]
fn read_cycle() {
    let written = (1..=3).fold(script(), |script, id| script.acknowledged(id as i64, id).within(id));
    let chain = written.poll(&[(1, 1)]).within(2).poll(&[(2, 2)]).within(3);
    chain.assert_legal();
    chain.clone().poll(&[(1, 1), (2, 2)]).within(4).assert_legal();
    chain.poll(&[(3, 3)]).within(1).assert_anomalies("G1c");
}

#[test]
fn the_writes_of_two_transactions_may_interleave() {
    let written = (1..=4).fold(script(), |script, value| script.acknowledged(value as i64, value).within(value % 2));
    written.transaction(0, "ok").transaction(1, "ok").ends_with(&[(1, 1), (2, 2), (3, 3), (4, 4)]).assert_legal();
}

#[test]
fn nonmonotonic_send_within_a_transaction() {
    script().acknowledged(1, 1).within(1).acknowledged(0, 2).within(1).assert_anomalies("int-nonmonotonic-send");
    script().acknowledged(0, 1).within(1).acknowledged(2, 2).within(1).assert_legal();
}

#[test]
fn a_transaction_of_unknown_outcome_is_all_or_nothing() {
    let sent = script().acknowledged(0, 1).within(1).acknowledged(1, 2).within(1);
    sent.clone().ends_with(&[(0, 1)]).assert_anomalies("torn-transaction unseen");
    sent.clone().ends_with(&[]).assert_legal();
    sent.ends_with(&[(0, 1), (1, 2)]).assert_legal();
}

#[test]
fn stuck_partition() {
    let ends = |script: Script, stable: i64| {
        script.add("stable", json!({"partition": "transactions-0", "last_stable_offset": stable, "high_watermark": 9}))
    };
    let start = || crate::script::script_with(json!({"workloads": ["transactions"], "write_caching": true}));
    ends(start(), 4).assert_anomalies("stuck-partition");
    ends(start(), 9).assert_legal();
    ends(start().fault("power-loss-all", &[1, 2, 3]).settled().after_seconds(60), 4)
        .assert_anomalies("(stuck-partition)");
    ends(start().fault("power-loss", &[1]).settled(), 4).assert_anomalies("stuck-partition");
}
