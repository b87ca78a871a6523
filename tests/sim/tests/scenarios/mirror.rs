//! Mirroring the topic `t` from a source cluster to a target cluster, each on a network of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use floodmark_client::{
    ConfigResource, Consumer, ConsumerRecord, MirroredBatches, Producer, ProducerOptions, ProducerRecord, StartAt,
    TopicPartition,
};
use floodmark_mirror::{
    MISSED_TOMBSTONES_WARNING, Mirror, MirrorEvent, MirrorState, PromotionRefusal, RunOptions, TopicStatus,
    find_topics_with_missed_tombstones, promote_by_force,
};
use floodmark_sim::{Cluster, TransactionProtocol, TransactionalProducer, eventually, simulate};
use floodmark_wire::records::{BatchBuilder, Batches, Codec, TransactionResult};
use floodmark_wire::{ErrorCode, TopicId, text};
use kafka_protocol::messages::AlterConfigsRequest;
use kafka_protocol::messages::alter_configs_request::AlterConfigsResource;
use tokio::time::sleep;

use crate::WRITE_CACHING;
use crate::helpers::*;

const SETTINGS: [(&str, &str); 3] =
    [("log.retention.ms", "-1"), ("log.cleaner.backoff.ms", "500"), ("auto.leader.rebalance.enable", "false")];
const OPTIONS: RunOptions =
    RunOptions { interval: Duration::from_millis(500), fetch_bytes: 1000, replication_factor: None };

/// The two clusters of a scenario.
struct Sites {
    source: Cluster,
    target: Cluster,
    /// Every event that any mirror has reported so far.
    events: Rc<RefCell<Vec<MirrorEvent>>>,
}

/// Runs `scenario` on a new source and a new target cluster of `size` nodes each.
fn on_two_clusters(size: i32, seed: u64, scenario: impl AsyncFnOnce(&mut Sites)) {
    simulate(seed, async |world| {
        let source = Cluster::started(&world, size, &SETTINGS).await;
        let target = Cluster::started(&world, size, &SETTINGS).await;
        scenario(&mut Sites { source, target, events: Rc::default() }).await;
    });
}

impl Sites {
    /// A mirror for the topic `t`, and for the groups `moving` and `moved`.
    fn mirror(&self) -> Mirror {
        let [topics, groups] = ["t", "moving|moved"].map(|pattern| pattern.parse().unwrap());
        Mirror { source: self.source.client(), target: self.target.client(), topics, groups }
    }

    /// Runs one mirror process. Dropping the future kills it.
    fn run_mirror(&self) -> impl Future<Output = ()> + use<> {
        let mirror = self.mirror();
        let events = self.events.clone();
        async move { match mirror.run(OPTIONS, &|event| events.borrow_mut().push(event)).await {} }
    }

    /// Runs a mirror for as long as `work` takes.
    async fn while_mirroring(&mut self, work: impl AsyncFnOnce(&mut Self)) {
        run_with_background(self.run_mirror(), work(self)).await;
    }

    async fn status(&self) -> TopicStatus {
        self.mirror().status().await.unwrap().topics.remove(0)
    }

    async fn wait_until_caught_up(&self) {
        eventually("the copy has caught up", async || self.status().await.has_caught_up().then_some(())).await;
    }

    /// Runs a mirror until the target has caught up, and then kills it.
    async fn catch_up(&mut self) {
        self.while_mirroring(async |sites| sites.wait_until_caught_up().await).await;
    }

    fn has_warned_of_tombstones(&self) -> bool {
        let warns = |event: &MirrorEvent| match event {
            MirrorEvent::Warning { message, .. } => message == MISSED_TOMBSTONES_WARNING,
            _ => false,
        };
        self.events.borrow().iter().any(warns)
    }

    /// Asserts that both clusters have the same offsets and committed records, and returns those records.
    async fn assert_same_content(&self) -> Vec<ConsumerRecord> {
        let original = topic_content(&self.source).await;
        let copy = topic_content(&self.target).await;
        assert_eq!(copy, original);
        original.1
    }

