//! Failure detection: how soon it causes a failover, and when it must not. The times are simulated, so they show which
//! timers a failover waits for, and say nothing about the speed of a real machine.

use std::time::Duration;

use floodmark_client::BrokerConnection;
use floodmark_sim::{BROKER_PORT, CONTROLLER_PORT, Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId, text};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::{MetadataRequest, OffsetForLeaderEpochRequest, ProduceRequest};
use tokio::time::{Instant, sleep};

use crate::helpers::*;
use crate::{LONG_SESSIONS, on_cluster};

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Retries a write to node `id` until it is acknowledged, and returns how many milliseconds that took.
async fn millis_until_write_succeeds(cluster: &Cluster, id: i32) -> u128 {
    let start = Instant::now();
    let connection = &mut cluster.connect(id).await;
    eventually("a write is acknowledged", async || produce(connection, ACKS_ALL, batch(&["x"])).await.ok()).await;
    start.elapsed().as_millis()
}

/// Asserts that `faults` changes neither the metadata nor the controller's term.
async fn assert_no_failover_during(cluster: &Cluster, faults: impl Future<Output = ()>) {
    let term_and_version =
        async || (cluster.client().describe_quorum().await.unwrap().leader_epoch, cluster.image().version);
    sleep(SETTLE_TIME).await;
    let before = term_and_version().await;
    faults.await;
    sleep(10 * SETTLE_TIME).await;
    assert_eq!(term_and_version().await, before);
}

#[test]
fn a_killed_leader_is_replaced_with_no_timer_even_if_it_was_the_controller_or_is_behind_a_proxy() {
    for (victim, is_proxied) in [(1, false), (2, false), (4, false), (1, true), (4, true)] {
        on_cluster(4, &[], async |cluster| {
            assert_eq!(controller_id(cluster, 1).await, 1);
            create_topic(cluster, &[&[victim, 3, if victim == 2 { 1 } else { 2 }]]).await;
            if is_proxied {
                cluster.put_behind_proxy(victim);
            }
            cluster.kill(victim).await;
            let outage_ms = millis_until_write_succeeds(cluster, 3).await;
            assert!(outage_ms < 200, "{outage_ms} ms for node {victim}");
        });
    }
}

#[test]
fn failover_from_a_paused_or_isolated_node_takes_one_session_timeout_even_if_it_was_the_controller() {
    for (victim, replicas) in [(1, [1, 3, 2]), (2, [2, 3, 1]), (1, [3, 1, 2]), (2, [3, 2, 1])] {
        for fault in [Cluster::pause, Cluster::isolate] {
            on_cluster(3, &[], async |cluster| {
                create_topic(cluster, &[&replicas]).await;
                fault(cluster, victim);
                let outage_ms = millis_until_write_succeeds(cluster, 3).await;
                assert!((850..1250).contains(&outage_ms), "{outage_ms} ms for node {victim} of {replicas:?}");
            });
        }
    }
}

#[test]
fn a_follower_that_only_its_leader_cannot_reach_leaves_the_isr_after_one_session_timeout() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        cluster.block(1, 3, BROKER_PORT);
        assert!((1000..1250).contains(&millis_until_write_succeeds(cluster, 1).await));
        assert!(cluster.image().active_broker(NodeId(3)).is_some());
    });
}

#[test]
fn a_silent_follower_does_not_shrink_the_isr_to_the_leader_alone_sooner_than_in_kafka() {
    on_cluster(3, &[("min.insync.replicas", "1")], async |cluster| {
        create_topic(cluster, &[&[1, 3]]).await;
        cluster.pause(3);
        assert!((8900..9300).contains(&millis_until_write_succeeds(cluster, 1).await));
    });
}

#[test]
fn dropped_connections_cause_no_failover() {
    on_cluster(4, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3], &[4, 2, 3]]).await;
        let resets = async {
            for id in (1..=4).cycle().take(40) {
                cluster.reset_connections(id);
                sleep(ms(300)).await;
            }
        };
        assert_no_failover_during(cluster, resets).await;
    });
}

