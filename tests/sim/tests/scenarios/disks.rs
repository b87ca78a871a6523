//! Disks that fill up, fail, stick, and flip bits.

use std::path::Path;

use floodmark_client::{Election, NewTopic};
use floodmark_sim::{Cluster, eventually, simulate};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::sleep;

use crate::requests::*;
use crate::{PATIENT, on_cluster};

/// Where a batch has the last byte of its offset, its length, its epoch and its checksum, and a record's value.
const FIELDS: [usize; 5] = [7, 11, 15, 20, 67];
const EVERY_BATCH_ROLLS: (&str, &str) = ("log.index.size.max.bytes", "4");

fn has_kept_files(cluster: &Cluster, id: i32) -> bool {
    cluster.disk(id).list(Path::new("/data/t-0")).unwrap().iter().any(|name| name.ends_with(".kept"))
}

/// Reads as a client would, from whoever leads, until it has `count` records.
async fn read_through(cluster: &Cluster, count: usize) -> String {
    let mut values = String::new();
    eventually("every record is read", async || {
        let leader = &mut cluster.connect(partition(cluster).leader?.0).await;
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
        create(cluster, &[&[1]]).await;
        let (leader, large) = (&mut cluster.connect(1).await, "x".repeat(1_000_000));
        produce_each(leader, ALL, &["a", "b"]).await;
        client.create_topic(&NewTopic { name: "large".to_owned(), ..NewTopic::default() }).await.unwrap();
        let mut request = produce_request(ALL, batch(&[&large]));
        request.topic_data[0].name = floodmark_wire::text("large");
        offset_written(&leader.call(&request, 9).await.unwrap()).unwrap();

        cluster.device(1).free_bytes = Some(10);
        assert_eq!(produce(leader, ALL, batch(&["-"])).await, Err(ErrorCode::KafkaStorageError));
        assert!(ErrorCode::KafkaStorageError.is_retriable());
        sleep(10 * A_WHILE).await;
        cluster.stop(1).await;
        cluster.start(1);
        until_standing(cluster, 1, 1, &[1]).await;
        let leader = &mut cluster.connect(1).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "ab");

        cluster.client().delete_topic("large").await.unwrap();
        eventually("there is room", async || produce(leader, ALL, batch(&["c"])).await.ok()).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "abc");
    });
}

#[test]
fn the_other_nodes_go_on_without_a_full_leader_or_follower_and_it_returns_when_there_is_room() {
    for (full, leader, others) in [(1, 2, [2, 3]), (3, 1, [1, 2])] {
        on_cluster(3, &[("auto.leader.rebalance.enable", "false")], async |cluster| {
            create(cluster, &[&[1, 2, 3]]).await;
            produce_each(&mut cluster.connect(1).await, ALL, &["a"]).await;
            cluster.device(full).free_bytes = Some(0);
            let outcome = try_produce(&mut cluster.connect(1).await, batch(&["b"])).await;
            assert_eq!(outcome, if full == 1 { Err(ErrorCode::KafkaStorageError) } else { Ok(1) });
            until_standing(cluster, leader, leader, &others).await;
            let (before, connection) = (partition(cluster).partition_epoch, &mut cluster.connect(leader).await);
            sleep(10 * A_WHILE).await;
            produce_each(connection, ALL, &["c"]).await;
            assert_eq!(partition(cluster).partition_epoch, before, "it does not go in and out meanwhile");
            cluster.heal();
            until_standing(cluster, leader, leader, &[1, 2, 3]).await;
            assert_same_bytes(cluster, &[1, 2, 3]);
        });
    }
}

#[test]
fn with_a_min_isr_of_1_the_only_other_replica_goes_on_alone() {
    for replicas in [[1, 2], [2, 1]] {
        on_cluster(3, &[("min.insync.replicas", "1")], async |cluster| {
            create(cluster, &[&replicas]).await;
            cluster.device(1).free_bytes = Some(0);
            let _ = try_produce(&mut cluster.connect(replicas[0]).await, batch(&["a"])).await;
            sleep(A_WHILE).await;
            assert_eq!(partition(cluster).in_sync_replicas, [NodeId(2)]);
        });
    }
}

