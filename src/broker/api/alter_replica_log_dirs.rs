//! AlterReplicaLogDirs, which moves this broker's replicas between its directories.

use std::collections::BTreeMap;
use std::path::Path;

use floodmark_security::{Operation, Resource};
use floodmark_wire::error_code;
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse};

use super::{Handler, RequestContext};
use crate::topics::{find_partition, find_topic};

impl Handler for AlterReplicaLogDirsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> AlterReplicaLogDirsResponse {
        let (replicas, mut wanted) = (&call.broker.replicas, BTreeMap::<_, BTreeMap<_, _>>::new());
        for (directory, topic) in
            self.dirs.iter().flat_map(|directory| directory.topics.iter().map(move |topic| (directory, topic)))
        {
            wanted
                .entry(&topic.name)
                .or_default()
                .extend(topic.partitions.iter().map(|&index| (index, Path::new(directory.path.as_str()))));
        }
        let (image, permission) = (replicas.image(), call.authorize(Operation::Alter, Resource::Cluster));
        let results = wanted.into_iter().map(|(name, partitions)| {
            let partitions = partitions.into_iter().map(|(index, path)| {
                let id = find_topic(&image, name).and_then(|topic| find_partition(topic, index));
                let outcome = permission.and_then(|()| replicas.request_directory_move(id.ok(), path));
                AlterReplicaLogDirPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(error_code(&outcome))
            });
            AlterReplicaLogDirTopicResult::default().with_topic_name(name.clone()).with_partitions(partitions.collect())
        });
        AlterReplicaLogDirsResponse::default().with_results(results.collect())
    }
}
