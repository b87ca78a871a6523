//! Offsets that are committed from outside a group.

use floodmark_wire::text;
use kafka_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use kafka_protocol::messages::*;

use crate::requests::*;
use crate::talk::Talk;

pub fn delete_offsets(group: &str, topics: &[Topic]) -> OffsetDeleteRequest {
    let partitions = Vec::from([0, 9].map(|index| OffsetDeleteRequestPartition::default().with_partition_index(index)));
    let of = |topic: &Topic| {
        OffsetDeleteRequestTopic::default().with_name(text(topic.name)).with_partitions(partitions.clone())
    };
    OffsetDeleteRequest::default().with_group_id(text(group)).with_topics(topics.iter().map(of).collect())
}

pub fn delete_groups(ids: &[&str]) -> DeleteGroupsRequest {
    DeleteGroupsRequest::default().with_groups_names(ids.iter().map(|id| text(id)).collect())
}

pub fn describe(id: &str) -> DescribeGroupsRequest {
    DescribeGroupsRequest::default().with_groups(vec![text(id)])
}

pub async fn run(talk: &mut Talk) {
    let (topic, other) = (talk.topic("committed", 2, &[]).await, talk.topic("also-committed", 1, &[]).await);
    talk.turn_to_coordinator().await;
    commits(talk, topic).await;
    talk.each("describe", |version| describe("simple").with_include_authorized_operations(version >= 3)).await;
    talk.each("describe no group", |version| describe("nobody").with_include_authorized_operations(version >= 3)).await;
    talk.each("list", |_| ListGroupsRequest::default()).await;

    talk.quietly(9, &other.commit("simple", 1)).await;
    talk.once("delete offsets", delete_offsets("simple", &[topic, MISSING])).await;
    talk.once("what is left", fetch_offsets("simple", None, 9)).await;
    talk.once("delete offsets of no group", delete_offsets("nobody", &[topic])).await;
    talk.once("delete offsets of no id", delete_offsets("", &[topic])).await;
    talk.each("delete groups", |_| delete_groups(&["simple", "nobody", ""])).await;
    talk.once("nothing is left", fetch_offsets("simple", None, 9)).await;
    created_again(talk, other).await;
    elsewhere(talk, topic).await;
}

async fn commits(talk: &mut Talk, topic: Topic) {
    talk.each("never committed", |version| fetch_offsets("simple", Some(topic), version)).await;
    talk.each("commit", |version| topic.commit("simple", version.into())).await;
    let with = |change: fn(&mut offset_commit_request::OffsetCommitRequestPartition)| {
        let mut request = topic.commit("simple", 42);
        change(&mut request.topics[0].partitions[0]);
        request
    };
    talk.once("commit with an epoch", with(|each| (each.committed_leader_epoch, each.committed_metadata) = (3, None)))
        .await;
    talk.each("fetch", |version| fetch_offsets("simple", Some(topic), version)).await;
    talk.each_of("fetch all", 2..=9, |version| fetch_offsets("simple", None, version)).await;
    talk.each("fetch a missing topic", |version| fetch_offsets("simple", Some(MISSING), version)).await;
    talk.each("commit to a missing topic", |_| MISSING.commit("simple", 1)).await;
    talk.once("commit to a missing partition", with(|each| each.partition_index = 9)).await;
    talk.once("commit a long note", with(|each| each.committed_metadata = Some(text(&"x".repeat(5000))))).await;
    let as_member = |group| topic.commit(group, 1).with_generation_id_or_member_epoch(1).with_member_id(text("m"));
    talk.each("commit as a member of no group", |_| as_member("nobody")).await;
    talk.each("commit as a stranger", |_| as_member("simple")).await;
    talk.once("commit with no id", topic.commit("", 1)).await;
}

async fn created_again(talk: &mut Talk, topic: Topic) {
    talk.quietly(9, &topic.commit("outlived", 7)).await;
    talk.quietly(5, &DeleteTopicsRequest::default().with_topic_names(vec![text(topic.name)]).with_timeout_ms(30_000))
        .await;
    talk.until_partitions(topic.name, 0).await;
    talk.topic(topic.name, 1, &[]).await;
    talk.fetch("old id", 13, topic.fetch(0)).await;
    talk.turn_to_coordinator().await;
    talk.once("offsets go with their topic", fetch_offsets("outlived", Some(topic), 9)).await;
    talk.quietly(2, &delete_groups(&["outlived"])).await;
}

async fn elsewhere(talk: &mut Talk, topic: Topic) {
    talk.turn_to(talk.node % 3 + 1).await;
    talk.each("commit elsewhere", |_| topic.commit("simple", 1)).await;
    talk.each("fetch elsewhere", |version| fetch_offsets("simple", Some(topic), version)).await;
    talk.each("describe elsewhere", |_| describe("simple")).await;
    talk.once("delete offsets elsewhere", delete_offsets("simple", &[topic])).await;
    talk.once("delete elsewhere", delete_groups(&["simple"])).await;
    talk.once("list elsewhere", ListGroupsRequest::default()).await;
}
