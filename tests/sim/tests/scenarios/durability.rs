//! Which records survive a power cut, under each flush and write caching setting.

use std::path::Path;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::OpenMode;
use floodmark_sim::{Cluster, eventually, simulate};
use kafka_protocol::messages::ProduceRequest;
use tokio::time::sleep;

use crate::groups::{commit_offset, committed_offset, find_coordinator};
use crate::helpers::*;
use crate::{WRITE_CACHING, on_cluster, with_and_without_bug};

/// Waits until the metadata marks the partition as durable, which means that it flushes before it acknowledges.
async fn wait_until_marked_durable(cluster: &Cluster) {
    eventually("the partition is marked durable", async || partition_state(cluster).is_durable.then_some(())).await;
}

/// Cuts the power of every node at the same instant. They are paused first, so that none reacts to another's death.
async fn cut_all_power(cluster: &mut Cluster) {
    for id in cluster.ids().into_iter().filter(|&id| cluster.is_running(id)) {
        cluster.pause(id);
    }
    for id in cluster.ids() {
        cluster.cut_power(id).await;
    }
}

/// Starts these nodes, waits until they are all in the ISR, and returns the record values that the leader serves.
async fn restart_and_read(cluster: &mut Cluster, ids: &[i32]) -> String {
    cluster.start_each(ids.iter().copied());
    let client = cluster.client_via(&ids[..1]);
    let has_all_in_isr = |partition: &floodmark_client::PartitionInfo| partition.in_sync_replicas.len() == ids.len();
    let leader = eventually("the restarted nodes are in the ISR", async || {
        client.fetch_topic_metadata("t").await.ok()?.partitions.remove(&0).filter(has_all_in_isr)?.leader
    })
    .await;
    fetch(&mut cluster.connect(leader.0).await, 0).await.unwrap()
}

/// Writes "a", "b" and "c" with `acks`, and cuts all power `delay` later. Does that with 20 seeds, and returns how many
/// of the runs lose a record.
fn count_runs_with_loss(size: i32, settings: &[(&str, &str)], acks: i16, delay: Duration) -> usize {
    let loses_records = |&seed: &u64| {
        let run = async |world| {
            let cluster = &mut Cluster::started(&world, size, settings).await;
            cluster.allow_data_loss();
            create_topic(cluster, &[&cluster.ids()]).await;
            if settings.contains(&WRITE_CACHING) && !settings.contains(&("log.flush.interval.messages", "1")) {
                wait_for_write_caching(cluster).await;
            }
            produce_each(&mut cluster.connect(1).await, acks, &["a", "b", "c"]).await;
            sleep(delay).await;
            cut_all_power(cluster).await;
            restart_and_read(cluster, &cluster.ids()).await != "abc"
        };
        simulate(seed, run).0
    };
    (0..20).filter(loses_records).count()
}

#[test]
fn a_power_cut_everywhere_loses_no_acknowledged_record_unless_write_caching_is_on() {
    assert_eq!(count_runs_with_loss(3, &[], ACKS_ALL, Duration::ZERO), 0);
    assert_eq!(count_runs_with_loss(1, &[], ACKS_ALL, Duration::ZERO), 0);
    assert!(count_runs_with_loss(3, &[WRITE_CACHING], ACKS_ALL, Duration::ZERO) > 0);
}

#[test]
fn the_flush_settings_only_add_flushes() {
    let rare_flushes = [("log.flush.interval.messages", "10000"), ("log.flush.interval.ms", "60000")];
    assert_eq!(count_runs_with_loss(1, &rare_flushes, ACKS_ALL, Duration::ZERO), 0);
    assert_eq!(
        count_runs_with_loss(3, &[WRITE_CACHING, ("log.flush.interval.messages", "1")], ACKS_ALL, Duration::ZERO),
        0
    );
}

#[test]
fn acks_1_waits_for_the_leaders_flush_whenever_flush_messages_calls_for_one() {
    let losses_with_flush_every =
        |count| count_runs_with_loss(1, &[WRITE_CACHING, ("log.flush.interval.messages", count)], 1, Duration::ZERO);
    assert_eq!([losses_with_flush_every("1"), losses_with_flush_every("3")], [0, 0]);
    assert!(losses_with_flush_every("4") > 0);
}

#[test]
fn acks_1_does_not_wait_for_a_flush_and_its_records_are_visible_only_after_one() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let leader = &mut cluster.connect(1).await;
        cluster.stall_disk(1);
        produce_each(leader, 1, &["a"]).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "");
        cluster.heal();
        eventually("the record is visible", async || fetch(leader, 0).await.ok().filter(|values| values == "a")).await;
    });
}

#[test]
fn with_write_caching_the_unflushed_window_is_bounded_by_default_and_by_flush_ms() {
    let short_delay = Duration::from_millis(150);
    assert!(count_runs_with_loss(1, &[WRITE_CACHING], ACKS_ALL, short_delay) > 0);
    assert_eq!(count_runs_with_loss(1, &[WRITE_CACHING], ACKS_ALL, Duration::from_millis(5100)), 0);
    assert_eq!(count_runs_with_loss(1, &[WRITE_CACHING, ("log.flush.interval.ms", "100")], ACKS_ALL, short_delay), 0);
}

#[test]
fn nothing_is_acknowledged_or_visible_before_the_whole_isr_has_flushed_it() {
    with_and_without_bug(Bug::CommitsBeforeFlush, "a high watermark moved too soon", 3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        wait_until_marked_durable(cluster).await;
        cluster.stall_disk(3);
        let leader = &mut cluster.connect(1).await;
        assert!(try_produce(leader, batch(&["x"])).await.is_err());
        assert_eq!(replica_offsets(cluster).await, vec![(1, 0); 3]);
        assert_eq!(fetch(leader, 0).await.unwrap(), "");
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 2]).await;
        assert_eq!(fetch(leader, 0).await.unwrap(), "x");
    });
}

