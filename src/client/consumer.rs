//! Reading chosen partitions of one topic.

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

pub(crate) const NO_EPOCH: i32 = -1;
const FETCH_MAX_WAIT: Duration = Duration::from_millis(500);
const METADATA_REFRESH_INTERVAL: Duration = Duration::from_secs(3);
const PARTITION_FETCH_BYTES: i32 = 1 << 20;
const MAX_DECOMPRESSED_BYTES: usize = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartAt {
    Earliest,
    Latest,
    Offset(i64),
    /// The first record at or after this many milliseconds since the Unix epoch.
    Time(i64),
}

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

/// Why a partition cannot be read at the moment.
#[derive(Clone, Debug)]
pub struct StalledPartition {
    pub topic_partition: TopicPartition,
    pub since: Instant,
    pub error: ClientError,
}

pub struct Consumer {
    client: Client,
    topic: TopicInfo,
    /// The topics that had this name before. A broker with old metadata may still describe one.
    former_topic_ids: BTreeSet<TopicId>,
    positions: ConsumerPositions,
    read_epochs: BTreeMap<i32, ReadEpochs>,
    /// The partitions whose leaders have yet to accept a fetch from their positions.
    unvalidated_partitions: BTreeSet<i32>,
    gaps: Vec<ConsumerGap>,
    stalls: BTreeMap<i32, StalledPartition>,
    /// At most one for each leader, so that a quiet one never holds up a busy one.
    fetches_in_flight: FuturesUnordered<BoxFuture<'static, (ConsumerPositions, Result<FetchResponse>)>>,
    partitions_in_flight: BTreeSet<i32>,
    /// Whether partitions that are added later are read too.
    reads_all_partitions: bool,
    next_metadata_refresh: Instant,
    /// The most that one fetch brings, unless a single batch is larger.
    pub max_fetch_bytes: i32,
}

impl Consumer {
    /// Reads `partitions`, or all of them if that is `None`.
    pub async fn new(client: Client, topic: &str, partitions: Option<&[i32]>, start: StartAt) -> Result<Self> {
        let before = client.fetch_topic_metadata(topic).await?;
        let chosen = partitions.map_or_else(|| before.partitions.keys().copied().collect(), <[i32]>::to_vec);
        let positions = client.resolve_offsets(topic, &chosen, start).await?;
        let mut consumer =
            Self { reads_all_partitions: partitions.is_none(), ..Self::from_positions(client, before, positions) };
        // An election may have come between the two lookups, and the positions may then lie in its epoch.
        consumer.read_epochs.clear();
        consumer.refresh_metadata().await?;
        Ok(consumer)
    }

