//! Tests that a client which exceeds a limit is refused, while other clients are still served.

use std::io::Write;
use std::process::Command;

use floodmark_wire::records::{BatchBuilder, BatchProducer, Codec};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, text};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use tempfile::TempDir;

use crate::harness::{Cluster, Process, eventually, floodmark, free_ports, wait_until};
use crate::secured::SecuredCluster;
use crate::session::Socket;

/// A single node that runs under an operating system limit, set by `ulimit`.
struct UlimitedNode {
    node: Process,
    port: u16,
    _directory: TempDir,
}

impl UlimitedNode {
    fn start(ulimit: &str, settings: &[&str]) -> Self {
        let directory = TempDir::new().unwrap();
        let port = free_ports(1);
        let mut shell = Command::new("sh");
        shell.current_dir(&directory).args(["-c", &format!("ulimit {ulimit} && exec \"$@\""), "sh"]);
        shell
            .arg(floodmark().get_program())
            .args(["serve", &format!("--override=listeners=PLAINTEXT://127.0.0.1:{port}")]);
        let mut node = Process::start(shell.args(settings.iter().map(|setting| format!("--override={setting}"))));
        node.wait_for_output("is ready");
        Self { node, port, _directory: directory }
    }

    fn run(&self, arguments: &str, input: &str) -> String {
        let server = format!("127.0.0.1:{}", self.port);
        Process::with_input(floodmark().args(arguments.split(' ')).args(["-b", &server]), input).output()
    }
}

/// Produces one record to a partition of the topic `t`, and returns the error code.
fn produce_one_record(socket: &mut Socket, partition: i32, producer: Option<BatchProducer>) -> i16 {
    let batch = BatchBuilder::default().push(1, None, Some(b"v")).finish(Codec::None, producer).to_bytes();
    let data = vec![PartitionProduceData::default().with_index(partition).with_records(Some(batch))];
    let topics = vec![TopicProduceData::default().with_name(text("t")).with_partition_data(data)];
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(topics);
    socket.call(&request, 9, 1).responses[0].partition_responses[0].error_code
}

#[test]
fn with_few_file_descriptors_silent_connections_are_closed_clients_are_capped_and_logs_can_still_open_files() {
    let mut limited = UlimitedNode::start("-n 128", &[]);
    limited.run("topics create t --partitions 200", "");
    let mut first = Socket::connect_if_served(limited.port).unwrap();
    let silent = Vec::from_iter((0..400).map(|_| Socket::connect(limited.port)));
    limited.run("produce t a", "");
    assert!(silent[0].is_closed());

    let accepted = Vec::from_iter((0..200).filter_map(|_| Socket::connect_if_served(limited.port)));
    assert!((32..64).contains(&accepted.len()), "{} connections were accepted", accepted.len());
    for partition in 0..200 {
        assert_eq!(produce_one_record(&mut first, partition, None), 0);
    }
    drop(accepted);
    eventually("a new connection is accepted again", || Socket::connect_if_served(limited.port));
    assert_eq!(limited.run("consume t --from-beginning --until-end", "").lines().count(), 201);
    limited.node.stop();
}

#[test]
fn with_little_memory_requests_that_never_end_are_closed_and_large_ones_still_get_through() {
    let mut limited = UlimitedNode::start("-v 1500000", &["queued.max.request.bytes=16000000"]);
    let stalled = Vec::from_iter((0..300).map(|_| {
        let mut socket = Socket::connect_if_served(limited.port).unwrap();
        socket.0.write_all(&[&100_000_000i32.to_be_bytes()[..], &[0; 60_000]].concat()).unwrap();
        socket
    }));
    let records = format!("{}\n", "x".repeat(900_000)).repeat(20);
    limited.run("produce t", &records);
    assert!(limited.run("consume t --from-beginning --until-end", "") == records);
    assert!(stalled[0].is_closed());
    limited.node.wait_for_output("queued.max.request.bytes");
    limited.node.stop();
}

#[test]
fn slow_half_open_and_idle_connections_are_closed_in_time_and_little_is_read_before_a_login() {
    let secured = SecuredCluster::start(
        1,
        "SASL_PLAINTEXT",
        &["listener.name.plaintext.socket.connection.setup.timeout.ms=3000"],
    );
    let [silent, mut trickling, mut large] = [(); 3].map(|()| Socket::connect(secured.cluster.port));
    large.0.write_all(&65_537i32.to_be_bytes()).unwrap();
    assert!(large.is_closed());
    wait_until("the limit is logged", || secured.cluster.log(1).contains("sasl.server.max.receive.size"));
    trickling.0.write_all(&60_000i32.to_be_bytes()).unwrap();
    eventually("the broker closes the connection that sends one byte at a time", || trickling.0.write_all(&[0]).err());
    assert!(silent.is_closed());

    let cluster = Cluster::start(1, &["connections.max.idle.ms=1000"]);
    let [silent, mut idle, mut halfway] = [(); 3].map(|()| Socket::connect(cluster.port));
    assert!(idle.is_served() && halfway.is_served());
    halfway.0.write_all(&[0, 0, 0, 20, 0]).unwrap();
    assert!([silent, idle, halfway].iter().all(Socket::is_closed));
}

#[test]
fn max_connections_per_ip_is_enforced_with_its_overrides() {
    let cluster = Cluster::start(1, &["max.connections.per.ip=1", "max.connections.per.ip.overrides=127.0.0.1:3"]);
    let connect = || Socket::connect_if_served(cluster.port);
    let mut connections = Vec::from_iter((0..3).map(|_| eventually("the connection is accepted", connect)));
    assert!(connect().is_none() && connections.iter_mut().all(Socket::is_served));
    wait_until("the limit is logged", || cluster.log(1).contains("max.connections.per.ip"));
    connections.pop();
    eventually("a new connection is accepted again", connect);
}

