//! Retention, DeleteRecords and compaction across replicas.

use floodmark_bugs::Bug;
use floodmark_client::{
    BrokerConnection, Consumer, ConsumerGap, NewTopic, Producer, ProducerOptions, ProducerRecord, StartAt,
    TopicPartition,
};
use floodmark_sim::{BROKER_PORT, Cluster, eventually};
use floodmark_wire::records::{BatchBuilder, Batches, Codec};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::DeleteRecordsRequest;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use tokio::time::sleep;

use crate::groups::{commit_offset, committed_offset, find_coordinator};
use crate::helpers::*;
use crate::{LONG_SESSIONS, on_cluster, with_and_without_bug};

/// The timestamp with which ListOffsets asks for the earliest offset.
const EARLIEST: i64 = -2;
/// Runs retention and compaction twice a second. Nothing expires by age unless the topic sets `retention.ms`.
const FREQUENT_CLEANUP: [(&str, &str); 4] = [
    ("log.retention.check.interval.ms", "500"),
    ("log.cleaner.backoff.ms", "500"),
    ("auto.leader.rebalance.enable", "false"),
    ("log.retention.ms", "-1"),
];
/// Long enough to roll a segment, flush it, compact it, and tell the other replicas.
const CLEANUP_TIME: std::time::Duration = std::time::Duration::from_secs(15);

/// Sends one DeleteRecords request with a timeout of two seconds, and returns the low watermark.
pub async fn delete_before(connection: &mut BrokerConnection, offset: i64) -> Result<i64, ErrorCode> {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
    let topics = vec![DeleteRecordsTopic::default().with_name(text("t")).with_partitions(partitions)];
    let response =
        connection.call(&DeleteRecordsRequest::default().with_topics(topics).with_timeout_ms(2000), 2).await.unwrap();
    let partition = &response.topics[0].partitions[0];
    ErrorCode::try_from_code(partition.error_code).map_or(Ok(partition.low_watermark), Err)
}

/// Creates `t` on nodes 1 to 3 as a topic that is compacted within seconds, and keeps tombstones for one second.
async fn create_compacted(cluster: &Cluster) {
    create_topic(cluster, &[&[1, 2, 3]]).await;
    for (name, value) in
        [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1000"), ("delete.retention.ms", "1000")]
    {
        set_topic_setting(cluster, name, value).await;
    }
    sleep(SETTLE_TIME).await;
}

/// Writes each of the space-separated `updates` in a batch of its own. An update is `key=value`, or a key alone for a
/// tombstone.
async fn produce_updates(connection: &mut BrokerConnection, updates: &str) {
    for update in updates.split(' ') {
        let (key, value) = update.split_once('=').map_or((update, None), |(key, value)| (key, Some(value.as_bytes())));
        let batch = BatchBuilder::default().push(1, Some(key.as_bytes()), value).finish(Codec::None, None);
        produce(connection, ACKS_ALL, batch.to_bytes()).await.unwrap();
    }
}

/// The records in the segment files of node `id`, in the notation of [`produce_updates`].
fn stored_updates(cluster: &Cluster, id: i32) -> String {
    let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    let records = cluster
        .stored_records(id, "t-0")
        .into_iter()
        .map(|(_, _, key, value)| Vec::from_iter(key.into_iter().chain(value).map(text)).join("="));
    Vec::from_iter(records).join(" ")
}

async fn wait_for_stored_updates(cluster: &Cluster, ids: &[i32], expected: &str) {
    eventually(&format!("nodes {ids:?} hold {expected:?}"), async || {
        ids.iter().all(|&id| stored_updates(cluster, id) == expected).then_some(())
    })
    .await;
}

#[test]
fn a_deletion_is_acknowledged_only_once_no_power_loss_or_election_can_undo_it() {
    on_cluster(3, &LONG_SESSIONS, async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let leader = &mut cluster.connect(1).await;
        produce(leader, ACKS_ALL, batch(&["a", "b", "c"])).await.unwrap();
        cluster.block(1, 2, BROKER_PORT);
        assert_eq!(delete_before(leader, 1).await, Err(ErrorCode::RequestTimedOut));
        cluster.heal();
        sleep(10 * SETTLE_TIME).await;
        assert_eq!(delete_before(leader, 2).await, Ok(2));
        for id in 1..=3 {
            cluster.cut_power(id).await;
        }
        cluster.start_each(1..=3);
        cluster.wait_until_all_active().await;
        for id in 1..=3 {
            assert_eq!(fetch(&mut cluster.connect(id).await, 1).await, Err(ErrorCode::OffsetOutOfRange));
        }
    });
}

