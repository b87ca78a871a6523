//! Inspecting transactions, as their coordinators and as their partitions see them, and aborting them.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_wire::{ApiError, ErrorCode, NodeId, text};
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use kafka_protocol::messages::*;
use serde::Serialize;

use crate::{Client, Result, TopicInfo, check_error_code, single_entry};

/// The FindCoordinator key type of a transactional id.
const TRANSACTION_KEY_TYPE: i8 = 1;

/// One transactional id, as ListTransactions reports it.
#[derive(Clone, Debug, Serialize)]
pub struct TransactionListing {
    pub transactional_id: String,
    pub coordinator: NodeId,
    pub producer_id: i64,
    pub state: String,
}

/// One transactional id, as its coordinator describes it.
#[derive(Clone, Debug, Serialize)]
pub struct TransactionDescription {
    pub transactional_id: String,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub state: String,
    pub timeout_ms: i32,
    /// When the last transaction began, in milliseconds since the Unix epoch.
    pub started_ms: Option<i64>,
    /// The partitions in the transaction, by topic.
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
    /// The first offset of the producer's open transaction in this partition, if it has one.
    pub open_from: Option<i64>,
}

impl Client {
    /// Collects from every broker the transactional ids that are in one of `states`, or all of them if `states` is
    /// empty.
    pub async fn list_transactions(&self, states: &[String]) -> Result<Vec<TransactionListing>> {
        let request =
            ListTransactionsRequest::default().with_state_filters(states.iter().map(|state| text(state)).collect());
        let attempt = || async {
            let mut listings = Vec::new();
            for (coordinator, address) in self.fetch_metadata(Some(&[]), false).await?.brokers {
                let response = self.call(&address, &request, 0..=2).await?;
                check_error_code(response.error_code)?;
                if let Some(state) = response.unknown_state_filters.first() {
                    let problem = format!("{state:?} is not a transaction state");
                    return Err(ApiError::new(ErrorCode::InvalidRequest, problem).into());
                }
                listings.extend(response.transaction_states.into_iter().map(|listed| TransactionListing {
                    transactional_id: listed.transactional_id.to_string(),
                    coordinator,
                    producer_id: listed.producer_id.0,
                    state: listed.transaction_state.to_string(),
                }));
            }
            listings.sort_by(|one, other| one.transactional_id.cmp(&other.transactional_id));
            Ok(listings)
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
                partitions: state.topics.into_iter().map(|topic| (topic.topic.to_string(), topic.partitions)).collect(),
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

    /// Lists the producers known to one partition of `topic`, or to all its partitions if `partition` is `None`.
    pub async fn describe_producers(
        &self,
        topic: &TopicInfo,
        partition: Option<i32>,
    ) -> Result<Vec<PartitionProducer>> {
        if let Some(index) = partition {
            // Fails if the partition does not exist.
            topic.partition(index)?;
        }
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (&index, info) in &topic.partitions {
            if partition.is_none_or(|wanted| wanted == index) {
                by_leader.entry(info.leader).or_default().push(index);
            }
        }
        let mut producers = Vec::new();
        for (leader, indexes) in by_leader {
            let request_topic = TopicRequest::default().with_name(text(&topic.name)).with_partition_indexes(indexes);
            let request = DescribeProducersRequest::default().with_topics(vec![request_topic]);
            let response = self.call(&self.cached_address(leader)?, &request, 0..=0).await?;
            for result in single_entry(response.topics)?.partitions {
                check_error_code(result.error_code)?;
                producers.extend(result.active_producers.iter().map(|producer| PartitionProducer {
                    topic: topic.name.clone(),
                    partition: result.partition_index,
                    producer_id: producer.producer_id.0,
                    producer_epoch: producer.producer_epoch,
                    coordinator_epoch: producer.coordinator_epoch,
                    last_sequence: producer.last_sequence,
                    last_timestamp: producer.last_timestamp,
                    open_from: Some(producer.current_txn_start_offset).filter(|&offset| offset >= 0),
                }));
            }
        }
        producers.sort_by_key(|producer| (producer.partition, producer.producer_id));
        Ok(producers)
    }

    /// Finds the open transactions in `topics` that no coordinator knows about, and that will therefore never end.
    pub async fn find_hanging_transactions(&self, topics: &[TopicInfo]) -> Result<Vec<PartitionProducer>> {
        let find_open = async || -> Result<Vec<PartitionProducer>> {
            let mut open = Vec::new();
            for topic in topics {
                let producers = self.describe_producers(topic, None).await?;
                open.extend(producers.into_iter().filter(|producer| producer.open_from.is_some()));
            }
            Ok(open)
        };
        let open_before = find_open().await?;
        let listings = self.list_transactions(&[]).await?;
        let transactional_ids =
            BTreeMap::from_iter(listings.into_iter().map(|listing| (listing.producer_id, listing.transactional_id)));
        let mut suspects = Vec::new();
        for producer in open_before {
            let Some(id) = transactional_ids.get(&producer.producer_id) else {
                suspects.push(producer);
                continue;
            };
            let partitions = self.describe_transaction(id).await?.partitions;
            let is_known_to_coordinator =
                partitions.get(&producer.topic).is_some_and(|indexes| indexes.contains(&producer.partition));
            if !is_known_to_coordinator {
                suspects.push(producer);
            }
        }
        // A coordinator also forgets a transaction that has just ended normally, so keep only those that are still
        // open.
        let open_after = find_open().await?;
        let key = |producer: &PartitionProducer| (producer.topic.clone(), producer.partition, producer.open_from);
        suspects.retain(|suspect| open_after.iter().any(|producer| key(producer) == key(suspect)));
        Ok(suspects)
    }

    /// Writes an abort marker to this one partition, bypassing the coordinator. This is safe only for a hanging
    /// transaction: any other could still commit in its other partitions.
    pub async fn abort_in_partition(&self, open: &PartitionProducer) -> Result<()> {
        let topic =
            WritableTxnMarkerTopic::default().with_name(text(&open.topic)).with_partition_indexes(vec![open.partition]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(open.producer_id.into())
            .with_producer_epoch(open.producer_epoch as i16)
            .with_coordinator_epoch(open.coordinator_epoch.max(0))
            .with_topics(vec![topic]);
        let metadata = self.fetch_topic_metadata(&open.topic).await?;
        let leader = self.cached_address(metadata.partition(open.partition)?.leader)?;
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        let response = self.call_with_extra_timeout(&leader, &request, 1..=1, Duration::from_secs(20)).await?;
        let marker_result = single_entry(response.markers)?;
        let topic_result = single_entry(marker_result.topics)?;
        check_error_code(single_entry(topic_result.partitions)?.error_code)
    }
}
