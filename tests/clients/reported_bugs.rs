//! Regression tests for bugs that people have reported against other Kafka-compatible brokers, and that show only with
//! a particular client.

use crate::harness::{Cluster, Process, eventually};
use crate::kafka::java;
use crate::tour::go_program;

#[test]
#[ignore = "needs Java and Maven"]
fn java_handles_new_idle_and_recreated_topics_and_fetching_from_a_follower() {
    let selector = "replica.selector.class=org.apache.kafka.common.replica.RackAwareReplicaSelector";
    let mut cluster = Cluster::start(3, &[selector]);
    cluster.kill_node(3);
    let mut in_rack = cluster.start_node_with_flags(3, "--override broker.rack=c");
    in_rack.wait_for_output("is ready");
    Process::start(
        java(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/java/Cases.java"), "error").arg(cluster.bootstrap()),
    )
    .output();
}

#[test]
#[ignore = "needs Go"]
fn franz_go_reports_no_loss_of_data_while_leaders_restart() {
    let mut cluster = Cluster::start(3, &["auto.leader.rebalance.enable=false"]);
    cluster.create_topic("t", "--replica-assignment 1:2:3");
    let stop_file = cluster.directory.path().join("stop");
    let mut restarted_nodes = Vec::new();
    let mut client = Process::start(go_program("restarts").arg(cluster.bootstrap()).arg(&stop_file));
    for node in 1..=2 {
        client.wait_for_output(&format!("in epoch {}\n", cluster.partitions("t")[0]["leader_epoch"]));
        cluster.kill_node(node);
        restarted_nodes.push(cluster.restart_node(node));
        eventually("the restarted node is back in the ISR", || {
            (cluster.partitions("t")[0]["isr"].as_array()?.len() == 3).then_some(())
        });
    }
    client.wait_for_output(&format!("in epoch {}\n", cluster.partitions("t")[0]["leader_epoch"]));
    std::fs::write(stop_file, "").unwrap();
    client.output();
}