#[test]
fn retention_does_not_delete_above_the_high_watermark() {
    on_cluster(3, &[FREQUENT_CLEANUP[0], LONG_SESSIONS[0]], async |cluster| {
        create_topic(cluster, &[&[1, 2, 3]]).await;
        let leader = &mut cluster.connect(1).await;
        cluster.block(1, 2, BROKER_PORT);
        produce_each(leader, 1, &["a"]).await;
        set_topic_setting(cluster, "retention.ms", "1").await;
        sleep(2 * SETTLE_TIME).await;
        assert_eq!(stored_updates(cluster, 1), "a");
        cluster.heal();
        wait_for_stored_updates(cluster, &[1, 2, 3], "").await;
        assert_eq!(list_offset(leader, EARLIEST).await, Ok((1, -1)));
    });
}

#[test]
fn a_wrong_clock_on_one_replica_expires_nothing_whether_it_leads_or_follows() {
    const DAY_MS: i64 = 24 * 3600 * 1000;
    for node_with_wrong_clock in [1, 2] {
        on_cluster(3, &FREQUENT_CLEANUP, async |cluster| {
            create_topic(cluster, &[&[1, 2, 3]]).await;
            set_topic_setting(cluster, "retention.ms", &DAY_MS.to_string()).await;
            produce_with_retries(cluster, "t", b"a").await;
            cluster.set_clock_error(node_with_wrong_clock, 30 * DAY_MS);
            sleep(CLEANUP_TIME).await;
            cluster.stop(1).await;
            sleep(CLEANUP_TIME).await;
            assert_eq!([1, 2, 3].map(|id| stored_updates(cluster, id)), ["a"; 3]);

            cluster.set_clock_error(2, 30 * DAY_MS);
            cluster.set_clock_error(3, 30 * DAY_MS);
            wait_for_stored_updates(cluster, &[2, 3], "").await;
        });
    }
}

#[test]
fn a_follower_with_a_full_disk_deletes_expired_segments_without_waiting_for_its_leader() {
    on_cluster(3, &FREQUENT_CLEANUP, async |cluster| {
        cluster.stop(2).await;
        cluster.set_property(2, "log.retention.bytes", "700000");
        cluster.start(2);
        cluster.wait_until_all_active().await;
        create_topic(cluster, &[&[1, 2, 3]]).await;
        set_topic_setting(cluster, "segment.bytes", "1048576").await;
        let leader = &mut cluster.connect(1).await;
        let large = "x".repeat(700_000);
        produce_each(leader, ACKS_ALL, &[large.as_str(); 4]).await;
        sleep(CLEANUP_TIME).await;
        assert_eq!(cluster.stored_records(2, "t-0").len(), 4);

        cluster.device(2).free_bytes = Some(0);
        produce_each(leader, 1, &[&large]).await;
        eventually("the follower has deleted a segment", async || {
            (cluster.stored_records(2, "t-0").len() < 4).then_some(())
        })
        .await;
        assert_eq!(cluster.stored_records(1, "t-0").len(), 5);
    });
}

#[test]
fn a_follower_behind_the_log_start_offset_restarts_its_log_with_the_leaders_producer_state() {
    on_cluster(3, &FREQUENT_CLEANUP, async |cluster| {
        create_topic(cluster, &[&[1, 3, 2]]).await;
        cluster.stop(3).await;
        let leader = &mut cluster.connect(1).await;
        let retried = sequenced_batch(&["b"], Some((0, 0)));
        produce_each(leader, ACKS_ALL, &["a"]).await;
        assert_eq!(produce(leader, ACKS_ALL, retried.clone()).await, Ok(1));
        set_topic_setting(cluster, "retention.ms", "1").await;
        wait_for_stored_updates(cluster, &[1, 2], "").await;
        cluster.start(3);
        wait_for_leader_and_isr(cluster, 1, 1, &[1, 3, 2]).await;
        for id in [3, 2, 1] {
            cluster.kill(id).await;
        }
        cluster.start_each([3, 2]);
        wait_for_leader_and_isr(cluster, 3, 3, &[3, 2]).await;
        let leader = &mut cluster.connect(3).await;
        assert_eq!(produce(leader, ACKS_ALL, retried).await, Ok(1));
        assert_eq!(produce(leader, ACKS_ALL, batch(&["c"])).await, Ok(2));
    });
}

