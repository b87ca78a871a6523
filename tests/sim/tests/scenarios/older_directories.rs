//! A node starts on an older copy of its whole data directory.

use std::path::Path;

use floodmark_client::Election;
use floodmark_sim::{Cluster, eventually};
use floodmark_wire::NodeId;
use tokio::time::sleep;

use crate::requests::*;
use crate::restore::write_keyed;
use crate::{EVERY_BATCH_ROLLS, KEEP_ALL, on_cluster};

const ONE_SEGMENT: (&str, &str) = ("log.index.size.max.bytes", "1048576");

async fn stop_both(cluster: &mut Cluster, ids: [i32; 2]) {
    for id in ids {
        cluster.stop(id).await;
    }
}

/// Starts node 1 and one other, has node 1 take `values`, and stops both. Returns the leader epoch of the writes.
async fn write_with(cluster: &mut Cluster, ids: [i32; 2], values: &[&str]) -> i32 {
    ids.into_iter().for_each(|id| cluster.start(id));
    until_standing(cluster, 1, 1, &ids).await;
    produce_each(&mut cluster.connect(1).await, ALL, values).await;
    sleep(A_WHILE).await;
    let leader_epoch = cluster.client_of(&[1]).topic("t").await.unwrap().partitions[&0].leader_epoch;
    stop_both(cluster, [ids[1], ids[0]]).await;
    leader_epoch
}

async fn until_all_in_sync(cluster: &Cluster) {
    let is_whole = async || (partition(cluster).in_sync_replicas.len() == 3).then_some(());
    eventually("every replica is in sync", is_whole).await;
}

/// Whether some file that node `id` keeps aside holds the batch of `value`.
fn is_kept(cluster: &Cluster, id: i32, value: &str) -> bool {
    let (disk, folder) = (cluster.disk(id), Path::new("/data/t-0"));
    // The base offset and the leader epoch come first, and are set by the leader.
    let wanted = batch(&[value]).slice(16..);
    let names = disk.list(folder).unwrap().into_iter().filter(|name| name.ends_with(".kept"));
    let mut contents = names.map(|name| disk.read(&folder.join(name), u64::MAX).unwrap().unwrap());
    contents.any(|content| content.windows(wanted.len()).any(|bytes| bytes == wanted))
}

/// Nodes 1 and 3 cannot know that nodes 1 and 2 went on after the copy, so they use the same leader epoch again.
#[test]
fn replicas_that_took_different_records_in_one_leader_epoch_agree_after_a_restore_and_keep_the_rest() {
    for segments in [ONE_SEGMENT, EVERY_BATCH_ROLLS] {
        for (on_copy, survivors, losers) in
            [(&["x", "y"][..], "abcd", [1, 3]), (&["x", "y", "z", "z"], "axyzz", [2, 2])]
        {
            on_cluster(3, &[segments, KEEP_ALL], async |cluster| {
                cluster.ignore_violations();
                create(cluster, &[&[1, 2, 3]]).await;
                produce_each(&mut cluster.connect(1).await, ALL, &["a"]).await;
                stop_both(cluster, [3, 2]).await;
                cluster.stop(1).await;
                let copy = cluster.copy_files(1, "/data");
                let first_epoch = write_with(cluster, [1, 2], &["b", "c", "d"]).await;
                cluster.put_back(1, &copy);
                let second_epoch = write_with(cluster, [1, 3], on_copy).await;
                assert_eq!(first_epoch, second_epoch);

                cluster.restore(1, None).unwrap();
                cluster.start(1);
                // Together, the other two would be a majority of the former quorum.
                for id in 2..=3 {
                    cluster.start(id);
                    let client = cluster.client_of(&[id]);
                    eventually("it has joined", async || client.topic("t").await.ok()).await;
                }
                until_all_in_sync(cluster).await;
                sleep(10 * A_WHILE).await;
                assert_same_bytes(cluster, &[1, 2, 3]);
                assert_eq!(read_all(cluster).await, survivors);
                let given_up = if survivors == "abcd" { on_copy } else { &["b", "c", "d"] };
                assert!(losers.iter().all(|&id| given_up.iter().all(|value| is_kept(cluster, id, value))));
            });
        }
    }
}

#[test]
fn the_only_replica_waits_for_its_newer_directory_or_for_an_unclean_election() {
    for is_newer_found in [true, false] {
        on_cluster(4, &[], async |cluster| {
            cluster.ignore_violations();
            create(cluster, &[&[4]]).await;
            produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
            cluster.stop(4).await;
            let older = cluster.copy_files(4, "/data");
            cluster.start(4);
            until_standing(cluster, 4, 4, &[4]).await;
            produce_each(&mut cluster.connect(4).await, ALL, &["b"]).await;
            cluster.stop(4).await;
            let newer = cluster.copy_files(4, "/data");

            cluster.put_back(4, &older);
            cluster.start(4);
            cluster.until_all_active().await;
            sleep(A_WHILE).await;
            assert_eq!(partition(cluster).leader, None);
            assert_eq!(findings(cluster, 4).await, ["records_lost"]);

            if is_newer_found {
                cluster.stop(4).await;
                cluster.put_back(4, &newer);
                cluster.start(4);
                cluster.until_all_active().await;
                sleep(A_WHILE).await;
            }
            cluster.client().elect_leaders(Election::Unclean, None).await.unwrap().remove(0).outcome.unwrap();
            assert_eq!(read_all(cluster).await, if is_newer_found { "ab" } else { "a" });
        });
    }
}

