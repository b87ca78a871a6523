//! Share groups through failovers, retention and resets, and their dead letters.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_client::{ConfigResource, NewTopic, Producer, ProducerOptions, ProducerRecord, TopicPartition};
use floodmark_sim::{Acknowledge, Cluster, ShareConsumer, ShareGroup, eventually};
use floodmark_wire::{ErrorCode, NodeId};
use tokio::time::{Instant, sleep, timeout};

use crate::helpers::*;
use crate::{EVERY_BATCH_ROLLS, LONG_SESSIONS, on_cluster, with_and_without_bug};

/// The offset and the delivery count of each record that one fetch gets.
async fn take(consumer: &mut ShareConsumer, max_records: i32) -> Vec<(i64, i16)> {
    let fetched = consumer.fetch(&BTreeMap::new(), max_records).await.unwrap();
    fetched.records.iter().map(|record| (record.position.1, record.delivery_count)).collect()
}

async fn acknowledge(consumer: &mut ShareConsumer, offsets: &[i64], kind: Acknowledge) -> Option<ErrorCode> {
    let acknowledgements = offsets.iter().map(|&offset| ((0, offset), kind)).collect();
    consumer.fetch(&acknowledgements, 0).await.unwrap().acknowledge_errors.remove(&0)
}

/// Creates `t` on these replicas with one batch of `count` records, and a group at its beginning.
async fn group_with_records(
    cluster: &Cluster,
    replicas: &[i32],
    count: usize,
    settings: &[(&str, &str)],
) -> ShareGroup {
    create_topic(cluster, &[replicas]).await;
    produce(&mut cluster.connect(replicas[0]).await, ACKS_ALL, batch(&vec!["job"; count])).await.unwrap();
    ShareGroup::create(cluster, "g", "t", settings).await
}

/// Creates the offsets topic on nodes 1 to 3, apart from the nodes that lead `t`.
async fn keep_coordinator_on_voters(cluster: &Cluster) {
    let assignment = vec![[1, 2, 3].map(NodeId).into()];
    let topic = NewTopic { name: "__consumer_offsets".to_owned(), assignment, ..NewTopic::default() };
    cluster.client().create_topic(&topic).await.unwrap();
}

#[test]
fn a_new_leader_delivers_what_was_in_flight_or_released_and_nothing_that_was_accepted() {
    on_cluster(3, &[], async |cluster| {
        let group = group_with_records(cluster, &[1, 2, 3], 5, &[]).await;
        let mut first = group.connect(1, "first").await.unwrap();
        assert_eq!(take(&mut first, 4).await, [(0, 1), (1, 1), (2, 1), (3, 1)]);
        assert_eq!(acknowledge(&mut first, &[1, 3], Acknowledge::Accept).await, None);
        assert_eq!(acknowledge(&mut first, &[2], Acknowledge::Release).await, None);
        for id in cluster.ids() {
            cluster.cut_power(id).await;
        }
        cluster.start_each(1..=3);
        cluster.wait_until_all_active().await;
        let all_known = async || Some(group.offsets_and_lags().await).filter(|found| found[0].1 >= 0);
        assert_eq!(eventually("the lag is known", all_known).await, [(0, 3)]);

        let partition = TopicPartition { topic: "t".to_owned(), partition: 0 };
        cluster.client().alter_reassignments(&[(partition, Some(vec![NodeId(3)]))]).await.unwrap();
        wait_for_leader_and_isr(cluster, 3, 3, &[3]).await;
        let mut second = group.connect(3, "second").await.unwrap();
        assert_eq!(take(&mut second, 9).await, [(0, 1), (2, 2), (4, 1)]);
    });
}

#[test]
fn a_deposed_leader_does_not_deliver_what_its_successor_has_had_accepted() {
    let bug = Bug::DeliversWithoutLeadershipCheck;
    with_and_without_bug(bug, "the deposed leader has delivered", 6, &LONG_SESSIONS, async |cluster| {
        keep_coordinator_on_voters(cluster).await;
        let group = group_with_records(cluster, &[4, 5, 6], 2, &[]).await;
        let mut stale = group.connect(4, "stale").await.unwrap();
        assert_eq!(take(&mut stale, 1).await, [(0, 1)]);
        cluster.isolate(4);
        let partition = TopicPartition { topic: "t".to_owned(), partition: 0 };
        let others = cluster.client_via(&[5]);
        others.alter_reassignments(&[(partition, Some(vec![NodeId(5), NodeId(6)]))]).await.unwrap();
        wait_for_leader_and_isr(cluster, 5, 5, &[5, 6]).await;
        let mut fresh = group.connect(5, "fresh").await.unwrap();
        assert_eq!(take(&mut fresh, 9).await, [(0, 1), (1, 1)]);
        assert_eq!(acknowledge(&mut fresh, &[0, 1], Acknowledge::Accept).await, None);

        let late = stale.fetch(&BTreeMap::new(), 9).await.unwrap_or_default();
        assert_eq!(late.records, [], "the deposed leader has delivered");
    });
}

