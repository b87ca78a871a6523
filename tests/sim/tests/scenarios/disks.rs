//! Disks that fill up, fail, hang, or flip bits.

use std::path::Path;

use floodmark_client::{ElectionType, NewTopic};
use floodmark_sim::{Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::sleep;

use crate::helpers::*;
use crate::{EVERY_BATCH_ROLLS, LONG_SESSIONS, on_cluster};

/// Positions in a batch: the last byte of its base offset, length, leader epoch and checksum, and its record's value.
const BATCH_FIELD_POSITIONS: [usize; 5] = [7, 11, 15, 20, VALUE_POSITION];

fn has_quarantined_files(cluster: &Cluster, id: i32) -> bool {
    cluster.disk(id).list(Path::new("/data/t-0")).unwrap().iter().any(|name| name.ends_with(".kept"))
}

/// Fetches from the current leader, with retries, until it has read `count` one-letter records from offset 0.
async fn read_with_retries(cluster: &Cluster, count: usize) -> String {
    let mut values = String::new();
    eventually("every record is read", async || {
        let leader = &mut cluster.connect(partition_state(cluster).leader?.0).await;
        values += &fetch(leader, values.len() as i64).await.ok()?;
        (values.len() == count).then_some(())
    })
    .await;
    values
}

#[test]
fn a_full_disk_refuses_writes_serves_reads_and_deletes_and_takes_writes_again() {
    on_cluster(1, &[("log.index.interval.bytes", "0")], async |cluster| {
        let client = cluster.client();
        create_topic(cluster, &[&[1]]).await;
        let leader = &mut cluster.connect(1).await;
        let large = "x".repeat(1_000_000);
        produce_each(leader, ACKS_ALL, &["a", "b"]).await;
        client.create_topic(&NewTopic { name: "large".to_owned(), ..NewTopic::default() }).await.unwrap();
        let mut request = produce_request(ACKS_ALL, batch(&[&large]));
        request.topic_data[0].name = floodmark_wire::text("large");
        produced_offset(&leader.call(&request, 9).await.unwrap()).unwrap();

        cluster.device(1).free_bytes = Some(10);
        assert_eq!(produce(leader, ACKS_ALL, batch(&["-"])).await, Err(ErrorCode::KafkaStorageError));
        assert!(ErrorCode::KafkaStorageError.is_retriable());
        sleep(10 * SETTLE_TIME).await;
        cluster.stop(1).await;
        cluster.start(1);
        wait_for_leader_and_isr(cluster, 1, 1, &[1]).await;
        let leader = &mut cluster.connect(1).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "ab");

        cluster.client().delete_topic("large").await.unwrap();
        eventually("there is free space", async || produce(leader, ACKS_ALL, batch(&["c"])).await.ok()).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "abc");
    });
}

#[test]
fn a_leader_or_follower_with_a_full_disk_leaves_the_isr_and_rejoins_when_there_is_free_space() {
    for (full_node, leader, others) in [(1, 2, [2, 3]), (3, 1, [1, 2])] {
        on_cluster(3, &[("auto.leader.rebalance.enable", "false")], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
            cluster.device(full_node).free_bytes = Some(0);
            let result = try_produce(&mut cluster.connect(1).await, batch(&["b"])).await;
            assert_eq!(result, if full_node == 1 { Err(ErrorCode::KafkaStorageError) } else { Ok(1) });
            wait_for_leader_and_isr(cluster, leader, leader, &others).await;
            let before = partition_state(cluster).partition_epoch;
            let connection = &mut cluster.connect(leader).await;
            sleep(10 * SETTLE_TIME).await;
            produce_each(connection, ACKS_ALL, &["c"]).await;
            assert_eq!(partition_state(cluster).partition_epoch, before, "the ISR has changed while the disk was full");
            cluster.heal();
            wait_for_leader_and_isr(cluster, leader, leader, &[1, 2, 3]).await;
            assert_identical_logs(cluster, &[1, 2, 3]);
        });
    }
}

#[test]
fn with_min_isr_1_a_full_disk_shrinks_the_isr_to_the_other_replica() {
    for replicas in [[1, 2], [2, 1]] {
        on_cluster(3, &[("min.insync.replicas", "1")], async |cluster| {
            create_topic(cluster, &[&replicas]).await;
            cluster.device(1).free_bytes = Some(0);
            // This write only makes node 1 notice its full disk. Whether it succeeds depends on who leads.
            let _ = try_produce(&mut cluster.connect(replicas[0]).await, batch(&["a"])).await;
            sleep(SETTLE_TIME).await;
            assert_eq!(partition_state(cluster).in_sync_replicas, [NodeId(2)]);
        });
    }
}

