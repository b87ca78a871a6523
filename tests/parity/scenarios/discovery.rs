//! Finding brokers, leaders, coordinators and the quorum.

use floodmark_wire::text;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

pub async fn run(talk: &mut ParityClient) {
    let software = |name| {
        ApiVersionsRequest::default().with_client_software_name(text(name)).with_client_software_version(text("1"))
    };
    talk.record_all_versions("versions", |_| software("parity")).await;
    talk.record_latest("versions for an odd name", software("-")).await;
    talk.retry_on_all_brokers_until(12, &metadata(&[]), |reply| reply.brokers.len() == 3).await;
    let topic = talk.create_topic("found", 2, &[]).await;
    topic_metadata(talk, topic).await;
    partition_pagination(talk, topic).await;
    talk.record_all_versions("cluster", |_| {
        DescribeClusterRequest::default().with_include_cluster_authorized_operations(true)
    })
    .await;
    talk.record_latest("controllers", DescribeClusterRequest::default().with_endpoint_type(2)).await;
    talk.record_latest("odd endpoints", DescribeClusterRequest::default().with_endpoint_type(9)).await;
    describe_quorum(talk).await;
    elections(talk, topic).await;
    coordinators(talk).await;
}

async fn topic_metadata(talk: &mut ParityClient, topic: TestTopic) {
    talk.record_all_versions("metadata", |version| {
        metadata(&[topic.name]).with_include_topic_authorized_operations(version >= 8)
    })
    .await;
    talk.record_all_versions("metadata of none", |_| metadata(&[])).await;
    talk.record_all_versions("metadata of a bad name", |_| metadata(&["a b"])).await;
    talk.record_versions("metadata of a missing topic", 4..=13, |_| {
        metadata(&["missing", "a b"]).with_allow_auto_topic_creation(false)
    })
    .await;
    let by_id = |id| MetadataRequestTopic::default().with_name(None).with_topic_id(id);
    talk.record_versions("metadata by id", 12..=13, |_| {
        metadata(&[]).with_topics(Some(vec![by_id(topic.id), by_id(MISSING_TOPIC.id)]))
    })
    .await;
    talk.record_latest("metadata twice", metadata(&[topic.name, topic.name])).await;
}

async fn partition_pagination(talk: &mut ParityClient, topic: TestTopic) {
    let of = |names: &[&str]| {
        DescribeTopicPartitionsRequest::default()
            .with_topics(names.iter().map(|name| TopicRequest::default().with_name(text(name))).collect())
    };
    let from = |name, index| Some(Cursor::default().with_topic_name(text(name)).with_partition_index(index));
    talk.record_latest("partitions", of(&[topic.name, "missing", "a b"])).await;
    talk.record_latest("first page", of(&[topic.name]).with_response_partition_limit(1)).await;
    talk.record_latest("second page", of(&[topic.name]).with_cursor(from(topic.name, 1))).await;
    talk.record_latest("page of another topic", of(&[topic.name]).with_cursor(from("other", 0))).await;
}

async fn describe_quorum(talk: &mut ParityClient) {
    let of = |name| {
        let topic = describe_quorum_request::TopicData::default().with_topic_name(text(name));
        DescribeQuorumRequest::default().with_topics(vec![topic.with_partitions(vec![Default::default()])])
    };
    for version in 0..=2 {
        let mut reply = talk.call_unrecorded(version, &of("__cluster_metadata")).await;
        let quorum = &mut reply.topics[0].partitions[0];
        (quorum.leader_id, quorum.leader_epoch, quorum.high_watermark) = Default::default();
        quorum.current_voters.iter_mut().for_each(|voter| voter.log_end_offset = 0);
        talk.record_response::<DescribeQuorumRequest>("quorum", version, &reply);
    }
    talk.record_all_versions("quorum of another topic", |_| of("other")).await;
}

async fn elections(talk: &mut ParityClient, topic: TestTopic) {
    let of =
        |name, indexes: &[i32]| TopicPartitions::default().with_topic(text(name)).with_partitions(indexes.to_vec());
    let request =
        ElectLeadersRequest::default().with_topic_partitions(Some(vec![of(topic.name, &[0, 9]), of("missing", &[0])]));
    talk.record_all_versions("preferred election", |_| request.clone()).await;
    talk.record_latest("unclean election", request.clone().with_election_type(1)).await;
    talk.record_latest("odd election", request.with_election_type(7)).await;
}

async fn coordinators(talk: &mut ParityClient) {
    talk.connect_to_group_coordinator().await;
    for version in 0..=6 {
        let request = match FindCoordinatorRequest::default() {
            request if version < 4 => request.with_key(text("g")),
            request => request.with_coordinator_keys(vec![text("g"), text("")]),
        };
        let mut reply = talk.call_unrecorded(version, &request).await;
        // Whichever node it is, it is the one that answers for groups.
        let ids = reply
            .coordinators
            .iter_mut()
            .map(|each| &mut each.node_id)
            .chain((version < 4).then_some(&mut reply.node_id));
        ids.for_each(|id| id.0 -= talk.node);
        talk.record_response::<FindCoordinatorRequest>("coordinator", version, &reply);
    }
}
