//! Failure detection: how soon it acts, and when it must not. The times are simulated, so they show which timers lie
//! on a path and say nothing of a real machine.

use std::time::Duration;

use floodmark_client::Connection;
use floodmark_sim::{BROKER_PORT, CONTROLLER_PORT, Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId, text};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::{MetadataRequest, OffsetForLeaderEpochRequest, ProduceRequest};
use tokio::time::{Instant, sleep};

use crate::requests::*;
use crate::{PATIENT, on_cluster};

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The milliseconds until node `id` acknowledges a write.
async fn until_written_to(cluster: &Cluster, id: i32) -> u128 {
    let (start, connection) = (Instant::now(), &mut cluster.connect(id).await);
    eventually("a write is acknowledged", async || produce(connection, ALL, batch(&["x"])).await.ok()).await;
    start.elapsed().as_millis()
}

/// Requires that `trouble` leaves the metadata and the controller's term as they were.
async fn assert_unmoved_by(cluster: &Cluster, trouble: impl Future<Output = ()>) {
    let standing = async || (cluster.client().describe_quorum().await.unwrap().leader_epoch, cluster.image().version);
    sleep(A_WHILE).await;
    let before = standing().await;
    trouble.await;
    sleep(10 * A_WHILE).await;
    assert_eq!(standing().await, before);
}

#[test]
fn a_killed_leader_is_replaced_with_no_timer_even_if_it_was_the_controller_or_is_behind_a_proxy() {
    for (victim, is_proxied) in [(1, false), (2, false), (4, false), (1, true), (4, true)] {
        on_cluster(4, &[], async |cluster| {
            assert_eq!(controller(cluster, 1).await, 1);
            create(cluster, &[&[victim, 3, if victim == 2 { 1 } else { 2 }]]).await;
            if is_proxied {
                cluster.put_behind_proxy(victim);
            }
            cluster.kill(victim).await;
            let gap = until_written_to(cluster, 3).await;
            assert!(gap < 200, "{gap} ms for node {victim}");
        });
    }
}

#[test]
fn a_frozen_or_cut_off_node_costs_one_session_even_if_it_was_the_controller() {
    for (victim, replicas) in [(1, [1, 3, 2]), (2, [2, 3, 1]), (1, [3, 1, 2]), (2, [3, 2, 1])] {
        for fault in [Cluster::pause, Cluster::isolate] {
            on_cluster(3, &[], async |cluster| {
                create(cluster, &[&replicas]).await;
                fault(cluster, victim);
                let gap = until_written_to(cluster, 3).await;
                assert!((850..1250).contains(&gap), "{gap} ms for node {victim} of {replicas:?}");
            });
        }
    }
}

#[test]
fn a_follower_that_only_its_leader_cannot_reach_leaves_the_isr_after_one_session() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3]]).await;
        cluster.block(1, 3, BROKER_PORT);
        assert!((1000..1250).contains(&until_written_to(cluster, 1).await));
        assert!(cluster.image().active_broker(NodeId(3)).is_some());
    });
}

#[test]
fn silence_does_not_leave_a_leader_as_the_only_copy_sooner_than_it_would_in_kafka() {
    on_cluster(3, &[("min.insync.replicas", "1")], async |cluster| {
        create(cluster, &[&[1, 3]]).await;
        cluster.pause(3);
        assert!((8900..9300).contains(&until_written_to(cluster, 1).await));
    });
}

#[test]
fn dropped_connections_move_nothing() {
    on_cluster(4, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3], &[4, 2, 3]]).await;
        let resets = async {
            for id in (1..=4).cycle().take(40) {
                cluster.reset_connections(id);
                sleep(ms(300)).await;
            }
        };
        assert_unmoved_by(cluster, resets).await;
    });
}

