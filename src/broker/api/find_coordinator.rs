//! FindCoordinator, which also creates the internal topics on first use. From v4 it takes several keys.

use floodmark_metadata::{Image, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::shared::Reachable;
use super::{Call, Handler};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;

impl Handler for FindCoordinatorRequest {
    async fn handle(self, call: &Call<'_>) -> FindCoordinatorResponse {
        match self.key_type {
            GROUP => call.broker.create_if_missing(OFFSETS_TOPIC).await,
            TRANSACTION => call.broker.create_if_missing(TRANSACTIONS_TOPIC).await,
            _ => {}
        }
        let keys = if call.head.version >= 4 { &self.coordinator_keys[..] } else { std::slice::from_ref(&self.key) };
        let coordinates = |image: &Image, id| {
            let mut partitions =
                keys.iter().filter_map(|key| image.partition(partition_for(call, self.key_type, key).ok()?));
            partitions.any(|partition| partition.leader == Some(id))
        };
        call.broker.outwait_failover(coordinates).await;
        let response = FindCoordinatorResponse::default();
        if call.head.version >= 4 {
            return response.with_coordinators(
                self.coordinator_keys.into_iter().map(|key| find(call, self.key_type, key)).collect(),
            );
        }
        let Coordinator { error_code, error_message, node_id, host, port, .. } = find(call, self.key_type, self.key);
        response
            .with_error_code(error_code)
            .with_error_message(if error_code == 0 { Some("NONE".into()) } else { error_message })
            .with_node_id(node_id)
            .with_host(host)
            .with_port(port)
    }
}

fn partition_for(call: &Call<'_>, key_type: i8, key: &str) -> Result<PartitionId, ApiError> {
    let partition = match key_type {
        GROUP => call.broker.groups.partition_for(key),
        TRANSACTION => call.broker.transactions.partition_for(key),
        // Not COORDINATOR_NOT_AVAILABLE, which a client would retry for ever.
        _ => return Err(ApiError::new(ErrorCode::InvalidRequest, "Floodmark does not support share groups.")),
    };
    Ok(partition.ok_or(ErrorCode::CoordinatorNotAvailable)?)
}

fn find(call: &Call<'_>, key_type: i8, key: StrBytes) -> Coordinator {
    let image = call.broker.replicas.image();
    let found = partition_for(call, key_type, &key).and_then(|id| {
        let leader =
            image.partition(id).and_then(|each| Reachable::leader_of(&image, each, &call.client.listener).ok());
        Ok(leader.ok_or(ErrorCode::CoordinatorNotAvailable)?)
    });
    let answer = Coordinator::default().with_key(key);
    match found {
        Ok(leader) => answer.with_node_id(leader.id()).with_host(leader.host()).with_port(leader.port()),
        Err(error) => answer
            .with_error_code(error.wire_code())
            .with_error_message(error.wire_message())
            .with_node_id(BrokerId(-1))
            .with_port(-1),
    }
}
