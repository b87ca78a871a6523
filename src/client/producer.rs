//! Writing to one topic. With acks=all the producer is idempotent, so its retries write nothing twice.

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

use crate::partitioner::partition_for_key;
use crate::{
    BrokerConnection, Client, ClientError, ConsumerRecord, Partitioner, Result, TopicInfo, check_error_code,
    check_error_with_message, single_entry, sleep_for_throttle,
};

/// Long enough for a topic to be created, and short enough to report soon that it will not be.
const TOPIC_CREATION_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Acks {
    None = 0,
    Leader = 1,
    #[default]
    All = -1,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerOptions {
    pub acks: Acks,
    pub codec: Codec,
    pub partitioner: Partitioner,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ProducerRecord<'a> {
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [(&'a [u8], Option<&'a [u8]>)],
}

/// One batch that was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct DeliveredBatch {
    pub partition: i32,
    /// Of its first record. Unknown with acks=0.
    pub offset: Option<i64>,
    pub records: i32,
}

pub struct Producer {
    client: Client,
    options: ProducerOptions,
    topic: TopicInfo,
    id_and_epoch: Option<(ProducerId, ProducerEpoch)>,
    next_sequences: BTreeMap<i32, i32>,
    open_batches: BTreeMap<i32, BatchBuilder>,
    /// Counts records for round-robin, and flushes for records without a key.
    partition_cursor: u64,
}

/// Sealed batches and their record counts, by partition.
type SealedBatches = BTreeMap<i32, (Bytes, i32)>;

impl Producer {
    /// Creates the topic if it is missing and the brokers allow that.
    pub async fn new(client: Client, topic: &str, options: ProducerOptions) -> Result<Self> {
        let names = [topic];
        let find = || async {
            client.reject_stale_metadata(single_entry(client.fetch_metadata(Some(&names), true).await?.topics)?)
        };
        let topic = client.backoff().limited_to(TOPIC_CREATION_TIMEOUT).retry(find).await?;
        topic.partition(if let Partitioner::Fixed(index) = options.partitioner { index } else { 0 })?;
        let turn = if options.partitioner == Partitioner::RoundRobin { 0 } else { client.host.random() >> 1 };
        Ok(Self {
            client,
            options,
            topic,
            id_and_epoch: None,
            next_sequences: BTreeMap::new(),
            open_batches: BTreeMap::new(),
            partition_cursor: turn,
        })
    }

    /// Adds a record to its partition's batch, to be sent by the next [`Self::flush`].
    pub fn push(&mut self, record: ProducerRecord<'_>) {
        let count = self.topic.partitions.len() as u64;
        let partition = match (self.options.partitioner, record.key) {
            (Partitioner::Fixed(index), _) => index as u64,
            (Partitioner::Key, Some(key)) => partition_for_key(key, count as u32).into(),
            (Partitioner::Key | Partitioner::RoundRobin, _) => self.partition_cursor % count,
            (Partitioner::Random, _) => self.client.host.random() % count,
        };
        self.partition_cursor += u64::from(self.options.partitioner == Partitioner::RoundRobin);
        let now_ms = self.client.host.wall_clock_ms();
        self.open_batches.entry(partition as i32).or_default().push_with_headers(
            now_ms,
            record.key,
            record.value,
            record.headers,
        );
    }

    /// Sends all that was pushed.
    pub async fn flush(&mut self) -> Result<Vec<DeliveredBatch>> {
        let mut deliveries = Vec::new();
        self.flush_into(&mut deliveries).await.map(|()| deliveries)
    }

    /// After an error, `deliveries` has what is known to have been written, and the rest is dropped.
    pub async fn flush_into(&mut self, deliveries: &mut Vec<DeliveredBatch>) -> Result<()> {
        let batches = std::mem::take(&mut self.open_batches);
        if self.options.acks == Acks::All && self.id_and_epoch.is_none() && !batches.is_empty() {
            self.id_and_epoch = Some(self.client.backoff().retry(|| init_producer_id(&self.client)).await?);
            self.next_sequences.clear();
        }
        self.partition_cursor += u64::from(self.options.partitioner == Partitioner::Key);
        let queues = batches.into_iter().map(|(partition, builder)| (partition, VecDeque::from([builder]))).collect();
        // Nobody knows which sequences were used, so the next batch goes out under a new id.
        self.deliver_in_order(queues, deliveries).await.inspect_err(|_| self.id_and_epoch = None)
    }

    /// Sends one batch of each partition at a time. One that the topic finds too large is replaced by its two halves.
    async fn deliver_in_order(
        &mut self,
        mut queues: BTreeMap<i32, VecDeque<BatchBuilder>>,
        deliveries: &mut Vec<DeliveredBatch>,
    ) -> Result<()> {
        while !queues.is_empty() {
            let sequences_before = self.next_sequences.clone();
            let mut sealed = SealedBatches::new();
            for (&partition, queue) in &mut queues {
                sealed.extend(queue.pop_front().map(|builder| (partition, self.seal_batch(partition, builder))));
            }
            for (partition, (batch, _)) in self.deliver_with_retries(sealed, deliveries).await? {
                // A batch that was refused has used up no sequence.
                self.next_sequences.insert(partition, sequences_before.get(&partition).copied().unwrap_or(0));
                let [first, second] = split_in_two(batch, partition)?;
                let queue = queues.entry(partition).or_default();
                queue.push_front(second);
                queue.push_front(first);
            }
            queues.retain(|_, queue| !queue.is_empty());
        }
        Ok(())
    }

