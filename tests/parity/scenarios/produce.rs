//! Produce: which batches are refused, how accepted ones are stored, and idempotence.

use bytes::Bytes;
use floodmark_wire::records::{BatchBuilder, BatchProducer, Codec};
use floodmark_wire::{ProducerEpoch, text};
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("written", 1, &[("max.message.bytes", "51200")]).await;
    client.record_all_versions("write", |_| topic.produce(batch(&[1, 2]))).await;
    client.record_latest("acks=1", topic.produce(batch(&[1])).with_acks(1)).await;
    wrong_destinations(client, topic).await;
    invalid_batches(client, topic).await;
    topic_settings(client).await;
    idempotence(client).await;
}

async fn wrong_destinations(client: &mut ParityClient, topic: TestTopic) {
    client.record_all_versions("missing topic", |_| MISSING_TOPIC.produce(batch(&[1]))).await;
    let mut to_missing_partition = topic.produce(batch(&[1]));
    to_missing_partition.topic_data[0].partition_data[0].index = 9;
    client.record_all_versions("missing partition", |_| to_missing_partition.clone()).await;
    client.record_all_versions("acks=2", |_| topic.produce(batch(&[1])).with_acks(2)).await;
    let request = TestTopic { name: "__consumer_offsets", ..topic }.produce(batch(&[1]));
    client.record_at("internal topic", 12, request).await;
    client.connect_to(2).await;
    client.record_all_versions("follower", |_| topic.produce(batch(&[1]))).await;
    client.connect_to(1).await;
}

async fn invalid_batches(client: &mut ParityClient, topic: TestTopic) {
    let large = BatchBuilder::default().push(1, None, Some(&vec![0; 500_000])).finish(Codec::None, None).to_bytes();
    let edited = |position: usize, byte: u8| {
        let mut bytes = batch(&[1]).to_vec();
        bytes[position] = byte;
        Bytes::from(bytes)
    };
    let refused = [
        ("too large", large),
        ("bad checksum", edited(66, b'x')),
        ("old format", edited(16, 1)),
        ("two batches", [batch(&[1]), batch(&[2])].concat().into()),
        ("cut off", batch(&[1]).slice(..65)),
        ("nothing", Bytes::new()),
        ("no records", batch(&[])),
        ("from the future", batch(&[1, i64::MAX / 2])),
    ];
    for (step, records) in refused {
        client.record_all_versions(step, |_| topic.produce(records.clone())).await;
    }
    client.record_versions("zstd", 6..=7, |_| topic.produce(batch_with(&[1], Codec::Zstd, None))).await;
    // sarama puts a partition leader epoch of its own in each batch, which the leader must overwrite.
    let stamped = client.record_latest("with an epoch", topic.produce(edited(15, 5))).await;
    client
        .record_fetch("epoch is the leader's", 12, topic.fetch(stamped.responses[0].partition_responses[0].base_offset))
        .await;
}

async fn topic_settings(client: &mut ParityClient) {
    let compacted = client.create_topic("keyed", 1, &[("cleanup.policy", "compact")]).await;
    let keyless = BatchBuilder::default().push(1, Some(b"k"), None).push(2, None, None).finish(Codec::None, None);
    client.record_all_versions("no key", |_| compacted.produce(keyless.to_bytes())).await;
    let recent = client.create_topic("recent", 1, &[("message.timestamp.before.max.ms", "1000")]).await;
    client.record_latest("too old", recent.produce(batch(&[1]))).await;
    let stamped = client.create_topic("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]).await;
    client.record_latest("append time", stamped.produce(batch(&[1, i64::MAX / 2]))).await;
    client.record_fetch("append time is read", 12, stamped.fetch(0)).await;

    for codec in ["uncompressed", "gzip", "snappy", "lz4", "zstd", "producer"] {
        let topic = client.create_topic(codec, 1, &[("compression.type", codec)]).await;
        for sent in Codec::ALL {
            let mut builder = BatchBuilder::default();
            builder.push(3, None, Some(b"")).push_with_headers(
                2,
                Some(b""),
                None,
                &[(b"null", None), (b"", Some(b""))],
            );
            client.produce_unrecorded(topic, builder.finish(sent, None).to_bytes()).await;
        }
        client.record_fetch(&format!("stored as {codec}"), 12, topic.fetch(0)).await;
    }
}

async fn idempotence(client: &mut ParityClient) {
    let topic = client.create_topic("sequenced", 1, &[]).await;
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    let id = client
        .retry_until(5, &init, |response| response.error_code == 0 && response.producer_id.0 > 0)
        .await
        .producer_id;
    client.record_all_versions("producer id", |_| init.clone()).await;
    client.record_latest("producer id again", init.clone().with_producer_id(id).with_producer_epoch(0)).await;
    client.record_latest("producer id with no epoch", init.clone().with_producer_id(id)).await;
    client.record_latest("empty transactional id", init.with_transactional_id(Some(text("")))).await;
    let steps = [
        ("first", 0, 0),
        ("second", 0, 2),
        ("first again", 0, 0),
        ("gap", 0, 9),
        ("overlap", 0, 1),
        ("new epoch, not from 0", 1, 4),
        ("new epoch", 1, 0),
        ("old epoch", 0, 4),
    ];
    for (step, epoch, base_sequence) in steps {
        let producer =
            BatchProducer { id: floodmark_wire::ProducerId(id.0), epoch: ProducerEpoch(epoch), base_sequence };
        client.record_latest(step, topic.produce(batch_with(&[1, 2], Codec::None, Some(producer)))).await;
    }
}
