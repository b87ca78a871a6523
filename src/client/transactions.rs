//! Looking at transactions, from their coordinators' side and from their partitions', and aborting them.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_wire::{ApiError, ErrorCode, NodeId, text};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;
use serde::Serialize;

use crate::{Client, Result, TopicInfo, check_error_code, single_entry};

const TRANSACTION_KEY_TYPE: i8 = 1;

#[derive(Clone, Debug, Serialize)]
pub struct TransactionListing {
    pub transactional_id: String,
    pub coordinator: NodeId,
    pub producer_id: i64,
    pub state: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct TransactionDescription {
    pub transactional_id: String,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub state: String,
    pub timeout_ms: i32,
    /// When the last transaction began, in milliseconds since the Unix epoch.
    pub started_ms: Option<i64>,
    /// By topic.
    pub partitions: BTreeMap<String, Vec<i32>>,
}

/// A producer as one partition's leader knows it.
#[derive(Clone, Debug, Serialize)]
pub struct PartitionProducer {
    pub topic: String,
    pub partition: i32,
    pub producer_id: i64,
    pub producer_epoch: i32,
    pub coordinator_epoch: i32,
    pub last_sequence: i32,
    pub last_timestamp: i64,
    /// The first offset of its open transaction.
    pub open_from: Option<i64>,
}

impl Client {
    /// With no `states`, those in any.
    pub async fn list_transactions(&self, states: &[String]) -> Result<Vec<TransactionListing>> {
        let request =
            ListTransactionsRequest::default().with_state_filters(states.iter().map(|state| text(state)).collect());
        let attempt = || async {
            let mut all = Vec::new();
            for (coordinator, address) in self.fetch_metadata(Some(&[]), false).await?.brokers {
                let response = self.call(&address, &request, 0..=2).await?;
                check_error_code(response.error_code)?;
                if let Some(state) = response.unknown_state_filters.first() {
                    return Err(ApiError::new(
                        ErrorCode::InvalidRequest,
                        format!("{state:?} is no state of a transaction"),
                    )
                    .into());
                }
                all.extend(response.transaction_states.into_iter().map(|each| TransactionListing {
                    transactional_id: each.transactional_id.to_string(),
                    coordinator,
                    producer_id: each.producer_id.0,
                    state: each.transaction_state.to_string(),
                }));
            }
            all.sort_by(|one, other| one.transactional_id.cmp(&other.transactional_id));
            Ok(all)
        };
        self.backoff().retry(attempt).await
    }

