//! WriteTxnMarkers, by which an operator ends a hanging transaction. Floodmark's coordinators do not use this API: they
//! send their markers over the protocol between nodes. v2 adds each marker's transaction version.

use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};
use floodmark_security::{Operation, Resource};
use floodmark_storage::ProducerState;
use floodmark_wire::records::{TransactionMarker, TransactionResult};
use floodmark_wire::{ErrorCode, LeaderEpoch, PartitionId, ProducerIdAndEpoch, error_code};
use kafka_protocol::messages::write_txn_markers_response::*;
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use tokio::time::{Instant, timeout_at};

use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};
use crate::topics::{find_partition, find_topic};

impl Handler for WriteTxnMarkersRequest {
    async fn handle(self, context: &RequestContext<'_>) -> WriteTxnMarkersResponse {
        let mut response = WriteTxnMarkersResponse::default();
        let deadline = admin_deadline(0);
        let mut changes = Vec::new();
        for requested in self.markers {
            let marker = TransactionMarker {
                producer: ProducerIdAndEpoch::new(requested.producer_id.0, requested.producer_epoch),
                result: TransactionResult::new(requested.transaction_result),
                coordinator_epoch: LeaderEpoch(requested.coordinator_epoch),
            };
            let needs_new_epoch = requested.transaction_version >= 2;
            let mut result = WritableTxnMarkerResult::default().with_producer_id(requested.producer_id);
            for topic in requested.topics {
                let mut partitions = Vec::new();
                for index in topic.partition_indexes {
                    let outcome = write_marker(context, &topic.name, index, marker, needs_new_epoch, deadline).await;
                    changes.extend(outcome.ok().map(|()| describe_marker(&topic.name, index, marker)));
                    let code = error_code(&outcome);
                    partitions.push(
                        WritableTxnMarkerPartitionResult::default().with_partition_index(index).with_error_code(code),
                    );
                }
                result
                    .topics
                    .push(WritableTxnMarkerTopicResult::default().with_name(topic.name).with_partitions(partitions));
            }
            response.markers.push(result);
        }
        context.service.record_changes(changes).await;
        response
    }
}

fn describe_marker(topic: &str, index: i32, marker: TransactionMarker) -> AdminChange {
    let result = if marker.result == TransactionResult::Commit { "committed" } else { "aborted" };
    let name = format!("producer {} in partition {index}", marker.producer.id);
    AdminChange::of_topic(AdminAction::EndTransaction, topic).with_values([ValueChange::new(
        name,
        Some("open"),
        Some(result),
    )])
}

/// With `needs_new_epoch`, the marker ends an open transaction only if it raises the producer's epoch, as a marker of
/// transaction version 2 does. One in the same epoch is a late duplicate from the transaction before.
async fn write_marker(
    context: &RequestContext<'_>,
    topic: &str,
    index: i32,
    marker: TransactionMarker,
    needs_new_epoch: bool,
    deadline: Instant,
) -> Result<(), ErrorCode> {
    if !context.service.is_allowed(Operation::ClusterAction, Resource::Cluster) {
        context.service.authorize(Operation::Alter, Resource::Cluster)?;
    }
    let partition = find_partition(find_topic(&context.broker.replicas.image(), topic)?, index)?;
    if marker.producer.id.0 < 0 || marker.producer.epoch.0 < 0 {
        return Err(ErrorCode::InvalidRequest);
    }
    if needs_new_epoch && has_open_transaction_in_epoch(context, partition, marker.producer) {
        return Err(ErrorCode::InvalidProducerEpoch);
    }
    let written = timeout_at(deadline, context.broker.write_marker(partition, marker, None)).await;
    written.unwrap_or(Err(ErrorCode::RequestTimedOut))
}

/// The highest epoch cannot be raised, so it never counts.
fn has_open_transaction_in_epoch(
    context: &RequestContext<'_>,
    partition: PartitionId,
    producer: ProducerIdAndEpoch,
) -> bool {
    let state = context.broker.replicas.get(partition).and_then(|replica| replica.reader().producer(producer.id));
    let is_open_in_epoch =
        |state: ProducerState| state.epoch == producer.epoch && state.transaction_first_offset.is_some();
    producer.epoch.0 < i16::MAX && state.is_some_and(is_open_in_epoch)
}
