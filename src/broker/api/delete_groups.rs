//! DeleteGroups, which deletes empty groups together with their offsets. v3 adds an error message for each group.

use floodmark_metadata::timeline::{AdminAction, AdminChange};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse, GroupId};

use super::common::offset_changes::describe_offset_changes;
use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

impl Handler for DeleteGroupsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DeleteGroupsResponse {
        let delete = async |id: GroupId| {
            let error = delete_group(context, &id).await.err();
            let message = error.as_ref().map(|error| error.message.clone().unwrap_or_else(|| error.code().to_string()));
            DeletableGroupResult::default()
                .with_group_id(id)
                .with_error_code(error.map_or(0, |error| error.wire_code()))
                .with_error_message(message.map(Into::into))
        };
        let ids = deduplicate(self.groups_names, Clone::clone);
        DeleteGroupsResponse::default().with_results(run_concurrently(ids.into_iter().map(delete).collect()).await)
    }
}

async fn delete_group(context: &RequestContext<'_>, id: &str) -> Result<(), ApiError> {
    context.service.authorize(Operation::Delete, Resource::Group(id))?;
    let coordinator = &context.broker.group_coordinator;
    let delivery_states = coordinator.share_groups().peek_states(id).unwrap_or_default();
    let offsets = coordinator.delete(id).await?;
    context
        .broker
        .shares
        .announce_reset(id, delivery_states.into_iter().map(|(partition, _)| partition).collect())
        .await;
    let mut changes = describe_offset_changes(AdminAction::DeleteOffsets, id, &offsets);
    changes.push(AdminChange::of_group(AdminAction::DeleteGroup, id));
    context.service.record_changes(changes).await;
    Ok(())
}