    /// Runs a mirror, and asserts that it stops copying the topic. Its event and the topic's status must both contain
    /// `expected_reason`, promotion must be refused, and the target must not change.
    async fn assert_mirror_stops(&mut self, expected_reason: &str) {
        let before = topic_content(&self.target).await;
        self.while_mirroring(async |_| sleep(5 * SETTLE_TIME).await).await;
        let is_expected_stop = |event: &&MirrorEvent| match event {
            MirrorEvent::Stopped { reason, .. } => reason.contains(expected_reason),
            _ => false,
        };
        assert_eq!(self.events.borrow().iter().filter(is_expected_stop).count(), 1, "{:?}", self.events);
        let status = self.status().await;
        assert!(
            status.state == MirrorState::Stopped && status.reason.as_ref().unwrap().contains(expected_reason),
            "{status:?}"
        );
        assert_eq!(self.mirror().promote().await.unwrap(), Err(PromotionRefusal::Behind(vec![status])));
        assert_eq!(topic_content(&self.target).await, before);
    }
}

/// Runs `work` alongside `background`, which must never end, and drops `background` when `work` is done.
async fn run_with_background<T>(background: impl Future, work: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        _ = background => unreachable!(),
        done = work => done,
    }
}

/// The start offsets and the last stable offsets of the partitions of `t`, and the committed records.
async fn topic_content(cluster: &Cluster) -> ([BTreeMap<i32, i64>; 2], Vec<ConsumerRecord>) {
    let client = cluster.read_committed_client();
    let mut records = Vec::new();
    let mut consumer = Consumer::new(client.clone(), "t", None, StartAt::Earliest).await.unwrap();
    let starts = consumer.positions().clone();
    let ends = client.resolve_offsets("t", &Vec::from_iter(starts.keys().copied()), StartAt::Latest).await.unwrap();
    while *consumer.positions() != ends {
        records.extend(consumer.poll().await.unwrap());
    }
    records.sort_by_key(|record| (record.partition, record.offset));
    ([starts, ends], records)
}

/// Writes each value to partition 0 in a batch of its own.
async fn write(cluster: &Cluster, values: &[&str]) {
    produce_each(&mut cluster.connect(partition_state(cluster).leader.unwrap().0).await, ACKS_ALL, values).await;
}

/// Writes one batch to partition `index`, and ends the transaction with `result`.
async fn transact(producer: &mut TransactionalProducer, index: i32, records: &[&str], result: TransactionResult) {
    producer.write(index, records).await.unwrap();
    producer.end_transaction(result).await.unwrap();
}

async fn delete_before(cluster: &Cluster, offset: i64) {
    let client = cluster.client();
    let partition = client.fetch_topic_metadata("t").await.unwrap().partition_at_leader(0).unwrap();
    client.delete_records(&[(&partition, offset)]).await.unwrap().remove(0).unwrap();
}

fn offsets(records: &[ConsumerRecord]) -> Vec<i64> {
    records.iter().map(|record| record.offset).collect()
}

#[test]
fn only_committed_records_are_copied_and_every_gap_is_kept() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        let producer = &mut TransactionalProducer::new(&sites.source, "p", "t", TransactionProtocol::V2);
        producer.init().await;
        transact(producer, 0, &["a", "b"], TransactionResult::Commit).await;
        transact(producer, 0, &["aborted"], TransactionResult::Abort).await;
        producer.write(0, &["c"]).await.unwrap();
        write(&sites.source, &["d"]).await;
        sites.while_mirroring(async |_| sleep(SETTLE_TIME).await).await;
        assert_eq!(offsets(&sites.assert_same_content().await), vec![0, 1]);
        assert_eq!(sites.status().await.lag, 2);

        producer.end_transaction(TransactionResult::Commit).await.unwrap();
        transact(producer, 0, &["aborted"], TransactionResult::Abort).await;
        sleep(SETTLE_TIME).await;
        sites.catch_up().await;
        assert_eq!(offsets(&sites.assert_same_content().await), [0, 1, 5, 6]);
        let mut stored = Batches(sites.target.log_bytes(1, "t-0").into()).map(|batch| *batch.unwrap().header());
        assert!(stored.all(|header| header.producer.is_none() && !header.is_transactional() && !header.is_control()));
    });
}

