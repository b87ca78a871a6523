//! A node starts on an older copy of its data directory, such as a backup or a file system snapshot.

use floodmark_client::ElectionType;
use floodmark_sim::{Cluster, FileCopy, eventually};
use floodmark_wire::NodeId;
use tokio::time::sleep;

use crate::helpers::*;
use crate::{EVERY_BATCH_ROLLS, UNLIMITED_RETENTION, on_cluster};

/// An index large enough that all the records of a test stay in one segment.
const ONE_SEGMENT: (&str, &str) = ("log.index.size.max.bytes", "1048576");

async fn stop_each(cluster: &mut Cluster, ids: &[i32]) {
    for &id in ids {
        cluster.stop(id).await;
    }
}

/// Starts node 1 and `follower`, writes `values` under one key, and stops both. Returns the leader epoch of the writes.
async fn write_with_follower(cluster: &mut Cluster, follower: i32, values: &[&str]) -> i32 {
    // The follower's stalled disk keeps it from registering first, which would cost an extra leader epoch.
    cluster.stall_disk(follower);
    cluster.start(1);
    cluster.start(follower);
    wait_for_leader_and_isr(cluster, 1, 1, &[1]).await;
    cluster.resume_disk(follower);
    wait_for_leader_and_isr(cluster, 1, 1, &[1, follower]).await;
    for value in values {
        write_keyed(cluster, "key", Some(value)).await;
    }
    sleep(SETTLE_TIME).await;
    let leader_epoch = cluster.client_via(&[1]).fetch_topic_metadata("t").await.unwrap().partitions[&0].leader_epoch;
    stop_each(cluster, &[follower, 1]).await;
    leader_epoch
}

/// Makes the log diverge within one leader epoch. Nodes 1 and 2 write `original`. Node 1 is then rolled back to an
/// older copy, and writes `after_rollback` with node 3. Those two cannot know what happened after the copy, so they use
/// the same leader epoch again. Finally a quorum restore brings all three together.
async fn fork_and_restore(cluster: &mut Cluster, original: &[&str], after_rollback: &[&str]) {
    cluster.ignore_violations();
    stop_each(cluster, &[3, 2, 1]).await;
    let copy = cluster.copy_files(1, "/data");
    let first_epoch = write_with_follower(cluster, 2, original).await;
    cluster.put_back(1, &copy);
    let second_epoch = write_with_follower(cluster, 3, after_rollback).await;
    assert_eq!(first_epoch, second_epoch);

    cluster.restore_quorum(1, None).unwrap();
    cluster.start(1);
    // Start nodes 2 and 3 one at a time, because together they would be a majority of the former quorum.
    for id in 2..=3 {
        cluster.start(id);
        let client = cluster.client_via(&[id]);
        eventually("the node has joined the restored quorum", async || client.fetch_topic_metadata("t").await.ok())
            .await;
    }
    wait_for_full_isr(cluster).await;
    sleep(10 * SETTLE_TIME).await;
}

/// Stops a broker and copies `path`. Then restarts the broker, writes `b` to the partition that it alone holds, and
/// stops it again. Returns the copy, which lacks `b`.
async fn copy_and_write_more(cluster: &mut Cluster, id: i32, path: &str) -> FileCopy {
    cluster.stop(id).await;
    let copy = cluster.copy_files(id, path);
    cluster.start(id);
    wait_for_leader_and_isr(cluster, id, id, &[id]).await;
    produce_each(&mut cluster.connect(id).await, ACKS_ALL, &["b"]).await;
    cluster.stop(id).await;
    copy
}

async fn wait_for_full_isr(cluster: &Cluster) {
    let has_full_isr = async || (partition_state(cluster).in_sync_replicas.len() == 3).then_some(());
    eventually("every replica is in sync", has_full_isr).await;
}