#[test]
fn pausing_the_whole_cluster_causes_no_failover_even_with_pending_writes() {
    on_cluster(4, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let pauses = async {
            for (pause_ms, first_to_resume) in [(500, 1), (2000, 2), (60_000, 3), (2000, 4)] {
                let mut leader = cluster.connect(1).await;
                for id in 2..=4 {
                    cluster.pause(id);
                }
                let correlation_id =
                    leader.send(&produce_request(ACKS_ALL, batch(&["x"])).with_timeout_ms(100_000), 9).await.unwrap();
                sleep(ms(10)).await;
                cluster.pause(1);
                sleep(ms(pause_ms)).await;
                for id in (1..=4).cycle().skip(first_to_resume - 1).take(4) {
                    cluster.resume(id);
                    sleep(ms(50)).await;
                }
                produced_offset(&leader.receive::<ProduceRequest>(9, correlation_id).await.unwrap()).unwrap();
                sleep(SETTLE_TIME).await;
            }
        };
        assert_no_failover_during(cluster, pauses).await;
    });
}

#[test]
fn a_controller_that_was_paused_fences_no_broker() {
    on_cluster(4, &[], async |cluster| {
        let image_before = cluster.image();
        create_topic(cluster, &[&[2, 3, 4]]).await;
        cluster.pause(1);
        sleep(SETTLE_TIME).await;
        cluster.heal();
        sleep(SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).partition_epoch.0, 0);
        assert_eq!(cluster.image().active_brokers().count(), image_before.brokers().count());
    });
}

#[test]
fn a_broker_that_only_the_controller_cannot_reach_keeps_leading_and_gets_new_metadata() {
    for broker in [2, 4] {
        on_cluster(4, &[], async |cluster| {
            create_topic(cluster, &[&[broker, 3]]).await;
            cluster.block(1, broker, CONTROLLER_PORT);
            sleep(Duration::from_secs(10)).await;
            create_named_topic(cluster, broker, "later").await;
            assert_no_failover_during(cluster, sleep(Duration::from_secs(30))).await;
            produce_each(&mut cluster.connect(broker).await, ACKS_ALL, &["a"]).await;
            assert_eq!(partition_state(cluster).leader_epoch.0, 0);
        });
    }
}

#[test]
fn a_broker_that_no_voter_can_relay_to_the_controller_is_fenced_and_turns_its_clients_away() {
    simulate(1, async |world| {
        let cluster = &Cluster::started_as_voters(&world, 5).await;
        create_topic(cluster, &[&[5, 2, 3]]).await;
        let mut client = cluster.connect(5).await;
        // Node 5 hears only node 4, which does not hear the controller.
        for (one, other) in [(1, 5), (2, 5), (3, 5), (1, 4)] {
            cluster.block(one, other, CONTROLLER_PORT);
        }
        sleep(SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, Some(NodeId(2)));
        assert!(
            client.call(&MetadataRequest::default(), 12).await.is_err(),
            "the replaced leader must close the connection, or it would still name itself as the leader"
        );
    });
}

#[test]
fn a_metadata_request_during_a_failover_waits_for_the_new_leader() {
    for via in [2, 4] {
        on_cluster(4, &[], async |cluster| {
            create_topic(cluster, &[&[1, 3, 2]]).await;
            let client = cluster.client_via(&[via]);
            client.fetch_topic_metadata("t").await.unwrap();
            cluster.kill(1).await;
            sleep(ms(6)).await;
            assert_eq!(partition_state(cluster).leader, Some(NodeId(1)));
            assert_eq!(client.fetch_topic_metadata("t").await.unwrap().partitions[&0].leader, Some(NodeId(3)));
        });
    }
}

#[test]
fn a_client_that_notices_a_death_before_the_cluster_does_is_not_sent_back_to_the_dead_leader() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[3, 2, 1]]).await;
        let client = cluster.client_via(&[1]);
        client.fetch_topic_metadata("t").await.unwrap();
        cluster.pause(3);
        let (topic, ()) = tokio::join!(biased; client.fetch_topic_metadata("t"), async {
            sleep(ms(20)).await;
            cluster.kill(3).await;
        });
        assert_eq!(topic.unwrap().partitions[&0].leader, Some(NodeId(2)));
    });
}

#[test]
fn a_client_that_gives_up_on_a_silent_leader_before_the_cluster_does_is_not_sent_back_to_it() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[3, 2, 1]]).await;
        let client = cluster.client_via(&[1]);
        client.fetch_topic_metadata("t").await.unwrap();
        cluster.isolate(3);
        sleep(ms(300)).await;
        assert_eq!(client.fetch_topic_metadata("t").await.unwrap().partitions[&0].leader, Some(NodeId(2)));
    });
}