#[test]
fn pausing_the_whole_cluster_moves_nothing_even_with_writes_waiting() {
    on_cluster(4, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3]]).await;
        let pauses = async {
            for (length, first) in [(500, 1), (2000, 2), (60_000, 3), (2000, 4)] {
                let mut leader = cluster.connect(1).await;
                (2..=4).for_each(|id| cluster.pause(id));
                let sent = leader.send(&produce_request(ALL, batch(&["x"])).with_timeout_ms(100_000), 9).await.unwrap();
                sleep(ms(10)).await;
                cluster.pause(1);
                sleep(ms(length)).await;
                for id in (1..=4).cycle().skip(first - 1).take(4) {
                    cluster.resume(id);
                    sleep(ms(50)).await;
                }
                offset_written(&leader.receive::<ProduceRequest>(9, sent).await.unwrap()).unwrap();
                sleep(A_WHILE).await;
            }
        };
        assert_unmoved_by(cluster, pauses).await;
    });
}

#[test]
fn a_controller_that_was_paused_accuses_nobody() {
    on_cluster(4, &[], async |cluster| {
        let lives = cluster.image();
        create(cluster, &[&[2, 3, 4]]).await;
        cluster.pause(1);
        sleep(A_WHILE).await;
        cluster.heal();
        sleep(A_WHILE).await;
        assert_eq!(
            (partition(cluster).partition_epoch.0, cluster.image().active_brokers().count()),
            (0, lives.brokers().count())
        );
    });
}

#[test]
fn a_broker_that_only_the_controller_cannot_hear_is_vouched_for_and_in_the_end_told_that_it_was_replaced() {
    on_cluster(4, &[], async |cluster| {
        create(cluster, &[&[4, 2, 3]]).await;
        let mut client = cluster.connect(4).await;
        cluster.block(1, 4, CONTROLLER_PORT);
        sleep(4 * A_WHILE).await;
        produce_each(&mut client, ALL, &["a"]).await;
        until_standing(cluster, 2, 2, &[2, 3]).await;
        sleep(ms(500)).await;
        assert!(client.call(&MetadataRequest::default(), 12).await.is_err(), "it would still name itself");
    });
}

#[test]
fn a_metadata_request_during_a_failover_waits_for_the_new_leader() {
    for asked in [2, 4] {
        on_cluster(4, &[], async |cluster| {
            create(cluster, &[&[1, 3, 2]]).await;
            let client = cluster.client_of(&[asked]);
            client.topic("t").await.unwrap();
            cluster.kill(1).await;
            sleep(ms(6)).await;
            assert_eq!(partition(cluster).leader, Some(NodeId(1)));
            assert_eq!(client.topic("t").await.unwrap().partitions[&0].leader, Some(NodeId(3)));
        });
    }
}

#[test]
fn a_client_that_notices_a_death_before_the_cluster_does_is_not_sent_back_to_the_dead_leader() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[3, 2, 1]]).await;
        let client = cluster.client_of(&[1]);
        client.topic("t").await.unwrap();
        cluster.pause(3);
        let (topic, ()) = tokio::join!(biased; client.topic("t"), async {
            sleep(ms(20)).await;
            cluster.kill(3).await;
        });
        assert_eq!(topic.unwrap().partitions[&0].leader, Some(NodeId(2)));
    });
}

#[test]
fn a_client_that_gives_up_on_a_silent_leader_before_the_cluster_does_is_not_sent_back_to_it() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[3, 2, 1]]).await;
        let client = cluster.client_of(&[1]);
        client.topic("t").await.unwrap();
        cluster.isolate(3);
        sleep(ms(300)).await;
        assert_eq!(client.topic("t").await.unwrap().partitions[&0].leader, Some(NodeId(2)));
    });
}

#[test]
fn a_broken_link_to_a_leader_that_stays_in_office_holds_up_metadata_only_once() {
    on_cluster(5, &[], async |cluster| {
        create(cluster, &[&[4, 5, 3]]).await;
        let client = cluster.client_of(&[5]);
        client.topic("t").await.unwrap();
        cluster.separate(4, 5);
        client.topic("t").await.unwrap();
        let start = Instant::now();
        assert_eq!(client.topic("t").await.unwrap().partitions[&0].leader, Some(NodeId(4)));
        assert!(start.elapsed() < ms(50), "it took {:?}", start.elapsed());
    });
}