#[test]
fn retention_frees_space_on_a_full_disk() {
    on_cluster(1, &FREQUENT_CLEANUP, async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        set_topic_setting(cluster, "segment.bytes", "1048576").await;
        let leader = &mut cluster.connect(1).await;
        let large = "x".repeat(700_000);
        produce_each(leader, ACKS_ALL, &[large.as_str(); 4]).await;
        sleep(CLEANUP_TIME).await;
        cluster.device(1).free_bytes = Some(0);
        assert_eq!(produce(leader, ACKS_ALL, batch(&[&large])).await, Err(ErrorCode::KafkaStorageError));
        set_topic_setting(cluster, "retention.bytes", "700000").await;
        assert_eq!(
            eventually("there is free space", async || produce(leader, ACKS_ALL, batch(&[&large])).await.ok()).await,
            4
        );
    });
}

#[test]
fn our_consumer_reports_the_gap_and_goes_on_from_the_start_when_deletion_overtakes_it() {
    on_cluster(1, &[], async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ACKS_ALL, &["a", "b", "c"]).await;
        let mut consumer = Consumer::new(cluster.client(), "t", None, StartAt::Earliest).await.unwrap();
        delete_before(leader, 2).await.unwrap();
        assert_eq!(consumer.poll().await.unwrap(), []);
        assert_eq!(
            consumer.take_gaps(),
            [ConsumerGap::Deleted { topic_partition: TopicPartition::new("t", 0), offsets: 0..2 }]
        );
        assert_eq!(consumer.poll().await.unwrap()[0].offset, 2);
    });
}

#[test]
fn a_tombstone_stays_until_a_replica_that_is_down_has_compacted_it() {
    with_and_without_bug(Bug::RemovesTombstonesByTimer, "is back", 3, &FREQUENT_CLEANUP, async |cluster| {
        create_compacted(cluster).await;
        let leader = &mut cluster.connect(1).await;
        produce_updates(leader, "k=v").await;
        cluster.stop(3).await;
        produce_updates(leader, "k a=1").await;
        sleep(4 * CLEANUP_TIME).await;
        cluster.start(3);
        sleep(4 * CLEANUP_TIME).await;
        assert_eq!(stored_updates(cluster, 3), "a=1", "the deleted key is back");
        wait_for_stored_updates(cluster, &[1, 2], "a=1").await;
    });
}

#[test]
fn a_follower_resumes_inside_what_its_leader_has_compacted_away() {
    on_cluster(3, &FREQUENT_CLEANUP, async |cluster| {
        create_compacted(cluster).await;
        let leader = &mut cluster.connect(1).await;
        produce_updates(leader, "a=1 a=2").await;
        cluster.stop(3).await;
        produce_updates(leader, "a=3 a=4 b=1 a=5").await;
        wait_for_stored_updates(cluster, &[1, 2], "b=1 a=5").await;
        cluster.start(3);
        wait_for_stored_updates(cluster, &[3], "b=1 a=5").await;
        for id in 1..=3 {
            let mut response = cluster.connect(id).await.call(&fetch_request(&[(0, 0)]), 12).await.unwrap();
            let batches = Batches(response.responses.remove(0).partitions.remove(0).records.unwrap());
            assert_eq!(
                batches.map(|batch| batch.unwrap().header().base_offset.0).next(),
                Some(4),
                "an empty batch was sent to the consumer"
            );
        }
    });
}

