//! Single requests to partition 0 of the topic `t`, with no retries.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_client::{
    BrokerConnection, ConfigResource, Consumer, NewTopic, Producer, ProducerOptions, ProducerRecord, StartAt,
};
use floodmark_host::OpenMode;
use floodmark_metadata::Partition;
use floodmark_sim::{Cluster, eventually};
use floodmark_wire::records::{BatchBuilder, BatchProducer, Batches, Codec};
use floodmark_wire::{ErrorCode, NodeId, PartitionId, ProducerEpoch, ProducerId, text};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    BrokerId, FetchRequest, FetchResponse, ListOffsetsRequest, ProduceRequest, ProduceResponse,
};
use tokio::time::sleep;

pub const ACKS_ALL: i16 = -1;
pub const LATEST: i64 = -1;
/// Long enough for anything that is going to happen without a timer to have happened.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);

/// Creates `t`, with a partition for each list of replicas, and waits until its brokers know.
pub async fn create_topic(cluster: &Cluster, assignment: &[&[i32]]) {
    let replicas = assignment.iter().map(|ids| ids.iter().copied().map(NodeId).collect()).collect();
    cluster
        .client()
        .create_topic(&NewTopic { name: "t".to_owned(), assignment: replicas, ..NewTopic::default() })
        .await
        .unwrap();
    for &id in assignment.concat().iter().filter(|&&id| cluster.is_running(id)) {
        eventually("the topic is known", async || cluster.client_via(&[id]).fetch_topic_metadata("t").await.ok()).await;
    }
}

/// Waits until node `asked` reports this leader and ISR.
pub async fn wait_for_leader_and_isr(cluster: &Cluster, asked: i32, leader: i32, in_sync: &[i32]) {
    let client = cluster.client_via(&[asked]);
    eventually(&format!("{leader} leads {in_sync:?}"), async || {
        let partition = client.fetch_topic_metadata("t").await.ok()?.partitions.remove(&0)?;
        (NodeId::to_wire(partition.leader) == leader
            && partition.in_sync_replicas.iter().map(|id| id.0).eq(in_sync.iter().copied()))
        .then_some(())
    })
    .await;
}

/// The partition's newest record.
pub fn partition_state(cluster: &Cluster) -> Arc<Partition> {
    let image = cluster.image();
    image.partition(PartitionId::new(image.topic_named("t").unwrap().id, 0)).unwrap().clone()
}

/// Waits until the controller has decided on this leader and ISR, whoever has heard of that.
pub async fn wait_for_controller_decision(cluster: &Cluster, leader: i32, in_sync: &[i32]) {
    let is_so = |partition: &Partition| {
        NodeId::to_wire(partition.leader) == leader
            && partition.in_sync_replicas.iter().map(|id| id.0).eq(in_sync.iter().copied())
    };
    eventually(&format!("{leader} is to lead {in_sync:?}"), async || is_so(&partition_state(cluster)).then_some(()))
        .await;
}

pub async fn controller_id(cluster: &Cluster, asked: i32) -> i32 {
    cluster.client_via(&[asked]).describe_quorum().await.unwrap().leader.0
}

pub async fn set_topic_setting(cluster: &Cluster, name: &str, value: &str) {
    cluster.client().alter_settings(ConfigResource::Topic("t"), &[(name, Some(value))]).await.unwrap();
}

/// Turns write caching on for `t`, and waits until its leader has stopped syncing each write.
pub async fn enable_write_caching(cluster: &Cluster) {
    set_topic_setting(cluster, "write.caching", "true").await;
    wait_for_write_caching(cluster).await;
}

pub async fn wait_for_write_caching(cluster: &Cluster) {
    eventually("writes are cached", async || (!partition_state(cluster).is_durable).then_some(())).await;
    sleep(Duration::from_millis(100)).await;
}

pub const FIRST_SEGMENT: &str = "/data/t-0/00000000000000000000.log";

/// Cuts a node's power, with the worst luck: its first segment keeps only this many batches of one letter.
pub async fn cut_power_keeping_batches(cluster: &mut Cluster, id: i32, batches: usize) {
    cut_power_keeping_bytes(cluster, id, batches * batch(&["a"]).len()).await;
}

