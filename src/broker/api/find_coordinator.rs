//! FindCoordinator, which also creates the offsets topic on first use. From v4 it takes several keys.

use floodmark_metadata::{Image, OFFSETS_TOPIC};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use super::shared::Reachable;
use super::{Call, Handler};

const GROUP: i8 = 0;

impl Handler for FindCoordinatorRequest {
    async fn handle(self, call: &Call<'_>) -> FindCoordinatorResponse {
        if self.key_type == GROUP && call.broker.replicas.image().topic_named(OFFSETS_TOPIC).is_none() {
            call.broker.auto_create(&[OFFSETS_TOPIC]).await;
        }
        let keys = if call.head.version >= 4 { &self.coordinator_keys[..] } else { std::slice::from_ref(&self.key) };
        let coordinates = |image: &Image, id| {
            let mut partitions = keys.iter().filter_map(|key| image.partition(call.broker.groups.partition_for(key)?));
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

fn find(call: &Call<'_>, key_type: i8, key: StrBytes) -> Coordinator {
    let image = call.broker.replicas.image();
    let found = if key_type == GROUP {
        let partition = call.broker.groups.partition_for(&key).and_then(|id| image.partition(id));
        let leader =
            partition.and_then(|partition| Reachable::leader_of(&image, partition, &call.client.listener).ok());
        leader.ok_or(ApiError::from(ErrorCode::CoordinatorNotAvailable))
    } else {
        // Not COORDINATOR_NOT_AVAILABLE, which a client would retry for ever.
        Err(ApiError::new(ErrorCode::InvalidRequest, "Floodmark does not support transactions or share groups."))
    };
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
