//! Tests of the commands that find records, take them out of a topic, put them back, and delete them.

mod export_and_import;
mod finding;

use serde_json::Value;

use crate::harness::Cluster;

fn to_json_lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

fn import(cluster: &Cluster, topic: &str, records: impl IntoIterator<Item = Value>) {
    cluster.command(&format!("topics import {topic} --input -"), &to_json_lines(records)).output();
}

/// The lines that a command prints, sorted, because partitions are read in any order.
fn sorted_output(cluster: &Cluster, arguments: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(cluster.run(arguments).lines().map(str::to_owned));
    lines.sort();
    lines
}
