//! Writing: what is refused, what is stored, and idempotence.

use bytes::Bytes;
use floodmark_wire::records::{BatchBuilder, BatchProducer, Codec};
use floodmark_wire::{ProducerEpoch, text};
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(talk: &mut ParityClient) {
    let topic = talk.create_topic("written", 1, &[("max.message.bytes", "51200")]).await;
    talk.record_all_versions("write", |_| topic.produce(batch(&[1, 2]))).await;
    talk.record_latest("acks=1", topic.produce(batch(&[1])).with_acks(1)).await;
    wrong_destinations(talk, topic).await;
    invalid_batches(talk, topic).await;
    topic_settings(talk).await;
    idempotence(talk).await;
}

async fn wrong_destinations(talk: &mut ParityClient, topic: TestTopic) {
    talk.record_all_versions("missing topic", |_| MISSING_TOPIC.produce(batch(&[1]))).await;
    let mut beyond = topic.produce(batch(&[1]));
    beyond.topic_data[0].partition_data[0].index = 9;
    talk.record_all_versions("missing partition", |_| beyond.clone()).await;
    talk.record_all_versions("acks=2", |_| topic.produce(batch(&[1])).with_acks(2)).await;
    talk.record_at("internal topic", 12, TestTopic { name: "__consumer_offsets", ..topic }.produce(batch(&[1]))).await;
    talk.connect_to(2).await;
    talk.record_all_versions("follower", |_| topic.produce(batch(&[1]))).await;
    talk.connect_to(1).await;
}

async fn invalid_batches(talk: &mut ParityClient, topic: TestTopic) {
    let large = BatchBuilder::default().push(1, None, Some(&vec![0; 500_000])).finish(Codec::None, None).to_bytes();
    let edited = |at: usize, byte: u8| {
        let mut bytes = batch(&[1]).to_vec();
        bytes[at] = byte;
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
        talk.record_all_versions(step, |_| topic.produce(records.clone())).await;
    }
    talk.record_versions("zstd", 6..=7, |_| topic.produce(batch_with(&[1], Codec::Zstd, None))).await;
    // sarama leaves an epoch of its own in a batch.
    let stamped = talk.record_latest("with an epoch", topic.produce(edited(15, 5))).await;
    talk.record_fetch(
        "epoch is the leader's",
        12,
        topic.fetch(stamped.responses[0].partition_responses[0].base_offset),
    )
    .await;
}

async fn topic_settings(talk: &mut ParityClient) {
    let compacted = talk.create_topic("keyed", 1, &[("cleanup.policy", "compact")]).await;
    let keyless = BatchBuilder::default().push(1, Some(b"k"), None).push(2, None, None).finish(Codec::None, None);
    talk.record_all_versions("no key", |_| compacted.produce(keyless.to_bytes())).await;
    let recent = talk.create_topic("recent", 1, &[("message.timestamp.before.max.ms", "1000")]).await;
    talk.record_latest("too old", recent.produce(batch(&[1]))).await;
    let stamped = talk.create_topic("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]).await;
    talk.record_latest("append time", stamped.produce(batch(&[1, i64::MAX / 2]))).await;
    talk.record_fetch("append time is read", 12, stamped.fetch(0)).await;

    for codec in ["uncompressed", "gzip", "snappy", "lz4", "zstd", "producer"] {
        let topic = talk.create_topic(codec, 1, &[("compression.type", codec)]).await;
        for sent in Codec::ALL {
            let mut builder = BatchBuilder::default();
            builder.push(3, None, Some(b"")).push_with_headers(
                2,
                Some(b""),
                None,
                &[(b"null", None), (b"", Some(b""))],
            );
            talk.produce_unrecorded(topic, builder.finish(sent, None).to_bytes()).await;
        }
        talk.record_fetch(&format!("stored as {codec}"), 12, topic.fetch(0)).await;
    }
}

async fn idempotence(talk: &mut ParityClient) {
    let topic = talk.create_topic("sequenced", 1, &[]).await;
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    let id = talk.retry_until(5, &init, |reply| reply.error_code == 0 && reply.producer_id.0 > 0).await.producer_id;
    talk.record_all_versions("producer id", |_| init.clone()).await;
    talk.record_latest("producer id again", init.clone().with_producer_id(id).with_producer_epoch(0)).await;
    talk.record_latest("producer id with no epoch", init.clone().with_producer_id(id)).await;
    talk.record_latest("empty transactional id", init.with_transactional_id(Some(text("")))).await;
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
        talk.record_latest(step, topic.produce(batch_with(&[1, 2], Codec::None, Some(producer)))).await;
    }
}
