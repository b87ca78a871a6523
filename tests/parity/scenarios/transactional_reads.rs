//! Transactions as partition leaders and group coordinators see them: which writes and offset commits are accepted, and
//! which readers see them.

use floodmark_wire::records::Codec;
use floodmark_wire::text;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;
use crate::transactional_producer::TransactionalProducer;

const READ_COMMITTED: i8 = 1;
const MAX_TIMESTAMP: i64 = -3;
/// Keeps a partition in one segment. The markers are decades newer than the test's records, which would roll the
/// segment, and a fetch may stop at a segment's end.
const ONE_SEGMENT: (&str, &str) = ("segment.ms", "9000000000000");

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("isolated", 1, &[ONE_SEGMENT]).await;
    let producer = client.init_transactional_producer("writer", 60_000).await;
    writes(client, topic, producer).await;
    reads(client, topic, "open").await;
    client.end_transaction(producer, false).await;
    reads(client, topic, "aborted").await;
    newer_protocol(client, topic, producer).await;
    offsets(client, topic).await;
    markers(client).await;
}

/// A DescribeProducers for partitions 0 and 9 of `topic` and of a missing topic.
pub fn describe_producers(topic: TestTopic) -> DescribeProducersRequest {
    let topic_request =
        |topic: TestTopic| TopicRequest::default().with_name(text(topic.name)).with_partition_indexes(vec![0, 9]);
    DescribeProducersRequest::default().with_topics(vec![topic_request(topic), topic_request(MISSING_TOPIC)])
}

async fn writes(client: &mut ParityClient, topic: TestTopic, producer: TransactionalProducer) {
    client.connect_to(1).await;
    client.produce_unrecorded(topic, batch(&[10])).await;
    client.record_versions("write without adding", 3..=11, |_| producer.produce(topic, 0, 20)).await;
    client
        .record_all_versions("write as a stranger", |_| producer.with_wrong_producer_id().produce(topic, 0, 20))
        .await;
    client.record_all_versions("write in a later epoch", |_| producer.in_epoch(9).produce(topic, 0, 20)).await;
    client.record_latest("write with no id", producer.produce(topic, 0, 20).with_transactional_id(None)).await;
    client.connect_to_transaction_coordinator().await;
    client.call_unrecorded(3, &producer.add_partitions(&[(topic, &[0])], 3)).await;
    client.connect_to(1).await;
    client.record_all_versions("write, and retry that", |_| producer.produce(topic, 0, 20)).await;
    let request = topic.produce(batch_with(&[25], Codec::None, Some(producer.sequenced(1))));
    client.record_latest("write outside the transaction", request).await;
    client.produce_unrecorded(topic, batch(&[30])).await;
}

async fn reads(client: &mut ParityClient, topic: TestTopic, state: &str) {
    client.connect_to(1).await;
    client.record_latest(&format!("producers, {state}"), describe_producers(topic)).await;
    for level in [0, READ_COMMITTED] {
        let step = |what: &str| format!("{what} at level {level}, {state}");
        for version in 4..=17 {
            client.record_fetch(&step("fetch"), version, topic.fetch(0).with_isolation_level(level)).await;
        }
        client.record_fetch(&step("fetch from further on"), 17, topic.fetch(2).with_isolation_level(level)).await;
        client
            .record_versions(&step("the end"), 2..=10, |_| topic.list_offset(LATEST).with_isolation_level(level))
            .await;
        for time in [10, 20, MAX_TIMESTAMP].into_iter().filter(|&time| state == "open" || time > 0) {
            let request = topic.list_offset(time).with_isolation_level(level);
            client.record_latest(&step(&format!("the time {time}")), request).await;
        }
    }
}

/// Transactions under KIP-890, where a Produce adds its partition to the transaction and each EndTxn bumps the epoch.
async fn newer_protocol(client: &mut ParityClient, topic: TestTopic, older: TransactionalProducer) {
    client.connect_to(1).await;
    client.record_versions("write after the abort", 3..=11, |_| older.produce(topic, 1, 40)).await;
    let producer = client.init_transactional_producer("implicit", 60_000).await;
    client.connect_to(1).await;
    client.record_latest("a first write that is not from 0", producer.produce(topic, 4, 50)).await;
    client.record_latest("a write that adds its partition", producer.produce(topic, 0, 50)).await;
    client.connect_to_transaction_coordinator().await;
    client.record_latest("the partition is added", producer.describe()).await;
    client.call_unrecorded(5, &producer.end_txn(true)).await;
    client.wait_for_transaction_to_complete(producer).await;
    client.connect_to(1).await;
    client.record_latest("a write in the epoch before", producer.produce(topic, 1, 60)).await;
    client.record_latest("the sequence starts again", producer.in_epoch(1).produce(topic, 1, 60)).await;
    client.record_fetch("fetch what has committed", 17, topic.fetch(4).with_isolation_level(READ_COMMITTED)).await;
}

