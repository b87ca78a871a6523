//! The streams group protocol of KIP-1071. Floodmark's assignor is its own, so each step has one right assignment.

use floodmark_wire::text;
use kafka_protocol::messages::streams_group_heartbeat_request::{
    CopartitionGroup, Endpoint, KeyValue, Subtopology, TaskIds, TaskOffset, TopicInfo, Topology,
};
use kafka_protocol::messages::*;

use super::classic_groups::ClassicGroupMember;
use super::committed_offsets::{delete_groups, delete_offsets, describe_group};
use super::consumer_groups::{ConsumerProtocolMember, describe_consumer_group};
use super::settings::{GROUP_RESOURCE, SET, configure_group, describe_configs, incremental_alter_configs};
use crate::client::ParityClient;
use crate::requests::*;

/// A stream thread in a process of its own.
#[derive(Clone)]
pub struct StreamsMember {
    group: &'static str,
    id: &'static str,
    subtopologies: Vec<Subtopology>,
    epoch: i32,
    endpoint_epoch: i32,
}

impl StreamsMember {
    pub fn new(group: &'static str, id: &'static str, subtopologies: Vec<Subtopology>) -> Self {
        Self { group, id, subtopologies, epoch: 0, endpoint_epoch: 0 }
    }

    fn heartbeat(&self) -> StreamsGroupHeartbeatRequest {
        StreamsGroupHeartbeatRequest::default()
            .with_group_id(text(self.group))
            .with_member_id(text(self.id))
            .with_member_epoch(self.epoch)
            .with_endpoint_information_epoch(self.endpoint_epoch)
    }

    pub fn join(&self) -> StreamsGroupHeartbeatRequest {
        self.heartbeat_owning(&[], &[])
            .with_member_epoch(0)
            .with_rebalance_timeout_ms(60_000)
            .with_process_id(Some(text(self.id)))
            .with_topology(Some(Topology::default().with_subtopologies(self.subtopologies.clone())))
    }

    fn join_with_endpoint(&self, port: u16) -> StreamsGroupHeartbeatRequest {
        self.join().with_user_endpoint(Some(Endpoint::default().with_host(text(self.id)).with_port(port)))
    }

    /// A heartbeat that reports these tasks of the subtopology `0` as owned.
    fn heartbeat_owning(&self, active: &[i32], standby: &[i32]) -> StreamsGroupHeartbeatRequest {
        let list = |partitions: &[i32]| {
            let tasks = TaskIds::default().with_subtopology_id(text("0")).with_partitions(partitions.to_vec());
            Some(if partitions.is_empty() { Vec::new() } else { vec![tasks] })
        };
        self.heartbeat().with_active_tasks(list(active)).with_standby_tasks(list(standby)).with_warmup_tasks(list(&[]))
    }

    /// Sends the heartbeat that `request` builds, records the response, and adopts its epochs.
    async fn record(
        &mut self,
        client: &mut ParityClient,
        step: &str,
        request: impl FnOnce(&Self) -> StreamsGroupHeartbeatRequest,
    ) {
        let response = client.record_latest(step, request(self)).await;
        self.epoch = response.member_epoch;
        self.endpoint_epoch = response.endpoint_information_epoch;
    }

    fn commit(&self, topic: TestTopic, epoch: i32) -> OffsetCommitRequest {
        topic.commit(self.group, 5).with_member_id(text(self.id)).with_generation_id_or_member_epoch(epoch)
    }
}

pub fn reading(id: &str, topics: &[&str]) -> Subtopology {
    Subtopology::default().with_subtopology_id(text(id)).with_source_topics(topics.iter().map(|it| text(it)).collect())
}

pub fn internal_topic(name: &str) -> TopicInfo {
    TopicInfo::default().with_name(text(name))
}

pub fn describe_streams_group(id: &str) -> StreamsGroupDescribeRequest {
    StreamsGroupDescribeRequest::default().with_group_ids(vec![text(id)])
}

pub fn update_description(group: &str) -> StreamsGroupTopologyDescriptionUpdateRequest {
    StreamsGroupTopologyDescriptionUpdateRequest::default().with_group_id(text(group)).with_member_id(text("a"))
}

