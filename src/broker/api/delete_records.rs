//! DeleteRecords. The response waits until no replica that could be elected would bring the records back.

use floodmark_metadata::is_internal_topic;
use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};
use floodmark_replication::Waiter;
use floodmark_security::Operation;
use floodmark_wire::{ErrorCode, Offset, error_code};
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::time::timeout_at;

use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

/// The offset that means "delete up to the high watermark".
const HIGH_WATERMARK: i64 = -1;

/// A deletion that the leader has made.
struct Deletion {
    former_log_start: Offset,
    log_start: Offset,
    /// Completes once the replicas have stored `log_start`.
    commit: Waiter,
}

impl Handler for DeleteRecordsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> DeleteRecordsResponse {
        let deadline = admin_deadline(self.timeout_ms);
        let mut response = DeleteRecordsResponse::default();
        // Begin every deletion before waiting for any, so that they replicate in parallel.
        let deletions = Vec::from_iter(self.topics.iter().map(|topic| {
            Vec::from_iter(topic.partitions.iter().map(|requested| begin_deletion(context, &topic.name, requested)))
        }));
        let changes = self.topics.iter().zip(&deletions).filter_map(|(topic, deletions)| describe(topic, deletions));
        let changes = Vec::from_iter(changes);
        // The records are gone from the leader, even if the wait for its followers fails.
        context.service.record_changes(changes).await;
        for (topic_deletions, topic) in deletions.into_iter().zip(self.topics) {
            let mut partitions = Vec::new();
            for (requested, deletion) in topic.partitions.iter().zip(topic_deletions) {
                let outcome = match deletion {
                    Ok(Deletion { log_start, commit, .. }) => {
                        let committed = timeout_at(deadline, commit.wait()).await;
                        committed.unwrap_or(Err(ErrorCode::RequestTimedOut)).map(|()| log_start)
                    }
                    Err(error) => Err(error),
                };
                let result = DeleteRecordsPartitionResult::default().with_partition_index(requested.partition_index);
                partitions.push(
                    result.with_error_code(error_code(&outcome)).with_low_watermark(Offset::to_wire(outcome.ok())),
                );
            }
            response.topics.push(DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions));
        }
        response
    }
}

/// `None` if no log start has moved.
fn describe(topic: &DeleteRecordsTopic, deletions: &[Result<Deletion, ErrorCode>]) -> Option<AdminChange> {
    let values = topic.partitions.iter().zip(deletions).filter_map(|(requested, deletion)| {
        let Deletion { former_log_start, log_start, .. } = deletion.as_ref().ok()?;
        let value = ValueChange::of_partition(requested.partition_index, Some(former_log_start), Some(log_start));
        (former_log_start < log_start).then_some(value)
    });
    AdminChange::of_topic(AdminAction::DeleteRecords, &topic.name).with_values(values).unless_without_values()
}

/// Raises a partition's log start offset.
fn begin_deletion(
    context: &RequestContext<'_>,
    topic: &str,
    requested: &DeleteRecordsPartition,
) -> Result<Deletion, ErrorCode> {
    let replica = context.broker.find_replica(
        context.service.authorized_topic_named(Operation::Delete, topic, &context.broker.replicas.image())?,
        requested.partition_index,
    )?;
    if is_internal_topic(topic) {
        return Err(ErrorCode::InvalidTopicException);
    }
    let former_log_start = replica.reader().log_start();
    let offset = (requested.offset != HIGH_WATERMARK).then_some(Offset(requested.offset));
    let (log_start, commit) = replica.delete_records(offset)?;
    Ok(Deletion { former_log_start, log_start, commit })
}
