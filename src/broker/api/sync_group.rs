//! SyncGroup. v3 has static members, and v5 repeats the protocol as a check.

use bytes::Bytes;
use floodmark_coordinator::SyncGroupParams;
use floodmark_security::{Operation, Resource};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::shared::member_identity;
use super::{Handler, RequestContext};

impl Handler for SyncGroupRequest {
    async fn handle(self, call: &RequestContext<'_>) -> SyncGroupResponse {
        if call.header.version >= 5 && (self.protocol_type.is_none() || self.protocol_name.is_none()) {
            return SyncGroupResponse::default().with_error_code(ErrorCode::InconsistentGroupProtocol.code());
        }
        if let Err(error) = call.authorize(Operation::Read, Resource::Group(&self.group_id)) {
            return SyncGroupResponse::default().with_error_code(error.code());
        }
        let sync = SyncGroupParams {
            identity: member_identity(&self.member_id, &self.group_instance_id),
            generation: self.generation_id,
            protocol_type: self.protocol_type.map(|claimed| claimed.to_string()),
            protocol: self.protocol_name.map(|claimed| claimed.to_string()),
            assignments: self
                .assignments
                .iter()
                .map(|each| (each.member_id.to_string(), Bytes::copy_from_slice(&each.assignment)))
                .collect(),
        };
        match call.broker.group_coordinator.sync_group(&self.group_id, sync).await {
            Ok(synced) => SyncGroupResponse::default()
                .with_protocol_type(Some(synced.protocol_type.into()))
                .with_protocol_name(Some(synced.protocol.into()))
                .with_assignment(synced.assignment),
            Err(error) => SyncGroupResponse::default().with_error_code(error.code()),
        }
    }
}
