//! The filters and ranges of `floodmark consume`, tombstones, and `floodmark topics delete-records`.

use rdkafka::producer::{BaseRecord, Producer};
use serde_json::json;

use super::{import, sorted_output};
use crate::harness::{Cluster, Process, WAIT_TIMEOUT, floodmark, wait_until};
use crate::http::Http;
use crate::librdkafka::{flush_and_list_offsets, idempotent_producer};
use crate::transactions::begin_open_transaction;

const START_MS: i64 = 1_700_000_000_000;

/// Record `n` has the value `vn`, lies in partition `n % 2`, and was written `n` seconds after [`START_MS`].
fn start_with_ten_records() -> Cluster {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "--partitions 2 --config retention.ms=-1");
    let record = |number: i64| {
        json!({
            "partition": number % 2,
            "timestamp": START_MS + 1000 * number,
            "key": format!("k{}", number % 3),
            "value": format!("v{number}"),
            "headers": [{ "name": if number < 2 { "early" } else { "late" }, "value": number.to_string() }],
        })
    };
    import(&cluster, "t", (0..10).map(record));
    cluster
}

#[test]
fn records_are_chosen_by_key_text_header_and_range() {
    let cluster = start_with_ten_records();
    for (flags, expected) in [
        ("--until-end --key k0", "v0 v3 v6 v9"),
        ("--until-end --key k", ""),
        ("--until-end --contains v7", "v7"),
        ("--until-end --header early", "v0 v1"),
        ("--until-end --header late=4", "v4"),
        ("--until-end --header late --key k1", "v4 v7"),
        ("--to-offset 2", "v0 v1 v2 v3"),
        ("--from-offset 4 --to-offset 99", "v8 v9"),
        ("--from-time 1700000002000 --to-time 1700000005000", "v2 v3 v4"),
        ("--last 3", "v7 v8 v9"),
        ("--last 2 --key k1", "v4 v7"),
        ("--last 2 --partition 0 --to-offset 3", "v2 v4"),
        ("--last 99 --header early", "v0 v1"),
    ] {
        assert_eq!(sorted_output(&cluster, &format!("consume t {flags}")).join(" "), expected, "{flags}");
    }
    assert!(cluster.command("consume t --from-offset 3 --to-offset 2", "").error_line().contains("after --to-offset"));
    assert_eq!(cluster.command("consume t --group g --key k0", "").wait().code(), Some(2));
}

#[test]
fn a_range_of_time_has_the_records_with_those_timestamps_wherever_they_lie() {
    let cluster = Cluster::start(1, &["log.retention.ms=-1"]);
    cluster.create_topic("t", "");
    let record = |second: i64| json!({ "timestamp": START_MS + 1000 * second, "value": format!("at-{second}") });
    import(&cluster, "t", [9, 3, 1, 7, 4].map(record));
    assert_eq!(cluster.run("consume t --from-time 1700000003000 --to-time 1700000007000"), "at-3\nat-4\n");
    assert_eq!(cluster.run("consume t --to-time 1700000007000 --last 2"), "at-1\nat-4\n");
    assert_eq!(cluster.run("topics export t --output - --from-time 1700000007000").lines().count(), 2);
    let console = Http::new(cluster.console_url(1));
    let page = console.page_text("/search?topic=t&from=2023-11-14T22:13:23Z&to=2023-11-14T22:13:27Z");
    assert_eq!(
        ["at-1", "at-3", "at-4", "at-7", "at-9"].map(|value| page.contains(value)),
        [false, true, true, false, false]
    );
}

#[test]
fn a_transaction_marker_with_the_present_time_does_not_end_a_range_of_old_records() {
    let cluster = Cluster::start(1, &["log.retention.ms=-1"]);
    let import_old = |value| import(&cluster, "t", [json!({ "timestamp": START_MS, "value": value })]);
    cluster.create_topic("t", "");
    import_old("first");
    let producer = idempotent_producer(&cluster, &[("transactional.id", "old")]);
    producer.init_transactions(WAIT_TIMEOUT).unwrap();
    producer.begin_transaction().unwrap();
    producer.send(BaseRecord::<(), _, _>::with_opaque_to("t", 0).timestamp(START_MS).payload("second")).unwrap();
    flush_and_list_offsets(&producer);
    producer.commit_transaction(WAIT_TIMEOUT).unwrap();
    wait_until("the marker is written", || {
        cluster.run("consume t --until-end --isolation-level read_committed").contains("second")
    });
    import_old("third");
    cluster.run("produce t new");
    assert_eq!(cluster.run("consume t --to-time 1h"), "first\nsecond\nthird\n");
    cluster.run("topics delete-records t --before-time 1h --yes");
    assert_eq!(cluster.run("consume t --until-end"), "new\n");
}

