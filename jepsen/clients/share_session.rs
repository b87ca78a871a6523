//! A share consumer of one partition, over one connection to one node. It records each delivery and acknowledgement.
//!
//! A session never retries, and is given up at its first error. Each session has a member id of its own, which a
//! broker allows because a fetch does not check membership. So no delayed request, and no closing connection, can
//! touch the records of a later session.

use anyhow::{Context, Result, bail, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::share_acknowledge_request::{self, AcknowledgePartition, AcknowledgeTopic};
use kafka_protocol::messages::share_fetch_request::{self, FetchPartition, FetchTopic};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::{MetadataRequest, ShareAcknowledgeRequest, ShareFetchRequest};
use kafka_protocol::records::RecordBatchDecoder;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::socket::{NodeSocket, protocol_string};
use crate::Node;
use crate::history::{HistoryEvent, Micros, OperationOutcome};
use crate::run::Run;
use crate::workloads::WorkloadTopic;

/// The first version of ShareFetch and ShareAcknowledge that has renewals and acquire modes.
const VERSION: i16 = 2;
const CLOSE_EPOCH: i32 = -1;
const MAX_WAIT_MS: i32 = 100;
const MAX_BYTES: i32 = 1 << 20;

/// The records that one ShareFetch acquired. The node acquired them between `began_us` and the time of the line.
#[derive(Serialize, Deserialize)]
pub struct Delivery {
    /// Unique in the run.
    pub id: u64,
    pub client: String,
    pub group: String,
    pub partition: String,
    pub via: Node,
    /// The leader epoch in which `via` led the partition, if its Metadata said the same before and after the fetch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader_epoch: Option<i32>,
    pub began_us: Micros,
    /// How long the node said that the locks last.
    pub lock_ms: u32,
    /// The offset, value and delivery count of each record. The value is 0 if the record does not hold a number.
    pub records: Vec<(i64, u64, i16)>,
}

impl HistoryEvent for Delivery {
    const KIND: &str = "share-fetch";
}

/// One request's acknowledgements of records from one delivery, in the session of that delivery.
#[derive(Serialize, Deserialize)]
pub struct Acknowledgement {
    pub delivery: u64,
    pub client: String,
    pub group: String,
    pub partition: String,
    pub via: Node,
    pub began_us: Micros,
    pub records: Vec<(i64, AcknowledgeType)>,
    /// `Failed` only for INVALID_RECORD_STATE. So any known outcome proves that the session was still open.
    pub outcome: OperationOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl HistoryEvent for Acknowledgement {
    const KIND: &str = "share-ack";
}

/// What a consumer says about a record. The numbers are those of the protocol.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AcknowledgeType {
    /// The offset holds no record.
    Gap = 0,
    Accept = 1,
    Release = 2,
    Reject = 3,
    Renew = 4,
}

/// Acknowledgements that have not been sent yet, in the order of their offsets.
pub struct Decisions {
    delivery: u64,
    records: Vec<(i64, AcknowledgeType)>,
}

impl Delivery {
    /// Decides about each record, by its value.
    pub fn decide(&self, decide: impl Fn(u64) -> AcknowledgeType) -> Decisions {
        let records = self.records.iter().map(|&(offset, value, _)| (offset, decide(value)));
        Decisions { delivery: self.id, records: records.collect() }
    }
}

/// An open share session. Dropping it closes the connection without a word, as a consumer that crashes does.
///
/// An error from any method means that the session is over. Faults cause such errors all the time.
pub struct ShareSession<'a> {
    run: &'a Run,
    group: &'a str,
    topic: &'a WorkloadTopic,
    index: i32,
    node: Node,
    member: String,
    socket: NodeSocket,
    topic_id: Uuid,
    next_epoch: i32,
    /// The leader epoch in the node's latest Metadata response, if the node led the partition then.
    leader_epoch: Option<i32>,
}

impl<'a> ShareSession<'a> {
    /// Connects to any node that claims to lead the partition, which may be a deposed leader.
    pub fn open(run: &'a Run, client: &str, group: &'a str, topic: &'a WorkloadTopic, index: i32) -> Result<Self> {
        let claims = |node: &Node| run.observed.lock().claims_to_lead(*node, &topic.partition_name(index));
        let claimants = Vec::from_iter(run.setup.node_ids().filter(claims));
        let node = fastrand::choice(claimants).context("no node claims to lead")?;
        let mut session = Self {
            run,
            group,
            topic,
            index,
            node,
            member: format!("{client}.{}", run.next_value()),
            socket: NodeSocket::to(run, node),
            topic_id: Uuid::nil(),
            next_epoch: 0,
            leader_epoch: None,
        };
        session.refresh_metadata()?;
        Ok(session)
    }

