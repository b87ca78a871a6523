//! What an operator sees of damaged files, and whether the advice works.

use std::fs;
use std::path::PathBuf;

use crate::harness::{Cluster, eventually};
use crate::http::Http;

fn first_segment(cluster: &Cluster, partition: &str) -> PathBuf {
    cluster.data(1).join(partition).join("00000000000000000000.log")
}

#[test]
fn health_and_a_metric_report_damaged_segments_on_a_single_node_until_they_are_restored() {
    let mut cluster = Cluster::start(1, &["offsets.topic.num.partitions=1"]);
    cluster.create("t", "");
    for value in ["a", "b", "c"] {
        cluster.run(&format!("produce t {value}"));
        cluster.run("consume t --group g --from-beginning --until-end");
    }
    cluster.process.stop();
    let segments = ["t-0", "__consumer_offsets-0"].map(|partition| first_segment(&cluster, partition));
    let backups = segments.each_ref().map(|segment| fs::read(segment).unwrap());
    for (segment, backup) in segments.iter().zip(&backups) {
        let mut damaged = backup.clone();
        // In the records of the first batch, just past its header.
        damaged[63] ^= 1;
        fs::write(segment, damaged).unwrap();
    }

    cluster.run_again();
    assert!(!cluster.command("consume t --until-end --timeout-ms 1000", "").wait().success());
    Http::to(cluster.console(1)).until_metric("log_damaged_replicas", 2.0);
    let mut health = cluster.command("health", "");
    assert!(!health.wait().success());
    for words in ["t-0", "__consumer_offsets-0", "put the segment back from a backup"] {
        assert!(health.stdout().contains(words), "{}", health.stdout());
    }

    cluster.process.stop();
    segments.iter().zip(&backups).for_each(|(segment, backup)| fs::write(segment, backup).unwrap());
    cluster.run_again();
    eventually("it is healthy", || cluster.command("health", "").wait().success().then_some(()));
    assert_eq!(cluster.run("consume t --until-end"), "a\nb\nc\n");
    cluster.run("produce t d");
    assert_eq!(cluster.run("consume t --group g --until-end"), "d\n");
}

#[test]
fn a_node_whose_data_directory_disappears_stops_and_health_reports_it() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.create("t", "");
    cluster.run("produce t a");
    fs::rename(cluster.data(3), cluster.directory.path().join("elsewhere")).unwrap();
    cluster.process.until_it_says("node 3 is down");
    eventually("it is missed", || (cluster.command("health", "").wait().code() == Some(3)).then_some(()));
    assert_eq!(cluster.run("consume t --until-end"), "a\n");
}
