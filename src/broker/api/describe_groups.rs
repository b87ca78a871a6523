//! DescribeGroups, for classic groups. Before v6, a missing group or a group of another kind is reported as Dead with
//! no error.

use floodmark_coordinator::{ClassicMemberDescription, GroupDescription};
use floodmark_security::{Operation, Resource};
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse, GroupId};

use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

impl Handler for DescribeGroupsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeGroupsResponse {
        let wants_operations = self.include_authorized_operations;
        let groups =
            deduplicate(self.groups, Clone::clone).into_iter().map(|id| describe_group(context, id, wants_operations));
        DescribeGroupsResponse::default().with_groups(run_concurrently(groups.collect()).await)
    }
}

async fn describe_group(context: &RequestContext<'_>, id: GroupId, wants_operations: bool) -> DescribedGroup {
    let group = DescribedGroup::default().with_group_id(id.clone()).with_error_message(None);
    if let Err(error) = context.service.authorize(Operation::Describe, Resource::Group(&id)) {
        return group.with_error_code(error.code());
    }
    let operations = context.service.authorized_operations(Resource::Group(&id), wants_operations);
    let not_found = match context.broker.group_coordinator.describe(&id).await {
        Ok(Some(GroupDescription::Classic { listing, protocol, members })) => {
            return group
                .with_group_state(listing.state.into())
                .with_protocol_type(listing.protocol_type.into())
                .with_protocol_data(protocol.into())
                .with_members(members.into_iter().map(describe_member).collect())
                .with_authorized_operations(operations);
        }
        Ok(other) => GroupDescription::not_found_error(&id, other.as_ref()),
        Err(error) => return group.with_error_code(error.code()),
    };
    let dead = group.with_group_state("Dead".into());
    if context.header.version < 6 {
        dead.with_authorized_operations(operations)
    } else {
        dead.with_error_code(not_found.wire_code()).with_error_message(not_found.wire_message())
    }
}

fn describe_member(member: ClassicMemberDescription) -> DescribedGroupMember {
    DescribedGroupMember::default()
        .with_member_id(member.identity.member_id.into())
        .with_group_instance_id(member.identity.instance_id.map(Into::into))
        .with_client_id(member.client_id.into())
        .with_client_host(member.client_host.into())
        .with_member_metadata(member.metadata)
        .with_member_assignment(member.assignment)
}
