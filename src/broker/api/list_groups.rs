//! ListGroups, for the groups that this broker coordinates. v4 filters by state, and v5 by group type.

use std::collections::BTreeSet;

use floodmark_security::{Operation, Resource};
use floodmark_wire::{error_code, text};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{ListGroupsRequest, ListGroupsResponse};
use kafka_protocol::protocol::StrBytes;

use super::{Handler, RequestContext};

impl Handler for ListGroupsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ListGroupsResponse {
        let normalized =
            |filter: &[StrBytes]| BTreeSet::from_iter(filter.iter().map(|name| name.trim().to_ascii_lowercase()));
        let states = normalized(&self.states_filter);
        let types = normalized(&self.types_filter);
        let passes =
            |filter: &BTreeSet<String>, name: &str| filter.is_empty() || filter.contains(&name.to_ascii_lowercase());
        let listed = context.broker.group_coordinator.list().await;
        let sees_all = context.service.is_allowed(Operation::Describe, Resource::Cluster);
        let visible = listed
            .iter()
            .flatten()
            .filter(|group| sees_all || context.service.is_allowed(Operation::Describe, Resource::Group(&group.id)));
        let groups = visible.map(|group| {
            ListedGroup::default()
                .with_group_id(text(&group.id))
                .with_protocol_type(text(&group.protocol_type))
                .with_group_state(group.state.into())
                .with_group_type(group.kind.name().into())
        });
        let wanted = groups.filter(|group| passes(&states, &group.group_state) && passes(&types, &group.group_type));
        ListGroupsResponse::default().with_error_code(error_code(&listed)).with_groups(wanted.collect())
    }
}
