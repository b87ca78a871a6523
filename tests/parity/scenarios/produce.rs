//! Writing: what is refused, what is stored, and idempotence.

use bytes::Bytes;
use floodmark_wire::records::{BatchBuilder, Codec, Sequenced};
use floodmark_wire::{ProducerEpoch, text};
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("written", 1, &[("max.message.bytes", "51200")]).await;
    talk.each("write", |_| topic.produce(batch(&[1, 2]))).await;
    talk.once("acks=1", topic.produce(batch(&[1])).with_acks(1)).await;
    addresses(talk, topic).await;
    batches(talk, topic).await;
    settings(talk).await;
    idempotence(talk).await;
}

async fn addresses(talk: &mut Talk, topic: Topic) {
    talk.each("missing topic", |_| MISSING.produce(batch(&[1]))).await;
    let mut beyond = topic.produce(batch(&[1]));
    beyond.topic_data[0].partition_data[0].index = 9;
    talk.each("missing partition", |_| beyond.clone()).await;
    talk.each("acks=2", |_| topic.produce(batch(&[1])).with_acks(2)).await;
    talk.ask("internal topic", 12, Topic { name: "__consumer_offsets", ..topic }.produce(batch(&[1]))).await;
    talk.turn_to(2).await;
    talk.each("follower", |_| topic.produce(batch(&[1]))).await;
    talk.turn_to(1).await;
}

async fn batches(talk: &mut Talk, topic: Topic) {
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
        talk.each(step, |_| topic.produce(records.clone())).await;
    }
    talk.each_of("zstd", 6..=7, |_| topic.produce(batch_with(&[1], Codec::Zstd, None))).await;
    // sarama leaves an epoch of its own in a batch.
    let stamped = talk.once("with an epoch", topic.produce(edited(15, 5))).await;
    talk.fetch("epoch is the leader's", 12, topic.fetch(stamped.responses[0].partition_responses[0].base_offset)).await;
}

async fn settings(talk: &mut Talk) {
    let compacted = talk.topic("keyed", 1, &[("cleanup.policy", "compact")]).await;
    let keyless = BatchBuilder::default().push(1, Some(b"k"), None).push(2, None, None).finish(Codec::None, None);
    talk.each("no key", |_| compacted.produce(keyless.to_bytes())).await;
    let recent = talk.topic("recent", 1, &[("message.timestamp.before.max.ms", "1000")]).await;
    talk.once("too old", recent.produce(batch(&[1]))).await;
    let stamped = talk.topic("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]).await;
    talk.once("append time", stamped.produce(batch(&[1, i64::MAX / 2]))).await;
    talk.fetch("append time is read", 12, stamped.fetch(0)).await;

    for codec in ["uncompressed", "gzip", "snappy", "lz4", "zstd", "producer"] {
        let topic = talk.topic(codec, 1, &[("compression.type", codec)]).await;
        for sent in Codec::ALL {
            let mut builder = BatchBuilder::default();
            builder.push(3, None, Some(b"")).push_with_headers(
                2,
                Some(b""),
                None,
                &[(b"null", None), (b"", Some(b""))],
            );
            talk.write(topic, builder.finish(sent, None).to_bytes()).await;
        }
        talk.fetch(&format!("stored as {codec}"), 12, topic.fetch(0)).await;
    }
}

async fn idempotence(talk: &mut Talk) {
    let topic = talk.topic("sequenced", 1, &[]).await;
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    let id = talk.until(5, &init, |reply| reply.error_code == 0 && reply.producer_id.0 > 0).await.producer_id;
    talk.each("producer id", |_| init.clone()).await;
    talk.once("producer id again", init.clone().with_producer_id(id).with_producer_epoch(0)).await;
    talk.once("producer id with no epoch", init.clone().with_producer_id(id)).await;
    talk.once("empty transactional id", init.with_transactional_id(Some(text("")))).await;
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
        let producer = Sequenced { id: floodmark_wire::ProducerId(id.0), epoch: ProducerEpoch(epoch), base_sequence };
        talk.once(step, topic.produce(batch_with(&[1, 2], Codec::None, Some(producer)))).await;
    }
}
