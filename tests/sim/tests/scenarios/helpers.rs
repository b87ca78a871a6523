//! Helpers that the scenarios share. Unless one says otherwise, it works on partition 0 of the topic `t`. Those that
//! take a connection never retry, so a test sees exactly what that broker responds.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use floodmark_client::{
    BrokerConnection, Client, ConfigResource, Consumer, NewTopic, Producer, ProducerOptions, ProducerRecord, StartAt,
};
use floodmark_host::OpenMode;
use floodmark_inspection::{HealthProblem, OperatorQuery};
use floodmark_metadata::Partition;
use floodmark_sim::{Cluster, eventually};
use floodmark_wire::records::{BatchBuilder, BatchProducer, Batches, Codec};
use floodmark_wire::{ApiError, ErrorCode, NodeId, PartitionId, ProducerEpoch, ProducerId, text};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    BrokerId, FetchRequest, FetchResponse, ListOffsetsRequest, ProduceRequest, ProduceResponse,
};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

pub const ACKS_ALL: i16 = -1;
/// The timestamp with which ListOffsets asks for the latest offset.
pub const LATEST: i64 = -1;
/// Long enough for the cluster to finish any work that does not wait for a timer.
pub const SETTLE_TIME: Duration = Duration::from_secs(2);

/// Creates the topic `t` with one partition for each list of replicas, and waits until its running replicas know of it.
pub async fn create_topic(cluster: &Cluster, assignment: &[&[i32]]) {
    let replicas = assignment.iter().map(|ids| ids.iter().copied().map(NodeId).collect()).collect();
    let topic = NewTopic { name: "t".to_owned(), assignment: replicas, ..NewTopic::default() };
    cluster.client().create_topic(&topic).await.unwrap();
    for &id in assignment.concat().iter().filter(|&&id| cluster.is_running(id)) {
        eventually("the topic is known", async || cluster.client_via(&[id]).fetch_topic_metadata("t").await.ok()).await;
    }
}

/// Waits until the Metadata response of node `via` has this leader and this ISR, in this order.
pub async fn wait_for_leader_and_isr(cluster: &Cluster, via: i32, leader: i32, isr: &[i32]) {
    let client = cluster.client_via(&[via]);
    eventually(&format!("node {via} reports leader {leader} and ISR {isr:?}"), async || {
        let partition = client.fetch_topic_metadata("t").await.ok()?.partitions.remove(&0)?;
        let has_isr = partition.in_sync_replicas.iter().map(|id| id.0).eq(isr.iter().copied());
        (NodeId::to_wire(partition.leader) == leader && has_isr).then_some(())
    })
    .await;
}

/// The partition's state in the newest metadata that any node has applied.
pub fn partition_state(cluster: &Cluster) -> Arc<Partition> {
    let image = cluster.image();
    image.partition(PartitionId::new(image.topic_named("t").unwrap().id, 0)).unwrap().clone()
}

/// Waits until the controller has committed this leader (-1 for none) and ISR, even if no broker knows of that yet.
pub async fn wait_for_controller_decision(cluster: &Cluster, leader: i32, isr: &[i32]) {
    let is_expected = |partition: &Partition| {
        NodeId::to_wire(partition.leader) == leader
            && partition.in_sync_replicas.iter().map(|id| id.0).eq(isr.iter().copied())
    };
    let condition = format!("the controller has chosen leader {leader} and ISR {isr:?}");
    eventually(&condition, async || is_expected(&partition_state(cluster)).then_some(())).await;
}

/// The id of the active controller, according to node `via`.
pub async fn controller_id(cluster: &Cluster, via: i32) -> i32 {
    cluster.client_via(&[via]).describe_quorum().await.unwrap().leader.0
}

pub async fn set_topic_setting(cluster: &Cluster, name: &str, value: &str) {
    cluster.client().alter_settings(ConfigResource::Topic("t"), &[(name, Some(value))]).await.unwrap();
}

