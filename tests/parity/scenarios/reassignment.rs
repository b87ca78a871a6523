//! Moving partitions between brokers, and between directories.

use floodmark_wire::text;
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;

use super::settings::{APPEND, DELETE, SET, describe_configs, incremental_alter_configs};
use crate::client::ParityClient;
use crate::requests::*;

const THROTTLED_RATE: &str = "leader.replication.throttled.rate";
const THROTTLED_REPLICAS: &str = "leader.replication.throttled.replicas";

pub fn reassign(name: &str, index: i32, replicas: Option<&[i32]>) -> AlterPartitionReassignmentsRequest {
    let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
    let partitions = vec![ReassignablePartition::default().with_partition_index(index).with_replicas(replicas)];
    AlterPartitionReassignmentsRequest::default()
        .with_topics(vec![ReassignableTopic::default().with_name(text(name)).with_partitions(partitions)])
}

pub fn list_reassignments(topics: Option<&[&str]>) -> ListPartitionReassignmentsRequest {
    let topic = |name: &&str| {
        ListPartitionReassignmentsTopics::default().with_name(text(name)).with_partition_indexes(vec![0, 9])
    };
    ListPartitionReassignmentsRequest::default().with_topics(topics.map(|names| names.iter().map(topic).collect()))
}

pub async fn run(talk: &mut ParityClient) {
    let topic = talk.create_topic("moved", 2, &[("min.insync.replicas", "1")]).await;
    talk.produce_unrecorded(topic, batch(&[1])).await;
    log_directories(talk, topic).await;
    refusals(talk, topic).await;
    throttles(talk, topic).await;
    start_cancel_and_complete(talk, topic).await;
}

async fn refusals(talk: &mut ParityClient, TestTopic { name, .. }: TestTopic) {
    talk.record_all_versions("the same replicas", |_| reassign(name, 0, Some(&[1, 2, 3]))).await;
    talk.record_all_versions("missing topic", |_| reassign(MISSING_TOPIC.name, 0, Some(&[1]))).await;
    talk.record_latest("missing partition", reassign(name, 9, Some(&[1]))).await;
    for (step, replicas) in
        [("no replica", &[][..]), ("unknown broker", &[1, 9]), ("negative broker", &[-1]), ("broker twice", &[1, 1])]
    {
        talk.record_latest(step, reassign(name, 0, Some(replicas))).await;
    }
    talk.record_latest("another factor", reassign(name, 0, Some(&[1])).with_allow_replication_factor_change(false))
        .await;
    talk.record_latest("nothing to cancel", reassign(name, 0, None)).await;
    talk.record_latest("nothing is moving", list_reassignments(None)).await;
}

async fn throttles(talk: &mut ParityClient, TestTopic { name, .. }: TestTopic) {
    for (step, value) in [("a word as a list", "all"), ("a star in a list", "*,0:1"), ("a list", "0:1, 1:2")] {
        talk.record_latest(step, incremental_alter_configs((2, name), &[(SET, THROTTLED_REPLICAS, Some(value))])).await;
    }
    talk.record_latest(
        "one more replica",
        incremental_alter_configs((2, name), &[(APPEND, THROTTLED_REPLICAS, Some("1:1"))]),
    )
    .await;
    talk.record_latest("a negative rate", incremental_alter_configs((4, "1"), &[(SET, THROTTLED_RATE, Some("-1"))]))
        .await;
    talk.record_latest("a rate", incremental_alter_configs((4, "1"), &[(SET, THROTTLED_RATE, Some("1"))])).await;
    talk.retry_until(4, &describe_configs((4, "1"), &[THROTTLED_RATE]), |reply| {
        reply.results[0].configs.iter().any(|config| config.value.as_deref() == Some("1"))
    })
    .await;
}

/// The throttle keeps a move from finishing, since there is more to copy than one fetch brings.
async fn start_cancel_and_complete(talk: &mut ParityClient, topic @ TestTopic { name, .. }: TestTopic) {
    let is_on = |replicas: &'static [i32]| {
        move |reply: &MetadataResponse| {
            reply.topics[0].partitions.iter().any(|each| {
                each.partition_index == 0 && each.replica_nodes.iter().map(|id| id.0).eq(replicas.iter().copied())
            })
        }
    };
    talk.record_latest("shrink", reassign(name, 0, Some(&[1, 2]))).await;
    talk.retry_on_all_brokers_until(12, &metadata(&[name]), is_on(&[1, 2])).await;
    for _ in 0..40 {
        talk.produce_unrecorded(topic, batch(&[1; 10_000])).await;
    }
    talk.record_latest("begin", reassign(name, 0, Some(&[3, 1]))).await;
    talk.retry_on_all_brokers_until(12, &metadata(&[name]), is_on(&[3, 1, 2])).await;
    talk.record_latest("all that move", list_reassignments(None)).await;
    talk.record_latest("some that move", list_reassignments(Some(&[name, MISSING_TOPIC.name]))).await;
    talk.record_latest("none asked for", list_reassignments(Some(&[]))).await;
    talk.record_latest("cancel", reassign(name, 0, None)).await;
    talk.record_latest("after the cancellation", list_reassignments(None)).await;
    talk.call_unrecorded(1, &incremental_alter_configs((4, "1"), &[(DELETE, THROTTLED_RATE, None)])).await;
    talk.call_unrecorded(1, &reassign(name, 0, Some(&[3, 1]))).await;
    talk.retry_on_all_brokers_until(12, &metadata(&[name]), is_on(&[3, 1])).await;
    talk.record_latest("after the move", list_reassignments(None)).await;
}

async fn log_directories(talk: &mut ParityClient, topic: TestTopic) {
    let describe = |name, indexes: &[i32]| {
        DescribeLogDirsRequest::default().with_topics(Some(vec![
            DescribableLogDirTopic::default().with_topic(text(name)).with_partitions(indexes.to_vec()),
        ]))
    };
    talk.record_all_versions("directories", |_| describe(topic.name, &[0, 1, 9])).await;
    talk.record_latest("directories of a missing topic", describe(MISSING_TOPIC.name, &[0])).await;
    let path = talk
        .record_latest("directories alone", DescribeLogDirsRequest::default().with_topics(Some(Vec::new())))
        .await
        .results
        .remove(0)
        .log_dir;
    let relocate = |name, index, path: &str| {
        let topics = vec![AlterReplicaLogDirTopic::default().with_name(text(name)).with_partitions(vec![index])];
        AlterReplicaLogDirsRequest::default()
            .with_dirs(vec![AlterReplicaLogDir::default().with_path(text(path)).with_topics(topics)])
    };
    talk.record_all_versions("the same directory", |_| relocate(topic.name, 0, &path)).await;
    talk.record_latest("another directory", relocate(topic.name, 0, "/absent")).await;
    talk.record_latest("directory of a missing topic", relocate(MISSING_TOPIC.name, 0, &path)).await;
    talk.record_latest("directory of a missing partition", relocate(topic.name, 9, &path)).await;
}
