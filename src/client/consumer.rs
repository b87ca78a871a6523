//! A consumer that reads chosen partitions of one topic, without a consumer group.
//!
//! It detects log truncation (KIP-320), deleted records and a re-created topic, and reports each as a [`ConsumerGap`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use floodmark_wire::records::Batch;
use floodmark_wire::{ApiError, ErrorCode, NodeId, TopicId, text};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use tokio::time::Instant;

use crate::read_epochs::ReadEpochs;
use crate::{
    Client, ClientError, ConsumerGap, FetchedBatches, Result, TopicInfo, TopicPartition, check_error_code,
    sleep_for_throttle,
};

/// The protocol's value for an unknown leader epoch.
pub(crate) const NO_EPOCH: i32 = -1;
const FETCH_MAX_WAIT: Duration = Duration::from_millis(500);
pub(crate) const METADATA_REFRESH_INTERVAL: Duration = Duration::from_secs(3);
const PARTITION_FETCH_BYTES: i32 = 1 << 20;
const MAX_DECOMPRESSED_BYTES: usize = 512 << 20;

/// Where in a partition to start reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartAt {
    Earliest,
    Latest,
    Offset(i64),
    /// The first record at or after this many milliseconds since the Unix epoch.
    Time(i64),
}

/// A record that was read from a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerRecord {
    pub partition: i32,
    pub offset: i64,
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}

/// The next offset to read, by partition.
pub(crate) type ConsumerPositions = BTreeMap<i32, i64>;

/// A partition whose last fetch failed.
#[derive(Clone, Debug)]
pub struct StalledPartition {
    pub topic_partition: TopicPartition,
    /// When the current series of failures began.
    pub since: Instant,
    /// The most recent failure.
    pub error: ClientError,
}

impl StalledPartition {
    /// Adds a failure to `stalls`, which is by partition index. A stall that is there already keeps its start.
    pub(crate) fn record(stalls: &mut BTreeMap<i32, Self>, topic_partition: TopicPartition, error: ClientError) {
        let index = topic_partition.partition;
        let since = stalls.get(&index).map_or_else(Instant::now, |stall| stall.since);
        stalls.insert(index, Self { topic_partition, since, error });
    }
}

/// Reads partitions of one topic. See [`Self::poll`].
pub struct Consumer {
    client: Client,
    topic: TopicInfo,
    /// The ids of deleted topics that had this name. A broker with stale metadata may still describe one of them.
    former_topic_ids: BTreeSet<TopicId>,
    positions: ConsumerPositions,
    read_epochs: BTreeMap<i32, ReadEpochs>,
    /// The partitions whose leaders have not yet accepted a fetch from this consumer's position.
    unvalidated_partitions: BTreeSet<i32>,
    /// The gaps that [`Self::take_gaps`] has not yet returned.
    gaps: Vec<ConsumerGap>,
    stalls: BTreeMap<i32, StalledPartition>,
    /// Each fetch in flight, with the positions that it requested. Leaders are fetched from separately, so that one
    /// with no new records never delays a busy one.
    fetches_in_flight: FuturesUnordered<BoxFuture<'static, (ConsumerPositions, Result<FetchResponse>)>>,
    /// The partitions that `fetches_in_flight` covers. A partition is in at most one fetch at a time.
    partitions_in_flight: BTreeSet<i32>,
    /// Whether partitions that are added later are read too.
    reads_all_partitions: bool,
    next_metadata_refresh: Instant,
    /// The size limit of one fetch response. A single batch that is larger is still returned.
    pub max_fetch_bytes: i32,
    /// A partition is no longer fetched once its position reaches its offset here. The last fetch may go past that.
    pub end_offsets: BTreeMap<i32, i64>,
}

impl Consumer {
    /// Creates a consumer of `partitions`, or of all partitions if that is `None`.
    pub async fn new(client: Client, topic: &str, partitions: Option<&[i32]>, start: StartAt) -> Result<Self> {
        let metadata = client.fetch_topic_metadata(topic).await?;
        let indexes = partitions.map_or_else(|| metadata.partitions.keys().copied().collect(), <[i32]>::to_vec);
        let positions = client.resolve_offsets(topic, &indexes, start).await?;
        let mut consumer =
            Self { reads_all_partitions: partitions.is_none(), ..Self::from_positions(client, metadata, positions) };
        // A leader may have been elected between the two lookups above, so the positions may lie in a newer epoch than
        // `metadata` shows. Take the epochs from fresh metadata.
        consumer.read_epochs.clear();
        consumer.refresh_metadata().await?;
        Ok(consumer)
    }

    /// Creates a consumer of the partitions in `offsets`, each of which is read from its offset.
    pub async fn at_offsets(client: Client, topic: &str, offsets: BTreeMap<i32, i64>) -> Result<Self> {
        let metadata = client.fetch_topic_metadata(topic).await?;
        Ok(Self::from_positions(client, metadata, offsets))
    }

