//! LeaveGroup. From v3 it takes several members, and answers for each.

use floodmark_security::{Operation, Resource};
use floodmark_wire::error_code;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use super::shared::member_identity;
use super::{Handler, RequestContext};

impl Handler for LeaveGroupRequest {
    async fn handle(self, call: &RequestContext<'_>) -> LeaveGroupResponse {
        let (groups, response) = (&call.broker.group_coordinator, LeaveGroupResponse::default());
        if let Err(error) = call.authorize(Operation::Read, Resource::Group(&self.group_id)) {
            return response.with_error_code(error.code());
        }
        if call.header.version < 3 {
            let outcomes = groups.leave(&self.group_id, &[member_identity(&self.member_id, &None)]).await;
            return response.with_error_code(error_code(
                &outcomes.and_then(|outcomes| outcomes.into_iter().collect::<Result<(), _>>()),
            ));
        }
        let leavers: Vec<_> =
            self.members.iter().map(|member| member_identity(&member.member_id, &member.group_instance_id)).collect();
        let outcomes = groups.leave(&self.group_id, &leavers).await;
        let members = self.members.into_iter().zip(outcomes.iter().flatten()).map(|(member, outcome)| {
            MemberResponse::default()
                .with_member_id(member.member_id)
                .with_group_instance_id(member.group_instance_id)
                .with_error_code(error_code(outcome))
        });
        response.with_error_code(error_code(&outcomes)).with_members(members.collect())
    }
}