#[test]
fn a_gap_between_records_is_not_sent_to_clients_even_after_a_restart() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        let producer = &mut TransactionalProducer::new(&sites.source, "p", "t", TransactionProtocol::V1);
        producer.init().await;
        transact(producer, 0, &["aborted"], TransactionResult::Abort).await;
        sleep(SETTLE_TIME).await;
        write(&sites.source, &["a"]).await;
        sites.catch_up().await;
        for is_clean in [false, true, false] {
            let mut response = sites.target.connect(1).await.call(&fetch_request(&[(0, 0)]), 12).await.unwrap();
            let records = response.responses.remove(0).partitions.remove(0).records.unwrap();
            assert_eq!(Vec::from_iter(Batches(records).map(|batch| batch.unwrap().header().record_count)), [1]);
            if is_clean {
                sites.target.stop(1).await
            } else {
                sites.target.kill(1).await
            }
            sites.target.start(1);
            eventually("the restarted target serves the record", async || {
                read_all(&sites.target).await.eq("a").then_some(())
            })
            .await;
        }
    });
}

#[test]
fn the_mirror_follows_new_partitions_settings_deletions_and_compaction() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        write(&sites.source, &["a", "b", "c"]).await;
        delete_before(&sites.source, 1).await;
        let producer = &mut TransactionalProducer::new(&sites.source, "p", "t", TransactionProtocol::V2);
        let changes = async |sites: &mut Sites| {
            sites.wait_until_caught_up().await;
            assert_eq!(offsets(&sites.assert_same_content().await), [1, 2]);
            delete_before(&sites.source, 3).await;
            sites.source.client().create_partitions("t", 2).await.unwrap();
            sites.wait_until_caught_up().await;
            assert_eq!(sites.assert_same_content().await, []);
        };
        sites.while_mirroring(changes).await;

        set_topic_setting(&sites.source, "cleanup.policy", "compact").await;
        set_topic_setting(&sites.source, "max.compaction.lag.ms", "1000").await;
        producer.init().await;
        for records in [&["k=1", "l=1"][..], &["k=2"], &["k=3", "m=1", "m=2"]] {
            transact(producer, 1, records, TransactionResult::Commit).await;
        }
        eventually("the source is compacted", async || (topic_content(&sites.source).await.1.len() == 3).then_some(()))
            .await;
        sites.catch_up().await;
        assert_eq!(offsets(&sites.assert_same_content().await), [1, 5, 7]);
        let settings = sites.target.client().describe_settings(ConfigResource::Topic("t")).await.unwrap();
        assert!(
            settings
                .iter()
                .any(|setting| setting.name == "cleanup.policy" && setting.value.as_deref() == Some("compact"))
        );
    });
}

#[test]
fn the_mirror_warns_of_records_that_were_deleted_before_they_were_copied() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        write(&sites.source, &["a"]).await;
        delete_before(&sites.source, 1).await;
        sites.catch_up().await;
        assert!(!sites.events.borrow().iter().any(|event| matches!(event, MirrorEvent::Warning { .. })));
        write(&sites.source, &["b", "c", "d"]).await;
        delete_before(&sites.source, 3).await;
        sites.catch_up().await;
        assert_eq!(offsets(&sites.assert_same_content().await), [3]);
        let message = "offsets 1 to 2 of t-0 were deleted before they were copied".to_owned();
        assert!(sites.events.borrow().contains(&MirrorEvent::Warning { topic: "t".to_owned(), message }));
    });
}

