//! Requests that the mirror needs: fetching record batches as they are stored, appending them to a mirrored topic, and
//! looking up and advancing the ends of a log.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use floodmark_wire::records::{Batch, BatchHeader, Batches, MIRRORED_BATCHES_TAG, TransactionResult};
use floodmark_wire::{ApiError, ErrorCode, Malformed, NodeId, ProducerId, ProducerIdAndEpoch, TopicId, text};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{BrokerId, DeleteRecordsRequest, FetchRequest, ListOffsetsRequest, ProduceRequest};

use crate::offsets::{EARLIEST_TIMESTAMP, LATEST_TIMESTAMP};
use crate::{
    Client, Result, TopicInfo, TopicPartition, check_error_code, check_error_with_message, single_entry,
    sleep_for_throttle,
};

const READ_COMMITTED: i8 = 1;
/// The position of the magic byte, which is the same in every message format.
const MAGIC_BYTE_POSITION: usize = 16;

/// A partition with its leader and leader epoch. Reads send the epoch, so they fail once the leadership has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionAtLeader {
    pub topic_partition: TopicPartition,
    pub topic_id: TopicId,
    pub leader: NodeId,
    pub leader_epoch: i32,
}

/// An offset of a log that ListOffsets can look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogBoundary {
    LogStart,
    /// Where the first open transaction begins, or else the high watermark.
    LastStableOffset,
    HighWatermark,
}

/// One partition's part of a Fetch response.
#[derive(Debug, Default)]
pub struct FetchedBatches {
    /// The batches with records to consume. This leaves out control batches, empty batches, and the batches of
    /// transactions that the response lists as aborted.
    pub batches: Vec<Batch>,
    /// The offset after the last fetched batch, even if that batch is left out of `batches`.
    pub next_offset: Option<i64>,
    /// The headers of all fetched batches, including those left out of `batches`.
    pub headers: Vec<BatchHeader>,
    pub log_start_offset: i64,
    pub last_stable_offset: i64,
    pub high_watermark: i64,
    /// Whether no size limit or quota can have kept a batch out of the response. This holds if the response was not
    /// throttled, and either this partition was first in the request or no partition returned records.
    pub is_unaffected_by_limits: bool,
}

/// Encoded batches to append to a mirrored partition. Their offsets must be contiguous, and start at the log's end.
pub struct MirroredBatches {
    pub source_topic_id: TopicId,
    pub records: Bytes,
}

impl TopicInfo {
    /// Returns a partition with its current leader, or a retriable error if it has no leader.
    pub fn partition_at_leader(&self, index: i32) -> Result<PartitionAtLeader> {
        let partition = self.partition(index)?;
        let topic_partition = TopicPartition::new(&self.name, index);
        let leaderless = || ApiError::new(ErrorCode::LeaderNotAvailable, format!("{topic_partition} has no leader"));
        let leader = partition.leader.ok_or_else(leaderless)?;
        Ok(PartitionAtLeader { topic_partition, topic_id: self.id, leader, leader_epoch: partition.leader_epoch })
    }
}

