//! SyncGroup. v3 adds static members, and v5 repeats the protocol type and name so that the coordinator can check them.

use bytes::Bytes;
use floodmark_coordinator::SyncGroupParams;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::common::ids::member_identity;
use super::{Handler, RequestContext};

impl Handler for SyncGroupRequest {
    async fn handle(self, context: &RequestContext<'_>) -> SyncGroupResponse {
        if context.header.version >= 5 && (self.protocol_type.is_none() || self.protocol_name.is_none()) {
            return SyncGroupResponse::default().with_error_code(ErrorCode::InconsistentGroupProtocol.code());
        }
        if let Err(error) = context.service.authorize(Operation::Read, Resource::Group(&self.group_id)) {
            return SyncGroupResponse::default().with_error_code(error.code());
        }
        let params = SyncGroupParams {
            identity: member_identity(&self.member_id, &self.group_instance_id),
            generation: self.generation_id,
            protocol_type: self.protocol_type.map(|claimed| claimed.to_string()),
            protocol: self.protocol_name.map(|claimed| claimed.to_string()),
            assignments: self
                .assignments
                .iter()
                .map(|entry| (entry.member_id.to_string(), Bytes::copy_from_slice(&entry.assignment)))
                .collect(),
        };
        match context.broker.group_coordinator.sync_group(&self.group_id, params).await {
            Ok(result) => SyncGroupResponse::default()
                .with_protocol_type(Some(result.protocol_type.into()))
                .with_protocol_name(Some(result.protocol.into()))
                .with_assignment(result.assignment),
            Err(error) => SyncGroupResponse::default().with_error_code(error.code()),
        }
    }
}
