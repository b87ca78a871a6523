//! Files that are missing, damaged or unexpected. A node never deletes data that it cannot account for: it keeps or
//! quarantines that data, and reports it.

use std::path::Path;

use floodmark_client::{ElectionType, NewTopic, TopicPartition};
use floodmark_sim::{Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::sleep;

use crate::helpers::*;
use crate::log_cleanup::delete_before;
use crate::{EVERY_BATCH_ROLLS, LONG_SESSIONS, UNLIMITED_RETENTION, on_cluster};

/// Stops node `id`, calls `while_stopped`, starts the node again, and waits until every node is active.
async fn restart(cluster: &mut Cluster, id: i32, while_stopped: impl FnOnce(&mut Cluster)) {
    cluster.stop(id).await;
    while_stopped(cluster);
    cluster.start(id);
    cluster.wait_until_all_active().await;
}

/// The concatenated content of every file in the folder of `t-0`, including quarantined files.
fn partition_folder_bytes(cluster: &Cluster, id: i32) -> Vec<u8> {
    let disk = cluster.disk(id);
    let folder = Path::new("/data/t-0");
    disk.list(folder)
        .unwrap()
        .iter()
        .flat_map(|name| disk.read(&folder.join(name), u64::MAX).unwrap().unwrap())
        .collect()
}

#[test]
fn a_missing_first_segment_is_fetched_again_and_not_deleted_from_the_others() {
    on_cluster(3, &[EVERY_BATCH_ROLLS, UNLIMITED_RETENTION], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b", "c"]).await;
        cluster.ignore_violations();
        restart(cluster, 1, |cluster| cluster.disk(1).remove_file(Path::new(FIRST_SEGMENT)).unwrap()).await;
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2, 3]).await;
        assert_eq!(read_all(cluster).await, "abc");
        assert_identical_logs(cluster, &[1, 2, 3]);
    });
}

#[test]
fn a_sole_replica_reports_a_missing_segment_serves_the_rest_and_uses_the_segment_once_it_is_put_back() {
    on_cluster(1, &[EVERY_BATCH_ROLLS, UNLIMITED_RETENTION], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b", "c"]).await;
        cluster.ignore_violations();
        let path = Path::new(FIRST_SEGMENT);
        let backup = cluster.disk(1).read(path, u64::MAX).unwrap().unwrap();
        restart(cluster, 1, |cluster| cluster.disk(1).remove_file(path).unwrap()).await;
        for _ in 0..2 {
            let leader = &mut cluster.connect(1).await;
            assert_eq!(storage_findings(cluster, 1).await, ["log_damaged"]);
            assert_eq!(
                [fetch(leader, 0).await, fetch(leader, 1).await],
                [Err(ErrorCode::KafkaStorageError), Ok("b".into())]
            );
            restart(cluster, 1, |_| ()).await;
        }
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["d"]).await;
        restart(cluster, 1, |cluster| cluster.disk(1).replace(path, &backup).unwrap()).await;
        assert_eq!(read_all(cluster).await, "abcd");
        assert_eq!(storage_findings(cluster, 1).await.len(), 0);
    });
}

#[test]
fn damage_that_a_read_has_found_is_remembered_until_its_records_are_deleted() {
    on_cluster(1, &[EVERY_BATCH_ROLLS, UNLIMITED_RETENTION], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b", "c"]).await;
        sleep(3 * SETTLE_TIME).await;
        cluster.flip_bit(1, "t-0", VALUE_POSITION, 0);
        assert_eq!(fetch(&mut cluster.connect(1).await, 0).await, Err(ErrorCode::KafkaStorageError));
        restart(cluster, 1, |_| ()).await;
        assert_eq!(storage_findings(cluster, 1).await, ["log_damaged"]);
        assert_eq!(delete_before(&mut cluster.connect(1).await, 1).await, Ok(1));
        assert_eq!(read_all(cluster).await, "bc");
        assert_eq!(storage_findings(cluster, 1).await.len(), 0);
    });
}

#[test]
fn a_flipped_bit_is_not_truncated_as_a_torn_write_even_without_a_checkpoint() {
    on_cluster(1, &[EVERY_BATCH_ROLLS, UNLIMITED_RETENTION], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b", "c", "d"]).await;
        restart(cluster, 1, |cluster| {
            cluster.flip_bit(1, "t-0", batch(&["a"]).len() + VALUE_POSITION, 0);
            for name in ["/data/recovery-points", "/data/commit-points"] {
                cluster.disk(1).remove_file(Path::new(name)).unwrap();
            }
        })
        .await;
        wait_for_leader_and_isr(cluster, 1, 1, &[1]).await;
        let leader = &mut cluster.connect(1).await;
        assert_eq!([fetch(leader, 2).await.unwrap(), fetch(leader, 3).await.unwrap()], ["c", "d"]);
        assert_eq!(storage_findings(cluster, 1).await, ["log_damaged"]);
    });
}

