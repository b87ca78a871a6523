//! CreatePartitions. From v3 a client that is over its mutation quota is refused instead of only throttled.

use floodmark_metadata::decide::check_new_partitions;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use super::common::ids::node_ids;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::{deduplicate, find_duplicates};
use crate::service::{NewPartitions, run_concurrently};

impl AdminHandler for CreatePartitionsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> CreatePartitionsResponse {
        let deadline = admin_deadline(self.timeout_ms);
        let duplicates = find_duplicates(self.topics.iter().map(|topic| topic.name.clone()));
        let image = context.service.server.image();
        let new_partition_count = |requested: &CreatePartitionsTopic| {
            let current = image.topic_named(&requested.name).map_or(requested.count, |topic| topic.partition_count);
            requested.count.saturating_sub(current).max(0) as usize
        };
        let is_allowed = |requested: &&CreatePartitionsTopic| {
            context.service.is_allowed(Operation::Alter, Resource::Topic(&requested.name))
        };
        let within_limit = check_new_partitions(self.topics.iter().filter(is_allowed).map(new_partition_count).sum());
        let topics = deduplicate(self.topics, |topic| topic.name.clone());
        let grow = async |requested: &CreatePartitionsTopic| {
            if duplicates.contains(&requested.name) {
                return Err(ApiError::new(ErrorCode::InvalidRequest, "Duplicate topic name."));
            }
            if is_allowed(&requested) {
                within_limit.clone()?;
            }
            let assignment = requested
                .assignments
                .as_ref()
                .map(|assignments| assignments.iter().map(|assignment| node_ids(&assignment.broker_ids)).collect());
            let partitions = NewPartitions {
                topic: &requested.name,
                count: requested.count,
                assignment,
                validate_only: self.validate_only,
            };
            context.service.create_partitions(partitions, Some(context.mutation_quota(3)), deadline).await
        };
        let outcomes = run_concurrently(topics.iter().map(grow).collect()).await;
        let results = topics.into_iter().zip(outcomes).map(|(requested, outcome)| {
            let result = CreatePartitionsTopicResult::default().with_name(requested.name);
            match outcome {
                Ok(()) => result,
                Err(error) => result.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        });
        CreatePartitionsResponse::default().with_results(results.collect())
    }
}
