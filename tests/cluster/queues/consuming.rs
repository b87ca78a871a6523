//! `consume --share`, and the commands that change a share group's offsets.

use std::fs::File;

use serde_json::json;

use super::{assert_contains, wait_for_queue};
use crate::harness::{Cluster, floodmark};

pub fn takes_only_what_it_prints(cluster: &Cluster) {
    cluster.create_topic("mail", "--partitions 1");
    cluster.run("produce mail a b c d e");
    assert_eq!(cluster.run("consume mail --share --group senders --from-beginning -n 2"), "a\nb\n");
    let partition = wait_for_queue(cluster, "senders", "waiting", 3);
    assert_eq!([&partition["committed"], &partition["lag"]], [2, 3]);

    // A record that cannot be printed is released. `--from-beginning` does not move a group that has a start offset.
    let arguments = "consume mail --share --group senders --from-beginning -n 1 --bootstrap-server".split(' ');
    let full_disk = File::create("/dev/full").unwrap();
    let failed = floodmark().args(arguments).arg(cluster.bootstrap()).stdout(full_disk).output().unwrap();
    assert_contains(&String::from_utf8_lossy(&failed.stderr), "No space left");

    let mut endless = cluster.command("consume mail --share --group senders", "");
    endless.wait_for_output("e\n");
    assert_contains(&cluster.command("groups delete senders --yes", "").error_line(), "stop its consumers first");
    endless.stop();
    assert_eq!(endless.stdout(), "c\nd\ne\n");
    let described = &cluster.json("groups describe senders")[0];
    assert_eq!([&described["state"], &described["protocol"]], ["Empty", "share"]);
    let partition = wait_for_queue(cluster, "senders", "waiting", 0);
    assert_eq!([&partition["lag"], &partition["queue"]["redelivered"]], [0, 1]);
    assert_eq!(cluster.run("consume mail --share --group senders --timeout-ms 1"), "");

    for flags in ["", " -g g --until-end", " -g g --key k", " -g g -p 0", " -g g --isolation-level read_committed"] {
        assert_eq!(cluster.command(&format!("consume mail --share{flags}"), "").wait().code(), Some(2), "{flags}");
    }
}

pub fn offsets_are_reset_and_deleted(cluster: &Cluster) {
    cluster.create_topic("tasks", "--partitions 3");
    cluster.run("produce tasks a b c d e f --partitioner round-robin");
    cluster.run("groups reset doers --share --topic tasks --to-offset 1 --yes");
    let consume = |count| {
        let printed = cluster.run(&format!("consume tasks --share --group doers -n {count}"));
        let mut values = Vec::from_iter(printed.lines());
        values.sort_unstable();
        values.concat()
    };
    assert_eq!(consume(3), "def");
    let reset = cluster.json("groups reset doers --shift-by -2 --yes");
    assert_eq!(reset["offsets"][2], json!({ "topic": "tasks", "partition": 2, "from": 2, "to": 0 }));
    assert_eq!(consume(6), "abcdef");

    cluster.run("consume tasks --group readers --until-end");
    let refusal = cluster.command("groups reset readers --share --to-earliest --yes", "").error_line();
    assert_contains(&refusal, "not a share group");
    for group in ["doers", "readers"] {
        let delete_offsets = format!("groups delete {group} --topic tasks --yes");
        cluster.run(&delete_offsets);
        assert_eq!(cluster.json(&format!("groups lag {group}")), json!([]));
        assert_contains(&cluster.command(&delete_offsets, "").error_line(), "has no offsets");
    }
    cluster.run("groups delete doers --yes");
    assert!(!cluster.run("groups list").contains("doers"));
}
