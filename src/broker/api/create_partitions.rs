//! CreatePartitions.

use floodmark_metadata::decide::{CreatePartitions, FindTopic, check_new_partitions};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};

use super::shared::{admin_deadline, concurrently, distinct, node_ids, repeated};
use super::{Call, Handler};

impl Handler for CreatePartitionsRequest {
    async fn handle(self, call: &Call<'_>) -> CreatePartitionsResponse {
        let (deadline, repeated) =
            (admin_deadline(self.timeout_ms), repeated(self.topics.iter().map(|topic| topic.name.clone())));
        let image = call.broker.replicas.image();
        let growth = |asked: &CreatePartitionsTopic| {
            let current = image.topic_named(&asked.name).map_or(asked.count, |topic| topic.partition_count);
            asked.count.saturating_sub(current).max(0) as usize
        };
        let within_limit = check_new_partitions(self.topics.iter().map(growth).sum());
        let topics = distinct(self.topics, |topic| topic.name.clone());
        let grow = async |asked: &CreatePartitionsTopic| {
            within_limit.clone()?;
            if repeated.contains(&asked.name) {
                return Err(ApiError::new(ErrorCode::InvalidRequest, "Duplicate topic name."));
            }
            let seen = call.broker.forward(FindTopic::Named(asked.name.to_string()), deadline).await?;
            let assignment =
                asked.assignments.as_ref().map(|all| all.iter().map(|each| node_ids(&each.broker_ids)).collect());
            call.broker
                .forward(
                    CreatePartitions { seen, count: asked.count, assignment, validate_only: self.validate_only },
                    deadline,
                )
                .await
        };
        let outcomes = concurrently(topics.iter().map(grow).collect()).await;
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
