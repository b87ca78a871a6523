//! Fetch and OffsetForLeaderEpoch: offsets, size limits, leader epochs and fetch sessions.

use floodmark_wire::text;
use kafka_protocol::messages::fetch_request::{FetchPartition, ForgottenTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("read", 1, &[]).await;
    client.record_fetch("empty", 12, topic.fetch(0)).await;
    client.produce_unrecorded(topic, batch(&[1, 2])).await;
    client.produce_unrecorded(topic, batch(&[3, 4])).await;
    offsets_and_limits(client, topic).await;
    epochs(client, topic).await;
    sessions(client, topic).await;
    client.connect_to(2).await;
    client.retry_until(12, &topic.fetch(0), |response| response.responses[0].partitions[0].high_watermark == 4).await;
    for version in 4..=18 {
        client.record_fetch("follower", version, topic.fetch(2)).await;
    }
    client.record_all_versions("end of an epoch, from a follower", |_| offset_for_leader_epoch(topic, 0, -1)).await;
}

async fn offsets_and_limits(client: &mut ParityClient, topic: TestTopic) {
    let at = |offset| FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1000);
    let requests = [
        ("inside the first batch", topic.fetch(1)),
        ("inside the second batch", topic.fetch(3)),
        ("at the end", topic.fetch(4)),
        ("past the end", topic.fetch(100)),
        ("negative", topic.fetch(-1)),
        ("missing topic", MISSING_TOPIC.fetch(0)),
        ("missing partition", topic.fetch_with(at(0).with_partition(9))),
        ("read committed", topic.fetch(2).with_isolation_level(1)),
        ("one byte of the partition", topic.fetch_with(at(0).with_partition_max_bytes(1))),
        ("one byte in all", topic.fetch(0).with_max_bytes(1)),
    ];
    for (step, request) in requests {
        for version in 4..=18 {
            client.record_fetch(step, version, request.clone()).await;
        }
    }
    client.record_fetch("later epoch", 18, topic.fetch_with(at(0).with_current_leader_epoch(5))).await;
    client
        .record_fetch(
            "matching epoch",
            18,
            topic.fetch_with(at(4).with_current_leader_epoch(0).with_last_fetched_epoch(0)),
        )
        .await;
    client.record_fetch("read past the epoch", 18, topic.fetch_with(at(9).with_last_fetched_epoch(0))).await;
    client.record_fetch("read in a later epoch", 18, topic.fetch_with(at(2).with_last_fetched_epoch(5))).await;
}

pub fn offset_for_leader_epoch(topic: TestTopic, epoch: i32, current_leader_epoch: i32) -> OffsetForLeaderEpochRequest {
    let partition =
        OffsetForLeaderPartition::default().with_leader_epoch(epoch).with_current_leader_epoch(current_leader_epoch);
    let topic = OffsetForLeaderTopic::default().with_topic(text(topic.name)).with_partitions(vec![partition]);
    OffsetForLeaderEpochRequest::default().with_topics(vec![topic])
}

async fn epochs(client: &mut ParityClient, topic: TestTopic) {
    client.record_all_versions("end of an epoch", |_| offset_for_leader_epoch(topic, 0, 0)).await;
    client.record_all_versions("end of a later epoch", |_| offset_for_leader_epoch(topic, 5, -1)).await;
    client.record_all_versions("end of no epoch", |_| offset_for_leader_epoch(topic, -1, -1)).await;
    client.record_all_versions("end of an epoch, believing in a later", |_| offset_for_leader_epoch(topic, 0, 5)).await;
    client
        .record_all_versions("end of an epoch of a missing topic", |_| offset_for_leader_epoch(MISSING_TOPIC, 0, -1))
        .await;
}

async fn sessions(client: &mut ParityClient, topic: TestTopic) {
    for version in [7, 12, 18] {
        let id = client.record_fetch("open a session", version, topic.fetch(4).with_session_epoch(0)).await.session_id;
        let next = |epoch| FetchRequest::default().with_session_id(id).with_session_epoch(epoch);
        client.record_fetch("no news", version, next(1)).await;
        client.record_fetch("wrong session epoch", version, next(7)).await;
        client.record_fetch("seek in a session", version, next(2).with_topics(topic.fetch(2).topics)).await;
        let forgotten =
            ForgottenTopic::default().with_topic(text(topic.name)).with_topic_id(topic.id).with_partitions(vec![0]);
        client.record_fetch("forget", version, next(3).with_forgotten_topics_data(vec![forgotten])).await;
        client.record_fetch("session is gone", version, next(4)).await;
    }
}
