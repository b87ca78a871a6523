//! A broker with two log directories: one of them failing, and logs moving between them.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use floodmark_client::{ConfigResource, ElectionType, TopicPartition};
use floodmark_sim::{Cluster, SECOND_DIRECTORY, eventually};
use floodmark_wire::{ErrorCode, NodeId, PartitionId};
use tokio::time::sleep;

use crate::helpers::*;
use crate::on_cluster;

const TWO_DIRECTORIES: [(&str, &str); 2] = [("log.dirs", "/data,/more"), ("auto.leader.rebalance.enable", "false")];

/// Describes each log directory of node `id` as a string: the indexes of its partitions, each with a `?` if it is the
/// future copy of a log that is being moved there. A directory that has failed is `failed`.
async fn describe_directories(cluster: &Cluster, id: i32) -> Vec<String> {
    let mut descriptions = Vec::new();
    for directory in cluster.client().describe_log_dirs(NodeId(id)).await.unwrap() {
        let description = if directory.has_failed {
            "failed".to_owned()
        } else {
            let logs = directory.logs.iter();
            logs.map(|log| format!("{}{}", log.topic_partition.partition, if log.is_future { "?" } else { "" }))
                .collect()
        };
        descriptions.push(description);
    }
    descriptions
}

async fn wait_for_directories(cluster: &Cluster, id: i32, expected: [&str; 2]) {
    eventually(&format!("the directories are {expected:?}"), async || {
        (describe_directories(cluster, id).await == expected).then_some(())
    })
    .await;
}

/// Asks node `id` to move partition `index` to the log directory `path`, and returns the error if it refuses.
async fn move_to_directory(cluster: &Cluster, id: i32, index: i32, path: &str) -> Option<ErrorCode> {
    let result = cluster.client().alter_replica_log_dir(NodeId(id), &TopicPartition::new("t", index), path).await;
    result.err()?.code()
}

async fn write_to_partition(cluster: &Cluster, id: i32, index: i32, value: &str) {
    let mut request = produce_request(ACKS_ALL, batch(&[value]));
    request.topic_data[0].partition_data[0].index = index;
    produced_offset(&cluster.connect(id).await.call(&request, 9).await.unwrap()).unwrap();
}

/// Creates two partitions with one record each, which node 4 leads. Partition 0 ends up in its second directory, and
/// partition 1 in its first.
async fn create_partition_in_each_directory(cluster: &Cluster, replicas: &[i32]) {
    create_topic(cluster, &[replicas, replicas]).await;
    assert_eq!(describe_directories(cluster, 4).await, ["0", "1"]);
    for (index, path) in [(0, SECOND_DIRECTORY), (1, "/data")] {
        write_to_partition(cluster, 4, index, "a").await;
        assert_eq!(move_to_directory(cluster, 4, index, path).await, None);
    }
    wait_for_directories(cluster, 4, ["1", "0"]).await;
}

/// The leaders of partitions 0 and 1, with -1 for none.
fn partition_leaders(cluster: &Cluster) -> [i32; 2] {
    let image = cluster.image();
    [0, 1].map(|index| {
        NodeId::to_wire(image.partition(PartitionId::new(image.topic_named("t").unwrap().id, index)).unwrap().leader)
    })
}

async fn wait_for_stable_leaders(cluster: &Cluster, expected: [i32; 2]) {
    eventually(&format!("the leaders are {expected:?}"), async || {
        (partition_leaders(cluster) == expected).then_some(())
    })
    .await;
    sleep(SETTLE_TIME).await;
    assert_eq!(partition_leaders(cluster), expected);
}

