//! Sequences of events that would lose an acknowledged record if one rule of replication were broken. Most tests run
//! twice: once as built, and once with a planted bug that breaks the rule, to prove that the test notices.
//!
//! In a cluster of six nodes the replicas are on nodes 4, 5 and 6, so that their faults do not disturb the quorum.

use std::path::Path;

use floodmark_bugs::Bug;
use floodmark_client::ElectionType;
use floodmark_sim::{BROKER_PORT, CONTROLLER_PORT, Cluster, eventually};
use floodmark_wire::{ErrorCode, NodeId};
use kafka_protocol::messages::ProduceRequest;
use tokio::time::sleep;

use crate::helpers::*;
use crate::{LONG_SESSIONS, on_cluster, with_and_without_bug};

// Parts of the invariant checker's failure messages.
const HIGH_WATERMARK_TOO_SOON: &str = "a high watermark moved too soon";
const ELECTABLE_WITHOUT_RECORDS: &str = "a replica could be elected without committed records";

/// Leaves node 4 as the leader with the ISR 4 and 5, and with "a" committed. Node 6 is active and has "a" too, but
/// cannot reach the leader.
async fn set_up_replica_outside_isr(cluster: &mut Cluster) {
    create_topic(cluster, &[&[4, 5, 6]]).await;
    produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
    cluster.stop(6).await;
    cluster.block(4, 6, BROKER_PORT);
    cluster.start(6);
    cluster.wait_until_all_active().await;
    wait_for_leader_and_isr(cluster, 4, 4, &[4, 5]).await;
}

#[test]
fn the_high_watermark_waits_for_a_replica_as_soon_as_it_is_proposed_for_the_isr() {
    with_and_without_bug(Bug::IgnoresProposedReplicas, HIGH_WATERMARK_TOO_SOON, 6, &LONG_SESSIONS, async |cluster| {
        set_up_replica_outside_isr(cluster).await;
        for voter in 1..=3 {
            cluster.block_one_way(voter, 4, CONTROLLER_PORT);
        }
        cluster.unblock(4, 6, BROKER_PORT);
        wait_for_controller_decision(cluster, 4, &[4, 5, 6]).await;
        cluster.block(4, 6, BROKER_PORT);
        assert_eq!(try_produce(&mut cluster.connect(4).await, batch(&["x"])).await, Err(ErrorCode::RequestTimedOut));
    });
}

#[test]
fn a_replica_that_lost_its_disk_after_catching_up_is_not_added_to_the_isr() {
    with_and_without_bug(Bug::AdmitsStaleBrokerEpoch, ELECTABLE_WITHOUT_RECORDS, 6, &LONG_SESSIONS, async |cluster| {
        set_up_replica_outside_isr(cluster).await;
        for voter in 1..=3 {
            cluster.block_one_way(4, voter, CONTROLLER_PORT);
        }
        cluster.unblock(4, 6, BROKER_PORT);
        sleep(SETTLE_TIME).await;
        cluster.block(4, 6, BROKER_PORT);
        cluster.kill(6).await;
        cluster.wipe_disk(6);
        cluster.start(6);
        sleep(SETTLE_TIME).await;
        let before = partition_state(cluster).partition_epoch;
        for voter in 1..=3 {
            cluster.unblock(4, voter, CONTROLLER_PORT);
        }
        eventually("the proposal arrives", async || (partition_state(cluster).partition_epoch > before).then_some(()))
            .await;
        wait_for_controller_decision(cluster, 4, &[4, 5]).await;
    });
}

#[test]
fn nothing_commits_while_a_replica_outside_the_isr_is_eligible() {
    with_and_without_bug(Bug::CommitsUnderMinIsr, HIGH_WATERMARK_TOO_SOON, 6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        cluster.stop(6).await;
        cluster.stop(5).await;
        produce_each(&mut cluster.connect(4).await, 1, &["x"]).await;
        // acks=1 is acknowledged before the flush. A leader with the bug would commit only after it, so wait.
        sleep(SETTLE_TIME).await;
        cluster.kill(4).await;
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[5]).await;
        assert_eq!(partition_state(cluster).lossy_epoch, None);
    });
}