    /// Fetches about `max_records` records, and sends `decisions` in the same request. The delivery may be empty.
    pub fn fetch(&mut self, max_records: i32, decisions: Option<Decisions>) -> Result<Delivery> {
        let request = self.fetch_request(max_records, decisions.as_ref());
        let began_us = self.run.history.now();
        let pending = decisions.map(|decisions| self.begin_acknowledgement(decisions));
        let answer = self.socket.call(&request, VERSION).and_then(|response| {
            require_no_error(response.error_code)?;
            // A node may leave out a partition that it has nothing to say about.
            let partition = response.responses.into_iter().flat_map(|topic| topic.partitions).next();
            Ok((response.acquisition_lock_timeout_ms, partition))
        });
        let acknowledged = pending.map(|pending| {
            let error_code = match &answer {
                Ok((_, Some(partition))) => Ok(partition.acknowledge_error_code),
                Ok((_, None)) => Err("the response lacks the partition".to_owned()),
                Err(error) => Err(error.to_string()),
            };
            self.end_acknowledgement(pending, error_code)
        });
        let (lock_ms, partition) = answer?;
        let partition = partition.unwrap_or_default();
        // The records are in the history even if the acknowledgements have failed, since they were delivered.
        let delivery = self.record_delivery(began_us, lock_ms, &partition)?;
        acknowledged.transpose()?;
        require_no_error(partition.error_code)?;
        Ok(delivery)
    }

    /// Sends `decisions` in a ShareAcknowledge request. The outcome is `Failed` if the session no longer holds the
    /// records. An unknown outcome is an error.
    pub fn acknowledge(&mut self, decisions: Decisions) -> Result<OperationOutcome> {
        let request = self.acknowledge_request(&decisions);
        let pending = self.begin_acknowledgement(decisions);
        let error_code = self.socket.call(&request, VERSION).and_then(|response| {
            require_no_error(response.error_code)?;
            let partition = response.responses.iter().flat_map(|topic| &topic.partitions).next();
            Ok(partition.context("the response lacks the partition")?.error_code)
        });
        self.end_acknowledgement(pending, error_code.map_err(|error| error.to_string()))
    }

    /// Closes the session in good order, which releases the records that it holds.
    pub fn close(mut self) -> Result<()> {
        let request = ShareAcknowledgeRequest::default()
            .with_group_id(Some(protocol_string(self.group)))
            .with_member_id(Some(protocol_string(&self.member)))
            .with_share_session_epoch(CLOSE_EPOCH);
        require_no_error(self.socket.call(&request, VERSION)?.error_code)
    }

    fn fetch_request(&mut self, max_records: i32, decisions: Option<&Decisions>) -> ShareFetchRequest {
        let batches = decisions.iter().flat_map(|decisions| &decisions.records).map(|&(offset, decision)| {
            share_fetch_request::AcknowledgementBatch::default()
                .with_first_offset(offset)
                .with_last_offset(offset)
                .with_acknowledge_types(vec![decision as i8])
        });
        let partition =
            FetchPartition::default().with_partition_index(self.index).with_acknowledgement_batches(batches.collect());
        ShareFetchRequest::default()
            .with_group_id(Some(protocol_string(self.group)))
            .with_member_id(Some(protocol_string(&self.member)))
            .with_share_session_epoch(self.take_epoch())
            .with_max_wait_ms(MAX_WAIT_MS)
            .with_min_bytes(1)
            .with_max_bytes(MAX_BYTES)
            .with_max_records(max_records)
            .with_batch_size(max_records)
            // Both acquire modes get their turn.
            .with_share_acquire_mode(fastrand::i8(0..=1))
            .with_topics(vec![FetchTopic::default().with_topic_id(self.topic_id).with_partitions(vec![partition])])
    }

    fn acknowledge_request(&mut self, decisions: &Decisions) -> ShareAcknowledgeRequest {
        let batches = decisions.records.iter().map(|&(offset, decision)| {
            share_acknowledge_request::AcknowledgementBatch::default()
                .with_first_offset(offset)
                .with_last_offset(offset)
                .with_acknowledge_types(vec![decision as i8])
        });
        let partition = AcknowledgePartition::default()
            .with_partition_index(self.index)
            .with_acknowledgement_batches(batches.collect());
        let topic = AcknowledgeTopic::default().with_topic_id(self.topic_id).with_partitions(vec![partition]);
        ShareAcknowledgeRequest::default()
            .with_group_id(Some(protocol_string(self.group)))
            .with_member_id(Some(protocol_string(&self.member)))
            .with_share_session_epoch(self.take_epoch())
            .with_is_renew_ack(decisions.records.iter().any(|(_, decision)| *decision == AcknowledgeType::Renew))
            .with_topics(vec![topic])
    }

    fn take_epoch(&mut self) -> i32 {
        self.next_epoch += 1;
        self.next_epoch - 1
    }

