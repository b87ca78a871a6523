//! WriteTxnMarkers, by which an operator ends a transaction that its coordinator has forgotten.

use floodmark_security::{Operation, Resource};
use floodmark_wire::records::{TransactionMarker, TransactionResult};
use floodmark_wire::{ErrorCode, LeaderEpoch, ProducerIdAndEpoch, error_code};
use kafka_protocol::messages::write_txn_markers_response::*;
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use tokio::time::{Instant, timeout_at};

use super::shared::admin_deadline;
use super::{Handler, RequestContext};
use crate::topics::{find_partition, find_topic};

impl Handler for WriteTxnMarkersRequest {
    async fn handle(self, call: &RequestContext<'_>) -> WriteTxnMarkersResponse {
        let (mut response, deadline) = (WriteTxnMarkersResponse::default(), admin_deadline(0));
        for asked in self.markers {
            let marker = TransactionMarker {
                producer: ProducerIdAndEpoch::new(asked.producer_id.0, asked.producer_epoch),
                result: TransactionResult::new(asked.transaction_result),
                coordinator_epoch: LeaderEpoch(asked.coordinator_epoch),
            };
            let mut result = WritableTxnMarkerResult::default().with_producer_id(asked.producer_id);
            for topic in asked.topics {
                let mut partitions = Vec::new();
                for index in topic.partition_indexes {
                    let code = error_code(&write_marker(call, &topic.name, index, marker, deadline).await);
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
        response
    }
}

async fn write_marker(
    call: &RequestContext<'_>,
    topic: &str,
    index: i32,
    marker: TransactionMarker,
    deadline: Instant,
) -> Result<(), ErrorCode> {
    if !call.is_allowed(Operation::ClusterAction, Resource::Cluster) {
        call.authorize(Operation::Alter, Resource::Cluster)?;
    }
    let partition = find_partition(find_topic(&call.broker.replicas.image(), topic)?, index)?;
    if marker.producer.id.0 < 0 || marker.producer.epoch.0 < 0 {
        return Err(ErrorCode::InvalidRequest);
    }
    let written = timeout_at(deadline, call.broker.write_marker(partition, marker, None)).await;
    written.unwrap_or(Err(ErrorCode::RequestTimedOut))
}
