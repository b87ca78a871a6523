//! DescribeLogDirs. No list means every partition, and v4 adds the size of each file system. A client of our own can ask
//! instead what is wrong with the stored data, which is answered even while a disk hangs.

use std::collections::BTreeMap;

use floodmark_replication::{DirectoryUsage, LogUsage};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, FINDINGS_TAG, native, text};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use super::shared::existing_partitions;
use super::{Handler, RequestContext};

impl Handler for DescribeLogDirsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DescribeLogDirsResponse {
        if let Err(error) = call.authorize(Operation::Describe, Resource::Cluster) {
            return DescribeLogDirsResponse::default().with_error_code(error.code());
        }
        if self.unknown_tagged_fields.contains_key(&FINDINGS_TAG) {
            let findings = call.broker.inspector.storage_findings(call.broker.id).await;
            let findings = native::encode(&findings).into();
            return DescribeLogDirsResponse::default().with_unknown_tagged_field(FINDINGS_TAG, findings);
        }
        let image = call.broker.replicas.image();
        let asked = self
            .topics
            .map(|topics| existing_partitions(&image, topics.iter().map(|topic| (&topic.topic, &topic.partitions))));
        let describe = |DirectoryUsage { path, space, mut logs }| {
            let path = std::path::absolute(&path).unwrap_or(path);
            let result = DescribeLogDirsResult::default().with_log_dir(text(&path.to_string_lossy()));
            let Some(space) = space else { return result.with_error_code(ErrorCode::KafkaStorageError.code()) };
            logs.retain(|log| asked.as_ref().is_none_or(|asked| asked.contains(&log.name.id)));
            let signed = |bytes: u64| bytes.try_into().unwrap_or(i64::MAX);
            result
                .with_topics(describe_logs_by_topic(logs))
                .with_total_bytes(signed(space.total_bytes))
                .with_usable_bytes(signed(space.usable_bytes))
        };
        DescribeLogDirsResponse::default()
            .with_results(call.broker.replicas.directory_usage().await.into_iter().map(describe).collect())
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
        .map(|(name, all)| DescribeLogDirsTopic::default().with_name(text(&name)).with_partitions(all))
        .collect()
}
