//! Tests that use librdkafka as an independent client, and the librdkafka helpers that other tests share.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{DeliveryResult, Header, Headers, OwnedHeaders, OwnedMessage};
use rdkafka::producer::{BaseRecord, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use crate::harness::{Cluster, WAIT_TIMEOUT, eventually, wait_until};

/// Where a record is stored in its topic.
pub type PartitionAndOffset = (i32, i64);

/// A producer's delivery reports, by record number: where the record was stored, or why it failed.
#[derive(Default)]
pub struct Deliveries(pub Mutex<BTreeMap<usize, Result<PartitionAndOffset, String>>>);

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, number: usize) {
        let position = result.as_ref().map(|message| (message.partition(), message.offset()));
        self.0.lock().unwrap().insert(number, position.map_err(|(error, _)| error.to_string()));
    }
}

pub fn client_config(cluster: &Cluster, settings: &[(&str, &str)]) -> ClientConfig {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", cluster.bootstrap())
        .extend(settings.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
    config
}

pub fn idempotent_producer(cluster: &Cluster, settings: &[(&str, &str)]) -> ThreadedProducer<Deliveries> {
    client_config(cluster, settings)
        .set("enable.idempotence", "true")
        .create_with_context(Deliveries::default())
        .unwrap()
}

/// Waits for all deliveries, requires them to succeed, and returns where each record was stored, in the order of the
/// records' numbers.
pub fn flush_and_list_offsets(producer: &ThreadedProducer<Deliveries>) -> Vec<PartitionAndOffset> {
    producer.flush(WAIT_TIMEOUT).unwrap();
    producer.context().0.lock().unwrap().values().cloned().map(Result::unwrap).collect()
}

/// A consumer of `topic` in the group `readers`. It starts at the earliest offset, and commits only when told to.
pub fn group_member(cluster: &Cluster, topic: &str) -> BaseConsumer {
    let settings = [
        ("group.id", "readers"),
        ("auto.offset.reset", "earliest"),
        ("enable.auto.commit", "false"),
        ("check.crcs", "true"),
    ];
    let consumer: BaseConsumer = client_config(cluster, &settings).create().unwrap();
    consumer.subscribe(&[topic]).unwrap();
    consumer
}

/// Polls until `count` records have arrived. Errors are skipped, because librdkafka reports a lost connection as an
/// error and then carries on.
pub fn poll_records(consumer: &BaseConsumer, count: usize) -> Vec<OwnedMessage> {
    let next = || eventually("a record arrives", || Some(consumer.poll(Duration::from_secs(1))?.ok()?.detach()));
    std::iter::repeat_with(next).take(count).collect()
}

#[test]
fn a_topic_is_created_written_and_read_in_a_group_while_nodes_are_killed() {
    const RECORDS: usize = 30_000;
    let mut cluster = Cluster::start(3, &["log.segment.bytes=2000000"]);
    let admin: AdminClient<_> = client_config(&cluster, &[]).create().unwrap();
    let topics = [NewTopic::new("orders", 6, TopicReplication::Fixed(3))];
    let options = AdminOptions::new();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let created = runtime.block_on(admin.create_topics(&topics, &options));
    assert_eq!(created.unwrap(), [Ok("orders".to_owned())]);

    let producer = idempotent_producer(&cluster, &[]);
    let value = |number: usize| format!("{number:01000}");
    for number in 0..RECORDS {
        producer
            .send(BaseRecord::with_opaque_to("orders", number).key(&number.to_string()).payload(&value(number)))
            .unwrap();
        if number == RECORDS / 2 {
            wait_until("writing is under way", || !producer.context().0.lock().unwrap().is_empty());
            cluster.kill_node(1);
        }
    }
    let acknowledged: BTreeMap<_, _> =
        flush_and_list_offsets(&producer).into_iter().zip((0..RECORDS).map(value)).collect();
    assert_eq!(acknowledged.len(), RECORDS);

    let _restarted = cluster.restart_node(1);
    cluster.wait_until_in_sync("orders");
    let first = group_member(&cluster, "orders");
    let mut read = poll_records(&first, RECORDS / 3);
    cluster.kill_node(2);
    read.extend(poll_records(&first, RECORDS / 3));
    eventually("the offsets are committed", || first.commit_consumer_state(CommitMode::Sync).ok());
    drop(first);
    read.extend(poll_records(&group_member(&cluster, "orders"), RECORDS / 3));

    let read = read.iter().map(|message| {
        ((message.partition(), message.offset()), message.payload_view::<str>().unwrap().unwrap().to_owned())
    });
    assert!(read.collect::<BTreeMap<_, _>>() == acknowledged, "each record is read once, where it was acknowledged");
    let ends = cluster.partitions("orders").into_iter().map(|partition| {
        partition["logs"].as_array().unwrap().iter().filter_map(|log| log["log_end"].as_u64()).max().unwrap()
    });
    assert_eq!(ends.sum::<u64>(), RECORDS as u64, "no retry was written twice");
}

#[test]
fn timestamps_headers_and_null_or_empty_fields_survive_every_codec() {
    let cluster = Cluster::start(1, &[]);
    let padding = "compressible ".repeat(100);
    for (codec_id, codec) in (0..).zip(["none", "gzip", "snappy", "lz4", "zstd"]) {
        let producer = idempotent_producer(&cluster, &[("compression.codec", codec)]);
        let headers = OwnedHeaders::new()
            .insert(Header { key: "null", value: None::<&str> })
            .insert(Header { key: "empty", value: Some("") });
        let record =
            |number| BaseRecord::<str, str, _>::with_opaque_to(codec, number).timestamp(1000 * (number as i64 + 1));
        for record in [record(0).key(&padding).headers(headers), record(1).payload(""), record(2).key("")] {
            producer.send(record).unwrap();
        }
        assert_eq!(flush_and_list_offsets(&producer), [(0, 0), (0, 1), (0, 2)]);
        let segment =
            std::fs::read(cluster.data_directory(1).join(format!("{codec}-0/00000000000000000000.log"))).unwrap();
        // Byte 22 is the low byte of the first batch's attributes, whose lowest three bits name the codec.
        assert_eq!(segment[22] & 7, codec_id, "the batch is stored as it was compressed");

        let consumer = group_member(&cluster, codec);
        let read = poll_records(&consumer, 3);
        let fields: Vec<_> = read
            .iter()
            .map(|message| (message.timestamp().to_millis().unwrap(), message.key(), message.payload()))
            .collect();
        assert_eq!(
            fields,
            [(1000, Some(padding.as_bytes()), None), (2000, None, Some(&b""[..])), (3000, Some(&b""[..]), None)]
        );
        let headers: Vec<_> = read[0].headers().unwrap().iter().map(|header| (header.key, header.value)).collect();
        assert_eq!(headers, [("null", None), ("empty", Some(&b""[..]))]);

        let mut times = TopicPartitionList::new();
        times.add_partition_offset(codec, 0, Offset::Offset(1500)).unwrap();
        assert_eq!(consumer.offsets_for_times(times, WAIT_TIMEOUT).unwrap().elements()[0].offset(), Offset::Offset(1));
    }
}

#[test]
fn librdkafka_reads_what_our_producer_compressed_and_agrees_on_each_keys_partition() {
    let cluster = Cluster::start(1, &["num.partitions=7"]);
    let keys: Vec<_> =
        (0..40).map(|length| "kéy".repeat(length).chars().take(length + 1).collect::<String>() + "!").collect();
    for (codec, key_group) in ["none", "gzip", "snappy", "lz4", "zstd"].iter().zip(keys.chunks(8)) {
        let lines: String = key_group.iter().map(|key| format!("{key}={codec}\n")).collect();
        cluster.command(&format!("produce ours --key-separator = --compression {codec}"), &lines).output();
    }
    let producer = idempotent_producer(&cluster, &[("partitioner", "murmur2_random")]);
    for (number, key) in keys.iter().enumerate() {
        producer.send(BaseRecord::with_opaque_to("theirs", number).key(key).payload("")).unwrap();
    }
    let librdkafka_partitions: BTreeMap<_, _> = keys
        .iter()
        .map(|key| key.as_bytes().to_vec())
        .zip(flush_and_list_offsets(&producer).into_iter().map(|position| position.0))
        .collect();
    let our_records = poll_records(&group_member(&cluster, "ours"), keys.len());
    assert_eq!(
        our_records
            .iter()
            .map(|message| (message.key().unwrap().to_vec(), message.partition()))
            .collect::<BTreeMap<_, _>>(),
        librdkafka_partitions
    );
}