#[test]
fn a_mirrored_topic_refuses_other_writes_until_it_is_promoted() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        write(&sites.source, &["a"]).await;
        sites.catch_up().await;
        let client = sites.target.client();
        let leader = &mut sites.target.connect(1).await;
        let no_settings = AlterConfigsResource::default().with_resource_type(2).with_resource_name(text("t"));
        let replaced = leader.call(&AlterConfigsRequest::default().with_resources(vec![no_settings]), 2).await;
        assert_eq!(replaced.unwrap().responses[0].error_code, 0);
        sleep(SETTLE_TIME).await;
        assert_eq!(produce(leader, ACKS_ALL, batch(&["x"])).await, Err(ErrorCode::PolicyViolation));
        let producer = &mut TransactionalProducer::new(&sites.target, "p", "t", TransactionProtocol::V1);
        producer.init().await;
        assert_eq!(producer.write(0, &["x"]).await, Err(ErrorCode::PolicyViolation));
        producer.end_transaction(TransactionResult::Abort).await.unwrap();

        let partition = client.fetch_topic_metadata("t").await.unwrap().partition_at_leader(0).unwrap();
        let source = sites.source.client();
        let append = async |source| {
            let outcomes = client
                .append_mirrored_batches(&[(
                    &partition,
                    MirroredBatches { source_topic_id: source, records: batch(&["x"]) },
                )])
                .await;
            outcomes.unwrap().remove(0).unwrap_err().code().unwrap()
        };
        let source_id = source.fetch_topic_metadata("t").await.unwrap().id;
        assert_eq!(append(TopicId(7)).await, ErrorCode::PolicyViolation);
        assert_eq!(append(source_id).await, ErrorCode::OffsetOutOfRange);

        write(&sites.source, &["b"]).await;
        let promotion = sites.mirror().promote().await.unwrap();
        assert!(matches!(promotion, Err(PromotionRefusal::Behind(behind)) if behind[0].lag == 1));
        let promote = async |sites: &mut Sites| {
            sites.wait_until_caught_up().await;
            let mirror = sites.mirror();
            let late_write = async {
                sleep(Duration::from_millis(500)).await;
                write(&sites.source, &["c"]).await;
            };
            let (refusal, ()) = tokio::join!(biased; mirror.promote(), late_write);
            assert_eq!(refusal.unwrap(), Err(PromotionRefusal::SourceStillWritten("t".to_owned())));
            assert_eq!(mirror.promote().await.unwrap(), Ok(vec!["t".to_owned()]));
            write(&sites.source, &["too late"]).await;
            sleep(SETTLE_TIME).await;
        };
        sites.while_mirroring(promote).await;
        assert_eq!(produce(leader, ACKS_ALL, batch(&["d"])).await, Ok(3));
        assert_eq!(read_all(&sites.target).await, "abcd");
        assert_eq!(append(source_id).await, ErrorCode::PolicyViolation);
    });
}

#[test]
fn a_mirrored_topic_can_be_promoted_by_force_once_its_source_is_gone() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        write(&sites.source, &["a"]).await;
        sites.catch_up().await;
        sites.source.kill(1).await;
        let Mirror { target, topics, .. } = sites.mirror();
        assert_eq!(promote_by_force(&target, &topics).await.unwrap(), ["t"]);
        assert_eq!(produce(&mut sites.target.connect(1).await, ACKS_ALL, batch(&["b"])).await, Ok(1));
    });
}

