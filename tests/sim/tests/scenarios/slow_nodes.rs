//! A node with a slow disk must not be treated as dead, and a node whose control thread is stuck must not be treated as
//! alive.

use std::time::Duration;

use floodmark_sim::{BROKER_PORT, Cluster, eventually, simulate};
use floodmark_wire::NodeId;
use kafka_protocol::messages::InitProducerIdRequest;
use tokio::time::{Instant, sleep};

use crate::helpers::*;
use crate::{EVERY_BATCH_ROLLS, WRITE_CACHING, on_cluster};

/// Writes one record with acks=all to the current leader, with retries.
async fn write_to_leader(cluster: &Cluster, value: &str) {
    eventually("a write is acknowledged", async || {
        let leader = partition_state(cluster).leader.filter(|leader| cluster.is_running(leader.0))?;
        produce(&mut cluster.connect(leader.0).await, ACKS_ALL, batch(&[value])).await.ok()
    })
    .await;
}

/// Forms a cluster whose three disks have these fsync times, kills its controller, and has that node rejoin.
fn assert_survives_a_failover(seed: u64, fsync_ms: [u64; 3]) {
    simulate(seed, async |world| {
        let mut cluster = Cluster::new(&world, 3, &[]);
        for (id, ms) in (1..=3).zip(fsync_ms) {
            cluster.slow_down_disk(id, Duration::from_millis(ms));
            cluster.start(id);
        }
        cluster.wait_until_all_active().await;
        let client = cluster.client();
        let assignment = vec![[1, 2, 3].map(NodeId).to_vec()];
        let topic = floodmark_client::NewTopic { name: "t".to_owned(), assignment, ..Default::default() };
        eventually("the topic is created", async || {
            // The request can time out before the slowest disks have flushed and still succeed, so check the metadata.
            let _ = client.create_topic(&topic).await;
            client.fetch_topic_metadata("t").await.ok()
        })
        .await;
        write_to_leader(&cluster, "a").await;

        let quorum_before = client.backoff().retry(|| client.describe_quorum()).await.unwrap();
        let killed_at = Instant::now();
        cluster.kill(quorum_before.leader.0).await;
        eventually("the broker is fenced", async || {
            cluster.image().active_broker(quorum_before.leader).is_none().then_some(())
        })
        .await;
        let slowest = Duration::from_millis(fsync_ms.into_iter().max().unwrap());
        assert!(killed_at.elapsed() < 8 * slowest, "the failover took {:?}", killed_at.elapsed());
        write_to_leader(&cluster, "b").await;

        cluster.start(quorum_before.leader.0);
        cluster.wait_until_all_active().await;
        eventually("the restarted node is in the ISR", async || {
            (partition_state(&cluster).in_sync_replicas.len() == 3).then_some(())
        })
        .await;
        let quorum_after = client.backoff().retry(|| client.describe_quorum()).await.unwrap();
        assert!(quorum_after.leader_epoch <= quorum_before.leader_epoch + 2, "there were needless elections");
        assert!(world.log.contains("the disk is slow"));
    });
}

#[test]
fn a_cluster_whose_fsyncs_take_350_ms_forms_elects_takes_writes_and_lets_a_node_rejoin() {
    for seed in 0..4 {
        assert_survives_a_failover(seed, [350; 3]);
    }
}

#[test]
fn a_cluster_whose_fsyncs_take_2_s_forms_elects_takes_writes_and_lets_a_node_rejoin() {
    for seed in 0..4 {
        assert_survives_a_failover(seed, [2000; 3]);
    }
}

#[test]
fn voters_with_fast_and_slow_disks_elect_one_of_them() {
    for fsync_ms in [[0, 0, 2000], [0, 2000, 0], [2000, 0, 2000], [0, 350, 2000], [0, 2000, 2000]] {
        assert_survives_a_failover(1, fsync_ms);
    }
}

#[test]
fn a_controller_on_a_slow_disk_stays_active_through_snapshots_and_many_metadata_changes() {
    on_cluster(3, &[("metadata.log.max.record.bytes.between.snapshots", "500")], async |cluster| {
        let term = async || cluster.client().describe_quorum().await.unwrap().leader_epoch;
        let before = term().await;
        for id in 1..=3 {
            cluster.slow_down_disk(id, Duration::from_secs(2));
        }
        for number in 0..15 {
            create_named_topic(cluster, 1, &format!("topic-{number}")).await;
        }
        assert_eq!(term().await, before);
    });
}