#[test]
fn replicas_that_diverged_within_one_leader_epoch_converge_after_a_restore_and_quarantine_the_rest() {
    let original = ["[b]", "[c]", "[d]"];
    let shorter = ["[x]", "[y]"];
    let longer = ["[x]", "[y]", "[z]", "[z]"];
    for segments in [ONE_SEGMENT, EVERY_BATCH_ROLLS] {
        for (after_rollback, is_original_elected) in [(&shorter[..], true), (&longer[..], false)] {
            on_cluster(3, &[segments, UNLIMITED_RETENTION], async |cluster| {
                create_topic(cluster, &[&[1, 2, 3]]).await;
                write_keyed(cluster, "key", Some("a")).await;
                fork_and_restore(cluster, &original, after_rollback).await;

                let (elected, discarded, diverged_nodes) = if is_original_elected {
                    (&original[..], after_rollback, &[1, 3][..])
                } else {
                    (after_rollback, &original[..], &[2][..])
                };
                assert_identical_logs(cluster, &[1, 2, 3]);
                assert_eq!(read_all(cluster).await, format!("a{}", elected.concat()));
                for &id in diverged_nodes {
                    assert!(discarded.iter().all(|value| is_quarantined(cluster, id, value.as_bytes())));
                }
            });
        }
    }
}

#[test]
fn diverged_records_are_quarantined_even_if_the_leader_has_compacted_its_own() {
    let settings = [EVERY_BATCH_ROLLS, ("log.cleaner.backoff.ms", "10"), ("log.cleaner.min.cleanable.ratio", "0")];
    on_cluster(3, &settings, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        set_topic_setting(cluster, "cleanup.policy", "compact").await;
        write_keyed(cluster, "key", Some("a")).await;
        fork_and_restore(cluster, &["[b]", "[c]", "[d]", "[e]"], &["[x]"]).await;
        for id in [1, 3] {
            // Each replica compacts at its own pace.
            let has_same_records = || cluster.stored_records(id, "t-0") == cluster.stored_records(2, "t-0");
            eventually("the follower has the leader's records", async || has_same_records().then_some(())).await;
            assert!(is_quarantined(cluster, id, b"[x]"));
        }
    });
}

#[test]
fn the_only_replica_waits_for_its_newer_directory_or_for_an_unclean_election() {
    for is_newer_found in [true, false] {
        on_cluster(4, &[], async |cluster| {
            cluster.ignore_violations();
            create_topic(cluster, &[&[4]]).await;
            produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
            let older = copy_and_write_more(cluster, 4, "/data").await;
            let newer = cluster.copy_files(4, "/data");

            cluster.put_back(4, &older);
            cluster.start(4);
            cluster.wait_until_all_active().await;
            sleep(SETTLE_TIME).await;
            assert_eq!(partition_state(cluster).leader, None);
            assert_eq!(storage_findings(cluster, 4).await, ["records_lost"]);

            if is_newer_found {
                cluster.stop(4).await;
                cluster.put_back(4, &newer);
                cluster.start(4);
                cluster.wait_until_all_active().await;
                sleep(SETTLE_TIME).await;
            }
            cluster.client().elect_leaders(ElectionType::Unclean, None).await.unwrap().remove(0).outcome.unwrap();
            assert_eq!(read_all(cluster).await, if is_newer_found { "ab" } else { "a" });
        });
    }
}

#[test]
fn an_older_clean_shutdown_file_alone_is_not_mistaken_for_an_older_directory() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let older = copy_and_write_more(cluster, 1, "/data/clean-stop").await;
        cluster.put_back(1, &older);
        cluster.start(1);
        assert_eq!(read_all(cluster).await, "b");
    });
}

