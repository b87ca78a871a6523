//! The APIs that find brokers, partition leaders, coordinators and the quorum, and ElectLeaders.

use floodmark_wire::text;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(client: &mut ParityClient) {
    let software = |name| {
        ApiVersionsRequest::default().with_client_software_name(text(name)).with_client_software_version(text("1"))
    };
    client.record_all_versions("versions", |_| software("parity")).await;
    client.record_latest("versions for an odd name", software("-")).await;
    client.retry_on_all_brokers_until(12, &metadata(&[]), |response| response.brokers.len() == 3).await;
    expected_identity(client, software("parity")).await;
    let topic = client.create_topic("found", 2, &[]).await;
    topic_metadata(client, topic).await;
    partition_pagination(client, topic).await;
    client
        .record_all_versions("cluster", |_| {
            DescribeClusterRequest::default().with_include_cluster_authorized_operations(true)
        })
        .await;
    client.record_latest("controllers", DescribeClusterRequest::default().with_endpoint_type(2)).await;
    client.record_latest("odd endpoints", DescribeClusterRequest::default().with_endpoint_type(9)).await;
    describe_quorum(client).await;
    elections(client, topic).await;
    coordinators(client).await;
}

/// ApiVersions from a client that names the cluster and the node that it expects.
async fn expected_identity(client: &mut ParityClient, request: ApiVersionsRequest) {
    let cluster = client.call_unrecorded(12, &metadata(&[])).await.cluster_id;
    let expecting = |cluster, node| request.clone().with_cluster_id(cluster).with_node_id(node);
    assert_eq!(client.call_unrecorded(5, &expecting(cluster.clone(), client.node)).await.error_code, 0);
    client.record_latest("expect another node", expecting(cluster.clone(), 9)).await;
    client.record_latest("expect another cluster", expecting(Some(text("other")), client.node)).await;
    client.record_latest("expect only a cluster", expecting(cluster, -1)).await;
    client.record_latest("expect only a node", expecting(None, client.node)).await;
}

async fn topic_metadata(client: &mut ParityClient, topic: TestTopic) {
    client
        .record_all_versions("metadata", |version| {
            metadata(&[topic.name]).with_include_topic_authorized_operations(version >= 8)
        })
        .await;
    client.record_all_versions("metadata of none", |_| metadata(&[])).await;
    client.record_all_versions("metadata of a bad name", |_| metadata(&["a b"])).await;
    client
        .record_versions("metadata of a missing topic", 4..=13, |_| {
            metadata(&["missing", "a b"]).with_allow_auto_topic_creation(false)
        })
        .await;
    let by_id = |id| MetadataRequestTopic::default().with_name(None).with_topic_id(id);
    client
        .record_versions("metadata by id", 12..=13, |_| {
            metadata(&[]).with_topics(Some(vec![by_id(topic.id), by_id(MISSING_TOPIC.id)]))
        })
        .await;
    client.record_latest("metadata twice", metadata(&[topic.name, topic.name])).await;
}

async fn partition_pagination(client: &mut ParityClient, topic: TestTopic) {
    let describe = |names: &[&str]| {
        DescribeTopicPartitionsRequest::default()
            .with_topics(names.iter().map(|name| TopicRequest::default().with_name(text(name))).collect())
    };
    let cursor_at = |name, index| Some(Cursor::default().with_topic_name(text(name)).with_partition_index(index));
    client.record_latest("partitions", describe(&[topic.name, "missing", "a b"])).await;
    client.record_latest("first page", describe(&[topic.name]).with_response_partition_limit(1)).await;
    client.record_latest("second page", describe(&[topic.name]).with_cursor(cursor_at(topic.name, 1))).await;
    client.record_latest("page of another topic", describe(&[topic.name]).with_cursor(cursor_at("other", 0))).await;
}

pub fn describe_quorum_of(topic: &str) -> DescribeQuorumRequest {
    let topic = describe_quorum_request::TopicData::default().with_topic_name(text(topic));
    DescribeQuorumRequest::default().with_topics(vec![topic.with_partitions(vec![Default::default()])])
}

async fn describe_quorum(client: &mut ParityClient) {
    for version in 0..=2 {
        let mut response = client.call_unrecorded(version, &describe_quorum_of("__cluster_metadata")).await;
        let quorum = &mut response.topics[0].partitions[0];
        // The leader, its epoch and the offsets differ from run to run.
        quorum.leader_id = BrokerId::default();
        quorum.leader_epoch = 0;
        quorum.high_watermark = 0;
        for voter in &mut quorum.current_voters {
            voter.log_end_offset = 0;
        }
        client.record_response::<DescribeQuorumRequest>("quorum", version, &response);
    }
    client.record_all_versions("quorum of another topic", |_| describe_quorum_of("other")).await;
}

async fn elections(client: &mut ParityClient, topic: TestTopic) {
    let partitions_of =
        |name, indexes: &[i32]| TopicPartitions::default().with_topic(text(name)).with_partitions(indexes.to_vec());
    let request = ElectLeadersRequest::default()
        .with_topic_partitions(Some(vec![partitions_of(topic.name, &[0, 9]), partitions_of("missing", &[0])]));
    client.record_all_versions("preferred election", |_| request.clone()).await;
    client.record_latest("unclean election", request.clone().with_election_type(1)).await;
    client.record_latest("odd election", request.with_election_type(7)).await;
}

async fn coordinators(client: &mut ParityClient) {
    client.connect_to_group_coordinator().await;
    for version in 0..=6 {
        let request = match FindCoordinatorRequest::default() {
            request if version < 4 => request.with_key(text("g")),
            request => request.with_coordinator_keys(vec![text("g"), text("")]),
        };
        let mut response = client.call_unrecorded(version, &request).await;
        // Any node may be the coordinator, so record its id relative to the node that is known to coordinate groups.
        for coordinator in &mut response.coordinators {
            coordinator.node_id.0 -= client.node;
        }
        if version < 4 {
            response.node_id.0 -= client.node;
        }
        client.record_response::<FindCoordinatorRequest>("coordinator", version, &response);
    }
}