#[test]
fn a_dead_broker_is_dropped_from_metadata_only_after_its_partitions_have_moved() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[3, 2, 1]]).await;
        let listed =
            async |cluster: &Cluster| cluster.client_of(&[1]).cluster(None, false).await.unwrap().brokers.len();
        cluster.kill(3).await;
        until_standing(cluster, 1, 2, &[2, 1]).await;
        assert_eq!(listed(cluster).await, 3);
        sleep(A_WHILE).await;
        assert_eq!(listed(cluster).await, 2);
    });
}

/// Makes `request` of a node that has been elected, and hears of that only a moment later.
async fn ahead_of_election<T>(cluster: &mut Cluster, request: impl AsyncFnOnce(&mut Connection) -> T) -> T {
    create(cluster, &[&[3, 4, 2]]).await;
    let mut successor = cluster.connect(4).await;
    cluster.block_one_way(1, 4, CONTROLLER_PORT);
    cluster.kill(3).await;
    until_decided(cluster, 4, &[4, 2]).await;
    let news = async {
        sleep(ms(50)).await;
        cluster.heal();
    };
    tokio::join!(biased; request(&mut successor), news).0
}

#[test]
fn a_write_that_reaches_the_successor_ahead_of_its_election_is_taken() {
    on_cluster(4, &[], async |cluster| {
        assert_eq!(
            ahead_of_election(cluster, async |successor| produce(successor, ALL, batch(&["x"])).await).await,
            Ok(0)
        );
    });
}

#[test]
fn a_fetch_that_names_an_epoch_which_is_on_its_way_is_held_for_it() {
    on_cluster(4, &[], async |cluster| {
        let mut request = fetch_request(&[(0, 0)]);
        request.topics[0].partitions[0].current_leader_epoch = 1;
        let response = ahead_of_election(cluster, async |successor| successor.call(&request, 12).await.unwrap()).await;
        assert_eq!(fetched(&response), [(0, Ok(vec![]))]);
    });
}

#[test]
fn a_leader_that_has_lost_a_follower_and_the_controller_fails_its_writes() {
    on_cluster(6, &[], async |cluster| {
        create(cluster, &[&[4, 5, 6]]).await;
        let leader = &mut cluster.connect(4).await;
        for voter in 1..=3 {
            cluster.kill(voter).await;
        }
        sleep(10 * A_WHILE).await;
        produce_each(leader, ALL, &["the loss of the controller alone stops nothing"]).await;
        cluster.pause(6);
        let start = Instant::now();
        assert_eq!(produce(leader, ALL, batch(&["x"])).await, Err(ErrorCode::NotLeaderOrFollower));
        assert_eq!(produce(leader, 1, batch(&["y"])).await, Err(ErrorCode::NotLeaderOrFollower));
        assert!(start.elapsed() < A_WHILE);
        cluster.resume(6);
        until_written_to(cluster, 4).await;
    });
}

#[test]
fn a_node_that_hears_nobody_turns_its_clients_away_but_a_lone_survivor_does_not() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3]]).await;
        let mut client = cluster.connect(1).await;
        produce_each(&mut client, ALL, &["a"]).await;
        cluster.isolate(1);
        sleep(A_WHILE).await;
        assert!(client.call(&MetadataRequest::default(), 12).await.is_err());
        cluster.heal();
        until_standing(cluster, 2, 2, &[1, 2, 3]).await;

        cluster.pause(3);
        cluster.kill(1).await;
        cluster.kill(3).await;
        sleep(10 * A_WHILE).await;
        assert_eq!(fetch(&mut cluster.connect(2).await, 0).await.unwrap(), "a");
    });
}

