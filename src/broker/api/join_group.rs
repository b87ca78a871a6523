//! JoinGroup. v1 adds the rebalance timeout, v4 makes a new member first obtain its id, v5 adds static members, and v9
//! lets a returning static leader skip the assignment.

use bytes::Bytes;
use floodmark_coordinator::{JoinGroupError, JoinGroupParams, MemberProtocol};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};

use super::common::ids::member_identity;
use super::common::timeouts::duration_from_millis;
use super::{Handler, RequestContext};

/// The most protocols that a member may offer. Choosing among them takes quadratic time, under the coordinator's lock.
const MAX_PROTOCOLS: usize = 256;

impl Handler for JoinGroupRequest {
    async fn handle(self, context: &RequestContext<'_>) -> JoinGroupResponse {
        let version = context.header.version;
        // The metadata is copied, so that the group does not keep the connection's buffers alive.
        let protocols = self.protocols.iter().map(|protocol| MemberProtocol {
            name: protocol.name.to_string(),
            metadata: Bytes::copy_from_slice(&protocol.metadata),
        });
        let rebalance_timeout_ms = if version == 0 { self.session_timeout_ms } else { self.rebalance_timeout_ms };
        let join = JoinGroupParams {
            identity: member_identity(&self.member_id, &self.group_instance_id),
            client_id: context.header.client_id.to_string(),
            client_host: context.client_host(),
            session_timeout: duration_from_millis(self.session_timeout_ms),
            rebalance_timeout: duration_from_millis(rebalance_timeout_ms),
            protocol_type: self.protocol_type.to_string(),
            protocols: protocols.collect(),
            requires_known_member_id: version >= 4,
            reason: self.reason.as_ref().map(ToString::to_string),
            can_skip_assignment: version >= 9,
        };
        let error_response = JoinGroupResponse::default().with_protocol_name((version < 7).then(Default::default));
        let outcome = match context.service.authorize(Operation::Read, Resource::Group(&self.group_id)) {
            Err(error) => return error_response.with_error_code(error.code()),
            Ok(()) if join.protocols.len() > MAX_PROTOCOLS => Err(ErrorCode::InvalidRequest.into()),
            Ok(()) => context.broker.group_coordinator.join(&self.group_id, join).await,
        };
        let joined = match outcome {
            Ok(joined) => joined,
            Err(JoinGroupError::MemberIdRequired(id)) => {
                return error_response.with_error_code(ErrorCode::MemberIdRequired.code()).with_member_id(id.into());
            }
            Err(JoinGroupError::Error(error)) => {
                return error_response.with_error_code(error.code()).with_member_id(self.member_id);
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
