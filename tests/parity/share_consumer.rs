//! The requests of a share consumer, and a share session to send them in.

use std::time::{Duration, Instant};

use floodmark_client::BrokerConnection;
use floodmark_wire::text;
use kafka_protocol::messages::alter_share_group_offsets_request::{
    AlterShareGroupOffsetsRequestPartition, AlterShareGroupOffsetsRequestTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic;
use kafka_protocol::messages::describe_share_group_offsets_request::{
    DescribeShareGroupOffsetsRequestGroup, DescribeShareGroupOffsetsRequestTopic,
};
use kafka_protocol::messages::share_acknowledge_request::{AcknowledgePartition, AcknowledgeTopic};
use kafka_protocol::messages::share_fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::harness::WAIT_TIMEOUT;
use crate::requests::{TestTopic, describe_batches};

// The types of acknowledgement.
pub const GAP: i8 = 0;
pub const ACCEPT: i8 = 1;
pub const RELEASE: i8 = 2;
pub const REJECT: i8 = 3;
pub const RENEW: i8 = 4;
/// The acquire mode in which a fetch never gets more than MaxRecords.
pub const RECORD_LIMIT: i8 = 1;
/// The session epoch that closes a session.
pub const CLOSE: i32 = -1;
/// How long a fetch waits for records that are expected. It is shorter than a lock, so an expiry cannot supply them.
const FETCH_WAIT: Duration = Duration::from_secs(20);

/// Batches of acknowledgements. Each has a first offset, a last offset, and either one type or a type for each offset.
pub type Acknowledgements<'a> = &'a [(i64, i64, &'a [i8])];

/// What a share consumer puts in its requests. Those for records name partition 0 of the topic.
#[derive(Clone, Copy)]
pub struct ShareConsumer {
    pub group: &'static str,
    pub id: &'static str,
    pub topic: TestTopic,
}

impl ShareConsumer {
    pub fn new(group: &'static str, id: &'static str, topic: TestTopic) -> Self {
        Self { group, id, topic }
    }

    pub fn heartbeat(self, member_epoch: i32) -> ShareGroupHeartbeatRequest {
        let request = ShareGroupHeartbeatRequest::default().with_group_id(text(self.group));
        request.with_member_id(text(self.id)).with_member_epoch(member_epoch)
    }

    pub fn join(self) -> ShareGroupHeartbeatRequest {
        self.heartbeat(0).with_subscribed_topic_names(Some(vec![text(self.topic.name)]))
    }

    /// A ShareFetch that waits for records.
    pub fn fetch(self) -> ShareFetchRequest {
        self.fetch_from(&[0])
    }

    pub fn fetch_from(self, partitions: &[i32]) -> ShareFetchRequest {
        let partitions = partitions.iter().map(|&index| FetchPartition::default().with_partition_index(index));
        let topic = FetchTopic::default().with_topic_id(self.topic.id).with_partitions(partitions.collect());
        ShareFetchRequest::default()
            .with_group_id(Some(text(self.group)))
            .with_member_id(Some(text(self.id)))
            .with_max_wait_ms(FETCH_WAIT.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(1 << 20)
            .with_max_records(500)
            .with_batch_size(500)
            .with_topics(vec![topic])
    }

    /// A ShareFetch that is answered at once, for a step in which no records are expected.
    pub fn poll(self) -> ShareFetchRequest {
        self.fetch().with_max_wait_ms(0)
    }

    /// A ShareFetch that carries acknowledgements, and is answered at once.
    pub fn poll_acknowledging(self, acknowledgements: Acknowledgements) -> ShareFetchRequest {
        let batches = acknowledgements.iter().map(|&(first, last, types)| {
            let batch = share_fetch_request::AcknowledgementBatch::default();
            batch.with_first_offset(first).with_last_offset(last).with_acknowledge_types(types.to_vec())
        });
        let mut request = self.poll();
        request.topics[0].partitions[0].acknowledgement_batches = batches.collect();
        request
    }

    /// A ShareFetch that carries acknowledgements, and waits for records.
    pub fn fetch_acknowledging(self, acknowledgements: Acknowledgements) -> ShareFetchRequest {
        self.poll_acknowledging(acknowledgements).with_max_wait_ms(FETCH_WAIT.as_millis() as i32)
    }

    pub fn acknowledge(self, acknowledgements: Acknowledgements) -> ShareAcknowledgeRequest {
        let batches = acknowledgements.iter().map(|&(first, last, types)| {
            let batch = share_acknowledge_request::AcknowledgementBatch::default();
            batch.with_first_offset(first).with_last_offset(last).with_acknowledge_types(types.to_vec())
        });
        let partition = AcknowledgePartition::default().with_acknowledgement_batches(batches.collect());
        let topic = AcknowledgeTopic::default().with_topic_id(self.topic.id).with_partitions(vec![partition]);
        ShareAcknowledgeRequest::default()
            .with_group_id(Some(text(self.group)))
            .with_member_id(Some(text(self.id)))
            .with_topics(vec![topic])
    }
}

/// A connection to one broker, with the epoch of the share session on it. A session ends with its connection, so it
/// cannot use that of the [`ParityClient`], which moves from broker to broker.
pub struct ShareSession {
    connection: BrokerConnection,
    /// The epoch that the next request is sent with.
    pub epoch: i32,
    /// The version that requests are sent at.
    pub version: i16,
}

impl ShareSession {
    /// Connects to node 1, which leads every test topic. The first fetch opens the session.
    pub async fn connect(client: &ParityClient) -> Self {
        Self::connect_to(client, 1).await
    }

    pub async fn connect_to(client: &ParityClient, node: i32) -> Self {
        Self { connection: client.open_connection(node).await, epoch: 0, version: 2 }
    }

    pub async fn fetch_unrecorded(&mut self, request: ShareFetchRequest) -> ShareFetchResponse {
        let request = request.with_share_session_epoch(self.epoch);
        let response = self.connection.call(&request, self.version).await.unwrap();
        self.advance(response.error_code);
        response
    }

    /// Sends a ShareFetch in this session, and records the response with its batches rendered as text.
    pub async fn record_fetch(&mut self, client: &mut ParityClient, step: &str, request: ShareFetchRequest) {
        let response = self.fetch_unrecorded(request).await;
        self.record_fetched(client, step, response);
    }

    /// Repeats a ShareFetch that is expected to get no records, and records the first response that lists a partition
    /// which meets `condition`. A broker may have nothing to say of a partition while it loads the group's state.
    pub async fn record_fetch_once_listed(
        &mut self,
        client: &mut ParityClient,
        step: &str,
        request: ShareFetchRequest,
        condition: impl Fn(&PartitionData) -> bool,
    ) {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let response = self.fetch_unrecorded(request.clone().with_max_wait_ms(20)).await;
            if response.responses.iter().flat_map(|topic| &topic.partitions).any(&condition) {
                return self.record_fetched(client, step, response);
            }
            assert!(
                response.error_code == 0 && Instant::now() < deadline,
                "{step}: the last response was {response:?}"
            );
        }
    }

    /// Records the first response to `request` in which a partition has an error.
    pub async fn record_failed_fetch(&mut self, client: &mut ParityClient, step: &str, request: ShareFetchRequest) {
        self.record_fetch_once_listed(client, step, request, |partition| partition.error_code != 0).await;
    }

    fn record_fetched(&self, client: &mut ParityClient, step: &str, mut response: ShareFetchResponse) {
        let partitions = response.responses.iter_mut().flat_map(|topic| &mut topic.partitions);
        for records in partitions.flat_map(|partition| &mut partition.records) {
            *records = describe_batches(records.clone()).into();
        }
        client.record_response::<ShareFetchRequest>(step, self.version, &response);
    }

    /// Sends a ShareAcknowledge in this session, and records the response.
    pub async fn record_acknowledge(
        &mut self,
        client: &mut ParityClient,
        step: &str,
        request: ShareAcknowledgeRequest,
    ) {
        let request = request.with_share_session_epoch(self.epoch);
        let response = self.connection.call(&request, self.version).await.unwrap();
        self.advance(response.error_code);
        client.record_response::<ShareAcknowledgeRequest>(step, self.version, &response);
    }

    fn advance(&mut self, error_code: i16) {
        if error_code == 0 {
            self.epoch += 1;
        }
    }
}

pub fn describe_share_group(id: &str) -> ShareGroupDescribeRequest {
    ShareGroupDescribeRequest::default().with_group_ids(vec![text(id)])
}

/// A DescribeShareGroupOffsets for some partitions of a topic, or for all of the group's if `partitions` is `None`.
pub fn describe_share_offsets(
    group: &str,
    partitions: Option<(TestTopic, &[i32])>,
) -> DescribeShareGroupOffsetsRequest {
    let topics = partitions.map(|(topic, indexes)| {
        let described = DescribeShareGroupOffsetsRequestTopic::default().with_topic_name(text(topic.name));
        vec![described.with_partitions(indexes.to_vec())]
    });
    let group = DescribeShareGroupOffsetsRequestGroup::default().with_group_id(text(group)).with_topics(topics);
    DescribeShareGroupOffsetsRequest::default().with_groups(vec![group])
}

/// An AlterShareGroupOffsets. `offsets` pairs partitions with their new start offsets.
pub fn alter_share_offsets(group: &str, topic: TestTopic, offsets: &[(i32, i64)]) -> AlterShareGroupOffsetsRequest {
    let partitions = offsets.iter().map(|&(index, offset)| {
        AlterShareGroupOffsetsRequestPartition::default().with_partition_index(index).with_start_offset(offset)
    });
    let topic = AlterShareGroupOffsetsRequestTopic::default().with_topic_name(text(topic.name));
    let topics = vec![topic.with_partitions(partitions.collect())];
    AlterShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(topics)
}

pub fn delete_share_offsets(group: &str, topics: &[TestTopic]) -> DeleteShareGroupOffsetsRequest {
    let topics =
        topics.iter().map(|topic| DeleteShareGroupOffsetsRequestTopic::default().with_topic_name(text(topic.name)));
    DeleteShareGroupOffsetsRequest::default().with_group_id(text(group)).with_topics(topics.collect())
}

impl ParityClient {
    /// Creates a share group without members, which starts at offset 0 of `partitions`. Leaves the client connected to
    /// the group coordinator.
    pub async fn create_share_group(&mut self, group: &str, topic: TestTopic, partitions: &[i32]) {
        self.connect_to_group_coordinator().await;
        let offsets = Vec::from_iter(partitions.iter().map(|&index| (index, 0)));
        let altered = self.call_unrecorded(0, &alter_share_offsets(group, topic, &offsets)).await;
        assert_eq!(altered.error_code, 0, "{altered:?}");
        assert!(altered.responses[0].partitions.iter().all(|partition| partition.error_code == 0), "{altered:?}");
    }

    /// Repeats a member's heartbeat until it is assigned `count` partitions, and returns that response. Kafka assigns a
    /// partition only after it has stored the partition's state in the background.
    pub async fn join_share_group(&mut self, member: ShareConsumer, count: usize) -> ShareGroupHeartbeatResponse {
        self.retry_until(1, &member.join(), |response| {
            let topics = response.assignment.iter().flat_map(|assignment| &assignment.topic_partitions);
            topics.map(|topic| topic.partitions.len()).sum::<usize>() == count
        })
        .await
    }
}
