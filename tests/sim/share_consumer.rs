//! A share consumer for tests. It has one share session with one broker, never retries, and sends no heartbeats, which
//! fetching does not need.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_client::{BrokerConnection, ConfigResource};
use floodmark_wire::guard::Guarded;
use floodmark_wire::records::Batches;
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::alter_share_group_offsets_request::{
    AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
};
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::share_fetch_request::{AcknowledgementBatch, FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::*;
use tokio::time::timeout;
use uuid::Uuid;

use crate::cluster::RawClient;
use crate::{Cluster, eventually};

/// Longer than a broker waits for an acknowledgement to be stored.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(7);

/// A partition's index, and an offset in it.
pub type RecordPosition = (i32, i64);

/// What a consumer says of a record, numbered as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acknowledge {
    Accept = 1,
    Release = 2,
    Reject = 3,
    Renew = 4,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeliveredRecord {
    pub position: RecordPosition,
    pub key: String,
    pub value: String,
    pub delivery_count: i16,
}

/// A ShareFetch response.
#[derive(Debug, Default)]
pub struct ShareFetched {
    pub records: Vec<DeliveredRecord>,
    /// By partition, as are the errors of the acknowledgements.
    pub errors: BTreeMap<i32, ErrorCode>,
    pub acknowledge_errors: BTreeMap<i32, ErrorCode>,
}

pub struct ShareConsumer {
    connection: BrokerConnection,
    group: ShareGroup,
    member: String,
    session_epoch: i32,
    /// The partitions that the next request adds to the session.
    added: BTreeSet<i32>,
    /// The partitions that the next request takes out of the session.
    forgotten: Vec<i32>,
    pub is_record_limit: bool,
    pub max_wait_ms: i32,
}

/// A share group that reads one topic.
#[derive(Clone)]
pub struct ShareGroup {
    client: RawClient,
    pub id: &'static str,
    topic: &'static str,
    topic_id: Uuid,
    partition_count: i32,
}

impl ShareGroup {
    /// Creates the group with these settings, at the beginning of `topic`.
    pub async fn create(cluster: &Cluster, id: &'static str, topic: &'static str, settings: &[(&str, &str)]) -> Self {
        let known = cluster.image().topic_named(topic).unwrap().clone();
        let client = cluster.raw_client();
        let group = Self { client, id, topic, topic_id: known.id.uuid(), partition_count: known.partition_count };
        let settings = Vec::from_iter(settings.iter().map(|&(name, value)| (name, Some(value))));
        cluster.client().alter_settings(ConfigResource::Group(id), &settings).await.unwrap();
        group.reset(0).await;
        group
    }

    /// Sets the start offset of every partition.
    pub async fn reset(&self, offset: i64) {
        let partitions = (0..self.partition_count).map(|index| {
            AlterShareGroupOffsetsRequestPartition::default().with_partition_index(index).with_start_offset(offset)
        });
        let topic = AlterShareGroupOffsetsRequestTopic::default().with_topic_name(text(self.topic));
        let request = AlterShareGroupOffsetsRequest::default()
            .with_group_id(text(self.id))
            .with_topics(vec![topic.with_partitions(partitions.collect())]);
        let is_done = |response: &AlterShareGroupOffsetsResponse| {
            let mut partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
            response.error_code == 0 && partitions.all(|partition| partition.error_code == 0)
        };
        self.ask_coordinator(&request, 0, is_done).await;
    }

    /// Each partition's start offset and lag.
    pub async fn offsets_and_lags(&self) -> Vec<(i64, i64)> {
        let group = DescribeShareGroupOffsetsRequestGroup::default().with_group_id(text(self.id)).with_topics(None);
        let request = DescribeShareGroupOffsetsRequest::default().with_groups(vec![group]);
        let response = self.ask_coordinator(&request, 1, |response| response.groups[0].error_code == 0).await;
        let partitions = response.groups[0].topics.iter().flat_map(|topic| &topic.partitions);
        partitions.map(|partition| (partition.start_offset, partition.lag)).collect()
    }

    /// Connects a member to `node`. Its first fetch opens a session with all the topic's partitions.
    pub async fn connect(&self, node: i32, member: &str) -> Option<ShareConsumer> {
        Some(ShareConsumer {
            connection: timeout(REQUEST_TIMEOUT, self.client.connect(node)).await.ok()??,
            group: self.clone(),
            member: member.to_owned(),
            session_epoch: 0,
            added: (0..self.partition_count).collect(),
            forgotten: Vec::new(),
            is_record_limit: true,
            max_wait_ms: 300,
        })
    }

    async fn ask_coordinator<R: Guarded>(
        &self,
        request: &R,
        version: i16,
        is_success: impl Fn(&R::Response) -> bool,
    ) -> R::Response {
        let find = FindCoordinatorRequest::default().with_key(text(self.id));
        let attempt = async || {
            let found =
                self.client.call(self.client.random_node(), &find, 3).await.filter(|found| found.error_code == 0)?;
            self.client.call(found.node_id.0, request, version).await.filter(&is_success)
        };
        eventually("the share group's coordinator responds", attempt).await
    }
}

impl ShareConsumer {
    /// Sends one ShareFetch. A partition that has an error leaves the session. `None` if the connection or the session
    /// has failed.
    pub async fn fetch(
        &mut self,
        acknowledgements: &BTreeMap<RecordPosition, Acknowledge>,
        max_records: i32,
    ) -> Option<ShareFetched> {
        let request = self.next_request(acknowledgements);
        let request = if max_records == 0 {
            request
                .with_max_bytes(0)
                .with_is_renew_ack(acknowledgements.values().any(|&kind| kind == Acknowledge::Renew))
        } else {
            request.with_max_records(max_records).with_min_bytes(1).with_max_wait_ms(self.max_wait_ms)
        };
        let response = timeout(REQUEST_TIMEOUT, self.connection.call(&request, 2)).await.ok()?.ok()?;
        if response.error_code != 0 {
            return None;
        }
        let mut fetched = ShareFetched::default();
        for partition in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let with_index = |code| Some((partition.partition_index, ErrorCode::try_from_code(code)?));
            fetched.errors.extend(with_index(partition.error_code));
            fetched.acknowledge_errors.extend(with_index(partition.acknowledge_error_code));
            fetched.records.extend(acquired_records(partition));
        }
        self.forgotten.extend(fetched.errors.keys());
        Some(fetched)
    }

    fn next_request(&mut self, acknowledgements: &BTreeMap<RecordPosition, Acknowledge>) -> ShareFetchRequest {
        let mut batches =
            BTreeMap::from_iter(std::mem::take(&mut self.added).into_iter().map(|index| (index, Vec::new())));
        for (&(index, offset), &kind) in acknowledgements {
            let batch = AcknowledgementBatch::default().with_first_offset(offset).with_last_offset(offset);
            batches.entry(index).or_default().push(batch.with_acknowledge_types(vec![kind as i8]));
        }
        let partitions = batches.into_iter().map(|(index, batches)| {
            FetchPartition::default().with_partition_index(index).with_acknowledgement_batches(batches)
        });
        let topic = FetchTopic::default().with_topic_id(self.group.topic_id).with_partitions(partitions.collect());
        let forgotten = ForgottenTopic::default().with_topic_id(self.group.topic_id);
        let request = ShareFetchRequest::default()
            .with_group_id(Some(text(self.group.id)))
            .with_member_id(Some(text(&self.member)))
            .with_share_session_epoch(self.session_epoch)
            .with_share_acquire_mode(self.is_record_limit.into())
            .with_batch_size(500)
            .with_topics(vec![topic])
            .with_forgotten_topics_data(vec![forgotten.with_partitions(std::mem::take(&mut self.forgotten))]);
        self.session_epoch += 1;
        request
    }
}

/// Panics unless the response has a record for each acquired offset.
fn acquired_records(partition: &PartitionData) -> Vec<DeliveredRecord> {
    let as_text = |field: Option<&[u8]>| String::from_utf8(field.unwrap_or_default().to_vec()).unwrap();
    let mut contents = BTreeMap::new();
    for batch in Batches(partition.records.clone().unwrap()) {
        for record in batch.unwrap().records(usize::MAX).unwrap().iter().map(Result::unwrap) {
            contents.insert(record.offset.0, (as_text(record.key), as_text(record.value)));
        }
    }
    let mut records = Vec::new();
    for range in &partition.acquired_records {
        for offset in range.first_offset..=range.last_offset {
            let (key, value) = contents.remove(&offset).expect("an acquired offset has no record, or comes twice");
            let position = (partition.partition_index, offset);
            records.push(DeliveredRecord { position, key, value, delivery_count: range.delivery_count });
        }
    }
    records
}
