//! DeleteGroups.

use floodmark_security::{Operation, Resource};
use floodmark_wire::error_code;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse, GroupId};

use super::shared::{deduplicate, run_concurrently};
use super::{Handler, RequestContext};

impl Handler for DeleteGroupsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DeleteGroupsResponse {
        let delete = async |id: GroupId| {
            let outcome = async {
                call.authorize(Operation::Delete, Resource::Group(&id))?;
                call.broker.group_coordinator.delete(&id).await
            }
            .await;
            DeletableGroupResult::default().with_group_id(id).with_error_code(error_code(&outcome))
        };
        let ids = deduplicate(self.groups_names, Clone::clone);
        DeleteGroupsResponse::default().with_results(run_concurrently(ids.into_iter().map(delete).collect()).await)
    }
}
