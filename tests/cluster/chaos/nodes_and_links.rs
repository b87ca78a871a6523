//! Faults of nodes, disks and links, in a cluster in this process.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use bytes::Bytes;
use floodmark_testing::{NodeState, TestCluster};
use kafka_protocol::messages::{ApiVersionsRequest, CreateTopicsRequest, create_topics_request::CreatableTopic};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::*;

/// How long a test listens, to see that nothing arrives. A slow machine cannot make that fail.
const SILENCE: Duration = Duration::from_millis(300);

#[test]
fn a_leader_with_any_fault_is_replaced_and_healing_brings_it_back_with_every_record() {
    TestCluster::new().topic("t", 1).run(async |cluster| {
        let mut written = String::new();
        for fault in ["kill", "stop", "pause", "isolate", "fill-disk", "wipe"] {
            let (leader, _) = leader_and_isr(&cluster, "t").await;
            assert_eq!(apply(&cluster, json!({"fault": fault, "node": "leader:t-0"})).await, Some(leader));
            write(&cluster, fault).await;
            written += fault;
            let has_left = async || (!leader_and_isr(&cluster, "t").await.1.contains(&leader)).then_some(());
            eventually(&format!("{fault} takes node {leader} out of the ISR"), has_left).await;

            apply(&cluster, json!({"fault": "heal"})).await;
            assert_eq!(leader_and_isr(&cluster, "t").await.1.len(), 3, "after {fault}");
        }
        assert_eq!(read_all(&cluster, "t").await, written);
    });
}

#[test]
fn a_role_names_its_successor_once_its_node_is_down() {
    TestCluster::new().nodes(5).run(async |cluster| {
        let first = apply(&cluster, json!({"fault": "kill", "node": "controller"})).await;
        let second = apply(&cluster, json!({"fault": "kill", "node": "controller"})).await;
        assert_ne!(first, second);
        let nodes = cluster.status().await.unwrap().nodes;
        assert_eq!(nodes.iter().filter(|node| node.state == NodeState::Down).count(), 2);
    });
}

#[test]
fn a_node_that_starts_behind_a_cut_link_stays_cut_off() {
    TestCluster::new().run(async |cluster| {
        for fault in ["kill", "isolate", "start"] {
            apply(&cluster, json!({"fault": fault, "node": 3})).await;
        }
        assert_eq!(cluster.status().await.unwrap().nodes[2].state, NodeState::NotReady);
        apply(&cluster, json!({"fault": "reconnect", "from": 3, "to": 2})).await;
        let is_ready = async || (cluster.status().await.unwrap().nodes[2].state == NodeState::Ready).then_some(());
        eventually("node 3 has joined through node 2", is_ready).await;
    });
}

#[test]
fn an_isolated_broker_resets_a_new_connection_so_that_the_client_tries_again() {
    TestCluster::new().topic("t", 3).run(async |cluster| {
        apply(&cluster, json!({"fault": "isolate", "node": 3})).await;
        let address = addresses(&cluster).remove(2);
        let metadata_request = [0, 0, 0, 14, 0, 3, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        let unanswered = eventually("node 3 stops answering", async || {
            let mut socket = os::current().connect(&address).await.unwrap();
            socket.writer.send(Bytes::copy_from_slice(&metadata_request).into()).await.unwrap();
            let read = socket.reader.read_u8().await;
            read.err()
        });
        assert_eq!(unanswered.await.kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn a_cut_link_to_the_clients_and_a_pause_are_silent_and_lose_nothing() {
    TestCluster::new().nodes(1).run(async |cluster| {
        for fault in [
            json!({"fault": "cut", "from": 1, "to": "clients"}),
            json!({"fault": "cut", "from": 1, "to": "clients", "one_way": true}),
            json!({"fault": "cut", "from": "clients", "to": 1, "one_way": true}),
            json!({"fault": "pause", "node": 1}),
        ] {
            let mut old = connect(&cluster, 1, "test").await;
            apply(&cluster, fault.clone()).await;
            let request = ApiVersionsRequest::default();
            let mut on_old = std::pin::pin!(old.call(&request, 0));
            let mut new = std::pin::pin!(connect(&cluster, 1, "test"));
            let (on_old_so_far, new_so_far) = tokio::join!(timeout(SILENCE, &mut on_old), timeout(SILENCE, &mut new));
            assert!(on_old_so_far.is_err() && new_so_far.is_err(), "{fault}");

            apply(&cluster, json!({"fault": "heal"})).await;
            on_old.await.unwrap();
            new.await;
        }
    });
}

#[test]
fn a_request_still_takes_effect_if_only_the_way_back_is_cut() {
    TestCluster::new().run(async |cluster| {
        let mut connection = connect(&cluster, 3, "test").await;
        apply(&cluster, json!({"fault": "cut", "from": 3, "to": "clients", "one_way": true})).await;
        let topic = CreatableTopic::default().with_name(floodmark_wire::text("t"));
        let topic = topic.with_num_partitions(1).with_replication_factor(1);
        connection.send(&CreateTopicsRequest::default().with_topics(vec![topic]), 7).await.unwrap();
        let has_topic = async || client(&cluster).fetch_metadata(None, false).await.ok()?.topics.pop();
        assert_eq!(eventually("the topic exists", has_topic).await.name, "t");
    });
}

#[test]
fn a_slow_link_or_disk_adds_at_least_its_delay_to_a_write() {
    TestCluster::new().topic("t", 1).run(async |cluster| {
        let mut producer = Producer::new(client(&cluster), "t", ProducerOptions::default()).await.unwrap();
        let mut time_one_write = async || {
            let started = Instant::now();
            producer.push(ProducerRecord { value: Some(b"x"), ..ProducerRecord::default() });
            producer.flush().await.unwrap();
            started.elapsed()
        };
        time_one_write().await;
        for fault in [
            json!({"fault": "delay", "from": "clients", "ms": 100}),
            json!({"fault": "delay", "from": "leader:t-0", "ms": 100}),
            json!({"fault": "slow-disk", "node": "leader:t-0", "ms": 200}),
        ] {
            apply(&cluster, fault.clone()).await;
            assert!(time_one_write().await >= Duration::from_millis(200), "{fault}");
            apply(&cluster, json!({"fault": "heal"})).await;
        }
    });
}

#[test]
fn a_large_read_arrives_whole_with_and_without_a_delay() {
    TestCluster::new().nodes(1).topic("t", 1).run(async |cluster| {
        let large = "0123456789".repeat(90_000);
        write(&cluster, &large).await;
        assert!(read_all(&cluster, "t").await == large);
        apply(&cluster, json!({"fault": "delay", "from": 1, "to": "clients", "ms": 5})).await;
        write(&cluster, &large).await;
        assert!(read_all(&cluster, "t").await == large.repeat(2));
    });
}

#[test]
#[should_panic(expected = "the test's own failure")]
fn a_test_that_fails_keeps_its_message() {
    TestCluster::new().nodes(1).run(async |_| panic!("the test's own failure"))
}
