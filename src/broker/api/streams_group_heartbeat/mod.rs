//! StreamsGroupHeartbeat (KIP-1071). v1 has a wider recovery lag, and may tell a member that it lacks client tags.

mod request;

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_coordinator::{
    EndpointPartitions, StreamsHeartbeatResult, StreamsStatus, StreamsStatusCode, TaskRole, TaskSet,
    partitions_by_subtopology,
};
use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::streams_group_heartbeat_response::{
    Endpoint, EndpointToPartitions, Status, TaskIds, TopicPartition,
};
use kafka_protocol::messages::{StreamsGroupHeartbeatRequest, StreamsGroupHeartbeatResponse};

use super::{Handler, RequestContext};
use crate::service::MutationQuota;

impl Handler for StreamsGroupHeartbeatRequest {
    async fn handle(self, context: &RequestContext<'_>) -> StreamsGroupHeartbeatResponse {
        match heartbeat(context, &self).await {
            Ok(result) => build_response(result, context.header.version).with_member_id(self.member_id),
            Err(error) => StreamsGroupHeartbeatResponse::default()
                .with_error_code(error.wire_code())
                .with_error_message(error.wire_message()),
        }
    }
}

/// Runs the heartbeat, and then creates the internal topics that the group lacks.
async fn heartbeat(
    context: &RequestContext<'_>,
    request: &StreamsGroupHeartbeatRequest,
) -> Result<StreamsHeartbeatResult, ApiError> {
    let heartbeat = request::parse_heartbeat(context, request)?;
    let mut result = context.broker.group_coordinator.streams_heartbeat(&request.group_id, heartbeat).await?;
    let missing_topics = std::mem::take(&mut result.missing_topics);
    let quota = MutationQuota { tracker: context.quotas, can_refuse: true };
    let status = result.statuses.iter_mut().find(|status| status.code == StreamsStatusCode::MissingInternalTopics);
    if let Some(status) = status
        && let Some(refusals) = context.service.create_streams_topics(missing_topics, quota).await
    {
        status.detail += &format!(". Cannot create {refusals}");
    }
    Ok(result)
}

fn build_response(result: StreamsHeartbeatResult, version: i16) -> StreamsGroupHeartbeatResponse {
    // A client of v0 fails on a status that it does not know.
    let is_understood = |status: &StreamsStatus| version >= 1 || status.code != StreamsStatusCode::MissingClientTags;
    let statuses = result.statuses.into_iter().filter(is_understood).map(|StreamsStatus { code, detail }| {
        Status::default().with_status_code(code as i8).with_status_detail(detail.into())
    });
    let tasks = |role| result.assignment.as_ref().map(|assignment| task_ids(assignment, role));
    let endpoints = result.endpoints.map(|endpoints| endpoints.into_iter().map(endpoint_to_partitions).collect());
    // As in Kafka, v0's own field for the recovery lag stays 0.
    let recovery_lag = result.acceptable_recovery_lag.filter(|_| version >= 1);
    StreamsGroupHeartbeatResponse::default()
        .with_member_epoch(result.member_epoch)
        .with_heartbeat_interval_ms(result.heartbeat_interval.as_millis() as i32)
        .with_task_offset_interval_ms(result.task_offset_interval.as_millis() as i32)
        .with_acceptable_recovery_lag(recovery_lag.unwrap_or(-1))
        .with_status(Some(statuses.collect()))
        .with_active_tasks(tasks(TaskRole::Active))
        .with_standby_tasks(tasks(TaskRole::Standby))
        .with_warmup_tasks(tasks(TaskRole::Warmup))
        .with_endpoint_information_epoch(result.endpoint_epoch)
        .with_partitions_by_user_endpoint(endpoints)
}

fn task_ids(tasks: &TaskSet, role: TaskRole) -> Vec<TaskIds> {
    let subtopologies = partitions_by_subtopology(tasks, role).into_iter();
    subtopologies
        .map(|(id, indexes)| TaskIds::default().with_subtopology_id(text(id)).with_partitions(indexes))
        .collect()
}

fn endpoint_to_partitions(
    EndpointPartitions { endpoint, active, standby }: EndpointPartitions,
) -> EndpointToPartitions {
    let topic_partitions = |topics: BTreeMap<Arc<str>, Vec<i32>>| {
        let topics = topics.into_iter();
        topics
            .map(|(name, indexes)| TopicPartition::default().with_topic(text(&name)).with_partitions(indexes))
            .collect()
    };
    EndpointToPartitions::default()
        .with_user_endpoint(Endpoint::default().with_host(endpoint.host.into()).with_port(endpoint.port))
        .with_active_partitions(topic_partitions(active))
        .with_standby_partitions(topic_partitions(standby))
}