    /// Creates a consumer that starts at `positions`.
    ///
    /// `topic` must have been fetched after `positions` were. Its leader epochs are then at least those of the records
    /// before the positions, so the leader does not report a truncation that never happened.
    pub(crate) fn from_positions(client: Client, topic: TopicInfo, positions: ConsumerPositions) -> Self {
        let mut consumer = Self {
            client,
            topic,
            former_topic_ids: BTreeSet::new(),
            unvalidated_partitions: positions.keys().copied().collect(),
            positions,
            read_epochs: BTreeMap::new(),
            gaps: Vec::new(),
            stalls: BTreeMap::new(),
            fetches_in_flight: FuturesUnordered::new(),
            partitions_in_flight: BTreeSet::new(),
            reads_all_partitions: false,
            next_metadata_refresh: Instant::now() + METADATA_REFRESH_INTERVAL,
            max_fetch_bytes: i32::MAX,
            end_offsets: BTreeMap::new(),
        };
        consumer.assume_current_epochs();
        consumer
    }

    pub fn positions(&self) -> &BTreeMap<i32, i64> {
        &self.positions
    }

    /// Returns the gaps that have been found since the last call.
    pub fn take_gaps(&mut self) -> Vec<ConsumerGap> {
        std::mem::take(&mut self.gaps)
    }

    /// Returns the partition whose fetches have been failing for the longest time. The other partitions are still being
    /// read.
    pub fn longest_stall(&self) -> Option<&StalledPartition> {
        self.stalls.values().min_by_key(|stall| stall.since)
    }

    /// Returns the next records. The result is empty after half a second without records, or when a gap is found.
    ///
    /// This is cancel-safe: fetches in flight are kept for the next call.
    pub async fn poll(&mut self) -> Result<Vec<ConsumerRecord>> {
        let mut backoff = self.client.backoff();
        let gaps_before = self.gaps.len();
        loop {
            if self.next_metadata_refresh <= Instant::now()
                && let Err(error) = self.refresh_metadata().await
            {
                backoff.wait_or_fail(error).await?;
            }
            if self.gaps.len() > gaps_before {
                return Ok(Vec::new());
            }
            self.start_fetches()?;
            let Some((requested, response)) = self.fetches_in_flight.next().await else {
                tokio::time::sleep(FETCH_MAX_WAIT).await;
                return Ok(Vec::new());
            };
            self.partitions_in_flight.retain(|partition| !requested.contains_key(partition));
            let error = match self.handle_fetch_response(&requested, response) {
                Ok(records) => return Ok(records),
                Err(error) => error,
            };
            let is_out_of_range = error.code() == Some(ErrorCode::OffsetOutOfRange);
            let has_recovered = is_out_of_range && self.reset_out_of_range_positions().await?;
            if !has_recovered {
                backoff.wait_or_fail(error).await?;
            }
            // The error may mean that a leader has changed.
            self.next_metadata_refresh = Instant::now();
        }
    }

    pub(crate) fn has_validated_positions(&self) -> bool {
        self.unvalidated_partitions.is_empty()
    }

    pub(crate) fn partition_count(&self) -> usize {
        self.topic.partitions.len()
    }

    /// Sets the leader epoch of the record before the position, as it was stored with a committed offset.
    pub(crate) fn set_last_epoch(&mut self, partition: i32, epoch: i32) {
        self.read_epochs.insert(partition, ReadEpochs::new(epoch));
    }

    /// Returns the leader epoch to commit with `offset`: the epoch of the record before it.
    pub(crate) fn epoch_before(&self, partition: i32, offset: i64) -> i32 {
        self.read_epochs.get(&partition).map_or(NO_EPOCH, |epochs| epochs.epoch_before(offset))
    }

    fn topic_partition(&self, partition: i32) -> TopicPartition {
        TopicPartition::new(&self.topic.name, partition)
    }

    fn current_epoch(&self, partition: i32) -> i32 {
        self.topic.partitions.get(&partition).map_or(NO_EPOCH, |info| info.leader_epoch)
    }

    /// Uses the current leader epoch as the last read epoch of each partition that has none yet.
    fn assume_current_epochs(&mut self) {
        for &partition in self.positions.keys() {
            let current = self.current_epoch(partition);
            self.read_epochs.entry(partition).or_insert_with(|| ReadEpochs::new(current));
        }
    }

