//! WriteTxnMarkers, by which an operator ends a hanging transaction. Floodmark's coordinators do not use this API: they
//! send their markers over the protocol between nodes.

use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};
use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{TransactionMarker, TransactionResult};
use floodmark_wire::{ErrorCode, LeaderEpoch, ProducerIdAndEpoch, error_code};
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
            let mut result = WritableTxnMarkerResult::default().with_producer_id(requested.producer_id);
            for topic in requested.topics {
                let mut partitions = Vec::new();
                for index in topic.partition_indexes {
                    let outcome = write_marker(context, &topic.name, index, marker, deadline).await;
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
        context.record_changes(changes).await;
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

async fn write_marker(
    context: &RequestContext<'_>,
    topic: &str,
    index: i32,
    marker: TransactionMarker,
    deadline: Instant,
) -> Result<(), ErrorCode> {
    if !context.is_allowed(Operation::ClusterAction, Resource::Cluster) {
        context.authorize(Operation::Alter, Resource::Cluster)?;
    }
    let partition = find_partition(find_topic(&context.broker.replicas.image(), topic)?, index)?;
    if marker.producer.id.0 < 0 || marker.producer.epoch.0 < 0 {
        return Err(ErrorCode::InvalidRequest);
    }
    let written = timeout_at(deadline, context.broker.write_marker(partition, marker, None)).await;
    written.unwrap_or(Err(ErrorCode::RequestTimedOut))
}