    pub async fn describe_transaction(&self, id: &str) -> Result<TransactionDescription> {
        let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text(id)]);
        let attempt = || async {
            let coordinator = self.find_coordinator(TRANSACTION_KEY_TYPE, id).await?;
            let state = single_entry(self.call(&coordinator, &request, 0..=0).await?.transaction_states)?;
            ApiError::check(state.error_code, Some(&format!("cannot describe the transactional id {id:?}")))?;
            Ok(TransactionDescription {
                transactional_id: id.to_owned(),
                producer_id: state.producer_id.0,
                producer_epoch: state.producer_epoch,
                state: state.transaction_state.to_string(),
                timeout_ms: state.transaction_timeout_ms,
                started_ms: Some(state.transaction_start_time_ms).filter(|&ms| ms >= 0),
                partitions: state.topics.into_iter().map(|each| (each.topic.to_string(), each.partitions)).collect(),
            })
        };
        self.backoff().retry(attempt).await
    }

    /// Aborts the id's open transaction, if it has one, and fences its producer.
    pub async fn fence_producer(&self, id: &str) -> Result<()> {
        let timeout_ms = self.describe_transaction(id).await?.timeout_ms;
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(id)))
            .with_transaction_timeout_ms(timeout_ms);
        let attempt = || async {
            let coordinator = self.find_coordinator(TRANSACTION_KEY_TYPE, id).await?;
            check_error_code(self.call(&coordinator, &request, 0..=5).await?.error_code)
        };
        self.backoff().retry(attempt).await
    }

    /// Of one partition of `topic`, or of all.
    pub async fn describe_producers(
        &self,
        topic: &TopicInfo,
        partition: Option<i32>,
    ) -> Result<Vec<PartitionProducer>> {
        partition.map(|index| topic.partition(index)).transpose()?;
        let (mut by_leader, mut all) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (&index, info) in topic.partitions.iter().filter(|&(&index, _)| partition.is_none_or(|only| only == index))
        {
            by_leader.entry(info.leader).or_default().push(index);
        }
        for (leader, indexes) in by_leader {
            let asked = TopicRequest::default().with_name(text(&topic.name)).with_partition_indexes(indexes);
            let request = DescribeProducersRequest::default().with_topics(vec![asked]);
            for answer in
                single_entry(self.call(&self.cached_address(leader)?, &request, 0..=0).await?.topics)?.partitions
            {
                check_error_code(answer.error_code)?;
                all.extend(answer.active_producers.iter().map(|each| PartitionProducer {
                    topic: topic.name.clone(),
                    partition: answer.partition_index,
                    producer_id: each.producer_id.0,
                    producer_epoch: each.producer_epoch,
                    coordinator_epoch: each.coordinator_epoch,
                    last_sequence: each.last_sequence,
                    last_timestamp: each.last_timestamp,
                    open_from: Some(each.current_txn_start_offset).filter(|&offset| offset >= 0),
                }));
            }
        }
        all.sort_by_key(|each| (each.partition, each.producer_id));
        Ok(all)
    }

    /// The open transactions in `topics` that no coordinator is going to end.
    pub async fn find_hanging_transactions(&self, topics: &[TopicInfo]) -> Result<Vec<PartitionProducer>> {
        let open = async || -> Result<Vec<PartitionProducer>> {
            let mut all = Vec::new();
            for topic in topics {
                all.extend(
                    self.describe_producers(topic, None).await?.into_iter().filter(|each| each.open_from.is_some()),
                );
            }
            Ok(all)
        };
        let (before, listed) = (open().await?, self.list_transactions(&[]).await?);
        let ids = BTreeMap::from_iter(listed.into_iter().map(|each| (each.producer_id, each.transactional_id)));
        let mut suspects = Vec::new();
        for each in before {
            let Some(id) = ids.get(&each.producer_id) else {
                suspects.push(each);
                continue;
            };
            let partitions = self.describe_transaction(id).await?.partitions;
            suspects.extend(partitions.get(&each.topic).is_none_or(|of| !of.contains(&each.partition)).then_some(each));
        }
        // Its coordinator may have let go of one because it has just ended.
        let (after, place) =
            (open().await?, |each: &PartitionProducer| (each.topic.clone(), each.partition, each.open_from));
        suspects.retain(|suspect| after.iter().any(|each| place(each) == place(suspect)));
        Ok(suspects)
    }

    /// Writes an abort marker to this partition alone, which is right only for a transaction that hangs.
    pub async fn abort_in_partition(&self, open: &PartitionProducer) -> Result<()> {
        let topic =
            WritableTxnMarkerTopic::default().with_name(text(&open.topic)).with_partition_indexes(vec![open.partition]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(open.producer_id.into())
            .with_producer_epoch(open.producer_epoch as i16)
            .with_coordinator_epoch(open.coordinator_epoch.max(0))
            .with_topics(vec![topic]);
        let leader =
            self.cached_address(self.fetch_topic_metadata(&open.topic).await?.partition(open.partition)?.leader)?;
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        let response = self.call_with_extra_timeout(&leader, &request, 1..=1, Duration::from_secs(20)).await?;
        check_error_code(single_entry(single_entry(single_entry(response.markers)?.topics)?.partitions)?.error_code)
    }
}
