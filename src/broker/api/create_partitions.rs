//! CreatePartitions. From v3 a client that is over its quota is refused.

use floodmark_metadata::decide::{CreatePartitions, FindTopic, check_new_partitions};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use super::shared::{admin_deadline, deduplicate, find_duplicates, node_ids, run_concurrently};
use super::{Handler, RequestContext};

impl Handler for CreatePartitionsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> CreatePartitionsResponse {
        let (deadline, repeated) =
            (admin_deadline(self.timeout_ms), find_duplicates(self.topics.iter().map(|topic| topic.name.clone())));
        let image = call.broker.replicas.image();
        let growth = |asked: &CreatePartitionsTopic| {
            let current = image.topic_named(&asked.name).map_or(asked.count, |topic| topic.partition_count);
            asked.count.saturating_sub(current).max(0) as usize
        };
        let within_limit = check_new_partitions(
            self.topics
                .iter()
                .filter(|asked| call.is_allowed(Operation::Alter, Resource::Topic(&asked.name)))
                .map(growth)
                .sum(),
        );
        let topics = deduplicate(self.topics, |topic| topic.name.clone());
        let grow = async |asked: &CreatePartitionsTopic| {
            if repeated.contains(&asked.name) {
                return Err(ApiError::new(ErrorCode::InvalidRequest, "Duplicate topic name."));
            }
            call.authorize_with_reason(Operation::Alter, Resource::Topic(&asked.name))?;
            within_limit.clone()?;
            let seen = call.broker.forward_to_controller(FindTopic::Named(asked.name.to_string()), deadline).await?;
            let assignment =
                asked.assignments.as_ref().map(|all| all.iter().map(|each| node_ids(&each.broker_ids)).collect());
            let added =
                if self.validate_only { 0 } else { asked.count.saturating_sub(seen.partition_count).max(0) as usize };
            let decision =
                CreatePartitions { topic: seen, count: asked.count, assignment, validate_only: self.validate_only };
            call.quotas
                .charge_mutations(
                    added,
                    call.header.version >= 3,
                    call.broker.forward_to_controller(decision, deadline),
                )
                .await
        };
        let outcomes = run_concurrently(topics.iter().map(grow).collect()).await;
        let results = topics.into_iter().zip(outcomes).map(|(asked, outcome)| {
            let result = CreatePartitionsTopicResult::default().with_name(asked.name);
            match outcome {
                Ok(()) => result,
                Err(error) => result.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        });
        CreatePartitionsResponse::default().with_results(results.collect())
    }
}
