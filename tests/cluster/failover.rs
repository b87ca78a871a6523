//! Tests of log truncation and unclean leader elections, with real files and librdkafka.

use std::fs;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Message, Offset, TopicPartitionList};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, send_signal, wait_until};
use crate::librdkafka::{client_config, poll_records};

const NO_LEADER_REBALANCING: &str = "auto.leader.rebalance.enable=false";

#[test]
fn a_leader_that_died_with_an_uncommitted_tail_truncates_to_the_high_watermark_and_rejoins() {
    let mut cluster = Cluster::start(3, &[NO_LEADER_REBALANCING]);
    cluster.create_topic("t", "--replica-assignment 1:2:3");
    cluster.run("produce t a b");
    cluster.wait_until_in_sync("t");
    for id in 2..=3 {
        cluster.kill_node(id);
    }
    cluster.run("produce t --acks 1 x y z");
    let log = &cluster.partitions("t")[0]["logs"][0];
    assert_eq!((&log["high_watermark"], &log["log_end"]), (&json!(2), &json!(5)));
    cluster.kill_node(1);

    // Neither node can become ready without the other, because it takes two for a quorum.
    let mut followers = [2, 3].map(|id| cluster.start_node(id));
    for follower in &mut followers {
        follower.wait_for_output("is ready");
    }
    cluster.run("produce t c d e f");
    let mut old_leader = cluster.restart_node(1);
    old_leader.wait_for_output("t-0 was truncated from offset 5 to 2");
    cluster.wait_until_in_sync("t");
    assert!((2..=3).all(|id| cluster.segment_bytes(id, "t-0") == cluster.segment_bytes(1, "t-0")));
    assert_eq!(cluster.run("consume t --from-beginning --until-end"), "a\nb\nc\nd\ne\nf\n");
}

#[test]
fn an_offline_partition_names_the_replica_it_waits_for_and_an_unclean_election_reports_its_data_loss() {
    let mut cluster = Cluster::start(5, &[NO_LEADER_REBALANCING]);
    cluster.create_topic("t", "--replica-assignment 4:5 --config min.insync.replicas=1");
    cluster.run("produce t a");
    cluster.kill_node(5);
    cluster.run("produce t lost");
    let consumer: BaseConsumer =
        client_config(&cluster, &[("group.id", "g"), ("enable.auto.commit", "false")]).create().unwrap();
    let mut start = TopicPartitionList::new();
    start.add_partition_offset("t", 0, Offset::Beginning).unwrap();
    consumer.assign(&start).unwrap();
    let read = |count| {
        Vec::from_iter(
            poll_records(&consumer, count).iter().map(|record| (record.offset(), record.payload().unwrap().to_vec())),
        )
    };
    assert_eq!(read(2), [(0, b"a".to_vec()), (1, b"lost".to_vec())]);

    send_signal(cluster.pid(4), Signal::TERM);
    cluster.process.wait_for_output("node 4 is down");
    let mut stale_replica = cluster.restart_node(5);
    cluster.wait_for_partition_field("t", "waiting_for", json!([4]));
    assert!(cluster.run("topics describe t").contains("none, waiting for 4"));
    let is_logged = |id| cluster.log(id).contains("t-0 has no leader, and waits for broker 4");
    wait_until("the controller logs which broker the partition waits for", || (1..=5).any(is_logged));

    cluster.run("topics alter t --config unclean.leader.election.enable=true");
    stale_replica.wait_for_output("from offset 1 on may be lost");
    cluster.run("produce t x y");
    assert_eq!(read(2), [(1, b"x".to_vec()), (2, b"y".to_vec())], "the consumer must rewind to where the logs diverge");

    let mut old_leader = cluster.restart_node(4);
    old_leader.wait_for_output("lacks the committed offsets 1 to 1");
    cluster.wait_until_in_sync("t");
    assert_eq!(cluster.segment_bytes(4, "t-0"), cluster.segment_bytes(5, "t-0"));

    let files = fs::read_dir(cluster.data_directory(4).join("t-0")).unwrap().map(|entry| entry.unwrap().path());
    let quarantined =
        Vec::from_iter(files.filter(|path| path.extension().is_some_and(|extension| extension == "kept")));
    assert_eq!(quarantined.len(), 1, "{quarantined:?}");
    assert!(fs::read(&quarantined[0]).unwrap().ends_with(b"lost\0"));
    let mut health = cluster.command("health", "");
    assert_eq!(health.wait().code(), Some(3));
    assert!(health.stdout().contains("bytes of t-0 in"), "{}", health.stdout());
}
