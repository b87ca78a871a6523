//! Tests of the `topics`, `produce` and `consume` commands.

use serde_json::{Value, json};

use crate::harness::{Cluster, Process, floodmark, free_ports, wait_until};

fn json_lines(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn topics_are_created_listed_grown_and_deleted() {
    let cluster = Cluster::start(1, &[]);
    assert_eq!(cluster.run("topics create b --partitions 2 --config segment.ms=5000"), "Created topic b.\n");
    cluster.run("topics create a");
    cluster.run("topics create a --if-not-exists");
    assert!(cluster.command("topics create a", "").error_line().contains("Topic 'a' already exists"));
    assert!(cluster.command("topics create c --replication-factor 2", "").error_line().contains("only 1 broker(s)"));
    assert_eq!(cluster.run("topics list"), "a\nb\n");

    cluster.run("topics alter b --partitions 3");
    let error = cluster.command("topics add-partitions b --partitions 1", "").error_line();
    assert!(error.contains("currently has 3 partition(s)"));
    assert!(cluster.run("topics describe b").contains("partitions 3  segment.ms=5000"));

    assert!(cluster.command("topics delete a", "").error_line().contains("--yes"));
    cluster.run("topics delete a --yes");
    assert_eq!(cluster.run("topics list --json"), "[\"b\"]\n");
    assert!(cluster.command("topics describe a", "").error_line().contains("the topic \"a\" does not exist"));
    let unused_address = format!("127.0.0.1:{}", free_ports(1));
    let error = Process::start(floodmark().args(["topics", "list", "-b", &unused_address])).error_line();
    assert!(error.contains(&format!("cannot reach {unused_address}")));
}

#[test]
fn a_mistyped_topic_or_port_is_pointed_out() {
    let cluster = Cluster::start(1, &[]);
    let notes = || {
        let mut produce = cluster.command("produce ordres a", "");
        produce.output();
        produce.stderr()
    };
    assert!(notes().contains("the topic \"ordres\" did not exist, and was created"));
    assert!(!notes().contains("note"));

    let console_address = cluster.console_url(1).replace("http://", "");
    let error = cluster.command_at(&console_address, "topics list", "").error_line();
    assert!(error.contains("it may be an HTTP port"), "{error}");
}

#[test]
fn the_controller_logs_the_new_leader_after_a_failover() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "--replica-assignment 3:2:1");
    cluster.kill_node(3);
    let is_logged = |id| cluster.log(id).contains("broker 2 leads t-0, in epoch");
    wait_until("the election is logged", || [1, 2].into_iter().any(is_logged));
}

#[test]
fn describe_shows_each_replicas_offsets_and_who_is_out_of_sync() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "--replica-assignment 2:3:1");
    cluster.run("produce t a b");
    cluster.kill_node(3);
    cluster.run("produce t c");
    let bytes = cluster.segment_bytes(2, "t-0").len();
    let log = |broker, end: Option<i64>| {
        let (start, bytes) = end.map(|_| (0, bytes)).unzip();
        json!({ "broker": broker, "log_start": start, "log_end": end, "high_watermark": end, "bytes": bytes })
    };
    let expected = json!({
        "partition": 0, "leader": 2, "leader_epoch": 0, "replicas": [2, 3, 1], "isr": [2, 1], "out_of_sync": [3],
        "logs": [log(2, Some(3)), log(3, None), log(1, Some(3))],
    });
    wait_until("the description is as expected", || cluster.partitions("t")[0] == expected);
    let table = cluster.run("topics describe t");
    assert_eq!(
        table.lines().last().unwrap().split_whitespace().collect::<Vec<_>>().join(" "),
        format!("0 2 0 2,3,1 2,1 3 2:3 3:? 1:3 2:3 3:? 1:3 0 {bytes} B")
    );
}

