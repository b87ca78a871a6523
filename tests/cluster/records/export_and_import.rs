//! `floodmark topics export` and `floodmark topics import`.

use std::fs;
use std::io::Write;
use std::process::Command;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use serde_json::json;

use super::{sorted_output, to_json_lines};
use crate::harness::{Cluster, WAIT_TIMEOUT, wait_until};
use crate::librdkafka::{flush_and_list_offsets, idempotent_producer};
use crate::transactions::begin_open_transaction;

fn export(cluster: &Cluster, topic: &str) -> Vec<String> {
    sorted_output(cluster, &format!("topics export {topic} --output -"))
}

#[test]
fn a_topic_comes_back_with_its_partitions_timestamps_headers_nulls_and_binary_data() {
    let cluster = Cluster::start(1, &["log.retention.ms=-1", "num.partitions=3"]);
    cluster.create_topic("original", "");
    let producer = idempotent_producer(&cluster, &[("compression.type", "zstd")]);
    let large = vec![0xfe; 700_000];
    let fields: [Option<&[u8]>; 6] =
        [None, Some(b""), Some(b"null"), Some(b"\xff\0\r\n"), Some("\u{feff}é\"\n".as_bytes()), Some(&large)];
    for (number, field) in fields.into_iter().enumerate() {
        let small_field = field.filter(|bytes| bytes.len() < 100);
        let header = Header { key: "twice", value: small_field };
        let mut record = BaseRecord::<[u8], [u8], _>::with_opaque_to("original", number)
            .partition(number as i32 % 3)
            .timestamp(1_700_000_000_000 - number as i64)
            .headers(OwnedHeaders::new().insert(header.clone()).insert(header));
        record.key = small_field;
        record.payload = field;
        producer.send(record).unwrap();
    }
    flush_and_list_offsets(&producer);

    let path = cluster.directory.path().join("original.jsonl").display().to_string();
    assert_eq!(cluster.json(&format!("topics export original --output {path}"))["records"], 6);
    cluster.create_topic("copy", "");
    assert_eq!(cluster.json(&format!("topics import copy --input {path}"))["records"], 6);
    assert_eq!(export(&cluster, "copy"), export(&cluster, "original"));
    let binary = json!({ "base64": "/wANCg==" });
    let header = json!({ "name": "twice", "value": binary });
    assert_eq!(
        cluster.json("consume copy --partition 0 --last 1"),
        json!({
            "partition": 0, "offset": 1, "timestamp": 1_699_999_999_997_i64,
            "key": binary, "value": binary, "headers": [header, header],
        })
    );

    let saved = fs::read(&path).unwrap();
    assert!(
        cluster.command(&format!("topics export copy --output {path}"), "").error_line().contains("exists already")
    );
    assert_eq!(fs::read(&path).unwrap(), saved);
    assert_eq!(cluster.run("topics export original --output - --partition 1 --to-offset 1").lines().count(), 1);
}

