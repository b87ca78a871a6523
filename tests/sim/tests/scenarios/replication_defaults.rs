//! The replication factor and minimum ISR that topics get when neither is configured.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_client::{ConfigResource, NewTopic, TopicPartition};
use floodmark_metadata::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use floodmark_sim::{Cluster, TransactionProtocol, TransactionalProducer, World, eventually, simulate};
use floodmark_wire::NodeId;
use floodmark_wire::records::TransactionResult;
use tokio::time::sleep;

use crate::helpers::*;

const REPLICATION_SETTINGS: [&str; 4] = [
    "default.replication.factor",
    "offsets.topic.replication.factor",
    "transaction.state.log.replication.factor",
    "min.insync.replicas",
];

/// A cluster that is not yet started, and whose properties files have no replication settings.
fn cluster_with_defaults(world: &Arc<World>, size: i32) -> Cluster {
    let mut cluster = Cluster::new(world, size, &[]);
    for key in REPLICATION_SETTINGS {
        cluster.unset_property(key);
    }
    cluster
}

/// Starts node 1 as the only voter, and gives it a topic, a group and a transaction. Nodes 2 and 3 can join as brokers.
async fn start_single_node_with_data(world: &Arc<World>, settings: &[(&str, &str)]) -> Cluster {
    let mut cluster = cluster_with_defaults(world, 3);
    for id in cluster.ids() {
        cluster.set_property(id, "controller.quorum.voters", "1@n1:9093");
        for (key, value) in settings {
            cluster.set_property(id, key, value);
        }
    }
    for id in [2, 3] {
        cluster.set_property(id, "listeners", "PLAINTEXT://:9092");
    }
    cluster.start(1);
    wait_for_broker_count(&cluster, 1, 1).await;
    create_with_defaults(&cluster, "t").await;
    cluster.client().commit_offsets("g", &group_offsets()).await.unwrap();
    commit_a_transaction(&cluster).await;
    cluster
}

fn group_offsets() -> BTreeMap<TopicPartition, i64> {
    BTreeMap::from([(TopicPartition::new("t", 0), 7)])
}

async fn commit_a_transaction(cluster: &Cluster) {
    let mut producer = TransactionalProducer::new(cluster, "p", "t", TransactionProtocol::V2);
    producer.init().await;
    producer.write(0, &["a"]).await.unwrap();
    producer.end_transaction(TransactionResult::Commit).await.unwrap();
}

async fn wait_for_broker_count(cluster: &Cluster, via: i32, count: usize) {
    let client = cluster.client_via(&[via]);
    eventually("the brokers are active", async || {
        client.fetch_metadata(Some(&[]), false).await.ok().filter(|metadata| metadata.brokers.len() == count)
    })
    .await;
}

async fn create_with_defaults(cluster: &Cluster, name: &str) {
    cluster.client().create_topic(&NewTopic { name: name.to_owned(), ..NewTopic::default() }).await.unwrap();
}

/// Whether every partition of a topic has this many replicas and this minimum ISR, and is not being reassigned.
fn has_replication(cluster: &Cluster, topic: &str, replicas: usize, min_isr: u32) -> bool {
    let image = cluster.image();
    let id = image.topic_named(topic).unwrap().id;
    image.partitions_of(id, 0).all(|(_, partition)| {
        partition.replicas.len() == replicas && partition.min_isr == min_isr && partition.reassignment.is_none()
    })
}

async fn wait_for_replication(cluster: &Cluster, topic: &str, replicas: usize, min_isr: u32) {
    let condition = format!("{topic} has {replicas} replicas and a minimum ISR of {min_isr}");
    eventually(&condition, async || has_replication(cluster, topic, replicas, min_isr).then_some(())).await;
}

async fn described_setting(cluster: &Cluster, resource: ConfigResource<'_>, name: &str) -> String {
    let settings = cluster.client().describe_settings(resource).await.unwrap();
    settings.into_iter().find(|setting| setting.name == name).unwrap().value.unwrap()
}

#[test]
fn the_default_replication_factor_is_the_broker_count_up_to_three_and_describe_configs_reports_it() {
    for (size, replicas, min_isr) in [(1, 1, 1), (2, 2, 1), (3, 3, 2), (5, 3, 2)] {
        simulate(1, async |world| {
            let mut cluster = cluster_with_defaults(&world, size);
            cluster.start_each(cluster.ids());
            cluster.wait_until_all_active().await;
            create_with_defaults(&cluster, "t").await;
            cluster.client().commit_offsets("g", &group_offsets()).await.unwrap();
            commit_a_transaction(&cluster).await;

            for topic in ["t", OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
                assert!(has_replication(&cluster, topic, replicas, min_isr), "{topic} on {size} nodes");
                assert_eq!(
                    described_setting(&cluster, ConfigResource::Topic(topic), "min.insync.replicas").await,
                    min_isr.to_string()
                );
            }
            let broker = ConfigResource::Broker(NodeId(1));
            for factor in &REPLICATION_SETTINGS[..3] {
                assert_eq!(described_setting(&cluster, broker, factor).await, replicas.to_string());
            }
            assert_eq!(described_setting(&cluster, broker, "min.insync.replicas").await, min_isr.to_string());
        });
    }
}