#[test]
fn produce_follows_its_partitioning_batching_and_acks_flags() {
    let cluster = Cluster::start(1, &["num.partitions=3"]);
    // Runs `produce`, and returns the partition and the record count of each batch that it sent.
    let batches = |arguments: &str, input: &str| {
        let deliveries = json_lines(&cluster.command(&format!("{arguments} --json"), input).output());
        deliveries
            .iter()
            .map(|delivery| (delivery["partition"].as_i64().unwrap(), delivery["records"].as_i64().unwrap()))
            .collect::<Vec<_>>()
    };
    assert_eq!(batches("produce t --partitioner round-robin", "1\n2\n3\n4\n"), [(0, 2), (1, 1), (2, 1)]);
    assert_eq!(batches("produce t --partition 2", "1\n2\n"), [(2, 2)]);
    assert_eq!(batches("produce t --partition 1 --one-at-a-time --acks 1", "1\n2\n"), [(1, 1), (1, 1)]);
    assert_eq!(batches("produce t --key same", "1\n2\n3\n").len(), 1);
    assert_eq!(batches("produce t --partitioner random --acks 0", &"x\n".repeat(300)).len(), 3);
    assert!(cluster.command("produce t --partition 3 x", "").error_line().contains("has no partition 3"));
    let error = cluster.command("produce t --key-separator :", "a:1\nb\n").error_line();
    assert!(error.contains("after writing 1 records: line 2 has no key separator"));
}

#[test]
fn records_are_read_with_keys_and_headers_from_an_offset_or_a_time() {
    let cluster = Cluster::start(1, &[]);
    cluster.command("produce t --key-separator : -H from=shop", "ann:paid\r\n:a:b\n").output();
    assert_eq!(
        cluster.run("consume t --from-beginning -e --print-offset --print-headers --print-key"),
        "0:0\tfrom=shop\tann\tpaid\n0:1\tfrom=shop\t\ta:b\n"
    );
    let second = json_lines(&cluster.run("consume t --from-offset 1 -n 1 --json")).remove(0);
    assert_eq!(
        (&second["key"], &second["value"], &second["headers"]),
        (&json!(""), &json!("a:b"), &json!([{ "name": "from", "value": "shop" }]))
    );

    let after = second["timestamp"].as_i64().unwrap() + 1;
    wait_until("the clock has moved on", || jiff::Timestamp::now().as_millisecond() >= after);
    cluster.run("produce t later");
    assert_eq!(cluster.run(&format!("consume t --from-time {after} -e --print-key")), "null\tlater\n");
    assert_eq!(cluster.run("consume t --from-time 1h -e").lines().count(), 3);
    assert_eq!(cluster.run("consume t --from-time 2999-01-01T00:00:00Z --timeout-ms 1"), "");
    assert!(cluster.command("consume t --from-offset 99", "").error_line().contains("cannot read t-0 at offset 99"));
}

#[test]
fn a_group_resumes_after_exactly_the_records_that_were_printed() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t a b c d");
    assert_eq!(cluster.run("consume t --group g --from-beginning -n 1"), "a\n");
    let mut interrupted = cluster.command("consume t --group g", "");
    interrupted.wait_for_output("d\n");
    interrupted.stop();
    assert_eq!(interrupted.stdout(), "b\nc\nd\n");
    cluster.run("produce t e");
    assert_eq!(cluster.run("consume t --group g --until-end"), "e\n");
}

#[test]
fn a_start_offset_out_of_range_is_not_committed_for_the_group() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t a");
    assert!(cluster.command("consume t -g g --from-offset 999", "").error_line().contains("outside 0..=1"));
    assert_eq!(cluster.run("consume t -g g --until-end"), "a\n");
}

#[test]
fn running_consumers_read_partitions_that_are_added() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t first");
    let mut consumers = ["consume t --from-beginning -n 2", "consume t --from-beginning -n 2 -g g"]
        .map(|arguments| cluster.command(arguments, ""));
    for consumer in &mut consumers {
        consumer.wait_for_output("first");
    }
    cluster.run("topics alter t --partitions 2");
    cluster.run("produce t second --partition 1");
    for consumer in &mut consumers {
        assert_eq!(consumer.output(), "first\nsecond\n");
    }
}

#[test]
fn a_partly_refused_write_says_how_much_was_written() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "--partitions 2 --config max.message.bytes=1000");
    let error =
        cluster.command("produce t --partitioner round-robin", &format!("{}\nshort\n", "x".repeat(2000))).error_line();
    assert!(error.contains("after writing 1 records") && error.contains("max.message.bytes is 1000"), "{error}");
}
