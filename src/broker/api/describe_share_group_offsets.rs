//! DescribeShareGroupOffsets, which gives a share group's start offsets. v1 adds the lag.

use std::collections::BTreeMap;

use floodmark_metadata::MetadataImage;
use floodmark_security::{Operation, Resource};
use floodmark_share::QueueReport;
use floodmark_wire::{ApiError, ErrorCode, Offset, PartitionId, text};
use kafka_protocol::messages::describe_share_group_offsets_request::{
    DescribeShareGroupOffsetsRequestGroup as RequestedGroup, DescribeShareGroupOffsetsRequestTopic as RequestedTopic,
};
use kafka_protocol::messages::describe_share_group_offsets_response::{
    DescribeShareGroupOffsetsResponseGroup as DescribedGroup,
    DescribeShareGroupOffsetsResponsePartition as DescribedPartition,
    DescribeShareGroupOffsetsResponseTopic as DescribedTopic,
};
use kafka_protocol::messages::{DescribeShareGroupOffsetsRequest, DescribeShareGroupOffsetsResponse};

use super::common::errors::code_and_message;
use super::common::share_sessions::by_topic;
use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

const UNKNOWN_LAG: i64 = -1;

impl Handler for DescribeShareGroupOffsetsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeShareGroupOffsetsResponse {
        let describe = async |RequestedGroup { group_id, topics, .. }| {
            let outcome = describe_topics(context, &group_id, topics).await;
            let group = DescribedGroup::default().with_group_id(group_id);
            match outcome {
                Ok(topics) => group.with_topics(topics),
                Err(error) => group.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        };
        let groups = deduplicate(self.groups, |group| group.group_id.clone());
        DescribeShareGroupOffsetsResponse::default()
            .with_groups(run_concurrently(groups.into_iter().map(describe).collect()).await)
    }
}

/// Without `requested`, describes all the group's topics that the caller may describe.
async fn describe_topics(
    context: &RequestContext<'_>,
    group: &str,
    requested: Option<Vec<RequestedTopic>>,
) -> Result<Vec<DescribedTopic>, ApiError> {
    context.service.authorize_with_reason(Operation::Describe, Resource::Group(group))?;
    let reports = match context.broker.shares.describe(group).await {
        // As in Kafka, any other group is described like a share group that has read nothing.
        Err(error) if error.code() == ErrorCode::GroupIdNotFound => Vec::new(),
        reports => reports?,
    };
    let reports = BTreeMap::from_iter(reports.into_iter().map(|report| (report.partition, report)));
    let image = context.broker.replicas.image();
    if let Some(requested) = requested {
        return Ok(requested.into_iter().map(|topic| describe_requested(context, topic, &reports, &image)).collect());
    }
    let partitions = reports.iter().map(|(&id, report)| (id, describe_partition(context, id.index, Some(report))));
    let topics = by_topic(partitions).into_iter().filter_map(|(id, partitions)| {
        let name = &image.topic(id)?.name;
        let topic = DescribedTopic::default().with_topic_name(text(name)).with_topic_id(id.uuid());
        context
            .service
            .is_allowed(Operation::Describe, Resource::Topic(name))
            .then(|| topic.with_partitions(partitions))
    });
    Ok(topics.collect())
}

fn describe_requested(
    context: &RequestContext<'_>,
    RequestedTopic { topic_name, partitions, .. }: RequestedTopic,
    reports: &BTreeMap<PartitionId, QueueReport>,
    image: &MetadataImage,
) -> DescribedTopic {
    let permission = context.service.authorize(Operation::Describe, Resource::Topic(&topic_name));
    let id = image.topic_named(&topic_name).filter(|_| permission.is_ok()).map(|topic| topic.id);
    let (code, message) = code_and_message(permission.map_err(Into::into));
    let partitions = partitions.into_iter().map(|index| {
        let report = id.and_then(|id| reports.get(&PartitionId::new(id, index)));
        describe_partition(context, index, report).with_error_code(code).with_error_message(message.clone())
    });
    DescribedTopic::default()
        .with_topic_name(topic_name.clone())
        .with_topic_id(id.unwrap_or_default().uuid())
        .with_partitions(partitions.collect())
}

fn describe_partition(context: &RequestContext<'_>, index: i32, report: Option<&QueueReport>) -> DescribedPartition {
    let lag = report.and_then(|report| report.lag).filter(|_| context.header.version >= 1);
    DescribedPartition::default()
        .with_partition_index(index)
        .with_start_offset(Offset::to_wire(report.and_then(|report| report.start_offset)))
        .with_leader_epoch(report.and_then(|report| report.leader_epoch).unwrap_or_default().0)
        .with_lag(lag.unwrap_or(UNKNOWN_LAG))
}