#[test]
fn a_repair_keeps_the_only_good_copy_of_another_replicas_damaged_batch() {
    on_cluster(6, &[EVERY_BATCH_ROLLS, UNLIMITED_RETENTION], async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b", "c", "d", "e"]).await;
        sleep(3 * SETTLE_TIME).await;
        let batch_size = batch(&["a"]).len();
        let fourth_batch = cluster.log_bytes(4, "t-0")[3 * batch_size..4 * batch_size].to_vec();
        cluster.flip_bit(4, "t-0", batch_size + VALUE_POSITION, 0);
        cluster.flip_bit(5, "t-0", 3 * batch_size + VALUE_POSITION, 0);
        cluster.kill(6).await;
        cluster.wipe_disk(6);
        cluster.start(6);
        sleep(15 * SETTLE_TIME).await;
        assert!(partition_folder_bytes(cluster, 4).windows(batch_size).any(|bytes| bytes == fourth_batch));
        assert!(storage_findings(cluster, 4).await.contains(&"data_kept_aside".to_owned()));
        assert_eq!(storage_findings(cluster, 5).await, ["log_damaged"]);
    });
}

#[test]
fn records_lost_in_an_unclean_election_stay_quarantined_when_their_offsets_are_reused() {
    on_cluster(1, &[], async |cluster| {
        cluster.allow_data_loss();
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
        restart(cluster, 1, |cluster| cluster.flip_bit(1, "t-0", batch(&["a"]).len() + VALUE_POSITION, 0)).await;
        assert_eq!(storage_findings(cluster, 1).await, ["records_lost", "data_kept_aside"]);
        sleep(SETTLE_TIME).await;
        cluster.client().elect_leaders(ElectionType::Unclean, None).await.unwrap().remove(0).outcome.unwrap();
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["x", "y"]).await;
        sleep(6 * SETTLE_TIME).await;
        assert_eq!(storage_findings(cluster, 1).await, ["data_kept_aside"]);
    });
}

#[test]
fn a_remounted_file_system_is_assumed_to_have_lost_its_page_cache() {
    for seed in 0..8 {
        simulate(seed, async |world| {
            let cluster = &mut Cluster::started(&world, 6, &LONG_SESSIONS).await;
            create_topic(cluster, &[&[4, 5, 6]]).await;
            enable_write_caching(cluster).await;
            produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
            sleep(3 * SETTLE_TIME).await;
            cluster.stop(6).await;
            produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["b", "c"]).await;
            cluster.kill(5).await;
            cluster.remount(4).await;
            cluster.start_each([4, 6]);
            sleep(SETTLE_TIME).await;
            assert_eq!(partition_state(cluster).leader, None);
            cluster.start(5);
            assert_eq!(read_all(cluster).await, "abc");
        });
    }
}

#[test]
fn a_write_that_a_stuck_disk_leaves_unflushed_is_reported() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        cluster.stall_disk(1);
        produce_each(&mut cluster.connect(1).await, 1, &["a"]).await;
        sleep(8 * SETTLE_TIME).await;
        assert_eq!(storage_findings(cluster, 1).await, ["sync_overdue"]);
        cluster.heal();
        sleep(SETTLE_TIME).await;
        assert_eq!(storage_findings(cluster, 1).await, [""; 0]);
    });
}

#[test]
fn logs_that_were_deleted_or_reassigned_while_their_broker_was_down_are_deleted_when_it_returns() {
    on_cluster(4, &[], async |cluster| {
        create_topic(cluster, &[&[4, 1, 2]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        let assignment = vec![vec![NodeId(4)]];
        cluster.client().create_topic(&NewTopic { name: "u".into(), assignment, ..NewTopic::default() }).await.unwrap();
        produce_with_retries(cluster, "u", b"a").await;
        cluster.stop(4).await;
        cluster.client().delete_topic("u").await.unwrap();
        cluster
            .client()
            .alter_reassignments(&[(TopicPartition::new("t", 0), Some([1, 2, 3].map(NodeId).into()))])
            .await
            .unwrap();
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2, 3]).await;
        cluster.start(4);
        let is_folder = |name: &String| cluster.disk(4).list(&Path::new("/data").join(name)).is_ok();
        let has_no_folder = || !cluster.disk(4).list(Path::new("/data")).unwrap().iter().any(is_folder);
        eventually("node 4 has deleted both logs", async || has_no_folder().then_some(())).await;
    });
}

