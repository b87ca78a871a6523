//! A voter that has lost part of its Raft log neither votes nor counts towards a majority until a majority of intact
//! voters has caught it up.

use std::path::Path;

use floodmark_sim::{Cluster, FileCopy, eventually};
use tokio::time::sleep;

use crate::helpers::*;
use crate::on_cluster;

const JOURNAL: &str = "/data/quorum/journal";
const SNAPSHOT: &str = "/data/quorum/snapshot";
const QUORUM_FOLDER: &str = "/data/quorum";
const FREQUENT_SNAPSHOTS: [(&str, &str); 1] = [("metadata.log.max.record.bytes.between.snapshots", "2000")];

/// A way to damage one of the quorum's files or folders.
#[derive(Clone, Copy, Debug)]
enum FileFault {
    Delete,
    Empty,
    Truncate,
    FlipAtStart,
    FlipInMiddle,
    FlipAtEnd,
    PutBackOlder,
}

use FileFault::*;

/// Every fault, paired with each file or folder that it applies to.
fn all_faults() -> Vec<(&'static str, FileFault)> {
    let file_faults = [Delete, Empty, Truncate, FlipAtStart, FlipInMiddle, FlipAtEnd, PutBackOlder];
    let mut faults = vec![(QUORUM_FOLDER, Delete), (QUORUM_FOLDER, PutBackOlder)];
    for path in [JOURNAL, SNAPSHOT] {
        faults.extend(file_faults.map(|fault| (path, fault)));
    }
    faults
}

/// Applies `fault` to `path` on node `id`. `older` is the copy that `PutBackOlder` puts back.
fn inject(cluster: &Cluster, id: i32, path: &str, fault: FileFault, older: &FileCopy) {
    println!("{fault:?} of {path} on node {id}");
    let flip = |position: fn(usize) -> usize| {
        cluster.edit_file(id, path, |bytes| {
            let position = position(bytes.len());
            bytes[position] ^= 4;
        })
    };
    match fault {
        Delete => cluster.remove_files(id, path),
        Empty => cluster.edit_file(id, path, Vec::clear),
        Truncate => cluster.edit_file(id, path, |bytes| bytes.truncate(bytes.len() * 2 / 3)),
        FlipAtStart => flip(|_| 7),
        FlipInMiddle => flip(|size| size / 2),
        FlipAtEnd => flip(|size| size - 1),
        PutBackOlder => cluster.put_back(id, older),
    }
}

/// Makes enough metadata changes for a snapshot to be taken, and for the journal to be purged up to it.
async fn fill_journal(cluster: &Cluster, prefix: &str) {
    for number in 0..30 {
        create_named_topic(cluster, 1, &format!("{prefix}-{number}")).await;
    }
    sleep(2 * SETTLE_TIME).await;
}

/// Proves that node `id` is a voter again: with another voter killed, the quorum must still commit a change.
async fn assert_votes_again(cluster: &mut Cluster, id: i32) {
    cluster.wait_until_all_active().await;
    eventually("all three voters have caught up", async || {
        let quorum = cluster.client().describe_quorum().await.ok()?;
        let caught_up = quorum.voters.iter().filter(|voter| voter.log_end >= Some(quorum.high_watermark));
        (caught_up.count() == 3 && quorum.observers.is_empty()).then_some(())
    })
    .await;
    cluster.kill(id % 3 + 1).await;
    create_named_topic(cluster, id, "with-its-vote").await;
}

#[test]
fn a_voter_that_has_lost_part_of_its_log_waits_for_the_voter_that_has_it() {
    for (path, fault) in all_faults().into_iter().chain([("/data", PutBackOlder)]) {
        on_cluster(3, &FREQUENT_SNAPSHOTS, async |cluster| {
            fill_journal(cluster, "early").await;
            let older = cluster.copy_files(2, path);
            fill_journal(cluster, "late").await;
            cluster.kill(3).await;
            create_named_topic(cluster, 2, "unknown-to-3").await;
            cluster.kill(1).await;
            cluster.kill(2).await;
            inject(cluster, 2, path, fault, &older);
            let version = cluster.image().version;
            cluster.world.log.clear();

            cluster.start_each(2..=3);
            sleep(10 * SETTLE_TIME).await;
            assert!(!cluster.has_stopped_by_itself(2), "{}", cluster.wait_for_failure(2).await);
            assert!(!cluster.world.log.contains("is the active controller"));
            assert_eq!(cluster.image().version, version);
            assert!(cluster.world.log.contains("a majority of the voters is running"));

            cluster.start(1);
            assert_votes_again(cluster, 2).await;
            cluster.client_via(&[2]).fetch_topic_metadata("unknown-to-3").await.unwrap();
        });
    }
}

#[test]
fn a_leader_or_a_follower_that_has_lost_part_of_its_log_rejoins_a_running_quorum() {
    let faults =
        [(JOURNAL, FlipAtEnd), (JOURNAL, FlipInMiddle), (QUORUM_FOLDER, PutBackOlder), ("/data", PutBackOlder)];
    for (path, fault) in faults {
        for is_leader in [false, true] {
            on_cluster(3, &[], async |cluster| {
                let leader = controller_id(cluster, 1).await;
                let id = if is_leader { leader } else { leader % 3 + 1 };
                let older = cluster.copy_files(id, path);
                create_named_topic(cluster, id, "later").await;
                cluster.stop(id).await;
                inject(cluster, id, path, fault, &older);
                let damaged = cluster.disk(id).read(Path::new(JOURNAL), u64::MAX).unwrap();
                cluster.start(id);
                assert_votes_again(cluster, id).await;
                let quarantined = cluster.disk(id).read(Path::new("/data/quorum.old.1/journal"), u64::MAX).unwrap();
                assert_eq!(quarantined, damaged);
            });
        }
    }
}