fn pair(key: &str, value: &str) -> KeyValue {
    KeyValue::default().with_key(text(key)).with_value(text(value))
}

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("clicks", 1, &[]).await;
    client.create_topic("views", 3, &[]).await;
    client.create_topic("clicks-log", 1, &[]).await;
    client.connect_to_group_coordinator().await;
    configure_group(client, "pair", &[("streams.num.standby.replicas", "1")]).await;
    configure_group(client, "tagged", &[("streams.rack.aware.assignment.tags", "zone")]).await;
    configure_group(client, "slow", &[("streams.initial.rebalance.delay.ms", "600000")]).await;
    settings(client).await;
    refusals(client).await;
    statuses(client).await;
    internal_topics(client).await;
    standbys_and_offsets(client, topic).await;
    static_members(client).await;
    other_kinds(client, topic).await;
    client.connect_to(client.node % 3 + 1).await;
    client.record_latest("heartbeat elsewhere", StreamsMember::new("pair", "a", Vec::new()).join()).await;
    client.record_latest("describe elsewhere", describe_streams_group("pair")).await;
}

async fn settings(client: &mut ParityClient) {
    let group = (GROUP_RESOURCE, "pair");
    let keys = [
        "streams.session.timeout.ms",
        "streams.heartbeat.interval.ms",
        "streams.num.standby.replicas",
        "streams.initial.rebalance.delay.ms",
        "streams.assignment.interval.ms",
        "streams.rack.aware.assignment.tags",
    ];
    client.record_latest("settings", describe_configs(group, &keys)).await;
    for (key, value) in [
        ("streams.session.timeout.ms", "10"),
        ("streams.heartbeat.interval.ms", "15001"),
        ("streams.num.standby.replicas", "3"),
        ("streams.assignment.interval.ms", "15001"),
        ("streams.task.offset.interval.ms", "10"),
        ("streams.num.warmup.replicas", "21"),
        ("streams.assignor.name", "odd"),
        ("streams.assignor.name", "sticky"),
    ] {
        let request = incremental_alter_configs(group, &[(SET, key, Some(value))]).with_validate_only(true);
        client.record_latest(&format!("{key}={value}"), request).await;
    }
}

async fn refusals(client: &mut ParityClient) {
    let source = || reading("0", &["clicks"]);
    let member = StreamsMember::new("fussy", "a", vec![source()]);
    let join_with = |subtopology| StreamsMember::new("fussy", "a", vec![subtopology]).join();
    let sized_changelog = vec![internal_topic("clicks-log").with_partitions(1)];
    let refused = [
        ("no group id", member.join().with_group_id(text(""))),
        ("no member id", member.join().with_member_id(text(""))),
        ("empty instance id", member.join().with_instance_id(Some(text("")))),
        ("empty rack", member.join().with_rack_id(Some(text("")))),
        ("no rebalance timeout", member.join().with_rebalance_timeout_ms(-1)),
        ("no list of tasks", member.join().with_standby_tasks(None)),
        ("joining with tasks", member.join().with_active_tasks(member.heartbeat_owning(&[0], &[]).active_tasks)),
        ("no topology", member.join().with_topology(None)),
        ("a late topology", member.join().with_member_epoch(1)),
        ("some lists", member.heartbeat_owning(&[], &[]).with_member_epoch(1).with_warmup_tasks(None)),
        ("away with no instance", member.heartbeat().with_member_epoch(-2)),
        ("odd epoch", member.heartbeat().with_member_epoch(-3)),
        ("heartbeat to no group", member.heartbeat().with_member_epoch(1)),
        ("leave no group", member.heartbeat().with_member_epoch(-1)),
        ("a pattern", join_with(source().with_source_topic_regex(vec![text("c.*")]))),
        ("no source", join_with(reading("0", &[]))),
        ("bad topic name", join_with(reading("0", &["a b"]))),
        ("the offsets topic", join_with(reading("0", &["__consumer_offsets"]))),
        ("a sized changelog", join_with(source().with_state_changelog_topics(sized_changelog))),
        ("nobody writes", join_with(source().with_repartition_source_topics(vec![internal_topic("void")]))),
    ];
    for (step, request) in refused {
        client.record_latest(step, request).await;
    }
    client.record_all_versions("describe no group", |_| describe_streams_group("fussy")).await;
    client.record_latest("describe no id", describe_streams_group("")).await;
    client.record_latest("update a description", update_description("fussy")).await;
}

