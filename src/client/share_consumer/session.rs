//! A share session with one broker, in which records are acquired and acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use floodmark_host::Address;
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ErrorCode, TopicId};
use kafka_protocol::messages::share_acknowledge_request::{
    AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch,
};
use kafka_protocol::messages::share_fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{ShareAcknowledgeRequest, ShareFetchRequest, ShareFetchResponse};
use tokio::time::timeout;

use super::membership::ShareMember;
use crate::connection::unreachable_error;
use crate::{BrokerConnection, Client, Result, check_error_with_message, sleep_for_throttle};

/// Version 2, from Kafka 4.2, has the limit on records and the renewal of locks.
const VERSIONS: RangeInclusive<i16> = 2..=2;
const OPEN_EPOCH: i32 = 0;
const CLOSE_EPOCH: i32 = -1;
/// The acquire mode in which a broker passes `max_records` to finish a batch.
const BATCH_OPTIMIZED: i8 = 0;
/// The acquire mode in which a broker never passes `max_records`.
const RECORD_LIMIT: i8 = 1;
/// How many records one fetch asks for, as with Java's `max.poll.records`.
const MAX_FETCH_RECORDS: u64 = 500;
const MAX_FETCH_BYTES: i32 = 50 << 20;

/// What a consumer says about an offset that it has acquired. Each variant has its value in the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AcknowledgeType {
    /// There is no record at the offset.
    Gap = 0,
    Accept = 1,
    Renew = 4,
}

/// Ranges of offsets in ascending order, each with its acknowledgement, by partition.
pub(super) type Acknowledgements = BTreeMap<i32, Vec<(RangeInclusive<i64>, AcknowledgeType)>>;

/// A session has a connection of its own, because the broker ends the session and releases its records when that
/// connection closes. After an error of a whole request, the session must be dropped.
pub(super) struct ShareSession {
    client: Client,
    member: ShareMember,
    address: Address,
    connection: BrokerConnection,
    topic: TopicId,
    partitions: BTreeSet<i32>,
    next_epoch: i32,
}

impl ShareSession {
    /// Connects to the leader of `partitions`. The first fetch opens the session there.
    pub async fn connect(
        client: Client,
        member: ShareMember,
        address: Address,
        topic: TopicId,
        partitions: BTreeSet<i32>,
    ) -> Result<Self> {
        let connecting = timeout(client.options.request_timeout, client.take_connection(&address)).await;
        let connection = connecting.map_err(|_| unreachable_error(&address, "it did not answer in time"))??;
        Ok(Self { client, member, address, connection, topic, partitions, next_epoch: OPEN_EPOCH })
    }

    /// Whether the session fetches exactly these partitions, and its login has enough time left.
    pub fn is_usable_for(&self, topic: TopicId, partitions: &BTreeSet<i32>) -> bool {
        self.topic == topic && self.partitions == *partitions && self.connection.is_reusable()
    }

    /// Acquires records: never more than `limit`, if there is one.
    pub async fn fetch(&mut self, limit: Option<u64>, max_wait: Duration) -> Result<ShareFetchResponse> {
        let partitions = self.partitions.iter().map(|&index| FetchPartition::default().with_partition_index(index));
        let topic = FetchTopic::default().with_topic_id(self.topic.uuid()).with_partitions(partitions.collect());
        let max_records = limit.unwrap_or(u64::MAX).min(MAX_FETCH_RECORDS) as i32;
        let request = ShareFetchRequest::default()
            .with_group_id(Some(self.member.group.clone()))
            .with_member_id(Some(self.member.id.clone()))
            .with_share_session_epoch(self.take_epoch())
            .with_max_wait_ms(max_wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_max_bytes(MAX_FETCH_BYTES)
            .with_max_records(max_records)
            .with_batch_size(max_records)
            .with_share_acquire_mode(if limit.is_some() { RECORD_LIMIT } else { BATCH_OPTIMIZED })
            .with_topics(vec![topic]);
        let response = self.call(&request, max_wait).await?;
        check_error_with_message(response.error_code, &response.error_message)?;
        sleep_for_throttle(response.throttle_time_ms).await;
        Ok(response)
    }

    /// Returns a result for each partition, whose acknowledgements apply wholly or not at all.
    pub async fn acknowledge(&mut self, acknowledgements: &Acknowledgements) -> Result<BTreeMap<i32, Result<()>>> {
        let to_batch = |(offsets, kind): &(RangeInclusive<i64>, AcknowledgeType)| {
            AcknowledgementBatch::default()
                .with_first_offset(*offsets.start())
                .with_last_offset(*offsets.end())
                .with_acknowledge_types(vec![*kind as i8])
        };
        let partitions = acknowledgements.iter().map(|(&index, ranges)| {
            AcknowledgePartition::default()
                .with_partition_index(index)
                .with_acknowledgement_batches(ranges.iter().map(to_batch).collect())
        });
        let topic = AcknowledgeTopic::default().with_topic_id(self.topic.uuid()).with_partitions(partitions.collect());
        let is_renewal = acknowledgements.values().flatten().any(|(_, kind)| *kind == AcknowledgeType::Renew);
        let epoch = self.take_epoch();
        let request = self.acknowledge_request(epoch).with_is_renew_ack(is_renewal).with_topics(vec![topic]);
        let response = self.call(&request, Duration::ZERO).await?;
        check_error_with_message(response.error_code, &response.error_message)?;
        sleep_for_throttle(response.throttle_time_ms).await;

        // A partition that the response leaves out is not confirmed.
        let unconfirmed = |&index| (index, Err(ErrorCode::UnknownServerError.into()));
        let mut results = BTreeMap::from_iter(acknowledgements.keys().map(unconfirmed));
        for result in response.responses.iter().flat_map(|topic| &topic.partitions) {
            results.insert(result.partition_index, check_error_with_message(result.error_code, &result.error_message));
        }
        Ok(results)
    }

    /// Ends the session, which releases the records that it holds.
    pub async fn close(mut self) {
        if self.next_epoch != OPEN_EPOCH {
            let request = self.acknowledge_request(CLOSE_EPOCH);
            // An error is ignored, because closing the connection ends the session too.
            let _ = self.call(&request, Duration::ZERO).await;
        }
    }

    fn acknowledge_request(&self, epoch: i32) -> ShareAcknowledgeRequest {
        ShareAcknowledgeRequest::default()
            .with_group_id(Some(self.member.group.clone()))
            .with_member_id(Some(self.member.id.clone()))
            .with_share_session_epoch(epoch)
    }

    fn take_epoch(&mut self) -> i32 {
        let epoch = self.next_epoch;
        // The epoch wraps to 1, because 0 would open a new session.
        self.next_epoch = epoch.checked_add(1).unwrap_or(1);
        epoch
    }

    async fn call<R: Guarded>(&mut self, request: &R, extra_timeout: Duration) -> Result<R::Response> {
        let version = self.connection.pick_version::<R>(VERSIONS)?;
        let limit = self.client.options.request_timeout + extra_timeout;
        let response = timeout(limit, self.connection.call(request, version)).await;
        response.map_err(|_| unreachable_error(&self.address, "it did not answer in time"))?
    }
}
