//! Reassigning partitions between brokers, and throttling the replication that this causes.

use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_client::{ConfigResource, Partitioner, Producer, ProducerOptions, ProducerRecord, TopicPartition};
use floodmark_sim::{BROKER_PORT, Cluster, eventually};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::{Instant, sleep};

use crate::helpers::*;
use crate::{LONG_SESSIONS, on_cluster, with_and_without_bug};

/// Reassigns partition `index` to `replicas`, or cancels its reassignment if that is `None`. Returns the error, if any.
async fn try_reassign(cluster: &Cluster, index: i32, replicas: Option<&[i32]>) -> Option<ErrorCode> {
    let replicas = replicas.map(|ids| ids.iter().copied().map(NodeId).collect());
    let mut errors =
        cluster.client().alter_reassignments(&[(TopicPartition::new("t", index), replicas)]).await.unwrap();
    errors.pop().map(|(_, error)| error.code())
}

async fn reassign_to(cluster: &Cluster, replicas: &[i32]) {
    assert_eq!(try_reassign(cluster, 0, Some(replicas)).await, None);
}

fn replica_ids(cluster: &Cluster) -> Vec<i32> {
    partition_state(cluster).replicas.iter().map(|id| id.0).collect()
}

async fn wait_until_reassigned_to(cluster: &Cluster, expected: &[i32]) {
    eventually(&format!("the reassignment to {expected:?} has completed"), async || {
        (replica_ids(cluster) == expected && partition_state(cluster).reassignment.is_none()).then_some(())
    })
    .await;
}

/// Throttles the replication of `t` on one broker to `rate` bytes a second. `side` is `leader` or `follower`.
async fn set_throttle(cluster: &Cluster, side: &str, broker: i32, rate: &str) {
    set_topic_setting(cluster, &format!("{side}.replication.throttled.replicas"), "*").await;
    let client = cluster.client();
    let name = format!("{side}.replication.throttled.rate");
    client.alter_settings(ConfigResource::Broker(NodeId(broker)), &[(&name, Some(rate))]).await.unwrap();
}

/// Writes 200 KB to each of the first `partitions` partitions of `t`.
async fn fill_partitions(cluster: &Cluster, partitions: i32) {
    for index in 0..partitions {
        let options = ProducerOptions { partitioner: Partitioner::Fixed(index), ..ProducerOptions::default() };
        let mut producer = Producer::new(cluster.client(), "t", options).await.unwrap();
        for _ in 0..100 {
            producer.push(ProducerRecord { value: Some(&[b'x'; 1930]), ..ProducerRecord::default() });
            producer.flush().await.unwrap();
        }
    }
}

#[test]
fn a_reassignment_completes_under_load_when_the_controller_the_source_or_the_target_is_killed() {
    for victim in [1, 4, 6] {
        on_cluster(6, &[], async |cluster| {
            assert_eq!(controller_id(cluster, 1).await, 1);
            create_topic(cluster, &[&[4, 2, 3]]).await;
            fill_partitions(cluster, 1).await;
            set_throttle(cluster, "follower", 6, "40000").await;
            reassign_to(cluster, &[6, 5, 3]).await;
            let mut producer = Producer::new(cluster.client(), "t", ProducerOptions::default()).await.unwrap();
            for (round, offset) in (100..200).enumerate() {
                match round {
                    20 => {
                        assert_eq!(replica_ids(cluster), [6, 5, 3, 2, 4]);
                        cluster.kill(victim).await;
                    }
                    40 => cluster.start(victim),
                    _ => sleep(Duration::from_millis(100)).await,
                }
                producer.push(ProducerRecord { value: Some(b"y"), ..ProducerRecord::default() });
                assert_eq!(producer.flush().await.unwrap()[0].offset, Some(offset));
            }
            wait_until_reassigned_to(cluster, &[6, 5, 3]).await;
            sleep(SETTLE_TIME).await;
            assert_identical_logs(cluster, &[6, 5, 3]);
            assert_eq!([cluster.log_bytes(2, "t-0"), cluster.log_bytes(4, "t-0")], [[0u8; 0]; 2]);
        });
    }
}

