//! DeleteGroups.

use floodmark_security::{Operation, Resource};
use floodmark_wire::error_code;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse, GroupId};

use super::shared::{concurrently, distinct};
use super::{Call, Handler};

impl Handler for DeleteGroupsRequest {
    async fn handle(self, call: &Call<'_>) -> DeleteGroupsResponse {
        let delete = async |id: GroupId| {
            let outcome = async {
                call.authorize(Operation::Delete, Resource::Group(&id))?;
                call.broker.groups.delete(&id).await
            }
            .await;
            DeletableGroupResult::default().with_group_id(id).with_error_code(error_code(&outcome))
        };
        let ids = distinct(self.groups_names, Clone::clone);
        DeleteGroupsResponse::default().with_results(concurrently(ids.into_iter().map(delete).collect()).await)
    }
}
