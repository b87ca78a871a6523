//! Authorizes and validates a StreamsGroupHeartbeat request, and converts it to the coordinator's type.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_coordinator::{
    CopartitionGroup, Endpoint, InternalTopic, JOIN_EPOCH, STATIC_LEAVE_EPOCH, StreamsHeartbeat, Subtopology,
    TaskOffsets, TaskRole, TaskSet, Topology, collect_task_offsets, collect_tasks, invalid_topology,
};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;
use kafka_protocol::messages::{StreamsGroupHeartbeatRequest, TopicName, streams_group_heartbeat_request as wire};
use kafka_protocol::protocol::StrBytes;

use crate::api::RequestContext;
use crate::api::common::ids::member_identity;
use crate::api::common::timeouts::duration_from_millis;
use crate::service::invalid_request;

const UNCHANGED_TIMEOUT: i32 = -1;

pub fn parse_heartbeat(
    context: &RequestContext<'_>,
    request: &StreamsGroupHeartbeatRequest,
) -> Result<StreamsHeartbeat, ApiError> {
    context.service.authorize_with_reason(Operation::Read, Resource::Group(&request.group_id))?;
    let topology = request.topology.as_ref().map(parse_topology).transpose()?;
    for name in topology.iter().flat_map(Topology::topic_names) {
        context.service.authorize_with_reason(Operation::Describe, Resource::Topic(name))?;
    }
    if let Some(problem) = find_validation_error(request) {
        return Err(invalid_request(problem));
    }
    let endpoint = |endpoint: &wire::Endpoint| Endpoint { host: endpoint.host.to_string(), port: endpoint.port };
    Ok(StreamsHeartbeat {
        identity: member_identity(&request.member_id, &request.instance_id),
        member_epoch: request.member_epoch,
        endpoint_epoch: request.endpoint_information_epoch,
        client_id: context.header.client_id.to_string(),
        client_host: context.client_host(),
        rack: request.rack_id.as_ref().map(StrBytes::to_string),
        rebalance_timeout: (request.rebalance_timeout_ms != UNCHANGED_TIMEOUT)
            .then(|| duration_from_millis(request.rebalance_timeout_ms)),
        topology: topology.map(Arc::new),
        owned_tasks: parse_owned_tasks(request)?,
        process_id: request.process_id.as_deref().map(Arc::from),
        endpoint: request.user_endpoint.as_ref().map(endpoint),
        tags: request.client_tags.as_deref().map(parse_pairs),
        task_offsets: request.task_offsets.as_deref().map(parse_task_offsets).transpose()?,
        task_end_offsets: request.task_end_offsets.as_deref().map(parse_task_offsets).transpose()?,
        requests_shutdown: request.shutdown_application,
    })
}

/// Returns the message for the first rule that `request` breaks, if any.
fn find_validation_error(request: &StreamsGroupHeartbeatRequest) -> Option<&'static str> {
    let member_epoch = request.member_epoch;
    let is_blank = |text: &StrBytes| text.trim().is_empty();
    let is_joining = member_epoch == JOIN_EPOCH;
    let lists = task_lists(request);
    let has_empty_lists = lists.iter().all(|list| list.is_some_and(<[_]>::is_empty));
    let has_some_lists = lists.iter().any(Option::is_some) && lists.iter().any(Option::is_none);
    let rules = [
        (is_blank(&request.member_id), "The member id is empty."),
        (is_blank(&request.group_id), "The group id is empty."),
        (request.instance_id.as_ref().is_some_and(is_blank), "The instance id is empty."),
        (request.rack_id.as_ref().is_some_and(is_blank), "The rack is empty."),
        (
            is_joining && request.rebalance_timeout_ms == UNCHANGED_TIMEOUT,
            "A joining member must give its rebalance timeout.",
        ),
        (is_joining && !has_empty_lists, "A joining member must give three empty lists of tasks."),
        (is_joining != request.topology.is_some(), "A member must give its topology when it joins, and only then."),
        (
            member_epoch == STATIC_LEAVE_EPOCH && request.instance_id.is_none(),
            "Only a static member can leave with the epoch -2.",
        ),
        (member_epoch < STATIC_LEAVE_EPOCH, "The member epoch is below -2."),
        (has_some_lists, "A member must give all three lists of tasks, or none."),
    ];
    rules.into_iter().find_map(|(is_broken, problem)| is_broken.then_some(problem))
}

/// The lists of owned tasks, in the order of [`TaskRole::ALL`].
fn task_lists(request: &StreamsGroupHeartbeatRequest) -> [Option<&[wire::TaskIds]>; 3] {
    [&request.active_tasks, &request.standby_tasks, &request.warmup_tasks].map(Option::as_deref)
}

fn parse_owned_tasks(request: &StreamsGroupHeartbeatRequest) -> Result<Option<TaskSet>, ApiError> {
    let [Some(active), Some(standby), Some(warmup)] = task_lists(request) else { return Ok(None) };
    let by_role = TaskRole::ALL.into_iter().zip([active, standby, warmup]);
    let lists =
        by_role.flat_map(|(role, list)| list.iter().map(move |ids| (role, &*ids.subtopology_id, &*ids.partitions)));
    collect_tasks(lists).map(Some)
}

fn parse_task_offsets(offsets: &[wire::TaskOffset]) -> Result<Arc<TaskOffsets>, ApiError> {
    let entries = offsets.iter().map(|entry| (&*entry.subtopology_id, entry.partition, entry.offset));
    collect_task_offsets(entries).map(Arc::new)
}

fn parse_topology(requested: &wire::Topology) -> Result<Topology, ApiError> {
    let mut topology = Topology { epoch: requested.epoch, subtopologies: BTreeMap::new() };
    for subtopology in &requested.subtopologies {
        if !subtopology.source_topic_regex.is_empty() {
            return Err(invalid_request("A streams group cannot read topics by pattern. Use group.protocol=classic."));
        }
        let id = &*subtopology.subtopology_id;
        if topology.subtopologies.insert(id.into(), parse_subtopology(subtopology)).is_some() {
            return Err(invalid_topology(format!("Two subtopologies have the id {id:.300?}.")));
        }
    }
    topology.check()?;
    Ok(topology)
}

fn parse_subtopology(subtopology: &wire::Subtopology) -> Subtopology {
    let names = |names: &[TopicName]| names.iter().map(|name| name.to_string()).collect();
    let internal_topic = |topic: &wire::TopicInfo| InternalTopic {
        name: topic.name.to_string(),
        partitions: topic.partitions,
        replication_factor: topic.replication_factor,
        configs: parse_pairs(&topic.topic_configs),
    };
    let copartition_group = |group: &wire::CopartitionGroup| CopartitionGroup {
        source_topics: group.source_topics.clone(),
        repartition_sources: group.repartition_source_topics.clone(),
    };
    Subtopology {
        source_topics: names(&subtopology.source_topics),
        repartition_sources: subtopology.repartition_source_topics.iter().map(internal_topic).collect(),
        repartition_sinks: names(&subtopology.repartition_sink_topics),
        changelogs: subtopology.state_changelog_topics.iter().map(internal_topic).collect(),
        copartition_groups: subtopology.copartition_groups.iter().map(copartition_group).collect(),
    }
}

fn parse_pairs(pairs: &[wire::KeyValue]) -> BTreeMap<String, String> {
    pairs.iter().map(|pair| (pair.key.to_string(), pair.value.to_string())).collect()
}