#[test]
fn a_failed_directory_takes_only_its_own_replicas_offline_until_it_is_repaired() {
    for fails_by_fsync in [false, true] {
        on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
            create_partition_in_each_directory(cluster, &[4, 1, 2]).await;
            if fails_by_fsync {
                set_topic_setting(cluster, "flush.messages", "1").await;
                sleep(Duration::from_secs(11)).await;
                cluster.fail_next_fsync(4);
                // This write only triggers the failing fsync, so its result does not matter.
                let _ = try_produce(&mut cluster.connect(4).await, batch(&[""])).await;
            } else {
                cluster.device(4).failed_directory = Some(SECOND_DIRECTORY);
            }
            wait_for_stable_leaders(cluster, [1, 4]).await;
            assert_eq!(describe_directories(cluster, 4).await, vec!["1".to_owned(), "failed".to_owned()]);
            assert_eq!(partition_state(cluster).in_sync_replicas.len(), 2);
            assert_eq!(move_to_directory(cluster, 4, 1, SECOND_DIRECTORY).await, Some(ErrorCode::KafkaStorageError));
            write_to_partition(cluster, 1, 0, "b").await;
            write_to_partition(cluster, 4, 1, "b").await;

            cluster.stop(4).await;
            cluster.heal();
            cluster.start(4);
            wait_for_leader_and_isr(cluster, 1, 1, &[4, 1, 2]).await;
            assert_identical_logs(cluster, &[4, 1, 2]);
        });
    }
}

#[test]
fn a_broker_starts_without_a_failed_directory_and_does_not_report_its_logs_as_empty() {
    on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
        create_partition_in_each_directory(cluster, &[4]).await;
        cluster.stop(4).await;
        cluster.device(4).failed_directory = Some(SECOND_DIRECTORY);
        cluster.start(4);
        wait_for_stable_leaders(cluster, [-1, 4]).await;
        let elections = cluster.client().elect_leaders(ElectionType::Unclean, None).await.unwrap();
        assert_eq!(elections[0].outcome.as_ref().unwrap_err().code(), ErrorCode::EligibleLeadersNotAvailable);

        cluster.stop(4).await;
        cluster.heal();
        cluster.start(4);
        wait_for_stable_leaders(cluster, [4, 4]).await;
        assert_eq!(read_all(cluster).await, "a");
    });
}

#[test]
fn a_broker_creates_no_log_in_the_place_of_a_directory_that_was_unmounted() {
    on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
        create_topic(cluster, &[&[1, 2, 4], &[1, 2, 4]]).await;
        wait_for_directories(cluster, 4, ["0", "1"]).await;
        let disk = cluster.disk(4);
        let mount_point = Path::new(SECOND_DIRECTORY);
        disk.rename(mount_point, Path::new("/elsewhere")).unwrap();
        disk.create_dir_all(mount_point).unwrap();
        cluster.record_data_loss(4);

        let mut request = produce_request(1, batch(&["a"]));
        request.topic_data[0].partition_data[0].index = 1;
        produced_offset(&cluster.connect(1).await.call(&request, 9).await.unwrap()).unwrap();
        wait_for_directories(cluster, 4, ["0", "failed"]).await;
        assert!(!disk.list(mount_point).unwrap().contains(&"t-1".to_owned()));
    });
}

/// Creates an empty second folder for partition 1 in the second directory, which the next start has to quarantine.
fn leave_an_empty_second_copy(cluster: &Cluster) {
    let disk = cluster.disk(4);
    let copy = Path::new(SECOND_DIRECTORY).join("t-1");
    let topic_id = disk.read(Path::new("/data/t-1/partition.metadata"), u64::MAX).unwrap().unwrap();
    disk.create_dir_all(&copy).unwrap();
    disk.replace(&copy.join("partition.metadata"), &topic_id).unwrap();
}

