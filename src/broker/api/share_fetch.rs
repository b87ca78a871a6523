//! ShareFetch, which applies a share consumer's acknowledgements and then acquires records for it. v2 can renew locks,
//! and can ask for an exact limit on records.

use std::collections::{BTreeMap, BTreeSet};

use floodmark_share::{AcquiredRecords, Delivery, RecordLimits, ShareFetch};
use floodmark_wire::{ApiError, PartitionId};
use kafka_protocol::messages::share_fetch_response::{
    self, LeaderIdAndEpoch, NodeEndpoint, PartitionData, ShareFetchableTopicResponse,
};
use kafka_protocol::messages::{ShareFetchRequest, ShareFetchResponse};
use tokio::time::Instant;

use super::common::errors::code_and_message;
use super::common::share_sessions::{
    AcknowledgementBatches, CLOSING_EPOCH, LeaderHints, OPENING_EPOCH, RequestSession, authorize_partition, by_topic,
};
use super::common::timeouts::duration_from_millis;
use super::{Handler, RequestContext};
use crate::service::invalid_request;

const BATCH_OPTIMIZED_MODE: i8 = 0;
const RECORD_LIMIT_MODE: i8 = 1;
/// By how many partitions a session may exceed the cluster's count. This bounds a session's memory.
const MAX_UNKNOWN_PARTITIONS: usize = 1000;

/// The partitions that have records or an error, or that the response lists for another reason.
type Deliveries = BTreeMap<PartitionId, Result<Delivery, ApiError>>;

impl Handler for ShareFetchRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ShareFetchResponse {
        serve(context, &self).await.unwrap_or_else(|error| {
            ShareFetchResponse::default().with_error_code(error.wire_code()).with_error_message(error.wire_message())
        })
    }
}

async fn serve(context: &RequestContext<'_>, request: &ShareFetchRequest) -> Result<ShareFetchResponse, ApiError> {
    let arrived_at = Instant::now();
    let mut named = BTreeSet::new();
    let mut batches = AcknowledgementBatches::new();
    for topic in &request.topics {
        for partition in &topic.partitions {
            let id = PartitionId::new(topic.topic_id.into(), partition.partition_index);
            named.insert(id);
            for batch in &partition.acknowledgement_batches {
                batches.entry(id).or_default().push((batch.first_offset, batch.last_offset, &batch.acknowledge_types));
            }
        }
    }
    check_request(request, !batches.is_empty())?;
    let epoch = request.share_session_epoch;
    let session = RequestSession::find(context, request.group_id.as_ref(), request.member_id.as_ref(), epoch)?;
    let mut deliveries = Deliveries::new();
    if epoch != CLOSING_EPOCH {
        deliveries = update_partitions(&session, context, request, named).await?;
    }
    let acknowledged = session.acknowledge(&batches, request.is_renew_ack).await;

    if let Some(fetch) = parse_fetch(context, request, arrived_at).filter(|_| epoch != CLOSING_EPOCH) {
        let authorize = |partition| authorize_partition(context, partition);
        deliveries.extend(context.broker.shares.fetch(&session.session, fetch, authorize).await);
    }
    record_usage(context, &deliveries);
    Ok(build_response(context, deliveries, acknowledged).with_acquisition_lock_timeout_ms(session.lock_duration_ms()))
}

fn check_request(request: &ShareFetchRequest, has_acknowledgements: bool) -> Result<(), ApiError> {
    let ShareFetchRequest { max_wait_ms, min_bytes, max_bytes, max_records, share_acquire_mode, .. } = *request;
    if request.is_renew_ack && [max_wait_ms, min_bytes, max_bytes, max_records] != [0; 4] {
        Err(invalid_request("A request that renews locks must not ask for records."))
    } else if request.share_session_epoch == OPENING_EPOCH && has_acknowledgements {
        Err(invalid_request("A request that opens a share session must not have acknowledgements."))
    } else if ![BATCH_OPTIMIZED_MODE, RECORD_LIMIT_MODE].contains(&share_acquire_mode) {
        Err(invalid_request(format!("There is no acquire mode {share_acquire_mode}.")))
    } else {
        Ok(())
    }
}