#[test]
fn a_producer_gets_its_id_though_a_commit_takes_longer_than_its_request_waits() {
    on_cluster(3, &[], async |cluster| {
        for id in 1..=3 {
            cluster.slow_down_disk(id, Duration::from_millis(2500));
        }
        let mut connection = cluster.connect(2).await;
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        eventually("the producer has an id", async || {
            connection.call(&request, 4).await.ok().filter(|response| response.error_code == 0)
        })
        .await;
    });
}

#[test]
fn a_leader_whose_control_thread_is_stuck_acknowledges_nothing_once_it_is_fenced() {
    for id in [1, 2, 4] {
        on_cluster(4, &[], async |cluster| {
            create_topic(cluster, &[&[id, 3, id % 2 + 1]]).await;
            let mut connection = cluster.connect(id).await;
            produce_each(&mut connection, 1, &["a"]).await;
            cluster.stall_control_thread(id);
            eventually("the broker is fenced", async || {
                cluster.image().active_broker(NodeId(id)).is_none().then_some(())
            })
            .await;
            let response = connection.call(&produce_request(1, batch(&["lost"])), 9).await;
            assert!(response.is_err() || produced_offset(&response.unwrap()).is_err());

            sleep(SETTLE_TIME).await;
            cluster.resume(id);
            cluster.wait_until_all_active().await;
        });
    }
}

#[test]
fn sigterm_ends_a_node_whose_control_thread_is_stuck() {
    for (id, ms_since_start) in [(1, 0), (1, 5000), (4, 5000)] {
        on_cluster(4, &[], async |cluster| {
            cluster.stop(id).await;
            cluster.start(id);
            sleep(Duration::from_millis(ms_since_start)).await;
            cluster.stall_control_thread(id);
            let signalled_at = Instant::now();
            cluster.stop_without_resuming(id).await;
            assert!(signalled_at.elapsed() < Duration::from_secs(5), "{:?}", signalled_at.elapsed());
        });
    }
}

#[test]
fn a_slow_flush_of_many_segments_is_not_mistaken_for_a_stuck_disk() {
    on_cluster(3, &[WRITE_CACHING, EVERY_BATCH_ROLLS], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        for id in 1..=3 {
            cluster.slow_down_disk(id, Duration::from_secs(2));
        }
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"; 10]).await;
        wait_for_log_line(cluster, "a flush took").await;
        assert!(!cluster.world.log.contains("has been stuck"));
    });
}

#[test]
fn a_slow_follower_leaves_the_isr_early_only_if_the_other_one_is_fast() {
    for (slow_followers, is_removed) in [(&[5][..], true), (&[4, 5], false)] {
        on_cluster(5, &[], async |cluster| {
            create_topic(cluster, &[&[1, 4, 5]]).await;
            let leader = &mut cluster.connect(1).await;
            produce_each(leader, ACKS_ALL, &["a"]).await;
            sleep(4 * SETTLE_TIME).await;
            for &id in slow_followers {
                cluster.slow_down_disk(id, Duration::from_secs(12));
            }
            produce_each(leader, ACKS_ALL, &["b"]).await;
            assert_eq!(cluster.world.log.contains("do not keep up"), is_removed);
        });
    }
}

#[test]
fn one_followers_past_outage_does_not_delay_the_removal_of_another() {
    on_cluster(5, &[], async |cluster| {
        create_topic(cluster, &[&[1, 4, 5], &[1, 3, 5]]).await;
        cluster.stop(3).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ACKS_ALL, &["a"]).await;
        // Broker 5 is the last follower of the second partition, and so stays in its ISR. Its slow disk makes sure that
        // a review sees it catching up.
        cluster.block(1, 5, BROKER_PORT);
        cluster.slow_down_disk(5, Duration::from_millis(500));
        let mut request = produce_request(1, batch(&["b"]));
        request.topic_data[0].partition_data[0].index = 1;
        leader.call(&request, 9).await.unwrap();
        sleep(Duration::from_secs(15)).await;
        cluster.unblock(1, 5, BROKER_PORT);
        sleep(3 * SETTLE_TIME).await;
        cluster.slow_down_disk(5, Duration::ZERO);

        cluster.block(1, 4, BROKER_PORT);
        let began = Instant::now();
        produce_each(leader, ACKS_ALL, &["c"]).await;
        assert!(began.elapsed() < Duration::from_secs(4), "{:?}", began.elapsed());
    });
}
