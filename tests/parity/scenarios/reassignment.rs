//! Moving partitions between brokers, and between directories.

use floodmark_wire::text;
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;

use super::settings::{APPEND, DELETE, SET, describe, edit};
use crate::requests::*;
use crate::talk::Talk;

const RATE: &str = "leader.replication.throttled.rate";
const LIST: &str = "leader.replication.throttled.replicas";

pub fn reassign(name: &str, index: i32, replicas: Option<&[i32]>) -> AlterPartitionReassignmentsRequest {
    let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
    let partitions = vec![ReassignablePartition::default().with_partition_index(index).with_replicas(replicas)];
    AlterPartitionReassignmentsRequest::default()
        .with_topics(vec![ReassignableTopic::default().with_name(text(name)).with_partitions(partitions)])
}

pub fn list(topics: Option<&[&str]>) -> ListPartitionReassignmentsRequest {
    let topic = |name: &&str| {
        ListPartitionReassignmentsTopics::default().with_name(text(name)).with_partition_indexes(vec![0, 9])
    };
    ListPartitionReassignmentsRequest::default().with_topics(topics.map(|names| names.iter().map(topic).collect()))
}

pub async fn run(talk: &mut Talk) {
    let topic = talk.topic("moved", 2, &[("min.insync.replicas", "1")]).await;
    talk.write(topic, batch(&[1])).await;
    directories(talk, topic).await;
    refusals(talk, topic).await;
    throttles(talk, topic).await;
    moves(talk, topic).await;
}

async fn refusals(talk: &mut Talk, Topic { name, .. }: Topic) {
    talk.each("the same replicas", |_| reassign(name, 0, Some(&[1, 2, 3]))).await;
    talk.each("missing topic", |_| reassign(MISSING.name, 0, Some(&[1]))).await;
    talk.once("missing partition", reassign(name, 9, Some(&[1]))).await;
    for (step, replicas) in
        [("no replica", &[][..]), ("unknown broker", &[1, 9]), ("negative broker", &[-1]), ("broker twice", &[1, 1])]
    {
        talk.once(step, reassign(name, 0, Some(replicas))).await;
    }
    talk.once("another factor", reassign(name, 0, Some(&[1])).with_allow_replication_factor_change(false)).await;
    talk.once("nothing to cancel", reassign(name, 0, None)).await;
    talk.once("nothing is moving", list(None)).await;
}

async fn throttles(talk: &mut Talk, Topic { name, .. }: Topic) {
    for (step, value) in [("a word as a list", "all"), ("a star in a list", "*,0:1"), ("a list", "0:1, 1:2")] {
        talk.once(step, edit((2, name), &[(SET, LIST, Some(value))])).await;
    }
    talk.once("one more replica", edit((2, name), &[(APPEND, LIST, Some("1:1"))])).await;
    talk.once("a negative rate", edit((4, "1"), &[(SET, RATE, Some("-1"))])).await;
    talk.once("a rate", edit((4, "1"), &[(SET, RATE, Some("1"))])).await;
    talk.until(4, &describe((4, "1"), &[RATE]), |reply| {
        reply.results[0].configs.iter().any(|config| config.value.as_deref() == Some("1"))
    })
    .await;
}

/// The throttle keeps a move from finishing, since there is more to copy than one fetch brings.
async fn moves(talk: &mut Talk, topic @ Topic { name, .. }: Topic) {
    let is_on = |replicas: &'static [i32]| {
        move |reply: &MetadataResponse| {
            reply.topics[0].partitions.iter().any(|each| {
                each.partition_index == 0 && each.replica_nodes.iter().map(|id| id.0).eq(replicas.iter().copied())
            })
        }
    };
    talk.once("shrink", reassign(name, 0, Some(&[1, 2]))).await;
    talk.until_all(12, &metadata(&[name]), is_on(&[1, 2])).await;
    for _ in 0..40 {
        talk.write(topic, batch(&[1; 10_000])).await;
    }
    talk.once("begin", reassign(name, 0, Some(&[3, 1]))).await;
    talk.until_all(12, &metadata(&[name]), is_on(&[3, 1, 2])).await;
    talk.once("all that move", list(None)).await;
    talk.once("some that move", list(Some(&[name, MISSING.name]))).await;
    talk.once("none asked for", list(Some(&[]))).await;
    talk.once("cancel", reassign(name, 0, None)).await;
    talk.once("after the cancellation", list(None)).await;
    talk.quietly(1, &edit((4, "1"), &[(DELETE, RATE, None)])).await;
    talk.quietly(1, &reassign(name, 0, Some(&[3, 1]))).await;
    talk.until_all(12, &metadata(&[name]), is_on(&[3, 1])).await;
    talk.once("after the move", list(None)).await;
}

async fn directories(talk: &mut Talk, topic: Topic) {
    let describe = |name, indexes: &[i32]| {
        DescribeLogDirsRequest::default().with_topics(Some(vec![
            DescribableLogDirTopic::default().with_topic(text(name)).with_partitions(indexes.to_vec()),
        ]))
    };
    talk.each("directories", |_| describe(topic.name, &[0, 1, 9])).await;
    talk.once("directories of a missing topic", describe(MISSING.name, &[0])).await;
    let path = talk
        .once("directories alone", DescribeLogDirsRequest::default().with_topics(Some(Vec::new())))
        .await
        .results
        .remove(0)
        .log_dir;
    let relocate = |name, index, path: &str| {
        let topics = vec![AlterReplicaLogDirTopic::default().with_name(text(name)).with_partitions(vec![index])];
        AlterReplicaLogDirsRequest::default()
            .with_dirs(vec![AlterReplicaLogDir::default().with_path(text(path)).with_topics(topics)])
    };
    talk.each("the same directory", |_| relocate(topic.name, 0, &path)).await;
    talk.once("another directory", relocate(topic.name, 0, "/absent")).await;
    talk.once("directory of a missing topic", relocate(MISSING.name, 0, &path)).await;
    talk.once("directory of a missing partition", relocate(topic.name, 9, &path)).await;
}