#[test]
fn compaction_does_not_remove_a_record_in_favour_of_an_uncommitted_one() {
    on_cluster(3, &[FREQUENT_CLEANUP[1], LONG_SESSIONS[0], ("replica.lag.time.max.ms", "60000")], async |cluster| {
        create_compacted(cluster).await;
        let leader = &mut cluster.connect(1).await;
        produce_updates(leader, "k=1").await;
        for follower in 2..=3 {
            cluster.block(1, follower, BROKER_PORT);
        }
        let batch = BatchBuilder::default().push(1, Some(b"k"), Some(b"2")).finish(Codec::None, None);
        produce(leader, 1, batch.to_bytes()).await.unwrap();
        sleep(CLEANUP_TIME).await;
        assert_eq!(stored_updates(cluster, 1), "k=1 k=2");
    });
}

#[test]
fn a_replica_refetches_its_whole_log_if_an_unclean_election_lost_the_records_that_justified_a_compaction() {
    on_cluster(5, &[FREQUENT_CLEANUP[1], FREQUENT_CLEANUP[2], ("min.insync.replicas", "1")], async |cluster| {
        cluster.ignore_violations();
        create_topic(cluster, &[&[4, 5]]).await;
        for (name, value) in [
            ("cleanup.policy", "compact"),
            ("max.compaction.lag.ms", "1000"),
            ("unclean.leader.election.enable", "true"),
        ] {
            set_topic_setting(cluster, name, value).await;
        }
        let leader = &mut cluster.connect(4).await;
        produce_updates(leader, "k=1").await;
        cluster.stop(5).await;
        produce_updates(leader, "k=2").await;
        wait_for_stored_updates(cluster, &[4], "k=2").await;
        cluster.kill(4).await;
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[5]).await;
        cluster.start(4);
        wait_for_stored_updates(cluster, &[4, 5], "k=1").await;
    });
}

#[test]
fn a_power_loss_at_any_step_of_a_compaction_loses_no_key() {
    for changes in 0..45 {
        on_cluster(1, &[("log.cleaner.backoff.ms", "20000")], async |cluster| {
            create_topic(cluster, &[&[1]]).await;
            let leader = &mut cluster.connect(1).await;
            set_topic_setting(cluster, "segment.index.bytes", "4").await;
            produce_updates(leader, "a=1 b=1 a=2 c=1 b=2 last=1").await;
            sleep(CLEANUP_TIME).await;
            set_topic_setting(cluster, "cleanup.policy", "compact").await;
            cluster.kill_after_disk_changes(1, changes, CLEANUP_TIME).await;
            cluster.cut_power(1).await;
            cluster.start(1);
            wait_for_stored_updates(cluster, &[1], "a=2 c=1 b=2 last=1").await;
            wait_for_leader_and_isr(cluster, 1, 1, &[1]).await;
            assert_eq!(fetch(&mut cluster.connect(1).await, 0).await.unwrap(), "212");
        });
    }
}

#[test]
fn the_offsets_topic_is_compacted_and_an_idle_groups_offsets_expire() {
    let settings =
        [("log.roll.ms", "100"), ("offsets.retention.minutes", "2"), ("offsets.retention.check.interval.ms", "5000")];
    on_cluster(1, &settings, async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        find_coordinator(cluster, 1).await;
        for offset in 0..100 {
            commit_offset(cluster, 1, offset).await.unwrap();
            sleep(SETTLE_TIME / 10).await;
        }
        sleep(2 * CLEANUP_TIME).await;
        let record_count = |index| cluster.stored_records(1, &format!("__consumer_offsets-{index}")).len();
        assert!((0..3).map(record_count).sum::<usize>() < 5);
        for (expected, wait) in [(99, 8 * CLEANUP_TIME), (-1, SETTLE_TIME)] {
            cluster.stop(1).await;
            cluster.start(1);
            cluster.wait_until_all_active().await;
            assert_eq!(
                eventually("the coordinator has loaded", async || committed_offset(cluster, 1).await.ok()).await,
                expected
            );
            sleep(wait).await;
        }
    });
}

