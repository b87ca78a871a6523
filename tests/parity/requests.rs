//! Request builders and set-up steps that several scenarios share.

use bytes::Bytes;
use floodmark_wire::records::{BatchBuilder, BatchProducer, Batches, Codec, TransactionMarker};
use floodmark_wire::text;
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::client::ParityClient;

/// The ListOffsets timestamp that asks for the latest offset.
pub const LATEST: i64 = -1;
/// The ListOffsets timestamp that asks for the earliest offset.
pub const EARLIEST: i64 = -2;

/// A topic's name and id. Older request versions use the name, and newer ones the id.
#[derive(Clone, Copy)]
pub struct TestTopic {
    pub name: &'static str,
    pub id: Uuid,
}

/// A topic that never exists.
pub const MISSING_TOPIC: TestTopic = TestTopic { name: "missing", id: Uuid::from_u128(7) };

pub fn new_topic(name: &str, assignment: &[&[i32]], settings: &[(&str, &str)]) -> CreatableTopic {
    let replicas = (0..).zip(assignment).map(|(index, ids)| {
        CreatableReplicaAssignment::default()
            .with_partition_index(index)
            .with_broker_ids(ids.iter().copied().map(BrokerId).collect())
    });
    let configs = settings
        .iter()
        .map(|(name, value)| CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value))));
    let topic = CreatableTopic::default().with_name(text(name)).with_num_partitions(-1).with_replication_factor(-1);
    topic.with_assignments(replicas.collect()).with_configs(configs.collect())
}

pub fn create_topics(topics: Vec<CreatableTopic>) -> CreateTopicsRequest {
    CreateTopicsRequest::default().with_topics(topics)
}

pub fn metadata(names: &[&str]) -> MetadataRequest {
    let topics = names.iter().map(|name| MetadataRequestTopic::default().with_name(Some(text(name))));
    MetadataRequest::default().with_topics(Some(topics.collect()))
}

impl ParityClient {
    /// Creates a topic whose partitions are all led by node 1, and leaves the client connected to node 1. Records never
    /// expire unless `settings` has `retention.ms`.
    pub async fn create_topic(
        &mut self,
        name: &'static str,
        partitions: usize,
        settings: &[(&str, &str)],
    ) -> TestTopic {
        let mut settings = settings.to_vec();
        if settings.iter().all(|(name, _)| *name != "retention.ms") {
            settings.push(("retention.ms", "-1"));
        }
        let assignment = vec![&[1, 2, 3][..]; partitions];
        let created = self.call_unrecorded(7, &create_topics(vec![new_topic(name, &assignment, &settings)])).await;
        assert_eq!(created.topics[0].error_code, 0, "{created:?}");
        let topic = TestTopic { name, id: created.topics[0].topic_id };
        self.wait_for_partition_count(name, partitions).await;
        self.connect_to(1).await;
        self.retry_until(7, &topic.list_offset(LATEST), |response| response.topics[0].partitions[0].error_code == 0)
            .await;
        topic
    }

    pub async fn wait_for_partition_count(&mut self, name: &str, count: usize) {
        let request = metadata(&[name]).with_allow_auto_topic_creation(false);
        self.retry_on_all_brokers_until(12, &request, |response| response.topics[0].partitions.len() == count).await;
    }

    pub async fn produce_unrecorded(&mut self, topic: TestTopic, records: Bytes) {
        let response = self.call_unrecorded(9, &topic.produce(records)).await;
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0, "{response:?}");
    }

    /// Sends a Fetch, and records the response with its batches rendered as text. The raw bytes cannot be compared,
    /// since they hold wall-clock times and depend on the compressor.
    pub async fn record_fetch(&mut self, step: &str, version: i16, request: FetchRequest) -> FetchResponse {
        let mut response = self.call_unrecorded(version, &request).await;
        for records in response
            .responses
            .iter_mut()
            .flat_map(|topic| &mut topic.partitions)
            .flat_map(|partition| &mut partition.records)
        {
            *records = describe_batches(records.clone()).into();
        }
        self.record_response::<FetchRequest>(step, version, &response);
        response
    }

    /// Connects to the group coordinator, and waits until it has loaded. `__consumer_offsets` has one partition, so one
    /// broker coordinates every group.
    pub async fn connect_to_group_coordinator(&mut self) {
        let found = self
            .retry_until(3, &FindCoordinatorRequest::default().with_key(text("any")), |response| {
                response.error_code == 0
            })
            .await;
        self.connect_to(found.node_id.0).await;
        self.retry_until(7, &fetch_offsets("any", None, 7), |response| response.error_code == 0).await;
    }
}

