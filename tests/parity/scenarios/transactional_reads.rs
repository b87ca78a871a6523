//! Transactions as partitions and groups see them: what may be written, and who is shown it.

use floodmark_wire::records::Codec;
use floodmark_wire::text;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;
use crate::transactor::Transactor;

const READ_COMMITTED: i8 = 1;
const MAX_TIMESTAMP: i64 = -3;
/// Markers are decades newer than these records, and a fetch may stop at the end of a segment.
const ONE_SEGMENT: (&str, &str) = ("segment.ms", "9000000000000");

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("isolated", 1, &[ONE_SEGMENT]).await;
    let producer = talk.transactor("writer", 60_000).await;
    writes(talk, topic, producer).await;
    reads(talk, topic, "open").await;
    talk.finish(producer, false).await;
    reads(talk, topic, "aborted").await;
    newer_protocol(talk, topic, producer).await;
    offsets(talk, topic).await;
    markers(talk).await;
}

pub fn describe_producers(topic: Topic) -> DescribeProducersRequest {
    let of = |topic: Topic| TopicRequest::default().with_name(text(topic.name)).with_partition_indexes(vec![0, 9]);
    DescribeProducersRequest::default().with_topics(vec![of(topic), of(MISSING)])
}

async fn writes(talk: &mut Talk, topic: Topic, producer: Transactor) {
    talk.turn_to(1).await;
    talk.write(topic, batch(&[10])).await;
    talk.each_of("write without adding", 3..=11, |_| producer.produce(topic, 0, 20)).await;
    talk.each("write as a stranger", |_| producer.stranger().produce(topic, 0, 20)).await;
    talk.each("write in a later epoch", |_| producer.in_epoch(9).produce(topic, 0, 20)).await;
    talk.once("write with no id", producer.produce(topic, 0, 20).with_transactional_id(None)).await;
    talk.turn_to_transactions().await;
    talk.quietly(3, &producer.add(&[(topic, &[0])], 3)).await;
    talk.turn_to(1).await;
    talk.each("write, and retry that", |_| producer.produce(topic, 0, 20)).await;
    talk.once(
        "write outside the transaction",
        topic.produce(batch_with(&[25], Codec::None, Some(producer.sequenced(1)))),
    )
    .await;
    talk.write(topic, batch(&[30])).await;
}

async fn reads(talk: &mut Talk, topic: Topic, state: &str) {
    talk.turn_to(1).await;
    talk.once(&format!("producers, {state}"), describe_producers(topic)).await;
    for level in [0, READ_COMMITTED] {
        let step = |what: &str| format!("{what} at level {level}, {state}");
        for version in 4..=17 {
            talk.fetch(&step("fetch"), version, topic.fetch(0).with_isolation_level(level)).await;
        }
        talk.fetch(&step("fetch from further on"), 17, topic.fetch(2).with_isolation_level(level)).await;
        talk.each_of(&step("the end"), 2..=10, |_| topic.list_offset(LATEST).with_isolation_level(level)).await;
        for time in [10, 20, MAX_TIMESTAMP].into_iter().filter(|&time| state == "open" || time > 0) {
            talk.once(&step(&format!("the time {time}")), topic.list_offset(time).with_isolation_level(level)).await;
        }
    }
}

async fn newer_protocol(talk: &mut Talk, topic: Topic, older: Transactor) {
    talk.turn_to(1).await;
    talk.each_of("write after the abort", 3..=11, |_| older.produce(topic, 1, 40)).await;
    let producer = talk.transactor("implicit", 60_000).await;
    talk.turn_to(1).await;
    talk.once("a first write that is not from 0", producer.produce(topic, 4, 50)).await;
    talk.once("a write that adds its partition", producer.produce(topic, 0, 50)).await;
    talk.turn_to_transactions().await;
    talk.once("the partition is added", producer.describe()).await;
    talk.quietly(5, &producer.end(true)).await;
    talk.until_complete(producer).await;
    talk.turn_to(1).await;
    talk.once("a write in the epoch before", producer.produce(topic, 1, 60)).await;
    talk.once("the sequence starts again", producer.in_epoch(1).produce(topic, 1, 60)).await;
    talk.fetch("fetch what has committed", 17, topic.fetch(4).with_isolation_level(READ_COMMITTED)).await;
}

