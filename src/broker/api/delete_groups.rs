//! DeleteGroups, which deletes empty groups together with their offsets. v3 adds an error message for each group.

use floodmark_metadata::timeline::{AdminAction, AdminChange};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code};
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse, GroupId};

use super::common::offset_changes::describe_offset_changes;
use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

impl Handler for DeleteGroupsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DeleteGroupsResponse {
        let delete = async |id: GroupId| {
            let outcome = match context.service.authorize(Operation::Delete, Resource::Group(&id)) {
                Ok(()) => delete_group(context, &id).await,
                Err(error) => Err(error),
            };
            let message = outcome.err().map(|error| error.to_string().into());
            DeletableGroupResult::default()
                .with_group_id(id)
                .with_error_code(error_code(&outcome))
                .with_error_message(message)
        };
        let ids = deduplicate(self.groups_names, Clone::clone);
        DeleteGroupsResponse::default().with_results(run_concurrently(ids.into_iter().map(delete).collect()).await)
    }
}

async fn delete_group(context: &RequestContext<'_>, id: &str) -> Result<(), ErrorCode> {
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