impl Client {
    /// Asks the partition's leader for one of its log's boundaries. Does not retry.
    pub async fn fetch_boundary_offset(&self, partition: &PartitionAtLeader, boundary: LogBoundary) -> Result<i64> {
        let request_partition = ListOffsetsPartition::default()
            .with_partition_index(partition.topic_partition.partition)
            .with_current_leader_epoch(partition.leader_epoch)
            .with_timestamp(if boundary == LogBoundary::LogStart { EARLIEST_TIMESTAMP } else { LATEST_TIMESTAMP });
        let topic = ListOffsetsTopic::default()
            .with_name(text(&partition.topic_partition.topic))
            .with_partitions(vec![request_partition]);
        let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]);
        let request = request.with_isolation_level((boundary == LogBoundary::LastStableOffset).into());
        let response = self.call(&self.cached_address(Some(partition.leader))?, &request, 5..=7).await?;
        let result = single_entry(single_entry(response.topics)?.partitions)?;
        check_error_code(result.error_code)?;
        Ok(result.offset)
    }

    /// Fetches committed batches from the given offsets, and returns one result per partition in the same order.
    ///
    /// All partitions must have the same leader. The broker fills the response in order, so the first partitions may
    /// use up `max_bytes`.
    pub async fn fetch_batches(
        &self,
        requested: &[(&PartitionAtLeader, i64)],
        max_bytes: i32,
        max_wait: Duration,
    ) -> Result<Vec<Result<FetchedBatches>>> {
        let Some((first, _)) = requested.first() else { return Ok(Vec::new()) };
        let topics = group_adjacent_by_topic(requested, |partition, &offset| {
            FetchPartition::default()
                .with_partition(partition.topic_partition.partition)
                .with_current_leader_epoch(partition.leader_epoch)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(max_bytes)
        });
        let topics = topics.map(|(partition, partitions)| {
            let topic = FetchTopic::default().with_topic(text(&partition.topic_partition.topic));
            topic.with_topic_id(partition.topic_id.uuid()).with_partitions(partitions)
        });
        let request = FetchRequest::default().with_isolation_level(READ_COMMITTED).with_topics(topics.collect());
        let request = request.with_max_wait_ms(max_wait.as_millis() as i32).with_min_bytes(1).with_max_bytes(max_bytes);
        // Version 13 names topics by id, so a re-created topic with the same name cannot be read by mistake.
        let max_version =
            if requested.iter().any(|(partition, _)| partition.topic_id == TopicId::default()) { 12 } else { 13 };
        let response = loop {
            let address = self.cached_address(Some(first.leader))?;
            let response = self.call_with_extra_timeout(&address, &request, 9..=max_version, max_wait).await?;
            sleep_for_throttle(response.throttle_time_ms).await;
            // A broker responds to a throttled fetch with no partitions at all. Send such a fetch again.
            if response.throttle_time_ms <= 0 || !response.responses.is_empty() {
                break response;
            }
        };
        check_error_code(response.error_code)?;
        let names = BTreeMap::from_iter(
            requested.iter().map(|(partition, _)| (partition.topic_id.uuid(), &*partition.topic_partition.topic)),
        );
        let mut partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
        let is_response_empty = partitions.all(|data| data.records.as_ref().is_none_or(Bytes::is_empty));
        let results = response.responses.iter().flat_map(|topic| {
            // From version 13 on, the response has topic ids instead of names.
            let name = if topic.topic.is_empty() { names.get(&topic.topic_id).copied() } else { Some(&**topic.topic) };
            topic.partitions.iter().filter_map(move |data| {
                let topic_partition = TopicPartition::new(name?, data.partition_index);
                let is_unaffected_by_limits =
                    response.throttle_time_ms <= 0 && (is_response_empty || topic_partition == first.topic_partition);
                let fetched = check_error_code(data.error_code).and_then(|()| FetchedBatches::from_response(data));
                let fetched = fetched.map(|fetched| FetchedBatches { is_unaffected_by_limits, ..fetched });
                Some((topic_partition, fetched))
            })
        });
        Ok(results_in_request_order(requested, results))
    }

    /// Appends batches at their original offsets, and returns one result per partition in the same order. All
    /// partitions must have the same leader. Only Floodmark supports this.
    pub async fn append_mirrored_batches(
        &self,
        requested: &[(&PartitionAtLeader, MirroredBatches)],
    ) -> Result<Vec<Result<()>>> {
        let Some((first, _)) = requested.first() else { return Ok(Vec::new()) };
        let topics = group_adjacent_by_topic(requested, |partition, MirroredBatches { source_topic_id, records }| {
            let data = PartitionProduceData::default().with_index(partition.topic_partition.partition);
            let tag_value = Bytes::copy_from_slice(&source_topic_id.0.to_be_bytes());
            data.with_records(Some(records.clone())).with_unknown_tagged_field(MIRRORED_BATCHES_TAG, tag_value)
        });
        let topics = topics.map(|(partition, entries)| {
            TopicProduceData::default().with_name(text(&partition.topic_partition.topic)).with_partition_data(entries)
        });
        let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(self.broker_timeout_ms());
        let request = request.with_topic_data(topics.collect());
        let response = self.call(&self.cached_address(Some(first.leader))?, &request, 9..=12).await?;
        sleep_for_throttle(response.throttle_time_ms).await;
        let results = response.responses.iter().flat_map(|topic| {
            topic.partition_responses.iter().map(|result| {
                let outcome = check_error_with_message(result.error_code, &result.error_message);
                (TopicPartition::new(&topic.name, result.index), outcome)
            })
        });
        Ok(results_in_request_order(requested, results))
    }

    /// Deletes the records before the given offsets, and returns one result per partition in the same order. All
    /// partitions must have the same leader.
    pub async fn delete_records(&self, requested: &[(&PartitionAtLeader, i64)]) -> Result<Vec<Result<()>>> {
        let Some((first, _)) = requested.first() else { return Ok(Vec::new()) };
        let topics = group_adjacent_by_topic(requested, |partition, &offset| {
            DeleteRecordsPartition::default()
                .with_partition_index(partition.topic_partition.partition)
                .with_offset(offset)
        });
        let topics = topics.map(|(partition, entries)| {
            DeleteRecordsTopic::default().with_name(text(&partition.topic_partition.topic)).with_partitions(entries)
        });
        let request = DeleteRecordsRequest::default().with_timeout_ms(self.broker_timeout_ms());
        let request = request.with_topics(topics.collect());
        let response = self.call(&self.cached_address(Some(first.leader))?, &request, 0..=2).await?;
        let results = response.topics.iter().flat_map(|topic| {
            let results = topic.partitions.iter();
            results.map(|result| {
                (TopicPartition::new(&topic.name, result.partition_index), check_error_code(result.error_code))
            })
        });
        Ok(results_in_request_order(requested, results))
    }
}

