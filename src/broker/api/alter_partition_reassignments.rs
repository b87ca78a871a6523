//! AlterPartitionReassignments. A null replica list cancels a reassignment. v1 can forbid a change of the replication
//! factor.

use floodmark_metadata::decide::{MAX_PARTITIONS_PER_DECISION, Reassign};
use floodmark_security::{Operation, Resource};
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
use super::{Handler, RequestContext};

impl Handler for AlterPartitionReassignmentsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AlterPartitionReassignmentsResponse {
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
    context: &RequestContext<'_>,
    request: &AlterPartitionReassignmentsRequest,
) -> Result<Vec<ReassignableTopicResponse>, ApiError> {
    context.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
    let deadline = admin_deadline(request.timeout_ms);
    let image = context.broker.newest_image(deadline).await?;
    let targets = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().filter_map(|requested| {
            let id = find_partition_by_name(&image, &topic.name, requested.partition_index).ok()?;
            Some((id, requested.replicas.as_deref().map(node_ids)))
        })
    });
    let mut outcomes = Vec::new();
    for chunk in Vec::from_iter(targets).chunks(MAX_PARTITIONS_PER_DECISION) {
        let decision = Reassign {
            targets: chunk.to_vec(),
            may_change_replication_factor: request.allow_replication_factor_change,
        };
        outcomes.extend(context.forward_to_controller(decision, deadline).await?);
    }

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
