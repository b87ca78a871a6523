//! `floodmark transactions`, on librdkafka's transactions.

use rdkafka::producer::Producer;
use serde_json::{Value, json};

use crate::harness::{Cluster, PATIENCE, eventually};
use crate::transactions::{leave_open, make_coordinators_forget};

#[test]
fn open_transactions_are_shown_and_terminated_and_only_hanging_ones_are_aborted_in_one_partition() {
    let cluster = Cluster::start(3, &[]);
    cluster.create("t", "--partitions 2");
    let ask =
        |words: &str| serde_json::from_str::<Value>(&cluster.run(&format!("transactions {words} --json"))).unwrap();
    let refusal = |words: &str| cluster.command(&format!("transactions {words}"), "").error_line();
    let committed = || cluster.run("consume t --until-end --isolation-level read_committed");
    let (open, done) = (leave_open(&cluster, "open\x1b", "t"), leave_open(&cluster, "done", "t"));
    done.commit_transaction(PATIENCE).unwrap();

    assert_eq!((committed().as_str(), cluster.run("consume t --until-end").as_str()), ("", "open\x1b\ndone\n"));
    assert!(cluster.run("transactions list --state Ongoing").contains(r"open\u{1b}"));
    assert_eq!((&ask("describe open\x1b")["partitions"], ask("find-hanging")), (&json!({"t": [0]}), json!([])));
    assert!(refusal("abort t -p 0 --start-offset 0 --yes").contains("does not hang"));
    assert!(refusal("abort t -p 0 --start-offset 7 --yes").contains("no open transaction begins at offset 7"));
    assert!(refusal("describe nobody").contains("nobody") && refusal("list --state Open").contains("Open"));
    assert!(refusal("terminate open\x1b").contains("--yes") && refusal("producers t -p 5").contains("no partition 5"));
    ask("terminate open\x1b --yes");
    assert!(open.commit_transaction(PATIENCE).is_err());
    eventually("the commit is visible", || (committed() == "done\n").then_some(()));

    let _lost = leave_open(&cluster, "lost", "t");
    make_coordinators_forget(&cluster);
    cluster.command("produce t --partition 0", "after\n").output();
    assert_eq!((&ask("find-hanging")[0]["open_from"], committed().as_str()), (&json!(4), "done\n"));
    ask("abort t -p 0 --start-offset 4 --yes");
    assert_eq!((ask("producers t").as_array().unwrap().len(), committed().as_str()), (4, "done\nafter\n"));
}
