//! The write-ahead log: what it saves, what a replay puts back after a power loss, and what a replay must not bring
//! back.

use std::path::Path;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_client::BrokerConnection;
use floodmark_sim::{BROKER_PORT, Cluster, eventually, simulate};
use tokio::time::{Instant, sleep};

use crate::helpers::*;
use crate::log_cleanup::delete_before;
use crate::{on_cluster, with_and_without_bug};

/// Writes `value` to each of the first `count` partitions of `t`, in one request.
async fn write_to_partitions(connection: &mut BrokerConnection, count: i32, value: &str) {
    let mut request = produce_request(ACKS_ALL, batch(&[value]));
    let partitions = &mut request.topic_data[0].partition_data;
    *partitions = Vec::from_iter((0..count).map(|index| partitions[0].clone().with_index(index)));
    let response = connection.call(&request, 9).await.unwrap();
    assert!(response.responses[0].partition_responses.iter().all(|partition| partition.error_code == 0));
}

fn wal_holds(cluster: &Cluster, id: i32, text: &str) -> bool {
    let files = wal_files(cluster, id).into_iter().map(|path| cluster.disk(id).read(&path, u64::MAX).unwrap().unwrap());
    files.into_iter().any(|file| String::from_utf8_lossy(&file).contains(text))
}

#[test]
fn with_slow_fsyncs_a_write_to_hundreds_of_partitions_takes_as_long_as_one_to_six() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3][..]; 300]).await;
        sleep(SETTLE_TIME).await;
        let connection = &mut cluster.connect(1).await;
        for id in cluster.ids() {
            cluster.slow_down_disk(id, Duration::from_millis(100));
        }
        let mut times = Vec::new();
        for count in [6, 300] {
            let began = Instant::now();
            write_to_partitions(connection, count, "a").await;
            times.push(began.elapsed());
        }
        assert!(times[1] < 2 * times[0] + Duration::from_millis(100), "{times:?}");
    });
}

#[test]
fn records_whose_folders_were_never_flushed_survive_a_power_loss() {
    for seed in 0..6 {
        simulate(seed, async |world| {
            let cluster = &mut Cluster::started(&world, 1, &[]).await;
            create_topic(cluster, &[&[1][..]; 20]).await;
            let fsyncs_before = cluster.device(1).fsync_count;
            for value in ["a", "b"] {
                write_to_partitions(&mut cluster.connect(1).await, 20, value).await;
            }
            assert!(cluster.device(1).fsync_count - fsyncs_before < 20);
            cluster.cut_power(1).await;
            // The replay itself is cut short too.
            cluster.start(1);
            cluster.kill_after_disk_changes(1, 25 * seed, Duration::from_secs(1)).await;
            cluster.cut_power(1).await;
            cluster.start(1);
            cluster.wait_until_all_active().await;
            for index in 0..20 {
                assert_eq!(cluster.stored_records(1, &format!("t-{index}")).len(), 2, "in partition {index}");
            }
            assert_eq!(storage_findings(cluster, 1).await, [""; 0]);
        });
    }
}

#[test]
fn a_record_is_not_acknowledged_before_the_write_ahead_log_is_flushed() {
    with_and_without_bug(Bug::AcknowledgesBeforeWalFlush, "moved too soon", 1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        sleep(SETTLE_TIME).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["b"]).await;
    });
}

#[test]
fn a_replay_does_not_bring_back_truncated_records() {
    let settings = [("auto.leader.rebalance.enable", "false")];
    with_and_without_bug(Bug::ReplaysOverTruncation, "the replay has changed the log", 6, &settings, async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
        // From here a whole interval remains before the background flush empties the write-ahead log again.
        wait_until_wal_is_empty(cluster, 4).await;
        for follower in 5..=6 {
            cluster.block(4, follower, BROKER_PORT);
        }
        produce_each(&mut cluster.connect(4).await, 1, &["x", "y"]).await;
        cluster.pause(4);
        wait_for_leader_and_isr(cluster, 5, 5, &[5, 6]).await;
        cluster.reset_connections(4);
        cluster.heal();
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5, 6]).await;
        produce_each(&mut cluster.connect(5).await, ACKS_ALL, &["c"]).await;
        let committed = cluster.log_bytes(5, "t-0");

        cut_power_keeping_batches(cluster, 4, 2).await;
        for follower in 5..=6 {
            cluster.block(4, follower, BROKER_PORT);
        }
        cluster.start(4);
        sleep(SETTLE_TIME).await;
        assert!(cluster.log_bytes(4, "t-0") == committed, "the replay has changed the log");
    });
}