/// Renders record batches as text. Keys, values and headers are shortened to eight characters.
pub fn describe_batches(records: Bytes) -> String {
    let field = |field: Option<&[u8]>| {
        field.map_or("null".to_owned(), |bytes| format!("'{:.8}'", String::from_utf8_lossy(bytes)))
    };
    let batches = Batches(records).map(|batch| {
        let batch = batch.unwrap();
        let mut text = String::new();
        let header = batch.header();
        if let Some(TransactionMarker { producer, result, .. }) = batch.marker() {
            return format!("[{result:?} at {} in epoch {}]", header.base_offset, producer.epoch);
        }
        for record in batch.records(1 << 20).unwrap().iter().map(Result::unwrap) {
            let time = if header.has_log_append_time() { "now".to_owned() } else { record.timestamp.to_string() };
            text += &format!(" {}@{time}:{}={}", record.offset, field(record.key), field(record.value));
            text.extend(record.headers().map(|(name, value)| format!("+{}={}", field(Some(name)), field(value))));
        }
        format!("[{} epoch {}{text}]", header.codec().unwrap().name(), header.leader_epoch)
    });
    batches.collect()
}

/// An uncompressed batch with one record for each timestamp.
pub fn batch(timestamps: &[i64]) -> Bytes {
    batch_with(timestamps, Codec::None, None)
}

pub fn batch_with(timestamps: &[i64], codec: Codec, producer: Option<BatchProducer>) -> Bytes {
    let mut builder = BatchBuilder::default();
    for &time in timestamps {
        builder.push(time, None, Some(b"v"));
    }
    builder.finish(codec, producer).to_bytes()
}

/// Builders of requests for partition 0 of the topic.
impl TestTopic {
    pub fn produce(self, records: Bytes) -> ProduceRequest {
        let partition = PartitionProduceData::default().with_records(Some(records));
        let topic = TopicProduceData::default().with_name(text(self.name)).with_topic_id(self.id);
        ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(30_000)
            .with_topic_data(vec![topic.with_partition_data(vec![partition])])
    }

    pub fn fetch(self, offset: i64) -> FetchRequest {
        self.fetch_with(FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(1 << 20))
    }

    pub fn fetch_with(self, partition: FetchPartition) -> FetchRequest {
        let topic = FetchTopic::default().with_topic(text(self.name)).with_topic_id(self.id);
        FetchRequest::default().with_topics(vec![topic.with_partitions(vec![partition])])
    }

    pub fn list_offset(self, timestamp: i64) -> ListOffsetsRequest {
        let partitions = vec![ListOffsetsPartition::default().with_timestamp(timestamp)];
        let topic = ListOffsetsTopic::default().with_name(text(self.name)).with_partitions(partitions);
        ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic])
    }

    pub fn commit(self, group: &str, offset: i64) -> OffsetCommitRequest {
        let partition = OffsetCommitRequestPartition::default()
            .with_committed_offset(offset)
            .with_committed_metadata(Some(text("note")));
        let topic = OffsetCommitRequestTopic::default().with_name(text(self.name)).with_topic_id(self.id);
        OffsetCommitRequest::default()
            .with_group_id(text(group))
            .with_topics(vec![topic.with_partitions(vec![partition])])
    }
}

/// An OffsetFetch for partitions 0 and 1 of `topic`, or for all of the group's offsets if `topic` is `None`.
pub fn fetch_offsets(group: &str, topic: Option<TestTopic>, version: i16) -> OffsetFetchRequest {
    let name = topic.map(|topic| text(topic.name));
    let request = OffsetFetchRequest::default();
    if version < 8 {
        let topics = name
            .map(|name| vec![OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(vec![0, 1])]);
        return request.with_group_id(text(group)).with_topics(topics);
    }
    let topics = topic.map(|TestTopic { name, id }| {
        let topic = OffsetFetchRequestTopics::default().with_name(text(name)).with_topic_id(id);
        vec![topic.with_partition_indexes(vec![0, 1])]
    });
    request.with_groups(vec![OffsetFetchRequestGroup::default().with_group_id(text(group)).with_topics(topics)])
}