#[test]
fn a_node_starts_on_a_full_disk_that_its_indexes_never_reached() {
    on_cluster(1, &[EVERY_BATCH_ROLLS], async |cluster| {
        create(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ALL, &["a", "b"]).await;
        cluster.kill(1).await;
        cluster.device(1).free_bytes = Some(0);
        cluster.device(1).is_freed_room_taken = true;
        cluster.start(1);
        cluster.until_all_active().await;
        assert_eq!(read_through(cluster, 2).await, "ab");
    });
}

#[test]
fn a_replica_whose_files_vanish_under_it_fetches_them_again() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[1, 2, 3]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ALL, &["a"]).await;
        sleep(6 * A_WHILE).await;
        cluster.ignore_violations();
        cluster.disk(3).remove_dir_all(Path::new("/data/t-0")).unwrap();
        cluster.disk(3).sync_dir(Path::new("/data")).unwrap();
        let _ = produce(leader, ALL, batch(&["b"])).await;
        until_replica_offsets(cluster, &[(2, 2); 3]).await;
        assert_same_bytes(cluster, &[1, 2, 3]);
    });
}

#[test]
fn a_power_cut_just_after_a_topic_is_re_created_does_not_keep_the_node_from_starting() {
    for seed in 0..10 {
        simulate(seed, async |world| {
            let cluster = &mut Cluster::started(&world, 1, &[]).await;
            cluster.accept_losses();
            for is_first in [true, false] {
                create(cluster, &[&[1]]).await;
                produce_each(&mut cluster.connect(1).await, ALL, &["a"]).await;
                if is_first {
                    sleep(3 * A_WHILE).await;
                    cluster.client().delete_topic("t").await.unwrap();
                }
            }
            cluster.cut_power(1).await;
            cluster.start(1);
            until_standing(cluster, 1, 1, &[1]).await;
        });
    }
}

#[test]
fn a_failed_sync_stops_the_node_and_its_cached_pages_are_not_believed_afterwards() {
    on_cluster(6, &[], async |cluster| {
        create(cluster, &[&[4, 5]]).await;
        cache_writes(cluster).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
        sleep(3 * A_WHILE).await;
        cluster.fail_next_sync(4);
        produce_each(&mut cluster.connect(4).await, ALL, &["x"]).await;
        let reason = cluster.failure(4).await;
        assert!(reason.contains("cannot sync /data/t-0/"), "{reason}");

        cluster.start(4);
        until_standing(cluster, 5, 5, &[4, 5]).await;
        cluster.stop(4).await;
        cluster.cut_power(4).await;
        assert_same_bytes(cluster, &[4, 5]);
    });
}

#[test]
fn a_broker_whose_disk_is_stuck_lets_itself_be_fenced() {
    on_cluster(3, &[], async |cluster| {
        create(cluster, &[&[3, 2, 1]]).await;
        cluster.stick_disk(3);
        produce_each(&mut cluster.connect(3).await, 1, &["a"]).await;
        until_standing(cluster, 2, 2, &[2, 1]).await;
        cluster.heal();
        until_standing(cluster, 2, 2, &[3, 2, 1]).await;
    });
}

#[test]
fn a_flipped_bit_in_any_field_of_the_leaders_old_data_is_never_served_and_is_repaired() {
    for field in FIELDS {
        on_cluster(3, &[EVERY_BATCH_ROLLS], async |cluster| {
            create(cluster, &[&[1, 2, 3]]).await;
            produce_each(&mut cluster.connect(1).await, ALL, &["a", "b", "c"]).await;
            sleep(3 * A_WHILE).await;
            cluster.flip_bit(1, "t-0", batch(&["a"]).len() + field, 0);
            assert_eq!(read_through(cluster, 3).await, "abc");
            until_standing(cluster, 2, 2, &[1, 2, 3]).await;
            assert_same_bytes(cluster, &[1, 2, 3]);
            eventually("what was kept is replaced", async || (!has_kept_files(cluster, 1)).then_some(())).await;
        });
    }
}