#[test]
fn a_mirrored_group_offset_never_passes_the_log_end_or_overwrites_a_commit_at_the_target() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        write(&sites.source, &["a", "b", "c"]).await;
        let source = sites.source.client();
        let target = sites.target.client();
        let offsets_at = |offset| BTreeMap::from([(TopicPartition::new("t", 0), offset)]);
        let groups = ["moving", "moved", "unchosen"];
        let commit_all = async |offset| {
            for group in groups {
                source.commit_offsets(group, &offsets_at(offset)).await.unwrap();
            }
            sleep(2 * SETTLE_TIME).await;
        };
        let copied = async |group| target.committed_offsets(group).await.unwrap();
        let work = async |_: &mut Sites| {
            commit_all(2).await;
            assert_eq!([copied("moving").await, copied("moved").await], [offsets_at(2), offsets_at(2)]);
            assert!(copied("unchosen").await.is_empty());
            target.commit_offsets("moved", &offsets_at(3)).await.unwrap();
            commit_all(1).await;
            assert_eq!([copied("moving").await, copied("moved").await], [offsets_at(1), offsets_at(3)]);
            commit_all(9).await;
            assert_eq!(copied("moving").await, offsets_at(3));
            target.commit_offsets("moved", &offsets_at(0)).await.unwrap();
            sleep(2 * SETTLE_TIME).await;
            assert_eq!(copied("moved").await, offsets_at(0));
        };
        sites.while_mirroring(work).await;
        commit_all(2).await;
        let groups = sites.mirror().status().await.unwrap().groups;
        let group_states =
            groups.iter().map(|group| (group.partitions_behind, group.partitions_ahead, group.may_move()));
        assert_eq!(Vec::from_iter(group_states), [(1, 0, false), (0, 1, false)]);
    });
}

#[test]
fn the_mirror_stops_at_a_target_topic_with_other_data_and_adopts_an_empty_one() {
    on_two_clusters(1, 1, async |sites| {
        for cluster in [&sites.source, &sites.target] {
            create_topic(cluster, &[&[1]]).await;
            write(cluster, &["a"]).await;
        }
        sites.assert_mirror_stops("the target already holds other data in t-0").await;
        sites.target.client().delete_topic("t").await.unwrap();
        create_topic(&sites.target, &[&[1]]).await;
        sites.catch_up().await;
        sites.assert_same_content().await;
    });
}

#[test]
fn the_mirror_stops_if_the_source_topic_was_deleted_or_recreated() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        write(&sites.source, &["a"]).await;
        sites.catch_up().await;
        sites.source.client().delete_topic("t").await.unwrap();
        sites.assert_mirror_stops("the source has no such topic any more").await;
        create_topic(&sites.source, &[&[1]]).await;
        write(&sites.source, &["a", "b"]).await;
        sites.assert_mirror_stops("it was re-created").await;
    });
}

#[test]
fn the_mirror_stops_if_the_source_was_truncated_even_if_it_has_grown_again() {
    for (written_since, expected_reason) in
        [(&[][..], "ends at offset 1, and its copy at 2"), (&["x", "y"], "at offset 1")]
    {
        on_two_clusters(1, 1, async |sites| {
            create_topic(&sites.source, &[&[1]]).await;
            enable_write_caching(&sites.source).await;
            write(&sites.source, &["a", "b"]).await;
            sites.catch_up().await;
            sites.source.ignore_violations();
            cut_power_keeping_batches(&mut sites.source, 1, 1).await;
            sites.source.start(1);
            assert_eq!(read_all(&sites.source).await, "a");
            write(&sites.source, written_since).await;
            sites.assert_mirror_stops(expected_reason).await;
        });
    }
}

/// Creates `t` as a topic that is compacted at once, and keeps a tombstone for three seconds.
async fn create_topic_with_short_lived_tombstones(source: &Cluster) {
    create_topic(source, &[&[1]]).await;
    for (name, value) in [
        ("cleanup.policy", "compact"),
        ("delete.retention.ms", "3000"),
        ("segment.ms", "1"),
        ("min.cleanable.dirty.ratio", "0"),
    ] {
        set_topic_setting(source, name, value).await;
    }
}

#[test]
fn a_mirror_that_was_stopped_for_too_long_warns_of_the_tombstones_that_it_may_have_missed() {
    on_two_clusters(1, 1, async |sites| {
        create_topic_with_short_lived_tombstones(&sites.source).await;
        let mut write = keyed_writer(&sites.source).await;
        write("deleted", Some(b"1")).await;
        sites.catch_up().await;
        write("deleted", None).await;
        for number in 0..20 {
            write(&format!("later {number}"), Some(b"1")).await;
            sleep(SETTLE_TIME / 4).await;
        }
        sites.catch_up().await;
        assert!(sites.has_warned_of_tombstones(), "{:?}", sites.events);
    });
}