/// Turns write caching on for `t`, and waits until its leader has stopped flushing each write.
pub async fn enable_write_caching(cluster: &Cluster) {
    set_topic_setting(cluster, "write.caching", "true").await;
    wait_for_write_caching(cluster).await;
}

/// Waits until the partition is no longer marked durable, and gives its replicas time to learn of that.
pub async fn wait_for_write_caching(cluster: &Cluster) {
    eventually("writes are cached", async || (!partition_state(cluster).is_durable).then_some(())).await;
    sleep(Duration::from_millis(100)).await;
}

/// The position of the value in a batch that holds one one-letter value.
pub const VALUE_POSITION: usize = 67;
pub const FIRST_SEGMENT: &str = "/data/t-0/00000000000000000000.log";

/// Cuts a node's power so that its first segment keeps exactly `batches` batches. Each must hold one one-letter value.
pub async fn cut_power_keeping_batches(cluster: &mut Cluster, id: i32, batches: usize) {
    cut_power_keeping_bytes(cluster, id, batches * batch(&["a"]).len()).await;
}

/// Cuts a node's power so that its first segment keeps exactly its first `bytes` bytes.
pub async fn cut_power_keeping_bytes(cluster: &mut Cluster, id: i32, bytes: usize) {
    cluster.kill(id).await;
    let segment = cluster.disk(id).open(Path::new(FIRST_SEGMENT), OpenMode::Existing).unwrap();
    segment.truncate(bytes as u64).unwrap();
    // Flush all that is to survive, so that the power cut has nothing to decide at random.
    segment.fsync().unwrap();
    for directory in ["/data/t-0", "/data"] {
        cluster.disk(id).fsync_dir(Path::new(directory)).unwrap();
    }
    cluster.disk(id).open(Path::new("/data/t-0/partition.metadata"), OpenMode::Existing).unwrap().fsync().unwrap();
    cluster.cut_power(id).await;
}

/// Asserts that these nodes' logs are not empty, and are the same byte for byte.
pub fn assert_identical_logs(cluster: &Cluster, ids: &[i32]) {
    let first = cluster.log_bytes(ids[0], "t-0");
    assert!(
        !first.is_empty() && ids.iter().all(|&id| cluster.log_bytes(id, "t-0") == first),
        "the logs of {ids:?} differ"
    );
}

/// A batch without a producer id, with one record for each value.
pub fn batch(values: &[&str]) -> Bytes {
    sequenced_batch(values, None)
}

/// A batch with one record for each value. With `sequence`, which is a producer epoch and a base sequence, the batch
/// comes from the idempotent producer 7.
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

/// The base offset or the error of the first partition in a Produce response.
pub fn produced_offset(response: &ProduceResponse) -> Result<i64, ErrorCode> {
    let partition = &response.responses[0].partition_responses[0];
    partition.error_code.err().map_or(Ok(partition.base_offset), Err)
}

/// Sends one Produce request with a timeout of a minute, and returns the base offset.
pub async fn produce(connection: &mut BrokerConnection, acks: i16, records: Bytes) -> Result<i64, ErrorCode> {
    produced_offset(&connection.call(&produce_request(acks, records), 9).await.unwrap())
}

/// Sends one Produce request with acks=all and a timeout of two seconds, for a write that may time out.
pub async fn try_produce(connection: &mut BrokerConnection, records: Bytes) -> Result<i64, ErrorCode> {
    produced_offset(&connection.call(&produce_request(ACKS_ALL, records).with_timeout_ms(2000), 9).await.unwrap())
}

/// Writes each value in a batch of its own.
pub async fn produce_each(connection: &mut BrokerConnection, acks: i16, values: &[&str]) {
    for value in values {
        produce(connection, acks, batch(&[value])).await.unwrap();
    }
}