/// Adds the `named` partitions to the session, and removes the forgotten ones. Returns the added ones, which the
/// response lists even if they have no records.
async fn update_partitions(
    RequestSession { session, .. }: &RequestSession<'_>,
    context: &RequestContext<'_>,
    request: &ShareFetchRequest,
    mut named: BTreeSet<PartitionId>,
) -> Result<Deliveries, ApiError> {
    for topic in &request.forgotten_topics_data {
        for &index in &topic.partitions {
            let partition = PartitionId::new(topic.topic_id.into(), index);
            named.remove(&partition);
            session.forget(partition);
        }
    }
    let broker = context.broker;
    let added = Vec::from_iter(named.into_iter().filter(|&partition| !session.has(partition)));
    if added
        .iter()
        .any(|&partition| broker.replicas.get(partition).is_none_or(|replica| replica.leading_epoch().is_none()))
    {
        broker.wait_for_election(&added).await;
    }
    // A partition that this broker does not know yet stays in the session, because the client will not name it again.
    let max_partitions = broker.replicas.image().partition_count() + MAX_UNKNOWN_PARTITIONS;
    if !added.is_empty() && session.partition_count() + added.len() > max_partitions {
        return Err(invalid_request(format!(
            "A share session may have at most {MAX_UNKNOWN_PARTITIONS} partitions more than the cluster has."
        )));
    }
    let add = |partition| {
        broker.shares.add_partition(session, partition);
        authorize_partition(context, partition)?;
        Ok(Delivery::default())
    };
    Ok(added.into_iter().map(|partition| (partition, add(partition))).collect())
}

/// `None` if the request asks for nothing, or its client is over its quota.
fn parse_fetch(context: &RequestContext<'_>, request: &ShareFetchRequest, arrived_at: Instant) -> Option<ShareFetch> {
    if request.max_records <= 0 || request.max_bytes <= 0 {
        return None;
    }
    let config = &context.broker.config;
    let max_bytes = (request.max_bytes as usize).min(config.max_fetch_bytes).min(context.quotas.fetch_allowance()?);
    let is_strict = request.share_acquire_mode == RECORD_LIMIT_MODE;
    let range_size = if is_strict { i64::MAX } else { request.batch_size.into() };
    Some(ShareFetch {
        arrived_at,
        max_wait: duration_from_millis(request.max_wait_ms).min(config.connections.max_idle),
        min_bytes: (request.min_bytes.max(0) as usize).min(max_bytes.max(1)),
        max_bytes,
        records: RecordLimits { max_records: request.max_records.into(), is_strict, range_size },
    })
}

/// Charges the records to the client's quota, and counts them in the metrics.
fn record_usage(context: &RequestContext<'_>, deliveries: &Deliveries) {
    let sizes = deliveries.iter().filter_map(|(&id, delivery)| Some((id, delivery.as_ref().ok()?.batches.len())));
    let topics = by_topic(sizes);
    context.quotas.charge_fetched(topics.iter().flat_map(|(_, sizes)| sizes).sum());
    for (topic, sizes) in topics {
        context.record_fetched(topic, sizes.into_iter().sum());
    }
}

fn build_response(
    context: &RequestContext<'_>,
    mut deliveries: Deliveries,
    mut acknowledged: BTreeMap<PartitionId, Result<(), ApiError>>,
) -> ShareFetchResponse {
    for &partition in acknowledged.keys() {
        deliveries.entry(partition).or_insert_with(|| Ok(Delivery::default()));
    }
    let image = context.broker.replicas.image();
    let mut hints = LeaderHints::new(&image, &context.client.listener);
    let partitions = deliveries.into_iter().map(|(id, delivery)| {
        let (leader_id, leader_epoch) = hints.for_partition(id, delivery.as_ref().err());
        let (code, message) = code_and_message(delivery.as_ref().map(drop).map_err(Clone::clone));
        let (acknowledge_code, acknowledge_message) = code_and_message(acknowledged.remove(&id).unwrap_or(Ok(())));
        let delivery = delivery.unwrap_or_default();
        let data = PartitionData::default()
            .with_partition_index(id.index)
            .with_error_code(code)
            .with_error_message(message)
            .with_acknowledge_error_code(acknowledge_code)
            .with_acknowledge_error_message(acknowledge_message)
            .with_current_leader(LeaderIdAndEpoch::default().with_leader_id(leader_id).with_leader_epoch(leader_epoch))
            .with_records(Some(delivery.batches))
            .with_acquired_records(delivery.acquired.into_iter().map(describe_acquired).collect());
        (id, data)
    });
    let topics = by_topic(partitions).into_iter().map(|(topic, partitions)| {
        ShareFetchableTopicResponse::default().with_topic_id(topic.uuid()).with_partitions(partitions)
    });
    let endpoints = hints.endpoints().map(|leader| {
        NodeEndpoint::default()
            .with_node_id(leader.id())
            .with_host(leader.host())
            .with_port(leader.port())
            .with_rack(leader.rack())
    });
    ShareFetchResponse::default().with_responses(topics.collect()).with_node_endpoints(endpoints.collect())
}

fn describe_acquired(
    AcquiredRecords { offsets, delivery_count }: AcquiredRecords,
) -> share_fetch_response::AcquiredRecords {
    share_fetch_response::AcquiredRecords::default()
        .with_first_offset(offsets.start.0)
        .with_last_offset(offsets.end.0 - 1)
        .with_delivery_count(delivery_count)
}