#[test]
fn writes_that_arrive_together_share_an_fsync() {
    on_cluster(3, &[], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let mut leader = cluster.connect(1).await;
        produce_each(&mut leader, ACKS_ALL, &["a"]).await;
        wait_until_marked_durable(cluster).await;
        let before = [1, 2, 3].map(|id| cluster.device(id).fsync_count);
        let mut correlation_ids = Vec::new();
        for _ in 0..200 {
            correlation_ids.push(leader.send(&produce_request(ACKS_ALL, batch(&["x"])), 9).await.unwrap());
        }
        for correlation_id in correlation_ids {
            produced_offset(&leader.receive::<ProduceRequest>(9, correlation_id).await.unwrap()).unwrap();
        }
        let fsyncs = [1, 2, 3].map(|id| cluster.device(id).fsync_count - before[id as usize - 1]);
        assert!(fsyncs.iter().all(|count| (1..50).contains(count)), "{fsyncs:?}");
    });
}

#[test]
fn a_killed_replica_flushes_its_page_cache_before_it_rejoins_the_isr_of_a_durable_partition() {
    on_cluster(3, &[WRITE_CACHING], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        wait_for_write_caching(cluster).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        cluster.kill(3).await;
        set_topic_setting(cluster, "write.caching", "false").await;
        wait_until_marked_durable(cluster).await;
        cluster.start(3);
        wait_for_controller_decision(cluster, 1, &[1, 2, 3]).await;
        cut_all_power(cluster).await;
        assert!(!cluster.log_bytes(3, "t-0").is_empty());
        assert_identical_logs(cluster, &[1, 2, 3]);
    });
}

#[test]
fn a_durable_partition_does_not_wait_for_a_node_that_never_returns() {
    for absent in 1..=3 {
        on_cluster(3, &[], async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a", "b"]).await;
            wait_until_marked_durable(cluster).await;
            cut_all_power(cluster).await;
            let present: Vec<_> = (1..=3).filter(|&id| id != absent).collect();
            assert_eq!(restart_and_read(cluster, &present).await, "ab");
            assert_eq!(partition_state(cluster).lossy_epoch, None);
        });
    }
}

#[test]
fn a_durable_replica_that_recovery_has_truncated_is_not_assumed_to_be_complete() {
    on_cluster(6, &[], async |cluster| {
        create_topic(cluster, &[&[4, 5]]).await;
        produce_each(&mut cluster.connect(4).await, ACKS_ALL, &["a", "b"]).await;
        wait_until_marked_durable(cluster).await;
        wait_until_wal_is_empty(cluster, 4).await;
        cluster.cut_power(4).await;
        cluster.cut_power(5).await;
        let segment = cluster.disk(4).open(Path::new(FIRST_SEGMENT), OpenMode::Existing).unwrap();
        segment.truncate(segment.size().unwrap() - 1).unwrap();
        cluster.start(4);
        sleep(10 * SETTLE_TIME).await;
        assert_eq!(partition_state(cluster).leader, None);
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[4, 5]).await;
    });
}

#[test]
fn committed_offsets_are_flushed_by_default_and_whenever_any_topic_is_durable() {
    for seed in 0..16 {
        simulate(seed, async |world| {
            let is_cluster_caching = seed % 2 == 0;
            let settings = if is_cluster_caching { &[WRITE_CACHING][..] } else { &[] };
            let cluster = &mut Cluster::started(&world, 1, settings).await;
            create_topic(cluster, &[&[1]]).await;
            find_coordinator(cluster, 1).await;
            set_topic_setting(cluster, "write.caching", if is_cluster_caching { "false" } else { "true" }).await;
            eventually("the coordinator has loaded", async || commit_offset(cluster, 1, 10).await.ok()).await;
            cut_all_power(cluster).await;
            restart_and_read(cluster, &[1]).await;
            assert_eq!(
                eventually("the coordinator has loaded", async || committed_offset(cluster, 1).await.ok()).await,
                10
            );
        });
    }
}

#[test]
fn recovery_reads_only_what_was_written_since_the_last_checkpoint() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let leader = &mut cluster.connect(1).await;
        let large = "x".repeat(100_000);
        produce_each(leader, ACKS_ALL, &[large.as_str(); 100]).await;
        sleep(3 * SETTLE_TIME).await;
        produce_each(leader, ACKS_ALL, &[&large]).await;
        cluster.kill(1).await;
        cluster.device(1).bytes_read = 0;
        cluster.start(1);
        wait_for_leader_and_isr(cluster, 1, 1, &[1]).await;
        assert!(
            (100_000..1_000_000).contains(&cluster.device(1).bytes_read),
            "recovery should read only the end of the 10 MB log"
        );
    });
}

#[test]
fn followers_that_have_flushed_before_they_are_asked_to_stay_in_sync() {
    on_cluster(3, &[WRITE_CACHING], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        produce_each(&mut cluster.connect(1).await, ACKS_ALL, &["a"]).await;
        sleep(4 * SETTLE_TIME).await;
        set_topic_setting(cluster, "write.caching", "false").await;
        wait_until_marked_durable(cluster).await;
        sleep(2 * SETTLE_TIME).await;
        assert!(!cluster.world.log.contains("do not keep up"));
    });
}