async fn statuses(client: &mut ParityClient) {
    let lost = StreamsMember::new("lost", "a", vec![reading("0", &["clicks", "nowhere"])]);
    client.record_all_versions("a missing source", |_| lost.join()).await;
    client.record_latest("describe a missing source", describe_streams_group("lost")).await;
    let joined = vec![CopartitionGroup::default().with_source_topics(vec![0, 1])];
    let uneven = reading("0", &["clicks", "views"]).with_copartition_groups(joined);
    client.record_latest("an uneven join", StreamsMember::new("uneven", "a", vec![uneven]).join()).await;

    let member = |group, id| StreamsMember::new(group, id, vec![reading("0", &["clicks"])]);
    client.record_all_versions("a missing tag", |_| member("tagged", "a").join()).await;
    let tags = Some(vec![pair("zone", "x")]);
    client.record_latest("a tag", member("tagged", "a").join().with_client_tags(tags)).await;
    client.record_latest("a delay", member("slow", "a").join()).await;
    client.record_latest("describe a delay", describe_streams_group("slow")).await;

    let mut newer = member("newer", "a").join();
    newer.topology.as_mut().unwrap().epoch = 1;
    client.record_latest("a newer topology", newer).await;
    client.record_latest("a stale topology", member("newer", "b").join()).await;
    let other = StreamsMember::new("tagged", "b", vec![reading("0", &["views"])]);
    client.record_latest("another topology", other.join()).await;
}

async fn internal_topics(client: &mut ParityClient) {
    let changelog = internal_topic("join-log").with_topic_configs(vec![pair("cleanup.policy", "compact")]);
    let joined = CopartitionGroup::default().with_source_topics(vec![0]).with_repartition_source_topics(vec![0]);
    let subtopologies = vec![
        reading("0", &["clicks"]).with_repartition_sink_topics(vec![text("by-view")]),
        reading("1", &["views"])
            .with_repartition_source_topics(vec![internal_topic("by-view").with_replication_factor(-1)])
            .with_state_changelog_topics(vec![changelog])
            .with_copartition_groups(vec![joined]),
    ];
    let mut member = StreamsMember::new("join", "a", subtopologies);
    member.record(client, "missing internal topics", |member| member.join_with_endpoint(1)).await;
    client.wait_for_partition_count("by-view", 3).await;
    client.wait_for_partition_count("join-log", 3).await;
    client.connect_to_group_coordinator().await;
    // The coordinator may see the new topics later than the rest of its broker does.
    let has_tasks = |response: &StreamsGroupHeartbeatResponse| response.active_tasks.is_some();
    let assigned = client.retry_until(1, &member.heartbeat(), has_tasks).await;
    client.record_response::<StreamsGroupHeartbeatRequest>("all the tasks", 1, &assigned);
    let describe = |version| describe_streams_group("join").with_include_topology_description(version >= 1);
    client.record_all_versions("describe a join", describe).await;
    client.record_latest("a changelog's settings", describe_configs((2, "join-log"), &["cleanup.policy"])).await;
}

