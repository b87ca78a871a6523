//! FindCoordinator, which also creates the internal topics on first use. From v4 a request holds several keys.

use floodmark_metadata::{MetadataImage, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::common::endpoints::BrokerEndpoint;
use super::{Handler, RequestContext};
use crate::broker::Broker;

const GROUP_KEY_TYPE: i8 = 0;
const TRANSACTION_KEY_TYPE: i8 = 1;

impl Handler for FindCoordinatorRequest {
    async fn handle(self, context: &RequestContext<'_>) -> FindCoordinatorResponse {
        let keys =
            if context.header.version >= 4 { &self.coordinator_keys[..] } else { std::slice::from_ref(&self.key) };
        let is_allowed = |key: &StrBytes| {
            resource_of_key(self.key_type, key)
                .is_ok_and(|resource| context.service.is_allowed(Operation::Describe, resource))
        };
        if keys.iter().any(is_allowed) {
            let topic = if self.key_type == GROUP_KEY_TYPE { OFFSETS_TOPIC } else { TRANSACTIONS_TOPIC };
            context.broker.server.create_topic_if_missing(topic).await;
        }
        let names_as_coordinator = |image: &MetadataImage, id| {
            let mut partitions =
                keys.iter().filter_map(|key| image.partition(coordinator_partition(context, self.key_type, key).ok()?));
            partitions.any(|partition| partition.leader == Some(id))
        };
        context.broker.wait_for_failover(names_as_coordinator).await;
        let response = FindCoordinatorResponse::default();
        if context.header.version >= 4 {
            return response.with_coordinators(
                self.coordinator_keys.into_iter().map(|key| find_coordinator(context, self.key_type, key)).collect(),
            );
        }
        let Coordinator { error_code, error_message, node_id, host, port, .. } =
            find_coordinator(context, self.key_type, self.key);
        response
            .with_error_code(error_code)
            .with_error_message(if error_code == 0 { Some("NONE".into()) } else { error_message })
            .with_node_id(node_id)
            .with_host(host)
            .with_port(port)
    }
}

fn resource_of_key(key_type: i8, key: &str) -> Result<Resource<'_>, ApiError> {
    match key_type {
        GROUP_KEY_TYPE => Ok(Resource::Group(key)),
        TRANSACTION_KEY_TYPE => Ok(Resource::TransactionalId(key)),
        // Only Kafka's brokers look for a share coordinator. The error is not COORDINATOR_NOT_AVAILABLE, because a
        // client would retry that for ever.
        _ => Err(ApiError::new(ErrorCode::InvalidRequest, format!("No coordinator has the key type {key_type}."))),
    }
}

/// Authorizes `key`, and returns the partition of the internal topic whose leader is its coordinator.
fn coordinator_partition(context: &RequestContext<'_>, key_type: i8, key: &str) -> Result<PartitionId, ApiError> {
    context.service.authorize_with_reason(Operation::Describe, resource_of_key(key_type, key)?)?;
    let Broker { group_coordinator, transaction_coordinator, .. } = context.broker;
    let partition = if key_type == GROUP_KEY_TYPE {
        group_coordinator.partition_for(key)
    } else {
        transaction_coordinator.partition_for(key)
    };
    Ok(partition.ok_or(ErrorCode::CoordinatorNotAvailable)?)
}

fn find_coordinator(context: &RequestContext<'_>, key_type: i8, key: StrBytes) -> Coordinator {
    let image = context.broker.replicas.image();
    let found = coordinator_partition(context, key_type, &key).and_then(|id| {
        let leader = image
            .partition(id)
            .and_then(|partition| BrokerEndpoint::of_leader(&image, partition, &context.client.listener).ok());
        Ok(leader.ok_or(ErrorCode::CoordinatorNotAvailable)?)
    });
    let coordinator = Coordinator::default().with_key(key);
    match found {
        Ok(leader) => coordinator.with_node_id(leader.id()).with_host(leader.host()).with_port(leader.port()),
        Err(error) => coordinator
            .with_error_code(error.wire_code())
            .with_error_message(error.wire_message())
            .with_node_id(BrokerId(-1))
            .with_port(-1),
    }
}