    /// Recovers the partitions whose fetches failed with `OffsetOutOfRange`. Returns whether it changed anything that
    /// makes another fetch worthwhile.
    async fn reset_out_of_range_positions(&mut self) -> Result<bool> {
        let is_out_of_range = |stall: &&StalledPartition| stall.error.code() == Some(ErrorCode::OffsetOutOfRange);
        let partitions =
            Vec::from_iter(self.stalls.values().filter(is_out_of_range).map(|stall| stall.topic_partition.partition));
        let mut has_changed = false;
        for (partition, start) in self.client.resolve_offsets(&self.topic.name, &partitions, StartAt::Earliest).await? {
            let position = self.positions[&partition];
            if position < start {
                self.gaps.push(ConsumerGap::Deleted {
                    topic_partition: self.topic_partition(partition),
                    offsets: position..start,
                });
                self.positions.insert(partition, start);
            } else if self.read_epochs[&partition].last_epoch == self.current_epoch(partition) {
                continue;
            }
            // Either the position has moved, and the epochs read so far say nothing about the new one, or the leader
            // cannot find the end of the last read epoch. In both cases, start again from the current epoch.
            self.read_epochs.remove(&partition);
            self.stalls.remove(&partition);
            has_changed = true;
        }
        self.assume_current_epochs();
        Ok(has_changed)
    }

    async fn refresh_metadata(&mut self) -> Result<()> {
        let topic = self.client.fetch_topic_metadata(&self.topic.name).await?;
        if self.former_topic_ids.contains(&topic.id) {
            return Err(ApiError::new(ErrorCode::InconsistentTopicId, "a broker's metadata is out of date").into());
        }
        let former_topic = std::mem::replace(&mut self.topic, topic);
        if self.topic.replaces(former_topic.id) {
            self.restart_on_recreated_topic(former_topic.id);
        }
        self.next_metadata_refresh = Instant::now() + METADATA_REFRESH_INTERVAL;
        if self.reads_all_partitions {
            // A partition that was added since the start is read from its beginning.
            for &partition in self.topic.partitions.keys() {
                self.positions.entry(partition).or_insert(0);
            }
        }
        self.assume_current_epochs();
        Ok(())
    }

    /// Forgets everything about the deleted topic, and reads the new one from offset 0.
    fn restart_on_recreated_topic(&mut self, former_id: TopicId) {
        self.former_topic_ids.insert(former_id);
        self.gaps.push(ConsumerGap::TopicRecreated { topic: self.topic.name.clone() });
        self.fetches_in_flight.clear();
        self.partitions_in_flight.clear();
        self.read_epochs.clear();
        self.stalls.clear();
        if self.reads_all_partitions {
            self.positions.clear();
        }
        for position in self.positions.values_mut() {
            *position = 0;
        }
    }

    /// Starts fetches, one per leader, for all partitions that are not in a fetch already.
    fn start_fetches(&mut self) -> Result<()> {
        let mut by_leader: BTreeMap<Option<NodeId>, ConsumerPositions> = BTreeMap::new();
        for (&partition, &offset) in &self.positions {
            let is_finished = self.end_offsets.get(&partition).is_some_and(|&end| offset >= end);
            if !is_finished && self.partitions_in_flight.insert(partition) {
                by_leader.entry(self.topic.partition(partition)?.leader).or_default().insert(partition, offset);
            }
        }
        for (leader, requested) in by_leader {
            let fetch = send_fetch(self.client.clone(), leader, self.build_fetch_request(&requested));
            self.fetches_in_flight.push(Box::pin(async move { (requested, fetch.await) }));
        }
        Ok(())
    }

    fn build_fetch_request(&self, requested: &ConsumerPositions) -> FetchRequest {
        let mut request = basic_fetch_request(&self.topic.name, requested, FETCH_MAX_WAIT.as_millis() as i32)
            .with_isolation_level(self.client.options.reads_committed.into())
            .with_max_bytes(self.max_fetch_bytes);
        let topic = &mut request.topics[0];
        topic.topic_id = self.topic.id.uuid();
        for entry in &mut topic.partitions {
            entry.current_leader_epoch = self.current_epoch(entry.partition);
            entry.last_fetched_epoch = self.read_epochs[&entry.partition].last_epoch;
        }
        request
    }

