//! ShareGroupHeartbeat (KIP-932), with which a member joins, stays in and leaves a share group.

use floodmark_coordinator::{ConsumerHeartbeatResult, JOIN_EPOCH, LEAVE_EPOCH, ShareHeartbeat, indexes_by_topic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;
use kafka_protocol::messages::share_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;

use super::common::ids::member_identity;
use super::common::share_sessions::check_share_member_id;
use super::{Handler, RequestContext};
use crate::service::invalid_request;

impl Handler for ShareGroupHeartbeatRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ShareGroupHeartbeatResponse {
        let response = ShareGroupHeartbeatResponse::default();
        let result = match heartbeat(context, &self).await {
            Ok(result) => result,
            Err(error) => return response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        };
        let assignment = result.assignment.map(|partitions| {
            let topics = indexes_by_topic(&partitions)
                .into_iter()
                .map(|(id, indexes)| TopicPartitions::default().with_topic_id(id.uuid()).with_partitions(indexes));
            Assignment::default().with_topic_partitions(topics.collect())
        });
        response
            .with_member_id(Some(result.member_id.into()))
            .with_member_epoch(result.member_epoch)
            .with_heartbeat_interval_ms(result.heartbeat_interval.as_millis() as i32)
            .with_assignment(assignment)
    }
}

async fn heartbeat(
    context: &RequestContext<'_>,
    request: &ShareGroupHeartbeatRequest,
) -> Result<ConsumerHeartbeatResult, ApiError> {
    let topics = request.subscribed_topic_names.as_ref();
    context.service.authorize_with_reason(Operation::Read, Resource::Group(&request.group_id))?;
    for name in topics.into_iter().flatten() {
        context.service.authorize_with_reason(Operation::Describe, Resource::Topic(name))?;
    }
    check_share_member_id(&request.member_id)?;
    let is_blank = |text: &StrBytes| text.trim().is_empty();
    let rules = [
        (is_blank(&request.group_id), "The group id is empty."),
        (request.rack_id.as_ref().is_some_and(is_blank), "The rack is empty."),
        (request.member_epoch == JOIN_EPOCH && topics.is_none_or(Vec::is_empty), "A joining member must give topics."),
        (request.member_epoch < LEAVE_EPOCH, "The member epoch is below -1."),
    ];
    if let Some((_, problem)) = rules.into_iter().find(|&(is_broken, _)| is_broken) {
        return Err(invalid_request(problem));
    }
    let heartbeat = ShareHeartbeat {
        identity: member_identity(&request.member_id, &None),
        member_epoch: request.member_epoch,
        client_id: context.header.client_id.to_string(),
        client_host: context.client_host(),
        rack: request.rack_id.as_ref().map(StrBytes::to_string),
        topics: topics.map(|names| names.iter().map(|name| name.to_string()).collect()),
    };
    context.broker.group_coordinator.share_groups().heartbeat(&request.group_id, heartbeat).await
}
