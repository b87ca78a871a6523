//! DeleteRecords. It is answered once no replica that could be elected would bring the records back.

use floodmark_metadata::is_internal_topic;
use floodmark_replication::CommitWaiter;
use floodmark_security::Operation;
use floodmark_wire::{ErrorCode, Offset, error_code};
use kafka_protocol::messages::delete_records_request::DeleteRecordsPartition;
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use tokio::time::timeout_at;

use super::shared::admin_deadline;
use super::{Handler, RequestContext};

const HIGH_WATERMARK: i64 = -1;

impl Handler for DeleteRecordsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> DeleteRecordsResponse {
        let (deadline, mut response) = (admin_deadline(self.timeout_ms), DeleteRecordsResponse::default());
        let begun = self
            .topics
            .iter()
            .map(|topic| Vec::from_iter(topic.partitions.iter().map(|asked| begin_deletion(call, &topic.name, asked))));
        for (begun, topic) in Vec::from_iter(begun).into_iter().zip(self.topics) {
            let mut partitions = Vec::new();
            for (asked, begun) in topic.partitions.iter().zip(begun) {
                let outcome = match begun {
                    Ok((start, stored)) => timeout_at(deadline, stored.wait())
                        .await
                        .unwrap_or(Err(ErrorCode::RequestTimedOut))
                        .map(|()| start),
                    Err(error) => Err(error),
                };
                let result = DeleteRecordsPartitionResult::default().with_partition_index(asked.partition_index);
                partitions.push(
                    result.with_error_code(error_code(&outcome)).with_low_watermark(Offset::to_wire(outcome.ok())),
                );
            }
            response.topics.push(DeleteRecordsTopicResult::default().with_name(topic.name).with_partitions(partitions));
        }
        response
    }
}

fn begin_deletion(
    call: &RequestContext<'_>,
    topic: &str,
    asked: &DeleteRecordsPartition,
) -> Result<(Offset, CommitWaiter), ErrorCode> {
    let replica = call.broker.find_replica(
        call.authorized_topic_named(Operation::Delete, topic, &call.broker.replicas.image())?,
        asked.partition_index,
    )?;
    if is_internal_topic(topic) {
        return Err(ErrorCode::InvalidTopicException);
    }
    replica.delete_records((asked.offset != HIGH_WATERMARK).then_some(Offset(asked.offset)))
}
