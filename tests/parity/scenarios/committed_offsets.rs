//! Committing, fetching and deleting the offsets of a group that has no members.

use floodmark_wire::text;
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::*;

use crate::client::ParityClient;
use crate::requests::*;

/// An OffsetDelete for partition 0 and the missing partition 9 of each topic.
pub fn delete_offsets(group: &str, topics: &[TestTopic]) -> OffsetDeleteRequest {
    let partitions = Vec::from([0, 9].map(|index| OffsetDeleteRequestPartition::default().with_partition_index(index)));
    let request_topic = |topic: &TestTopic| {
        OffsetDeleteRequestTopic::default().with_name(text(topic.name)).with_partitions(partitions.clone())
    };
    OffsetDeleteRequest::default().with_group_id(text(group)).with_topics(topics.iter().map(request_topic).collect())
}

pub fn delete_groups(ids: &[&str]) -> DeleteGroupsRequest {
    DeleteGroupsRequest::default().with_groups_names(ids.iter().map(|id| text(id)).collect())
}

pub fn describe_group(id: &str) -> DescribeGroupsRequest {
    DescribeGroupsRequest::default().with_groups(vec![text(id)])
}

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("committed", 2, &[]).await;
    let other = client.create_topic("also-committed", 1, &[]).await;
    client.connect_to_group_coordinator().await;
    commits(client, topic).await;
    client
        .record_all_versions("describe", |version| {
            describe_group("simple").with_include_authorized_operations(version >= 3)
        })
        .await;
    client
        .record_all_versions("describe no group", |version| {
            describe_group("nobody").with_include_authorized_operations(version >= 3)
        })
        .await;
    client.record_all_versions("list", |_| ListGroupsRequest::default()).await;

    client.call_unrecorded(9, &other.commit("simple", 1)).await;
    client.record_latest("delete offsets", delete_offsets("simple", &[topic, MISSING_TOPIC])).await;
    client.record_latest("what is left", fetch_offsets("simple", None, 9)).await;
    client.record_latest("delete offsets of no group", delete_offsets("nobody", &[topic])).await;
    client.record_latest("delete offsets of no id", delete_offsets("", &[topic])).await;
    client.record_all_versions("delete groups", |_| delete_groups(&["simple", "nobody", ""])).await;
    client.record_latest("nothing is left", fetch_offsets("simple", None, 9)).await;
    recreated_topic(client, other).await;
    wrong_coordinator(client, topic).await;
}

async fn commits(client: &mut ParityClient, topic: TestTopic) {
    client.record_all_versions("never committed", |version| fetch_offsets("simple", Some(topic), version)).await;
    client.record_all_versions("commit", |version| topic.commit("simple", version.into())).await;
    let commit_with = |change: fn(&mut offset_commit_request::OffsetCommitRequestPartition)| {
        let mut request = topic.commit("simple", 42);
        change(&mut request.topics[0].partitions[0]);
        request
    };
    let request = commit_with(|partition| (partition.committed_leader_epoch, partition.committed_metadata) = (3, None));
    client.record_latest("commit with an epoch", request).await;
    client.record_all_versions("fetch", |version| fetch_offsets("simple", Some(topic), version)).await;
    client.record_versions("fetch all", 2..=10, |version| fetch_offsets("simple", None, version)).await;
    client
        .record_all_versions("fetch a missing topic", |version| fetch_offsets("simple", Some(MISSING_TOPIC), version))
        .await;
    client.record_all_versions("commit to a missing topic", |_| MISSING_TOPIC.commit("simple", 1)).await;
    client.record_latest("commit to a missing partition", commit_with(|partition| partition.partition_index = 9)).await;
    let request = commit_with(|partition| partition.committed_metadata = Some(text(&"x".repeat(5000))));
    client.record_latest("commit a long note", request).await;
    let as_member = |group| topic.commit(group, 1).with_generation_id_or_member_epoch(1).with_member_id(text("m"));
    client.record_all_versions("commit as a member of no group", |_| as_member("nobody")).await;
    client.record_all_versions("commit as a stranger", |_| as_member("simple")).await;
    client.record_latest("commit with no id", topic.commit("", 1)).await;
}

async fn recreated_topic(client: &mut ParityClient, topic: TestTopic) {
    client.call_unrecorded(9, &topic.commit("outlived", 7)).await;
    let request = DeleteTopicsRequest::default().with_topic_names(vec![text(topic.name)]).with_timeout_ms(30_000);
    client.call_unrecorded(5, &request).await;
    client.wait_for_partition_count(topic.name, 0).await;
    client.create_topic(topic.name, 1, &[]).await;
    client.record_fetch("old id", 13, topic.fetch(0)).await;
    client.connect_to_group_coordinator().await;
    client.record_latest("offsets go with their topic", fetch_offsets("outlived", Some(topic), 9)).await;
    client.call_unrecorded(2, &delete_groups(&["outlived"])).await;
}

async fn wrong_coordinator(client: &mut ParityClient, topic: TestTopic) {
    client.connect_to(client.node % 3 + 1).await;
    client.record_all_versions("commit elsewhere", |_| topic.commit("simple", 1)).await;
    client.record_all_versions("fetch elsewhere", |version| fetch_offsets("simple", Some(topic), version)).await;
    client.record_all_versions("describe elsewhere", |_| describe_group("simple")).await;
    client.record_latest("delete offsets elsewhere", delete_offsets("simple", &[topic])).await;
    client.record_latest("delete elsewhere", delete_groups(&["simple"])).await;
    client.record_latest("list elsewhere", ListGroupsRequest::default()).await;
}