#[test]
fn a_key_is_found_whichever_client_has_hashed_it_and_a_named_partitioner_agrees_with_librdkafka() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "--partitions 17");
    let keys = ["ann", "bob", "customer-1234567"];
    for (partitioner, name) in [("murmur2", "murmur2"), ("consistent", "crc32"), ("fnv1a", "fnv1a")] {
        let producer = idempotent_producer(&cluster, &[("partitioner", partitioner)]);
        for (number, key) in keys.into_iter().enumerate() {
            producer.send(BaseRecord::with_opaque_to("t", number).key(key).payload(name)).unwrap();
        }
        flush_and_list_offsets(&producer);
        for key in keys {
            assert!(cluster.run(&format!("consume t --until-end --key {key} --partitioner {name}")).contains(name));
        }
    }
    assert_eq!(sorted_output(&cluster, "consume t --until-end --key ann"), ["crc32", "fnv1a", "murmur2"]);
}

#[test]
fn the_last_records_and_an_export_pass_over_aborted_transactions() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t first second");
    begin_open_transaction(&cluster, "aborted", "t").abort_transaction(WAIT_TIMEOUT).unwrap();
    cluster.run("produce t third");
    let last_two = "consume t --last 2 --isolation-level read_committed";
    wait_until("the transaction has ended", || cluster.run(last_two) == "second\nthird\n");
    assert!(!cluster.run("topics export t --output -").contains("aborted"));
    assert!(cluster.run("topics export t --output - --isolation-level read_uncommitted").contains("aborted"));
}

#[test]
fn a_tombstone_has_a_null_value_and_an_empty_value_is_not_one() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t --key a --tombstone");
    cluster.command("produce t --key-separator : --null-marker NULL", "b:NULL\nc:\n").output();
    let is_null = |key| cluster.json(&format!("consume t --until-end --key {key}"))["value"].is_null();
    assert_eq!(["a", "b", "c"].map(is_null), [true, true, false]);
}

#[test]
fn records_are_deleted_only_after_confirmation_and_only_as_far_as_asked() {
    let cluster = start_with_ten_records();
    let left = || sorted_output(&cluster, "consume t --until-end").join(" ");
    cluster.run("topics delete-records t --all --dry-run");
    assert!(cluster.command("topics delete-records t --all", "").error_line().contains("--yes"));
    assert!(
        cluster.command("topics delete-records t --before-offset 6 --yes", "").error_line().contains("past the end")
    );
    assert_eq!(left(), "v0 v1 v2 v3 v4 v5 v6 v7 v8 v9");
    cluster.run("topics delete-records t --before-time 1700000003000 --yes");
    assert_eq!(left(), "v3 v4 v5 v6 v7 v8 v9");
    cluster.run("topics delete-records t --partition 1 --before-offset 4 --yes");
    assert_eq!(left(), "v4 v6 v8 v9");
    cluster.run("topics delete-records t --all --yes");
    assert_eq!(left(), "");
}

#[test]
fn even_a_dry_run_says_that_a_compacted_topics_records_cannot_be_deleted() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("compacted", "--config cleanup.policy=compact");
    let error = cluster.command("topics delete-records compacted --all --dry-run", "").error_line();
    assert!(error.contains("cleanup.policy"), "{error}");
}

#[test]
fn json_output_has_no_character_that_controls_a_terminal() {
    let cluster = Cluster::start(1, &[]);
    let value = "é\u{9b}2J\x7f\x1b.";
    cluster.run(&format!("produce t {value}"));
    assert!(!cluster.run("consume t --until-end --json").trim_end().contains(char::is_control));
    assert_eq!(cluster.json("consume t --until-end")["value"], value);
    let segment = cluster.data_directory(1).join("t-0/00000000000000000000.log");
    for flags in [&["--records"][..], &["--records", "--json"]] {
        let dump = Process::start(floodmark().args(["dump", "segment"]).arg(&segment).args(flags)).output();
        assert!(dump.contains(r"é\u009b2J"), "{dump:?}");
    }
}