#[test]
fn limits_on_partitions_producers_fetch_sessions_transactional_ids_groups_and_members_are_enforced() {
    let settings = "max.partitions=5 max.producers.per.partition=1 max.incremental.fetch.session.cache.slots=1 \
        max.transactional.ids.per.partition=1 max.groups.per.partition=2 max.members.per.partition=1 \
        offsets.topic.num.partitions=1 transaction.state.log.num.partitions=1";
    let cluster = Cluster::start(1, &Vec::from_iter(settings.split(' ')));
    let mut socket = Socket::connect(cluster.port);
    let policy_violation = ErrorCode::PolicyViolation.code();
    cluster.create_topic("t", "");
    for too_many in ["topics create more --partitions 5", "topics alter t --partitions 6"] {
        assert!(cluster.command(too_many, "").error_line().contains("max.partitions"));
    }

    let first_batch_of = |id| {
        Some(BatchProducer { base_sequence: 0, ..BatchProducer::without_sequence(ProducerIdAndEpoch::new(id, 0)) })
    };
    assert_eq!(
        [first_batch_of(1), first_batch_of(2), None].map(|producer| produce_one_record(&mut socket, 0, producer)),
        [0, policy_violation, 0]
    );

    let partitions = vec![FetchPartition::default().with_partition_max_bytes(1000)];
    let topics = vec![FetchTopic::default().with_topic(text("t")).with_partitions(partitions)];
    let fetch = FetchRequest::default().with_session_epoch(0).with_topics(topics);
    let fetched = [(); 2]
        .map(|()| socket.call(&fetch, 11, 1))
        .map(|response| (response.session_id != 0, response.responses.len()));
    assert_eq!(fetched, [(true, 1), (false, 1)]);

    let init =
        |id| InitProducerIdRequest::default().with_transactional_id(Some(text(id))).with_transaction_timeout_ms(9000);
    for key_type in 0..=1 {
        let find = FindCoordinatorRequest::default().with_key_type(key_type).with_key(text("a"));
        wait_until("there is a coordinator", || socket.call(&find, 2, 1).error_code == 0);
    }
    wait_until("the transaction coordinator has loaded", || socket.call(&init("a"), 4, 1).error_code == 0);
    assert_eq!(["b", "a"].map(|id| socket.call(&init(id), 4, 1).error_code), [policy_violation, 0]);

    let protocols = vec![JoinGroupRequestProtocol::default().with_name(text("p"))];
    let join = JoinGroupRequest::default().with_session_timeout_ms(600_000).with_protocol_type(text("any"));
    // The member never sends SyncGroup, so it stays in the group only for as long as its rebalance timeout.
    let join =
        join.with_rebalance_timeout_ms(600_000).with_protocols(protocols).with_group_instance_id(Some(text("static")));
    let mut join = |group| socket.call(&join.clone().with_group_id(text(group)), 5, 1);
    wait_until("the group coordinator has loaded", || join("a").error_code == 0);
    assert_eq!(join("a").error_code, 0, "a static member that rejoins must not count as a new member");
    assert_eq!(join("b").error_code, ErrorCode::GroupMaxSizeReached.code());
    cluster.run("groups reset b --topic t --to-earliest --yes");
    assert!(cluster.command("groups reset c --topic t --to-earliest --yes --json", "").wait().code() == Some(1));
}

#[test]
fn only_a_client_over_its_request_quota_is_throttled() {
    let cluster = Cluster::start(1, &["quota.window.num=2"]);
    let mut socket = Socket::connect(cluster.port);
    let request = MetadataRequest::default().with_topics(None);
    cluster.run("quotas set --client-id other request_percentage=0.0001");
    assert!((0..100).all(|_| socket.call(&request, 9, 1).throttle_time_ms == 0));
    cluster.run("quotas set --client-id test request_percentage=0.0001");
    let throttle_ms = eventually("the client is throttled", || {
        Some(socket.call(&request, 9, 1).throttle_time_ms).filter(|&ms| ms > 0)
    });
    assert!(throttle_ms <= 1000, "{throttle_ms}");
}

#[test]
fn no_topic_name_reaches_outside_the_data_directory() {
    let cluster = Cluster::start(1, &[]);
    let outside = cluster.directory.path().join("outside");
    let mut socket = Socket::connect(cluster.port);
    let entries = || std::fs::read_dir(cluster.directory.path()).unwrap().count();
    let before = entries();
    for name in ["..", ".", "../outside", outside.to_str().unwrap(), "a/b", "a\\b", "a\0b", "", &"x".repeat(250)] {
        let topic = create_topics_request::CreatableTopic::default().with_name(text(name)).with_num_partitions(1);
        let create = CreateTopicsRequest::default().with_topics(vec![topic.with_replication_factor(1)]);
        let topics = vec![metadata_request::MetadataRequestTopic::default().with_name(Some(text(name)))];
        let codes = [
            socket.call(&create, 7, 1).topics[0].error_code,
            socket.call(&MetadataRequest::default().with_topics(Some(topics)), 9, 1).topics[0].error_code,
        ];
        assert_eq!(codes, [ErrorCode::InvalidTopicException.code(); 2], "{name:?}");
    }
    for name in ["...", &"x".repeat(249)] {
        cluster.run(&format!("produce {name} a"));
        assert!(!cluster.segment_bytes(1, &format!("{name}-0")).is_empty());
    }
    assert_eq!(entries(), before);
}
