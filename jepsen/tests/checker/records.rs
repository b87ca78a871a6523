//! Tests of the checks on single records: loss, duplication, order and stale offsets.

use serde_json::json;

use crate::script::script;

#[test]
fn inconsistent_offsets() {
    let first = script().unknown(1).unknown(2).poll(&[(0, 1)]);
    first.clone().poll(&[(0, 2)]).by("other").assert_anomalies("inconsistent-offsets");
    first.clone().poll(&[(0, 1)]).by("other").assert_legal();
    first.acknowledged(0, 3).assert_anomalies("inconsistent-offsets");
}

#[test]
fn one_offset_may_be_used_in_each_partition() {
    script().acknowledged(0, 1).acknowledged(0, 2).with(json!({"partition": "queue-1"})).assert_legal();
}

#[test]
fn duplicate() {
    script().written(1).ends_with(&[(0, 1), (1, 1)]).assert_anomalies("duplicate");
    script().written(1).poll(&[(0, 1)]).ends_with(&[(0, 1)]).assert_legal();
}

#[test]
fn lost_write() {
    script().written(2).ends_with(&[(1, 2)]).assert_anomalies("lost-write");
    script().unknown(1).acknowledged(1, 2).ends_with(&[(1, 2)]).assert_legal();
}

#[test]
fn a_value_of_unknown_outcome_must_stay_once_it_has_been_read() {
    let read = script().unknown(1).acknowledged(1, 2).poll(&[(0, 1)]);
    read.clone().ends_with(&[(1, 2)]).assert_anomalies("lost-write");
    read.ends_with(&[(0, 1), (1, 2)]).assert_legal();
}

#[test]
fn unseen() {
    script().written(2).ends_with(&[(0, 1)]).assert_anomalies("unseen");
    script().written(1).unknown(2).ends_with(&[(0, 1)]).assert_legal();
    script().written(1).with(json!({"offset": null})).ends_with(&[]).assert_anomalies("unseen");
}

#[test]
fn aborted_read() {
    script().unknown(1).with(json!({"outcome": "failed"})).ends_with(&[(0, 1)]).assert_anomalies("G1a");
    script().unknown(1).ends_with(&[(0, 1)]).assert_legal();
}

#[test]
fn phantom() {
    script().ends_with(&[(0, 1)]).assert_anomalies("phantom");
    script().unknown(1).with(json!({"partition": "queue-1"})).ends_with(&[(0, 1)]).assert_anomalies("phantom");
    script().poll(&[(0, 1)]).acknowledged(0, 1).ends_with(&[(0, 1)]).assert_legal();
}

#[test]
fn poll_skip() {
    let written = script().written(3);
    let all = [(0, 1), (1, 2), (2, 3)];
    written.clone().poll(&[(0, 1)]).poll(&[(2, 3)]).ends_with(&all).assert_anomalies("poll-skip");
    written.clone().poll(&[(0, 1), (2, 3)]).ends_with(&all).assert_anomalies("int-poll-skip");
    written.poll(&[(0, 1)]).poll(&[(2, 3)]).by("reader.2").ends_with(&all).assert_legal();
}

#[test]
fn a_gap_in_the_offsets_is_no_skip() {
    script()
        .acknowledged(0, 1)
        .acknowledged(5, 2)
        .poll(&[(0, 1)])
        .poll(&[(5, 2)])
        .ends_with(&[(0, 1), (5, 2)])
        .assert_legal();
}

#[test]
fn nonmonotonic_poll() {
    script().written(2).poll(&[(0, 1), (1, 2)]).poll(&[(1, 2)]).assert_anomalies("nonmonotonic-poll");
    script().written(2).poll(&[(1, 2), (0, 1)]).assert_anomalies("int-nonmonotonic-poll");
    script().written(2).poll(&[(0, 1)]).poll(&[(1, 2)]).assert_legal();
}

#[test]
fn a_rebalance_may_move_a_subscriber_between_polls_and_not_within_one() {
    let subscribed = json!({"reading": "subscribed"});
    let moved = [(0, 1), (2, 3), (1, 2)]
        .iter()
        .fold(script().written(3), |script, record| script.poll(&[*record]).with(subscribed.clone()));
    moved.assert_legal();
    moved.poll(&[(1, 2), (0, 1)]).with(subscribed).assert_anomalies("int-nonmonotonic-poll");
}

#[test]
fn nonmonotonic_send() {
    script().acknowledged(1, 1).acknowledged(0, 2).assert_anomalies("nonmonotonic-send");
    script().acknowledged(1, 1).acknowledged(0, 2).by("other").assert_legal();
    script().acknowledged(1, 2).acknowledged(0, 1).assert_legal();
}

#[test]
fn stale_latest_offset() {
    let latest = |offset: i64| json!({"via": 1, "partition": "queue-0", "offset": offset});
    script().written(2).add("latest", latest(1)).assert_anomalies("stale-latest-offset");
    script().add("latest", latest(2)).add("latest", latest(1)).assert_anomalies("stale-latest-offset");
    script().unknown(1).poll(&[(0, 1)]).add("latest", latest(0)).assert_anomalies("stale-latest-offset");
    script().written(2).add("latest", latest(2)).assert_legal();
    script().written(2).add("latest", latest(0)).with(json!({"began_us": 0})).assert_legal();
}

#[test]
fn a_retry_must_get_the_offset_that_its_value_has() {
    let retried = |offset: i64| {
        script().written(1).add("retry", json!({"via": 2, "partition": "queue-0", "value": 1, "offset": offset}))
    };
    retried(1).assert_anomalies("duplicate");
    retried(0).assert_legal();
}