    /// Returns the response's records, and advances the positions past them. A partition's error is returned only if no
    /// other partition in the response has records, so that those records are not lost.
    fn handle_fetch_response(
        &mut self,
        requested: &ConsumerPositions,
        response: Result<FetchResponse>,
    ) -> Result<Vec<ConsumerRecord>> {
        let response = match response {
            Ok(response) => response,
            Err(error) => {
                for &partition in requested.keys() {
                    self.record_stall(partition, error.clone());
                }
                return Err(error);
            }
        };
        let mut records = Vec::new();
        let mut first_error = None;
        for data in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let partition = data.partition_index;
            let Some(&position) = requested.get(&partition) else { continue };
            let problem = format!("cannot read {} at offset {position}", self.topic_partition(partition));
            if let Err(error) = ApiError::check(data.error_code, Some(&problem)) {
                self.record_stall(partition, error.clone().into());
                first_error.get_or_insert(error);
                continue;
            }
            self.stalls.remove(&partition);
            if data.diverging_epoch.end_offset >= 0 {
                self.rewind_to_divergence(data, position);
            } else {
                self.collect_records(data, position, &mut records)?;
            }
        }
        match first_error {
            Some(error) if records.is_empty() => Err(error.into()),
            _ => Ok(records),
        }
    }

    fn record_stall(&mut self, partition: i32, error: ClientError) {
        let topic_partition = self.topic_partition(partition);
        StalledPartition::record(&mut self.stalls, topic_partition, error);
    }

    /// Moves the position back to where the leader's log diverges from the log that was read.
    fn rewind_to_divergence(&mut self, data: &PartitionData, position: i64) {
        let partition = data.partition_index;
        let Some(epochs) = self.read_epochs.get_mut(&partition) else { return };
        let common_end = epochs.rewind(position, data.diverging_epoch.epoch, data.diverging_epoch.end_offset);
        if common_end < position {
            self.gaps.push(ConsumerGap::Truncated {
                topic_partition: self.topic_partition(partition),
                offsets: common_end..position,
            });
            self.positions.insert(partition, common_end);
        }
    }

    /// Appends the records at or after `position` to `records`, and advances the position past the fetched batches.
    fn collect_records(
        &mut self,
        data: &PartitionData,
        position: i64,
        records: &mut Vec<ConsumerRecord>,
    ) -> Result<()> {
        let partition = data.partition_index;
        let FetchedBatches { batches, next_offset, headers, .. } = FetchedBatches::from_response(data)?;
        for batch in &batches {
            // The first batch may begin before the position.
            let decoded = ConsumerRecord::decode_batch(batch, partition)?;
            records.extend(decoded.into_iter().filter(|record| record.offset >= position));
        }
        self.positions.insert(partition, position.max(next_offset.unwrap_or(position)));
        self.unvalidated_partitions.remove(&partition);

        let current_epoch = self.current_epoch(partition);
        let Some(epochs) = self.read_epochs.get_mut(&partition) else { return Ok(()) };
        for header in headers {
            // An empty batch may cover offsets from several epochs, so its own epoch is not reliable.
            if header.is_empty() || header.leader_epoch.0 < 0 {
                epochs.last_epoch = current_epoch;
            } else {
                epochs.record_read(header.leader_epoch.0, position.max(header.base_offset.0));
            }
        }
        Ok(())
    }
}

async fn send_fetch(client: Client, leader: Option<NodeId>, mut request: FetchRequest) -> Result<FetchResponse> {
    let address = client.cached_address(leader)?;
    // Version 13 names the topic by id, so a re-created topic with the same name cannot be read by mistake.
    let max_version = if request.topics[0].topic_id.is_nil() { 12 } else { 13 };
    let response = match client.call_with_extra_timeout(&address, &request, 12..=max_version, FETCH_MAX_WAIT).await {
        // Kafka before 2.7 has no `last_fetched_epoch`, so fetch without the check for divergence.
        Err(error) if error.code() == Some(ErrorCode::UnsupportedVersion) => {
            for partition in &mut request.topics[0].partitions {
                partition.last_fetched_epoch = NO_EPOCH;
            }
            client.call_with_extra_timeout(&address, &request, 4..=10, FETCH_MAX_WAIT).await?
        }
        response => response?,
    };
    sleep_for_throttle(response.throttle_time_ms).await;
    check_error_code(response.error_code)?;
    Ok(response)
}

impl ConsumerRecord {
    /// Decompresses a batch and returns all of its records.
    pub fn decode_batch(batch: &Batch, partition: i32) -> Result<Vec<Self>> {
        let reader = batch.records(MAX_DECOMPRESSED_BYTES)?;
        let records = reader.iter().map(|record| {
            let record = record?;
            let share = |bytes| reader.share_field(bytes);
            let headers = record.headers().map(|(name, value)| (share(name), value.map(share))).collect();
            let key = record.key.map(share);
            let value = record.value.map(share);
            Ok(Self { partition, offset: record.offset.0, timestamp: record.timestamp, key, value, headers })
        });
        records.collect()
    }
}

/// Builds a Fetch request for `positions` that has no topic id, leader epochs or isolation level.
pub(crate) fn basic_fetch_request(topic: &str, positions: &ConsumerPositions, max_wait_ms: i32) -> FetchRequest {
    let partitions = positions.iter().map(|(&partition, &offset)| {
        FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(PARTITION_FETCH_BYTES)
    });
    let topic = FetchTopic::default().with_topic(text(topic)).with_partitions(partitions.collect());
    FetchRequest::default().with_max_wait_ms(max_wait_ms).with_min_bytes(1).with_topics(vec![topic])
}
