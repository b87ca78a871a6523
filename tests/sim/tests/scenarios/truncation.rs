//! Where a returning replica truncates its log.

use std::path::Path;

use floodmark_bugs::Bug;
use floodmark_sim::{BROKER_PORT, Cluster, eventually};

use crate::helpers::*;
use crate::log_cleanup::delete_before;
use crate::{EVERY_BATCH_ROLLS, LONG_SESSIONS, on_cluster, with_and_without_bug};

/// Has node 4 write `tail` without replicating it, kills that node, and waits until node 5 leads.
async fn kill_leader_with_uncommitted_tail(cluster: &mut Cluster, tail: &[&str]) {
    for follower in 5..=6 {
        cluster.block(4, follower, BROKER_PORT);
    }
    produce_each(&mut cluster.connect(4).await, 1, tail).await;
    cluster.kill(4).await;
    cluster.reset_connections(4);
    cluster.heal();
    wait_for_leader_and_isr(cluster, 5, 5, &[5, 6]).await;
}

#[test]
fn a_former_leader_truncates_its_uncommitted_tail_back_to_the_high_watermark_and_rejoins() {
    with_and_without_bug(Bug::IgnoresDivergence, "replicas disagree", 6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
        let committed = cluster.log_bytes(4, "t-0");
        kill_leader_with_uncommitted_tail(cluster, &["x", "y"]).await;
        produce_each(&mut cluster.connect(5).await, ACKS_ALL, &["c", "d", "e"]).await;

        cluster.start(4);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5, 6]).await;
        assert_identical_logs(cluster, &[4, 5, 6]);
        assert!(cluster.log_bytes(4, "t-0").starts_with(&committed));
        assert_eq!(fetch(&mut cluster.connect(5).await, 0).await.unwrap(), "abcde");
        assert_eq!(cluster.counts().truncations, 1);
    });
}

/// Truncating to the high watermark instead of by leader epoch would lose acknowledged records here (KIP-101).
#[test]
fn a_restarted_replica_keeps_acknowledged_records_above_its_stale_high_watermark() {
    let failure = "without committed records";
    with_and_without_bug(Bug::TruncatesToHighWatermarkAtStart, failure, 6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5]]).await;
        enable_write_caching(cluster).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "x"]).await;
        cluster.kill(5).await;
        cluster.kill(4).await;
        cluster.start_each(4..=5);
        wait_for_leader_and_isr(cluster, 4, 4, &[4, 5]).await;
        assert_eq!(fetch(&mut cluster.connect(4).await, 0).await.unwrap(), "ax");
    });
}

/// Truncating to the high watermark would leave the logs different here, because the old leader's high watermark is
/// above the offset at which they diverge.
#[test]
fn a_former_leader_truncates_below_its_high_watermark_after_an_unclean_election() {
    with_and_without_bug(Bug::IgnoresDivergence, "without committed records", 6, &LONG_SESSIONS, async |cluster| {
        cluster.allow_data_loss();
        create_topic(cluster, &[&[4, 5]]).await;
        set_topic_setting(cluster, "min.insync.replicas", "1").await;
        set_topic_setting(cluster, "unclean.leader.election.enable", "true").await;
        enable_write_caching(cluster).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "x"]).await;
        cut_power_keeping_batches(cluster, 5, 1).await;
        cluster.stop(4).await;
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[5]).await;
        assert_eq!(produce(&mut cluster.connect(5).await, ACKS_ALL, batch(&["y"])).await, Ok(1));
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
        assert_identical_logs(cluster, &[4, 5]);
    });
}

/// Each replica has records of a leader epoch that the other never saw, so one round of truncation by leader epoch
/// would leave diverged records in place (KAFKA-6361).
#[test]
fn logs_that_diverge_in_alternating_leader_epochs_are_truncated_in_several_steps() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        cluster.stop(5).await;
        produce_each(&mut cluster.connect(4).await, 1, &["b", "c", "d"]).await;
        cluster.stop(4).await;
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[5]).await;
        produce_each(&mut cluster.connect(5).await, 1, &["x", "y"]).await;
        cluster.stop(5).await;
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 4, 4, &[4]).await;
        produce_each(&mut cluster.connect(4).await, 1, &["e"]).await;
        cluster.start(5);
        wait_for_replica_offsets(cluster, &[(5, 5); 2]).await;
        assert_identical_logs(cluster, &[4, 5]);
    });
}

#[test]
fn a_former_leader_truncates_even_if_the_new_leader_has_written_nothing() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        kill_leader_with_uncommitted_tail(cluster, &["x"]).await;
        cluster.start(4);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5, 6]).await;
        assert_identical_logs(cluster, &[4, 5, 6]);
    });
}

#[test]
fn a_follower_whose_epoch_predates_its_leaders_history_falls_back_to_its_high_watermark() {
    on_cluster(6, &[LONG_SESSIONS[0], EVERY_BATCH_ROLLS], async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
        kill_leader_with_uncommitted_tail(cluster, &["x", "y"]).await;
        produce_each(&mut cluster.connect(5).await, ACKS_ALL, &["c"]).await;

        // The leader deletes the records of the first epoch, and then loses the file that remembers that epoch.
        delete_before(&mut cluster.connect(5).await, 2).await.unwrap();
        eventually("the first epoch's records are deleted", async || {
            (cluster.stored_records(5, "t-0").len() == 1).then_some(())
        })
        .await;
        cluster.stop(6).await;
        cluster.stop(5).await;
        cluster.disk(5).remove_file(Path::new("/data/t-0/leader-epoch-checkpoint")).unwrap();
        cluster.start_each(4..=5);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
        let is_same = async || (cluster.log_bytes(4, "t-0") == cluster.log_bytes(5, "t-0")).then_some(());
        eventually("node 4 has the same log as its leader", is_same).await;
        assert_eq!(cluster.counts().truncations, 1);
    });
}
