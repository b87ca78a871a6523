//! Tests of how damaged or missing data files are reported to an operator, and of whether the advice in the report
//! works.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Cluster, wait_until};
use crate::http::Http;

fn first_segment(cluster: &Cluster, partition: &str) -> PathBuf {
    cluster.data_directory(1).join(partition).join("00000000000000000000.log")
}

#[test]
fn health_and_a_metric_report_damaged_segments_on_a_single_node_until_they_are_restored() {
    let mut cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    cluster.create_topic("t", "");
    for value in ["a", "b", "c"] {
        cluster.run(&format!("produce t {value}"));
        cluster.run("consume t --group g --from-beginning --until-end");
    }
    cluster.process.stop();
    let segments = ["t-0", "__consumer_offsets-0"].map(|partition| first_segment(&cluster, partition));
    let backups = segments.each_ref().map(|segment| fs::read(segment).unwrap());
    for (segment, backup) in segments.iter().zip(&backups) {
        let mut damaged = backup.clone();
        // Flip a bit in the records of the first batch, just past its 61-byte header.
        damaged[63] ^= 1;
        fs::write(segment, damaged).unwrap();
    }

    cluster.restart();
    assert!(!cluster.command("consume t --until-end --timeout-ms 1000", "").wait().success());
    Http::new(cluster.console_url(1)).wait_for_metric("log_damaged_replicas", 2.0);
    let mut health = cluster.command("health", "");
    assert!(!health.wait().success());
    for expected in ["t-0", "__consumer_offsets-0", "put the segment back from a backup"] {
        assert!(health.stdout().contains(expected), "{}", health.stdout());
    }

    cluster.process.stop();
    for (segment, backup) in segments.iter().zip(&backups) {
        fs::write(segment, backup).unwrap();
    }
    cluster.restart();
    wait_until("the cluster is healthy", || cluster.command("health", "").wait().success());
    assert_eq!(cluster.run("consume t --until-end"), "a\nb\nc\n");
    cluster.run("produce t d");
    assert_eq!(cluster.run("consume t --group g --until-end"), "d\n");
}

#[test]
fn a_node_whose_data_directory_disappears_stops_and_health_reports_it() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create_topic("t", "");
    cluster.run("produce t a");
    fs::rename(cluster.data_directory(3), cluster.directory.path().join("elsewhere")).unwrap();
    cluster.process.wait_for_output("node 3 is down");
    wait_until("the node is known to be down", || cluster.command("health", "").wait().code() == Some(3));
    assert_eq!(cluster.run("consume t --until-end"), "a\n");
}