#[test]
fn a_pending_write_is_not_acknowledged_when_its_leader_is_replaced() {
    with_and_without_bug(Bug::AcknowledgesWhenDeposed, "acknowledged and lost", 6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        for follower in 5..=6 {
            cluster.block(4, follower, BROKER_PORT);
        }
        let mut old_leader = cluster.connect(4).await;
        let correlation_id = old_leader.send(&produce_request(ACKS_ALL, batch(&["x"])), 9).await.unwrap();
        sleep(SETTLE_TIME).await;
        cluster.stop(4).await;
        let result = produced_offset(&old_leader.receive::<ProduceRequest>(9, correlation_id).await.unwrap());
        assert_eq!(produce(&mut cluster.connect(5).await, ACKS_ALL, batch(&["y"])).await, Ok(0));
        assert_eq!(result, Err(ErrorCode::NotLeaderOrFollower), "x was acknowledged and lost");
    });
}

#[test]
fn a_follower_does_not_join_the_isr_at_a_new_leaders_stale_high_watermark() {
    with_and_without_bug(Bug::JoinsBeforeEpochStart, ELECTABLE_WITHOUT_RECORDS, 6, &[], async |cluster| {
        create_topic(cluster, &[&[4, 5, 3, 6]]).await;
        let leader = &mut cluster.connect(4).await;
        produce_each(leader, ACKS_ALL, &["a"]).await;
        wait_for_replica_offsets(cluster, &[(1, 1); 4]).await;
        cluster.block(4, 6, BROKER_PORT);
        cluster.block(5, 3, BROKER_PORT);
        produce_each(leader, ACKS_ALL, &["b"]).await;
        // Node 5 has not heard that "b" is committed, and node 6 will not get it.
        cluster.device(6).free_bytes = Some(0);
        cluster.kill(4).await;
        sleep(SETTLE_TIME).await;
        wait_for_controller_decision(cluster, 5, &[5, 3]).await;
    });
}

#[test]
fn the_last_replica_standing_does_not_lead_after_losing_its_page_cache() {
    with_and_without_bug(Bug::TrustsUncleanStop, ELECTABLE_WITHOUT_RECORDS, 6, &LONG_SESSIONS, async |cluster| {
        lose_the_last_leaders_tail(cluster).await;
        assert_eq!(partition_state(cluster).leader, None);
        assert_eq!(partition_state(cluster).describe_wait_for_leader(), "for broker 5");
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
        assert_eq!(fetch(&mut cluster.connect(5).await, 0).await.unwrap(), "ab");
    });
}

/// Commits "a" and "b", and stops node 5 with both. The leader, node 4, then loses power and returns with only "a".
async fn lose_the_last_leaders_tail(cluster: &mut Cluster) {
    create_topic(cluster, &[&[4, 5]]).await;
    enable_write_caching(cluster).await;
    produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
    wait_for_replica_offsets(cluster, &[(2, 2); 2]).await;
    cluster.stop(5).await;
    cut_power_keeping_batches(cluster, 4, 1).await;
    cluster.start(4);
    sleep(SETTLE_TIME).await;
}

#[test]
fn a_follower_refuses_to_truncate_committed_records_unless_a_possible_loss_was_recorded() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        cluster.ignore_violations();
        cluster.world.set_planted_bugs(cluster.world.planted_bugs().with(Bug::TrustsUncleanStop));
        lose_the_last_leaders_tail(cluster).await;
        let log_before = cluster.log_bytes(5, "t-0");
        cluster.start(5);
        sleep(SETTLE_TIME).await;
        wait_for_controller_decision(cluster, 4, &[4]).await;
        assert_eq!(cluster.log_bytes(5, "t-0"), log_before);

        cluster.stop(4).await;
        wait_for_leader_and_isr(cluster, 5, 5, &[5]).await;
        assert_eq!(fetch(&mut cluster.connect(5).await, 0).await.unwrap(), "ab");
    });
}

#[test]
fn a_leader_that_restarts_within_its_session_does_not_resume_its_leader_epoch() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
        cut_power_keeping_batches(cluster, 4, 1).await;
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5, 6]).await;
        assert_eq!(produce(&mut cluster.connect(5).await, ACKS_ALL, batch(&["c"])).await, Ok(2));
        assert_identical_logs(cluster, &[4, 5, 6]);
    });
}

#[test]
fn a_follower_that_was_paused_while_leadership_moved_away_and_back_still_truncates() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5, 3, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        wait_for_replica_offsets(cluster, &[(1, 1); 4]).await;
        for follower in [5, 3] {
            cluster.block(4, follower, BROKER_PORT);
        }
        produce_each(&mut cluster.connect(4).await, 1, &["x"]).await;
        wait_for_replica_offsets(cluster, &[(2, 1), (1, 1), (1, 1), (2, 1)]).await;
        cluster.pause(6);
        cluster.kill(4).await;
        cluster.reset_connections(4);
        for follower in [5, 3] {
            cluster.unblock(4, follower, BROKER_PORT);
        }
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5, 3]).await;
        produce_each(&mut cluster.connect(5).await, ACKS_ALL, &["y"]).await;
        cluster.client_via(&[5]).elect_leaders(ElectionType::Preferred, None).await.unwrap();
        cluster.resume(6);
        wait_for_leader_and_isr(cluster, 4, 4, &[4, 5, 3, 6]).await;
        assert_identical_logs(cluster, &[4, 5, 3, 6]);
    });
}