/// A Fetch request for these pairs of partition index and offset.
pub fn fetch_request(positions: &[(i32, i64)]) -> FetchRequest {
    let partitions = positions.iter().map(|&(index, offset)| {
        FetchPartition::default().with_partition(index).with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
    });
    let topic = FetchTopic::default().with_topic(text("t")).with_partitions(partitions.collect());
    FetchRequest::default().with_min_bytes(1).with_topics(if positions.is_empty() { vec![] } else { vec![topic] })
}

/// The index of each partition in a Fetch response, with its record values or its error.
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

/// Sends one Fetch request from `offset`, and returns the record values concatenated.
pub async fn fetch(connection: &mut BrokerConnection, offset: i64) -> Result<String, ErrorCode> {
    let response = connection.call(&fetch_request(&[(0, offset)]), 12).await.unwrap();
    let (_, values) = fetched_values(&response).remove(0);
    Ok(values?.concat())
}

pub fn list_offsets_request(timestamp: i64) -> ListOffsetsRequest {
    let topic = ListOffsetsTopic::default()
        .with_name(text("t"))
        .with_partitions(vec![ListOffsetsPartition::default().with_timestamp(timestamp)]);
    ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic])
}

/// Sends one ListOffsets request, and returns the offset and its timestamp.
pub async fn list_offset(connection: &mut BrokerConnection, timestamp: i64) -> Result<(i64, i64), ErrorCode> {
    let partition =
        connection.call(&list_offsets_request(timestamp), 7).await.unwrap().topics.remove(0).partitions.remove(0);
    partition.error_code.err().map_or(Ok((partition.offset, partition.timestamp)), Err)
}

/// Each replica's log end offset and high watermark, or -1 where it is unknown.
pub async fn replica_offsets(cluster: &Cluster) -> Vec<(i64, i64)> {
    let client = cluster.client();
    let metadata = client.fetch_metadata(Some(&["t"]), false).await.unwrap();
    let logs = client.describe_topic(&metadata, &metadata.topics[0]).await.unwrap().partitions.remove(0).logs;
    logs.iter().map(|log| (log.log_end.unwrap_or(-1), log.high_watermark.unwrap_or(-1))).collect()
}

pub async fn wait_for_replica_offsets(cluster: &Cluster, expected: &[(i64, i64)]) {
    eventually(&format!("the replicas are at {expected:?}"), async || {
        (replica_offsets(cluster).await == expected).then_some(())
    })
    .await;
}

/// Consumes the whole partition from whichever node leads it, and returns the record values concatenated.
pub async fn read_all(cluster: &Cluster) -> String {
    let end = cluster.client().resolve_offsets("t", &[0], StartAt::Latest).await.unwrap()[&0];
    let mut consumer = Consumer::new(cluster.client(), "t", Some(&[0]), StartAt::Earliest).await.unwrap();
    let mut values = String::new();
    while consumer.positions()[&0] < end {
        for record in consumer.poll().await.unwrap() {
            values.push_str(str::from_utf8(record.value.as_ref().unwrap()).unwrap());
        }
    }
    values
}

pub async fn voter_ids(cluster: &Cluster) -> Vec<i32> {
    let client = cluster.client();
    client.backoff().retry(|| client.describe_quorum()).await.unwrap().voters.iter().map(|voter| voter.node.0).collect()
}

pub async fn add_voter(cluster: &Cluster, id: i32) {
    let client = cluster.client();
    client.backoff().retry(|| client.add_voter(NodeId(id))).await.unwrap();
}

/// Creates a topic with one replica through node `via`, with retries. Tests use this to make a metadata change, and to
/// prove that the quorum works.
pub async fn create_named_topic(cluster: &Cluster, via: i32, name: &str) {
    let topic = NewTopic { name: name.to_owned(), replication_factor: Some(1), ..NewTopic::default() };
    let client = cluster.client_via(&[via]);
    eventually(&format!("the topic {name} is created"), async || {
        // An attempt that timed out may still have succeeded, so ignore the result and check the metadata.
        let _ = client.create_topic(&topic).await;
        client.fetch_topic_metadata(name).await.ok()
    })
    .await;
}

