//! Whole batches: reading them as they are stored, and appending them to a mirrored topic.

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
/// It is the same in every format of batches.
const MAGIC_BYTE_POSITION: usize = 16;

/// A partition under one leader. What is read from it is refused once that epoch is over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionAtLeader {
    pub topic_partition: TopicPartition,
    pub topic_id: TopicId,
    pub leader: NodeId,
    pub leader_epoch: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogBoundary {
    LogStart,
    /// Where the first open transaction begins, or else the high watermark.
    LastStableOffset,
    HighWatermark,
}

/// What one fetch has brought of one partition.
#[derive(Debug, Default)]
pub struct FetchedBatches {
    /// Without markers, empty batches and, if the broker has named them, aborted ones.
    pub batches: Vec<Batch>,
    /// The offset after the last batch, whether or not that was left out.
    pub next_offset: Option<i64>,
    /// The headers of all the batches, those that were left out included.
    pub headers: Vec<BatchHeader>,
    pub log_start_offset: i64,
    pub last_stable_offset: i64,
    pub high_watermark: i64,
    /// Whether it was asked for first, or the broker had nothing for any, so that no limit can have kept a batch out.
    pub is_unaffected_by_limits: bool,
}

/// Batches with no gap between them, from where the log is expected to end.
pub struct MirroredBatches {
    pub source_topic_id: TopicId,
    pub records: Bytes,
}

impl TopicInfo {
    pub fn partition_at_leader(&self, index: i32) -> Result<PartitionAtLeader> {
        let partition = self.partition(index)?;
        let place = TopicPartition::new(&self.name, index);
        let leaderless = || ApiError::new(ErrorCode::LeaderNotAvailable, format!("{place} has no leader"));
        let leader = partition.leader.ok_or_else(leaderless)?;
        Ok(PartitionAtLeader {
            topic_partition: place,
            topic_id: self.id,
            leader,
            leader_epoch: partition.leader_epoch,
        })
    }
}

impl Client {
    pub async fn fetch_boundary_offset(&self, led: &PartitionAtLeader, edge: LogBoundary) -> Result<i64> {
        let partition = ListOffsetsPartition::default()
            .with_partition_index(led.topic_partition.partition)
            .with_current_leader_epoch(led.leader_epoch)
            .with_timestamp(if edge == LogBoundary::LogStart { EARLIEST_TIMESTAMP } else { LATEST_TIMESTAMP });
        let topic =
            ListOffsetsTopic::default().with_name(text(&led.topic_partition.topic)).with_partitions(vec![partition]);
        let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]);
        let request = request.with_isolation_level((edge == LogBoundary::LastStableOffset).into());
        let response = self.call(&self.cached_address(Some(led.leader))?, &request, 5..=7).await?;
        let answer = single_entry(single_entry(response.topics)?.partitions)?;
        check_error_code(answer.error_code).map(|()| answer.offset)
    }

    /// Committed batches from each offset, in partitions that have one leader. The first are served first.
    pub async fn fetch_batches(
        &self,
        asked: &[(&PartitionAtLeader, i64)],
        max_bytes: i32,
        wait: Duration,
    ) -> Result<Vec<Result<FetchedBatches>>> {
        let Some((first, _)) = asked.first() else { return Ok(Vec::new()) };
        let topics = group_adjacent_by_topic(asked, |led, &offset| {
            FetchPartition::default()
                .with_partition(led.topic_partition.partition)
                .with_current_leader_epoch(led.leader_epoch)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(max_bytes)
        });
        let topics = topics.map(|(led, partitions)| {
            let topic = FetchTopic::default().with_topic(text(&led.topic_partition.topic));
            topic.with_topic_id(led.topic_id.uuid()).with_partitions(partitions)
        });
        let request = FetchRequest::default().with_isolation_level(READ_COMMITTED).with_topics(topics.collect());
        let request = request.with_max_wait_ms(wait.as_millis() as i32).with_min_bytes(1).with_max_bytes(max_bytes);
        // Only a request by id cannot be answered by a namesake.
        let newest = if asked.iter().any(|(led, _)| led.topic_id == TopicId::default()) { 12 } else { 13 };
        let response = loop {
            let response = self
                .call_with_extra_timeout(&self.cached_address(Some(first.leader))?, &request, 9..=newest, wait)
                .await?;
            sleep_for_throttle(response.throttle_time_ms).await;
            if response.throttle_time_ms <= 0 || !response.responses.is_empty() {
                break response;
            }
        };
        check_error_code(response.error_code)?;
        let names =
            BTreeMap::from_iter(asked.iter().map(|(led, _)| (led.topic_id.uuid(), &*led.topic_partition.topic)));
        let mut partitions = response.responses.iter().flat_map(|topic| &topic.partitions);
        let has_nothing = partitions.all(|data| data.records.as_ref().is_none_or(Bytes::is_empty));
        let answers = response.responses.iter().flat_map(|topic| {
            let name = if topic.topic.is_empty() { names.get(&topic.topic_id).copied() } else { Some(&**topic.topic) };
            topic.partitions.iter().filter_map(move |data| {
                let place = TopicPartition::new(name?, data.partition_index);
                let is_unlimited = response.throttle_time_ms <= 0 && (has_nothing || place == first.topic_partition);
                let stretch = check_error_code(data.error_code).and_then(|()| FetchedBatches::from_response(data));
                Some((
                    place,
                    stretch.map(|stretch| FetchedBatches { is_unaffected_by_limits: is_unlimited, ..stretch }),
                ))
            })
        });
        Ok(results_in_request_order(asked, answers))
    }

    /// To partitions that have one leader. Only Floodmark can do this.
    pub async fn append_mirrored_batches(
        &self,
        asked: &[(&PartitionAtLeader, MirroredBatches)],
    ) -> Result<Vec<Result<()>>> {
        let Some((first, _)) = asked.first() else { return Ok(Vec::new()) };
        let topics = group_adjacent_by_topic(asked, |led, MirroredBatches { source_topic_id: source, records }| {
            let data = PartitionProduceData::default().with_index(led.topic_partition.partition);
            let source = Bytes::copy_from_slice(&source.0.to_be_bytes());
            data.with_records(Some(records.clone())).with_unknown_tagged_field(MIRRORED_BATCHES_TAG, source)
        });
        let topics = topics.map(|(led, all)| {
            TopicProduceData::default().with_name(text(&led.topic_partition.topic)).with_partition_data(all)
        });
        let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(self.broker_timeout_ms());
        let request = request.with_topic_data(topics.collect());
        let response = self.call(&self.cached_address(Some(first.leader))?, &request, 9..=12).await?;
        sleep_for_throttle(response.throttle_time_ms).await;
        let answers = response.responses.iter().flat_map(|topic| {
            topic.partition_responses.iter().map(|answer| {
                (
                    TopicPartition::new(&topic.name, answer.index),
                    check_error_with_message(answer.error_code, &answer.error_message),
                )
            })
        });
        Ok(results_in_request_order(asked, answers))
    }

    /// Those before each offset, in partitions that have one leader.
    pub async fn delete_records(&self, asked: &[(&PartitionAtLeader, i64)]) -> Result<Vec<Result<()>>> {
        let Some((first, _)) = asked.first() else { return Ok(Vec::new()) };
        let topics = group_adjacent_by_topic(asked, |led, &offset| {
            DeleteRecordsPartition::default().with_partition_index(led.topic_partition.partition).with_offset(offset)
        });
        let topics = topics.map(|(led, all)| {
            DeleteRecordsTopic::default().with_name(text(&led.topic_partition.topic)).with_partitions(all)
        });
        let request = DeleteRecordsRequest::default().with_timeout_ms(self.broker_timeout_ms());
        let request = request.with_topics(topics.collect());
        let response = self.call(&self.cached_address(Some(first.leader))?, &request, 0..=2).await?;
        let answers = response.topics.iter().flat_map(|topic| {
            let answers = topic.partitions.iter();
            answers.map(|answer| {
                (TopicPartition::new(&topic.name, answer.partition_index), check_error_code(answer.error_code))
            })
        });
        Ok(results_in_request_order(asked, answers))
    }
}

