//! Tests of the `transactions` command, against transactions that librdkafka has opened.

use rdkafka::producer::Producer;
use serde_json::{Value, json};

use crate::harness::{Cluster, WAIT_TIMEOUT, wait_until};
use crate::transactions::{begin_open_transaction, delete_transaction_state};

#[test]
fn open_transactions_are_shown_and_terminated_and_only_hanging_ones_are_aborted_in_one_partition() {
    let cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "--partitions 2");
    let json_output = |arguments: &str| {
        serde_json::from_str::<Value>(&cluster.run(&format!("transactions {arguments} --json"))).unwrap()
    };
    let error_of = |arguments: &str| cluster.command(&format!("transactions {arguments}"), "").error_line();
    let read_committed = || cluster.run("consume t --until-end --isolation-level read_committed");
    let open = begin_open_transaction(&cluster, "open\x1b", "t");
    let done = begin_open_transaction(&cluster, "done", "t");
    done.commit_transaction(WAIT_TIMEOUT).unwrap();

    assert_eq!((read_committed().as_str(), cluster.run("consume t --until-end").as_str()), ("", "open\x1b\ndone\n"));
    assert!(cluster.run("transactions list --state Ongoing").contains(r"open\u{1b}"));
    assert_eq!(
        (&json_output("describe open\x1b")["partitions"], json_output("find-hanging")),
        (&json!({"t": [0]}), json!([]))
    );
    assert!(error_of("abort t -p 0 --start-offset 0 --yes").contains("does not hang"));
    assert!(error_of("abort t -p 0 --start-offset 7 --yes").contains("no open transaction begins at offset 7"));
    assert!(error_of("describe nobody").contains("nobody") && error_of("list --state Open").contains("Open"));
    assert!(
        error_of("terminate open\x1b").contains("--yes") && error_of("producers t -p 5").contains("no partition 5")
    );
    json_output("terminate open\x1b --yes");
    assert!(open.commit_transaction(WAIT_TIMEOUT).is_err());
    wait_until("the commit is visible", || read_committed() == "done\n");

    let _hanging = begin_open_transaction(&cluster, "lost", "t");
    delete_transaction_state(&cluster);
    cluster.command("produce t --partition 0", "after\n").output();
    assert_eq!((&json_output("find-hanging")[0]["open_from"], read_committed().as_str()), (&json!(4), "done\n"));
    json_output("abort t -p 0 --start-offset 4 --yes");
    assert_eq!((json_output("producers t").as_array().unwrap().len(), read_committed().as_str()), (4, "done\nafter\n"));
}