#[test]
fn a_broken_link_to_a_live_leader_delays_metadata_requests_only_once() {
    on_cluster(5, &[], async |cluster| {
        create_topic(cluster, &[&[4, 5, 3]]).await;
        let client = cluster.client_via(&[5]);
        client.fetch_topic_metadata("t").await.unwrap();
        cluster.block_all_ports(4, 5);
        client.fetch_topic_metadata("t").await.unwrap();
        let start = Instant::now();
        assert_eq!(client.fetch_topic_metadata("t").await.unwrap().partitions[&0].leader, Some(NodeId(4)));
        assert!(start.elapsed() < ms(50), "it took {:?}", start.elapsed());
    });
}

#[test]
fn a_dead_broker_is_dropped_from_metadata_only_after_its_partitions_have_moved() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[3, 2, 1]]).await;
        let broker_count =
            async |cluster: &Cluster| cluster.client_via(&[1]).fetch_metadata(None, false).await.unwrap().brokers.len();
        cluster.kill(3).await;
        wait_for_leader_and_isr(cluster, 1, 2, &[2, 1]).await;
        assert_eq!(broker_count(cluster).await, 3);
        sleep(SETTLE_TIME).await;
        assert_eq!(broker_count(cluster).await, 2);
    });
}

/// Sends `request` to a node that has been elected leader, but learns of that only 50 ms later.
async fn request_before_leader_learns_of_election<T>(
    cluster: &mut Cluster,
    request: impl AsyncFnOnce(&mut BrokerConnection) -> T,
) -> T {
    create_topic(cluster, &[&[3, 4, 2]]).await;
    let mut new_leader = cluster.connect(4).await;
    cluster.block_one_way(1, 4, CONTROLLER_PORT);
    cluster.kill(3).await;
    wait_for_controller_decision(cluster, 4, &[4, 2]).await;
    let heal_later = async {
        sleep(ms(50)).await;
        cluster.heal();
    };
    let (response, ()) = tokio::join!(biased; request(&mut new_leader), heal_later);
    response
}

#[test]
fn a_write_that_reaches_the_new_leader_before_it_learns_of_its_election_is_accepted() {
    on_cluster(4, &[], async |cluster| {
        let write = async |new_leader: &mut BrokerConnection| produce(new_leader, ACKS_ALL, batch(&["x"])).await;
        assert_eq!(request_before_leader_learns_of_election(cluster, write).await, Ok(0));
    });
}

#[test]
fn a_fetch_with_a_newer_leader_epoch_waits_until_the_broker_learns_of_that_epoch() {
    on_cluster(4, &[], async |cluster| {
        let mut request = fetch_request(&[(0, 0)]);
        request.topics[0].partitions[0].current_leader_epoch = 1;
        let response = request_before_leader_learns_of_election(cluster, async |new_leader| {
            new_leader.call(&request, 12).await.unwrap()
        })
        .await;
        assert_eq!(fetched_values(&response), [(0, Ok(vec![]))]);
    });
}

#[test]
fn a_leader_that_has_lost_a_follower_and_the_controller_fails_its_writes() {
    on_cluster(6, &[], async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        let leader = &mut cluster.connect(4).await;
        for voter in 1..=3 {
            cluster.kill(voter).await;
        }
        sleep(10 * SETTLE_TIME).await;
        produce_each(leader, ACKS_ALL, &["the loss of the controller alone stops nothing"]).await;
        cluster.pause(6);
        let start = Instant::now();
        assert_eq!(produce(leader, ACKS_ALL, batch(&["x"])).await, Err(ErrorCode::NotLeaderOrFollower));
        assert_eq!(produce(leader, 1, batch(&["y"])).await, Err(ErrorCode::NotLeaderOrFollower));
        assert!(start.elapsed() < SETTLE_TIME);
        cluster.resume(6);
        millis_until_write_succeeds(cluster, 4).await;
    });
}

#[test]
fn an_isolated_node_disconnects_its_clients_but_a_lone_survivor_does_not() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let mut client = cluster.connect(1).await;
        produce_each(&mut client, ACKS_ALL, &["a"]).await;
        cluster.isolate(1);
        sleep(SETTLE_TIME).await;
        assert!(client.call(&MetadataRequest::default(), 12).await.is_err());
        cluster.heal();
        wait_for_leader_and_isr(cluster, 2, 2, &[1, 2, 3]).await;

        cluster.pause(3);
        cluster.kill(1).await;
        cluster.kill(3).await;
        sleep(10 * SETTLE_TIME).await;
        assert_eq!(fetch(&mut cluster.connect(2).await, 0).await.unwrap(), "a");
    });
}