#[test]
fn two_nodes_that_hear_only_each_other_turn_their_clients_away_but_brokers_without_a_quorum_do_not() {
    on_cluster(5, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3], &[4, 5, 1], &[2, 4, 5], &[5, 3, 4]]).await;
        let answers = async |id| cluster.client_of(&[id]).cluster(None, false).await.is_ok();
        let mut clients = [cluster.connect(1).await, cluster.connect(4).await];
        [2, 3, 5].into_iter().for_each(|other| [1, 4].into_iter().for_each(|id| cluster.separate(id, other)));
        sleep(A_WHILE).await;
        for client in &mut clients {
            assert!(client.call(&MetadataRequest::default(), 12).await.is_err());
        }
        cluster.heal();
        cluster.until_all_active().await;

        (1..=5).for_each(|id| (1..id).for_each(|other| cluster.block(id, other, CONTROLLER_PORT)));
        cluster.isolate(3);
        sleep(3 * A_WHILE).await;
        for id in [1, 2, 4, 5] {
            assert!(answers(id).await, "node {id}");
        }
    });
}

#[test]
fn a_leader_that_reaches_the_controller_and_no_follower_hands_over() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3]]).await;
        let old = &mut cluster.connect(1).await;
        produce_each(old, ALL, &["a"]).await;
        (2..=3).for_each(|follower| cluster.block(1, follower, BROKER_PORT));
        assert_eq!(try_produce(old, batch(&["x"])).await, Err(ErrorCode::NotLeaderOrFollower));
        assert!(until_written_to(cluster, 2).await < 1250);
        until_standing(cluster, 2, 2, &[2, 3]).await;
    });
}

#[test]
fn a_deposed_leader_gives_no_stale_end_and_blames_no_producer() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[3, 2, 1]]).await;
        let (reader, writer) = (&mut cluster.connect(3).await, &mut cluster.connect(3).await);
        let numbered = |sequence| sequenced_batch(&["x"], Some((0, sequence)));
        produce(writer, ALL, numbered(0)).await.unwrap();
        cluster.pause(3);
        cluster.isolate(3);
        until_standing(cluster, 2, 2, &[2, 1]).await;
        produce(&mut cluster.connect(2).await, ALL, numbered(1)).await.unwrap();
        cluster.resume(3);
        let news = async {
            sleep(ms(1000)).await;
            cluster.heal();
        };
        let (end, written, ()) =
            tokio::join!(biased; list_offset(reader, LATEST), produce(writer, ALL, numbered(2)), news);
        assert_eq!((end, written), (Err(ErrorCode::NotLeaderOrFollower), Err(ErrorCode::NotLeaderOrFollower)));
    });
}

#[test]
fn a_deposed_leader_does_not_tell_a_consumer_that_what_it_read_from_the_successor_is_gone() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[3, 2, 1]]).await;
        let (reader, validator) = (&mut cluster.connect(3).await, &mut cluster.connect(3).await);
        produce_each(reader, ALL, &["a"]).await;
        cluster.pause(3);
        cluster.isolate(3);
        until_standing(cluster, 2, 2, &[2, 1]).await;
        produce_each(&mut cluster.connect(2).await, ALL, &["b"]).await;
        cluster.resume(3);
        let news = async {
            sleep(ms(1000)).await;
            cluster.heal();
        };
        let asked = OffsetForLeaderPartition::default().with_leader_epoch(partition(cluster).leader_epoch.0);
        let topic = OffsetForLeaderTopic::default().with_topic(text("t")).with_partitions(vec![asked]);
        let validation = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
        let (read, validated, ()) = tokio::join!(biased; fetch(reader, 2), validator.call(&validation, 4), news);
        assert_eq!(read, Err(ErrorCode::NotLeaderOrFollower));
        assert_eq!(validated.unwrap().topics[0].partitions[0].error_code, ErrorCode::NotLeaderOrFollower.code());
    });
}

#[test]
fn a_stopping_leader_stays_until_the_other_brokers_know_its_successor() {
    on_cluster(4, &PATIENT, async |cluster| {
        create(cluster, &[&[3, 2, 1]]).await;
        cluster.delay(4, 1000);
        cluster.stop(3).await;
        cluster.heal();
        (1..=3).for_each(|voter| cluster.block(4, voter, CONTROLLER_PORT));
        assert_eq!(cluster.client_of(&[4]).topic("t").await.unwrap().partitions[&0].leader, Some(NodeId(2)));
    });
}