#[test]
fn records_that_replace_those_lost_in_an_unclean_election_are_delivered() {
    let settings = [("unclean.leader.election.enable", "true"), ("min.insync.replicas", "1")];
    on_cluster(5, &settings, async |cluster| {
        cluster.allow_data_loss();
        let group = group_with_records(cluster, &[4, 5], 1, &[]).await;
        cluster.stop(5).await;
        produce(&mut cluster.connect(4).await, ACKS_ALL, batch(&["lost", "lost"])).await.unwrap();
        let mut first = group.connect(4, "first").await.unwrap();
        assert_eq!(take(&mut first, 9).await.len(), 3);
        assert_eq!(acknowledge(&mut first, &[0, 1, 2], Acknowledge::Accept).await, None);
        cluster.kill(4).await;
        cluster.start(5);
        wait_for_leader_and_isr(cluster, 5, 5, &[5]).await;
        produce(&mut cluster.connect(5).await, ACKS_ALL, batch(&["new", "new", "new"])).await.unwrap();

        assert_eq!(take(&mut group.connect(5, "second").await.unwrap(), 9).await, [(1, 1), (2, 1), (3, 1)]);
    });
}

#[test]
fn a_reset_reaches_a_session_that_has_stayed_open() {
    on_cluster(3, &[], async |cluster| {
        let group = group_with_records(cluster, &[1, 2, 3], 3, &[]).await;
        let mut consumer = group.connect(1, "member").await.unwrap();
        assert_eq!(take(&mut consumer, 9).await.len(), 3);
        assert_eq!(acknowledge(&mut consumer, &[0, 1, 2], Acknowledge::Accept).await, None);
        group.reset(1).await;
        assert_eq!(take(&mut consumer, 9).await, [(1, 1), (2, 1)]);

        cluster.client().delete_topic("t").await.unwrap();
        eventually("the group has forgotten the topic", async || {
            group.offsets_and_lags().await.is_empty().then_some(())
        })
        .await;
        let errors = consumer.fetch(&BTreeMap::new(), 9).await.unwrap().errors;
        assert_eq!(errors[&0], ErrorCode::UnknownTopicId);
    });
}

#[test]
fn a_queue_skips_what_compaction_and_retention_have_removed() {
    let settings = [EVERY_BATCH_ROLLS, ("log.cleaner.backoff.ms", "500"), ("log.retention.check.interval.ms", "500")];
    on_cluster(1, &[&settings[..], &[("min.insync.replicas", "1")]].concat(), async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let group = ShareGroup::create(cluster, "g", "t", &[("floodmark.share.ordering", "key")]).await;
        let mut write = keyed_writer(cluster).await;
        for key in ["a", "a", "a", "b", "b", "c"] {
            write(key, Some(b"job")).await;
        }
        let mut consumer = group.connect(1, "member").await.unwrap();
        assert_eq!(take(&mut consumer, 9).await, [(0, 1), (3, 1), (5, 1)]);
        set_topic_setting(cluster, "cleanup.policy", "compact").await;
        eventually("the log is compacted", async || (cluster.stored_records(1, "t-0").len() == 3).then_some(())).await;
        assert_eq!(acknowledge(&mut consumer, &[0], Acknowledge::Release).await, None);
        assert_eq!(take(&mut consumer, 9).await, [(2, 1)]);

        set_topic_setting(cluster, "cleanup.policy", "delete").await;
        set_topic_setting(cluster, "retention.ms", "1").await;
        eventually("the log is empty", async || cluster.stored_records(1, "t-0").is_empty().then_some(())).await;
        assert_eq!(acknowledge(&mut consumer, &[2, 3, 5], Acknowledge::Release).await, None);
        assert_eq!(group.offsets_and_lags().await, [(6, 0)]);
    });
}