#[test]
fn a_broker_starts_at_whichever_step_a_directory_fails() {
    let has_covered_every_step = Cell::new(false);
    for uses in (0..).take_while(|_| !has_covered_every_step.get()) {
        on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
            create_partition_in_each_directory(cluster, &[4]).await;
            cluster.stop(4).await;
            leave_an_empty_second_copy(cluster);
            cluster.device(4).uses_before_failing = uses;
            cluster.device(4).failed_directory = Some(SECOND_DIRECTORY);
            cluster.start(4);
            eventually(&format!("node 4 leads partition 1, with a failure after {uses} uses"), async || {
                (partition_leaders(cluster)[1] == 4).then_some(())
            })
            .await;
            // If some uses are left, the start has finished before the directory failed. Make it fail now.
            has_covered_every_step.set(std::mem::take(&mut cluster.device(4).uses_before_failing) > 0);
            wait_for_stable_leaders(cluster, [-1, 4]).await;
            write_to_partition(cluster, 4, 1, "b").await;

            cluster.stop(4).await;
            cluster.heal();
            cluster.start(4);
            wait_for_stable_leaders(cluster, [4, 4]).await;
            assert_eq!(read_all(cluster).await, "a");
        });
    }
}

#[test]
fn a_broker_stops_cleanly_at_whichever_step_a_directory_fails() {
    let has_covered_every_step = Cell::new(false);
    for uses in (0..).take_while(|_| !has_covered_every_step.get()) {
        on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
            create_partition_in_each_directory(cluster, &[4]).await;
            for index in [0, 1] {
                write_to_partition(cluster, 4, index, "b").await;
            }
            cluster.device(4).uses_before_failing = uses;
            cluster.device(4).failed_directory = Some(SECOND_DIRECTORY);
            cluster.stop(4).await;
            // If some uses are left, the shutdown has finished before the directory failed.
            has_covered_every_step.set(std::mem::take(&mut cluster.device(4).uses_before_failing) > 0);
            let marker = cluster.disk(4).read(Path::new("/data/clean-stop"), u64::MAX).unwrap();
            assert!(marker.is_some(), "the shutdown was not clean, with a failure after {uses} uses");

            cluster.heal();
            cluster.start(4);
            wait_for_stable_leaders(cluster, [4, 4]).await;
            assert_eq!(read_all(cluster).await, "ab");
        });
    }
}

#[test]
fn replacing_a_directory_with_an_empty_one_makes_only_its_own_replicas_ineligible_to_lead() {
    on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
        create_partition_in_each_directory(cluster, &[4]).await;
        cluster.stop(4).await;
        cluster.record_data_loss(4);
        cluster.disk(4).remove_dir_all(Path::new(SECOND_DIRECTORY)).unwrap();
        cluster.start(4);
        wait_for_stable_leaders(cluster, [-1, 4]).await;
    });
}

#[test]
fn a_voter_stops_when_the_directory_with_its_quorum_files_fails() {
    on_cluster(3, &TWO_DIRECTORIES, async |cluster| {
        cluster.device(3).failed_directory = Some("/data");
        let reason = cluster.wait_for_failure(3).await;
        assert!(reason.contains("/data has failed"), "{reason}");
    });
}

#[test]
fn a_log_moves_to_another_directory_at_the_throttled_rate_while_it_is_written_to() {
    on_cluster(1, &[TWO_DIRECTORIES[0], ("log.roll.ms", "1000")], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let value = "x".repeat(1000);
        let client = cluster.client();
        let mut writer = cluster.connect(1).await;
        produce_each(&mut writer, ACKS_ALL, &[&*value; 50]).await;
        let rate = [("replica.alter.log.dirs.io.max.bytes.per.second", Some("15000"))];
        client.alter_settings(ConfigResource::Broker(NodeId(1)), &rate).await.unwrap();
        assert_eq!(move_to_directory(cluster, 1, 0, "/elsewhere").await, Some(ErrorCode::LogDirNotFound));
        assert_eq!(move_to_directory(cluster, 1, 0, SECOND_DIRECTORY).await, None);
        for round in 0..50 {
            assert!(round > 20 || describe_directories(cluster, 1).await == ["0", "0?"]);
            produce_each(&mut writer, ACKS_ALL, &[&value]).await;
            sleep(Duration::from_millis(200)).await;
        }
        wait_for_directories(cluster, 1, ["", "0"]).await;
        cluster.kill(1).await;
        cluster.start(1);
        cluster.wait_until_all_active().await;
        assert_eq!(read_all(cluster).await, value.repeat(100));
    });
}

