//! Heartbeat, for members of the classic group protocol. v3 adds static members.

use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code};
use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use super::common::ids::member_identity;
use super::{Handler, RequestContext};

impl Handler for HeartbeatRequest {
    async fn handle(self, context: &RequestContext<'_>) -> HeartbeatResponse {
        if let Err(error) = context.service.authorize(Operation::Read, Resource::Group(&self.group_id)) {
            return HeartbeatResponse::default().with_error_code(error.code());
        }
        let member = member_identity(&self.member_id, &self.group_instance_id);
        match context.broker.group_coordinator.heartbeat(&self.group_id, &member, self.generation_id).await {
            // Every session restarts when the load ends, so the member cannot expire meanwhile and needs no error.
            Err(ErrorCode::CoordinatorLoadInProgress) => HeartbeatResponse::default(),
            outcome => HeartbeatResponse::default().with_error_code(error_code(&outcome)),
        }
    }
}
