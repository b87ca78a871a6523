//! What each node runs, and how much each partition holds.

use crate::harness::{Cluster, Process, floodmark};
use crate::http::Http;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[test]
fn every_nodes_version_is_in_its_first_log_line_health_the_quorum_and_the_console() {
    let cluster = Cluster::start(3, &[]);
    assert!(cluster.log(1).lines().next().unwrap().contains(VERSION), "{}", cluster.log(1));
    assert!(cluster.run("health --wait").contains(VERSION));
    assert_eq!(cluster.json("health")["versions"].to_string().matches(VERSION).count(), 3);
    assert_eq!(cluster.run("quorum describe").matches(VERSION).count(), 3);
    Http::new(cluster.console_url(1)).wait_for_text("/", &format!("Broker 3 up {VERSION}"));
}

#[test]
fn a_topic_is_described_with_its_sizes_and_starts_and_the_bootstrap_server_may_come_first() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("produce t a b c");
    cluster.run("topics delete-records t --before-offset 2 --yes");
    let log = &cluster.partitions("t")[0]["logs"][0];
    assert_eq!(log["log_start"], 2);
    assert_eq!(log["bytes"], cluster.segment_bytes(1, "t-0").len());
    let mut before_subcommand = floodmark();
    before_subcommand.args(["--bootstrap-server", &cluster.bootstrap(), "topics", "describe", "t"]);
    assert_eq!(Process::start(&mut before_subcommand).output(), cluster.run("topics describe t"));
}