impl FetchedBatches {
    /// Splits a partition's response into batches, and filters out those that a consumer must not see.
    pub(crate) fn from_response(data: &PartitionData) -> Result<Self> {
        if let Some(format @ (0 | 1)) = data.records.as_ref().and_then(|records| records.get(MAGIC_BYTE_POSITION)) {
            let problem = format!("the records have the format {format}, from before Kafka 0.11, which cannot be read");
            return Err(ApiError::new(ErrorCode::UnsupportedForMessageFormat, problem).into());
        }
        let aborted = data.aborted_transactions.iter().flatten();
        let mut aborted =
            BTreeSet::from_iter(aborted.map(|abort| (ProducerId(abort.producer_id.0), abort.first_offset)));
        let mut batches = Vec::new();
        let mut headers = Vec::new();
        for batch in Batches(data.records.clone().unwrap_or_default()) {
            let batch = batch?;
            headers.push(*batch.header());
            let is_skipped =
                is_aborted(&batch, &mut aborted) || batch.header().is_control() || batch.header().is_empty();
            if !is_skipped {
                batches.push(batch);
            }
        }
        Ok(Self {
            batches,
            next_offset: headers.last().map(|last| last.end_offset().0),
            headers,
            log_start_offset: data.log_start_offset,
            last_stable_offset: data.last_stable_offset,
            high_watermark: data.high_watermark,
            is_unaffected_by_limits: false,
        })
    }
}

/// Whether `batch` belongs to an aborted transaction. Must be called for every batch in offset order.
///
/// `aborted` holds the producer id and first offset of each aborted transaction. An abort marker removes its
/// transaction, so that the producer's later batches are kept.
fn is_aborted(batch: &Batch, aborted: &mut BTreeSet<(ProducerId, i64)>) -> bool {
    let Some(ProducerIdAndEpoch { id, .. }) = batch.header().transactional_producer() else { return false };
    let started_so_far = (id, i64::MIN)..=(id, batch.header().last_offset().0);
    let transaction = aborted.range(started_so_far).next().copied();
    let is_abort_marker = matches!(batch.marker().map(|marker| marker.result), Some(TransactionResult::Abort));
    if is_abort_marker && let Some(ended) = transaction {
        aborted.remove(&ended);
    }
    transaction.is_some()
}

/// Builds a request entry for each partition, and groups neighbouring partitions of the same topic. Unlike sorting by
/// topic, this keeps the order in which the broker serves them.
fn group_adjacent_by_topic<'a, T, E>(
    requested: &'a [(&'a PartitionAtLeader, T)],
    entry: impl Fn(&PartitionAtLeader, &T) -> E,
) -> impl Iterator<Item = (&'a PartitionAtLeader, Vec<E>)> {
    let runs = requested.chunk_by(|(one, _), (next, _)| one.topic_partition.topic == next.topic_partition.topic);
    runs.map(move |run| (run[0].0, run.iter().map(|(partition, detail)| entry(partition, detail)).collect()))
}

/// Returns one result for each requested partition, in the request's order. A partition that is missing from the
/// response gets an error.
fn results_in_request_order<T, A>(
    requested: &[(&PartitionAtLeader, T)],
    results: impl Iterator<Item = (TopicPartition, Result<A>)>,
) -> Vec<Result<A>> {
    let mut results = BTreeMap::from_iter(results);
    let missing = || Err(Malformed::new("it has no entry for a requested partition").into());
    requested.iter().map(|(partition, _)| results.remove(&partition.topic_partition).unwrap_or_else(missing)).collect()
}
