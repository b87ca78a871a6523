//! A transactional producer for tests, which speaks either version of the transaction protocol. It finds leaders and
//! coordinators by trying random nodes, so it often sends requests to stale ones.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_wire::guard::Guarded;
use floodmark_wire::records::{BatchBuilder, BatchProducer, TransactionResult};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, text};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use tokio::time::sleep;

use crate::Cluster;
use crate::cluster::RawClient;

/// A version of Kafka's transaction protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionProtocol {
    /// The original protocol, as librdkafka speaks it: the producer adds each partition to the transaction itself.
    V1,
    /// The protocol of KIP-890: the broker adds partitions, and every transaction bumps the producer epoch.
    V2,
}

/// A producer that writes to one topic. It can also commit an offset for partition 0 of that topic, in a group whose id
/// is the producer's transactional id.
pub struct TransactionalProducer {
    client: RawClient,
    pub transactional_id: String,
    topic: &'static str,
    pub protocol: TransactionProtocol,
    /// The transaction timeout that the next [`Self::init`] asks for.
    pub timeout_ms: i32,
    pub id_and_epoch: ProducerIdAndEpoch,
    /// The next sequence number, by partition index.
    next_sequences: BTreeMap<i32, i32>,
    /// The node to try first, by API key and partition index: the last one that gave a final response.
    last_responders: BTreeMap<(i16, i32), i32>,
}

impl TransactionProtocol {
    pub const BOTH: [Self; 2] = [Self::V1, Self::V2];

    /// Picks the version of a request that belongs to this protocol.
    fn choose_version(self, v1_version: i16, v2_version: i16) -> i16 {
        if self == Self::V1 { v1_version } else { v2_version }
    }
}

impl TransactionalProducer {
    pub fn new(cluster: &Cluster, id: &str, topic: &'static str, protocol: TransactionProtocol) -> Self {
        Self {
            client: cluster.raw_client(),
            transactional_id: id.to_owned(),
            topic,
            protocol,
            timeout_ms: 600_000,
            id_and_epoch: ProducerIdAndEpoch::new(-1, -1),
            next_sequences: BTreeMap::new(),
            last_responders: BTreeMap::new(),
        }
    }

    /// Gets a producer id and epoch, as a newly started producer does. This aborts any transaction that the same
    /// transactional id has left open.
    pub async fn init(&mut self) {
        // Key types 0 and 1 are the group and the transaction coordinator. Looking them up creates their topics.
        for key_type in 0..=1 {
            let request =
                FindCoordinatorRequest::default().with_key_type(key_type).with_key(text(&self.transactional_id));
            self.call_with_retries(0, &request, 3, |response| response.error_code).await.unwrap();
        }
        let request = InitProducerIdRequest::default().with_transactional_id(Some(text(&self.transactional_id)));
        let request = request.with_transaction_timeout_ms(self.timeout_ms);
        let response = self.call_with_retries(0, &request, 4, |response| response.error_code).await.unwrap();
        self.set_id_and_epoch(ProducerIdAndEpoch::new(response.producer_id.0, response.producer_epoch));
    }