#[test]
fn a_flipped_bit_does_not_spread_to_a_follower_that_copies_a_large_range() {
    on_cluster(6, &[], async |cluster| {
        create(cluster, &[&[4, 5, 6]]).await;
        cluster.stop(6).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["x".repeat(50_000).as_str(); 3]).await;
        sleep(3 * A_WHILE).await;
        cluster.flip_bit(4, "t-0", 75_000, 3);
        cluster.start(6);
        until_standing(cluster, 5, 5, &[4, 5, 6]).await;
        assert_same_bytes(cluster, &[4, 5, 6]);
    });
}

#[test]
fn damage_that_recovery_finds_makes_the_replica_wait_for_a_complete_one() {
    for (field, bit) in FIELDS.map(|field| (field, 0)).into_iter().chain([(12, 6)]) {
        on_cluster(6, &[], async |cluster| {
            create(cluster, &[&[4, 5]]).await;
            produce_each(&mut cluster.connect(4).await, ALL, &["a", "b"]).await;
            cluster.stop(5).await;
            cluster.stop(4).await;
            cluster.flip_bit(4, "t-0", batch(&["a"]).len() + field, bit);
            cluster.start(4);
            sleep(A_WHILE).await;
            cluster.start(5);
            assert_eq!(read_through(cluster, 2).await, "ab", "byte {field}");
            until_standing(cluster, 5, 5, &[4, 5]).await;
            assert_same_bytes(cluster, &[4, 5]);
        });
    }
}

#[test]
fn damage_in_the_tail_that_won_a_comparison_does_not_hold_up_an_intact_replica() {
    on_cluster(6, &PATIENT, async |cluster| {
        create(cluster, &[&[4, 5]]).await;
        produce_each(&mut cluster.connect(4).await, ALL, &["a"]).await;
        cluster.separate(4, 5);
        produce_each(&mut cluster.connect(4).await, 1, &["x", "y"]).await;
        sleep(3 * A_WHILE).await;
        cluster.kill(4).await;
        cluster.kill(5).await;
        [4, 5].into_iter().for_each(|id| cluster.start(id));
        until_decided(cluster, 4, &[4]).await;
        cluster.flip_bit(4, "t-0", batch(&["a"]).len() + 67, 0);
        cluster.heal();
        until_standing(cluster, 5, 5, &[4, 5]).await;
        produce_each(&mut cluster.connect(5).await, ALL, &["b"]).await;
        assert_eq!(read_through(cluster, 2).await, "ab");
        assert_same_bytes(cluster, &[4, 5]);
    });
}

#[test]
fn the_only_copy_is_served_around_its_damage_and_is_never_cut() {
    on_cluster(1, &[EVERY_BATCH_ROLLS], async |cluster| {
        create(cluster, &[&[1]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ALL, &["a", "b", "c"]).await;
        sleep(3 * A_WHILE).await;
        cluster.flip_bit(1, "t-0", batch(&["a"]).len() + 67, 0);
        let damaged = cluster.log_bytes(1, "t-0");
        assert_eq!(fetch(leader, 1).await, Err(ErrorCode::KafkaStorageError));
        sleep(A_WHILE).await;
        assert_eq!([fetch(leader, 0).await.unwrap(), fetch(leader, 2).await.unwrap()], ["a", "c"]);
        assert_eq!(cluster.log_bytes(1, "t-0"), damaged);
    });
}

#[test]
fn an_only_copy_that_recovery_had_to_shorten_leads_only_by_an_unclean_election() {
    on_cluster(1, &[], async |cluster| {
        cluster.accept_losses();
        create(cluster, &[&[1]]).await;
        produce_each(&mut cluster.connect(1).await, ALL, &["a", "b"]).await;
        cluster.stop(1).await;
        cluster.flip_bit(1, "t-0", batch(&["a"]).len() + 67, 0);
        cluster.start(1);
        sleep(A_WHILE).await;
        assert!(partition(cluster).describe_wait().contains("unclean election") && has_kept_files(cluster, 1));
        cluster.client().elect_leaders(Election::Unclean, None).await.unwrap().remove(0).outcome.unwrap();
        assert_eq!(fetch(&mut cluster.connect(1).await, 0).await.unwrap(), "a");
    });
}
