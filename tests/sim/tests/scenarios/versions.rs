//! Every API at every version that is advertised: a reply that cannot be encoded would close the connection.

use std::collections::BTreeSet;

use floodmark_broker::served_versions;
use floodmark_client::Connection;
use floodmark_wire::guard::Guarded;
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_quorum_request::TopicData;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;

use crate::admin::alter_request;
use crate::groups::{commit_request, coordinator};
use crate::on_cluster;
use crate::requests::*;

struct Sweep {
    connection: Connection,
    covered: BTreeSet<(i16, i16)>,
}

impl Sweep {
    /// Sends `request(version)` at each version, and requires `is_right` of the reply.
    async fn each<R: Guarded<Response: std::fmt::Debug>>(
        &mut self,
        request: impl Fn(i16) -> R,
        is_right: impl Fn(i16, &R::Response) -> bool,
    ) {
        for version in R::VERSIONS.min..=R::VERSIONS.max {
            let response = self.call(&request(version), version).await;
            assert!(is_right(version, &response), "v{version}: {response:?}");
        }
    }

    async fn call<R: Guarded>(&mut self, request: &R, version: i16) -> R::Response {
        self.covered.insert((R::KEY, version));
        self.connection
            .call(request, version)
            .await
            .unwrap_or_else(|error| panic!("API {} v{version}: {error}", R::KEY))
    }

    async fn data(&mut self, id: uuid::Uuid) {
        let write = |_| {
            let mut request = produce_request(ALL, batch(&["x"]));
            request.topic_data[0].topic_id = id;
            request
        };
        self.each(write, |version, reply| offset_written(reply) == Ok(i64::from(version) - 3)).await;
        let read = |_| {
            let mut request = fetch_request(&[(0, 10), (5, 0)]);
            request.topics[0].topic_id = id;
            request
        };
        self.each(read, |_, reply| {
            fetched(reply) == [(0, Ok(vec!["x".to_owned()])), (5, Err(ErrorCode::UnknownTopicOrPartition))]
        })
        .await;
        self.each(|_| list_offsets_request(LATEST), |_, reply| reply.topics[0].partitions[0].offset == 11).await;
        let topics = vec![
            OffsetForLeaderTopic::default()
                .with_topic(text("t"))
                .with_partitions(vec![OffsetForLeaderPartition::default()]),
        ];
        self.each(
            |_| OffsetForLeaderEpochRequest::default().with_topics(topics.clone()),
            |_, reply| reply.topics[0].partitions[0].end_offset == 11,
        )
        .await;
        self.each(
            |_| InitProducerIdRequest::default().with_transactional_id(None),
            |version, reply| reply.producer_id.0 == i64::from(version),
        )
        .await;
    }

    async fn discovery(&mut self) {
        let software = ApiVersionsRequest::default()
            .with_client_software_name(text("test"))
            .with_client_software_version(text("1.0"));
        self.each(
            |_| software.clone(),
            |_, reply| reply.api_keys.len() == served_versions().count() && reply.api_keys[0].min_version == 0,
        )
        .await;
        let topics = ["t", "no good"].map(|name| MetadataRequestTopic::default().with_name(Some(text(name))));
        let is_described = |_, reply: &MetadataResponse| {
            reply.topics[0].partitions[0].leader_id.0 == 1
                && reply.topics[1].error_code == ErrorCode::InvalidTopicException.code()
        };
        self.each(|_| MetadataRequest::default().with_topics(Some(topics.to_vec())), is_described).await;
        self.each(|_| DescribeClusterRequest::default(), |_, reply| reply.brokers[0].rack == Some(text("east"))).await;
        self.each(|_| DescribeTopicPartitionsRequest::default(), |_, reply| reply.topics.len() == 1).await;
        let resource =
            |kind, name| DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(text(name));
        let resources = vec![resource(2, "t"), resource(4, "1"), resource(2, "missing")];
        let has_all = |_, reply: &DescribeConfigsResponse| {
            reply.results.iter().map(|result| (result.error_code, result.configs.len() > 30)).eq([
                (0, true),
                (0, true),
                (3, false),
            ])
        };
        self.each(
            |_| DescribeConfigsRequest::default().with_resources(resources.clone()).with_include_synonyms(true),
            has_all,
        )
        .await;
    }

    async fn topics(&mut self) {
        let creatable = |name: &str| {
            CreatableTopic::default().with_name(text(name)).with_num_partitions(-1).with_replication_factor(-1)
        };
        let create = |version| {
            CreateTopicsRequest::default().with_topics(vec![creatable(&format!("v{version}")), creatable("t")])
        };
        self.each(create, |_, reply| {
            reply.topics.iter().map(|topic| topic.error_code).eq([0, ErrorCode::TopicAlreadyExists.code()])
        })
        .await;
        let grown = |version| {
            CreatePartitionsTopic::default()
                .with_name(text("v2"))
                .with_count(i32::from(version) + 2)
                .with_assignments(None)
        };
        self.each(
            |version| CreatePartitionsRequest::default().with_topics(vec![grown(version)]),
            |_, reply| reply.results[0].error_code == 0,
        )
        .await;
        let delete = |version| {
            let names = [text(&format!("v{}", version + 1)), text("missing")];
            match version {
                6 => DeleteTopicsRequest::default()
                    .with_topics(names.map(|name| DeleteTopicState::default().with_name(Some(name))).into()),
                _ => DeleteTopicsRequest::default().with_topic_names(names.into()),
            }
        };
        self.each(delete, |_, reply| reply.responses.iter().map(|topic| topic.error_code).eq([0, 3])).await;
    }