pub async fn wait_for_log_line(cluster: &Cluster, text: &str) {
    eventually(&format!("a node logs {text:?}"), async || cluster.world.log.contains(text).then_some(())).await;
}

/// The kinds of the problems that `floodmark health` would report about one broker's stored data.
pub async fn storage_findings(cluster: &Cluster, id: i32) -> Vec<String> {
    let problems = fetch_storage_problems(&cluster.client(), id).await.unwrap();
    problems.into_iter().map(|problem| problem.kind).collect()
}

pub async fn fetch_storage_problems(client: &Client, id: i32) -> floodmark_client::Result<Vec<HealthProblem>> {
    ask(client, id, OperatorQuery::StorageProblems).await
}

/// Sends an operator query to one broker.
pub async fn ask<T: DeserializeOwned>(client: &Client, id: i32, query: OperatorQuery) -> floodmark_client::Result<T> {
    let answer = client.send_operator_query(Some(NodeId(id)), serde_json::to_vec(&query).unwrap().into()).await?;
    Ok(serde_json::from_slice::<Result<T, ApiError>>(&answer.unwrap()).unwrap()?)
}

/// Writes one record without a key to `topic` with a new producer, which finds the leader and retries.
pub async fn produce_with_retries(cluster: &Cluster, topic: &str, value: &[u8]) {
    let mut producer = Producer::new(cluster.client(), topic, ProducerOptions::default()).await.unwrap();
    producer.push(ProducerRecord { value: Some(value), ..ProducerRecord::default() });
    producer.flush().await.unwrap();
}

/// Returns a function that writes one key and value to `t` with retries. A value of `None` is a tombstone.
pub async fn keyed_writer(cluster: &Cluster) -> impl AsyncFnMut(&str, Option<&[u8]>) + use<> {
    let mut producer = Producer::new(cluster.client(), "t", ProducerOptions::default()).await.unwrap();
    async move |key: &str, value: Option<&[u8]>| {
        producer.push(ProducerRecord { key: Some(key.as_bytes()), value, headers: &[] });
        producer.flush().await.unwrap();
    }
}

/// Writes one key and value to `t` with a new producer. A value of `None` is a tombstone.
pub async fn write_keyed(cluster: &Cluster, key: &str, value: Option<&str>) {
    let mut write = keyed_writer(cluster).await;
    write(key, value.map(str::as_bytes)).await;
}

/// Whether any quarantined file of `t-0` on node `id` contains these bytes.
pub fn is_quarantined(cluster: &Cluster, id: i32, wanted: &[u8]) -> bool {
    let disk = cluster.disk(id);
    let folder = Path::new("/data/t-0");
    let names = disk.list(folder).unwrap().into_iter().filter(|name| name.ends_with(".kept"));
    let mut contents = names.map(|name| disk.read(&folder.join(name), u64::MAX).unwrap().unwrap());
    contents.any(|content| content.windows(wanted.len()).any(|bytes| bytes == wanted))
}

/// The paths of the files of the write-ahead log in a node's first data directory, oldest first.
pub fn wal_files(cluster: &Cluster, id: i32) -> Vec<PathBuf> {
    let names = cluster.disk(id).list(Path::new("/data")).unwrap();
    names.iter().filter(|name| name.ends_with(".wal")).map(|name| Path::new("/data").join(name)).collect()
}

/// Waits until a node's write-ahead log holds no entry, so that its records are in their segments alone.
pub async fn wait_until_wal_is_empty(cluster: &Cluster, id: i32) {
    let is_empty =
        |path: &PathBuf| cluster.disk(id).read(path, u64::MAX).unwrap().unwrap().iter().all(|&byte| byte == 0);
    eventually("the write-ahead log is empty", async || wal_files(cluster, id).iter().all(is_empty).then_some(()))
        .await;
}