async fn offsets(client: &mut ParityClient, topic: TestTopic) {
    let producer = client.init_transactional_producer("committer", 60_000).await;
    let group = "transacting";
    let stable = |topic, version| fetch_offsets(group, topic, version).with_require_stable(true);
    client.connect_to_group_coordinator().await;
    client.record_versions("commit without adding", 0..=4, |_| producer.commit_offset(group, topic, 1)).await;
    client
        .record_all_versions("commit in a later epoch", |_| producer.in_epoch(9).commit_offset(group, topic, 1))
        .await;
    client
        .record_all_versions("commit as a stranger", |_| {
            producer.with_wrong_producer_id().commit_offset(group, topic, 1)
        })
        .await;
    client.record_latest("a commit that adds its partition", producer.commit_offset(group, topic, 1)).await;
    client.record_all_versions("commit", |_| producer.commit_offset(group, topic, 2)).await;
    client.record_all_versions("commit to a missing topic", |_| producer.commit_offset(group, MISSING_TOPIC, 1)).await;
    for group in [group, "nobody"] {
        let as_member =
            |_| producer.commit_offset(group, topic, 1).with_generation_id_or_member_epoch(1).with_member_id(text("m"));
        client.record_versions(&format!("commit as a member of {group}"), 3..=6, as_member).await;
    }
    client.record_all_versions("fetch what is pending", |version| fetch_offsets(group, Some(topic), version)).await;
    client.record_versions("fetch only what is stable", 7..=10, |version| stable(Some(topic), version)).await;
    client.record_latest("fetch all that is stable", stable(None, 9)).await;
    client.end_transaction(producer, true).await;

    client.connect_to_group_coordinator().await;
    client.record_latest("fetch what was committed", stable(None, 9)).await;
    client.call_unrecorded(5, &producer.commit_offset(group, topic, 3)).await;
    client.record_latest("fetch all while one is pending", stable(None, 9)).await;
    client.end_transaction(producer, false).await;
    client.connect_to_group_coordinator().await;
    client.record_latest("fetch after an abort", stable(None, 9)).await;
    client.connect_to(client.node % 3 + 1).await;
    client.record_all_versions("commit elsewhere", |_| producer.commit_offset(group, topic, 1)).await;
}

/// WriteTxnMarkers, as an operator sends it to abort a hanging transaction.
async fn markers(client: &mut ParityClient) {
    let topic = client.create_topic("marked", 1, &[ONE_SEGMENT]).await;
    let producer = client.init_transactional_producer("hanging", 60_000).await.in_epoch(1);
    client.init_transactional_producer("hanging", 60_000).await;
    let abort = |producer: TransactionalProducer, topic: TestTopic, coordinator_epoch| {
        let topics =
            vec![WritableTxnMarkerTopic::default().with_name(text(topic.name)).with_partition_indexes(vec![0])];
        let marker = WritableTxnMarker::default()
            .with_producer_id(producer.producer_id.into())
            .with_producer_epoch(producer.epoch);
        WriteTxnMarkersRequest::default()
            .with_markers(vec![marker.with_coordinator_epoch(coordinator_epoch).with_topics(topics)])
    };
    client.connect_to(1).await;
    client.call_unrecorded(12, &producer.produce(topic, 0, 10)).await;
    client.record_latest("abort in an old epoch", abort(producer.in_epoch(0), topic, 0)).await;
    let mut without_new_epoch = abort(producer, topic, 7);
    without_new_epoch.markers[0].transaction_version = 2;
    client.record_latest("abort without a new epoch", without_new_epoch.clone()).await;
    client.record_at("abort", 1, abort(producer, topic, 7)).await;
    client.record_latest("abort again without a new epoch", without_new_epoch).await;
    client.record_latest("abort as an old coordinator", abort(producer, topic, 6)).await;
    client.record_latest("abort in a missing topic", abort(producer, MISSING_TOPIC, 7)).await;
    client.record_latest("producers after an operator's abort", describe_producers(topic)).await;
    client
        .record_fetch("fetch after an operator's abort", 17, topic.fetch(0).with_isolation_level(READ_COMMITTED))
        .await;
    client.connect_to(2).await;
    client.record_latest("abort at a follower", abort(producer, topic, 7)).await;
}