pub async fn cut_power_keeping_bytes(cluster: &mut Cluster, id: i32, bytes: usize) {
    cluster.kill(id).await;
    let segment = cluster.disk(id).open(Path::new(FIRST_SEGMENT), OpenMode::Existing).unwrap();
    segment.truncate(bytes as u64).and_then(|()| segment.fsync()).unwrap();
    ["/data/t-0", "/data"].into_iter().for_each(|directory| cluster.disk(id).fsync_dir(Path::new(directory)).unwrap());
    cluster.disk(id).open(Path::new("/data/t-0/partition.metadata"), OpenMode::Existing).unwrap().fsync().unwrap();
    cluster.cut_power(id).await;
}

pub fn assert_identical_logs(cluster: &Cluster, ids: &[i32]) {
    let first = cluster.log_bytes(ids[0], "t-0");
    assert!(
        !first.is_empty() && ids.iter().all(|&id| cluster.log_bytes(id, "t-0") == first),
        "the logs of {ids:?} differ"
    );
}

pub fn batch(values: &[&str]) -> Bytes {
    sequenced_batch(values, None)
}

/// A batch of producer 7, with its epoch and first sequence.
pub fn sequenced_batch(values: &[&str], sequence: Option<(i16, i32)>) -> Bytes {
    let mut builder = BatchBuilder::default();
    for value in values {
        builder.push(1, None, Some(value.as_bytes()));
    }
    let producer = sequence.map(|(epoch, base_sequence)| BatchProducer {
        id: ProducerId(7),
        epoch: ProducerEpoch(epoch),
        base_sequence,
    });
    builder.finish(Codec::None, producer).to_bytes()
}

pub fn produce_request(acks: i16, records: Bytes) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(records));
    let topic = TopicProduceData::default().with_name(text("t")).with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(acks).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

pub fn produced_offset(response: &ProduceResponse) -> Result<i64, ErrorCode> {
    let answer = &response.responses[0].partition_responses[0];
    answer.error_code.err().map_or(Ok(answer.base_offset), Err)
}

pub async fn produce(connection: &mut BrokerConnection, acks: i16, records: Bytes) -> Result<i64, ErrorCode> {
    produced_offset(&connection.call(&produce_request(acks, records), 9).await.unwrap())
}

/// A write that is given two seconds.
pub async fn try_produce(connection: &mut BrokerConnection, records: Bytes) -> Result<i64, ErrorCode> {
    produced_offset(&connection.call(&produce_request(ACKS_ALL, records).with_timeout_ms(2000), 9).await.unwrap())
}

/// Writes each value in a batch of its own.
pub async fn produce_each(connection: &mut BrokerConnection, acks: i16, values: &[&str]) {
    for value in values {
        produce(connection, acks, batch(&[value])).await.unwrap();
    }
}

/// From each of these partitions and offsets.
pub fn fetch_request(positions: &[(i32, i64)]) -> FetchRequest {
    let partitions = positions.iter().map(|&(index, offset)| {
        FetchPartition::default().with_partition(index).with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
    });
    let topic = FetchTopic::default().with_topic(text("t")).with_partitions(partitions.collect());
    FetchRequest::default().with_min_bytes(1).with_topics(if positions.is_empty() { vec![] } else { vec![topic] })
}

/// Each partition in a reply, with its values or its error.
pub fn fetched_values(response: &FetchResponse) -> Vec<(i32, Result<Vec<String>, ErrorCode>)> {
    let values = |records: Bytes| {
        let readers: Vec<_> = Batches(records).map(|batch| batch.unwrap().records(1 << 20).unwrap()).collect();
        readers
            .iter()
            .flat_map(|reader| reader.iter())
            .map(|record| String::from_utf8(record.unwrap().value.unwrap().to_vec()).unwrap())
            .collect()
    };
    let partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
    partitions
        .map(|data| {
            (data.partition_index, data.error_code.err().map_or(Ok(values(data.records.clone().unwrap())), Err))
        })
        .collect()
}

/// The values from `offset` on, joined.
pub async fn fetch(connection: &mut BrokerConnection, offset: i64) -> Result<String, ErrorCode> {
    fetched_values(&connection.call(&fetch_request(&[(0, offset)]), 12).await.unwrap())
        .remove(0)
        .1
        .map(|values| values.concat())
}

pub fn list_offsets_request(timestamp: i64) -> ListOffsetsRequest {
    let topic = ListOffsetsTopic::default()
        .with_name(text("t"))
        .with_partitions(vec![ListOffsetsPartition::default().with_timestamp(timestamp)]);
    ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic])
}