#[test]
fn the_rest_of_a_cached_batch_is_not_delivered_long_after_its_compaction() {
    let settings = [EVERY_BATCH_ROLLS, ("log.cleaner.backoff.ms", "500"), ("min.insync.replicas", "1")];
    on_cluster(1, &settings, async |cluster| {
        create_topic(cluster, &[&[1]]).await;
        let group = ShareGroup::create(cluster, "g", "t", &[]).await;
        let mut producer = Producer::new(cluster.client(), "t", ProducerOptions::default()).await.unwrap();
        for keys in [&[b"a", b"b"][..], &[b"b"], &[b"c"]] {
            for &key in keys {
                producer.push(ProducerRecord { key: Some(key), value: Some(b"job"), headers: &[] });
            }
            producer.flush().await.unwrap();
        }
        let mut consumer = group.connect(1, "member").await.unwrap();
        assert_eq!(take(&mut consumer, 1).await, [(0, 1)]);
        set_topic_setting(cluster, "cleanup.policy", "compact").await;
        eventually("the log is compacted", async || (cluster.stored_records(1, "t-0").len() == 3).then_some(())).await;
        sleep(Duration::from_secs(6)).await;
        assert_eq!(take(&mut consumer, 9).await, [(2, 1), (3, 1)]);
    });
}

#[test]
fn waiting_fetches_take_turns_and_an_idle_queue_goes_on_where_it_was() {
    on_cluster(1, &[("min.insync.replicas", "1")], async |cluster| {
        let group = group_with_records(cluster, &[1], 1, &[]).await;
        let mut connection = cluster.connect(1).await;
        let work = async |member| {
            let mut consumer = group.connect(1, member).await.unwrap();
            consumer.max_wait_ms = 5000;
            let [(offset, 1)] = take(&mut consumer, 1).await[..] else { panic!("{member} got nothing") };
            assert_eq!(acknowledge(&mut consumer, &[offset], Acknowledge::Accept).await, None);
        };
        let write_later = async {
            sleep(Duration::from_secs(1)).await;
            produce(&mut connection, ACKS_ALL, batch(&["b", "c", "d", "e"])).await.unwrap();
        };
        let began = Instant::now();
        tokio::join!(biased; work("1"), work("2"), work("3"), work("4"), write_later);
        assert!(began.elapsed() < Duration::from_secs(2));

        sleep(Duration::from_secs(200)).await;
        assert_eq!(take(&mut group.connect(1, "late").await.unwrap(), 9).await, [(4, 1)]);
    });
}

#[test]
fn a_consumer_that_dies_in_a_long_poll_releases_its_records_at_once() {
    on_cluster(1, &[("min.insync.replicas", "1")], async |cluster| {
        let group = group_with_records(cluster, &[1], 1, &[]).await;
        let mut dying = group.connect(1, "dying").await.unwrap();
        assert_eq!(take(&mut dying, 9).await, [(0, 1)]);
        dying.max_wait_ms = 5000;
        timeout(Duration::from_millis(100), take(&mut dying, 9)).await.unwrap_err();
        drop(dying);
        assert_eq!(take(&mut group.connect(1, "heir").await.unwrap(), 9).await, [(0, 2)]);
    });
}

#[test]
fn dead_letters_wait_for_their_topic_through_a_failover_and_without_consumers() {
    with_and_without_bug(Bug::DropsFailedDeadLetters, "the dead letter is kept", 3, &[], async |cluster| {
        let settings =
            [("errors.deadletterqueue.topic.name", "dlq.t"), ("errors.deadletterqueue.copy.record.enable", "true")];
        let group = group_with_records(cluster, &[1, 2, 3], 2, &settings).await;
        let mut consumer = group.connect(1, "member").await.unwrap();
        assert_eq!(take(&mut consumer, 9).await.len(), 2);
        assert_eq!(acknowledge(&mut consumer, &[0, 1], Acknowledge::Reject).await, None);
        sleep(SETTLE_TIME).await;
        assert_eq!(group.offsets_and_lags().await, [(0, 2)], "the dead letter is kept");
        wait_for_log_line(cluster, "because the topic does not exist").await;

        cluster.kill(1).await;
        let topic =
            NewTopic { name: "dlq.t".to_owned(), assignment: vec![vec![NodeId(2), NodeId(3)]], ..NewTopic::default() };
        cluster.client().create_topic(&topic).await.unwrap();
        wait_for_log_line(cluster, "does not have errors.deadletterqueue.group.enable=true").await;
        let enable = [("errors.deadletterqueue.group.enable", Some("true")), ("cleanup.policy", Some("compact"))];
        cluster.client().alter_settings(ConfigResource::Topic("dlq.t"), &enable).await.unwrap();
        wait_for_log_line(cluster, "because the topic is compacted").await;
        cluster.client().alter_settings(ConfigResource::Topic("dlq.t"), &[("cleanup.policy", None)]).await.unwrap();
        eventually("the queue has moved on", async || (group.offsets_and_lags().await == [(2, 0)]).then_some(())).await;
        let values = Vec::from_iter(cluster.stored_records(2, "dlq.t-0").into_iter().map(|(.., value)| value.unwrap()));
        assert_eq!(values, [b"job", b"job"]);
    });
}