#[test]
fn a_node_that_is_stopped_at_any_moment_of_its_start_is_not_mistaken_for_an_older_copy() {
    on_cluster(4, &[], async |cluster| {
        create_topic(cluster, &[&[4]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        cluster.delay_traffic(4, 10);
        for delay_ms in (0..400).step_by(10) {
            cluster.stop(4).await;
            cluster.start(4);
            sleep(std::time::Duration::from_millis(delay_ms)).await;
            cluster.stop(4).await;
            cluster.start(4);
            wait_for_leader_and_isr(cluster, 4, 4, &[4]).await;
        }
    });
}

#[test]
fn one_older_directory_of_two_makes_only_its_own_replicas_ineligible_to_lead() {
    on_cluster(4, &[("log.dirs", "/data,/more")], async |cluster| {
        cluster.ignore_violations();
        create_topic(cluster, &[&[4], &[4]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        let mut to_partition_1 = produce_request(ACKS_ALL, batch(&["x"]));
        to_partition_1.topic_data[0].partition_data[0].index = 1;
        produced_offset(&cluster.connect(4).await.call(&to_partition_1, 9).await.unwrap()).unwrap();
        let older = copy_and_write_more(cluster, 4, "/data").await;

        cluster.put_back(4, &older);
        cluster.start(4);
        sleep(2 * SETTLE_TIME).await;
        let leaders = Vec::from_iter(cluster.image().partitions().map(|(_, partition)| partition.leader));
        assert_eq!(leaders, [None, Some(NodeId(4))]);
    });
}

#[test]
fn a_snapshot_of_a_running_voter_is_noticed_by_the_other_voters() {
    on_cluster(3, &[], async |cluster| {
        cluster.ignore_violations();
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        sleep(SETTLE_TIME).await;
        let snapshot = cluster.copy_files(1, "/data");
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["b"]).await;
        create_named_topic(cluster, 1, "later").await;
        sleep(SETTLE_TIME).await;
        cluster.stop(1).await;

        cluster.put_back(1, &snapshot);
        cluster.start(1);
        cluster.wait_until_all_active().await;
        sleep(SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, None);
        assert!(storage_findings(cluster, 1).await.contains(&"records_lost".to_owned()));
    });
}

/// A snapshot of a broker that is not a voter contains nothing that shows its age. Only the high watermark of another
/// replica can reveal that it is out of date.
#[test]
fn a_snapshot_of_a_running_broker_is_not_elected_over_a_later_high_watermark() {
    on_cluster(6, &[("auto.leader.rebalance.enable", "false")], async |cluster| {
        cluster.ignore_violations();
        create_topic(cluster, &[&[6, 4, 5]]).await;
        produce_each(&mut cluster.connect(6).await, ACKS_ALL, &["a"]).await;
        sleep(SETTLE_TIME).await;
        let snapshot = cluster.copy_files(4, "/data");
        cluster.stop(6).await;
        cluster.start(6);
        wait_for_full_isr(cluster).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["b"]).await;
        sleep(SETTLE_TIME).await;
        stop_each(cluster, &[6, 5, 4]).await;

        cluster.put_back(4, &snapshot);
        cluster.start_each([4, 6]);
        sleep(2 * SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, None);
        cluster.start(5);
        assert_eq!(read_all(cluster).await, "ab");
    });
}

#[test]
fn a_snapshot_of_a_running_broker_brings_back_no_key_that_was_deleted_since() {
    let settings = [EVERY_BATCH_ROLLS, ("log.cleaner.backoff.ms", "100"), ("log.cleaner.delete.retention.ms", "100")];
    on_cluster(6, &settings, async |cluster| {
        cluster.ignore_violations();
        create_topic(cluster, &[&[4, 5, 6]]).await;
        set_topic_setting(cluster, "cleanup.policy", "compact").await;
        write_keyed(cluster, "deleted", Some("a")).await;
        sleep(SETTLE_TIME).await;
        let snapshot = cluster.copy_files(6, "/data");
        write_keyed(cluster, "deleted", None).await;
        write_keyed(cluster, "other", Some("b")).await;
        eventually("the tombstone is gone", async || (cluster.stored_records(4, "t-0").len() == 1).then_some(())).await;

        cluster.kill(6).await;
        cluster.put_back(6, &snapshot);
        cluster.start(6);
        sleep(5 * SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).in_sync_replicas.len(), 3);
        assert_eq!(cluster.stored_records(6, "t-0"), cluster.stored_records(4, "t-0"));
        assert_eq!(storage_findings(cluster, 6).await, [""; 0]);
    });
}
