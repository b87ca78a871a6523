//! The requests of a transactional producer.

use floodmark_wire::records::{BatchBuilder, Sequenced};
use floodmark_wire::{ProducerLife, text};
use kafka_protocol::messages::add_partitions_to_txn_request::{AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;

use crate::requests::Topic;
use crate::talk::Talk;

#[derive(Clone, Copy)]
pub struct Transactor {
    pub id: &'static str,
    pub producer: i64,
    pub epoch: i16,
}

pub fn init(id: &str) -> InitProducerIdRequest {
    InitProducerIdRequest::default().with_transactional_id(Some(text(id))).with_transaction_timeout_ms(60_000)
}

impl Talk {
    /// Turns to the one coordinator of all transactions, and is given `id` there.
    pub async fn transactor(&mut self, id: &'static str, timeout_ms: i32) -> Transactor {
        self.turn_to_transactions().await;
        let reply =
            self.until(5, &init(id).with_transaction_timeout_ms(timeout_ms), |reply| reply.error_code == 0).await;
        Transactor { id, producer: reply.producer_id.0, epoch: reply.producer_epoch }
    }

    pub async fn turn_to_transactions(&mut self) {
        let find = FindCoordinatorRequest::default().with_key_type(1).with_key(text("any"));
        let found = self.until(3, &find, |reply| reply.error_code == 0).await;
        self.turn_to(found.node_id.0).await;
    }

    /// Until then Kafka refuses the producer's next request.
    pub async fn until_complete(&mut self, of: Transactor) {
        self.until(0, &of.describe(), |reply| reply.transaction_states[0].transaction_state.starts_with("Complete"))
            .await;
    }

    /// In the older protocol, at the coordinator.
    pub async fn finish(&mut self, of: Transactor, commits: bool) {
        self.turn_to_transactions().await;
        assert_eq!(self.quietly(3, &of.end(commits)).await.error_code, 0);
        self.until_complete(of).await;
    }
}

impl Transactor {
    pub fn in_epoch(self, epoch: i16) -> Self {
        Self { epoch, ..self }
    }

    pub fn stranger(self) -> Self {
        Self { producer: self.producer + 500_000, ..self }
    }

    pub fn renew(self) -> InitProducerIdRequest {
        init(self.id).with_producer_id(self.producer.into()).with_producer_epoch(self.epoch)
    }

    pub fn describe(self) -> DescribeTransactionsRequest {
        DescribeTransactionsRequest::default().with_transactional_ids(vec![text(self.id)])
    }

    pub fn add(self, topics: &[(Topic, &[i32])], version: i16) -> AddPartitionsToTxnRequest {
        let topic = |(topic, indexes): &(Topic, &[i32])| {
            AddPartitionsToTxnTopic::default().with_name(text(topic.name)).with_partitions(indexes.to_vec())
        };
        let (request, topics) = (AddPartitionsToTxnRequest::default(), topics.iter().map(topic).collect());
        if version >= 4 {
            let only =
                AddPartitionsToTxnTransaction::default().with_transactional_id(text(self.id)).with_topics(topics);
            return request
                .with_transactions(vec![only.with_producer_id(self.producer.into()).with_producer_epoch(self.epoch)]);
        }
        request
            .with_v3_and_below_transactional_id(text(self.id))
            .with_v3_and_below_producer_id(self.producer.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(topics)
    }

    pub fn add_offsets(self, group: &str) -> AddOffsetsToTxnRequest {
        let request = AddOffsetsToTxnRequest::default().with_transactional_id(text(self.id)).with_group_id(text(group));
        request.with_producer_id(self.producer.into()).with_producer_epoch(self.epoch)
    }

    pub fn commit_offset(self, group: &str, topic: Topic, offset: i64) -> TxnOffsetCommitRequest {
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let topics =
            vec![TxnOffsetCommitRequestTopic::default().with_name(text(topic.name)).with_partitions(partitions)];
        let request = TxnOffsetCommitRequest::default().with_transactional_id(text(self.id)).with_group_id(text(group));
        request.with_producer_id(self.producer.into()).with_producer_epoch(self.epoch).with_topics(topics)
    }

    pub fn sequenced(self, base_sequence: i32) -> Sequenced {
        Sequenced { base_sequence, ..Sequenced::unnumbered(ProducerLife::new(self.producer, self.epoch)) }
    }

    /// One record.
    pub fn produce(self, topic: Topic, sequence: i32, timestamp: i64) -> ProduceRequest {
        let batch =
            BatchBuilder::default().push(timestamp, None, Some(b"v")).finish_in_transaction(self.sequenced(sequence));
        topic.produce(batch.to_bytes()).with_transactional_id(Some(text(self.id)))
    }

    pub fn end(self, commits: bool) -> EndTxnRequest {
        let request = EndTxnRequest::default().with_transactional_id(text(self.id)).with_committed(commits);
        request.with_producer_id(self.producer.into()).with_producer_epoch(self.epoch)
    }
}
