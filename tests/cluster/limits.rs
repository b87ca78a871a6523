//! Past each limit comes a refusal, and other clients are still served.

use std::io::Write;
use std::process::Command;

use floodmark_wire::records::{BatchBuilder, BatchProducer, Codec};
use floodmark_wire::{ErrorCode, ProducerIdAndEpoch, text};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use tempfile::TempDir;

use crate::harness::{Cluster, Process, eventually, floodmark, free_ports};
use crate::secured::Secured;
use crate::session::Socket;

/// One node, under a limit of the system's.
struct UlimitedNode {
    node: Process,
    port: u16,
    _directory: TempDir,
}

impl UlimitedNode {
    fn start(ulimit: &str, settings: &[&str]) -> Self {
        let (directory, port, mut shell) = (TempDir::new().unwrap(), free_ports(1), Command::new("sh"));
        shell.current_dir(&directory).args(["-c", &format!("ulimit {ulimit} && exec \"$@\""), "sh"]);
        shell
            .arg(floodmark().get_program())
            .args(["serve", &format!("--override=listeners=PLAINTEXT://127.0.0.1:{port}")]);
        let mut node = Process::start(shell.args(settings.iter().map(|setting| format!("--override={setting}"))));
        node.until_it_says("is ready");
        Self { node, port, _directory: directory }
    }

    fn run(&self, words: &str, input: &str) -> String {
        let server = format!("127.0.0.1:{}", self.port);
        Process::with_input(floodmark().args(words.split(' ')).args(["-b", &server]), input).output()
    }
}

fn produce_one_record(socket: &mut Socket, partition: i32, producer: Option<BatchProducer>) -> i16 {
    let batch = BatchBuilder::default().push(1, None, Some(b"v")).finish(Codec::None, producer).to_bytes();
    let data = vec![PartitionProduceData::default().with_index(partition).with_records(Some(batch))];
    let topics = vec![TopicProduceData::default().with_name(text("t")).with_partition_data(data)];
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(topics);
    socket.call(&request, 9, 1).responses[0].partition_responses[0].error_code
}

#[test]
fn with_few_file_descriptors_silent_connections_are_closed_clients_are_capped_and_logs_can_still_open_files() {
    let mut confined = UlimitedNode::start("-n 128", &[]);
    confined.run("topics create t --partitions 200", "");
    let mut first = Socket::served(confined.port).unwrap();
    let silent = Vec::from_iter((0..400).map(|_| Socket::connect(confined.port)));
    confined.run("produce t a", "");
    assert!(silent[0].is_closed());

    let crowd = Vec::from_iter((0..200).filter_map(|_| Socket::served(confined.port)));
    assert!((32..64).contains(&crowd.len()), "{} were let in", crowd.len());
    (0..200).for_each(|partition| assert_eq!(produce_one_record(&mut first, partition, None), 0));
    drop(crowd);
    eventually("there is room again", || Socket::served(confined.port));
    assert_eq!(confined.run("consume t --from-beginning --until-end", "").lines().count(), 201);
    confined.node.stop();
}

#[test]
fn with_little_memory_requests_that_never_end_are_closed_and_large_ones_still_get_through() {
    let mut confined = UlimitedNode::start("-v 1500000", &["queued.max.request.bytes=16000000"]);
    let stalled = Vec::from_iter((0..300).map(|_| {
        let mut socket = Socket::served(confined.port).unwrap();
        socket.0.write_all(&[&100_000_000i32.to_be_bytes()[..], &[0; 60_000]].concat()).unwrap();
        socket
    }));
    let records = format!("{}\n", "x".repeat(900_000)).repeat(20);
    confined.run("produce t", &records);
    assert!(confined.run("consume t --from-beginning --until-end", "") == records);
    assert!(stalled[0].is_closed());
    confined.node.until_it_says("queued.max.request.bytes");
    confined.node.stop();
}

#[test]
fn slow_half_open_and_idle_connections_are_closed_in_time_and_little_is_read_before_a_login() {
    let secured =
        Secured::start(1, "SASL_PLAINTEXT", &["listener.name.plaintext.socket.connection.setup.timeout.ms=3000"]);
    let [silent, mut trickling, mut large] = [(); 3].map(|()| Socket::connect(secured.cluster.port));
    large.0.write_all(&65_537i32.to_be_bytes()).unwrap();
    assert!(large.is_closed());
    eventually("it is logged", || secured.cluster.log(1).contains("sasl.server.max.receive.size").then_some(()));
    trickling.0.write_all(&60_000i32.to_be_bytes()).unwrap();
    eventually("a trickle is cut off", || trickling.0.write_all(&[0]).err());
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
    let connect = || Socket::served(cluster.port);
    let mut held = Vec::from_iter((0..3).map(|_| eventually("it is let in", connect)));
    assert!(connect().is_none() && held.iter_mut().all(Socket::is_served));
    eventually("it is logged", || cluster.log(1).contains("max.connections.per.ip").then_some(()));
    held.pop();
    eventually("there is room again", connect);
}

