//! DescribeGroups, for classic groups. Before v6 any other is merely dead.

use floodmark_coordinator::{ClassicMember, Description};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse, GroupId};

use super::shared::{concurrently, distinct};
use super::{Call, Handler};

impl Handler for DescribeGroupsRequest {
    async fn handle(self, call: &Call<'_>) -> DescribeGroupsResponse {
        let wants_operations = self.include_authorized_operations;
        let groups = distinct(self.groups, Clone::clone).into_iter().map(|id| describe(call, id, wants_operations));
        DescribeGroupsResponse::default().with_groups(concurrently(groups.collect()).await)
    }
}

async fn describe(call: &Call<'_>, id: GroupId, wants_operations: bool) -> DescribedGroup {
    let group = DescribedGroup::default().with_group_id(id.clone()).with_error_message(None);
    if let Err(error) = call.authorize(Operation::Describe, Resource::Group(&id)) {
        return group.with_error_code(error.code());
    }
    let operations = call.operations(Resource::Group(&id), wants_operations);
    let why = match call.broker.groups.describe(&id).await {
        Ok(Some(Description::Classic { listing, protocol, members })) => {
            return group
                .with_group_state(listing.state.into())
                .with_protocol_type(listing.protocol_type.into())
                .with_protocol_data(protocol.into())
                .with_members(members.into_iter().map(member).collect())
                .with_authorized_operations(operations);
        }
        Ok(Some(Description::Consumer { .. })) => "The group has the consumer protocol.",
        Ok(None) => "The group does not exist.",
        Err(error) => return group.with_error_code(error.code()),
    };
    match group.with_group_state("Dead".into()) {
        dead if call.head.version < 6 => dead.with_authorized_operations(operations),
        dead => dead.with_error_code(ErrorCode::GroupIdNotFound.code()).with_error_message(Some(why.into())),
    }
}

fn member(member: ClassicMember) -> DescribedGroupMember {
    DescribedGroupMember::default()
        .with_member_id(member.identity.member_id.into())
        .with_group_instance_id(member.identity.instance_id.map(Into::into))
        .with_client_id(member.client_id.into())
        .with_client_host(member.client_host.into())
        .with_member_metadata(member.metadata)
        .with_member_assignment(member.assignment)
}
