//! AlterReplicaLogDirs, which moves this broker's replicas between its log directories.

use std::collections::BTreeMap;
use std::path::Path;

use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code};
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::{AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse};

use super::{Handler, RequestContext};
use crate::topics::{find_partition, find_topic};

impl Handler for AlterReplicaLogDirsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> AlterReplicaLogDirsResponse {
        let replicas = &context.broker.replicas;
        // By topic and partition. If a partition is named twice, the last directory wins.
        let mut destinations = BTreeMap::<_, BTreeMap<_, _>>::new();
        for directory in &self.dirs {
            let path = Path::new(directory.path.as_str());
            for topic in &directory.topics {
                destinations
                    .entry(&topic.name)
                    .or_default()
                    .extend(topic.partitions.iter().map(|&index| (index, path)));
            }
        }
        let image = replicas.image();
        let permission = context.service.authorize(Operation::Alter, Resource::Cluster);
        let mut changes = Vec::new();
        let results = destinations.into_iter().map(|(name, partitions)| {
            let mut values = Vec::new();
            let partitions = partitions.into_iter().map(|(index, path)| {
                let id = find_topic(&image, name).and_then(|topic| find_partition(topic, index));
                let outcome = permission.and_then(|()| replicas.request_directory_move(id.ok(), path));
                // A replica that is not here yet will be created in that directory.
                if let Ok(()) | Err(ErrorCode::ReplicaNotAvailable) = outcome {
                    let old = id.ok().and_then(|id| Some(replicas.get(id)?.data_directory().display().to_string()));
                    values.push(ValueChange::of_partition(index, old, Some(path.display())));
                }
                AlterReplicaLogDirPartitionResult::default()
                    .with_partition_index(index)
                    .with_error_code(error_code(&outcome))
            });
            let partitions = partitions.collect();
            let change = AdminChange::of_topic(AdminAction::MoveToDirectory, name).with_values(values);
            changes.extend(AdminChange { node: Some(context.broker.id), ..change }.unless_without_values());
            AlterReplicaLogDirTopicResult::default().with_topic_name(name.clone()).with_partitions(partitions)
        });
        let response = AlterReplicaLogDirsResponse::default().with_results(results.collect());
        context.service.record_changes(changes).await;
        response
    }
}