#[test]
fn an_isolated_pair_of_nodes_disconnects_its_clients_but_brokers_without_a_quorum_do_not() {
    on_cluster(5, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3], &[4, 5, 1], &[2, 4, 5], &[5, 3, 4]]).await;
        let responds = async |id| cluster.client_via(&[id]).fetch_metadata(None, false).await.is_ok();
        let mut clients = [cluster.connect(1).await, cluster.connect(4).await];
        for other in [2, 3, 5] {
            for id in [1, 4] {
                cluster.block_all_ports(id, other);
            }
        }
        sleep(SETTLE_TIME).await;
        for client in &mut clients {
            assert!(client.call(&MetadataRequest::default(), 12).await.is_err());
        }
        cluster.heal();
        cluster.wait_until_all_active().await;

        for id in 1..=5 {
            for other in 1..id {
                cluster.block(id, other, CONTROLLER_PORT);
            }
        }
        cluster.isolate(3);
        sleep(3 * SETTLE_TIME).await;
        for id in [1, 2, 4, 5] {
            assert!(responds(id).await, "node {id}");
        }
    });
}

#[test]
fn a_leader_that_reaches_the_controller_but_no_follower_gives_up_leadership() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let old_leader = &mut cluster.connect(1).await;
        produce_each(old_leader, ACKS_ALL, &["a"]).await;
        for follower in 2..=3 {
            cluster.block(1, follower, BROKER_PORT);
        }
        assert_eq!(try_produce(old_leader, batch(&["x"])).await, Err(ErrorCode::NotLeaderOrFollower));
        assert!(millis_until_write_succeeds(cluster, 2).await < 1250);
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
    });
}

#[test]
fn a_stale_leader_returns_not_leader_instead_of_an_old_end_offset_or_a_sequence_error() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[3, 2, 1]]).await;
        let reader = &mut cluster.connect(3).await;
        let writer = &mut cluster.connect(3).await;
        let with_sequence = |sequence| sequenced_batch(&["x"], Some((0, sequence)));
        produce(writer, ACKS_ALL, with_sequence(0)).await.unwrap();
        cluster.pause(3);
        cluster.isolate(3);
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 1]).await;
        produce(&mut cluster.connect(2).await, ACKS_ALL, with_sequence(1)).await.unwrap();
        cluster.resume(3);
        let heal_later = async {
            sleep(ms(1000)).await;
            cluster.heal();
        };
        let (end, written, ()) =
            tokio::join!(biased; list_offset(reader, LATEST), produce(writer, ACKS_ALL, with_sequence(2)), heal_later);
        assert_eq!(end, Err(ErrorCode::NotLeaderOrFollower));
        assert_eq!(written, Err(ErrorCode::NotLeaderOrFollower));
    });
}

#[test]
fn a_stale_leader_returns_not_leader_for_offsets_and_epochs_of_the_new_leader() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[3, 2, 1]]).await;
        let reader = &mut cluster.connect(3).await;
        let validator = &mut cluster.connect(3).await;
        produce_each(reader, ACKS_ALL, &["a"]).await;
        cluster.pause(3);
        cluster.isolate(3);
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 1]).await;
        produce_each(&mut cluster.connect(2).await, ACKS_ALL, &["b"]).await;
        cluster.resume(3);
        let heal_later = async {
            sleep(ms(1000)).await;
            cluster.heal();
        };
        let partition = OffsetForLeaderPartition::default().with_leader_epoch(partition_state(cluster).leader_epoch.0);
        let topic = OffsetForLeaderTopic::default().with_topic(text("t")).with_partitions(vec![partition]);
        let validation = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
        let (read, validated, ()) = tokio::join!(biased; fetch(reader, 2), validator.call(&validation, 4), heal_later);
        assert_eq!(read, Err(ErrorCode::NotLeaderOrFollower));
        assert_eq!(validated.unwrap().topics[0].partitions[0].error_code, ErrorCode::NotLeaderOrFollower.code());
    });
}

#[test]
fn a_stopping_leader_stays_until_the_other_brokers_know_its_successor() {
    on_cluster(4, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[3, 2, 1]]).await;
        // Broker 4 holds back its response if a voter's last word to it was that the successor had not started yet.
        sleep(SETTLE_TIME).await;
        cluster.delay_traffic(4, 1000);
        cluster.stop(3).await;
        cluster.heal();
        for voter in 1..=3 {
            cluster.block(4, voter, CONTROLLER_PORT);
        }
        assert_eq!(
            cluster.client_via(&[4]).fetch_topic_metadata("t").await.unwrap().partitions[&0].leader,
            Some(NodeId(2))
        );
    });
}