    /// Adds a partition to the transaction with AddPartitionsToTxn.
    pub async fn add_partition(&mut self, index: i32) -> Result<(), ErrorCode> {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(self.topic)).with_partitions(vec![index]);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.transactional_id))
            .with_v3_and_below_producer_id(self.id_and_epoch.id.0.into())
            .with_v3_and_below_producer_epoch(self.id_and_epoch.epoch.0)
            .with_v3_and_below_topics(vec![topic]);
        let error_code_of = |response: &AddPartitionsToTxnResponse| {
            response.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        };
        self.call_with_retries(0, &request, 3, error_code_of).await.map(drop)
    }

    /// Writes one batch to partition `index` in the current transaction, and returns its base offset.
    /// [`Self::next_batch`] describes `records`.
    pub async fn write(&mut self, index: i32, records: &[&str]) -> Result<i64, ErrorCode> {
        if self.protocol == TransactionProtocol::V1 {
            self.add_partition(index).await?;
        }
        let request = self.next_batch(index, records);
        self.send(&request).await
    }

    /// Builds a Produce request with the next sequence numbers, without sending it. Each of `records` is either
    /// `key=value`, or one word that is both key and value.
    pub fn next_batch(&mut self, index: i32, records: &[&str]) -> ProduceRequest {
        let mut builder = BatchBuilder::default();
        let sequence = self.next_sequences.entry(index).or_default();
        let producer = BatchProducer { base_sequence: *sequence, ..BatchProducer::without_sequence(self.id_and_epoch) };
        *sequence += records.len() as i32;
        for record in records {
            let (key, value) = record.split_once('=').unwrap_or((record, record));
            builder.push(self.client.wall_clock_ms(), Some(key.as_bytes()), Some(value.as_bytes()));
        }
        let batch = builder.finish_in_transaction(producer).to_bytes();
        let partition = PartitionProduceData::default().with_index(index).with_records(Some(batch));
        let topic = TopicProduceData::default().with_name(text(self.topic)).with_partition_data(vec![partition]);
        let request = ProduceRequest::default().with_transactional_id(Some(text(&self.transactional_id)));
        request.with_acks(-1).with_timeout_ms(1500).with_topic_data(vec![topic])
    }

    /// Sends a request from [`Self::next_batch`], and returns the base offset of its batch.
    pub async fn send(&mut self, request: &ProduceRequest) -> Result<i64, ErrorCode> {
        let index = request.topic_data[0].partition_data[0].index;
        let version = self.protocol.choose_version(9, 12);
        let response = self
            .call_with_retries(index, request, version, |response| {
                response.responses[0].partition_responses[0].error_code
            })
            .await?;
        Ok(response.responses[0].partition_responses[0].base_offset)
    }

    /// Commits the group's offset for partition 0 as part of the current transaction.
    pub async fn commit_offset(&mut self, offset: i64) -> Result<(), ErrorCode> {
        let id = self.transactional_id.clone();
        let ProducerIdAndEpoch { id: producer, epoch } = self.id_and_epoch;
        if self.protocol == TransactionProtocol::V1 {
            let request = AddOffsetsToTxnRequest::default().with_transactional_id(text(&id)).with_group_id(text(&id));
            let request = request.with_producer_id(producer.0.into()).with_producer_epoch(epoch.0);
            self.call_with_retries(0, &request, 3, |response| response.error_code).await?;
        }
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(self.topic)).with_partitions(partitions);
        let request = TxnOffsetCommitRequest::default().with_transactional_id(text(&id)).with_group_id(text(&id));
        let request = request.with_producer_id(producer.0.into()).with_producer_epoch(epoch.0).with_topics(vec![topic]);
        self.call_with_retries(0, &request, self.protocol.choose_version(3, 5), |response| {
            response.topics[0].partitions[0].error_code
        })
        .await
        .map(drop)
    }

    /// Builds an EndTxn request without sending it, and returns it with the version to send it in.
    pub fn end_request(&self, result: TransactionResult) -> (EndTxnRequest, i16) {
        let request = EndTxnRequest::default()
            .with_transactional_id(text(&self.transactional_id))
            .with_committed(result == TransactionResult::Commit);
        let request =
            request.with_producer_id(self.id_and_epoch.id.0.into()).with_producer_epoch(self.id_and_epoch.epoch.0);
        (request, self.protocol.choose_version(3, 5))
    }

    pub async fn end_transaction(&mut self, result: TransactionResult) -> Result<(), ErrorCode> {
        let (request, version) = self.end_request(result);
        let response = self.call_with_retries(0, &request, version, |response| response.error_code).await?;
        if self.protocol == TransactionProtocol::V2 {
            self.set_id_and_epoch(ProducerIdAndEpoch::new(response.producer_id.0, response.producer_epoch));
        }
        Ok(())
    }

    /// Fetches the group's committed offset, which is -1 if there is none. Fails with `UnstableOffsetCommit` while an
    /// open transaction may still change it.
    pub async fn stable_offset(&mut self) -> Result<i64, ErrorCode> {
        let topic = OffsetFetchRequestTopic::default().with_name(text(self.topic)).with_partition_indexes(vec![0]);
        let request =
            OffsetFetchRequest::default().with_group_id(text(&self.transactional_id)).with_topics(Some(vec![topic]));
        let response =
            self.call_with_retries(0, &request.with_require_stable(true), 7, |response| response.error_code).await?;
        let partition = &response.topics[0].partitions[0];
        ErrorCode::try_from_code(partition.error_code).map_or(Ok(partition.committed_offset), Err)
    }

    fn set_id_and_epoch(&mut self, id_and_epoch: ProducerIdAndEpoch) {
        self.id_and_epoch = id_and_epoch;
        self.next_sequences.clear();
    }

    /// Sends `request` until some node responds with success or with an error that is not retriable. `index` is the
    /// partition that a Produce request is for, and 0 for any other request.
    async fn call_with_retries<R: Guarded>(
        &mut self,
        index: i32,
        request: &R,
        version: i16,
        error_code_of: fn(&R::Response) -> i16,
    ) -> Result<R::Response, ErrorCode> {
        let node = self.last_responders.entry((R::KEY, index)).or_insert(1);
        loop {
            if let Some(response) = self.client.call(*node, request, version).await {
                match ErrorCode::try_from_code(error_code_of(&response)) {
                    None => return Ok(response),
                    Some(error) if !error.is_retriable() => return Err(error),
                    Some(_) => {}
                }
            }
            *node = self.client.random_node();
            sleep(Duration::from_millis(20)).await;
        }
    }
}
