//! Truncation and unclean elections, with real files and a real client.

use std::fs;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Message, Offset, TopicPartitionList};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, eventually, send_signal};
use crate::librdkafka::{client_config, poll_records};

const NO_LEADER_REBALANCING: &str = "auto.leader.rebalance.enable=false";

#[test]
fn a_leader_that_died_with_an_uncommitted_tail_truncates_to_the_high_watermark_and_rejoins() {
    let mut cluster = Cluster::start(3, &[NO_LEADER_REBALANCING]);
    cluster.create("t", "--replica-assignment 1:2:3");
    cluster.run("produce t a b");
    cluster.until_in_sync("t");
    (2..=3).for_each(|id| cluster.kill_node(id));
    cluster.run("produce t --acks 1 x y z");
    let log = &cluster.partitions("t")[0]["logs"][0];
    assert_eq!((&log["high_watermark"], &log["log_end"]), (&json!(2), &json!(5)));
    cluster.kill_node(1);

    let _followers = [2, 3].map(|id| cluster.start_node(id)).map(|mut node| {
        node.until_it_says("is ready");
        node
    });
    cluster.run("produce t c d e f");
    let mut old_leader = cluster.bring_back(1);
    old_leader.until_it_says("t-0 was truncated from offset 5 to 2");
    cluster.until_in_sync("t");
    assert!((2..=3).all(|id| cluster.segments(id, "t-0") == cluster.segments(1, "t-0")));
    assert_eq!(cluster.run("consume t --from-beginning --until-end"), "a\nb\nc\nd\ne\nf\n");
}

#[test]
fn an_offline_partition_names_the_replica_it_waits_for_and_an_unclean_election_reports_its_data_loss() {
    let mut cluster = Cluster::start(5, &[NO_LEADER_REBALANCING]);
    cluster.create("t", "--replica-assignment 4:5 --config min.insync.replicas=1");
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
    cluster.process.until_it_says("node 4 is down");
    let mut stale = cluster.bring_back(5);
    cluster.until_partition("t", "waiting_for", json!([4]));
    assert!(cluster.run("topics describe t").contains("none, waiting for 4"));
    let is_logged = |id| cluster.log(id).contains("t-0 has no leader, and waits for broker 4");
    eventually("the controller says so", || (1..=5).any(is_logged).then_some(()));

    cluster.run("topics alter t --config unclean.leader.election.enable=true");
    stale.until_it_says("from offset 1 on may be lost");
    cluster.run("produce t x y");
    assert_eq!(read(2), [(1, b"x".to_vec()), (2, b"y".to_vec())], "it goes back to where the logs part");

    let mut old_leader = cluster.bring_back(4);
    old_leader.until_it_says("lacks the committed offsets 1 to 1");
    cluster.until_in_sync("t");
    assert_eq!(cluster.segments(4, "t-0"), cluster.segments(5, "t-0"));

    let files = fs::read_dir(cluster.data(4).join("t-0")).unwrap().map(|entry| entry.unwrap().path());
    let kept = Vec::from_iter(files.filter(|path| path.extension().is_some_and(|extension| extension == "kept")));
    assert_eq!(kept.len(), 1, "{kept:?}");
    assert!(fs::read(&kept[0]).unwrap().ends_with(b"lost\0"));
    let mut health = cluster.command("health", "");
    assert_eq!(health.wait().code(), Some(3));
    assert!(health.stdout().contains("of t-0 aside"), "{}", health.stdout());
}