#[test]
fn leadership_returns_to_the_preferred_replica_once_it_has_been_steady_unless_that_is_turned_off() {
    for (is_enabled, leader) in [("true", 3), ("false", 2)] {
        on_cluster(3, &[("auto.leader.rebalance.enable", is_enabled)], async |cluster| {
            create_topic(cluster, &[&[3, 2, 1]]).await;
            for _ in 0..3 {
                cluster.kill(3).await;
                cluster.start(3);
                sleep(Duration::from_secs(25)).await;
                assert_eq!(partition_state(cluster).leader, Some(NodeId(2)));
                assert_eq!(partition_state(cluster).in_sync_replicas.len(), 3);
            }
            sleep(Duration::from_secs(15)).await;
            assert_eq!(partition_state(cluster).leader, Some(NodeId(leader)));
        });
    }
}

#[test]
fn a_preferred_replica_that_gave_up_leadership_does_not_soon_get_it_back() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        sleep(Duration::from_secs(60)).await;
        for follower in 2..=3 {
            cluster.block(1, follower, BROKER_PORT);
        }
        produce(&mut cluster.connect(1).await, ACKS_ALL, batch(&["x"])).await.unwrap_err();
        cluster.heal();
        sleep(Duration::from_secs(60)).await;
        assert_eq!(partition_state(cluster).leader, Some(NodeId(2)));
        assert_eq!(partition_state(cluster).leader_epoch.0, 1);
    });
}

#[test]
fn an_outage_of_the_whole_network_fences_nobody() {
    for seed in 0..5 {
        simulate(seed, async |world| {
            let cluster = Cluster::started(&world, 4, &[]).await;
            let before = cluster.image().timeline.newest_serial();
            for id in 1..=4 {
                cluster.isolate(id);
            }
            sleep(10 * SETTLE_TIME).await;
            for other in 2..=4 {
                for id in 1..other {
                    cluster.unblock(id, other, CONTROLLER_PORT);
                }
                sleep(ms(300)).await;
            }
            sleep(SETTLE_TIME).await;
            let image = cluster.image();
            let kinds = Vec::from_iter(image.timeline.range(before + 1..).map(|(_, event)| event.detail.kind()));
            assert!(kinds.contains(&"quorum_regained") && !kinds.contains(&"broker_state_changed"), "{kinds:?}");
        });
    }
}

#[test]
fn a_broker_that_sends_heartbeats_but_applies_no_metadata_is_fenced() {
    // A stalled disk stops a node from applying metadata at its next snapshot, so take one after every change.
    on_cluster(3, &[("metadata.log.max.record.bytes.between.snapshots", "1")], async |cluster| {
        create_topic(cluster, &[&[3]]).await;
        produce_each(&mut cluster.connect(3).await, ACKS_ALL, &["a"]).await;
        cluster.stall_metadata_disk(3);
        cluster.client_via(&[1]).create_partitions("t", 2).await.unwrap();
        sleep(2 * SETTLE_TIME).await;
        cluster.client_via(&[1]).create_partitions("t", 3).await.unwrap();
        wait_for_controller_decision(cluster, -1, &[]).await;
        cluster.heal();
        wait_for_controller_decision(cluster, 3, &[3]).await;
    });
}

#[test]
fn a_broker_with_its_own_heartbeat_interval_and_one_bootstrap_controller_is_not_fenced() {
    simulate(1, async |world| {
        let cluster = &mut Cluster::new(&world, 4, &[]);
        cluster.set_property(4, "broker.heartbeat.interval.ms", "2000");
        cluster.set_property(4, "controller.quorum.voters", "");
        cluster.set_property(4, "controller.quorum.bootstrap.servers", "n1:9093");
        cluster.start_each(1..=4);
        cluster.wait_until_all_active().await;
        create_topic(cluster, &[&[4]]).await;
        sleep(10 * SETTLE_TIME).await;
        cluster.kill(1).await;
        sleep(10 * SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, Some(NodeId(4)));
        assert_eq!(partition_state(cluster).leader_epoch.0, 0);
    });
}

#[test]
fn a_controller_whose_requests_are_never_answered_in_time_is_replaced() {
    on_cluster(3, &[], async |cluster| {
        cluster.delay_traffic(1, 400);
        eventually("another node is the controller", async || {
            cluster.client_via(&[2]).describe_quorum().await.ok().filter(|quorum| quorum.leader != NodeId(1))
        })
        .await;
    });
}
