use jepsen::checker::Verdict;
use serde_json::{Value, json};

use crate::script::{Script, script_with};

/// A record is acknowledged, and is gone after the faults.
fn loss(setup: Value, faults: impl Fn(Script) -> Script) -> Script {
    faults(script_with(setup).written(1)).settled().after_seconds(1).ends_with(&[])
}

fn caching() -> Value {
    json!({"write_caching": true})
}

fn all_power(script: Script) -> Script {
    script.fault("power-loss-all", &[1, 2, 3])
}

#[test]
fn losing_all_power_excuses_a_loss_only_where_writes_are_cached() {
    assert_eq!(loss(json!({}), all_power).verdict(), Verdict::Invalid);
    assert_eq!(loss(caching(), all_power).verdict(), Verdict::Loss);
    assert_eq!(loss(json!({"write_caching": true, "durable": true}), all_power).verdict(), Verdict::Invalid);
    assert_eq!(loss(json!({"system": "kafka"}), all_power).verdict(), Verdict::Loss);
    assert_eq!(loss(json!({"system": "kafka", "durable": true}), all_power).verdict(), Verdict::Invalid);
}

#[test]
fn it_excuses_only_what_can_have_been_unsynced() {
    let later = |script: Script| all_power(script.after_seconds(11));
    loss(caching(), later).shows("unseen");
    loss(json!({"system": "kafka"}), later).shows("(unseen)");
    all_power(script_with(caching())).settled().written(1).ends_with(&[]).shows("unseen");
}

#[test]
fn it_does_not_excuse_staying_down() {
    all_power(script_with(caching())).settled().with(json!({"complaint": "no leader"})).shows("no-recovery");
}

#[test]
fn nodes_that_lose_data_are_counted_until_the_cluster_has_settled() {
    loss(json!({}), |script| script.fault("wipe", &[1]).fault("kill-all", &[1, 2, 3])).shows("unseen");
    loss(caching(), |script| script.fault("wipe", &[1]).fault("power-loss", &[1])).shows("unseen");
    loss(json!({}), |script| script.fault("wipe", &[1]).settled().fault("wipe", &[2])).shows("unseen");
    loss(json!({}), |script| script.fault("wipe", &[1]).fault("corrupt", &[2])).shows("(unseen)");
    loss(json!({"nodes": 5, "replicas": 5}), |script| script.fault("wipe", &[1]).fault("wipe", &[2])).shows("unseen");
}

#[test]
fn two_wiped_disks_excuse_anything_after_them_and_no_crash_before() {
    let wipes = |script: Script| script.fault("wipe", &[1]).fault("wipe", &[2]);
    let crash = json!({"node": 1, "status": "signal: 6"});
    wipes(script_with(json!({}))).add("crash", crash.clone()).shows("(crash)");
    wipes(script_with(json!({})).add("crash", crash)).shows("crash");
}

#[test]
fn a_producer_may_notice_a_loss_after_the_cluster_has_settled() {
    let fatal =
        all_power(script_with(caching())).settled().add("fatal", json!({"client": "writer", "error": "sequence"}));
    fatal.shows("fatal-error");
    fatal.with(json!({"began_us": 0})).shows("(fatal-error)");
}

#[test]
fn acks_1_excuses_the_loss_of_a_record_until_it_has_been_read() {
    loss(json!({"acks": "1"}), |script| script).shows("(unseen)");
    loss(json!({"acks": "1"}), |script| script.poll(&[(0, 1)])).shows("unseen");
    let replaced = script_with(json!({"acks": "1"})).written(1).unknown(2).poll(&[(0, 2)]);
    replaced.shows("(inconsistent-offsets)");
    replaced.poll(&[(0, 1)]).by("other").shows("inconsistent-offsets");
}

#[test]
fn unclean_elections_excuse_a_loss_and_not_replicas_that_stay_apart() {
    let lossy = loss(json!({"unclean": true}), |script| script.poll(&[(0, 1)]));
    assert_eq!(lossy.verdict(), Verdict::Loss);
    lossy.replica(1, &[(0, 7)]).replica(2, &[(0, 8)]).shows("divergent-replicas (unseen)");
}

#[test]
fn kafka_is_not_held_to_what_only_floodmark_promises() {
    let stale = json!({"via": 1, "partition": "queue-0", "offset": 0});
    script_with(json!({"system": "kafka"})).written(1).add("latest", stale).shows("(stale-latest-offset)");
    loss(json!({"system": "kafka"}), |script| script.fault("corrupt", &[1])).shows("(unseen)");
    loss(json!({}), |script| script.fault("corrupt", &[1])).shows("unseen");
}

#[test]
fn a_lost_file_counts_as_one_nodes_data_and_a_slow_disk_as_none() {
    loss(json!({}), |script| script.fault("lose-file", &[1])).shows("unseen");
    loss(json!({}), |script| script.fault("lose-file", &[1]).fault("wipe", &[2])).shows("(unseen)");
    loss(json!({"system": "kafka"}), |script| script.fault("lose-file", &[1])).shows("(unseen)");
    loss(json!({}), |script| script.fault("slow-disk-all", &[1, 2, 3]).fault("wipe", &[2])).shows("unseen");
}