async fn offsets(talk: &mut Talk, topic: Topic) {
    let (producer, group) = (talk.transactor("committer", 60_000).await, "transacting");
    let stable = |topic, version| fetch_offsets(group, topic, version).with_require_stable(true);
    talk.turn_to_coordinator().await;
    talk.each_of("commit without adding", 0..=4, |_| producer.commit_offset(group, topic, 1)).await;
    talk.each("commit in a later epoch", |_| producer.in_epoch(9).commit_offset(group, topic, 1)).await;
    talk.each("commit as a stranger", |_| producer.stranger().commit_offset(group, topic, 1)).await;
    talk.once("a commit that adds its partition", producer.commit_offset(group, topic, 1)).await;
    talk.each("commit", |_| producer.commit_offset(group, topic, 2)).await;
    talk.each("commit to a missing topic", |_| producer.commit_offset(group, MISSING, 1)).await;
    for group in [group, "nobody"] {
        let as_member = |_| producer.commit_offset(group, topic, 1).with_generation_id(1).with_member_id(text("m"));
        talk.each_of(&format!("commit as a member of {group}"), 3..=5, as_member).await;
    }
    talk.each("fetch what is pending", |version| fetch_offsets(group, Some(topic), version)).await;
    talk.each_of("fetch only what is stable", 7..=9, |version| stable(Some(topic), version)).await;
    talk.once("fetch all that is stable", stable(None, 9)).await;
    talk.finish(producer, true).await;

    talk.turn_to_coordinator().await;
    talk.once("fetch what was committed", stable(None, 9)).await;
    talk.quietly(5, &producer.commit_offset(group, topic, 3)).await;
    talk.once("fetch all while one is pending", stable(None, 9)).await;
    talk.finish(producer, false).await;
    talk.turn_to_coordinator().await;
    talk.once("fetch after an abort", stable(None, 9)).await;
    talk.turn_to(talk.node % 3 + 1).await;
    talk.each("commit elsewhere", |_| producer.commit_offset(group, topic, 1)).await;
}

async fn markers(talk: &mut Talk) {
    let topic = talk.topic("marked", 1, &[ONE_SEGMENT]).await;
    let producer = talk.transactor("hanging", 60_000).await.in_epoch(1);
    talk.transactor("hanging", 60_000).await;
    let abort = |of: Transactor, topic: Topic, coordinator_epoch| {
        let topics =
            vec![WritableTxnMarkerTopic::default().with_name(text(topic.name)).with_partition_indexes(vec![0])];
        let marker = WritableTxnMarker::default().with_producer_id(of.producer.into()).with_producer_epoch(of.epoch);
        WriteTxnMarkersRequest::default()
            .with_markers(vec![marker.with_coordinator_epoch(coordinator_epoch).with_topics(topics)])
    };
    talk.turn_to(1).await;
    talk.quietly(12, &producer.produce(topic, 0, 10)).await;
    talk.once("abort in an old epoch", abort(producer.in_epoch(0), topic, 0)).await;
    talk.once("abort", abort(producer, topic, 7)).await;
    talk.once("abort as an old coordinator", abort(producer, topic, 6)).await;
    talk.once("abort in a missing topic", abort(producer, MISSING, 7)).await;
    talk.once("producers after an operator's abort", describe_producers(topic)).await;
    talk.fetch("fetch after an operator's abort", 17, topic.fetch(0).with_isolation_level(READ_COMMITTED)).await;
    talk.turn_to(2).await;
    talk.once("abort at a follower", abort(producer, topic, 7)).await;
}