    fn seal_batch(&mut self, partition: i32, mut builder: BatchBuilder) -> (Bytes, i32) {
        let (count, next) = (builder.count(), self.next_sequences.entry(partition).or_default());
        let producer = self.id_and_epoch.map(|(id, epoch)| BatchProducer { id, epoch, base_sequence: *next });
        *next = producer.map_or(0, |producer| producer.sequence_after(count));
        (builder.finish(self.options.codec, producer).to_bytes(), count)
    }

    /// Returns the batches that were refused as too large, and have more than one record.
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
            let mut failure = None;
            for outcomes in
                join_all(by_leader.iter().map(|(&leader, batches)| self.send_to_leader(leader, batches))).await
            {
                for (partition, outcome) in outcomes {
                    let can_split = unsent.get(&partition).is_some_and(|&(_, records)| records > 1);
                    match outcome {
                        Ok(delivery) => deliveries.extend(unsent.remove(&partition).map(|_| delivery)),
                        Err(error) if can_split && is_too_large(&error) => {
                            too_large.extend(unsent.remove_entry(&partition))
                        }
                        Err(error) => {
                            failure = failure.filter(|first: &ClientError| !first.is_retriable()).or(Some(error))
                        }
                    }
                }
            }
            if !unsent.is_empty() {
                backoff.wait_or_fail(failure.unwrap_or(ErrorCode::UnknownServerError.into())).await?;
                if let Ok(topic) = self.client.fetch_topic_metadata(&self.topic.name).await {
                    self.topic = topic;
                }
            }
        }
        Ok(too_large)
    }

    /// Returns each partition's outcome.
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
        let partitions = batches.iter().map(|(&index, (bytes, _))| {
            PartitionProduceData::default().with_index(index).with_records(Some(bytes.clone()))
        });
        let topic =
            TopicProduceData::default().with_name(text(&self.topic.name)).with_partition_data(partitions.collect());
        let request = ProduceRequest::default()
            .with_acks(self.options.acks as i16)
            .with_timeout_ms(self.client.broker_timeout_ms())
            .with_topic_data(vec![topic]);
        let (address, versions) = (self.client.cached_address(leader)?, 7..=12);
        let delivery = |partition, offset| DeliveredBatch {
            partition,
            offset,
            records: batches.get(&partition).map_or(0, |batch| batch.1),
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
        let answers = single_entry(response.responses)?.partition_responses;
        let outcomes = answers.iter().map(|answer| {
            let outcome = check_error_with_message(answer.error_code, &answer.error_message);
            (answer.index, outcome.map(|()| delivery(answer.index, Some(answer.base_offset))))
        });
        Ok(outcomes.collect())
    }

    /// With acks=0 a broker refuses records by closing the connection, which only another request can find out.
    async fn require_still_open(&self, connection: &mut BrokerConnection) -> Result<()> {
        let request = ApiVersionsRequest::default();
        if let Ok(Ok(_)) = timeout(self.client.options.retry_timeout, connection.call(&request, 0)).await {
            return Ok(());
        }
        // Its code is not retriable, since some of the records may have been written.
        let problem = "the broker has refused records, or has gone; with acks=1 it would say why";
        Err(ApiError::new(ErrorCode::UnknownServerError, problem).into())
    }
}

fn is_too_large(error: &ClientError) -> bool {
    matches!(error.code(), Some(ErrorCode::MessageTooLarge | ErrorCode::RecordListTooLarge))
}

fn split_in_two(mut batch: Bytes, partition: i32) -> Result<[BatchBuilder; 2]> {
    let records = ConsumerRecord::decode_batch(&Batch::take(&mut batch)?, partition)?;
    let rebuild = |records: &[ConsumerRecord]| {
        let mut builder = BatchBuilder::default();
        for record in records {
            let headers = Vec::from_iter(record.headers.iter().map(|(name, value)| (&name[..], value.as_deref())));
            builder.push_with_headers(record.timestamp, record.key.as_deref(), record.value.as_deref(), &headers);
        }
        builder
    };
    let (first, second) = records.split_at(records.len() / 2);
    Ok([rebuild(first), rebuild(second)])
}

async fn init_producer_id(client: &Client) -> Result<(ProducerId, ProducerEpoch)> {
    let response = client.call_any_broker(&InitProducerIdRequest::default().with_transactional_id(None), 0..=4).await?;
    check_error_code(response.error_code)
        .map(|()| (ProducerId(response.producer_id.0), ProducerEpoch(response.producer_epoch)))
}
