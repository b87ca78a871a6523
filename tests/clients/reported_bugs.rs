//! Faults that people have reported against other brokers, and that only a particular client shows.

use crate::harness::{Cluster, Process, eventually};
use crate::kafka::java;
use crate::tour::go_program;

#[test]
#[ignore = "needs Java and Maven"]
fn java_handles_new_idle_and_recreated_topics_and_fetching_from_a_follower() {
    let selector = "replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector";
    let mut cluster = Cluster::start(3, &[selector]);
    cluster.kill_node(3);
    let mut in_rack = cluster.start_node_with(3, "--override broker.rack=c");
    in_rack.until_it_says("is ready");
    Process::start(
        java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/Cases.java"), "error").arg(cluster.bootstrap()),
    )
    .output();
}

#[test]
#[ignore = "needs Go"]
fn franz_go_reports_no_loss_of_data_while_leaders_restart() {
    let mut cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    cluster.create("t", "--replica-assignment 1:2:3");
    let (stop, mut returned) = (cluster.directory.path().join("stop"), Vec::new());
    let mut client = Process::start(go_program("restarts").arg(cluster.bootstrap()).arg(&stop));
    for node in 1..=2 {
        client.until_it_says(&format!("in epoch {}\n", cluster.partitions("t")[0]["leader_epoch"]));
        cluster.kill_node(node);
        returned.push(cluster.bring_back(node));
        eventually("it is in sync", || (cluster.partitions("t")[0]["isr"].as_array()?.len() == 3).then_some(()));
    }
    client.until_it_says(&format!("in epoch {}\n", cluster.partitions("t")[0]["leader_epoch"]));
    std::fs::write(stop, "").unwrap();
    client.output();
}