    /// Learns the topic's id and the leader epoch from the node, over the session's own connection.
    fn refresh_metadata(&mut self) -> Result<()> {
        let topic = MetadataRequestTopic::default().with_name(Some(protocol_string(self.topic.name)));
        let response = self.socket.call(&MetadataRequest::default().with_topics(Some(vec![topic])), 12)?;
        let topic = response.topics.first().context("the response lacks the topic")?;
        require_no_error(topic.error_code)?;
        let partition = topic.partitions.iter().find(|partition| partition.partition_index == self.index);
        let led_partition = partition.filter(|partition| partition.leader_id.0 == self.node);
        self.topic_id = topic.topic_id;
        self.leader_epoch = led_partition.map(|partition| partition.leader_epoch);
        Ok(())
    }

    /// Records what a fetch has acquired, if anything, and acknowledges the offsets that hold no record.
    fn record_delivery(&mut self, began_us: Micros, lock_ms: i32, partition: &PartitionData) -> Result<Delivery> {
        let (records, gaps) = acquired_records(partition);
        let mut delivery = Delivery {
            id: self.run.next_value(),
            client: self.member.clone(),
            group: self.group.to_owned(),
            partition: self.topic.partition_name(self.index),
            via: self.node,
            leader_epoch: None,
            began_us,
            lock_ms: lock_ms.try_into().unwrap_or(0),
            records,
        };
        if !delivery.records.is_empty() {
            // A successful ShareFetch response does not name the leader epoch.
            let epoch_before = self.leader_epoch;
            let refreshed = self.refresh_metadata();
            if refreshed.is_ok() && self.leader_epoch == epoch_before {
                delivery.leader_epoch = epoch_before;
            }
            self.run.history.record(&delivery);
            refreshed?;
        }
        if !gaps.is_empty() {
            let records = gaps.into_iter().map(|offset| (offset, AcknowledgeType::Gap)).collect();
            self.acknowledge(Decisions { delivery: delivery.id, records })?;
        }
        Ok(delivery)
    }

    /// Returns the line of an acknowledgement that is about to be sent, with its key in the history.
    fn begin_acknowledgement(&self, decisions: Decisions) -> (u64, Acknowledgement) {
        let acknowledgement = Acknowledgement {
            delivery: decisions.delivery,
            client: self.member.clone(),
            group: self.group.to_owned(),
            partition: self.topic.partition_name(self.index),
            via: self.node,
            began_us: self.run.history.now(),
            records: decisions.records,
            outcome: OperationOutcome::Unknown,
            error: None,
        };
        let key = self.run.next_value();
        self.run.history.begin(key, &acknowledgement);
        (key, acknowledgement)
    }

    /// Records the node's answer, which is the partition's error code or the reason why there is none. Fails if the
    /// outcome is unknown.
    fn end_acknowledgement(
        &self,
        (key, mut acknowledgement): (u64, Acknowledgement),
        error_code: Result<i16, String>,
    ) -> Result<OperationOutcome> {
        match error_code.map(ResponseError::try_from_code) {
            Ok(None) => {
                acknowledgement.outcome = OperationOutcome::Ok;
                self.run.observed.lock().record_acknowledgement(self.group, acknowledgement.began_us);
            }
            // Any other error may come after the node has applied the acknowledgements, while it was storing them.
            Ok(Some(error @ ResponseError::InvalidRecordState)) => {
                acknowledgement.outcome = OperationOutcome::Failed;
                acknowledgement.error = Some(error.to_string());
            }
            Ok(Some(error)) => acknowledgement.error = Some(error.to_string()),
            Err(reason) => acknowledgement.error = Some(reason),
        }
        self.run.history.end(key, &acknowledgement);
        ensure!(acknowledgement.outcome != OperationOutcome::Unknown, "an acknowledgement has no known outcome");
        Ok(acknowledgement.outcome)
    }
}

/// Splits the acquired offsets of a response into those that hold a record, and the gaps. Kafka acquires the offsets
/// of transaction markers too.
fn acquired_records(partition: &PartitionData) -> (Vec<(i64, u64, i16)>, Vec<i64>) {
    let mut bytes = partition.records.clone().unwrap_or_default();
    // The last batch may be cut short, as in any fetch.
    let batches = std::iter::from_fn(|| RecordBatchDecoder::decode(&mut bytes).ok());
    let returned = Vec::from_iter(batches.flat_map(|batch| batch.records).filter(|record| !record.control));
    let mut records = Vec::new();
    let mut gaps = Vec::new();
    for range in &partition.acquired_records {
        for offset in range.first_offset..=range.last_offset {
            match returned.iter().find(|record| record.offset == offset) {
                Some(record) => {
                    let value = record.value.as_deref().and_then(super::parse_number);
                    records.push((offset, value.unwrap_or(0), range.delivery_count));
                }
                None => gaps.push(offset),
            }
        }
    }
    records.sort_unstable();
    gaps.sort_unstable();
    (records, gaps)
}

fn require_no_error(error_code: i16) -> Result<()> {
    match ResponseError::try_from_code(error_code) {
        Some(error) => bail!("{error}"),
        None => Ok(()),
    }
}
