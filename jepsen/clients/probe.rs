//! Probes, which send Produce and ListOffsets requests straight to one node for the partitions that it last claimed to
//! lead. They catch a deposed leader that goes on serving.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{BrokerId, InitProducerIdRequest, ListOffsetsRequest, ProduceRequest};
use kafka_protocol::records::{Compression, Record, RecordBatchEncoder, RecordEncodeOptions, TimestampType};
use serde::{Deserialize, Serialize};

use super::producer;
use super::socket::{NodeSocket, protocol_string};
use crate::Node;
use crate::history::{HistoryEvent, Micros, OperationOutcome};
use crate::run::Run;
use crate::setup::Acks;
use crate::workloads::WorkloadTopic;

const INTERVAL: Duration = Duration::from_millis(50);
/// The timestamp that asks ListOffsets for the end of a partition.
const LATEST: i64 = -1;
const NO_PRODUCER: i64 = -1;

/// The end of a partition, from a node's ListOffsets response.
#[derive(Serialize, Deserialize)]
pub struct LatestOffset {
    pub via: Node,
    pub partition: String,
    pub began_us: Micros,
    pub offset: i64,
}

impl HistoryEvent for LatestOffset {
    const KIND: &str = "latest";
}

/// Sends requests about one topic to one node, without retries.
pub struct Probe<'a> {
    run: &'a Run,
    node: Node,
    topic: &'a WorkloadTopic,
    socket: NodeSocket,
}

impl<'a> Probe<'a> {
    pub fn new(run: &'a Run, node: Node, topic: &'a WorkloadTopic) -> Self {
        Self { run, node, topic, socket: NodeSocket::to(run, node) }
    }

    /// Until the load ends, keeps calling `step` with a random partition that the node claims to lead.
    pub fn repeat(mut self, step: fn(&mut Self, i32) -> Result<()>) -> Result<()> {
        while self.run.is_under_load() {
            let claims =
                |index: &i32| self.run.observed.lock().claims_to_lead(self.node, &self.topic.partition_name(*index));
            let claimed: Vec<_> = (0..self.topic.partitions).filter(claims).collect();
            if let Some(index) = fastrand::choice(claimed)
                && self.socket.try_connect()
            {
                step(&mut self, index)?;
            }
            sleep(INTERVAL);
        }
        Ok(())
    }

    /// Writes and records one value, without a producer id.
    pub fn write(&mut self, index: i32) -> Result<()> {
        self.write_as(&format!("probe-{}", self.node), NO_PRODUCER, index)?;
        Ok(())
    }

    /// Writes and records one value. Returns the value and its batch if the write was acknowledged.
    pub fn write_as(&mut self, client: &str, producer_id: i64, index: i32) -> Result<Option<(u64, Bytes)>> {
        let mut sent = producer::begin_send(self.run, client, self.topic.partition_name(index));
        let batch = encode_batch(sent.value, producer_id, false)?;
        sent.via = Some(self.node);
        match self.produce(index, batch.clone()) {
            Ok(offset) => {
                sent.outcome = OperationOutcome::Ok;
                sent.offset = Some(offset);
            }
            // This is the only error that a broker never returns after it has appended the record.
            Err(Some(error @ ResponseError::NotEnoughReplicas)) => {
                sent.outcome = OperationOutcome::Failed;
                sent.error = Some(error.to_string());
            }
            Err(error) => sent.error = Some(error.map_or("no answer".to_owned(), |error| error.to_string())),
        }
        producer::record_send(self.run, &sent);
        Ok((sent.outcome == OperationOutcome::Ok).then_some((sent.value, batch)))
    }

    /// Sends a transactional write that belongs to no open transaction, as a long-delayed packet would. If the broker
    /// accepted it, it would open a transaction that nothing ever ends.
    pub fn write_outside_transaction(&mut self, index: i32) -> Result<()> {
        let batch = encode_batch(0, i64::MAX, true)?;
        // A refusal is expected. If the write is accepted, the checker finds a stuck partition.
        let _ = self.produce_with_transactional_id(Some("astray"), index, batch);
        Ok(())
    }

    /// Returns the batch's offset, or else the node's error code, which is `None` if there was no response.
    pub fn produce(&mut self, index: i32, batch: Bytes) -> Result<i64, Option<ResponseError>> {
        self.produce_with_transactional_id(None, index, batch)
    }

    fn produce_with_transactional_id(
        &mut self,
        transactional_id: Option<&str>,
        index: i32,
        batch: Bytes,
    ) -> Result<i64, Option<ResponseError>> {
        let partition = PartitionProduceData::default().with_index(index).with_records(Some(batch));
        let topic = TopicProduceData::default()
            .with_name(protocol_string(self.topic.name))
            .with_partition_data(vec![partition]);
        let request = ProduceRequest::default().with_acks(if self.run.setup.acks == Acks::All { -1 } else { 1 });
        let request = request.with_transactional_id(transactional_id.map(protocol_string));
        let response = self.socket.call(&request.with_timeout_ms(300).with_topic_data(vec![topic]), 9).or(Err(None))?;
        let partition = response.responses.first().and_then(|topic| topic.partition_responses.first()).ok_or(None)?;
        match ResponseError::try_from_code(partition.error_code) {
            None => Ok(partition.base_offset),
            Some(error) => Err(Some(error)),
        }
    }

    pub fn new_producer_id(&mut self) -> Option<i64> {
        let response = self.socket.call(&InitProducerIdRequest::default().with_transactional_id(None), 4).ok()?;
        (response.error_code == 0).then_some(response.producer_id.0)
    }

    pub fn record_latest_offset(&mut self, index: i32) -> Result<()> {
        let began_us = self.run.history.now();
        if let Some(offset) = self.list_end_offset(index, false) {
            self.run.history.record(&LatestOffset {
                via: self.node,
                partition: self.topic.partition_name(index),
                began_us,
                offset,
            });
        }
        Ok(())
    }

    /// Asks the node for the last stable offset if `is_stable`, and otherwise for the high watermark.
    pub fn list_end_offset(&mut self, index: i32, is_stable: bool) -> Option<i64> {
        let partition = ListOffsetsPartition::default().with_partition_index(index).with_timestamp(LATEST);
        let topic =
            ListOffsetsTopic::default().with_name(protocol_string(self.topic.name)).with_partitions(vec![partition]);
        let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]);
        let topics = self.socket.call(&request.with_isolation_level(is_stable.into()), 7).ok()?.topics;
        topics.first()?.partitions.first().filter(|response| response.error_code == 0).map(|response| response.offset)
    }
}

/// Encodes a batch of one record. If it has a producer id, it is that producer's first batch.
fn encode_batch(value: u64, producer_id: i64, transactional: bool) -> Result<Bytes> {
    let epoch_and_sequence = if producer_id == NO_PRODUCER { -1 } else { 0 };
    let record = Record {
        transactional,
        control: false,
        delete_horizon: false,
        partition_leader_epoch: -1,
        producer_id,
        producer_epoch: epoch_and_sequence,
        timestamp_type: TimestampType::Creation,
        offset: 0,
        sequence: epoch_and_sequence.into(),
        timestamp: jiff::Timestamp::now().as_millisecond(),
        key: None,
        value: Some(value.to_string().into()),
        headers: Default::default(),
    };
    let mut batch = BytesMut::new();
    RecordBatchEncoder::encode(
        &mut batch,
        [&record],
        &RecordEncodeOptions { version: 2, compression: Compression::None },
    )?;
    Ok(batch.freeze())
}
