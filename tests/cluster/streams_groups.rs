//! Tests of what a streams group's member and an operator are told when the group cannot run. `tests/parity` compares
//! the protocol with Kafka's, and `tests/clients/streams.rs` runs a real application.

use floodmark_client::BrokerConnection;
use floodmark_host::{Address, os};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::streams_group_heartbeat_request::{KeyValue, Subtopology, TaskIds, TopicInfo, Topology};
use kafka_protocol::messages::{FindCoordinatorRequest, StreamsGroupHeartbeatRequest, StreamsGroupHeartbeatResponse};
use tokio::runtime::Runtime;

use crate::harness::{Cluster, eventually, wait_until};
use crate::http::Http;

/// A connection to a cluster of one node.
struct Member {
    connection: BrokerConnection,
    runtime: Runtime,
}

impl Member {
    fn connect(cluster: &Cluster) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let address = Address::new("127.0.0.1", cluster.port);
        let connect = async { BrokerConnection::connect_plaintext(&os::current(), &address, "app").await };
        let mut connection = runtime.block_on(connect).unwrap();
        let find = FindCoordinatorRequest::default().with_key(text("app"));
        wait_until("there is a coordinator", || runtime.block_on(connection.call(&find, 3)).unwrap().error_code == 0);
        Self { connection, runtime }
    }

    fn send(&mut self, request: &StreamsGroupHeartbeatRequest) -> StreamsGroupHeartbeatResponse {
        let not_yet = [ErrorCode::NotCoordinator, ErrorCode::CoordinatorLoadInProgress].map(|error| error.code());
        eventually("the coordinator has loaded", || {
            let response = self.runtime.block_on(self.connection.call(request, 1)).unwrap();
            (!not_yet.contains(&response.error_code)).then_some(response)
        })
    }
}

/// Joins with a topology that reads `in`, and has these changelogs.
fn join(group: &str, member: &str, changelogs: Vec<TopicInfo>) -> StreamsGroupHeartbeatRequest {
    let subtopology = Subtopology::default()
        .with_subtopology_id(text("0"))
        .with_source_topics(vec![text("in")])
        .with_state_changelog_topics(changelogs);
    StreamsGroupHeartbeatRequest::default()
        .with_group_id(text(group))
        .with_member_id(text(member))
        .with_rebalance_timeout_ms(60_000)
        .with_topology(Some(Topology::default().with_subtopologies(vec![subtopology])))
        .with_active_tasks(Some(Vec::new()))
        .with_standby_tasks(Some(Vec::new()))
        .with_warmup_tasks(Some(Vec::new()))
}

#[test]
fn a_group_that_is_not_ready_says_why() {
    let cluster = Cluster::start(1, &["offsets.topic.num.partitions=1", "group.streams.initial.rebalance.delay.ms=0"]);
    let mut member = Member::connect(&cluster);
    let request = join("app", "a", vec![TopicInfo::default().with_name(text("log")).with_replication_factor(3)]);
    assert_eq!(member.send(&request).error_code, 0);
    let described = cluster.run("groups describe app");
    assert!(described.contains("state NotReady  protocol streams"), "{described}");
    let problem = "No tasks can be assigned. Source topics are missing: in";
    assert!(described.contains(problem), "{described}");
    Http::new(cluster.console_url(1)).wait_for_text("/group?id=app", problem);

    cluster.create_topic("in", "--partitions 2");
    wait_until("the member is told that one broker cannot hold three replicas", || {
        let statuses = member.send(&request).status.unwrap();
        statuses.iter().any(|status| status.status_detail.contains("missing: log. Cannot create log ("))
    });
}

#[test]
fn a_heartbeat_beyond_a_limit_is_refused_and_told_which() {
    let limits = ["group.streams.max.size=1", "max.groups.per.partition=2", "max.members.per.partition=3"];
    let cluster = Cluster::start(1, &[&limits[..], &["offsets.topic.num.partitions=1"]].concat());
    let mut member = Member::connect(&cluster);
    let plain = |group, id| join(group, id, Vec::new());
    let changelogs =
        |count| (0..count).map(|n: u32| TopicInfo::default().with_name(text(&format!("{n:0200}")))).collect();
    let tags = (0..33).map(|number| KeyValue::default().with_key(text(&number.to_string()))).collect();
    let tasks = vec![TaskIds::default().with_partitions((0..=20_000).collect())];
    let with_tasks = plain("one", "a").with_member_epoch(1).with_topology(None).with_active_tasks(Some(tasks));
    let mut expect_refusal = |request, error: ErrorCode, message: &str| {
        assert_eq!(member.send(&plain("one", "a")).error_code, 0);
        let response = member.send(&request);
        assert_eq!(response.error_code, error.code(), "{response:?}");
        assert!(response.error_message.as_ref().unwrap().contains(message), "{response:?}");
    };
    expect_refusal(plain("one", "b"), ErrorCode::GroupMaxSizeReached, "group.streams.max.size");
    expect_refusal(join("two", "a", changelogs(300)), ErrorCode::GroupMaxSizeReached, "max.members.per.partition");
    expect_refusal(join("two", "a", changelogs(4000)), ErrorCode::StreamsInvalidTopology, "may take 786432");
    expect_refusal(plain("two", "a").with_client_tags(Some(tags)), ErrorCode::InvalidRequest, "32 client tags");
    let long_id = Some(text(&"p".repeat(256)));
    expect_refusal(plain("two", "a").with_process_id(long_id), ErrorCode::InvalidRequest, "255 bytes");
    expect_refusal(with_tasks, ErrorCode::InvalidRequest, "20000 tasks");
    assert_eq!(member.send(&plain("two", "a")).error_code, 0);
    assert_eq!(member.send(&plain("three", "a")).error_code, ErrorCode::PolicyViolation.code());
}
