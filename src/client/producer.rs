//! A producer for one topic. With acks=all it is idempotent, so its retries never write a record twice.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use floodmark_wire::records::{Batch, BatchBuilder, BatchProducer, Codec};
use floodmark_wire::{ApiError, ErrorCode, NodeId, ProducerEpoch, ProducerId, text};
use futures_util::future::join_all;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ApiVersionsRequest, InitProducerIdRequest, ProduceRequest};
use serde::Serialize;
use tokio::time::timeout;

use crate::{
    BrokerConnection, Client, ClientError, ConsumerRecord, KeyHash, Partitioner, Result, TopicInfo, check_error_code,
    check_error_with_message, single_entry, sleep_for_throttle,
};

/// Long enough for a topic to be created, and short enough to report soon that it will not be.
const TOPIC_CREATION_TIMEOUT: Duration = Duration::from_secs(4);

/// Kafka's `acks` setting. Each variant has its value in the Produce request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acks {
    None = 0,
    Leader = 1,
    #[default]
    All = -1,
}

/// The settings of a [`Producer`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerOptions {
    pub acks: Acks,
    pub codec: Codec,
    /// The codec of one more attempt for a single record that was refused as too large.
    pub fallback_codec: Option<Codec>,
    pub partitioner: Partitioner,
}

/// A record to write.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerRecord<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [(&'a [u8], Option<&'a [u8]>)],
}

impl ProducerRecord<'_> {
    /// An upper bound on the bytes that the record takes in a batch.
    pub fn max_size(&self) -> usize {
        const RECORD_OVERHEAD_BYTES: usize = 32;
        const HEADER_OVERHEAD_BYTES: usize = 8;
        let length = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len);
        let headers = self.headers.iter().map(|&(name, value)| name.len() + length(value) + HEADER_OVERHEAD_BYTES);
        length(self.key) + length(self.value) + headers.sum::<usize>() + RECORD_OVERHEAD_BYTES
    }
}

/// One batch that was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct DeliveredBatch {
    pub partition: i32,
    /// The offset of the batch's first record. Unknown with acks=0.
    pub offset: Option<i64>,
    pub records: i32,
}

/// Collects records into one batch per partition with [`Self::push`], and sends them with [`Self::flush`].
pub struct Producer {
    client: Client,
    options: ProducerOptions,
    topic: TopicInfo,
    /// Set only with acks=all, by the first flush. A failed flush clears it.
    id_and_epoch: Option<(ProducerId, ProducerEpoch)>,
    /// The sequence number of the next batch, by partition.
    next_sequences: BTreeMap<i32, i32>,
    /// The records pushed since the last flush, by partition.
    open_batches: BTreeMap<i32, BatchBuilder>,
    /// Chooses the partition, modulo the partition count, where no key does. It advances with each record for
    /// [`Partitioner::RoundRobin`], and with each flush for [`Partitioner::Key`].
    partition_cursor: u64,
}

struct QueuedBatch {
    builder: BatchBuilder,
    codec: Codec,
}

#[derive(Clone)]
struct SealedBatch {
    bytes: Bytes,
    record_count: i32,
    codec: Codec,
}

/// By partition.
type SealedBatches = BTreeMap<i32, SealedBatch>;

impl Producer {
    /// Creates a producer. If the topic does not exist and the brokers allow auto-creation, this creates it.
    pub async fn new(client: Client, topic: &str, options: ProducerOptions) -> Result<Self> {
        let names = [topic];
        let fetch_topic = || async {
            let metadata = client.fetch_metadata(Some(&names), true).await?;
            client.reject_stale_metadata(single_entry(metadata.topics)?)
        };
        let topic = client.backoff().limited_to(TOPIC_CREATION_TIMEOUT).retry(fetch_topic).await?;
        // Fail early if the fixed partition does not exist, or the topic has no partitions at all.
        let required_partition = if let Partitioner::Fixed(index) = options.partitioner { index } else { 0 };
        topic.partition(required_partition)?;
        let partition_cursor =
            if options.partitioner == Partitioner::RoundRobin { 0 } else { client.host.random() >> 1 };
        Ok(Self {
            client,
            options,
            topic,
            id_and_epoch: None,
            next_sequences: BTreeMap::new(),
            open_batches: BTreeMap::new(),
            partition_cursor,
        })
    }

    /// Adds a record to its partition's batch, to be sent by the next [`Self::flush`].
    pub fn push(&mut self, record: ProducerRecord<'_>) {
        let partition = self.choose_partition(record.key);
        self.push_to(partition, self.client.host.wall_clock_ms(), record);
    }

    /// Like [`Self::push`], with a given timestamp and partition. The partition must exist.
    pub fn push_to(&mut self, partition: i32, timestamp: i64, record: ProducerRecord<'_>) {
        let batch = self.open_batches.entry(partition).or_default();
        batch.push_with_headers(timestamp, record.key, record.value, record.headers);
    }