#[test]
fn the_first_topic_gets_three_replicas_while_a_node_is_down_and_needs_two_in_sync() {
    simulate(1, async |world| {
        let mut cluster = cluster_with_defaults(&world, 3);
        cluster.start_each(cluster.ids());
        wait_for_broker_count(&cluster, 1, 3).await;
        cluster.stop(3).await;
        create_with_defaults(&cluster, "t").await;
        assert!(has_replication(&cluster, "t", 3, 2));
    });
}

#[test]
fn a_topic_created_before_every_broker_has_registered_gets_its_other_replicas_when_they_do() {
    simulate(1, async |world| {
        let mut cluster = cluster_with_defaults(&world, 6);
        for id in 1..=3 {
            cluster.set_property(id, "process.roles", "controller");
            cluster.set_property(id, "listeners", "CONTROLLER://:9093");
            cluster.start(id);
        }
        cluster.start(4);
        wait_for_broker_count(&cluster, 4, 1).await;
        create_with_defaults(&cluster, "t").await;
        let with_explicit_factor =
            NewTopic { name: "one".to_owned(), replication_factor: Some(1), ..NewTopic::default() };
        cluster.client().create_topic(&with_explicit_factor).await.unwrap();
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;

        cluster.start(5);
        cluster.start(6);
        wait_for_replication(&cluster, "t", 3, 2).await;
        assert_identical_logs(&cluster, &[4, 5, 6]);
        assert!(has_replication(&cluster, "one", 1, 1));
        assert_eq!(cluster.image().topic_named("t").unwrap().overrides, BTreeMap::new());
    });
}

#[test]
fn the_internal_topics_of_a_single_node_grow_with_its_cluster_and_other_topics_do_not() {
    simulate(1, async |world| {
        let mut cluster = start_single_node_with_data(&world, &[]).await;
        cluster.start(2);
        for topic in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
            wait_for_replication(&cluster, topic, 2, 1).await;
        }
        // With two replicas the minimum ISR is still 1, so transactions must work without the second broker.
        cluster.stop(2).await;
        commit_a_transaction(&cluster).await;

        cluster.start(2);
        cluster.start(3);
        for topic in [OFFSETS_TOPIC, TRANSACTIONS_TOPIC] {
            wait_for_replication(&cluster, topic, 3, 2).await;
        }
        assert!(has_replication(&cluster, "t", 1, 1));
        cluster.client().unregister_broker(NodeId(1)).await.unwrap();
        assert_eq!(cluster.client_via(&[2]).committed_offsets("g").await.unwrap(), group_offsets());
    });
}

#[test]
fn an_internal_topic_keeps_a_replication_factor_that_was_configured_or_set_by_reassignment() {
    simulate(1, async |world| {
        let mut cluster =
            start_single_node_with_data(&world, &[("transaction.state.log.replication.factor", "1")]).await;
        cluster.start(2);
        cluster.start(3);
        wait_for_replication(&cluster, OFFSETS_TOPIC, 3, 2).await;

        let two_replicas = |index| (TopicPartition::new(OFFSETS_TOPIC, index), Some(vec![NodeId(1), NodeId(2)]));
        assert!(cluster.client().alter_reassignments(&[0, 1, 2].map(two_replicas)).await.unwrap().is_empty());
        sleep(5 * SETTLE_TIME).await;
        assert!(has_replication(&cluster, OFFSETS_TOPIC, 2, 1));
        assert!(has_replication(&cluster, TRANSACTIONS_TOPIC, 1, 1));
    });
}

#[test]
fn every_broker_describes_a_topics_min_isr_as_its_replicas_have_configured_it() {
    simulate(1, async |world| {
        let mut cluster = cluster_with_defaults(&world, 3);
        cluster.set_property(3, "min.insync.replicas", "3");
        cluster.start_each(cluster.ids());
        cluster.wait_until_all_active().await;
        create_topic(&cluster, &[&[1, 2, 3]]).await;
        assert_eq!(partition_state(&cluster).min_isr, 3);
        assert_eq!(described_setting(&cluster, ConfigResource::Topic("t"), "min.insync.replicas").await, "3");
    });
}
