//! Recovering from the loss of the quorum, by restoring it from a surviving voter or from a metadata backup.

use std::path::Path;

use floodmark_client::{ConfigResource, ElectionType, NewTopic};
use floodmark_sim::{Cluster, eventually};
use floodmark_wire::NodeId;
use tokio::time::sleep;

use crate::helpers::*;
use crate::{EVERY_BATCH_ROLLS, on_cluster};

async fn kill_all(cluster: &mut Cluster) {
    for id in cluster.ids() {
        cluster.kill(id).await;
    }
}

#[test]
fn the_last_voter_forms_a_new_quorum_that_the_replacement_nodes_join() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_with_retries(cluster, "t", b"a").await;
        kill_all(cluster).await;
        for id in 1..=2 {
            cluster.wipe_disk(id);
        }
        cluster.restore_quorum(3, None).unwrap();
        cluster.start_each(1..=3);
        cluster.wait_until_all_active().await;
        add_voter(cluster, 1).await;
        add_voter(cluster, 2).await;
        produce_with_retries(cluster, "t", b"b").await;
        wait_for_leader_and_isr(cluster, 1, 3, &[1, 2, 3]).await;
        cluster.kill(3).await;
        assert_eq!(read_all(cluster).await, "ab");
    });
}

#[test]
fn a_partition_waits_for_a_replica_that_never_returns_until_an_election_is_forced() {
    on_cluster(3, &[("min.insync.replicas", "1")], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_with_retries(cluster, "t", b"a").await;
        kill_all(cluster).await;
        cluster.restore_quorum(3, None).unwrap();
        cluster.start(3);
        sleep(5 * SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, None);
        cluster.client().elect_leaders(ElectionType::Unclean, None).await.unwrap();
        assert_eq!(read_all(cluster).await, "a");
    });
}

#[test]
fn an_old_backup_loses_no_record_that_was_written_since_and_deletes_no_log() {
    on_cluster(4, &[("auto.leader.rebalance.enable", "false")], async |cluster| {
        create_topic(cluster, &[&[4, 2, 3]]).await;
        produce_with_retries(cluster, "t", b"a").await;
        cluster.back_up_metadata(2, 1, "/backup");
        cluster.stop(4).await;
        produce_with_retries(cluster, "t", b"b").await;
        let later = NewTopic { name: "later".to_owned(), assignment: vec![vec![NodeId(2)]], ..NewTopic::default() };
        cluster.client().create_topic(&later).await.unwrap();
        eventually("the topic is known", async || cluster.client().fetch_topic_metadata("later").await.ok()).await;
        produce_with_retries(cluster, "later", b"kept").await;
        let log_missing_from_backup = cluster.log_bytes(2, "later-0");
        for id in 1..=3 {
            cluster.kill(id).await;
        }

        cluster.disk(2).remove_dir_all(Path::new("/data/quorum")).unwrap();
        cluster.restore_quorum(1, Some("/backup")).unwrap();
        cluster.start_each(1..=4);
        cluster.wait_until_all_active().await;
        produce_with_retries(cluster, "t", b"c").await;
        assert_eq!(read_all(cluster).await, "abc");
        assert_eq!(voter_ids(cluster).await, vec![1]);
        assert_eq!(
            cluster.disk(2).read(Path::new("/data/0.stray/00000000000000000000.log"), u64::MAX).unwrap(),
            Some(log_missing_from_backup)
        );
    });
}

#[test]
fn restoring_the_same_backup_again_keeps_what_was_written_in_between() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        cluster.back_up_metadata(1, 1, "/backup");
        for value in [b"a", b"b", b"c"] {
            produce_with_retries(cluster, "t", value).await;
            sleep(20 * SETTLE_TIME).await;
            cluster.stop(1).await;
            cluster.restore_quorum(1, Some("/backup")).unwrap();
            cluster.start(1);
            cluster.wait_until_all_active().await;
        }
        assert_eq!(read_all(cluster).await, "abc");
    });
}

#[test]
fn a_backup_of_another_cluster_or_a_damaged_one_is_refused() {
    on_cluster(1, &[], async |cluster| {
        let mut other = Cluster::new(&cluster.world, 1, &[]);
        cluster.back_up_metadata(1, 1, "/backup");
        cluster.stop(1).await;
        other.start(1);
        other.wait_until_all_active().await;
        other.stop(1).await;
        let mut bytes = cluster.disk(1).read(Path::new("/backup"), u64::MAX).unwrap().unwrap();
        other.disk(1).replace(Path::new("/backup"), &bytes).unwrap();
        assert!(other.restore_quorum(1, Some("/backup")).unwrap_err().contains("the backup is of cluster"));
        bytes[20] ^= 1;
        cluster.disk(1).replace(Path::new("/backup"), &bytes).unwrap();
        assert!(cluster.restore_quorum(1, Some("/backup")).unwrap_err().contains("checksum"));
        cluster.start(1);
        cluster.wait_until_all_active().await;
    });
}