    /// The partitioner's choice for the next record.
    pub fn choose_partition(&mut self, key: Option<&[u8]>) -> i32 {
        let count = self.topic.partitions.len() as u64;
        let partition = match (self.options.partitioner, key) {
            (Partitioner::Fixed(index), _) => index as u64,
            (Partitioner::Key, Some(key)) => KeyHash::Murmur2.partition_for(key, count as u32).into(),
            (Partitioner::Key | Partitioner::RoundRobin, _) => self.partition_cursor % count,
            (Partitioner::Random, _) => self.client.host.random() % count,
        };
        if self.options.partitioner == Partitioner::RoundRobin {
            self.partition_cursor += 1;
        }
        partition as i32
    }

    /// Sends all pushed records, and returns the batches that were written.
    pub async fn flush(&mut self) -> Result<Vec<DeliveredBatch>> {
        let mut deliveries = Vec::new();
        self.flush_into(&mut deliveries).await?;
        Ok(deliveries)
    }

    /// Like [`Self::flush`], but also reports partial success. After an error, `deliveries` has the batches that are
    /// known to be written, and the other records are dropped.
    pub async fn flush_into(&mut self, deliveries: &mut Vec<DeliveredBatch>) -> Result<()> {
        let batches = std::mem::take(&mut self.open_batches);
        if self.options.acks == Acks::All && self.id_and_epoch.is_none() && !batches.is_empty() {
            self.id_and_epoch = Some(self.client.backoff().retry(|| init_producer_id(&self.client)).await?);
            self.next_sequences.clear();
        }
        if self.options.partitioner == Partitioner::Key {
            self.partition_cursor += 1;
        }
        let queue_of = |builder| VecDeque::from([QueuedBatch { builder, codec: self.options.codec }]);
        let queues = batches.into_iter().map(|(partition, builder)| (partition, queue_of(builder))).collect();
        let result = self.deliver_in_order(queues, deliveries).await;
        if result.is_err() {
            // It is unknown which sequence numbers the brokers accepted, so the next flush gets a new producer id.
            self.id_and_epoch = None;
        }
        result
    }

    /// Sends the queued batches, one per partition at a time. A batch that is rejected as too large is replaced by
    /// smaller ones.
    async fn deliver_in_order(
        &mut self,
        mut queues: BTreeMap<i32, VecDeque<QueuedBatch>>,
        deliveries: &mut Vec<DeliveredBatch>,
    ) -> Result<()> {
        while !queues.is_empty() {
            let sequences_before = self.next_sequences.clone();
            let mut sealed = SealedBatches::new();
            for (&partition, queue) in &mut queues {
                if let Some(batch) = queue.pop_front() {
                    sealed.insert(partition, self.seal_batch(partition, batch));
                }
            }
            let too_large = self.deliver_with_retries(sealed, deliveries).await?;
            for (partition, batch) in too_large {
                // A rejected batch has not used up its sequence numbers.
                self.next_sequences.insert(partition, sequences_before.get(&partition).copied().unwrap_or(0));
                let queue = queues.entry(partition).or_default();
                for smaller in self.shrink(batch, partition)?.into_iter().rev() {
                    queue.push_front(smaller);
                }
            }
            queues.retain(|_, queue| !queue.is_empty());
        }
        Ok(())
    }

    fn can_shrink(&self, batch: &SealedBatch) -> bool {
        batch.record_count > 1 || self.options.fallback_codec.is_some_and(|codec| codec != batch.codec)
    }

    /// Splits a batch in two, or gives a batch of one record the fallback codec.
    fn shrink(&self, mut batch: SealedBatch, partition: i32) -> Result<Vec<QueuedBatch>> {
        let records = ConsumerRecord::decode_batch(&Batch::take(&mut batch.bytes)?, partition)?;
        let codec = self.options.fallback_codec.filter(|_| records.len() == 1).unwrap_or(batch.codec);
        let halves = records.chunks(records.len().div_ceil(2));
        Ok(halves.map(|half| QueuedBatch { builder: rebuild_batch(half), codec }).collect())
    }

    /// Encodes a batch with the partition's next sequence number.
    fn seal_batch(&mut self, partition: i32, QueuedBatch { mut builder, codec }: QueuedBatch) -> SealedBatch {
        let record_count = builder.count();
        let next_sequence = self.next_sequences.entry(partition).or_default();
        let producer = self.id_and_epoch.map(|(id, epoch)| BatchProducer { id, epoch, base_sequence: *next_sequence });
        *next_sequence = producer.map_or(0, |producer| producer.sequence_after(record_count));
        SealedBatch { bytes: builder.finish(codec, producer).to_bytes(), record_count, codec }
    }

