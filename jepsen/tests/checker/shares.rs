//! Tests of the checks of the `shares` workload.

use serde_json::json;

use crate::script::{Script, script_with};

const PLAIN: &str = "plain";
const ORDERED: &str = "ordered";

/// Starts a history in which `shares-0` has a record for each of `keys`. The value of a record is its offset plus one.
fn queue(keys: &[Option<u8>]) -> Script {
    let mut script = script_with(json!({"workloads": ["shares"]}));
    for (offset, key) in (0..).zip(keys) {
        script = script.acknowledged(offset, offset as u64 + 1).with(json!({"partition": "shares-0", "key": key}));
    }
    script
}

fn one_record() -> Script {
    queue(&[None])
}

fn two_of_one_key() -> Script {
    queue(&[Some(7), Some(7)])
}

impl Script {
    /// Appends the delivery `id`, from node 1 in leader epoch 1, with locks of one second.
    fn delivered(self, group: &str, id: u64, offsets: &[i64]) -> Self {
        let records = Vec::from_iter(offsets.iter().map(|offset| (offset, offset + 1, 1)));
        let fields = json!({"id": id, "leader_epoch": 1, "lock_ms": 1000, "records": records});
        self.add("share-fetch", fields).in_session(group, id)
    }

    /// Appends a confirmed acknowledgement of one record of the delivery `id`.
    fn decided(self, group: &str, id: u64, offset: i64, decision: &str) -> Self {
        self.add("share-ack", json!({"delivery": id, "records": [[offset, decision]], "outcome": "ok"}))
            .in_session(group, id)
    }

    fn in_session(self, group: &str, id: u64) -> Self {
        self.with(json!({"client": format!("worker.{id}"), "group": group, "partition": "shares-0", "via": 1}))
    }

    fn accepted(self, group: &str, id: u64, offset: i64) -> Self {
        self.delivered(group, id, &[offset]).decided(group, id, offset, "accept")
    }

    fn outcome(self, outcome: &str) -> Self {
        self.with(json!({"outcome": outcome}))
    }

    fn dead_letter(self, group: &str, offset: i64) -> Self {
        self.add("dead-letter", json!({"group": group, "partition": "shares-0", "offset": offset, "value": offset + 1}))
    }

    fn after_millis(mut self, millis: u64) -> Self {
        self.now += millis * 1000;
        self
    }

    /// Ends the run with a final read of `offsets`, all of which `finished_group` has dead-lettered.
    fn ends_beside(self, finished_group: &str, offsets: &[i64]) -> Self {
        let script = offsets.iter().fold(self, |script, offset| script.dead_letter(finished_group, *offset));
        let records = Vec::from_iter(offsets.iter().map(|offset| (*offset, *offset as u64 + 1)));
        script.poll(&records).with(json!({"partition": "shares-0", "reading": "final"})).add("end", json!({}))
    }
}

#[test]
fn unfinished_record() {
    let end = |script: Script| script.ends_beside(ORDERED, &[0]);
    let decided = |decision| one_record().delivered(PLAIN, 1, &[0]).decided(PLAIN, 1, 0, decision);
    end(one_record()).assert_anomalies("unfinished-record");
    end(decided("release")).assert_anomalies("unfinished-record");
    end(decided("reject")).assert_anomalies("unfinished-record");
    end(decided("accept").outcome("failed")).assert_anomalies("unfinished-record");
    end(decided("accept").outcome("unknown")).assert_legal();
    end(decided("accept")).assert_legal();
    end(decided("reject").dead_letter(PLAIN, 0).dead_letter(PLAIN, 0)).assert_legal();
    // A run that ends early has not drained its groups.
    decided("release").assert_legal();
}

#[test]
fn delivery_after_acceptance() {
    let accepted = one_record().accepted(PLAIN, 1, 0);
    let from_next_leader = |script: Script| script.delivered(PLAIN, 2, &[0]).with(json!({"via": 2, "leader_epoch": 2}));
    from_next_leader(accepted.clone()).assert_anomalies("delivery-after-acceptance");
    from_next_leader(accepted.clone()).with(json!({"began_us": accepted.now - 1})).assert_legal();
    from_next_leader(accepted.clone().outcome("unknown")).assert_legal();
    accepted.delivered(ORDERED, 2, &[0]).assert_legal();
}

#[test]
fn aborted_delivery() {
    let ended = |outcome| one_record().within(9).transaction(9, outcome);
    ended("failed").delivered(PLAIN, 1, &[0]).assert_anomalies("aborted-delivery");
    ended("failed").dead_letter(PLAIN, 0).assert_anomalies("aborted-delivery");
    ended("unknown").delivered(PLAIN, 1, &[0]).assert_legal();
    ended("ok").delivered(PLAIN, 1, &[0]).assert_legal();
}

#[test]
fn phantom_delivery() {
    // The final read shows whether a transaction of unknown outcome has committed.
    let doubtful = one_record().within(9).acknowledged(1, 2).with(json!({"partition": "shares-0"}));
    let accepted = doubtful.accepted(PLAIN, 1, 0).accepted(PLAIN, 2, 1);
    accepted.clone().ends_beside(ORDERED, &[1]).assert_anomalies("phantom-delivery");
    accepted.ends_beside(ORDERED, &[0, 1]).assert_legal();

    let wrong_copy = one_record().dead_letter(PLAIN, 0).with(json!({"value": 0}));
    wrong_copy.ends_beside(ORDERED, &[0]).assert_anomalies("phantom-delivery");
    one_record().accepted(PLAIN, 1, 0).accepted(PLAIN, 2, 1).ends_beside(ORDERED, &[0]).assert_legal();
}

