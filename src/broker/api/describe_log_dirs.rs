//! DescribeLogDirs. A null topic list means every partition, v4 adds the size of each file system, and v5
//! whether a directory is cordoned.

use std::collections::BTreeMap;

use floodmark_replication::{DirectoryUsage, LogUsage};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, text};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use super::common::partitions::existing_partitions;
use super::{Handler, RequestContext};

impl Handler for DescribeLogDirsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DescribeLogDirsResponse {
        if let Err(error) = context.service.authorize(Operation::Describe, Resource::Cluster) {
            return DescribeLogDirsResponse::default().with_error_code(error.code());
        }
        let image = context.broker.replicas.image();
        let requested = self
            .topics
            .map(|topics| existing_partitions(&image, topics.iter().map(|topic| (&topic.topic, &topic.partitions))));
        let cordoned = context.service.server.live_config.borrow().cordoned_dirs.clone();
        let describe = |DirectoryUsage { path, space, mut logs }| {
            let is_cordoned = context.header.version >= 5 && cordoned.contains(&path);
            let path = std::path::absolute(&path).unwrap_or(path);
            let result = DescribeLogDirsResult::default().with_log_dir(text(&path.to_string_lossy()));
            let Some(space) = space else { return result.with_error_code(ErrorCode::KafkaStorageError.code()) };
            logs.retain(|log| requested.as_ref().is_none_or(|requested| requested.contains(&log.name.id)));
            let signed = |bytes: u64| bytes.try_into().unwrap_or(i64::MAX);
            result
                .with_is_cordoned(is_cordoned)
                .with_topics(describe_logs_by_topic(logs))
                .with_total_bytes(signed(space.total_bytes))
                .with_usable_bytes(signed(space.usable_bytes))
        };
        let directories = context.broker.replicas.directory_usage().await;
        DescribeLogDirsResponse::default().with_results(directories.into_iter().map(describe).collect())
    }
}

fn describe_logs_by_topic(logs: Vec<LogUsage>) -> Vec<DescribeLogDirsTopic> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for LogUsage { name, bytes, future_lag, .. } in logs {
        let partition = DescribeLogDirsPartition::default()
            .with_partition_index(name.id.index)
            .with_partition_size(bytes as i64)
            .with_offset_lag(future_lag.unwrap_or(0))
            .with_is_future_key(future_lag.is_some());
        topics.entry(name.topic).or_default().push(partition);
    }
    topics
        .into_iter()
        .map(|(name, partitions)| DescribeLogDirsTopic::default().with_name(text(&name)).with_partitions(partitions))
        .collect()
}