#[test]
fn an_older_stop_marker_alone_does_not_pass_for_an_older_directory() {
    on_cluster(1, &[], async |cluster| {
        create(cluster, &[&[1]]).await;
        cluster.stop(1).await;
        let older = cluster.copy_files(1, "/data/clean-stop");
        cluster.start(1);
        until_standing(cluster, 1, 1, &[1]).await;
        produce_each(&mut cluster.connect(1).await, ALL, &["a"]).await;
        cluster.stop(1).await;
        cluster.put_back(1, &older);
        cluster.start(1);
        assert_eq!(read_all(cluster).await, "a");
    });
}

#[test]
fn a_node_that_is_stopped_at_any_moment_of_its_start_is_not_taken_for_an_older_copy() {
    on_cluster(4, &[], async |cluster| {
        create(cluster, &[&[4]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
        cluster.delay(4, 10);
        for delay_ms in (0..400).step_by(10) {
            cluster.stop(4).await;
            cluster.start(4);
            sleep(std::time::Duration::from_millis(delay_ms)).await;
            cluster.stop(4).await;
            cluster.start(4);
            until_standing(cluster, 4, 4, &[4]).await;
        }
    });
}

#[test]
fn one_older_directory_of_two_costs_only_its_own_replicas_their_lead() {
    on_cluster(4, &[("log.dirs", "/data,/more")], async |cluster| {
        cluster.ignore_violations();
        create(cluster, &[&[4], &[4]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
        let mut to_second = produce_request(ALL, batch(&["x"]));
        to_second.topic_data[0].partition_data[0].index = 1;
        offset_written(&cluster.connect(4).await.call(&to_second, 9).await.unwrap()).unwrap();
        cluster.stop(4).await;
        let older = cluster.copy_files(4, "/data");
        cluster.start(4);
        until_standing(cluster, 4, 4, &[4]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["b"]).await;
        cluster.stop(4).await;

        cluster.put_back(4, &older);
        cluster.start(4);
        sleep(2 * A_WHILE).await;
        let leaders = Vec::from_iter(cluster.image().partitions().map(|(_, partition)| partition.leader));
        assert_eq!(leaders, [None, Some(NodeId(4))]);
    });
}

#[test]
fn a_snapshot_of_a_running_voter_is_noticed_by_the_other_voters() {
    on_cluster(3, &[], async |cluster| {
        cluster.ignore_violations();
        create(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ALL, &["a"]).await;
        sleep(A_WHILE).await;
        let snapshot = cluster.copy_files(1, "/data");
        produce_each(&mut cluster.connect(1).await, ALL, &["b"]).await;
        create_named(cluster, 1, "later").await;
        sleep(A_WHILE).await;
        cluster.stop(1).await;

        cluster.put_back(1, &snapshot);
        cluster.start(1);
        cluster.until_all_active().await;
        sleep(A_WHILE).await;
        assert_eq!(partition(cluster).leader, None);
        assert!(findings(cluster, 1).await.contains(&"records_lost".to_owned()));
    });
}

/// Nothing in the snapshot of a broker that is no voter shows its age, so the other replicas must.
#[test]
fn a_snapshot_of_a_running_broker_is_not_elected_over_a_later_high_watermark() {
    on_cluster(6, &[("auto.leader.rebalance.enable", "false")], async |cluster| {
        cluster.ignore_violations();
        create(cluster, &[&[6, 4, 5]]).await;
        produce_each(&mut cluster.connect(6).await, ALL, &["a"]).await;
        sleep(A_WHILE).await;
        let snapshot = cluster.copy_files(4, "/data");
        cluster.stop(6).await;
        cluster.start(6);
        until_all_in_sync(cluster).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["b"]).await;
        sleep(A_WHILE).await;
        for id in [6, 5, 4] {
            cluster.stop(id).await;
        }

        cluster.put_back(4, &snapshot);
        [4, 6].into_iter().for_each(|id| cluster.start(id));
        sleep(2 * A_WHILE).await;
        assert_eq!(partition(cluster).leader, None);
        cluster.start(5);
        assert_eq!(read_all(cluster).await, "ab");
    });
}

#[test]
fn a_snapshot_of_a_running_broker_brings_back_no_key_that_was_deleted_since() {
    let settings = [EVERY_BATCH_ROLLS, ("log.cleaner.backoff.ms", "100"), ("log.cleaner.delete.retention.ms", "100")];
    on_cluster(6, &settings, async |cluster| {
        cluster.ignore_violations();
        create(cluster, &[&[4, 5, 6]]).await;
        set(cluster, "cleanup.policy", "compact").await;
        write_keyed(cluster, "deleted", Some("a")).await;
        sleep(A_WHILE).await;
        let snapshot = cluster.copy_files(6, "/data");
        write_keyed(cluster, "deleted", None).await;
        write_keyed(cluster, "other", Some("b")).await;
        eventually("the tombstone is gone", async || (cluster.stored(4, "t-0").len() == 1).then_some(())).await;

        cluster.kill(6).await;
        cluster.put_back(6, &snapshot);
        cluster.start(6);
        sleep(5 * A_WHILE).await;
        assert_eq!(partition(cluster).in_sync_replicas.len(), 3);
        assert_eq!(cluster.stored(6, "t-0"), cluster.stored(4, "t-0"));
        assert_eq!(findings(cluster, 6).await, [""; 0]);
    });
}