#[test]
fn limits_on_partitions_producers_fetch_sessions_transactional_ids_groups_and_members_are_enforced() {
    let settings = "max.partitions=5 max.producers.per.partition=1 max.incremental.fetch.session.cache.slots=1 \
        max.transactional.ids.per.partition=1 max.groups.per.partition=2 max.members.per.partition=1 \
        offsets.topic.num.partitions=1 transaction.state.log.num.partitions=1";
    let cluster = Cluster::start(1, &Vec::from_iter(settings.split(' ')));
    let (mut socket, policy) = (Socket::connect(cluster.port), ErrorCode::PolicyViolation.code());
    cluster.create("t", "");
    for too_many in ["topics create more --partitions 5", "topics alter t --partitions 6"] {
        assert!(cluster.command(too_many, "").error_line().contains("max.partitions"));
    }

    let first_of = |id| {
        Some(BatchProducer { base_sequence: 0, ..BatchProducer::without_sequence(ProducerIdAndEpoch::new(id, 0)) })
    };
    assert_eq!(
        [first_of(1), first_of(2), None].map(|producer| produce_one_record(&mut socket, 0, producer)),
        [0, policy, 0]
    );

    let partitions = vec![FetchPartition::default().with_partition_max_bytes(1000)];
    let topics = vec![FetchTopic::default().with_topic(text("t")).with_partitions(partitions)];
    let fetch = FetchRequest::default().with_session_epoch(0).with_topics(topics);
    let fetched =
        [(); 2].map(|()| socket.call(&fetch, 11, 1)).map(|reply| (reply.session_id != 0, reply.responses.len()));
    assert_eq!(fetched, [(true, 1), (false, 1)]);

    let init =
        |id| InitProducerIdRequest::default().with_transactional_id(Some(text(id))).with_transaction_timeout_ms(9000);
    for kind in 0..=1 {
        let find = FindCoordinatorRequest::default().with_key_type(kind).with_key(text("a"));
        eventually("there is a coordinator", || (socket.call(&find, 2, 1).error_code == 0).then_some(()));
    }
    eventually("it has loaded", || (socket.call(&init("a"), 4, 1).error_code == 0).then_some(()));
    assert_eq!(["b", "a"].map(|id| socket.call(&init(id), 4, 1).error_code), [policy, 0]);

    let protocols = vec![JoinGroupRequestProtocol::default().with_name(text("p"))];
    let join = JoinGroupRequest::default().with_session_timeout_ms(600_000).with_protocol_type(text("any"));
    // It never syncs, and so stays only for its rebalance timeout.
    let join =
        join.with_rebalance_timeout_ms(600_000).with_protocols(protocols).with_group_instance_id(Some(text("static")));
    let mut join = |group| socket.call(&join.clone().with_group_id(text(group)), 5, 1);
    eventually("it has loaded", || (join("a").error_code == 0).then_some(()));
    assert_eq!(join("a").error_code, 0, "a member that comes back needs no new place");
    assert_eq!(join("b").error_code, ErrorCode::GroupMaxSizeReached.code());
    cluster.run("groups reset b --topic t --to-earliest --yes");
    assert!(cluster.command("groups reset c --topic t --to-earliest --yes --json", "").wait().code() == Some(1));
}

#[test]
fn only_a_client_over_its_request_quota_is_throttled() {
    let cluster = Cluster::start(1, &["quota.window.num=2"]);
    let (mut socket, request) = (Socket::connect(cluster.port), MetadataRequest::default().with_topics(None));
    cluster.run("quotas set --client-id other request_percentage=0.0001");
    assert!((0..100).all(|_| socket.call(&request, 9, 1).throttle_time_ms == 0));
    cluster.run("quotas set --client-id test request_percentage=0.0001");
    let wait =
        eventually("it is throttled", || Some(socket.call(&request, 9, 1).throttle_time_ms).filter(|&ms| ms > 0));
    assert!(wait <= 1000, "{wait}");
}

#[test]
fn no_topic_name_reaches_outside_the_data_directory() {
    let cluster = Cluster::start(1, &[]);
    let (outside, mut socket) = (cluster.directory.path().join("outside"), Socket::connect(cluster.port));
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
        assert!(!cluster.segments(1, &format!("{name}-0")).is_empty());
    }
    assert_eq!(entries(), before);
}
