//! Sends the same requests to Floodmark and to Apache Kafka, and compares the responses field by field.
//!
//! Kafka's responses are recorded in `kafka/`, one file for each scenario, so an ordinary run needs no Java. `cargo
//! test --test parity -- --ignored` records them again, and needs Java and Maven.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "these tests run on the real machine")]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod client;
mod comparison;
mod differences;
#[path = "../harness/mod.rs"]
mod harness;
#[path = "../harness/kafka.rs"]
mod kafka;
mod requests;
mod scenarios;
mod secured;
mod share_consumer;
mod transactional_producer;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use client::ParityClient;
use harness::Cluster;
use scenarios::Scenario;

/// The settings of every node, in both Floodmark and Kafka.
const SETTINGS: [&str; 15] = [
    "default.replication.factor=3",
    "min.insync.replicas=2",
    "offsets.topic.num.partitions=1",
    "transaction.state.log.num.partitions=1",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms=200",
    "group.initial.rebalance.delay.ms=0",
    "group.consumer.assignment.interval.ms=0",
    "group.consumer.assignor.offload.enable=false",
    "group.streams.initial.rebalance.delay.ms=0",
    "group.streams.assignment.interval.ms=0",
    "group.share.assignment.interval.ms=0",
    "group.share.assignor.offload.enable=false",
    "share.coordinator.state.topic.num.partitions=1",
    "log.retention.hours=240",
    "log.retention.check.interval.ms=200",
];

fn recording_path(scenario: &str) -> PathBuf {
    format!("{}/tests/parity/kafka/{scenario}.jsonl", env!("CARGO_MANIFEST_DIR")).into()
}

/// The settings of a cluster, and the named scenarios to run on it.
type Suite = (Vec<&'static str>, &'static [(&'static str, Scenario)]);

fn suites() -> [Suite; 2] {
    [(SETTINGS.into(), scenarios::ALL), (secured::settings(), secured::ALL)]
}

/// Every pair of API key and version that Floodmark serves.
fn served_versions() -> BTreeSet<(i16, i16)> {
    let served = floodmark_broker::served_versions();
    served.flat_map(|(key, versions)| versions.map(move |version| (key, version))).collect()
}

#[tokio::test]
async fn every_api_at_every_version_responds_as_kafka_does() {
    let mut all_differences = Vec::new();
    let mut uncovered = served_versions();
    for (settings, scenarios) in suites() {
        let cluster = Cluster::start(3, &settings);
        let mut client = ParityClient::new(cluster.port).await;
        for (name, scenario) in scenarios {
            scenario(&mut client).await;
            let recorded = comparison::parse_recording(&fs::read_to_string(recording_path(name)).unwrap());
            all_differences.extend(comparison::compare(name, &recorded, &client.take_recorded()));
        }
        uncovered = &uncovered - &client.covered_versions();
    }
    differences::assert_all_deliberate(&all_differences);
    assert!(uncovered.is_empty(), "no scenario sends these API keys and versions: {uncovered:?}");
}

#[tokio::test]
#[ignore = "needs Java and Maven, and rewrites the recordings"]
async fn record_kafka() {
    for (settings, scenarios) in suites() {
        let plugin = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parity/DiscardTelemetry.java");
        let settings = [&settings[..], &["metric.reporters=DiscardTelemetry"]].concat();
        let cluster = kafka::Cluster::start_with_plugins(&settings, &[plugin]);
        let mut client = ParityClient::new(cluster.port).await;
        for (name, scenario) in scenarios {
            scenario(&mut client).await;
            fs::write(recording_path(name), comparison::render_recording(&client.take_recorded())).unwrap();
        }
    }
}