#[test]
fn the_old_replicas_stay_until_enough_of_the_new_are_in_sync() {
    with_and_without_bug(Bug::FinishesReassignmentUnderMinIsr, "one copy is left", 6, &[], async |cluster| {
        create_topic(cluster, &[&[1, 4, 5]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        cluster.stop(4).await;
        cluster.stop(5).await;
        reassign_to(cluster, &[4, 5, 6]).await;
        sleep(SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).in_sync_replicas, [NodeId(6), NodeId(1)], "one copy is left");
        cluster.start(4);
        wait_until_reassigned_to(cluster, &[4, 5, 6]).await;
        assert_eq!(read_all(cluster).await, "a");
    });
}

#[test]
fn a_power_cut_just_after_a_reassignment_loses_nothing_that_the_old_replicas_had_flushed() {
    with_and_without_bug(Bug::JoinsBeforeFlushingCopy, "old records are gone", 5, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2]]).await;
        enable_write_caching(cluster).await;
        fill_partitions(cluster, 1).await;
        sleep(Duration::from_secs(11)).await;
        reassign_to(cluster, &[4, 5]).await;
        wait_until_reassigned_to(cluster, &[4, 5]).await;
        cluster.ignore_violations();
        for id in [4, 5] {
            cluster.cut_power(id).await;
            assert_eq!(cluster.log_bytes(id, "t-0").len(), 200_000, "old records are gone");
        }
    });
}

#[test]
fn a_reassignment_is_cancelled_at_once_unless_min_isr_depends_on_the_adding_replicas() {
    on_cluster(6, &[], async |cluster| {
        create_topic(cluster, &[&[1, 4]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        assert_eq!(try_reassign(cluster, 0, None).await, Some(ErrorCode::NoReassignmentInProgress));
        cluster.stop(6).await;
        reassign_to(cluster, &[6, 4]).await;
        assert_eq!(try_reassign(cluster, 0, None).await, None);
        assert_eq!(replica_ids(cluster), vec![1, 4]);

        reassign_to(cluster, &[5, 6]).await;
        wait_for_controller_decision(cluster, 1, &[5, 1, 4]).await;
        cluster.stop(4).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["b"]).await;
        assert_eq!(try_reassign(cluster, 0, None).await, None);
        assert_eq!(replica_ids(cluster), vec![1, 4, 5, 6]);
        cluster.start(4);
        wait_until_reassigned_to(cluster, &[1, 4]).await;
        assert_eq!(read_all(cluster).await, "ab");
    });
}

#[test]
fn writes_continue_while_the_replication_factor_grows_from_1_to_3_with_min_isr_2() {
    on_cluster(3, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        for id in [2, 3] {
            cluster.block(1, id, BROKER_PORT);
        }
        let mut writer = cluster.connect(1).await;
        reassign_to(cluster, &[1, 2, 3]).await;
        assert_eq!(try_produce(&mut writer, batch(&["a"])).await, Ok(0));
        cluster.heal();
        wait_until_reassigned_to(cluster, &[1, 2, 3]).await;
        assert_eq!(partition_state(cluster).min_isr, 2);
        assert_eq!(partition_state(cluster).leader_epoch.0, 0);
        reassign_to(cluster, &[3]).await;
        assert_eq!(replica_ids(cluster), vec![3]);
        assert_eq!(partition_state(cluster).min_isr, 1);
        assert_eq!(read_all(cluster).await, "a");
    });
}

