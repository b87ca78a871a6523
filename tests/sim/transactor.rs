//! A transactional producer of either protocol. It finds each leader by trying nodes, so it often asks deposed ones.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_wire::guard::Guarded;
use floodmark_wire::records::{BatchBuilder, Sequenced, Verdict};
use floodmark_wire::{ErrorCode, ProducerLife, text};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use tokio::time::sleep;

use crate::Cluster;
use crate::cluster::Dialer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// As librdkafka speaks it.
    Older,
    /// KIP-890's.
    Newer,
}

/// It writes to one topic, and commits offsets in partition 0 of that for a group with its own id as the name.
pub struct Transactor {
    dialer: Dialer,
    pub id: String,
    topic: &'static str,
    pub protocol: Protocol,
    pub timeout_ms: i32,
    pub life: ProducerLife,
    sequences: BTreeMap<i32, i32>,
    /// The node that last gave an answer to each kind of request.
    routes: BTreeMap<(i16, i32), i32>,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Older, Self::Newer];

    fn version(self, older: i16, newer: i16) -> i16 {
        if self == Self::Older { older } else { newer }
    }
}

impl Transactor {
    pub fn new(cluster: &Cluster, id: &str, topic: &'static str, protocol: Protocol) -> Self {
        let (life, (sequences, routes)) = (ProducerLife::new(-1, -1), Default::default());
        Self {
            dialer: cluster.dialer(),
            id: id.to_owned(),
            topic,
            protocol,
            timeout_ms: 600_000,
            life,
            sequences,
            routes,
        }
    }

    /// As a new process does.
    pub async fn init(&mut self) {
        for kind in 0..=1 {
            let request = FindCoordinatorRequest::default().with_key_type(kind).with_key(text(&self.id));
            self.ask(0, &request, 3, |reply| reply.error_code).await.unwrap();
        }
        let request = InitProducerIdRequest::default().with_transactional_id(Some(text(&self.id)));
        let reply =
            self.ask(0, &request.with_transaction_timeout_ms(self.timeout_ms), 4, |reply| reply.error_code).await;
        self.become_known_as(reply.map(|reply| ProducerLife::new(reply.producer_id.0, reply.producer_epoch)).unwrap());
    }

