//! Where a returning replica cuts its log.

use std::path::Path;

use floodmark_host::Bug;
use floodmark_sim::{BROKER_PORT, Cluster, eventually};

use crate::cleaning::delete_before;
use crate::requests::*;
use crate::{PATIENT, catching, on_cluster};

/// Node 4 writes `tail` by itself and dies, and node 5 leads.
async fn lose_leader_with_tail(cluster: &mut Cluster, tail: &[&str]) {
    (5..=6).for_each(|follower| cluster.block(4, follower, BROKER_PORT));
    produce_each(&mut cluster.connect(4).await, 1, tail).await;
    cluster.kill(4).await;
    cluster.reset_connections(4);
    cluster.heal();
    until_standing(cluster, 5, 5, &[5, 6]).await;
}

#[test]
fn a_dead_leader_cuts_its_uncommitted_tail_back_to_the_high_watermark_and_rejoins() {
    catching(Bug::IgnoresDivergence, "replicas disagree", 6, &PATIENT, async |cluster| {
        create(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a", "b"]).await;
        let committed = cluster.log_bytes(4, "t-0");
        lose_leader_with_tail(cluster, &["x", "y"]).await;
        produce_each(&mut cluster.connect(5).await, ALL, &["c", "d", "e"]).await;

        cluster.start(4);
        until_standing(cluster, 5, 5, &[4, 5, 6]).await;
        assert_same_bytes(cluster, &[4, 5, 6]);
        assert!(cluster.log_bytes(4, "t-0").starts_with(&committed));
        assert_eq!(
            (fetch(&mut cluster.connect(5).await, 0).await.unwrap(), cluster.counts().truncations),
            ("abcde".to_owned(), 1)
        );
    });
}

/// The first schedule in which a blind cut to the high watermark goes wrong: it loses data (KIP-101).
#[test]
fn a_restarted_replica_keeps_acknowledged_records_above_its_stale_high_watermark() {
    catching(Bug::CutsToHighWatermarkAtStart, "without committed records", 6, &PATIENT, async |cluster| {
        create(cluster, &[&[4, 5]]).await;
        cache_writes(cluster).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a", "x"]).await;
        cluster.kill(5).await;
        cluster.kill(4).await;
        (4..=5).for_each(|id| cluster.start(id));
        until_standing(cluster, 4, 4, &[4, 5]).await;
        assert_eq!(fetch(&mut cluster.connect(4).await, 0).await.unwrap(), "ax");
    });
}

/// The second: it forks the log, since the old leader's high watermark is above the point where the logs part.
#[test]
fn an_old_leader_cuts_below_its_high_watermark_where_a_recorded_loss_has_parted_the_logs() {
    catching(Bug::IgnoresDivergence, "without committed records", 6, &PATIENT, async |cluster| {
        cluster.accept_losses();
        create(cluster, &[&[4, 5]]).await;
        set(cluster, "min.insync.replicas", "1").await;
        set(cluster, "unclean.leader.election.enable", "true").await;
        cache_writes(cluster).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a", "x"]).await;
        cut_power_keeping(cluster, 5, 1).await;
        cluster.stop(4).await;
        cluster.start(5);
        until_standing(cluster, 5, 5, &[5]).await;
        assert_eq!(produce(&mut cluster.connect(5).await, ALL, batch(&["y"])).await, Ok(1));
        cluster.start(4);
        until_standing(cluster, 5, 5, &[4, 5]).await;
        assert_same_bytes(cluster, &[4, 5]);
    });
}

/// Each has a run of its own that the other's answer alone would leave in place (KAFKA-6361).
#[test]
fn logs_that_part_in_alternate_epochs_are_reconciled_in_several_steps() {
    on_cluster(6, &PATIENT, async |cluster| {
        create(cluster, &[&[4, 5]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
        cluster.stop(5).await;
        produce_each(&mut cluster.connect(4).await, 1, &["b", "c", "d"]).await;
        cluster.stop(4).await;
        cluster.start(5);
        until_standing(cluster, 5, 5, &[5]).await;
        produce_each(&mut cluster.connect(5).await, 1, &["x", "y"]).await;
        cluster.stop(5).await;
        cluster.start(4);
        until_standing(cluster, 4, 4, &[4]).await;
        produce_each(&mut cluster.connect(4).await, 1, &["e"]).await;
        cluster.start(5);
        until_replica_offsets(cluster, &[(5, 5); 2]).await;
        assert_same_bytes(cluster, &[4, 5]);
    });
}

#[test]
fn a_successor_that_has_written_nothing_still_makes_the_old_leader_cut() {
    on_cluster(6, &PATIENT, async |cluster| {
        create(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
        lose_leader_with_tail(cluster, &["x"]).await;
        cluster.start(4);
        until_standing(cluster, 5, 5, &[4, 5, 6]).await;
        assert_same_bytes(cluster, &[4, 5, 6]);
    });
}

#[test]
fn a_follower_whose_epoch_predates_its_leaders_history_falls_back_to_its_high_watermark() {
    on_cluster(6, &[PATIENT[0], ("log.index.size.max.bytes", "4")], async |cluster| {
        create(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a", "b"]).await;
        lose_leader_with_tail(cluster, &["x", "y"]).await;
        produce_each(&mut cluster.connect(5).await, ALL, &["c"]).await;

        // The leader deletes the records of the first epoch, and then loses the file that remembers that epoch.
        delete_before(&mut cluster.connect(5).await, 2).await.unwrap();
        eventually("they are gone", async || (cluster.stored(5, "t-0").len() == 1).then_some(())).await;
        cluster.stop(6).await;
        cluster.stop(5).await;
        cluster.disk(5).remove_file(Path::new("/data/t-0/leader-epoch-checkpoint")).unwrap();
        (4..=5).for_each(|id| cluster.start(id));
        until_standing(cluster, 5, 5, &[4, 5]).await;
        let is_same = async || (cluster.log_bytes(4, "t-0") == cluster.log_bytes(5, "t-0")).then_some(());
        eventually("it has caught up", is_same).await;
        assert_eq!(cluster.counts().truncations, 1);
    });
}