#[test]
fn a_replication_throttle_is_shared_by_a_brokers_partitions_and_a_new_rate_applies_at_once() {
    for (side, broker, sources, targets) in [("leader", 1, [1, 1], [2, 3]), ("follower", 3, [1, 2], [3, 3])] {
        on_cluster(3, &[], async |cluster| {
            create_topic(cluster, &[&sources[..1], &sources[1..]]).await;
            fill_partitions(cluster, 2).await;
            set_throttle(cluster, side, broker, "10000").await;
            for (index, target) in (0..).zip(targets) {
                assert_eq!(try_reassign(cluster, index, Some(&[target])).await, None);
            }
            sleep(Duration::from_secs(20)).await;
            let copied_bytes = cluster.log_bytes(targets[0], "t-0").len() + cluster.log_bytes(targets[1], "t-1").len();
            assert!((190_000..215_000).contains(&copied_bytes), "{side}: {copied_bytes}");

            let raised_at = Instant::now();
            set_throttle(cluster, side, broker, "1000000").await;
            eventually("both reassignments have completed", async || {
                cluster.client().list_reassignments().await.unwrap().is_empty().then_some(())
            })
            .await;
            assert!(raised_at.elapsed() < SETTLE_TIME);
        });
    }
}

#[test]
fn a_follower_in_the_isr_is_not_throttled() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        set_throttle(cluster, "leader", 1, "1").await;
        set_throttle(cluster, "follower", 2, "1").await;
        fill_partitions(cluster, 1).await;
        assert_eq!(partition_state(cluster).partition_epoch.0, 0);
    });
}

#[test]
fn a_replica_that_was_removed_and_added_again_while_offline_does_not_bring_a_deleted_key_back() {
    let settings = [
        ("log.cleanup.policy", "compact"),
        ("log.roll.ms", "500"),
        ("log.cleaner.backoff.ms", "200"),
        ("log.cleaner.delete.retention.ms", "500"),
        ("log.cleaner.min.cleanable.ratio", "0"),
    ];
    on_cluster(4, &settings, async |cluster| {
        create_topic(cluster, &[&[1, 2, 4]]).await;
        let mut producer = Producer::new(cluster.client(), "t", ProducerOptions::default()).await.unwrap();
        let mut put = async |key: &[u8], value: Option<&[u8]>| {
            producer.push(ProducerRecord { key: Some(key), value, ..ProducerRecord::default() });
            producer.flush().await.unwrap();
            sleep(SETTLE_TIME).await;
        };
        put(b"gone", Some(b"1")).await;
        cluster.stop(4).await;
        reassign_to(cluster, &[1, 2]).await;
        put(b"gone", None).await;
        for _ in 0..8 {
            put(b"other", Some(b"2")).await;
        }
        let has_key = |cluster: &Cluster, id| {
            cluster.stored_records(id, "t-0").iter().any(|(_, _, key, _)| key.as_deref() == Some(b"gone"))
        };
        assert!(!has_key(cluster, 1));
        reassign_to(cluster, &[1, 2, 4]).await;
        cluster.start(4);
        wait_until_reassigned_to(cluster, &[1, 2, 4]).await;
        assert!(!has_key(cluster, 4));
    });
}

#[test]
fn an_unregistered_broker_serves_no_clients_and_gets_no_replicas_until_it_restarts() {
    on_cluster(4, &[], async |cluster| {
        create_topic(cluster, &[&[4, 1, 2]]).await;
        let client = cluster.client();
        client.unregister_broker(NodeId(4)).await.unwrap();
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2]).await;
        sleep(SETTLE_TIME).await;
        assert_eq!(client.describe_brokers().await.unwrap().len(), 3);
        assert!(cluster.client_via(&[4]).fetch_metadata(None, false).await.is_err());
        assert_eq!(try_reassign(cluster, 0, Some(&[4, 3])).await, Some(ErrorCode::InvalidReplicaAssignment));
        assert_eq!(
            client.unregister_broker(NodeId(4)).await.unwrap_err().code(),
            Some(ErrorCode::BrokerIdNotRegistered)
        );
        cluster.stop(4).await;
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 1, 1, &[4, 1, 2]).await;
    });
}
