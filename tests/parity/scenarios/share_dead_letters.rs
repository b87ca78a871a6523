//! The dead letters of KIP-1191, for a rejected record and for one that has used up its deliveries.

use bytes::Bytes;
use floodmark_wire::records::{BatchBuilder, Batches, Codec};
use kafka_protocol::messages::*;

use super::settings::configure_group;
use crate::client::ParityClient;
use crate::requests::*;
use crate::share_consumer::*;

/// The timestamp of the source records.
const SOURCE_TIME: i64 = 1000;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("letters", 1, &[]).await;
    let mut builder = BatchBuilder::default();
    for key in ["rejected", "exhausted", "gap", "accepted"] {
        builder.push_with_headers(SOURCE_TIME, Some(key.as_bytes()), Some(b"value"), &[(b"trace", Some(b"7"))]);
    }
    client.produce_unrecorded(topic, builder.finish(Codec::None, None).to_bytes()).await;
    dead_letters(client, ShareConsumer::new("notes", "a", topic), "dlq.notes", "false").await;
    dead_letters(client, ShareConsumer::new("copies", "a", topic), "dlq.copies", "true").await;
}

async fn dead_letters(client: &mut ParityClient, consumer: ShareConsumer, target: &'static str, copies: &str) {
    let group = consumer.group;
    let step = |what| format!("{group}: {what}");
    let target = client.create_topic(target, 1, &[("errors.deadletterqueue.group.enable", "true")]).await;
    let settings = [
        ("errors.deadletterqueue.topic.name", target.name),
        ("errors.deadletterqueue.copy.record.enable", copies),
        ("share.delivery.count.limit", "2"),
    ];
    configure_group(client, group, &settings).await;
    client.create_share_group(group, consumer.topic, &[0]).await;
    client.connect_to(1).await;

    let mut session = ShareSession::connect(client).await;
    session.fetch_unrecorded(consumer.fetch()).await;
    let request = consumer.acknowledge(&[(0, 3, &[REJECT, RELEASE, GAP, ACCEPT])]);
    session.record_acknowledge(client, &step("reject"), request).await;
    record_dead_letter(client, &step("the rejected record"), target, 0).await;
    session.record_fetch(client, &step("the last delivery"), consumer.fetch()).await;
    session.record_acknowledge(client, &step("release"), consumer.acknowledge(&[(1, 1, &[RELEASE])])).await;
    record_dead_letter(client, &step("the exhausted record"), target, 1).await;
    session.record_fetch(client, &step("nothing is left"), consumer.poll()).await;

    client.connect_to_group_coordinator().await;
    let describe = describe_share_offsets(group, None);
    client.retry_until(1, &describe, |response| response.groups[0].topics[0].partitions[0].lag == 0).await;
}

/// Waits for the record at `offset` of the dead-letter topic, and records it in full.
async fn record_dead_letter(client: &mut ParityClient, step: &str, target: TestTopic, offset: i64) {
    let has_it = |response: &FetchResponse| response.responses[0].partitions[0].high_watermark > offset;
    let mut response = client.retry_until(12, &target.fetch(offset), has_it).await;
    let records = response.responses[0].partitions[0].records.as_mut().unwrap();
    *records = describe_records(records.clone()).into();
    client.record_response::<FetchRequest>(step, 12, &response);
}

fn describe_records(records: Bytes) -> String {
    let field = |field: Option<&[u8]>| field.map_or("null".into(), |bytes| String::from_utf8_lossy(bytes).into_owned());
    let mut text = String::new();
    for batch in Batches(records).map(Result::unwrap) {
        for record in batch.records(1 << 20).unwrap().iter().map(Result::unwrap) {
            let time = if record.timestamp == SOURCE_TIME { "the source's time" } else { "a new time" };
            text += &format!("{}={} at {time}", field(record.key), field(record.value));
            text.extend(record.headers().map(|(name, value)| format!(", {}={}", field(Some(name)), field(value))));
        }
    }
    text
}