    pub async fn add(&mut self, index: i32) -> Result<(), ErrorCode> {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(self.topic)).with_partitions(vec![index]);
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.id))
            .with_v3_and_below_producer_id(self.life.id.0.into())
            .with_v3_and_below_producer_epoch(self.life.epoch.0)
            .with_v3_and_below_topics(vec![topic]);
        let code = |reply: &AddPartitionsToTxnResponse| {
            reply.results_by_topic_v3_and_below[0].results_by_partition[0].partition_error_code
        };
        self.ask(0, &request, 3, code).await.map(drop)
    }

    /// Each word is a record's key and its value. Returns the first offset.
    pub async fn write(&mut self, index: i32, words: &[&str]) -> Result<i64, ErrorCode> {
        if self.protocol == Protocol::Older {
            self.add(index).await?;
        }
        let request = self.next_batch(index, words);
        self.send(&request).await
    }

    pub fn next_batch(&mut self, index: i32, words: &[&str]) -> ProduceRequest {
        let (mut builder, sequence) = (BatchBuilder::default(), self.sequences.entry(index).or_default());
        let producer = Sequenced { base_sequence: *sequence, ..Sequenced::unnumbered(self.life) };
        *sequence += words.len() as i32;
        for word in words {
            let (key, value) = word.split_once('=').unwrap_or((word, word));
            builder.push(self.dialer.wall_clock_ms(), Some(key.as_bytes()), Some(value.as_bytes()));
        }
        let records = builder.finish_in_transaction(producer).to_bytes();
        let partition = PartitionProduceData::default().with_index(index).with_records(Some(records));
        let topic = TopicProduceData::default().with_name(text(self.topic)).with_partition_data(vec![partition]);
        let request = ProduceRequest::default().with_transactional_id(Some(text(&self.id)));
        request.with_acks(-1).with_timeout_ms(1500).with_topic_data(vec![topic])
    }

    pub async fn send(&mut self, request: &ProduceRequest) -> Result<i64, ErrorCode> {
        let (index, version) = (request.topic_data[0].partition_data[0].index, self.protocol.version(9, 12));
        let reply =
            self.ask(index, request, version, |reply| reply.responses[0].partition_responses[0].error_code).await?;
        Ok(reply.responses[0].partition_responses[0].base_offset)
    }

    pub async fn commit_offset(&mut self, offset: i64) -> Result<(), ErrorCode> {
        let (id, ProducerLife { id: producer, epoch }) = (self.id.clone(), self.life);
        if self.protocol == Protocol::Older {
            let request = AddOffsetsToTxnRequest::default().with_transactional_id(text(&id)).with_group_id(text(&id));
            let request = request.with_producer_id(producer.0.into()).with_producer_epoch(epoch.0);
            self.ask(0, &request, 3, |reply| reply.error_code).await?;
        }
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(self.topic)).with_partitions(partitions);
        let request = TxnOffsetCommitRequest::default().with_transactional_id(text(&id)).with_group_id(text(&id));
        let request = request.with_producer_id(producer.0.into()).with_producer_epoch(epoch.0).with_topics(vec![topic]);
        self.ask(0, &request, self.protocol.version(3, 5), |reply| reply.topics[0].partitions[0].error_code)
            .await
            .map(drop)
    }

    pub fn end_request(&self, verdict: Verdict) -> (EndTxnRequest, i16) {
        let request =
            EndTxnRequest::default().with_transactional_id(text(&self.id)).with_committed(verdict == Verdict::Commit);
        (
            request.with_producer_id(self.life.id.0.into()).with_producer_epoch(self.life.epoch.0),
            self.protocol.version(3, 5),
        )
    }

    pub async fn end(&mut self, verdict: Verdict) -> Result<(), ErrorCode> {
        let (request, version) = self.end_request(verdict);
        let reply = self.ask(0, &request, version, |reply| reply.error_code).await?;
        if self.protocol == Protocol::Newer {
            self.become_known_as(ProducerLife::new(reply.producer_id.0, reply.producer_epoch));
        }
        Ok(())
    }

    /// Its group's offset, or -1, unless an open transaction may change that.
    pub async fn stable_offset(&mut self) -> Result<i64, ErrorCode> {
        let topic = OffsetFetchRequestTopic::default().with_name(text(self.topic)).with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default().with_group_id(text(&self.id)).with_topics(Some(vec![topic]));
        let reply = self.ask(0, &request.with_require_stable(true), 7, |reply| reply.error_code).await?;
        let answer = &reply.topics[0].partitions[0];
        ErrorCode::try_from_code(answer.error_code).map_or(Ok(answer.committed_offset), Err)
    }

    fn become_known_as(&mut self, life: ProducerLife) {
        (self.life, self.sequences) = (life, BTreeMap::new());
    }

    /// Asks until some node gives an answer that no client would retry.
    async fn ask<R: Guarded>(
        &mut self,
        index: i32,
        request: &R,
        version: i16,
        code: fn(&R::Response) -> i16,
    ) -> Result<R::Response, ErrorCode> {
        let node = self.routes.entry((R::KEY, index)).or_insert(1);
        loop {
            match self
                .dialer
                .call(*node, request, version)
                .await
                .map(|reply| (ErrorCode::try_from_code(code(&reply)), reply))
            {
                Some((None, reply)) => return Ok(reply),
                Some((Some(error), _)) if !error.is_retriable() => return Err(error),
                _ => *node = self.dialer.any_node(),
            }
            sleep(Duration::from_millis(20)).await;
        }
    }
}