/// An offset and its timestamp.
pub async fn list_offset(connection: &mut BrokerConnection, timestamp: i64) -> Result<(i64, i64), ErrorCode> {
    let answer =
        connection.call(&list_offsets_request(timestamp), 7).await.unwrap().topics.remove(0).partitions.remove(0);
    answer.error_code.err().map_or(Ok((answer.offset, answer.timestamp)), Err)
}

/// Each replica's log end and high watermark.
pub async fn replica_offsets(cluster: &Cluster) -> Vec<(i64, i64)> {
    let client = cluster.client();
    let seen = client.fetch_metadata(Some(&["t"]), false).await.unwrap();
    let logs = client.describe_topic(&seen, &seen.topics[0]).await.unwrap().partitions.remove(0).logs;
    logs.iter().map(|log| (log.log_end.unwrap_or(-1), log.high_watermark.unwrap_or(-1))).collect()
}

pub async fn wait_for_replica_offsets(cluster: &Cluster, expected: &[(i64, i64)]) {
    eventually(&format!("the replicas are at {expected:?}"), async || {
        (replica_offsets(cluster).await == expected).then_some(())
    })
    .await;
}

/// All that partition 0 of `t` holds, from whichever node leads it.
pub async fn read_all(cluster: &Cluster) -> String {
    let end = cluster.client().resolve_offsets("t", &[0], StartAt::Latest).await.unwrap()[&0];
    let (mut consumer, mut all) =
        (Consumer::new(cluster.client(), "t", Some(&[0]), StartAt::Earliest).await.unwrap(), String::new());
    while consumer.positions()[&0] < end {
        all.extend(
            consumer.poll().await.unwrap().iter().map(|record| str::from_utf8(record.value.as_ref().unwrap()).unwrap()),
        );
    }
    all
}

pub async fn voter_ids(cluster: &Cluster) -> Vec<i32> {
    let client = cluster.client();
    client.backoff().retry(|| client.describe_quorum()).await.unwrap().voters.iter().map(|voter| voter.node.0).collect()
}

pub async fn add_voter(cluster: &Cluster, id: i32) {
    let client = cluster.client();
    client.backoff().retry(|| client.add_voter(NodeId(id))).await.unwrap();
}

/// Creates a topic with one replica, which takes a quorum that works.
pub async fn create_named_topic(cluster: &Cluster, asked: i32, name: &str) {
    let topic = NewTopic { name: name.to_owned(), replication_factor: Some(1), ..NewTopic::default() };
    let client = cluster.client_via(&[asked]);
    eventually(&format!("the topic {name} is created"), async || {
        // An attempt that timed out may have succeeded, so the metadata has the last word.
        let _ = client.create_topic(&topic).await;
        client.fetch_topic_metadata(name).await.ok()
    })
    .await;
}

pub async fn wait_for_log_line(cluster: &Cluster, text: &str) {
    eventually(&format!("a node logs {text:?}"), async || cluster.world.log.contains(text).then_some(())).await;
}

/// The kinds of what `floodmark health` would say of one broker's stored data.
pub async fn storage_findings(cluster: &Cluster, id: i32) -> Vec<String> {
    let findings = cluster.client().fetch_storage_findings(NodeId(id)).await.unwrap();
    findings.into_iter().map(|finding| finding.kind).collect()
}

/// Writes one key at a time to `t`, with `None` for a tombstone.
pub async fn keyed_writer(cluster: &Cluster) -> impl AsyncFnMut(&str, Option<&[u8]>) + use<> {
    let mut producer = Producer::new(cluster.client(), "t", ProducerOptions::default()).await.unwrap();
    async move |key: &str, value: Option<&[u8]>| {
        producer.push(ProducerRecord { key: Some(key.as_bytes()), value, headers: &[] });
        producer.flush().await.unwrap();
    }
}

pub async fn write_keyed(cluster: &Cluster, key: &str, value: Option<&str>) {
    let mut write = keyed_writer(cluster).await;
    write(key, value.map(str::as_bytes)).await;
}

/// Whether some file that node `id` keeps aside for `t-0` has these bytes.
pub fn is_quarantined(cluster: &Cluster, id: i32, wanted: &[u8]) -> bool {
    let disk = cluster.disk(id);
    let folder = Path::new("/data/t-0");
    let names = disk.list(folder).unwrap().into_iter().filter(|name| name.ends_with(".kept"));
    let mut contents = names.map(|name| disk.read(&folder.join(name), u64::MAX).unwrap().unwrap());
    contents.any(|content| content.windows(wanted.len()).any(|bytes| bytes == wanted))
}