async fn standbys_and_offsets(client: &mut ParityClient, topic: TestTopic) {
    let counting = vec![reading("0", &["clicks"]).with_state_changelog_topics(vec![internal_topic("clicks-log")])];
    let mut first = StreamsMember::new("pair", "a", counting.clone());
    let mut second = StreamsMember::new("pair", "b", counting);
    first.record(client, "the first joins", |member| member.join_with_endpoint(1)).await;
    let first_epoch = first.epoch;
    second.record(client, "the second joins", |member| member.join_with_endpoint(2)).await;
    client.record_latest("describe while reconciling", describe_streams_group("pair")).await;
    first.record(client, "the first catches up", |member| member.heartbeat_owning(&[0], &[])).await;
    let offsets = Some(vec![TaskOffset::default().with_subtopology_id(text("0")).with_offset(7)]);
    let report = second.heartbeat_owning(&[], &[0]).with_task_offsets(offsets.clone()).with_task_end_offsets(offsets);
    client.record_all_versions("report offsets", |_| report.clone()).await;
    let describe = describe_streams_group("pair").with_include_authorized_operations(true);
    client.record_latest("describe when stable", describe).await;
    let list = ListGroupsRequest::default().with_types_filter(vec![text("Streams")]);
    client.record_latest("list", list).await;

    client.record_latest("an unknown task", first.heartbeat_owning(&[1], &[])).await;
    client.record_latest("a future epoch", first.heartbeat().with_member_epoch(99)).await;
    client.record_latest("an unknown member", first.heartbeat().with_member_id(text("z"))).await;
    client.record_versions("commit", 8..=10, |_| first.commit(topic, first.epoch)).await;
    client.record_latest("commit in an earlier epoch", first.commit(topic, first_epoch)).await;
    client.record_latest("commit for a standby in an earlier epoch", second.commit(topic, first_epoch)).await;
    client.record_latest("commit in a future epoch", first.commit(topic, 99)).await;
    client.record_latest("commit from outside", topic.commit("pair", 1)).await;
    client.record_at("offsets", 9, fetch_offsets("pair", None, 9)).await;
    client.record_latest("delete offsets in use", delete_offsets("pair", &[topic])).await;
    client.record_latest("delete a group in use", delete_groups(&["pair"])).await;

    let leave = |member: &StreamsMember| member.heartbeat().with_member_epoch(-1);
    client.record_latest("the first shuts down", leave(&first).with_shutdown_application(true)).await;
    second.record(client, "the standby takes over", |member| member.heartbeat_owning(&[], &[0])).await;
    client.record_at("the second leaves", 0, leave(&second)).await;
    client.record_latest("describe when empty", describe_streams_group("pair")).await;
    client.record_latest("delete offsets", delete_offsets("pair", &[topic])).await;
    client.record_latest("delete the group", delete_groups(&["pair"])).await;
    client.record_latest("describe when deleted", describe_streams_group("pair")).await;
}

async fn static_members(client: &mut ParityClient) {
    let as_instance = |request: StreamsGroupHeartbeatRequest| {
        request.with_instance_id(Some(text("box"))).with_process_id(Some(text("process")))
    };
    let mut old = StreamsMember::new("boxed", "a", vec![reading("0", &["views"])]);
    let mut new = StreamsMember { id: "b", ..old.clone() };
    old.record(client, "a static member joins", |member| as_instance(member.join())).await;
    client.record_latest("its instance id is taken", as_instance(new.join())).await;
    client.record_latest("it pauses", as_instance(old.heartbeat().with_member_epoch(-2))).await;
    client.record_latest("describe a pause", describe_streams_group("boxed")).await;
    new.record(client, "its successor joins", |member| as_instance(member.join())).await;
    client.record_latest("it is fenced", as_instance(old.heartbeat())).await;
}

async fn other_kinds(client: &mut ParityClient, topic: TestTopic) {
    let streams = |group| StreamsMember::new(group, "a", vec![reading("0", &["clicks"])]);
    let mut classic = ClassicGroupMember::new("mixed", topic);
    let consumer = ConsumerProtocolMember::new("mixed", "c", topic);
    client.call_unrecorded(9, &topic.commit("mixed", 3)).await;
    client.record_latest("replace an empty classic group", streams("mixed").join()).await;
    client.record_at("classic join", 3, classic.join()).await;
    client.record_latest("classic sync", classic.sync(&[0])).await;
    client.record_latest("classic heartbeat", classic.heartbeat()).await;
    client.record_at("classic leave", 5, classic.leave(5)).await;
    client.record_versions("classic describe", 5..=6, |_| describe_group("mixed")).await;
    client.record_latest("consumer join", consumer.join()).await;
    client.record_latest("consumer describe", describe_consumer_group("mixed")).await;
    client.record_latest("leave", streams("mixed").heartbeat().with_member_epoch(-1)).await;
    client.record_latest("consumer join when empty", consumer.join()).await;
    classic.record_join(client, "classic join when empty", 3).await;
    client.record_latest("join a classic group", streams("mixed").join()).await;
    // Kafka describes only what it has committed.
    client.retry_until(1, &describe_streams_group("mixed"), |response| response.groups[0].error_code != 0).await;
    client.record_latest("describe a classic group", describe_streams_group("mixed")).await;
    client.record_at("the offsets remain", 9, fetch_offsets("mixed", None, 9)).await;

    client.call_unrecorded(1, &ConsumerProtocolMember::new("modern", "c", topic).join()).await;
    client.record_latest("join a consumer group", streams("modern").join()).await;
}