#[test]
fn retention_still_deletes_from_a_damaged_sole_replica() {
    on_cluster(1, &FREQUENT_CLEANUP, async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let leader = &mut cluster.connect(1).await;
        produce_each(leader, ACKS_ALL, &["a"]).await;
        sleep(CLEANUP_TIME).await;
        cluster.flip_bit(1, "t-0", 66, 0);
        assert_eq!(fetch(leader, 0).await, Err(ErrorCode::KafkaStorageError));
        // Version 5 of Fetch has no error code for a storage error.
        let old_version_response = fetched_values(&leader.call(&fetch_request(&[(0, 0)]), 5).await.unwrap());
        assert_eq!(old_version_response, [(0, Err(ErrorCode::NotLeaderOrFollower))]);
        set_topic_setting(cluster, "retention.ms", "1").await;
        eventually("the damaged segment is deleted", async || cluster.log_bytes(1, "t-0").is_empty().then_some(()))
            .await;
    });
}

fn slow_compaction() -> Vec<(&'static str, &'static str)> {
    [&FREQUENT_CLEANUP[..], &[("log.cleaner.io.max.bytes.per.second", "500")]].concat()
}

/// Creates `t` with 100 updates of one key, which it returns, and turns compaction on. With [`slow_compaction`],
/// reading those 7,200 bytes for their keys takes over 14 seconds, and rewriting them takes as long again.
async fn start_slow_compaction(cluster: &Cluster) -> String {
    create_topic(cluster, &[&[1, 2, 3]]).await;
    let updates = Vec::from_iter((100..200).map(|value| format!("k={value}"))).join(" ");
    produce_updates(&mut cluster.connect(1).await, &updates).await;
    set_topic_setting(cluster, "max.compaction.lag.ms", "1000").await;
    set_topic_setting(cluster, "cleanup.policy", "compact").await;
    let is_rolled_and_flushed =
        async || cluster.disk(1).list("/data/t-0".as_ref()).unwrap().contains(&"manifest".into()).then_some(());
    eventually("the segment can be compacted", is_rolled_and_flushed).await;
    updates
}

#[test]
fn compaction_keeps_to_its_rate_limit_and_survives_a_crash_between_its_steps() {
    on_cluster(3, &slow_compaction(), async |cluster| {
        start_slow_compaction(cluster).await;
        let has_draft =
            || cluster.disk(2).list("/data/t-0".as_ref()).unwrap().iter().any(|name| name.ends_with(".cleaned"));
        let began = tokio::time::Instant::now();
        eventually("node 2 is rewriting the segment", async || has_draft().then_some(())).await;
        assert!(began.elapsed().as_secs() >= 10, "the keys were read in {:?}", began.elapsed());

        cluster.kill(2).await;
        cluster.start(2);
        sleep(CLEANUP_TIME).await;
        wait_for_stored_updates(cluster, &[1, 2, 3], "k=199").await;
    });
}

#[test]
fn turning_compaction_off_stops_a_pass_that_is_under_way() {
    on_cluster(3, &slow_compaction(), async |cluster| {
        let updates = start_slow_compaction(cluster).await;
        sleep(SETTLE_TIME).await;
        set_topic_setting(cluster, "cleanup.policy", "delete").await;
        sleep(4 * CLEANUP_TIME).await;
        assert_eq!(stored_updates(cluster, 1), updates);
    });
}

#[test]
fn a_small_log_is_compacted_while_a_long_pass_is_under_way() {
    on_cluster(3, &slow_compaction(), async |cluster| {
        let updates = start_slow_compaction(cluster).await;
        sleep(SETTLE_TIME).await;
        let settings = [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1")];
        let settings = settings.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let topic = NewTopic { name: "small".to_owned(), settings, ..NewTopic::default() };
        cluster.client().create_topic(&topic).await.unwrap();
        let mut producer = Producer::new(cluster.client(), "small", ProducerOptions::default()).await.unwrap();
        for value in [b"old", b"new"] {
            producer.push(ProducerRecord { key: Some(b"k"), value: Some(value), ..ProducerRecord::default() });
        }
        producer.flush().await.unwrap();

        let is_compacted = async || (cluster.stored_records(1, "small-0").len() == 1).then_some(());
        eventually("the small log is compacted", is_compacted).await;
        assert_eq!(stored_updates(cluster, 1), updates);
    });
}
