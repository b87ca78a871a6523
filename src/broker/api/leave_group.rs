//! LeaveGroup. From v3 a request holds several members, and the response has a result for each.

use floodmark_security::{Operation, Resource};
use floodmark_wire::error_code;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use super::common::ids::member_identity;
use super::{Handler, RequestContext};

impl Handler for LeaveGroupRequest {
    async fn handle(self, context: &RequestContext<'_>) -> LeaveGroupResponse {
        let coordinator = &context.broker.group_coordinator;
        let response = LeaveGroupResponse::default();
        if let Err(error) = context.service.authorize(Operation::Read, Resource::Group(&self.group_id)) {
            return response.with_error_code(error.code());
        }
        if context.header.version < 3 {
            let outcomes = coordinator.leave(&self.group_id, &[member_identity(&self.member_id, &None)], None).await;
            let outcome = outcomes.and_then(|outcomes| outcomes.into_iter().collect::<Result<(), _>>());
            return response.with_error_code(error_code(&outcome));
        }
        let leaving_members: Vec<_> =
            self.members.iter().map(|member| member_identity(&member.member_id, &member.group_instance_id)).collect();
        let reason = self.members.first().and_then(|first| first.reason.as_deref());
        let outcomes = coordinator.leave(&self.group_id, &leaving_members, reason).await;
        let members = self.members.into_iter().zip(outcomes.iter().flatten()).map(|(member, outcome)| {
            MemberResponse::default()
                .with_member_id(member.member_id)
                .with_group_instance_id(member.group_instance_id)
                .with_error_code(error_code(outcome))
        });
        response.with_error_code(error_code(&outcomes)).with_members(members.collect())
    }
}