#[test]
fn a_file_is_imported_alike_however_it_was_saved() {
    let cluster = Cluster::start(1, &[]);
    let clean = to_json_lines([json!({ "key": "é", "value": "one" }), json!({ "value": "two" })]);
    let with_mark = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let files: [Vec<u8>; 7] = [
        clean.clone().into(),
        clean.trim_end().into(),
        clean.replace('\n', "\r").into(),
        clean.replace('\n', " \n\n").into(),
        with_mark.clone().into(),
        with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_mark.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for (number, content) in files.into_iter().enumerate() {
        let path = cluster.directory.path().join(format!("file-{number}"));
        fs::write(&path, content).unwrap();
        cluster.create_topic(&format!("t{number}"), "");
        cluster.run(&format!("topics import t{number} --input {}", path.display()));
        assert_eq!(
            cluster.run(&format!("consume t{number} --until-end --print-key")),
            "é\tone\nnull\ttwo\n",
            "{number}"
        );
    }
}

#[test]
fn a_bad_line_is_named_with_how_much_was_written_and_the_import_can_go_on_from_there() {
    let cluster = Cluster::start(1, &[]);
    let file_with = |second: &str| format!("{{\"value\":\"one\"}}\n{second}\n{{\"value\":\"three\"}}\n");
    for (number, (line, cause)) in [
        (r#"{"value":"cut off"#, "EOF while parsing"),
        (r#"{"key":"k"}"#, "missing field `value`"),
        (r#"{"value":"v","vaule":"w"}"#, "unknown field `vaule`"),
        (r#"{"value":{"order":1}}"#, "must be a string, null or"),
        (r#"{"value":{"base64":"!"}}"#, "bad base64"),
        (r#"{"value":"v","partition":1}"#, "it is for partition 1"),
        (r#"{"value":"v","\u001b[2J":1}"#, r"unknown field `\u{1b}[2J`"),
        (r#"[0,0,0,"k","v",[]]"#, "not a JSON object"),
    ]
    .into_iter()
    .enumerate()
    {
        let import = format!("topics import t{number} --input -");
        cluster.create_topic(&format!("t{number}"), "");
        let error = cluster.command(&import, &file_with(line)).error_line();
        for expected in ["after writing 1 record (--from-line 2 ", "line 2: ", cause] {
            assert!(error.contains(expected), "{error}");
        }
        cluster.command(&format!("{import} --from-line 2"), &file_with(r#"{"value":"two"}"#)).output();
        assert_eq!(cluster.run(&format!("consume t{number} --until-end")), "one\ntwo\nthree\n");
    }
    assert!(cluster.command("topics import absent --input -", "").error_line().contains("absent"));
}

#[test]
fn an_import_says_when_the_topic_would_not_keep_the_timestamps_or_the_records() {
    let cluster = Cluster::start(1, &[]);
    let old_record = to_json_lines([json!({ "timestamp": 1_000_000_000_000_i64, "value": "v" })]);
    cluster.create_topic("stamped", "--config message.timestamp.type=LogAppendTime");
    assert!(cluster.command("topics import stamped --input -", &old_record).error_line().contains("LogAppendTime"));
    cluster.command("topics import stamped --input - --new-timestamps", &old_record).output();
    cluster.create_topic("plain", "");
    let error = cluster.command("topics import plain --input -", &old_record).error_line();
    assert!(error.contains("line 1: ") && error.contains("older than the retention.ms"), "{error}");
    assert_eq!(cluster.run("consume plain --until-end"), "");
    let output = cluster.command("topics import plain --input - --allow-expired", &old_record).output();
    assert_eq!(output, "Imported 1 record into plain.\n");
}

#[test]
fn a_line_that_the_broker_refuses_is_named_and_exactly_the_lines_before_it_are_written() {
    let cluster = Cluster::start(1, &["num.partitions=2"]);
    let good = |number: i32| json!({ "partition": number % 2, "key": number.to_string(), "value": number.to_string() });
    for (topic, setting, refused, cause) in [
        (
            "future",
            "message.timestamp.after.max.ms=60000",
            json!({ "timestamp": i64::MAX, "value": "v" }),
            "out of range",
        ),
        ("past", "message.timestamp.before.max.ms=60000", json!({ "timestamp": 5, "value": "v" }), "out of range"),
        ("keyless", "cleanup.policy=compact", json!({ "value": "v" }), "key"),
        ("large", "max.message.bytes=1000", json!({ "value": "v".repeat(1000) }), "--compression"),
    ] {
        cluster.create_topic(topic, &format!("--config {setting} --config retention.ms=-1"));
        let file = to_json_lines([good(1), good(2), refused, good(4), good(5)]);
        let error = cluster.command(&format!("topics import {topic} --input -"), &file).error_line();
        for expected in ["after writing 2 records (--from-line 3 ", "line 3: ", cause] {
            assert!(error.contains(expected), "{error}");
        }
        assert_eq!(sorted_output(&cluster, &format!("consume {topic} --until-end")), ["1", "2"]);
    }
}

#[test]
fn an_import_fails_if_its_topic_is_created_again_meanwhile() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "");
    let fifo = cluster.directory.path().join("fifo");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    let mut import = cluster.command(&format!("topics import t --input {}", fifo.display()), "");
    let mut input = fs::File::create(&fifo).unwrap();
    writeln!(input, "{}", json!({ "value": "v".repeat(950_000) })).unwrap();
    wait_until("the first line is written", || !cluster.run("consume t --until-end").is_empty());
    cluster.run("topics delete t --yes");
    cluster.create_topic("t", "");
    drop(input);
    assert_eq!(import.wait().code(), Some(1));
    let error = import.stderr();
    assert!(error.contains("deleted and created again"), "{error}");
}

#[test]
fn an_export_waits_for_an_open_transaction_that_hides_later_records() {
    let cluster = Cluster::start(1, &[]);
    cluster.create_topic("t", "");
    let open = begin_open_transaction(&cluster, "open", "t");
    cluster.run("produce t later");
    let mut export = cluster.command("topics export t --output -", "");
    export.wait_for_output("transaction");
    open.commit_transaction(WAIT_TIMEOUT).unwrap();
    assert_eq!(export.output().lines().count(), 2);
}