#[test]
fn the_response_to_a_duplicate_batch_waits_for_the_high_watermark_too() {
    let failure = "acknowledged with one copy";
    with_and_without_bug(Bug::AcknowledgesRetriesAtOnce, failure, 3, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        for follower in 2..=3 {
            cluster.block(1, follower, BROKER_PORT);
        }
        let connection = &mut cluster.connect(1).await;
        let retried_batch = sequenced_batch(&["x"], Some((0, 0)));
        assert_eq!(produce(connection, 1, retried_batch.clone()).await, Ok(0));
        assert_eq!(
            try_produce(connection, retried_batch).await,
            Err(ErrorCode::RequestTimedOut),
            "acknowledged with one copy"
        );
    });
}

#[test]
fn a_retry_that_reaches_the_next_leader_is_not_written_again() {
    with_and_without_bug(Bug::WritesRetriesAgain, "written twice", 3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let retried_batch = sequenced_batch(&["x"], Some((0, 0)));
        assert_eq!(produce(&mut cluster.connect(1).await, ACKS_ALL, retried_batch.clone()).await, Ok(0));
        cluster.kill(1).await;
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 3]).await;
        assert_eq!(produce(&mut cluster.connect(2).await, ACKS_ALL, retried_batch).await, Ok(0), "written twice");
    });
}

#[test]
fn after_kill_9_of_every_node_two_are_enough_and_nothing_is_lost() {
    for absent in 1..=3 {
        on_cluster(3, &[], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
            for id in 1..=3 {
                cluster.pause(id);
            }
            for id in 1..=3 {
                cluster.kill(id).await;
            }
            let present: Vec<_> = (1..=3).filter(|&id| id != absent).collect();
            cluster.start_each(present.iter().copied());
            wait_for_leader_and_isr(cluster, present[0], present[0], &present).await;
            let leader = &mut cluster.connect(present[0]).await;
            produce_each(leader, ACKS_ALL, &["c"]).await;
            assert_eq!(fetch(leader, 0).await.unwrap(), "abc");
            assert_eq!(partition_state(cluster).lossy_epoch, None);
        });
    }
}

#[test]
fn after_a_power_cut_everywhere_the_election_waits_for_the_longest_log() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        enable_write_caching(cluster).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b", "c"]).await;
        for (id, kept_batches) in [(4, 1), (5, 2), (6, 3)] {
            cut_power_keeping_batches(cluster, id, kept_batches).await;
        }
        cluster.start_each(4..=5);
        sleep(20 * SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, None);
        cluster.start(6);
        wait_for_leader_and_isr(cluster, 6, 6, &[4, 5, 6]).await;
        assert_eq!(fetch(&mut cluster.connect(6).await, 0).await.unwrap(), "abc");
        assert_eq!(cluster.counts().lossy_elections, 1);
    });
}

#[test]
fn a_replica_whose_directory_was_removed_after_a_clean_shutdown_is_not_elected() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5], &[4, 5]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        cluster.stop(5).await;
        cluster.stop(4).await;
        cluster.record_data_loss(4);
        cluster.disk(4).remove_dir_all(Path::new("/data/t-0")).unwrap();
        cluster.start(4);
        sleep(SETTLE_TIME).await;
        let leaders = cluster
            .client()
            .fetch_topic_metadata("t")
            .await
            .unwrap()
            .partitions
            .into_values()
            .map(|partition| partition.leader);
        assert_eq!(
            Vec::from_iter(leaders),
            [None, Some(NodeId(4))],
            "only the partition whose folder was removed should be offline"
        );
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
        assert_identical_logs(cluster, &[4, 5]);
    });
}

#[test]
fn a_replica_that_missed_a_topics_re_creation_does_not_bring_the_old_records_back() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["o"]).await;
        cluster.stop(3).await;
        cluster.client().delete_topic("t").await.unwrap();
        sleep(SETTLE_TIME).await;
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["n"]).await;
        cluster.start(3);
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2, 3]).await;
        assert_identical_logs(cluster, &[1, 2, 3]);
    });
}
