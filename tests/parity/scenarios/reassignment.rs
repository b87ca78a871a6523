//! Reassigning partitions between brokers, and moving replicas between log directories.

use floodmark_wire::text;
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::alter_replica_log_dirs_request::{AlterReplicaLogDir, AlterReplicaLogDirTopic};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use kafka_protocol::messages::*;

use super::settings::{
    APPEND, BROKER_RESOURCE, DELETE, SET, TOPIC_RESOURCE, describe_configs, incremental_alter_configs,
};
use crate::client::ParityClient;
use crate::requests::*;

const THROTTLED_RATE: &str = "leader.replication.throttled.rate";
const THROTTLED_REPLICAS: &str = "leader.replication.throttled.replicas";

/// Reassigns one partition to `replicas`, or cancels its reassignment if `replicas` is `None`.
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

pub async fn run(client: &mut ParityClient) {
    let topic = client.create_topic("moved", 2, &[("min.insync.replicas", "1")]).await;
    client.produce_unrecorded(topic, batch(&[1])).await;
    log_directories(client, topic).await;
    refusals(client, topic).await;
    throttles(client, topic).await;
    start_cancel_and_complete(client, topic).await;
}

async fn refusals(client: &mut ParityClient, TestTopic { name, .. }: TestTopic) {
    client.record_all_versions("the same replicas", |_| reassign(name, 0, Some(&[1, 2, 3]))).await;
    client.record_all_versions("missing topic", |_| reassign(MISSING_TOPIC.name, 0, Some(&[1]))).await;
    client.record_latest("missing partition", reassign(name, 9, Some(&[1]))).await;
    for (step, replicas) in
        [("no replica", &[][..]), ("unknown broker", &[1, 9]), ("negative broker", &[-1]), ("broker twice", &[1, 1])]
    {
        client.record_latest(step, reassign(name, 0, Some(replicas))).await;
    }
    let request = reassign(name, 0, Some(&[1])).with_allow_replication_factor_change(false);
    client.record_latest("another factor", request).await;
    client.record_latest("nothing to cancel", reassign(name, 0, None)).await;
    client.record_latest("nothing is moving", list_reassignments(None)).await;
}

async fn throttles(client: &mut ParityClient, TestTopic { name, .. }: TestTopic) {
    for (step, value) in [("a word as a list", "all"), ("a star in a list", "*,0:1"), ("a list", "0:1, 1:2")] {
        let request = incremental_alter_configs((TOPIC_RESOURCE, name), &[(SET, THROTTLED_REPLICAS, Some(value))]);
        client.record_latest(step, request).await;
    }
    let request = incremental_alter_configs((TOPIC_RESOURCE, name), &[(APPEND, THROTTLED_REPLICAS, Some("1:1"))]);
    client.record_latest("one more replica", request).await;
    let request = incremental_alter_configs((BROKER_RESOURCE, "1"), &[(SET, THROTTLED_RATE, Some("-1"))]);
    client.record_latest("a negative rate", request).await;
    let request = incremental_alter_configs((BROKER_RESOURCE, "1"), &[(SET, THROTTLED_RATE, Some("1"))]);
    client.record_latest("a rate", request).await;
    let request = describe_configs((BROKER_RESOURCE, "1"), &[THROTTLED_RATE]);
    client
        .retry_until(4, &request, |response| {
            response.results[0].configs.iter().any(|config| config.value.as_deref() == Some("1"))
        })
        .await;
}

/// Starts a reassignment, cancels it, and then lets another complete. The throttle that [`throttles`] set keeps the
/// first from completing, since there is more to copy than one fetch returns.
async fn start_cancel_and_complete(client: &mut ParityClient, topic @ TestTopic { name, .. }: TestTopic) {
    let has_replicas = |replicas: &'static [i32]| {
        move |response: &MetadataResponse| {
            response.topics[0].partitions.iter().any(|partition| {
                partition.partition_index == 0
                    && partition.replica_nodes.iter().map(|id| id.0).eq(replicas.iter().copied())
            })
        }
    };
    client.record_latest("shrink", reassign(name, 0, Some(&[1, 2]))).await;
    client.retry_on_all_brokers_until(12, &metadata(&[name]), has_replicas(&[1, 2])).await;
    for _ in 0..40 {
        client.produce_unrecorded(topic, batch(&[1; 10_000])).await;
    }
    client.record_latest("begin", reassign(name, 0, Some(&[3, 1]))).await;
    client.retry_on_all_brokers_until(12, &metadata(&[name]), has_replicas(&[3, 1, 2])).await;
    client.record_latest("all that move", list_reassignments(None)).await;
    client.record_latest("some that move", list_reassignments(Some(&[name, MISSING_TOPIC.name]))).await;
    client.record_latest("none asked for", list_reassignments(Some(&[]))).await;
    client.record_latest("cancel", reassign(name, 0, None)).await;
    client.record_latest("after the cancellation", list_reassignments(None)).await;
    let request = incremental_alter_configs((BROKER_RESOURCE, "1"), &[(DELETE, THROTTLED_RATE, None)]);
    client.call_unrecorded(1, &request).await;
    client.call_unrecorded(1, &reassign(name, 0, Some(&[3, 1]))).await;
    client.retry_on_all_brokers_until(12, &metadata(&[name]), has_replicas(&[3, 1])).await;
    client.record_latest("after the move", list_reassignments(None)).await;
}

async fn log_directories(client: &mut ParityClient, topic: TestTopic) {
    let describe = |name, indexes: &[i32]| {
        DescribeLogDirsRequest::default().with_topics(Some(vec![
            DescribableLogDirTopic::default().with_topic(text(name)).with_partitions(indexes.to_vec()),
        ]))
    };
    client.record_all_versions("directories", |_| describe(topic.name, &[0, 1, 9])).await;
    client.record_latest("directories of a missing topic", describe(MISSING_TOPIC.name, &[0])).await;
    let request = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
    let mut response = client.record_latest("directories alone", request).await;
    let path = response.results.remove(0).log_dir;
    let move_to_directory = |name, index, path: &str| {
        let topics = vec![AlterReplicaLogDirTopic::default().with_name(text(name)).with_partitions(vec![index])];
        AlterReplicaLogDirsRequest::default()
            .with_dirs(vec![AlterReplicaLogDir::default().with_path(text(path)).with_topics(topics)])
    };
    client.record_all_versions("the same directory", |_| move_to_directory(topic.name, 0, &path)).await;
    client.record_latest("another directory", move_to_directory(topic.name, 0, "/absent")).await;
    client.record_latest("directory of a missing topic", move_to_directory(MISSING_TOPIC.name, 0, &path)).await;
    client.record_latest("directory of a missing partition", move_to_directory(topic.name, 9, &path)).await;
}