#[test]
fn a_mirror_that_falls_behind_while_it_runs_warns_of_the_tombstones_that_it_may_have_missed() {
    on_two_clusters(1, 1, async |sites| {
        create_topic_with_short_lived_tombstones(&sites.source).await;
        let mut write = keyed_writer(&sites.source).await;
        sites
            .while_mirroring(async |sites| {
                for _ in 0..20 {
                    write("deleted", Some(b"1")).await;
                    sleep(SETTLE_TIME / 4).await;
                }
                sites.wait_until_caught_up().await;
                assert!(!sites.has_warned_of_tombstones(), "the mirror has warned although it has kept up");

                // Each of these records needs a fetch of its own, and the delay makes copying each one slow.
                sites.target.delay_traffic(1, 600);
                for number in 0..40 {
                    write(&format!("backlog {number}"), Some(&[0; 900])).await;
                }
                write("deleted", None).await;
                for number in 0..20 {
                    write(&format!("later {number}"), Some(b"1")).await;
                    sleep(SETTLE_TIME / 4).await;
                }
                sites.target.heal();
                sites.wait_until_caught_up().await;
                sleep(SETTLE_TIME).await;
            })
            .await;
        let is_deleted_key = |record: &&ConsumerRecord| record.key.as_deref() == Some(b"deleted");
        assert_eq!(topic_content(&sites.source).await.1.iter().find(is_deleted_key), None);
        assert!(topic_content(&sites.target).await.1.iter().rfind(is_deleted_key).unwrap().value.is_some());
        assert!(sites.has_warned_of_tombstones(), "{:?}", sites.events);

        // The warning outlives the mirror process: both the status and a promotion still report it.
        assert_eq!(sites.status().await.reason.as_deref(), Some(MISSED_TOMBSTONES_WARNING));
        let promoted = sites.mirror().promote().await.unwrap().unwrap();
        assert_eq!(find_topics_with_missed_tombstones(&sites.target.client(), &promoted).await.unwrap(), ["t"]);
    });
}

#[test]
fn the_mirror_stops_if_a_compacted_source_has_a_record_where_it_had_a_marker() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        set_topic_setting(&sites.source, "cleanup.policy", "compact").await;
        set_topic_setting(&sites.source, "delete.retention.ms", "1000").await;
        let write_caching = [(WRITE_CACHING.0, Some(WRITE_CACHING.1))];
        sites.source.client().alter_settings(ConfigResource::Cluster, &write_caching).await.unwrap();
        wait_for_write_caching(&sites.source).await;
        let producer = &mut TransactionalProducer::new(&sites.source, "p", "t", TransactionProtocol::V2);
        producer.init().await;
        producer.write(0, &["k=1"]).await.unwrap();
        let before_the_marker = sites.source.log_bytes(1, "t-0").len();
        producer.end_transaction(TransactionResult::Commit).await.unwrap();
        sites.catch_up().await;
        sleep(SETTLE_TIME).await;
        transact(producer, 0, &["aborted"], TransactionResult::Abort).await;
        sites.catch_up().await;
        assert!(!sites.has_warned_of_tombstones(), "the mirror has warned although the source has removed nothing");

        sites.source.ignore_violations();
        cut_power_keeping_bytes(&mut sites.source, 1, before_the_marker).await;
        sites.source.start(1);
        assert_eq!(read_all(&sites.source).await, "1");
        let leader = &mut sites.source.connect(1).await;
        for key in [b"l", b"m", b"n"] {
            let batch = BatchBuilder::default().push(1, Some(key), Some(b"1")).finish(Codec::None, None);
            produce(leader, ACKS_ALL, batch.to_bytes()).await.unwrap();
        }
        let client = sites.source.client();
        let hanging =
            client.describe_producers(&client.fetch_topic_metadata("t").await.unwrap(), None).await.unwrap().remove(0);
        client.abort_in_partition(&hanging).await.unwrap();
        sites.assert_mirror_stops("differs from its copy at offset 1").await;
    });
}

