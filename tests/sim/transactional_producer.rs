//! A transactional producer of either protocol. It finds each leader by trying nodes, so it often asks deposed ones.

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionProtocol {
    /// As librdkafka speaks it.
    V1,
    /// KIP-890's.
    V2,
}

/// It writes to one topic, and commits offsets in partition 0 of that for a group with its own id as the name.
pub struct TransactionalProducer {
    client: RawClient,
    pub transactional_id: String,
    topic: &'static str,
    pub protocol: TransactionProtocol,
    pub timeout_ms: i32,
    pub id_and_epoch: ProducerIdAndEpoch,
    next_sequences: BTreeMap<i32, i32>,
    /// The node that last gave an answer to each kind of request.
    last_responders: BTreeMap<(i16, i32), i32>,
}

impl TransactionProtocol {
    pub const BOTH: [Self; 2] = [Self::V1, Self::V2];

    fn choose_version(self, older: i16, newer: i16) -> i16 {
        if self == Self::V1 { older } else { newer }
    }
}

impl TransactionalProducer {
    pub fn new(cluster: &Cluster, id: &str, topic: &'static str, protocol: TransactionProtocol) -> Self {
        let (life, (sequences, routes)) = (ProducerIdAndEpoch::new(-1, -1), Default::default());
        Self {
            client: cluster.raw_client(),
            transactional_id: id.to_owned(),
            topic,
            protocol,
            timeout_ms: 600_000,
            id_and_epoch: life,
            next_sequences: sequences,
            last_responders: routes,
        }
    }

    /// As a new process does.
    pub async fn init(&mut self) {
        for kind in 0..=1 {
            let request = FindCoordinatorRequest::default().with_key_type(kind).with_key(text(&self.transactional_id));
            self.call_with_retries(0, &request, 3, |reply| reply.error_code).await.unwrap();
        }
        let request = InitProducerIdRequest::default().with_transactional_id(Some(text(&self.transactional_id)));
        let reply = self
            .call_with_retries(0, &request.with_transaction_timeout_ms(self.timeout_ms), 4, |reply| reply.error_code)
            .await;
        self.set_id_and_epoch(
            reply.map(|reply| ProducerIdAndEpoch::new(reply.producer_id.0, reply.producer_epoch)).unwrap(),
        );
    }

