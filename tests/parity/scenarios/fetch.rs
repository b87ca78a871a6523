//! Reading: positions, limits, epochs and sessions.

use floodmark_wire::text;
use kafka_protocol::messages::fetch_request::{FetchPartition, ForgottenTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("read", 1, &[]).await;
    talk.fetch("empty", 12, topic.fetch(0)).await;
    talk.write(topic, batch(&[1, 2])).await;
    talk.write(topic, batch(&[3, 4])).await;
    positions(talk, topic).await;
    epochs(talk, topic).await;
    sessions(talk, topic).await;
    talk.turn_to(2).await;
    talk.until(12, &topic.fetch(0), |reply| reply.responses[0].partitions[0].high_watermark == 4).await;
    for version in 4..=18 {
        talk.fetch("follower", version, topic.fetch(2)).await;
    }
    talk.each("end of an epoch, from a follower", |_| end_of_epoch(topic, 0, -1)).await;
}

async fn positions(talk: &mut Talk, topic: Topic) {
    let at = |offset| FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1000);
    let requests = [
        ("inside the first batch", topic.fetch(1)),
        ("inside the second batch", topic.fetch(3)),
        ("at the end", topic.fetch(4)),
        ("past the end", topic.fetch(100)),
        ("negative", topic.fetch(-1)),
        ("missing topic", MISSING.fetch(0)),
        ("missing partition", topic.fetch_with(at(0).with_partition(9))),
        ("read committed", topic.fetch(2).with_isolation_level(1)),
        ("one byte of the partition", topic.fetch_with(at(0).with_partition_max_bytes(1))),
        ("one byte in all", topic.fetch(0).with_max_bytes(1)),
    ];
    for (step, request) in requests {
        for version in 4..=18 {
            talk.fetch(step, version, request.clone()).await;
        }
    }
    talk.fetch("later epoch", 18, topic.fetch_with(at(0).with_current_leader_epoch(5))).await;
    talk.fetch("matching epoch", 18, topic.fetch_with(at(4).with_current_leader_epoch(0).with_last_fetched_epoch(0)))
        .await;
    talk.fetch("read past the epoch", 18, topic.fetch_with(at(9).with_last_fetched_epoch(0))).await;
    talk.fetch("read in a later epoch", 18, topic.fetch_with(at(2).with_last_fetched_epoch(5))).await;
}

pub fn end_of_epoch(topic: Topic, epoch: i32, believed: i32) -> OffsetForLeaderEpochRequest {
    let partition = OffsetForLeaderPartition::default().with_leader_epoch(epoch).with_current_leader_epoch(believed);
    let topic = OffsetForLeaderTopic::default().with_topic(text(topic.name)).with_partitions(vec![partition]);
    OffsetForLeaderEpochRequest::default().with_topics(vec![topic])
}

async fn epochs(talk: &mut Talk, topic: Topic) {
    talk.each("end of an epoch", |_| end_of_epoch(topic, 0, 0)).await;
    talk.each("end of a later epoch", |_| end_of_epoch(topic, 5, -1)).await;
    talk.each("end of no epoch", |_| end_of_epoch(topic, -1, -1)).await;
    talk.each("end of an epoch, believing in a later", |_| end_of_epoch(topic, 0, 5)).await;
    talk.each("end of an epoch of a missing topic", |_| end_of_epoch(MISSING, 0, -1)).await;
}

async fn sessions(talk: &mut Talk, topic: Topic) {
    for version in [7, 12, 18] {
        let id = talk.fetch("open a session", version, topic.fetch(4).with_session_epoch(0)).await.session_id;
        let next = |epoch| FetchRequest::default().with_session_id(id).with_session_epoch(epoch);
        talk.fetch("no news", version, next(1)).await;
        talk.fetch("wrong session epoch", version, next(7)).await;
        talk.fetch("seek in a session", version, next(2).with_topics(topic.fetch(2).topics)).await;
        let forgotten =
            ForgottenTopic::default().with_topic(text(topic.name)).with_topic_id(topic.id).with_partitions(vec![0]);
        talk.fetch("forget", version, next(3).with_forgotten_topics_data(vec![forgotten])).await;
        talk.fetch("session is gone", version, next(4)).await;
    }
}