    async fn offsets(&mut self) {
        let find = |version| match version {
            4.. => FindCoordinatorRequest::default().with_coordinator_keys(vec![text("g")]),
            _ => FindCoordinatorRequest::default().with_key(text("g")),
        };
        self.each(find, |_, reply| reply.coordinators.first().map_or(reply.port, |first| first.port) == 9092).await;
        self.each(|version| commit_request(version.into()), |_, reply| reply.topics[0].partitions[0].error_code == 0)
            .await;
        let topics = vec![OffsetFetchRequestTopic::default().with_name(text("t")).with_partition_indexes(vec![0])];
        let fetch = |version| match version {
            8.. => OffsetFetchRequest::default()
                .with_groups(vec![OffsetFetchRequestGroup::default().with_group_id(text("g")).with_topics(None)]),
            _ => OffsetFetchRequest::default().with_group_id(text("g")).with_topics(Some(topics.clone())),
        };
        let offset = |reply: &OffsetFetchResponse| {
            reply.groups.first().map_or_else(
                || reply.topics[0].partitions[0].committed_offset,
                |group| group.topics[0].partitions[0].committed_offset,
            )
        };
        self.each(fetch, |_, reply| offset(reply) == 9).await;
    }

    async fn operations(&mut self) {
        let alter = |version: i16| alter_request((2, "t"), &[("flush.ms", 0, Some(&version.to_string()))]);
        self.each(alter, |_, reply| reply.responses[0].error_code == 0).await;
        let first = vec![TopicPartitions::default().with_topic(text("t")).with_partitions(vec![0])];
        let code = |reply: &ElectLeadersResponse| reply.replica_election_results[0].partition_result[0].error_code;
        self.each(
            |_| ElectLeadersRequest::default().with_topic_partitions(Some(first.clone())),
            |_, reply| code(reply) == ErrorCode::ElectionNotNeeded.code(),
        )
        .await;
        let quorum = vec![
            TopicData::default().with_topic_name(text("__cluster_metadata")).with_partitions(vec![Default::default()]),
        ];
        let is_right = |version, reply: &DescribeQuorumResponse| {
            reply.topics[0].partitions[0].leader_id.0 == 1 && reply.nodes.len() == usize::from(version >= 2)
        };
        self.each(|_| DescribeQuorumRequest::default().with_topics(quorum.clone()), is_right).await;
    }

    /// One member's whole life, at `version` of each API or its newest.
    async fn membership(&mut self, version: i16) {
        let group: GroupId = text(&format!("members-{version}"));
        let protocols = vec![JoinGroupRequestProtocol::default().with_name(text("range"))];
        let join = JoinGroupRequest::default()
            .with_group_id(group.clone())
            .with_session_timeout_ms(10_000)
            .with_rebalance_timeout_ms(10_000)
            .with_protocol_type(text("consumer"))
            .with_protocols(protocols);
        let mut joined = self.call(&join, version).await;
        if version >= 4 {
            assert_eq!(joined.error_code, ErrorCode::MemberIdRequired.code());
            joined = self.call(&join.with_member_id(joined.member_id), version).await;
        }
        assert_eq!((joined.error_code, joined.generation_id, &joined.leader), (0, 1, &joined.member_id));
        let member = joined.member_id;
        let assignments =
            vec![SyncGroupRequestAssignment::default().with_member_id(member.clone()).with_assignment("all".into())];
        let sync = SyncGroupRequest::default()
            .with_group_id(group.clone())
            .with_generation_id(1)
            .with_member_id(member.clone());
        let sync = sync.with_protocol_type(Some(text("consumer"))).with_protocol_name(joined.protocol_name);
        assert_eq!(self.call(&sync.with_assignments(assignments), version.min(5)).await.assignment, "all");
        let heartbeat = HeartbeatRequest::default()
            .with_group_id(group.clone())
            .with_generation_id(1)
            .with_member_id(member.clone());
        assert_eq!(self.call(&heartbeat, version.min(4)).await.error_code, 0);
        let leave = match LeaveGroupRequest::default().with_group_id(group) {
            leave if version < 3 => leave.with_member_id(member),
            leave => leave.with_members(vec![MemberIdentity::default().with_member_id(member)]),
        };
        assert_eq!(self.call(&leave, version.min(5)).await.error_code, 0);
        assert_eq!(self.call(&heartbeat, version.min(4)).await.error_code, ErrorCode::UnknownMemberId.code());
    }
}

#[test]
fn every_advertised_version_is_served() {
    on_cluster(1, &[("broker.rack", "east"), ("group.initial.rebalance.delay.ms", "0")], async |cluster| {
        create(cluster, &[&[1]]).await;
        let mut sweep = Sweep { connection: cluster.connect(1).await, covered: BTreeSet::new() };
        sweep.data(cluster.client().topic("t").await.unwrap().id.uuid()).await;
        sweep.discovery().await;
        sweep.topics().await;
        sweep.operations().await;
        coordinator(cluster, 1).await;
        sweep.offsets().await;
        for version in 0..=9 {
            sweep.membership(version).await;
        }
        let served = served_versions().flat_map(|(key, versions)| versions.map(move |version| (key, version)));
        assert_eq!(sweep.covered, served.collect());
    });
}
