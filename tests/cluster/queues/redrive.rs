//! Dead letters that wait, and `groups redrive`.

use serde_json::{Value, json};

use super::{Worker, assert_contains, configure_group, wait_for_queue};
use crate::harness::{Cluster, eventually, wait_until};
use crate::http::Http;

pub const DEAD_LETTER_TOPIC_FLAGS: &str = "--config errors.deadletterqueue.group.enable=true";

/// The group settings that copy a record to `topic` after two attempts.
pub fn dead_letter_settings(topic: &str) -> String {
    let copying = "errors.deadletterqueue.copy.record.enable=true";
    format!("errors.deadletterqueue.topic.name={topic} {copying} share.delivery.count.limit=2")
}

/// The message of the problem that `floodmark health` reports about the dead letters of `group`.
pub fn find_health_problem(cluster: &Cluster, group: &str) -> Option<String> {
    let mut health = cluster.command("health --json", "");
    health.wait();
    let report: Value = serde_json::from_str(&health.stdout()).unwrap();
    let waiting =
        report["problems"].as_array().unwrap().iter().filter(|problem| problem["kind"] == "dead_letters_waiting");
    waiting.map(|problem| problem["message"].as_str().unwrap().to_owned()).find(|message| message.contains(group))
}

pub fn dead_letters_wait_for_their_topic_and_are_sent_back_once(cluster: &Cluster) {
    cluster.create_topic("bills", "--partitions 1");
    cluster.run("produce bills poison --key ann");
    configure_group(cluster, "payers", &(dead_letter_settings("dlq.bills") + " share.auto.offset.reset=earliest"));
    let mut worker = Worker::join(cluster, "payers", "bills");
    assert_eq!([worker.acquire(1), worker.acquire(1)], [[0], [0]]);
    worker.leave();

    let message = eventually("health says why the dead letter waits", || find_health_problem(cluster, "payers"));
    assert_contains(&message, "dlq.bills");
    let partition = wait_for_queue(cluster, "payers", "unwritten_dead_letters", 1);
    assert_contains(partition["queue"]["dead_letter_problem"].as_str().unwrap(), "dlq.bills");
    let consoles = [1, 2, 3].map(|id| Http::new(cluster.console_url(id)));
    for console in &consoles {
        console.wait_for_metric("cluster_problems{kind=\"dead_letters_waiting\"}", 1.0);
    }
    let leader = cluster.partitions("bills")[0]["leader"].as_u64().unwrap();
    let blocked = r#"share_dead_letters_blocked_seconds{group="payers",topic="bills",reason="topic_missing"}"#;
    assert!(consoles[leader as usize - 1].metric(blocked).is_some());
    assert_contains(&consoles[0].wait_for_text("/", "payers"), "dlq.bills");
    consoles[0].wait_for_text("/group?id=payers", "dlq.bills");

    for command in ["delete payers", "delete payers --topic bills", "reset payers --topic bills --to-latest"] {
        let mut refused = cluster.command(&format!("groups {command} --yes"), "");
        assert!(!refused.wait().success(), "{command}");
        assert_contains(&refused.stderr(), "Dead letters from bills-0 have yet to be written to dlq.bills");
    }

    cluster.create_topic("dlq.bills", &format!("--partitions 1 {DEAD_LETTER_TOPIC_FLAGS}"));
    wait_until("the dead letter is written", || find_health_problem(cluster, "payers").is_none());
    assert_eq!(wait_for_queue(cluster, "payers", "dead", 1)["lag"], 0);

    let preview = cluster.run("groups redrive payers --dry-run");
    assert_contains(&preview, "bills-0");
    assert_contains(&preview, "every other group");
    assert_contains(&cluster.command("groups redrive payers", "").error_line(), "--yes");
    assert_eq!(cluster.json("groups redrive payers --yes")["sent"], 1);
    assert_eq!(cluster.json("groups redrive payers --yes")["sent"], 0);
    let again = cluster.run("consume bills --share --group payers -n 1 --print-offset --print-headers --print-key");
    assert_eq!(again, "0:1\t\tann\tpoison\n");
}

/// A line for `topics import`: a dead letter in partition 0, of the record at `offset` in partition 0 of `topic`.
fn dead_letter(group: &str, topic: &str, offset: &str, key: Option<&str>, value: Option<&str>) -> Value {
    let headers = [("group", group), ("topic", topic), ("partition", "0"), ("offset", offset)];
    let headers = headers.map(|(name, value)| json!({ "name": format!("__dlq.errors.{name}"), "value": value }));
    json!({ "partition": 0, "key": key, "value": value, "headers": headers })
}

