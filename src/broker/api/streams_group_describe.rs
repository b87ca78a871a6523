//! StreamsGroupDescribe. v1 names the assignor, and can ask for a full description of the topology. Kafka keeps those
//! in a Java plugin, so there is none here.

use std::collections::BTreeMap;

use floodmark_coordinator::{
    GroupDescription, InternalTopic, StreamsGroupDescription, StreamsMemberDescription, TaskId, TaskOffsets, TaskRole,
    TaskSet, partitions_by_subtopology,
};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::streams_group_describe_response::{
    Assignment, DescribedGroup, Endpoint, KeyValue, Member, Subtopology, TaskIds, TaskOffset, TopicInfo, Topology,
};
use kafka_protocol::messages::{GroupId, StreamsGroupDescribeRequest, StreamsGroupDescribeResponse};

use super::{Handler, RequestContext};
use crate::service::duplicates::deduplicate;
use crate::service::run_concurrently;

const ASSIGNOR_NAME: &str = "sticky";
const DESCRIPTION_NOT_REQUESTED: i8 = 0;
const DESCRIPTION_NOT_STORED: i8 = 1;

impl Handler for StreamsGroupDescribeRequest {
    async fn handle(self, context: &RequestContext<'_>) -> StreamsGroupDescribeResponse {
        let description_status =
            if self.include_topology_description { DESCRIPTION_NOT_STORED } else { DESCRIPTION_NOT_REQUESTED };
        let describe = async |id: GroupId| match find_group(context, &id).await {
            Ok(group) => {
                let operations =
                    context.service.authorized_operations(Resource::Group(&id), self.include_authorized_operations);
                describe_group(group)
                    .with_group_id(id)
                    .with_authorized_operations(operations)
                    .with_topology_description_status(description_status)
                    .with_assignor_name((context.header.version >= 1).then(|| ASSIGNOR_NAME.into()))
            }
            Err(error) => DescribedGroup::default()
                .with_group_id(id)
                .with_error_code(error.wire_code())
                .with_error_message(error.wire_message()),
        };
        let ids = deduplicate(self.group_ids.clone(), Clone::clone);
        StreamsGroupDescribeResponse::default()
            .with_groups(run_concurrently(ids.into_iter().map(describe).collect()).await)
    }
}

/// Fails unless the caller may describe the group, and all the topics of its topology.
async fn find_group(context: &RequestContext<'_>, id: &str) -> Result<StreamsGroupDescription, ApiError> {
    context.service.authorize_with_reason(Operation::Describe, Resource::Group(id))?;
    if id.is_empty() {
        return Err(ErrorCode::InvalidGroupId.into());
    }
    let group = match context.broker.group_coordinator.describe(id).await? {
        Some(GroupDescription::Streams(group)) => group,
        other => return Err(GroupDescription::not_found_error(id, other.as_ref())),
    };
    let may_describe = |name| context.service.is_allowed(Operation::Describe, Resource::Topic(name));
    if !group.topology.topic_names().into_iter().all(may_describe) {
        let problem = "The group uses a topic that this client may not see.";
        return Err(ApiError::new(ErrorCode::TopicAuthorizationFailed, problem));
    }
    Ok(group)
}

fn describe_group(group: StreamsGroupDescription) -> DescribedGroup {
    DescribedGroup::default()
        .with_topology(Some(describe_topology(&group)))
        .with_group_state(group.listing.state.into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.assignment_epoch)
        .with_members(group.members.into_iter().map(describe_member).collect())
}

/// Until all the topics are right, an internal topic has the partition count that the application stated.
fn describe_topology(StreamsGroupDescription { topology, internal_counts, .. }: &StreamsGroupDescription) -> Topology {
    let sorted_names = |names: &[String]| {
        let mut names = Vec::from_iter(names);
        names.sort();
        names.into_iter().map(|name| text(name)).collect()
    };
    let topic_info = |topic: &InternalTopic| {
        TopicInfo::default()
            .with_name(text(&topic.name))
            .with_partitions(internal_counts.get(&topic.name).copied().unwrap_or(topic.partitions))
            .with_replication_factor(topic.replication_factor)
            .with_topic_configs(key_values(&topic.configs))
    };
    let subtopologies = topology.subtopologies.iter().map(|(id, subtopology)| {
        Subtopology::default()
            .with_subtopology_id(text(id))
            .with_source_topics(sorted_names(&subtopology.source_topics))
            .with_repartition_sink_topics(sorted_names(&subtopology.repartition_sinks))
            .with_state_changelog_topics(subtopology.changelogs.iter().map(topic_info).collect())
            .with_repartition_source_topics(subtopology.repartition_sources.iter().map(topic_info).collect())
    });
    Topology::default().with_epoch(topology.epoch).with_subtopologies(Some(subtopologies.collect()))
}

fn describe_member(
    StreamsMemberDescription { member_id, epoch, metadata, assigned, target }: StreamsMemberDescription,
) -> Member {
    let endpoint = metadata.endpoint.map(|it| Endpoint::default().with_host(it.host.into()).with_port(it.port));
    Member::default()
        .with_member_id(member_id.into())
        .with_member_epoch(epoch)
        .with_instance_id(metadata.instance_id.map(Into::into))
        .with_rack_id(metadata.rack.map(Into::into))
        .with_client_id(metadata.client_id.into())
        .with_client_host(metadata.client_host.into())
        .with_topology_epoch(metadata.topology_epoch)
        .with_process_id(text(&metadata.process_id))
        .with_user_endpoint(endpoint)
        .with_client_tags(key_values(&metadata.tags))
        .with_task_offsets(describe_task_offsets(&metadata.task_offsets))
        .with_task_end_offsets(describe_task_offsets(&metadata.task_end_offsets))
        .with_assignment(describe_assignment(&assigned))
        .with_target_assignment(describe_assignment(&target))
}

fn describe_assignment(tasks: &TaskSet) -> Assignment {
    let [active, standby, warmup] = TaskRole::ALL.map(|role| {
        let task_ids = |(id, indexes)| TaskIds::default().with_subtopology_id(text(id)).with_partitions(indexes);
        partitions_by_subtopology(tasks, role).into_iter().map(task_ids).collect()
    });
    Assignment::default().with_active_tasks(active).with_standby_tasks(standby).with_warmup_tasks(warmup)
}

fn describe_task_offsets(offsets: &TaskOffsets) -> Vec<TaskOffset> {
    let describe = |(TaskId { subtopology, partition }, &offset): (&TaskId, &i64)| {
        TaskOffset::default().with_subtopology_id(text(subtopology)).with_partition(*partition).with_offset(offset)
    };
    offsets.iter().map(describe).collect()
}

fn key_values(pairs: &BTreeMap<String, String>) -> Vec<KeyValue> {
    pairs.iter().map(|(key, value)| KeyValue::default().with_key(text(key)).with_value(text(value))).collect()
}