    /// `topic` must have been looked up after `positions`, so that its epochs are at least those of the records before them.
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
        };
        consumer.assume_current_epochs();
        consumer
    }

    pub fn positions(&self) -> &BTreeMap<i32, i64> {
        &self.positions
    }

    /// The gaps that have been found since this was last called.
    pub fn take_gaps(&mut self) -> Vec<ConsumerGap> {
        std::mem::take(&mut self.gaps)
    }

    /// Of the partitions whose last fetch failed, the one that has failed for longest. The others are read meanwhile.
    pub fn longest_stall(&self) -> Option<&StalledPartition> {
        self.stalls.values().min_by_key(|stall| stall.since)
    }

    /// The next records, or none after half a second of quiet or at a gap. Nothing is lost if this is cancelled.
    pub async fn poll(&mut self) -> Result<Vec<ConsumerRecord>> {
        let mut backoff = self.client.backoff();
        let known_gaps = self.gaps.len();
        loop {
            if self.next_metadata_refresh <= Instant::now()
                && let Err(error) = self.refresh_metadata().await
            {
                backoff.wait_or_fail(error).await?;
            }
            if self.gaps.len() > known_gaps {
                return Ok(Vec::new());
            }
            self.start_fetches()?;
            let Some((asked, response)) = self.fetches_in_flight.next().await else {
                tokio::time::sleep(FETCH_MAX_WAIT).await;
                return Ok(Vec::new());
            };
            self.partitions_in_flight.retain(|partition| !asked.contains_key(partition));
            match self.handle_fetch_response(&asked, response) {
                Ok(records) => return Ok(records),
                Err(error)
                    if error.code() == Some(ErrorCode::OffsetOutOfRange)
                        && self.reset_out_of_range_positions().await? => {}
                Err(error) => backoff.wait_or_fail(error).await?,
            }
            self.next_metadata_refresh = Instant::now();
        }
    }

    pub(crate) fn has_validated_positions(&self) -> bool {
        self.unvalidated_partitions.is_empty()
    }

    pub(crate) fn partition_count(&self) -> usize {
        self.topic.partitions.len()
    }

    /// For a position that was committed with the epoch of the record before it.
    pub(crate) fn set_last_epoch(&mut self, partition: i32, epoch: i32) {
        self.read_epochs.insert(partition, ReadEpochs::new(epoch));
    }

    /// The epoch to commit with `offset`.
    pub(crate) fn epoch_before(&self, partition: i32, offset: i64) -> i32 {
        self.read_epochs.get(&partition).map_or(NO_EPOCH, |epochs| epochs.epoch_before(offset))
    }

    fn topic_partition(&self, partition: i32) -> TopicPartition {
        TopicPartition::new(&self.topic.name, partition)
    }

    fn current_epoch(&self, partition: i32) -> i32 {
        self.topic.partitions.get(&partition).map_or(NO_EPOCH, |info| info.leader_epoch)
    }

    /// For the partitions of which nothing has been read yet.
    fn assume_current_epochs(&mut self) {
        for &partition in self.positions.keys() {
            let current = self.current_epoch(partition);
            self.read_epochs.entry(partition).or_insert_with(|| ReadEpochs::new(current));
        }
    }

    /// Deals with the partitions whose leaders have called their positions out of range. Returns whether it could.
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
            // What was read says nothing of the new position, and an epoch that the leader cannot place is of no use.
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
        let former = std::mem::replace(&mut self.topic, topic);
        if self.topic.replaces(former.id) {
            self.restart_on_recreated_topic(former.id);
        }
        self.next_metadata_refresh = Instant::now() + METADATA_REFRESH_INTERVAL;
        for &partition in self.topic.partitions.keys().filter(|_| self.reads_all_partitions) {
            self.positions.entry(partition).or_insert(0);
        }
        self.assume_current_epochs();
        Ok(())
    }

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

    fn start_fetches(&mut self) -> Result<()> {
        let mut by_leader: BTreeMap<Option<NodeId>, ConsumerPositions> = BTreeMap::new();
        for (&partition, &offset) in &self.positions {
            if self.partitions_in_flight.insert(partition) {
                by_leader.entry(self.topic.partition(partition)?.leader).or_default().insert(partition, offset);
            }
        }
        for (leader, asked) in by_leader {
            let fetch = send_fetch(self.client.clone(), leader, self.build_fetch_request(&asked));
            self.fetches_in_flight.push(Box::pin(async move { (asked, fetch.await) }));
        }
        Ok(())
    }

    fn build_fetch_request(&self, asked: &ConsumerPositions) -> FetchRequest {
        let mut request = basic_fetch_request(&self.topic.name, asked, FETCH_MAX_WAIT.as_millis() as i32)
            .with_isolation_level(self.client.options.reads_committed.into())
            .with_max_bytes(self.max_fetch_bytes);
        let topic = &mut request.topics[0];
        topic.topic_id = self.topic.id.uuid();
        for asked in &mut topic.partitions {
            asked.current_leader_epoch = self.current_epoch(asked.partition);
            asked.last_fetched_epoch = self.read_epochs[&asked.partition].last_epoch;
        }
        request
    }

    /// A partition's error is reported once no other partition in the reply has records.
    fn handle_fetch_response(
        &mut self,
        asked: &ConsumerPositions,
        response: Result<FetchResponse>,
    ) -> Result<Vec<ConsumerRecord>> {
        let response = response.inspect_err(|error| {
            for &partition in asked.keys() {
                self.record_stall(partition, error.clone());
            }
        })?;
        let mut records = Vec::new();
        let mut first_error = None;
        for data in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let partition = data.partition_index;
            let Some(&from) = asked.get(&partition) else { continue };
            let problem = format!("cannot read {} at offset {from}", self.topic_partition(partition));
            if let Err(error) = ApiError::check(data.error_code, Some(&problem)) {
                self.record_stall(partition, error.clone().into());
                first_error.get_or_insert(error);
                continue;
            }
            self.stalls.remove(&partition);
            if data.diverging_epoch.end_offset >= 0 {
                self.rewind_to_divergence(data, from);
            } else {
                self.collect_records(data, from, &mut records)?;
            }
        }
        match first_error {
            Some(error) if records.is_empty() => Err(error.into()),
            _ => Ok(records),
        }
    }

    fn record_stall(&mut self, partition: i32, error: ClientError) {
        let since = self.stalls.get(&partition).map_or_else(Instant::now, |stall| stall.since);
        self.stalls
            .insert(partition, StalledPartition { topic_partition: self.topic_partition(partition), since, error });
    }

    /// Goes back to where the leader's log parts from the one that was read.
    fn rewind_to_divergence(&mut self, data: &PartitionData, position: i64) {
        let partition = data.partition_index;
        let Some(epochs) = self.read_epochs.get_mut(&partition) else { return };
        let shared_end = epochs.rewind(position, data.diverging_epoch.epoch, data.diverging_epoch.end_offset);
        if shared_end < position {
            self.gaps.push(ConsumerGap::Truncated {
                topic_partition: self.topic_partition(partition),
                offsets: shared_end..position,
            });
            self.positions.insert(partition, shared_end);
        }
    }

    /// Adds the records from `position` on to `records`, and moves past them.
    fn collect_records(
        &mut self,
        data: &PartitionData,
        position: i64,
        records: &mut Vec<ConsumerRecord>,
    ) -> Result<()> {
        let partition = data.partition_index;
        let FetchedBatches { batches, next_offset: end, headers, .. } = FetchedBatches::from_response(data)?;
        for batch in &batches {
            records.extend(
                ConsumerRecord::decode_batch(batch, partition)?.into_iter().filter(|record| record.offset >= position),
            );
        }
        self.positions.insert(partition, position.max(end.unwrap_or(position)));
        self.unvalidated_partitions.remove(&partition);

        let current_epoch = self.current_epoch(partition);
        let Some(epochs) = self.read_epochs.get_mut(&partition) else { return Ok(()) };
        for header in headers {
            // An empty batch may stand for the offsets of several epochs.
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
    // Only a request by id cannot be answered by another topic of the same name.
    let newest = if request.topics[0].topic_id.is_nil() { 12 } else { 13 };
    let response = match client.call_with_extra_timeout(&address, &request, 12..=newest, FETCH_MAX_WAIT).await {
        // Before 2.7, Kafka cannot be asked whether its log has diverged.
        Err(error) if error.code() == Some(ErrorCode::UnsupportedVersion) => {
            for partition in &mut request.topics[0].partitions {
                partition.last_fetched_epoch = NO_EPOCH;
            }
            client.call_with_extra_timeout(&address, &request, 4..=10, FETCH_MAX_WAIT).await?
        }
        response => response?,
    };
    sleep_for_throttle(response.throttle_time_ms).await;
    check_error_code(response.error_code).map(|()| response)
}

impl ConsumerRecord {
    pub fn decode_batch(batch: &Batch, partition: i32) -> Result<Vec<Self>> {
        let reader = batch.records(MAX_DECOMPRESSED_BYTES)?;
        let records = reader.iter().map(|record| {
            let (record, share) = (record?, |bytes| reader.share_field(bytes));
            let headers = record.headers().map(|(name, value)| (share(name), value.map(share))).collect();
            let (key, value) = (record.key.map(share), record.value.map(share));
            Ok(Self { partition, offset: record.offset.0, timestamp: record.timestamp, key, value, headers })
        });
        records.collect()
    }
}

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
