//! CreatePartitions.

use floodmark_metadata::decide::CreatePartitions;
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
        let grow = async |asked: CreatePartitionsTopic| {
            let assignment = asked.assignments.map(|all| all.iter().map(|each| node_ids(&each.broker_ids)).collect());
            let decision = CreatePartitions {
                name: asked.name.to_string(),
                count: asked.count,
                assignment,
                validate_only: self.validate_only,
            };
            let outcome = match repeated.contains(&asked.name) {
                true => Err(ApiError::new(ErrorCode::InvalidRequest, "Duplicate topic name.")),
                false => call.broker.forward(decision, deadline).await,
            };
            let result = CreatePartitionsTopicResult::default().with_name(asked.name);
            match outcome {
                Ok(()) => result,
                Err(error) => result.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        };
        let work = distinct(self.topics, |topic| topic.name.clone()).into_iter().map(grow).collect();
        CreatePartitionsResponse::default().with_results(concurrently(work).await)
    }
}