#[test]
fn a_node_starts_on_a_full_disk_even_if_its_indexes_were_never_written() {
    on_cluster(1, &[EVERY_BATCH_ROLLS], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
        cluster.kill(1).await;
        cluster.device(1).free_bytes = Some(0);
        cluster.device(1).is_freed_space_taken = true;
        cluster.start(1);
        cluster.wait_until_all_active().await;
        assert_eq!(read_with_retries(cluster, 2).await, "ab");
    });
}

#[test]
fn a_replica_whose_files_vanish_under_it_fetches_them_again() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ACKS_ALL, &["a"]).await;
        sleep(6 * SETTLE_TIME).await;
        cluster.ignore_violations();
        cluster.disk(3).remove_dir_all(Path::new("/data/t-0")).unwrap();
        cluster.disk(3).fsync_dir(Path::new("/data")).unwrap();
        // This write only makes node 3 notice that its files are gone, so its result does not matter.
        let _ = produce(leader, ACKS_ALL, batch(&["b"])).await;
        wait_for_replica_offsets(cluster, &[(2, 2); 3]).await;
        assert_identical_logs(cluster, &[1, 2, 3]);
    });
}

#[test]
fn a_power_cut_just_after_a_topic_is_re_created_does_not_keep_the_node_from_starting() {
    for seed in 0..10 {
        simulate(seed, async |world| {
            let cluster = &mut Cluster::started(&world, 1, &[]).await;
            cluster.allow_data_loss();
            for is_first in [true, false] {
                create_topic(cluster, &[&[1]]).await;
                produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
                if is_first {
                    sleep(3 * SETTLE_TIME).await;
                    cluster.client().delete_topic("t").await.unwrap();
                }
            }
            cluster.cut_power(1).await;
            cluster.start(1);
            wait_for_leader_and_isr(cluster, 1, 1, &[1]).await;
        });
    }
}

#[test]
fn a_failed_fsync_stops_the_node_and_its_page_cache_is_not_trusted_afterwards() {
    on_cluster(6, &[], async |cluster| {
        create_topic(cluster, &[&[4, 5]]).await;
        enable_write_caching(cluster).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        sleep(3 * SETTLE_TIME).await;
        cluster.fail_next_fsync(4);
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["x"]).await;
        let reason = cluster.wait_for_failure(4).await;
        assert!(reason.contains("cannot sync /data/t-0/"), "{reason}");

        cluster.start(4);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
        cluster.stop(4).await;
        cluster.cut_power(4).await;
        assert_identical_logs(cluster, &[4, 5]);
    });
}

#[test]
fn a_broker_whose_disk_is_stuck_lets_itself_be_fenced() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[3, 2, 1]]).await;
        cluster.stall_disk(3);
        produce_each(&mut cluster.connect(3).await, 1, &["a"]).await;
        wait_for_leader_and_isr(cluster, 2, 2, &[2, 1]).await;
        cluster.heal();
        wait_for_leader_and_isr(cluster, 2, 2, &[3, 2, 1]).await;
    });
}

#[test]
fn a_flipped_bit_in_any_field_of_the_leaders_old_data_is_never_served_and_is_repaired() {
    for field in BATCH_FIELD_POSITIONS {
        on_cluster(3, &[EVERY_BATCH_ROLLS], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b", "c"]).await;
            sleep(3 * SETTLE_TIME).await;
            cluster.flip_bit(1, "t-0", batch(&["a"]).len() + field, 0);
            assert_eq!(read_with_retries(cluster, 3).await, "abc");
            wait_for_leader_and_isr(cluster, 2, 2, &[1, 2, 3]).await;
            assert_identical_logs(cluster, &[1, 2, 3]);
            eventually("the quarantined files are deleted", async || {
                (!has_quarantined_files(cluster, 1)).then_some(())
            })
            .await;
        });
    }
}

#[test]
fn a_flipped_bit_does_not_spread_to_a_follower_that_copies_a_large_range() {
    on_cluster(6, &[], async |cluster| {
        create_topic(cluster, &[&[4, 5, 6]]).await;
        cluster.stop(6).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["x".repeat(50_000).as_str(); 3]).await;
        sleep(3 * SETTLE_TIME).await;
        cluster.flip_bit(4, "t-0", 75_000, 3);
        cluster.start(6);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5, 6]).await;
        assert_identical_logs(cluster, &[4, 5, 6]);
    });
}