#[test]
fn a_restored_quorum_and_a_surviving_old_majority_refuse_each_other() {
    for is_old_majority_restarted in [false, true] {
        on_cluster(3, &[], async |cluster| {
            // The two quorums continue one history in different ways, which the checker would report as a fork.
            cluster.ignore_violations();
            cluster.stop(1).await;
            cluster.restore_quorum(1, None).unwrap();
            if is_old_majority_restarted {
                for id in 2..=3 {
                    cluster.kill(id).await;
                }
                cluster.start_each(2..=3);
            }
            cluster.start(1);
            sleep(10 * SETTLE_TIME).await;

            create_named_topic(cluster, 1, "restored").await;
            create_named_topic(cluster, 2, "old").await;
            let quorum_of = async |id| cluster.client_via(&[id]).describe_quorum().await.unwrap();
            assert_eq!(quorum_of(1).await.voters.len(), 1);
            assert_ne!(quorum_of(2).await.leader, NodeId(1));
            assert!(cluster.client_via(&[1]).fetch_topic_metadata("old").await.is_err());
            assert!(cluster.client_via(&[2]).fetch_topic_metadata("restored").await.is_err());
            assert!(cluster.world.log.contains("belongs to another quorum"));

            // Once the old quorum has lost its majority, its remaining voter joins the restored quorum.
            cluster.kill(3).await;
            cluster.stop(2).await;
            cluster.start(2);
            eventually("the node has joined the restored quorum", async || {
                cluster.client_via(&[2]).fetch_topic_metadata("restored").await.ok()
            })
            .await;
        });
    }
}

const FREQUENT_CLEANUP: [(&str, &str); 3] =
    [EVERY_BATCH_ROLLS, ("log.retention.check.interval.ms", "10"), ("log.cleaner.backoff.ms", "10")];

/// Stops every node, restores the quorum on node 1 from `backup` or else from that node's own files, and starts every
/// node on the restored quorum.
async fn restore_whole_cluster(cluster: &mut Cluster, backup: Option<&str>) {
    for id in cluster.ids() {
        if cluster.is_running(id) {
            cluster.stop(id).await;
        }
        if id != 1 {
            cluster.remove_files(id, "/data/quorum");
        }
    }
    cluster.restore_quorum(1, backup).unwrap();
    cluster.start_each(cluster.ids());
    cluster.wait_until_all_active().await;
    sleep(10 * SETTLE_TIME).await;
}

#[test]
fn a_backups_settings_delete_no_record_that_later_settings_kept() {
    let changes = [
        (ConfigResource::Topic("t"), "retention.ms", "1000", "-1"),
        (ConfigResource::Topic("t"), "retention.bytes", "1", "1000000"),
        (ConfigResource::Topic("t"), "cleanup.policy", "compact", "delete"),
        (ConfigResource::Cluster, "log.retention.ms", "1000", "3600000"),
    ];
    for (resource, name, in_backup, later) in changes {
        on_cluster(3, &FREQUENT_CLEANUP, async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            cluster.client().alter_settings(resource, &[(name, Some(in_backup))]).await.unwrap();
            sleep(SETTLE_TIME).await;
            cluster.back_up_metadata(1, 1, "/backup");
            cluster.client().alter_settings(resource, &[(name, Some(later))]).await.unwrap();
            sleep(SETTLE_TIME).await;
            for value in ["a", "b", "c"] {
                write_keyed(cluster, "key", Some(value)).await;
            }
            for _ in 0..2 {
                restore_whole_cluster(cluster, Some("/backup")).await;
                assert_eq!(read_all(cluster).await, "abc", "with {name}");
                assert_identical_logs(cluster, &[1, 2, 3]);
            }
        });
    }
}

#[test]
fn a_broker_that_was_down_does_not_revert_a_restored_setting_to_an_older_value() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        write_keyed(cluster, "key", Some("a")).await;
        cluster.stop(3).await;
        set_topic_setting(cluster, "cleanup.policy", "compact").await;
        sleep(SETTLE_TIME).await;
        restore_whole_cluster(cluster, None).await;
        assert_eq!(cluster.image().topic_named("t").unwrap().overrides["cleanup.policy"], "compact");
    });
}

#[test]
fn a_follower_whose_last_batch_the_others_have_compacted_catches_up_after_a_restore() {
    on_cluster(3, &FREQUENT_CLEANUP, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        set_topic_setting(cluster, "cleanup.policy", "compact").await;
        write_keyed(cluster, "key", Some("a")).await;
        cluster.stop(3).await;
        for value in ["b", "c"] {
            write_keyed(cluster, "key", Some(value)).await;
        }
        eventually("the first record is compacted away", async || {
            (cluster.stored_records(1, "t-0").len() == 2).then_some(())
        })
        .await;
        restore_whole_cluster(cluster, None).await;
        assert_eq!(cluster.stored_records(3, "t-0"), cluster.stored_records(1, "t-0"));
        assert_eq!(partition_state(cluster).in_sync_replicas.len(), 3);
        // Node 3 cannot tell the leader's compaction from a diverged log, so it quarantines its old segment.
        assert_eq!(storage_findings(cluster, 3).await, ["data_kept_aside"]);
    });
}

#[test]
fn a_broker_that_was_down_does_not_bring_back_an_outdated_cleanup_policy() {
    on_cluster(3, &FREQUENT_CLEANUP, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        write_keyed(cluster, "other", Some("a")).await;
        cluster.back_up_metadata(1, 1, "/backup");
        set_topic_setting(cluster, "cleanup.policy", "compact").await;
        sleep(SETTLE_TIME).await;
        cluster.stop(3).await;
        set_topic_setting(cluster, "cleanup.policy", "delete").await;
        sleep(SETTLE_TIME).await;
        for value in ["b", "c", "d"] {
            write_keyed(cluster, "key", Some(value)).await;
        }
        restore_whole_cluster(cluster, Some("/backup")).await;
        assert_eq!(read_all(cluster).await, "abcd");
    });
}