fn import(cluster: &Cluster, topic: &str, lines: &[Value]) {
    let input = Vec::from_iter(lines.iter().map(Value::to_string)).join("\n");
    cluster.command(&format!("topics import {topic} --input -"), &input).output();
}

pub fn keys_keep_their_order_and_nothing_is_left_out_silently(cluster: &Cluster) {
    for (topic, partitions) in [("orders", 1), ("salaries", 1), ("dlq.shared", 2)] {
        cluster.create_topic(topic, &format!("--partitions {partitions}"));
    }
    cluster.run("groups reset shop --share --topic orders --to-earliest --yes");
    let of_ann = |offset, value| dead_letter("shop", "orders", offset, Some("ann"), value);
    let mut in_other_partition = of_ann("2", Some("second"));
    in_other_partition["partition"] = json!(1);
    let mut with_own_header = of_ann("1", Some("first"));
    with_own_header["headers"].as_array_mut().unwrap().insert(0, json!({ "name": "trace", "value": "7" }));
    let lines = [
        of_ann("10", None),
        of_ann("3", Some("third")),
        in_other_partition,
        with_own_header,
        of_ann("3", Some("third")),
        of_ann("three", Some("malformed")),
        dead_letter("shop", "orders", "4", None, None),
        dead_letter("others", "orders", "5", None, Some("foreign")),
        dead_letter("shop", "deleted", "6", None, Some("homeless")),
        dead_letter("shop", "salaries", "7", None, Some("forged")),
    ];
    import(cluster, "dlq.shared", &lines);

    let redrive = "groups redrive shop --dead-letter-topic dlq.shared --yes";
    assert_contains(&cluster.command(redrive, "").error_line(), "--skip-topic deleted");
    let redrive = format!("{redrive} --skip-topic deleted");
    assert_contains(&cluster.command(&redrive, "").error_line(), "--allow-topic salaries");
    let report = cluster.json(&format!("{redrive} --skip-topic salaries"));
    let left_out =
        json!({ "duplicates": 1, "without_record": 1, "malformed": 1, "of_skipped_topics": 2, "of_other_groups": 1 });
    assert_eq!(report["left_out"], left_out);
    assert_eq!(report["destinations"], json!([{ "topic": "orders", "partition": 0, "records": 4 }]));
    assert_eq!(
        cluster.run("consume orders --until-end --print-headers"),
        "trace=7\tfirst\n\tsecond\n\tthird\n\tnull\n"
    );

    // Each group has its own progress in a topic that they share.
    let other = cluster.json("groups redrive others --dead-letter-topic dlq.shared --allow-topic orders --yes");
    assert_eq!(other["sent"], 1);
}

pub fn a_failed_redrive_goes_on_where_it_stopped(cluster: &Cluster) {
    cluster.create_topic("photos", "--partitions 1 --config max.message.bytes=1000");
    cluster.create_topic("dlq.photos", "--partitions 1");
    let fits_if_compressed = "x".repeat(2000);
    let large = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(2000));
    let letter = |offset, value| dead_letter("album", "photos", offset, None, Some(value));
    import(cluster, "dlq.photos", &[letter("0", &fits_if_compressed), letter("1", &large), letter("2", "after")]);

    let redrive = "groups redrive album --dead-letter-topic dlq.photos --allow-topic photos --yes";
    assert_contains(&cluster.command(redrive, "").error_line(), "stopped after sending 1 of 3 records");
    cluster.run("configs set --topic photos max.message.bytes=10000");
    wait_until("the leader takes the large record", || cluster.command(redrive, "").wait().success());
    assert_eq!(cluster.run("consume photos --until-end"), format!("{fits_if_compressed}\n{large}\nafter\n"));
}

pub fn a_record_that_fits_only_when_compressed_is_sent(cluster: &Cluster) {
    cluster.create_topic("scans", "--partitions 1 --config max.message.bytes=100000");
    cluster.create_topic("dlq.scans", "--partitions 1");
    let random_text = |length| String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(length));
    // The repeats lie further apart than gzip looks back.
    let fits_only_with_zstd = random_text(50_000).repeat(4);
    let letter = |offset, value| dead_letter("archive", "scans", offset, None, Some(value));
    import(cluster, "dlq.scans", &[letter("0", &fits_only_with_zstd), letter("1", "after")]);

    cluster.run("groups redrive archive --dead-letter-topic dlq.scans --allow-topic scans --yes");
    assert!(cluster.run("consume scans --until-end") == format!("{fits_only_with_zstd}\nafter\n"));
}