#[test]
fn damage_that_recovery_finds_makes_the_replica_wait_for_a_complete_one() {
    // The last case flips a high bit of the leader epoch.
    for (field, bit) in BATCH_FIELD_POSITIONS.map(|field| (field, 0)).into_iter().chain([(12, 6)]) {
        on_cluster(6, &[], async |cluster| {
            create_topic(cluster, &[&[4, 5]]).await;
            produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
            cluster.stop(5).await;
            cluster.stop(4).await;
            cluster.flip_bit(4, "t-0", batch(&["a"]).len() + field, bit);
            cluster.start(4);
            sleep(SETTLE_TIME).await;
            cluster.start(5);
            assert_eq!(read_with_retries(cluster, 2).await, "ab", "byte {field}");
            wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
            assert_identical_logs(cluster, &[4, 5]);
        });
    }
}

#[test]
fn a_leader_elected_for_a_longer_tail_that_is_damaged_gives_way_to_an_intact_replica() {
    on_cluster(6, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[4, 5]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a"]).await;
        cluster.block_all_ports(4, 5);
        produce_each(&mut cluster.connect(4).await, 1, &["x", "y"]).await;
        sleep(3 * SETTLE_TIME).await;
        cluster.kill(4).await;
        cluster.kill(5).await;
        cluster.start_each([4, 5]);
        let has_new_epoch = async || (partition_state(cluster).leader_epoch.0 > 0).then_some(());
        eventually("broker 4 has lost its former leadership", has_new_epoch).await;
        wait_for_controller_decision(cluster, 4, &[4]).await;
        cluster.flip_bit(4, "t-0", batch(&["a"]).len() + VALUE_POSITION, 0);
        cluster.heal();
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
        produce_each(&mut cluster.connect(5).await, ACKS_ALL, &["b"]).await;
        assert_eq!(read_with_retries(cluster, 2).await, "ab");
        assert_identical_logs(cluster, &[4, 5]);
    });
}

#[test]
fn damage_found_while_the_only_other_replica_is_silent_is_repaired_when_that_returns() {
    on_cluster(5, &[EVERY_BATCH_ROLLS], async |cluster| {
        create_topic(cluster, &[&[4, 5]]).await;
        let leader = &mut cluster.connect(4).await;
        produce_each(leader, ACKS_ALL, &["a", "b", "c"]).await;
        sleep(3 * SETTLE_TIME).await;
        let partition_before = partition_state(cluster);
        cluster.pause(5);
        eventually("broker 5 is fenced", async || cluster.image().active_broker(NodeId(5)).is_none().then_some(()))
            .await;
        cluster.flip_bit(4, "t-0", batch(&["a"]).len() + VALUE_POSITION, 0);
        assert_eq!(fetch(leader, 1).await, Err(ErrorCode::KafkaStorageError));
        sleep(SETTLE_TIME).await;

        // Broker 5 has stayed in the ISR, so its return does not change the partition.
        assert_eq!(partition_state(cluster), partition_before);
        cluster.resume(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
        assert_eq!(read_with_retries(cluster, 3).await, "abc");
        assert_identical_logs(cluster, &[4, 5]);
    });
}

#[test]
fn a_sole_replica_serves_the_records_around_its_damage_and_is_never_truncated() {
    on_cluster(1, &[EVERY_BATCH_ROLLS], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ACKS_ALL, &["a", "b", "c"]).await;
        sleep(3 * SETTLE_TIME).await;
        cluster.flip_bit(1, "t-0", batch(&["a"]).len() + VALUE_POSITION, 0);
        let damaged = cluster.log_bytes(1, "t-0");
        assert_eq!(fetch(leader, 1).await, Err(ErrorCode::KafkaStorageError));
        sleep(SETTLE_TIME).await;
        assert_eq!([fetch(leader, 0).await.unwrap(), fetch(leader, 2).await.unwrap()], ["a", "c"]);
        assert_eq!(cluster.log_bytes(1, "t-0"), damaged);
    });
}

#[test]
fn a_sole_replica_that_recovery_had_to_truncate_leads_only_by_an_unclean_election() {
    on_cluster(1, &[], async |cluster| {
        cluster.allow_data_loss();
        create_topic(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
        cluster.stop(1).await;
        cluster.flip_bit(1, "t-0", batch(&["a"]).len() + VALUE_POSITION, 0);
        cluster.start(1);
        sleep(SETTLE_TIME).await;
        assert!(partition_state(cluster).describe_wait_for_leader().contains("unclean election"));
        assert!(has_quarantined_files(cluster, 1));
        cluster.client().elect_leaders(ElectionType::Unclean, None).await.unwrap().remove(0).outcome.unwrap();
        assert_eq!(fetch(&mut cluster.connect(1).await, 0).await.unwrap(), "a");
    });
}
