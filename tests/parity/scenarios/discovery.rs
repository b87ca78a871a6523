//! Finding brokers, leaders, coordinators and the quorum.

use floodmark_wire::text;
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;

pub async fn run(talk: &mut Talk) {
    let software = |name| {
        ApiVersionsRequest::default().with_client_software_name(text(name)).with_client_software_version(text("1"))
    };
    talk.each("versions", |_| software("parity")).await;
    talk.once("versions for an odd name", software("-")).await;
    talk.until_all(12, &metadata(&[]), |reply| reply.brokers.len() == 3).await;
    let topic = talk.topic("found", 2, &[]).await;
    topics(talk, topic).await;
    pages(talk, topic).await;
    talk.each("cluster", |_| DescribeClusterRequest::default().with_include_cluster_authorized_operations(true)).await;
    talk.once("controllers", DescribeClusterRequest::default().with_endpoint_type(2)).await;
    talk.once("odd endpoints", DescribeClusterRequest::default().with_endpoint_type(9)).await;
    quorum(talk).await;
    elections(talk, topic).await;
    coordinators(talk).await;
}

async fn topics(talk: &mut Talk, topic: Topic) {
    talk.each("metadata", |version| metadata(&[topic.name]).with_include_topic_authorized_operations(version >= 8))
        .await;
    talk.each("metadata of none", |_| metadata(&[])).await;
    talk.each("metadata of a bad name", |_| metadata(&["a b"])).await;
    talk.each_of("metadata of a missing topic", 4..=13, |_| {
        metadata(&["missing", "a b"]).with_allow_auto_topic_creation(false)
    })
    .await;
    let by_id = |id| MetadataRequestTopic::default().with_name(None).with_topic_id(id);
    talk.each_of("metadata by id", 12..=13, |_| {
        metadata(&[]).with_topics(Some(vec![by_id(topic.id), by_id(MISSING.id)]))
    })
    .await;
    talk.once("metadata twice", metadata(&[topic.name, topic.name])).await;
}

async fn pages(talk: &mut Talk, topic: Topic) {
    let of = |names: &[&str]| {
        DescribeTopicPartitionsRequest::default()
            .with_topics(names.iter().map(|name| TopicRequest::default().with_name(text(name))).collect())
    };
    let from = |name, index| Some(Cursor::default().with_topic_name(text(name)).with_partition_index(index));
    talk.once("partitions", of(&[topic.name, "missing", "a b"])).await;
    talk.once("first page", of(&[topic.name]).with_response_partition_limit(1)).await;
    talk.once("second page", of(&[topic.name]).with_cursor(from(topic.name, 1))).await;
    talk.once("page of another topic", of(&[topic.name]).with_cursor(from("other", 0))).await;
}

async fn quorum(talk: &mut Talk) {
    let of = |name| {
        let topic = describe_quorum_request::TopicData::default().with_topic_name(text(name));
        DescribeQuorumRequest::default().with_topics(vec![topic.with_partitions(vec![Default::default()])])
    };
    for version in 0..=2 {
        let mut reply = talk.quietly(version, &of("__cluster_metadata")).await;
        let quorum = &mut reply.topics[0].partitions[0];
        (quorum.leader_id, quorum.leader_epoch, quorum.high_watermark) = Default::default();
        quorum.current_voters.iter_mut().for_each(|voter| voter.log_end_offset = 0);
        talk.note::<DescribeQuorumRequest>("quorum", version, &reply);
    }
    talk.each("quorum of another topic", |_| of("other")).await;
}

async fn elections(talk: &mut Talk, topic: Topic) {
    let of =
        |name, indexes: &[i32]| TopicPartitions::default().with_topic(text(name)).with_partitions(indexes.to_vec());
    let request =
        ElectLeadersRequest::default().with_topic_partitions(Some(vec![of(topic.name, &[0, 9]), of("missing", &[0])]));
    talk.each("preferred election", |_| request.clone()).await;
    talk.once("unclean election", request.clone().with_election_type(1)).await;
    talk.once("odd election", request.with_election_type(7)).await;
}

async fn coordinators(talk: &mut Talk) {
    talk.turn_to_coordinator().await;
    for version in 0..=6 {
        let request = match FindCoordinatorRequest::default() {
            request if version < 4 => request.with_key(text("g")),
            request => request.with_coordinator_keys(vec![text("g"), text("")]),
        };
        let mut reply = talk.quietly(version, &request).await;
        // Whichever node it is, it is the one that answers for groups.
        let ids = reply
            .coordinators
            .iter_mut()
            .map(|each| &mut each.node_id)
            .chain((version < 4).then_some(&mut reply.node_id));
        ids.for_each(|id| id.0 -= talk.node);
        talk.note::<FindCoordinatorRequest>("coordinator", version, &reply);
    }
}