#[test]
fn a_replay_puts_nothing_into_a_new_topic_with_the_name_of_a_deleted_one() {
    with_and_without_bug(Bug::ReplaysIntoRecreatedTopic, "the old topic's records are back", 1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "x", "y"]).await;
        cluster.client().delete_topic("t").await.unwrap();
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        cut_power_keeping_batches(cluster, 1, 0).await;
        cluster.start(1);
        cluster.wait_until_all_active().await;
        assert_eq!(cluster.stored_records(1, "t-0").len(), 1, "the old topic's records are back");
    });
}

#[test]
fn a_replica_whose_write_ahead_log_is_damaged_or_missing_is_not_assumed_to_be_complete() {
    for damage in ["flip", "empty", "remove", "remove with the manifest"] {
        on_cluster(6, &[], async |cluster| {
            create_topic(cluster, &[&[4, 5]]).await;
            produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
            wait_until_wal_is_empty(cluster, 4).await;
            produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["b", "c"]).await;
            cut_power_keeping_batches(cluster, 4, 1).await;
            cluster.cut_power(5).await;
            let disk = cluster.disk(4);
            // The commit points are not flushed, so a power loss may leave them too low to show the loss.
            disk.remove_file(Path::new("/data/commit-points")).unwrap();
            let path = wal_files(cluster, 4).pop().unwrap();
            let mut content = disk.read(&path, u64::MAX).unwrap().unwrap();
            content[60] ^= 1;
            match damage {
                "flip" => disk.replace(&path, &content).unwrap(),
                "empty" => disk.replace(&path, &[]).unwrap(),
                _ => disk.remove_file(&path).unwrap(),
            }
            if damage == "remove with the manifest" {
                disk.remove_file(Path::new("/data/wal-manifest")).unwrap();
            }
            cluster.start(4);
            wait_for_log_line(cluster, "the write-ahead log in /data is damaged").await;
            sleep(10 * SETTLE_TIME).await;
            assert_eq!(partition_state(cluster).leader, None);
            cluster.start(5);
            wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
            assert_eq!(read_all(cluster).await, "abc");
        });
    }
}

#[test]
fn a_write_is_still_flushed_after_the_write_ahead_log_was_removed_under_the_broker() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        sleep(SETTLE_TIME).await;
        for path in wal_files(cluster, 1) {
            cluster.disk(1).remove_file(&path).unwrap();
        }
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
        eventually("there is a new write-ahead log", async || wal_files(cluster, 1).pop()).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["in the new one"]).await;
        assert!(wal_holds(cluster, 1, "in the new one"));
    });
}

#[test]
fn a_large_batch_is_written_once_and_a_clean_stop_leaves_only_segments() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["small", &"large".repeat(40_000)]).await;
        assert!(wal_holds(cluster, 1, "small") && !wal_holds(cluster, 1, "large"));
        cluster.stop(1).await;
        cluster.cut_power(1).await;
        assert_eq!(wal_files(cluster, 1).len(), 0);
        assert_eq!(cluster.stored_records(1, "t-0").len(), 2);
    });
}

#[test]
fn deleted_records_leave_the_write_ahead_log_in_bounded_time_while_many_partitions_are_busy() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1][..]; 200]).await;
        let connection = &mut cluster.connect(1).await;
        write_to_partitions(connection, 200, "other").await;
        produce_each(connection, ACKS_ALL, &["secret"]).await;
        delete_before(connection, 2).await.unwrap();
        assert!(wal_holds(cluster, 1, "secret"));
        let began = Instant::now();
        while wal_holds(cluster, 1, "secret") {
            assert!(began.elapsed() < Duration::from_secs(75));
            write_to_partitions(connection, 200, "other").await;
            sleep(Duration::from_secs(4)).await;
        }
    });
}

#[test]
fn a_log_that_has_lost_its_segment_does_not_keep_the_write_ahead_log_from_shrinking() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        create_named_topic(cluster, 1, "u").await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        cluster.ignore_violations();
        cluster.disk(1).remove_file(Path::new(FIRST_SEGMENT)).unwrap();
        produce_with_retries(cluster, "u", b"b").await;
        wait_until_wal_is_empty(cluster, 1).await;
    });
}