#[test]
fn a_dead_letter_is_written_once_to_a_topic_that_is_slow_to_commit() {
    on_cluster(4, &[("min.insync.replicas", "1")], async |cluster| {
        keep_coordinator_on_voters(cluster).await;
        let settings = [("errors.deadletterqueue.group.enable".to_owned(), "true".to_owned())].into();
        let topic =
            NewTopic { name: "dlq.t".to_owned(), assignment: vec![vec![NodeId(4)]], settings, ..NewTopic::default() };
        cluster.client().create_topic(&topic).await.unwrap();
        let group = group_with_records(cluster, &[1], 1, &[("errors.deadletterqueue.topic.name", "dlq.t")]).await;
        let mut consumer = group.connect(1, "member").await.unwrap();
        assert_eq!(take(&mut consumer, 9).await.len(), 1);
        cluster.slow_down_disk(4, Duration::from_secs(8));
        assert_eq!(acknowledge(&mut consumer, &[0], Acknowledge::Reject).await, None);
        wait_for_log_line(cluster, "wait to go to").await;
        eventually("the queue has moved on", async || (group.offsets_and_lags().await == [(1, 0)]).then_some(())).await;
        assert_eq!(cluster.stored_records(4, "dlq.t-0").len(), 1);
    });
}

#[test]
fn a_fetch_gets_its_records_as_soon_as_a_slow_coordinator_has_answered() {
    on_cluster(4, &[LONG_SESSIONS[0], ("min.insync.replicas", "1")], async |cluster| {
        keep_coordinator_on_voters(cluster).await;
        let group = group_with_records(cluster, &[4], 1, &[]).await;
        let mut consumer = group.connect(4, "member").await.unwrap();
        consumer.max_wait_ms = 6000;
        for id in 1..=3 {
            cluster.slow_down_disk(id, Duration::from_millis(1500));
        }
        assert_eq!(take(&mut consumer, 9).await, [(0, 1)]);
    });
}

#[test]
fn a_missing_dead_letter_topic_is_created_if_allowed_and_takes_a_record_of_the_largest_size() {
    let largest = batch(&["job"]).len().to_string();
    let settings = [("errors.deadletterqueue.auto.create.topics.enable", "true"), ("min.insync.replicas", "1")];
    on_cluster(1, &settings, async |cluster| {
        let settings =
            [("errors.deadletterqueue.topic.name", "dlq.t"), ("errors.deadletterqueue.copy.record.enable", "true")];
        let group = group_with_records(cluster, &[1], 1, &settings).await;
        let unlimited = [("max.message.bytes", Some("1000000"))];
        cluster.client().alter_settings(ConfigResource::Topic("__consumer_offsets"), &unlimited).await.unwrap();
        cluster
            .client()
            .alter_settings(ConfigResource::Cluster, &[("message.max.bytes", Some(&largest))])
            .await
            .unwrap();
        let mut consumer = group.connect(1, "member").await.unwrap();
        assert_eq!(take(&mut consumer, 9).await.len(), 1);
        assert_eq!(acknowledge(&mut consumer, &[0], Acknowledge::Reject).await, None);
        eventually("the queue has moved on", async || (group.offsets_and_lags().await == [(1, 0)]).then_some(())).await;
        assert_eq!(cluster.stored_records(1, "dlq.t-0").len(), 1);
    });
}
