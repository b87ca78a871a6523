//! JoinGroup. v1 adds the rebalance timeout, v4 hands out the member id first, v5 has static members, and v9 lets a
//! returning static leader skip the assignment.

use bytes::Bytes;
use floodmark_coordinator::{JoinGroupError, JoinGroupParams, MemberProtocol};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::shared::{duration_from_millis, member_identity};
use super::{Handler, RequestContext};

/// Choosing among protocols takes time with the square of their number, under the coordinator's lock.
const MAX_PROTOCOLS: usize = 256;

impl Handler for JoinGroupRequest {
    async fn handle(self, call: &RequestContext<'_>) -> JoinGroupResponse {
        let version = call.header.version;
        // Copied, so that the group does not keep the connection's buffers alive.
        let protocols = self.protocols.iter().map(|each| MemberProtocol {
            name: each.name.to_string(),
            metadata: Bytes::copy_from_slice(&each.metadata),
        });
        let join = JoinGroupParams {
            identity: member_identity(&self.member_id, &self.group_instance_id),
            client_id: call.header.client_id.to_string(),
            client_host: call.client_host(),
            session_timeout: duration_from_millis(self.session_timeout_ms),
            rebalance_timeout: duration_from_millis(if version == 0 {
                self.session_timeout_ms
            } else {
                self.rebalance_timeout_ms
            }),
            protocol_type: self.protocol_type.to_string(),
            protocols: protocols.collect(),
            requires_known_member_id: version >= 4,
            can_skip_assignment: version >= 9,
        };
        let refusal = JoinGroupResponse::default().with_protocol_name((version < 7).then(Default::default));
        let outcome = match call.authorize(Operation::Read, Resource::Group(&self.group_id)) {
            Err(error) => return refusal.with_error_code(error.code()),
            Ok(()) if join.protocols.len() > MAX_PROTOCOLS => Err(ErrorCode::InvalidRequest.into()),
            Ok(()) => call.broker.group_coordinator.join(&self.group_id, join).await,
        };
        let joined = match outcome {
            Ok(joined) => joined,
            Err(JoinGroupError::MemberIdRequired(id)) => {
                return refusal.with_error_code(ErrorCode::MemberIdRequired.code()).with_member_id(id.into());
            }
            Err(JoinGroupError::Error(error)) => {
                return refusal.with_error_code(error.code()).with_member_id(self.member_id);
            }
        };
        let members = joined.members.into_iter().map(|member| {
            JoinGroupResponseMember::default()
                .with_member_id(member.identity.member_id.into())
                .with_group_instance_id(member.identity.instance_id.filter(|_| version >= 5).map(Into::into))
                .with_metadata(member.metadata)
        });
        JoinGroupResponse::default()
            .with_generation_id(joined.generation)
            .with_protocol_type(Some(joined.protocol_type.into()))
            .with_protocol_name(Some(joined.protocol.into()))
            .with_leader(joined.leader.into())
            .with_skip_assignment(joined.skip_assignment)
            .with_member_id(joined.member_id.into())
            .with_members(members.collect())
    }
}