    pub async fn add_partition(&mut self, index: i32) -> Result<(), ErrorCode> {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(self.topic)).with_partitions(vec![index]);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.transactional_id))
            .with_v3_and_below_producer_id(self.id_and_epoch.id.0.into())
            .with_v3_and_below_producer_epoch(self.id_and_epoch.epoch.0)
            .with_v3_and_below_topics(vec![topic]);
        let code = |reply: &AddPartitionsToTxnResponse| {
            reply.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        };
        self.call_with_retries(0, &request, 3, code).await.map(drop)
    }

    /// Each word is a record's key and its value. Returns the first offset.
    pub async fn write(&mut self, index: i32, words: &[&str]) -> Result<i64, ErrorCode> {
        if self.protocol == TransactionProtocol::V1 {
            self.add_partition(index).await?;
        }
        let request = self.next_batch(index, words);
        self.send(&request).await
    }

    pub fn next_batch(&mut self, index: i32, words: &[&str]) -> ProduceRequest {
        let (mut builder, sequence) = (BatchBuilder::default(), self.next_sequences.entry(index).or_default());
        let producer = BatchProducer { base_sequence: *sequence, ..BatchProducer::without_sequence(self.id_and_epoch) };
        *sequence += words.len() as i32;
        for word in words {
            let (key, value) = word.split_once('=').unwrap_or((word, word));
            builder.push(self.client.wall_clock_ms(), Some(key.as_bytes()), Some(value.as_bytes()));
        }
        let records = builder.finish_in_transaction(producer).to_bytes();
        let partition = PartitionProduceData::default().with_index(index).with_records(Some(records));
        let topic = TopicProduceData::default().with_name(text(self.topic)).with_partition_data(vec![partition]);
        let request = ProduceRequest::default().with_transactional_id(Some(text(&self.transactional_id)));
        request.with_acks(-1).with_timeout_ms(1500).with_topic_data(vec![topic])
    }

    pub async fn send(&mut self, request: &ProduceRequest) -> Result<i64, ErrorCode> {
        let (index, version) = (request.topic_data[0].partition_data[0].index, self.protocol.choose_version(9, 12));
        let reply = self
            .call_with_retries(index, request, version, |reply| reply.responses[0].partition_responses[0].error_code)
            .await?;
        Ok(reply.responses[0].partition_responses[0].base_offset)
    }

    pub async fn commit_offset(&mut self, offset: i64) -> Result<(), ErrorCode> {
        let (id, ProducerIdAndEpoch { id: producer, epoch }) = (self.transactional_id.clone(), self.id_and_epoch);
        if self.protocol == TransactionProtocol::V1 {
            let request = AddOffsetsToTxnRequest::default().with_transactional_id(text(&id)).with_group_id(text(&id));
            let request = request.with_producer_id(producer.0.into()).with_producer_epoch(epoch.0);
            self.call_with_retries(0, &request, 3, |reply| reply.error_code).await?;
        }
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(self.topic)).with_partitions(partitions);
        let request = TxnOffsetCommitRequest::default().with_transactional_id(text(&id)).with_group_id(text(&id));
        let request = request.with_producer_id(producer.0.into()).with_producer_epoch(epoch.0).with_topics(vec![topic]);
        self.call_with_retries(0, &request, self.protocol.choose_version(3, 5), |reply| {
            reply.topics[0].partitions[0].error_code
        })
        .await
        .map(drop)
    }

    pub fn end_request(&self, verdict: TransactionResult) -> (EndTxnRequest, i16) {
        let request = EndTxnRequest::default()
            .with_transactional_id(text(&self.transactional_id))
            .with_committed(verdict == TransactionResult::Commit);
        (
            request.with_producer_id(self.id_and_epoch.id.0.into()).with_producer_epoch(self.id_and_epoch.epoch.0),
            self.protocol.choose_version(3, 5),
        )
    }

    pub async fn end_transaction(&mut self, verdict: TransactionResult) -> Result<(), ErrorCode> {
        let (request, version) = self.end_request(verdict);
        let reply = self.call_with_retries(0, &request, version, |reply| reply.error_code).await?;
        if self.protocol == TransactionProtocol::V2 {
            self.set_id_and_epoch(ProducerIdAndEpoch::new(reply.producer_id.0, reply.producer_epoch));
        }
        Ok(())
    }

    /// Its group's offset, or -1, unless an open transaction may change that.
    pub async fn stable_offset(&mut self) -> Result<i64, ErrorCode> {
        let topic = OffsetFetchRequestTopic::default().with_name(text(self.topic)).with_partition_indexes(vec![0]);
        let request =
            OffsetFetchRequest::default().with_group_id(text(&self.transactional_id)).with_topics(Some(vec![topic]));
        let reply = self.call_with_retries(0, &request.with_require_stable(true), 7, |reply| reply.error_code).await?;
        let answer = &reply.topics[0].partitions[0];
        ErrorCode::try_from_code(answer.error_code).map_or(Ok(answer.committed_offset), Err)
    }

    fn set_id_and_epoch(&mut self, life: ProducerIdAndEpoch) {
        (self.id_and_epoch, self.next_sequences) = (life, BTreeMap::new());
    }

    /// Asks until some node gives an answer that no client would retry.
    async fn call_with_retries<R: Guarded>(
        &mut self,
        index: i32,
        request: &R,
        version: i16,
        code: fn(&R::Response) -> i16,
    ) -> Result<R::Response, ErrorCode> {
        let node = self.last_responders.entry((R::KEY, index)).or_insert(1);
        loop {
            match self
                .client
                .call(*node, request, version)
                .await
                .map(|reply| (ErrorCode::try_from_code(code(&reply)), reply))
            {
                Some((None, reply)) => return Ok(reply),
                Some((Some(error), _)) if !error.is_retriable() => return Err(error),
                _ => *node = self.client.random_node(),
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}
