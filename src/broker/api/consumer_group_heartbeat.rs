//! ConsumerGroupHeartbeat (KIP-848). In v1 the client makes its own member id, and may subscribe by pattern.

use floodmark_config::Assignor;
use floodmark_coordinator::{Beat, BeatReply, by_topic};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;

use super::shared::{identity, millis};
use super::{Call, Handler};

const UNCHANGED_TIMEOUT: i32 = -1;

impl Handler for ConsumerGroupHeartbeatRequest {
    async fn handle(self, call: &Call<'_>) -> ConsumerGroupHeartbeatResponse {
        let response = ConsumerGroupHeartbeatResponse::default();
        let outcome = match beat(call, &self) {
            Ok(beat) => call.broker.groups.consumer_heartbeat(&self.group_id, beat).await,
            Err(error) => Err(error),
        };
        let BeatReply { member_id, epoch, interval, assignment } = match outcome {
            Ok(reply) => reply,
            Err(error) => return response.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
        };
        let assignment = assignment.map(|partitions| {
            let topics = by_topic(&partitions)
                .into_iter()
                .map(|(id, indexes)| TopicPartitions::default().with_topic_id(id.uuid()).with_partitions(indexes));
            Assignment::default().with_topic_partitions(topics.collect())
        });
        response
            .with_member_id(Some(member_id.into()))
            .with_member_epoch(epoch)
            .with_heartbeat_interval_ms(interval.as_millis() as i32)
            .with_assignment(assignment)
    }
}

fn beat(call: &Call<'_>, request: &ConsumerGroupHeartbeatRequest) -> Result<Beat, ApiError> {
    call.authorize_with_reason(Operation::Read, Resource::Group(&request.group_id))?;
    for name in request.subscribed_topic_names.iter().flatten() {
        call.authorize_with_reason(Operation::Describe, Resource::Topic(name))?;
    }
    if let Some(problem) = flaw(request, call.head.version) {
        return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
    }
    let assignor = |name: &StrBytes| {
        let allowed = Assignor::named(name).filter(|&assignor| call.broker.config.groups.consumers.allows(assignor));
        allowed.ok_or_else(|| {
            ApiError::new(ErrorCode::UnsupportedAssignor, format!("{name} is not in group.consumer.assignors."))
        })
    };
    let owned = request.topic_partitions.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|&index| PartitionId::new(topic.topic_id.into(), index)))
            .collect()
    });
    Ok(Beat {
        identity: identity(&request.member_id, &request.instance_id),
        epoch: request.member_epoch,
        client_id: call.head.client_id.to_string(),
        client_host: call.client_host(),
        rack: request.rack_id.as_ref().map(StrBytes::to_string),
        rebalance_timeout: (request.rebalance_timeout_ms != UNCHANGED_TIMEOUT)
            .then(|| millis(request.rebalance_timeout_ms)),
        topics: request
            .subscribed_topic_names
            .as_ref()
            .map(|names| names.iter().map(|name| name.to_string()).collect()),
        pattern: request.subscribed_topic_regex.as_ref().map(StrBytes::to_string),
        assignor: request.server_assignor.as_ref().map(assignor).transpose()?,
        owned,
        viewer: call.viewer(),
    })
}

fn flaw(request: &ConsumerGroupHeartbeatRequest, version: i16) -> Option<&'static str> {
    let (epoch, is_blank) = (request.member_epoch, |text: &StrBytes| text.trim().is_empty());
    let (is_joining, needs_member_id) = (epoch == Beat::JOINING, version >= 1 || epoch > 0 || epoch == Beat::LEAVING);
    let has_no_subscription = request.subscribed_topic_names.is_none() && request.subscribed_topic_regex.is_none();
    let flaws = [
        (needs_member_id && is_blank(&request.member_id), "The member id is empty."),
        (is_blank(&request.group_id), "The group id is empty."),
        (request.instance_id.as_ref().is_some_and(is_blank), "The instance id is empty."),
        (request.rack_id.as_ref().is_some_and(is_blank), "The rack is empty."),
        (is_joining && request.rebalance_timeout_ms == UNCHANGED_TIMEOUT, "A joiner must give its rebalance timeout."),
        (
            is_joining && request.topic_partitions.as_ref().is_none_or(|owned| !owned.is_empty()),
            "A joiner must give an empty list of partitions.",
        ),
        (is_joining && has_no_subscription, "A joiner must give topics or a pattern."),
        (epoch == Beat::AWAY && request.instance_id.is_none(), "Only a static member can leave with the epoch -2."),
        (epoch < Beat::AWAY, "The member epoch is below -2."),
    ];
    flaws.into_iter().find_map(|(is_so, problem)| is_so.then_some(problem))
}