#[test]
fn leadership_returns_to_the_preferred_replica_once_it_has_been_steady_unless_that_is_turned_off() {
    for (is_on, leader) in [("true", 3), ("false", 2)] {
        on_cluster(3, &[("auto.leader.rebalance.enable", is_on)], async |cluster| {
            create(cluster, &[&[3, 2, 1]]).await;
            for _ in 0..3 {
                cluster.kill(3).await;
                cluster.start(3);
                sleep(Duration::from_secs(25)).await;
                assert_eq!(
                    (partition(cluster).leader, partition(cluster).in_sync_replicas.len()),
                    (Some(NodeId(2)), 3)
                );
            }
            sleep(Duration::from_secs(15)).await;
            assert_eq!(partition(cluster).leader, Some(NodeId(leader)));
        });
    }
}

#[test]
fn a_partition_that_was_handed_over_is_not_soon_given_back() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3]]).await;
        sleep(Duration::from_secs(60)).await;
        (2..=3).for_each(|follower| cluster.block(1, follower, BROKER_PORT));
        produce(&mut cluster.connect(1).await, ALL, batch(&["x"])).await.unwrap_err();
        cluster.heal();
        sleep(Duration::from_secs(60)).await;
        assert_eq!((partition(cluster).leader, partition(cluster).leader_epoch.0), (Some(NodeId(2)), 1));
    });
}

#[test]
fn an_outage_of_the_whole_network_fences_nobody() {
    for seed in 0..5 {
        simulate(seed, async |world| {
            let cluster = Cluster::started(&world, 4, &[]).await;
            let before = cluster.image().version;
            (1..=4).for_each(|id| cluster.isolate(id));
            sleep(10 * A_WHILE).await;
            for other in 2..=4 {
                (1..other).for_each(|id| cluster.unblock(id, other, CONTROLLER_PORT));
                sleep(ms(300)).await;
            }
            sleep(A_WHILE).await;
            assert_eq!(cluster.image().version, before);
        });
    }
}

#[test]
fn a_broker_that_beats_and_gets_no_metadata_is_fenced() {
    // A stuck disk holds up the metadata from the next snapshot on.
    on_cluster(3, &[("metadata.log.max.record.bytes.between.snapshots", "1")], async |cluster| {
        create(cluster, &[&[3]]).await;
        produce_each(&mut cluster.connect(3).await, ALL, &["a"]).await;
        cluster.stick_metadata_disk(3);
        cluster.client_of(&[1]).create_partitions("t", 2).await.unwrap();
        sleep(2 * A_WHILE).await;
        cluster.client_of(&[1]).create_partitions("t", 3).await.unwrap();
        until_decided(cluster, -1, &[]).await;
        cluster.heal();
        until_decided(cluster, 3, &[3]).await;
    });
}

#[test]
fn nodes_with_different_timers_and_only_some_of_the_voters_in_their_files_stay_in_service() {
    simulate(1, async |world| {
        let cluster = &mut Cluster::new(&world, 4, &[]);
        cluster.set(4, "broker.heartbeat.interval.ms", "2000");
        cluster.set(4, "controller.quorum.voters", "");
        cluster.set(4, "controller.quorum.bootstrap.servers", "n1:9093");
        (1..=4).for_each(|id| cluster.start(id));
        cluster.until_all_active().await;
        create(cluster, &[&[4]]).await;
        sleep(10 * A_WHILE).await;
        cluster.kill(1).await;
        sleep(10 * A_WHILE).await;
        assert_eq!((partition(cluster).leader, partition(cluster).leader_epoch.0), (Some(NodeId(4)), 0));
    });
}

#[test]
fn a_controller_that_is_heard_and_never_answered_in_time_makes_way() {
    on_cluster(3, &[], async |cluster| {
        cluster.delay(1, 400);
        eventually("another is the controller", async || {
            Some(cluster.client_of(&[2]).describe_quorum().await.ok()?).filter(|quorum| quorum.leader != NodeId(1))
        })
        .await;
    });
}