impl FetchedBatches {
    pub(crate) fn from_response(data: &PartitionData) -> Result<Self> {
        if let Some(format @ (0 | 1)) = data.records.as_ref().and_then(|records| records.get(MAGIC_BYTE_POSITION)) {
            let problem = format!("the records have the format {format}, from before Kafka 0.11, which cannot be read");
            return Err(ApiError::new(ErrorCode::UnsupportedForMessageFormat, problem).into());
        }
        let aborts = data.aborted_transactions.iter().flatten();
        let mut aborts = BTreeSet::from_iter(aborts.map(|abort| (ProducerId(abort.producer_id.0), abort.first_offset)));
        let mut batches = Vec::new();
        let mut headers = Vec::new();
        for batch in Batches(data.records.clone().unwrap_or_default()) {
            let batch = batch?;
            headers.push(*batch.header());
            if !(is_aborted(&batch, &mut aborts) || batch.header().is_control() || batch.header().is_empty()) {
                batches.push(batch);
            }
        }
        let PartitionData { log_start_offset: log_start, last_stable_offset: stable_end, high_watermark, .. } = *data;
        let end = headers.last().map(|last| last.end_offset().0);
        Ok(Self {
            batches,
            next_offset: end,
            headers,
            log_start_offset: log_start,
            last_stable_offset: stable_end,
            high_watermark,
            is_unaffected_by_limits: false,
        })
    }
}

/// `aborts` has each aborted transaction's producer and first offset, until its marker is met.
fn is_aborted(batch: &Batch, aborts: &mut BTreeSet<(ProducerId, i64)>) -> bool {
    let Some(ProducerIdAndEpoch { id, .. }) = batch.header().transactional_producer() else { return false };
    let begun = aborts.range((id, i64::MIN)..=(id, batch.header().last_offset().0)).next().copied();
    if let (Some(over), Some(TransactionResult::Abort)) = (begun, batch.marker().map(|marker| marker.result)) {
        aborts.remove(&over);
    }
    begun.is_some()
}

/// The entries of a request, for each run of partitions that share a topic.
fn group_adjacent_by_topic<'a, T, E>(
    asked: &'a [(&'a PartitionAtLeader, T)],
    entry: impl Fn(&PartitionAtLeader, &T) -> E,
) -> impl Iterator<Item = (&'a PartitionAtLeader, Vec<E>)> {
    let runs = asked.chunk_by(|(one, _), (next, _)| one.topic_partition.topic == next.topic_partition.topic);
    runs.map(move |run| (run[0].0, run.iter().map(|(led, detail)| entry(led, detail)).collect()))
}

fn results_in_request_order<T, A>(
    asked: &[(&PartitionAtLeader, T)],
    answers: impl Iterator<Item = (TopicPartition, Result<A>)>,
) -> Vec<Result<A>> {
    let (mut answers, lacking) = (BTreeMap::from_iter(answers), || Err(Malformed::new("it lacks a partition").into()));
    asked.iter().map(|(led, _)| answers.remove(&led.topic_partition).unwrap_or_else(lacking)).collect()
}