#[test]
fn a_topic_missing_from_a_restored_backup_is_quarantined_and_comes_back_with_a_newer_backup() {
    on_cluster(1, &[UNLIMITED_RETENTION], async |cluster| {
        cluster.back_up_metadata(1, 1, "/before");
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
        cluster.back_up_metadata(1, 1, "/after");
        restart(cluster, 1, |cluster| cluster.restore_quorum(1, Some("/before")).unwrap()).await;
        assert_eq!(storage_findings(cluster, 1).await, ["data_kept_aside"]);
        sleep(SETTLE_TIME).await;
        restart(cluster, 1, |cluster| cluster.restore_quorum(1, Some("/after")).unwrap()).await;
        assert_eq!(read_all(cluster).await, "ab");
        assert_eq!(storage_findings(cluster, 1).await.len(), 0);
    });
}

#[test]
fn a_copy_of_a_logs_folder_under_another_name_is_quarantined_and_never_used_as_the_log() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        let disk = cluster.disk(1);
        disk.create_dir_all(Path::new("/data/t-backup-0")).unwrap();
        for name in disk.list(Path::new("/data/t-0")).unwrap() {
            let content = disk.read(&Path::new("/data/t-0").join(&name), u64::MAX).unwrap().unwrap();
            disk.replace(&Path::new("/data/t-backup-0").join(name), &content).unwrap();
        }
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["b"]).await;
        restart(cluster, 1, |_| ()).await;
        assert_eq!(read_all(cluster).await, "ab");
        assert_eq!(storage_findings(cluster, 1).await, ["data_kept_aside"]);
    });
}

#[test]
fn a_running_node_survives_the_loss_of_either_meta_properties_file() {
    for name in ["/data/meta.properties", "/data/meta.properties.copy"] {
        on_cluster(1, &[], async |cluster| {
            cluster.remove_files(1, name);
            sleep(10 * SETTLE_TIME).await;
            assert!(!cluster.has_stopped_by_itself(1));
        });
    }
}

/// Unlinks the active segment of a running node, which keeps the old file open. With `leaves_copy` a copy takes its
/// place, as with some backup tools. Otherwise it is just removed.
fn unlink_active_segment(cluster: &Cluster, id: i32, leaves_copy: bool) {
    if leaves_copy {
        cluster.edit_file(id, FIRST_SEGMENT, |_| ());
    } else {
        cluster.remove_files(id, FIRST_SEGMENT);
    }
}

#[test]
fn no_write_to_an_unlinked_segment_is_acknowledged() {
    for leaves_copy in [true, false] {
        on_cluster(1, &[UNLIMITED_RETENTION], async |cluster| {
            cluster.ignore_violations();
            create_topic(cluster, &[&[1]]).await;
            let leader = &mut cluster.connect(1).await;
            produce_each(leader, ACKS_ALL, &["a"]).await;
            unlink_active_segment(cluster, 1, leaves_copy);
            for value in ["b", "c"] {
                assert!(try_produce(leader, batch(&[value])).await.is_err());
            }
            assert!(storage_findings(cluster, 1).await.contains(&"log_damaged".to_owned()));
        });
    }
}

#[test]
fn a_replica_whose_open_segment_is_replaced_or_removed_fetches_it_again() {
    for (victim, leaves_copy) in [(1, true), (1, false), (2, true), (2, false)] {
        on_cluster(3, &[UNLIMITED_RETENTION], async |cluster| {
            cluster.ignore_violations();
            create_topic(cluster, &[&[1, 2, 3]]).await;
            produce_with_retries(cluster, "t", b"a").await;
            unlink_active_segment(cluster, victim, leaves_copy);
            produce_with_retries(cluster, "t", b"b").await;
            sleep(20 * SETTLE_TIME).await;
            assert_eq!(partition_state(cluster).in_sync_replicas.len(), 3);
            assert_eq!(cluster.stored_records(victim, "t-0").len(), 2);
            assert_identical_logs(cluster, &[1, 2, 3]);
            assert_eq!(storage_findings(cluster, victim).await, [""; 0]);
        });
    }
}
