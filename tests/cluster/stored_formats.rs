//! Tests that this release opens the data directories that earlier releases wrote. The samples in `tests/data` must
//! never change.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cluster, WAIT_TIMEOUT, wait_until};
use crate::librdkafka::{client_config, poll_records};
use crate::secured::AUTHORIZER;
use crate::transactions::begin_open_transaction;

/// Settings under which no record or committed offset expires, however old the samples get. They also turn on ACLs.
const NOTHING_EXPIRES: [&str; 3] = ["log.retention.ms=-1", "offsets.retention.minutes=2147483647", AUTHORIZER];
const FORMATS: [&str; 3] = ["format-1", "format-2", "format-3"];
const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

/// The path of the sample `name` in `tests/data`.
pub fn stored_data_directory(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

pub fn copy_directory(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

#[test]
fn every_stored_format_opens_with_all_its_data() {
    for format in FORMATS {
        // Git does not store empty folders, and without this one sled's files would not match their checksum file.
        assert_opens_with_all_data(format, |data| fs::create_dir_all(data.join("quorum/sled/blobs")).unwrap());
    }
}

#[test]
fn every_stored_format_opens_with_all_its_data_without_sled_and_after_an_unclean_shutdown() {
    for format in FORMATS {
        assert_opens_with_all_data(format, |data| {
            fs::remove_dir_all(data.join("quorum/sled")).unwrap();
            fs::remove_file(data.join("clean-stop")).unwrap();
        });
    }
}

/// Copies a sample, lets `prepare` change the copy, starts a node on it, and checks everything that
/// [`write_the_data_of_a_new_format`] stored.
fn assert_opens_with_all_data(format: &str, prepare: fn(&Path)) {
    let directory = TempDir::new().unwrap();
    copy_directory(&stored_data_directory(format), &directory.path().join("node-1"));
    prepare(&directory.path().join("node-1"));
    let jaas_config =
        |user| format!("sasl.jaas.config=ScramLoginModule required username=\"{user}\" password=\"{user}-password\";");
    let logins = [
        "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms=SCRAM-SHA-256",
        "super.users=User:admin",
        &jaas_config("admin"),
    ];
    let mut cluster = Cluster::start_in(directory, 1, &[&NOTHING_EXPIRES[..], &logins].concat());
    let log_in = |cluster: &mut Cluster, user| {
        let lines = format!("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\n{}", jaas_config(user));
        cluster.command_config = Some(cluster.write_file(user, &lines));
    };
    let assert_shows = |cluster: &Cluster, arguments: &str, expected: &[&str]| {
        let shown = Vec::from_iter(cluster.run(arguments).split_whitespace().map(String::from)).join(" ");
        for part in expected {
            assert!(shown.contains(part), "{arguments} lacks {part:?}: {shown}");
        }
    };

    log_in(&mut cluster, "alice");
    assert_eq!(cluster.run("topics list"), "orders\n");
    let orders = cluster.run("consume orders --partition 1 --until-end --json");
    for (line, (offset, codec)) in orders.lines().zip(CODECS.into_iter().enumerate()) {
        let record: Value = serde_json::from_str(line).unwrap();
        assert_eq!([&record["offset"], &record["key"], &record["value"]], [&json!(offset), &json!("k"), &json!(codec)]);
        assert!(record["headers"].to_string().contains("shop"), "{line}");
    }
    assert_eq!(orders.lines().count(), CODECS.len());
    cluster.command("produce orders more", "").error_line();

    log_in(&mut cluster, "admin");
    assert_eq!(cluster.run("consume table --until-end --print-key").replace('\t', ":"), "b:2\na:3\nc:4\n");
    assert_shows(&cluster, "configs describe --topic table", &["cleanup.policy compact"]);
    assert_shows(&cluster, "configs describe --cluster", &["message.max.bytes 500000"]);
    assert_shows(&cluster, "configs describe --group consumer", &["consumer.session.timeout.ms 50000"]);
    assert_shows(&cluster, "quotas list", &["alice", "producer_byte_rate", "1000000"]);
    assert_shows(&cluster, "acls list", &["User:alice", "ord", "192.0.2.0/24"]);
    for group in ["classic", "consumer"] {
        assert_shows(&cluster, &format!("groups lag {group}"), &["orders-1 2 5 3"]);
    }

    // The sample's open transaction timed out long ago. It can be aborted only if both its coordinator and its
    // partition have recovered their state of it.
    let state = || cluster.json("transactions describe open")["state"].clone();
    wait_until("the open transaction is aborted", || state() == "CompleteAbort");
    assert_eq!(cluster.run("consume payments --until-end"), "committed\naborted\nopen\nafter\n");
    assert_eq!(cluster.run("consume payments --until-end --isolation-level read_committed"), "committed\nafter\n");
    cluster.run("produce orders more --partition 1");
    let log = cluster.log(1);
    assert!(log.contains(&format!("of cluster {format} ")) && !log.contains("ERROR"), "{log}");
}

#[test]
#[ignore = "adds to tests/data, once for each format: NEW_DATA=format-4"]
fn write_the_data_of_a_new_format() {
    let name = std::env::var("NEW_DATA").unwrap();
    assert!(
        !stored_data_directory(&name).exists(),
        "{name} exists already, and a sample of a released format must never change"
    );
    let settings = [
        &format!("cluster.id={name}"),
        "super.users=User:ANONYMOUS",
        "offsets.topic.num.partitions=1",
        "transaction.state.log.num.partitions=1",
        "metadata.log.max.record.bytes.between.snapshots=1000",
        "log.cleaner.backoff.ms=100",
    ];
    let mut cluster = Cluster::start(1, &[&NOTHING_EXPIRES[..], &settings].concat());
    for arguments in [
        "topics create orders --partitions 2",
        "topics create payments",
        "topics create table --config cleanup.policy=compact --config segment.ms=1 --config min.cleanable.dirty.ratio=0",
        "produce table 1 --key a",
        "produce table 2 --key b",
        "produce table 3 --key a",
        "produce table 4 --key c",
        "configs set --cluster message.max.bytes=500000",
        "configs set --group consumer consumer.session.timeout.ms=50000",
        "quotas set --user alice producer_byte_rate=1000000",
        "acls allow User:alice read --topic ord --prefixed",
        "acls deny User:alice all --topic orders --host 192.0.2.0/24",
    ] {
        cluster.run(arguments);
    }
    wait_until("there is a snapshot", || cluster.data_directory(1).join("quorum/snapshot").exists());
    wait_until("the topic is compacted", || cluster.run("consume table --until-end") == "2\n3\n4\n");
    cluster.command("users set alice", "alice-password\n").output();
    for codec in CODECS {
        cluster.run(&format!("produce orders {codec} --partition 1 --key k --header from=shop --compression {codec}"));
    }
    for protocol in ["classic", "consumer"] {
        let settings = [("group.id", protocol), ("group.protocol", protocol), ("auto.offset.reset", "earliest")];
        let member: BaseConsumer =
            client_config(&cluster, &settings).set("enable.auto.commit", "false").create().unwrap();
        member.subscribe(&["orders"]).unwrap();
        poll_records(&member, 2);
        member.commit_consumer_state(CommitMode::Sync).unwrap();
    }
    begin_open_transaction(&cluster, "committed", "payments").commit_transaction(WAIT_TIMEOUT).unwrap();
    begin_open_transaction(&cluster, "aborted", "payments").abort_transaction(WAIT_TIMEOUT).unwrap();
    let settings = [("transactional.id", "open"), ("transaction.timeout.ms", "20000")];
    let open: BaseProducer = client_config(&cluster, &settings).create().unwrap();
    open.init_transactions(WAIT_TIMEOUT).unwrap();
    open.begin_transaction().unwrap();
    open.send(BaseRecord::<(), _>::to("payments").payload("open")).unwrap();
    open.flush(WAIT_TIMEOUT).unwrap();
    cluster.run("produce payments after");
    assert_eq!(cluster.json("transactions describe open")["state"], "Ongoing");
    cluster.process.stop();
    fs::create_dir_all(stored_data_directory("")).unwrap();
    copy_directory(&cluster.data_directory(1), &stored_data_directory(&name));
}
