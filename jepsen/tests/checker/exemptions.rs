//! Tests of which anomalies are exempt under which settings and faults.

use jepsen::checker::RunVerdict;
use serde_json::{Value, json};

use crate::script::{Script, script_with};

/// A history in which a record is acknowledged, and is missing after the `faults`.
fn loss(setup: Value, faults: impl Fn(Script) -> Script) -> Script {
    faults(script_with(setup).written(1)).settled().after_seconds(1).ends_with(&[])
}

fn caching() -> Value {
    json!({"write_caching": true})
}

fn lose_all_power(script: Script) -> Script {
    script.fault("power-loss-all", &[1, 2, 3])
}

#[test]
fn losing_all_power_excuses_a_loss_only_where_writes_are_cached() {
    assert_eq!(loss(json!({}), lose_all_power).verdict(), RunVerdict::Invalid);
    assert_eq!(loss(caching(), lose_all_power).verdict(), RunVerdict::Loss);
    assert_eq!(loss(json!({"write_caching": true, "durable": true}), lose_all_power).verdict(), RunVerdict::Invalid);
    assert_eq!(loss(json!({"system": "kafka"}), lose_all_power).verdict(), RunVerdict::Loss);
    assert_eq!(loss(json!({"system": "kafka", "durable": true}), lose_all_power).verdict(), RunVerdict::Invalid);
}

#[test]
fn power_loss_excuses_only_what_can_have_been_unflushed() {
    let later = |script: Script| lose_all_power(script.after_seconds(11));
    loss(caching(), later).assert_anomalies("unseen");
    loss(json!({"system": "kafka"}), later).assert_anomalies("(unseen)");
    lose_all_power(script_with(caching())).settled().written(1).ends_with(&[]).assert_anomalies("unseen");
}

#[test]
fn power_loss_does_not_excuse_staying_down() {
    lose_all_power(script_with(caching()))
        .settled()
        .with(json!({"complaint": "no leader"}))
        .assert_anomalies("no-recovery");
}

#[test]
fn nodes_that_lose_data_are_counted_until_the_cluster_has_settled() {
    loss(json!({}), |script| script.fault("wipe", &[1]).fault("kill-all", &[1, 2, 3])).assert_anomalies("unseen");
    loss(caching(), |script| script.fault("wipe", &[1]).fault("power-loss", &[1])).assert_anomalies("unseen");
    loss(json!({}), |script| script.fault("wipe", &[1]).settled().fault("wipe", &[2])).assert_anomalies("unseen");
    loss(json!({}), |script| script.fault("wipe", &[1]).fault("corrupt", &[2])).assert_anomalies("(unseen)");
    loss(json!({"nodes": 5, "replicas": 5}), |script| script.fault("wipe", &[1]).fault("wipe", &[2]))
        .assert_anomalies("unseen");
}

#[test]
fn two_wiped_disks_excuse_anything_after_them_and_no_crash_before() {
    let wipes = |script: Script| script.fault("wipe", &[1]).fault("wipe", &[2]);
    let crash = json!({"node": 1, "status": "signal: 6"});
    wipes(script_with(json!({}))).add("crash", crash.clone()).assert_anomalies("(crash)");
    wipes(script_with(json!({})).add("crash", crash)).assert_anomalies("crash");
}

#[test]
fn a_producer_may_notice_a_loss_after_the_cluster_has_settled() {
    let fatal =
        lose_all_power(script_with(caching())).settled().add("fatal", json!({"client": "writer", "error": "sequence"}));
    fatal.assert_anomalies("fatal-error");
    fatal.with(json!({"began_us": 0})).assert_anomalies("(fatal-error)");
}

#[test]
fn acks_1_excuses_the_loss_of_a_record_until_it_has_been_read() {
    loss(json!({"acks": "1"}), |script| script).assert_anomalies("(unseen)");
    loss(json!({"acks": "1"}), |script| script.poll(&[(0, 1)])).assert_anomalies("unseen");
    let replaced = script_with(json!({"acks": "1"})).written(1).unknown(2).poll(&[(0, 2)]);
    replaced.assert_anomalies("(inconsistent-offsets)");
    replaced.poll(&[(0, 1)]).by("other").assert_anomalies("inconsistent-offsets");
}

#[test]
fn unclean_elections_excuse_a_loss_and_not_replicas_that_stay_apart() {
    let lossy = loss(json!({"unclean": true}), |script| script.poll(&[(0, 1)]));
    assert_eq!(lossy.verdict(), RunVerdict::Loss);
    lossy.replica(1, &[(0, 7)]).replica(2, &[(0, 8)]).assert_anomalies("divergent-replicas (unseen)");
}

#[test]
fn kafka_is_not_held_to_what_only_floodmark_promises() {
    let stale = json!({"via": 1, "partition": "queue-0", "offset": 0});
    script_with(json!({"system": "kafka"})).written(1).add("latest", stale).assert_anomalies("(stale-latest-offset)");
    loss(json!({"system": "kafka"}), |script| script.fault("corrupt", &[1])).assert_anomalies("(unseen)");
    loss(json!({}), |script| script.fault("corrupt", &[1])).assert_anomalies("unseen");
}

#[test]
fn a_lost_file_counts_as_one_nodes_data_and_a_slow_disk_as_none() {
    loss(json!({}), |script| script.fault("lose-file", &[1])).assert_anomalies("unseen");
    loss(json!({}), |script| script.fault("lose-file", &[1]).fault("wipe", &[2])).assert_anomalies("(unseen)");
    loss(json!({"system": "kafka"}), |script| script.fault("lose-file", &[1])).assert_anomalies("(unseen)");
    loss(json!({}), |script| script.fault("slow-disk-all", &[1, 2, 3]).fault("wipe", &[2])).assert_anomalies("unseen");
}