#[test]
fn a_log_does_not_move_into_a_directory_that_has_failed_meanwhile() {
    let settings = [TWO_DIRECTORIES[0], ("replica.alter.log.dirs.io.max.bytes.per.second", "10000")];
    on_cluster(4, &settings, async |cluster| {
        create_topic(cluster, &[&[4]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &[&"x".repeat(200_000)]).await;
        assert_eq!(move_to_directory(cluster, 4, 0, SECOND_DIRECTORY).await, None);
        for name in ["meta.properties", "meta.properties.copy"] {
            cluster.remove_files(4, Path::new(SECOND_DIRECTORY).join(name));
        }
        sleep(30 * SETTLE_TIME).await;
        assert_eq!(describe_directories(cluster, 4).await, ["0", "failed"]);
    });
}

#[test]
fn electing_a_replica_from_a_directory_that_had_failed_records_a_possible_loss() {
    on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
        create_partition_in_each_directory(cluster, &[4]).await;
        cluster.device(4).failed_directory = Some(SECOND_DIRECTORY);
        wait_for_stable_leaders(cluster, [-1, 4]).await;
        cluster.kill(4).await;
        cluster.heal();
        cluster.start(4);
        wait_for_stable_leaders(cluster, [4, 4]).await;
        assert!(partition_state(cluster).lossy_epoch.is_some());
    });
}

#[test]
fn a_power_cut_at_any_step_of_a_move_between_directories_leaves_one_whole_log() {
    for changes in 0..32 {
        on_cluster(1, &[TWO_DIRECTORIES[0], ("log.flush.interval.messages", "1")], async |cluster| {
            create_topic(cluster, &[&[1]]).await;
            produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
            sleep(Duration::from_secs(6)).await;
            let client = cluster.client();
            let partition = TopicPartition::new("t", 0);
            let kill = cluster.kill_after_disk_changes(1, changes, SETTLE_TIME);
            let move_log = client.alter_replica_log_dir(NodeId(1), &partition, SECOND_DIRECTORY);
            // The request may fail, since the node is being killed.
            let _ = tokio::join!(biased; kill, move_log);
            cluster.cut_power(1).await;
            cluster.start(1);
            cluster.wait_until_all_active().await;
            assert_eq!(read_all(cluster).await, "ab");
            assert_eq!(describe_directories(cluster, 1).await.concat(), "0");
        });
    }
}

#[test]
fn voters_with_a_new_first_directory_are_told_where_their_files_are() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        for (key, value) in [("log.dirs", "/more,/data"), ("metadata.log.dir", "/data")] {
            for id in 1..=3 {
                cluster.stop(id).await;
                cluster.set_property(id, key, value);
            }
            cluster.start_each(1..=3);
            wait_for_log_line(cluster, "set metadata.log.dir to \"/data\"").await;
        }
        assert_eq!(read_all(cluster).await, "a");
    });
}

#[test]
fn a_directory_that_was_unreadable_for_a_whole_broker_epoch_is_not_mistaken_for_an_older_copy() {
    on_cluster(4, &TWO_DIRECTORIES, async |cluster| {
        create_partition_in_each_directory(cluster, &[4]).await;
        for (failed_directory, leaders) in [(Some(SECOND_DIRECTORY), [-1, 4]), (None, [4, 4])] {
            cluster.stop(4).await;
            cluster.device(4).failed_directory = failed_directory;
            cluster.start(4);
            cluster.wait_until_all_active().await;
            wait_for_stable_leaders(cluster, leaders).await;
        }
    });
}
