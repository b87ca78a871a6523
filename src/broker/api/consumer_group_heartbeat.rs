//! ConsumerGroupHeartbeat (KIP-848). In v1 the client generates its own member id, and may subscribe by regular
//! expression.

use floodmark_config::Assignor;
use floodmark_coordinator::{
    ConsumerHeartbeat, ConsumerHeartbeatResult, JOIN_EPOCH, LEAVE_EPOCH, STATIC_LEAVE_EPOCH, indexes_by_topic,
};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;

use super::common::ids::member_identity;
use super::common::timeouts::duration_from_millis;
use super::{Handler, RequestContext};

const UNCHANGED_TIMEOUT: i32 = -1;

impl Handler for ConsumerGroupHeartbeatRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ConsumerGroupHeartbeatResponse {
        let response = ConsumerGroupHeartbeatResponse::default();
        let outcome = match parse_heartbeat(context, &self) {
            Ok(heartbeat) => context.broker.group_coordinator.consumer_heartbeat(&self.group_id, heartbeat).await,
            Err(error) => Err(error),
        };
        let ConsumerHeartbeatResult { member_id, member_epoch, heartbeat_interval, assignment } = match outcome {
            Ok(result) => result,
            Err(error) => {
                return response.with_error_code(error.wire_code()).with_error_message(error.wire_message());
            }
        };
        let assignment = assignment.map(|partitions| {
            let topics = indexes_by_topic(&partitions)
                .into_iter()
                .map(|(id, indexes)| TopicPartitions::default().with_topic_id(id.uuid()).with_partitions(indexes));
            Assignment::default().with_topic_partitions(topics.collect())
        });
        response
            .with_member_id(Some(member_id.into()))
            .with_member_epoch(member_epoch)
            .with_heartbeat_interval_ms(heartbeat_interval.as_millis() as i32)
            .with_assignment(assignment)
    }
}

/// Authorizes and validates the request, and converts it to the coordinator's type.
fn parse_heartbeat(
    context: &RequestContext<'_>,
    request: &ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerHeartbeat, ApiError> {
    context.service.authorize_with_reason(Operation::Read, Resource::Group(&request.group_id))?;
    for name in request.subscribed_topic_names.iter().flatten() {
        context.service.authorize_with_reason(Operation::Describe, Resource::Topic(name))?;
    }
    if let Some(problem) = find_validation_error(request, context.header.version) {
        return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
    }
    let assignor = |name: &StrBytes| {
        let allowed =
            Assignor::from_name(name).filter(|&assignor| context.broker.config.groups.consumers.allows(assignor));
        allowed.ok_or_else(|| {
            ApiError::new(ErrorCode::UnsupportedAssignor, format!("{name} is not in group.consumer.assignors."))
        })
    };
    let owned_partitions = request.topic_partitions.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|&index| PartitionId::new(topic.topic_id.into(), index)))
            .collect()
    });
    Ok(ConsumerHeartbeat {
        identity: member_identity(&request.member_id, &request.instance_id),
        member_epoch: request.member_epoch,
        client_id: context.header.client_id.to_string(),
        client_host: context.client_host(),
        rack: request.rack_id.as_ref().map(StrBytes::to_string),
        rebalance_timeout: (request.rebalance_timeout_ms != UNCHANGED_TIMEOUT)
            .then(|| duration_from_millis(request.rebalance_timeout_ms)),
        topics: request
            .subscribed_topic_names
            .as_ref()
            .map(|names| names.iter().map(|name| name.to_string()).collect()),
        pattern: request.subscribed_topic_regex.as_ref().map(StrBytes::to_string),
        assignor: request.server_assignor.as_ref().map(assignor).transpose()?,
        owned_partitions,
        viewer: context.service.viewer(),
    })
}

/// Returns the message for the first rule that `request` breaks, if any.
fn find_validation_error(request: &ConsumerGroupHeartbeatRequest, version: i16) -> Option<&'static str> {
    let member_epoch = request.member_epoch;
    let is_blank = |text: &StrBytes| text.trim().is_empty();
    let is_joining = member_epoch == JOIN_EPOCH;
    let needs_member_id = version >= 1 || member_epoch > 0 || member_epoch == LEAVE_EPOCH;
    let has_no_subscription = request.subscribed_topic_names.is_none() && request.subscribed_topic_regex.is_none();
    let rules = [
        (needs_member_id && is_blank(&request.member_id), "The member id is empty."),
        (is_blank(&request.group_id), "The group id is empty."),
        (request.instance_id.as_ref().is_some_and(is_blank), "The instance id is empty."),
        (request.rack_id.as_ref().is_some_and(is_blank), "The rack is empty."),
        (
            is_joining && request.rebalance_timeout_ms == UNCHANGED_TIMEOUT,
            "A joining member must give its rebalance timeout.",
        ),
        (
            is_joining && request.topic_partitions.as_ref().is_none_or(|owned_partitions| !owned_partitions.is_empty()),
            "A joining member must give an empty list of partitions.",
        ),
        (is_joining && has_no_subscription, "A joining member must give topics or a pattern."),
        (
            member_epoch == STATIC_LEAVE_EPOCH && request.instance_id.is_none(),
            "Only a static member can leave with the epoch -2.",
        ),
        (member_epoch < STATIC_LEAVE_EPOCH, "The member epoch is below -2."),
    ];
    rules.into_iter().find_map(|(is_broken, problem)| is_broken.then_some(problem))
}
