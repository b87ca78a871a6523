//! The same requests to Floodmark and to Apache Kafka, with the replies compared field by field.
//!
//! Kafka's are in `kafka/`. `cargo test --test parity -- --ignored` records them again, and needs Java and Maven.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "these tests run on the real machine")]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod differences;
#[path = "../harness/mod.rs"]
mod harness;
#[path = "../harness/kafka.rs"]
mod kafka;
mod reply;
mod requests;
mod scenarios;
mod talk;
mod transactor;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use harness::Cluster;
use talk::Talk;

const SETTINGS: [&str; 10] = [
    "default.replication.factor=3",
    "min.insync.replicas=2",
    "offsets.topic.num.partitions=1",
    "transaction.state.log.num.partitions=1",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms=200",
    "group.initial.rebalance.delay.ms=0",
    "group.consumer.assignment.interval.ms=0",
    "group.consumer.assignor.offload.enable=false",
    "log.retention.hours=240",
    "log.retention.check.interval.ms=200",
];

fn recording(scenario: &str) -> PathBuf {
    format!("{}/tests/parity/kafka/{scenario}.jsonl", env!("CARGO_MANIFEST_DIR")).into()
}

#[tokio::test]
async fn every_api_at_every_version_answers_as_kafka_does() {
    let cluster = Cluster::start(3, &SETTINGS);
    let (mut talk, mut found) = (Talk::new(cluster.port).await, Vec::new());
    for (name, scenario) in scenarios::ALL {
        scenario(&mut talk).await;
        found.extend(reply::compare(
            name,
            &reply::parse(&fs::read_to_string(recording(name)).unwrap()),
            &talk.take_replies(),
        ));
    }
    differences::require_all_deliberate(&found);
    let served =
        floodmark_broker::served_versions().flat_map(|(key, versions)| versions.map(move |version| (key, version)));
    assert_eq!(Vec::from_iter(BTreeSet::from_iter(served).difference(&talk.covered)), [&(0, 0); 0], "not compared");
}

#[tokio::test]
#[ignore = "needs Java and Maven, and rewrites the recordings"]
async fn record_kafka() {
    let cluster = kafka::Cluster::start(&SETTINGS);
    let mut talk = Talk::new(cluster.port).await;
    for (name, scenario) in scenarios::ALL {
        scenario(&mut talk).await;
        fs::write(recording(name), reply::render(&talk.take_replies())).unwrap();
    }
}
