//! Builders for the requests of a transactional producer.

use floodmark_wire::records::{BatchBuilder, BatchProducer};
use floodmark_wire::{ProducerIdAndEpoch, text};
use kafka_protocol::messages::add_partitions_to_txn_request::{AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::TestTopic;

/// The identity that a transactional producer puts in its requests.
#[derive(Clone, Copy)]
pub struct TransactionalProducer {
    pub transactional_id: &'static str,
    pub producer_id: i64,
    pub epoch: i16,
}

pub fn init_producer_id(id: &str) -> InitProducerIdRequest {
    InitProducerIdRequest::default().with_transactional_id(Some(text(id))).with_transaction_timeout_ms(60_000)
}

impl ParityClient {
    /// Connects to the transaction coordinator, and gets a producer id and epoch for the transactional id `id`.
    pub async fn init_transactional_producer(&mut self, id: &'static str, timeout_ms: i32) -> TransactionalProducer {
        self.connect_to_transaction_coordinator().await;
        let response = self
            .retry_until(5, &init_producer_id(id).with_transaction_timeout_ms(timeout_ms), |response| {
                response.error_code == 0
            })
            .await;
        TransactionalProducer {
            transactional_id: id,
            producer_id: response.producer_id.0,
            epoch: response.producer_epoch,
        }
    }

    /// Connects to the transaction coordinator. `__transaction_state` has one partition, so one broker coordinates
    /// every transaction.
    pub async fn connect_to_transaction_coordinator(&mut self) {
        let find = FindCoordinatorRequest::default().with_key_type(1).with_key(text("any"));
        let found = self.retry_until(3, &find, |response| response.error_code == 0).await;
        self.connect_to(found.node_id.0).await;
    }

    /// Waits for the state CompleteCommit or CompleteAbort. Until then, Kafka refuses the producer's next request.
    pub async fn wait_for_transaction_to_complete(&mut self, producer: TransactionalProducer) {
        self.retry_until(0, &producer.describe(), |response| {
            response.transaction_states[0].transaction_state.starts_with("Complete")
        })
        .await;
    }

    /// Commits or aborts with EndTxn v3, which does not bump the epoch, and waits for the transaction to complete.
    /// Leaves the client connected to the coordinator.
    pub async fn end_transaction(&mut self, producer: TransactionalProducer, commits: bool) {
        self.connect_to_transaction_coordinator().await;
        assert_eq!(self.call_unrecorded(3, &producer.end_txn(commits)).await.error_code, 0);
        self.wait_for_transaction_to_complete(producer).await;
    }
}

impl TransactionalProducer {
    pub fn in_epoch(self, epoch: i16) -> Self {
        Self { epoch, ..self }
    }

    pub fn with_wrong_producer_id(self) -> Self {
        Self { producer_id: self.producer_id + 500_000, ..self }
    }

    /// An InitProducerId that names the current producer id and epoch, and so asks for the next epoch.
    pub fn bump_epoch(self) -> InitProducerIdRequest {
        init_producer_id(self.transactional_id)
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
    }

    pub fn describe(self) -> DescribeTransactionsRequest {
        DescribeTransactionsRequest::default().with_transactional_ids(vec![text(self.transactional_id)])
    }

    pub fn add_partitions(self, topics: &[(TestTopic, &[i32])], version: i16) -> AddPartitionsToTxnRequest {
        let topic = |(topic, indexes): &(TestTopic, &[i32])| {
            AddPartitionsToTxnTopic::default().with_name(text(topic.name)).with_partitions(indexes.to_vec())
        };
        let request = AddPartitionsToTxnRequest::default();
        let topics = topics.iter().map(topic).collect();
        if version >= 4 {
            let transaction = AddPartitionsToTxnTransaction::default()
                .with_transactional_id(text(self.transactional_id))
                .with_topics(topics);
            return request.with_transactions(vec![
                transaction.with_producer_id(self.producer_id.into()).with_producer_epoch(self.epoch),
            ]);
        }
        request
            .with_v3_and_below_transactional_id(text(self.transactional_id))
            .with_v3_and_below_producer_id(self.producer_id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(topics)
    }

    pub fn add_offsets(self, group: &str) -> AddOffsetsToTxnRequest {
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(text(self.transactional_id))
            .with_group_id(text(group));
        request.with_producer_id(self.producer_id.into()).with_producer_epoch(self.epoch)
    }

    pub fn commit_offset(self, group: &str, topic: TestTopic, offset: i64) -> TxnOffsetCommitRequest {
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let topics = vec![
            TxnOffsetCommitRequestTopic::default()
                .with_name(text(topic.name))
                .with_topic_id(topic.id)
                .with_partitions(partitions),
        ];
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(self.transactional_id))
            .with_group_id(text(group));
        request.with_producer_id(self.producer_id.into()).with_producer_epoch(self.epoch).with_topics(topics)
    }

    pub fn sequenced(self, base_sequence: i32) -> BatchProducer {
        BatchProducer {
            base_sequence,
            ..BatchProducer::without_sequence(ProducerIdAndEpoch::new(self.producer_id, self.epoch))
        }
    }

    /// A Produce request with one transactional record.
    pub fn produce(self, topic: TestTopic, sequence: i32, timestamp: i64) -> ProduceRequest {
        let batch =
            BatchBuilder::default().push(timestamp, None, Some(b"v")).finish_in_transaction(self.sequenced(sequence));
        topic.produce(batch.to_bytes()).with_transactional_id(Some(text(self.transactional_id)))
    }

    pub fn end_txn(self, commits: bool) -> EndTxnRequest {
        let request =
            EndTxnRequest::default().with_transactional_id(text(self.transactional_id)).with_committed(commits);
        request.with_producer_id(self.producer_id.into()).with_producer_epoch(self.epoch)
    }
}