#[test]
fn a_voter_that_is_killed_at_any_point_of_rejoining_still_gets_its_vote_back() {
    for changes in (0..60).step_by(4) {
        on_cluster(3, &[], async |cluster| {
            cluster.stop(2).await;
            cluster.edit_file(2, JOURNAL, |bytes| bytes[30] ^= 1);
            cluster.start(2);
            cluster.kill_after_disk_changes(2, changes, SETTLE_TIME).await;
            cluster.start(2);
            assert_votes_again(cluster, 2).await;
        });
    }
}

#[test]
fn a_voter_that_starts_once_without_its_mount_gets_its_vote_back() {
    for mount in ["/data", QUORUM_FOLDER] {
        on_cluster(3, &[], async |cluster| {
            cluster.stop(2).await;
            let mounted = cluster.copy_files(2, mount);
            cluster.remove_files(2, mount);
            cluster.start(2);
            cluster.wait_until_all_active().await;
            sleep(5 * SETTLE_TIME).await;
            cluster.stop(2).await;
            cluster.put_back(2, &mounted);
            cluster.start(2);
            assert_votes_again(cluster, 2).await;
        });
    }
}

#[test]
fn a_leader_whose_snapshot_is_damaged_while_it_runs_still_catches_up_a_follower() {
    for fault in [Delete, FlipInMiddle, PutBackOlder] {
        on_cluster(3, &FREQUENT_SNAPSHOTS, async |cluster| {
            assert_eq!(controller_id(cluster, 1).await, 1);
            fill_journal(cluster, "early").await;
            let older = cluster.copy_files(1, SNAPSHOT);
            cluster.kill(3).await;
            fill_journal(cluster, "late").await;
            inject(cluster, 1, SNAPSHOT, fault, &older);
            cluster.start(3);
            assert_votes_again(cluster, 3).await;
        });
    }
}

#[test]
fn a_voter_does_not_follow_a_leader_that_lacks_what_it_has_applied() {
    on_cluster(3, &[], async |cluster| {
        cluster.ignore_violations();
        assert_eq!(controller_id(cluster, 1).await, 1);
        let older = [2, 3].map(|id| cluster.copy_files(id, "/data"));
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        cluster.isolate(1);
        for (id, copy) in [2, 3].into_iter().zip(&older) {
            cluster.kill(id).await;
            cluster.put_back(id, copy);
        }
        cluster.start_each(2..=3);
        for number in 0..10 {
            create_named_topic(cluster, 2, &format!("forked-{number}")).await;
        }
        cluster.heal();
        wait_for_log_line(cluster, "lacks entries that this voter has applied").await;
        sleep(5 * SETTLE_TIME).await;
        assert_eq!(cluster.stored_records(1, "t-0").len(), 1);
    });
}

#[test]
fn a_single_node_that_has_lost_part_of_its_log_changes_no_file_and_exits_with_instructions() {
    for (path, fault) in all_faults() {
        on_cluster(1, &FREQUENT_SNAPSHOTS, async |cluster| {
            fill_journal(cluster, "early").await;
            let older = cluster.copy_files(1, path);
            fill_journal(cluster, "late").await;
            create_topic(cluster, &[&[1]]).await;
            produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
            cluster.back_up_metadata(1, 1, "/backup");
            cluster.stop(1).await;
            inject(cluster, 1, path, fault, &older);

            let before = cluster.copy_files(1, "/data");
            cluster.start(1);
            eventually("the node stops", async || cluster.has_stopped_by_itself(1).then_some(())).await;
            let reason = cluster.wait_for_failure(1).await;
            assert!(reason.contains("floodmark quorum restore"), "{reason}");
            assert!(cluster.copy_files(1, "/data") == before, "the node has changed its files");

            // After a clean shutdown the applied store holds all the metadata, unless the fault has hit the whole
            // folder.
            cluster.restore_quorum(1, (path == QUORUM_FOLDER).then_some("/backup")).unwrap();
            cluster.start(1);
            assert_eq!(read_all(cluster).await, "a");
        });
    }
}

#[test]
fn a_flipped_bit_costs_a_single_node_no_metadata_even_after_a_kill() {
    for path in [JOURNAL, SNAPSHOT] {
        for fault in [FlipAtStart, FlipInMiddle, FlipAtEnd] {
            on_cluster(1, &FREQUENT_SNAPSHOTS, async |cluster| {
                fill_journal(cluster, "early").await;
                create_named_topic(cluster, 1, "last").await;
                cluster.kill(1).await;
                inject(cluster, 1, path, fault, &cluster.copy_files(1, path));
                cluster.restore_quorum(1, None).unwrap();
                cluster.start(1);
                cluster.wait_until_all_active().await;
                assert_eq!(cluster.client().fetch_metadata(None, false).await.unwrap().topics.len(), 31);
            });
        }
    }
}