#[test]
fn the_mirror_stops_at_a_batch_that_the_target_rejects() {
    on_two_clusters(1, 1, async |sites| {
        create_topic(&sites.source, &[&[1]]).await;
        let limit = [("max.decompressed.message.bytes", Some("500"))];
        sites.target.client().alter_settings(ConfigResource::Cluster, &limit).await.unwrap();
        write(&sites.source, &["a"]).await;
        let large = BatchBuilder::default().push(1, None, Some(&[0; 600])).finish(Codec::Zstd, None);
        produce(&mut sites.source.connect(1).await, ACKS_ALL, large.to_bytes()).await.unwrap();
        sites.while_mirroring(async |_| sleep(SETTLE_TIME).await).await;
        let is_expected_stop = |event: &MirrorEvent| match event {
            MirrorEvent::Stopped { reason, .. } => reason.contains("offset 1 of t-0"),
            _ => false,
        };
        assert!(sites.events.borrow().iter().any(is_expected_stop), "{:?}", sites.events);
        assert_eq!(read_all(&sites.target).await, "a");
    });
}

#[test]
fn two_mirrors_leave_no_gap_and_no_duplicate_while_they_and_the_brokers_of_both_sides_are_killed() {
    for seed in 0..4 {
        on_two_clusters(3, seed, async |sites| {
            create_topic(&sites.source, &[&[1, 2, 3], &[2, 3, 1], &[3, 1, 2]]).await;
            let world = sites.source.world.clone();
            let events = sites.events.clone();
            let keep_killing = async |mirror: Mirror| loop {
                let report = |event| events.borrow_mut().push(event);
                run_with_background(mirror.run(OPTIONS, &report), sleep(world.random_millis(0..4000))).await;
            };
            let mirrors =
                async |[one, other]: [Mirror; 2]| tokio::join!(biased; keep_killing(one), keep_killing(other));
            let mut idempotent = Producer::new(sites.source.client(), "t", ProducerOptions::default()).await.unwrap();
            let mut transactional = TransactionalProducer::new(&sites.source, "p", "t", TransactionProtocol::V2);
            let load = async {
                transactional.init().await;
                for number in 0..100 {
                    let value = number.to_string();
                    idempotent.push(ProducerRecord {
                        key: None,
                        value: Some(value.as_bytes()),
                        headers: &[(b"h", None)],
                    });
                    idempotent.flush().await.unwrap();
                    let result = [TransactionResult::Commit, TransactionResult::Abort][number as usize % 2];
                    transact(&mut transactional, number % 3, &[&value], result).await;
                    sleep(world.random_millis(0..400)).await;
                }
            };
            let mirrors = mirrors([sites.mirror(), sites.mirror()]);
            let faults = async {
                for round in 0..12 {
                    let cluster = if round % 2 == 0 { &mut sites.source } else { &mut sites.target };
                    let id = world.random(1..4);
                    cluster.kill_during_disk_write(id as i32).await;
                    sleep(world.random_millis(0..1500)).await;
                    cluster.start(id as i32);
                    cluster.wait_until_all_active().await;
                }
            };
            run_with_background(mirrors, async { tokio::join!(biased; load, faults) }).await;
            assert!(topic_content(&sites.target).await.1.len() > 75, "little was copied under the faults");
            sleep(SETTLE_TIME).await;
            sites.catch_up().await;
            assert_eq!(sites.assert_same_content().await.len(), 150);
            assert!(!events.borrow().iter().any(|event| matches!(event, MirrorEvent::Stopped { .. })), "{events:?}");
        });
    }
}