    /// Sends the batches to their leaders, and retries those that fail. Returns the batches that were rejected as too
    /// large and can be made smaller.
    async fn deliver_with_retries(
        &mut self,
        mut unsent: SealedBatches,
        deliveries: &mut Vec<DeliveredBatch>,
    ) -> Result<SealedBatches> {
        let mut backoff = self.client.backoff();
        let mut too_large = SealedBatches::new();
        while !unsent.is_empty() {
            let mut by_leader: BTreeMap<Option<NodeId>, SealedBatches> = BTreeMap::new();
            for (&partition, batch) in &unsent {
                by_leader.entry(self.topic.partition(partition)?.leader).or_default().insert(partition, batch.clone());
            }
            let mut failure: Option<ClientError> = None;
            let sends = by_leader.iter().map(|(&leader, batches)| self.send_to_leader(leader, batches));
            for (partition, result) in join_all(sends).await.into_iter().flatten() {
                let can_shrink = unsent.get(&partition).is_some_and(|batch| self.can_shrink(batch));
                match result {
                    Ok(delivery) => {
                        if unsent.remove(&partition).is_some() {
                            deliveries.push(delivery);
                        }
                    }
                    Err(error) if can_shrink && is_too_large(&error) => {
                        if let Some(batch) = unsent.remove(&partition) {
                            too_large.insert(partition, batch);
                        }
                    }
                    Err(error) => {
                        // Keep the first error that is not retriable, because it must end the retries.
                        if failure.as_ref().is_none_or(ClientError::is_retriable) {
                            failure = Some(error);
                        }
                    }
                }
            }
            if !unsent.is_empty() {
                backoff.wait_or_fail(failure.unwrap_or(ErrorCode::UnknownServerError.into())).await?;
                // If the refresh fails, the next attempt uses the leaders that are already known.
                if let Ok(topic) = self.client.fetch_topic_metadata(&self.topic.name).await {
                    self.topic = topic;
                }
            }
        }
        Ok(too_large)
    }

    /// Sends one Produce request and returns each partition's result. If the whole request fails, every partition gets
    /// that error.
    async fn send_to_leader(
        &self,
        leader: Option<NodeId>,
        batches: &SealedBatches,
    ) -> Vec<(i32, Result<DeliveredBatch>)> {
        let fail_all = |error: ClientError| batches.keys().map(|&partition| (partition, Err(error.clone()))).collect();
        self.try_send_to_leader(leader, batches).await.unwrap_or_else(fail_all)
    }

    async fn try_send_to_leader(
        &self,
        leader: Option<NodeId>,
        batches: &SealedBatches,
    ) -> Result<Vec<(i32, Result<DeliveredBatch>)>> {
        let partitions = batches.iter().map(|(&index, batch)| {
            PartitionProduceData::default().with_index(index).with_records(Some(batch.bytes.clone()))
        });
        let topic =
            TopicProduceData::default().with_name(text(&self.topic.name)).with_partition_data(partitions.collect());
        let request = ProduceRequest::default()
            .with_acks(self.options.acks as i16)
            .with_timeout_ms(self.client.broker_timeout_ms())
            .with_topic_data(vec![topic]);
        let address = self.client.cached_address(leader)?;
        let versions = 7..=12;
        let delivery = |partition, offset| DeliveredBatch {
            partition,
            offset,
            records: batches.get(&partition).map_or(0, |batch| batch.record_count),
        };
        if self.options.acks == Acks::None {
            let mut connection = self.client.take_connection(&address).await?;
            connection.send(&request, connection.pick_version::<ProduceRequest>(versions)?).await?;
            self.require_still_open(&mut connection).await?;
            self.client.return_connection(&address, connection);
            return Ok(batches.keys().map(|&partition| (partition, Ok(delivery(partition, None)))).collect());
        }
        let response = self.client.call(&address, &request, versions).await?;
        sleep_for_throttle(response.throttle_time_ms).await;
        let results = single_entry(response.responses)?.partition_responses;
        let outcomes = results.iter().map(|result| {
            let outcome = check_error_with_message(result.error_code, &result.error_message);
            (result.index, outcome.map(|()| delivery(result.index, Some(result.base_offset))))
        });
        Ok(outcomes.collect())
    }

    /// Checks that the broker has not closed the connection. With acks=0, closing it is how a broker rejects records,
    /// and only another request reveals that.
    async fn require_still_open(&self, connection: &mut BrokerConnection) -> Result<()> {
        let request = ApiVersionsRequest::default();
        if let Ok(Ok(_)) = timeout(self.client.options.retry_timeout, connection.call(&request, 0)).await {
            return Ok(());
        }
        // The error code must not be retriable, because some of the records may have been written.
        let problem = "the broker has refused the records or closed the connection; use acks=1 to see why";
        Err(ApiError::new(ErrorCode::UnknownServerError, problem).into())
    }
}

fn is_too_large(error: &ClientError) -> bool {
    matches!(error.code(), Some(ErrorCode::MessageTooLarge | ErrorCode::RecordListTooLarge))
}

fn rebuild_batch(records: &[ConsumerRecord]) -> BatchBuilder {
    let mut builder = BatchBuilder::default();
    for record in records {
        let headers = Vec::from_iter(record.headers.iter().map(|(name, value)| (&name[..], value.as_deref())));
        builder.push_with_headers(record.timestamp, record.key.as_deref(), record.value.as_deref(), &headers);
    }
    builder
}

async fn init_producer_id(client: &Client) -> Result<(ProducerId, ProducerEpoch)> {
    let response = client.call_any_broker(&InitProducerIdRequest::default().with_transactional_id(None), 0..=4).await?;
    check_error_code(response.error_code)?;
    Ok((ProducerId(response.producer_id.0), ProducerEpoch(response.producer_epoch)))
}
