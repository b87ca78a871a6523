//! AlterPartitionReassignments. A null replica list cancels a reassignment. v1 can forbid a change of the replication
//! factor.

use floodmark_wire::ApiError;
use kafka_protocol::messages::alter_partition_reassignments_request::ReassignableTopic;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse};

use super::common::errors::code_and_message;
use super::common::ids::node_ids;
use super::common::partitions::find_partition_by_name;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

impl AdminHandler for AlterPartitionReassignmentsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> AlterPartitionReassignmentsResponse {
        let response = AlterPartitionReassignmentsResponse::default().with_error_message(None);
        let response = response.with_allow_replication_factor_change(self.allow_replication_factor_change);
        match reassign(context, &self).await {
            Ok(topics) => response.with_responses(topics),
            Err(error) => response
                .with_responses(topic_responses(&self, |_, _| Err(error.clone())))
                .with_error_code(error.wire_code())
                .with_error_message(error.wire_message()),
        }
    }
}

async fn reassign(
    context: &AdminContext<'_>,
    request: &AlterPartitionReassignmentsRequest,
) -> Result<Vec<ReassignableTopicResponse>, ApiError> {
    let deadline = admin_deadline(request.timeout_ms);
    let image = context.service.server.newest_image(deadline).await?;
    let targets = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().filter_map(|requested| {
            let id = find_partition_by_name(&image, &topic.name, requested.partition_index).ok()?;
            Some((id, requested.replicas.as_deref().map(node_ids)))
        })
    });
    let targets = Vec::from_iter(targets);
    let outcomes = context.service.reassign(&targets, request.allow_replication_factor_change, deadline).await?;

    // Only the partitions that exist were sent to the controller, so only they consume an outcome.
    let mut outcomes = outcomes.into_iter();
    Ok(topic_responses(request, |name, index| {
        find_partition_by_name(&image, name, index).and_then(|_| outcomes.next().unwrap_or(Ok(())))
    }))
}

/// Builds the response for every partition of `request`, calling `outcome` for each in the request's order.
fn topic_responses(
    request: &AlterPartitionReassignmentsRequest,
    mut outcome: impl FnMut(&str, i32) -> Result<(), ApiError>,
) -> Vec<ReassignableTopicResponse> {
    let to_response = |ReassignableTopic { name, partitions, .. }: &ReassignableTopic| {
        let partitions = partitions.iter().map(|requested| {
            let (code, message) = code_and_message(outcome(name, requested.partition_index));
            ReassignablePartitionResponse::default()
                .with_partition_index(requested.partition_index)
                .with_error_code(code)
                .with_error_message(message)
        });
        ReassignableTopicResponse::default().with_partitions(partitions.collect()).with_name(name.clone())
    };
    request.topics.iter().map(to_response).collect()
}