#[test]
fn double_lock() {
    let held = one_record().delivered(PLAIN, 1, &[0]);
    let released = |script: Script| script.decided(PLAIN, 1, 0, "release");
    let twice = held.clone().delivered(PLAIN, 2, &[0]);
    released(twice.clone()).assert_anomalies("double-lock");
    released(twice).outcome("failed").assert_anomalies("double-lock");
    released(held.clone()).delivered(PLAIN, 2, &[0]).assert_legal();
    released(held.clone().after_seconds(1).delivered(PLAIN, 2, &[0])).assert_legal();
    released(held.delivered(ORDERED, 2, &[0])).assert_legal();
}

#[test]
fn a_lock_counts_only_under_one_leader_and_in_a_session_that_is_known_to_be_open() {
    let twice = one_record().delivered(PLAIN, 1, &[0]).delivered(PLAIN, 2, &[0]);
    for other_leader in [json!({"via": 2}), json!({"leader_epoch": 2}), json!({"leader_epoch": null})] {
        twice.clone().with(other_leader).decided(PLAIN, 1, 0, "release").assert_legal();
    }
    twice.assert_legal();
    twice.decided(PLAIN, 1, 0, "release").outcome("unknown").assert_legal();
}

#[test]
fn a_slow_response_may_hold_a_lock_that_has_already_ended() {
    let slow = one_record().delivered(PLAIN, 1, &[0]).delivered(PLAIN, 2, &[0]).with(json!({"began_us": 0}));
    let released = slow.decided(PLAIN, 1, 0, "release");
    released.assert_legal();
    released.decided(PLAIN, 2, 0, "release").assert_anomalies("double-lock");
}

#[test]
fn a_renewal_extends_a_lock_if_it_is_confirmed_in_time() {
    let renewed_after =
        |millis| one_record().delivered(PLAIN, 1, &[0]).after_millis(millis).decided(PLAIN, 1, 0, "renew");
    let taken_over =
        |script: Script| script.after_millis(600).delivered(PLAIN, 2, &[0]).decided(PLAIN, 1, 0, "release");
    taken_over(renewed_after(600)).assert_anomalies("double-lock");
    taken_over(renewed_after(600).outcome("failed")).assert_legal();
    taken_over(renewed_after(1100)).assert_legal();
}

#[test]
fn concurrent_key() {
    let both_out = |script: Script, group| {
        script.delivered(group, 1, &[0]).delivered(group, 2, &[1]).decided(group, 1, 0, "accept")
    };
    both_out(two_of_one_key(), ORDERED).assert_anomalies("concurrent-key");
    two_of_one_key().delivered(ORDERED, 1, &[0, 1]).assert_anomalies("concurrent-key");
    both_out(two_of_one_key(), PLAIN).assert_legal();
    both_out(queue(&[Some(7), Some(8)]), ORDERED).assert_legal();
    both_out(queue(&[None, None]), ORDERED).assert_legal();
    two_of_one_key().accepted(ORDERED, 1, 0).accepted(ORDERED, 2, 1).assert_legal();
}

#[test]
fn key_skip() {
    let end = |script: Script| script.accepted(ORDERED, 2, 1).ends_beside(PLAIN, &[0, 1]);
    end(two_of_one_key()).assert_anomalies("key-skip unfinished-record");
    end(queue(&[Some(7), Some(8)])).assert_anomalies("unfinished-record");
    end(two_of_one_key().accepted(ORDERED, 1, 0).outcome("unknown")).assert_legal();
    end(two_of_one_key().dead_letter(ORDERED, 0)).assert_legal();

    let next_leader_skips = two_of_one_key().delivered(ORDERED, 1, &[0]).delivered(ORDERED, 3, &[1]);
    let accepted_late = next_leader_skips.with(json!({"via": 2, "leader_epoch": 2})).decided(ORDERED, 1, 0, "accept");
    end(accepted_late).assert_anomalies("key-skip");
}

#[test]
fn a_dead_letter_between_two_records_of_a_key_hides_no_skip() {
    let skipped = queue(&[Some(7); 3]).dead_letter(ORDERED, 1).accepted(ORDERED, 1, 2);
    skipped.ends_beside(PLAIN, &[0, 1, 2]).assert_anomalies("key-skip unfinished-record");
}

#[test]
fn key_regression() {
    let goes_back = |group| {
        two_of_one_key().accepted(group, 1, 0).outcome("unknown").delivered(group, 2, &[1]).delivered(group, 3, &[0])
    };
    goes_back(ORDERED).assert_anomalies("key-regression");
    goes_back(ORDERED).with(json!({"began_us": 0})).assert_legal();
    goes_back(PLAIN).assert_legal();
}

#[test]
fn a_group_that_has_confirmed_too_little_makes_the_run_inconclusive() {
    let lacks_acceptances = |outcome| {
        let script = (0..100)
            .fold(queue(&[None; 100]), |script, offset| script.accepted(PLAIN, offset as u64, offset).outcome(outcome));
        let reasons = script.check().1.inconclusive_reasons;
        reasons.iter().any(|reason| reason.contains("confirmed acceptances in the group plain"))
    };
    assert!(lacks_acceptances("unknown"));
    assert!(!lacks_acceptances("ok"));
}

#[test]
fn a_loss_that_the_settings_allow_excuses_what_follows_in_a_share_group() {
    let comes_back = |write_caching: bool| {
        let start = script_with(json!({"workloads": ["shares"], "write_caching": write_caching}));
        let power_loss = start.accepted(PLAIN, 1, 0).fault("power-loss-all", &[1, 2, 3]).settled();
        power_loss.delivered(PLAIN, 2, &[0])
    };
    comes_back(true).assert_anomalies("(delivery-after-acceptance)");
    comes_back(false).assert_anomalies("delivery-after-acceptance");
}
