//! ElectLeaders. v1 adds unclean elections and a top-level error code. A null partition list means every partition, and
//! the response then leaves out those that needed no election.

use floodmark_metadata::MetadataImage;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, text};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};

use super::common::partitions::{existing_partitions, find_partition_by_name};
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

impl AdminHandler for ElectLeadersRequest {
    async fn handle(self, context: &AdminContext<'_>) -> ElectLeadersResponse {
        let deadline = admin_deadline(self.timeout_ms);
        let is_known_type = [PREFERRED, UNCLEAN].contains(&self.election_type);
        let type_error = (!is_known_type)
            .then(|| ApiError::new(ErrorCode::InvalidRequest, format!("Unknown election type {}", self.election_type)));
        let request_error =
            context.service.authorize_with_reason(Operation::Alter, Resource::Cluster).err().or(type_error);
        let image = context.service.server.image();
        let is_for_all = self.topic_partitions.is_none();
        let requested = self
            .topic_partitions
            .unwrap_or_else(|| if request_error.is_some() { Vec::new() } else { all_partitions(&image) });
        let ids = existing_partitions(&image, requested.iter().map(|topic| (&topic.topic, &topic.partitions)));
        let outcomes = match request_error {
            Some(error) => Err(error),
            None => context.service.elect_leaders(self.election_type == UNCLEAN, Vec::from_iter(ids), deadline).await,
        };

        let results = requested.into_iter().map(|TopicPartitions { topic, partitions, .. }| {
            let outcome = |index| match &outcomes {
                Ok(outcomes) => outcomes[&find_partition_by_name(&image, &topic, index)?].clone(),
                Err(error) => Err(error.clone()),
            };
            let errors = partitions.into_iter().map(|index| (index, outcome(index).err()));
            let is_reported = |(_, error): &(_, Option<ApiError>)| {
                !is_for_all || error.as_ref().is_none_or(|error| error.code() != ErrorCode::ElectionNotNeeded)
            };
            let partitions = errors.filter(is_reported).map(|(index, error)| {
                PartitionResult::default()
                    .with_partition_id(index)
                    .with_error_code(error.as_ref().map_or(0, ApiError::wire_code))
                    .with_error_message(error.and_then(|error| error.wire_message()))
            });
            ReplicaElectionResult::default().with_partition_result(partitions.collect()).with_topic(topic.clone())
        });
        let top_level_error = match &outcomes {
            Ok(outcomes) => {
                let mut errors = outcomes.values().filter_map(|outcome| outcome.as_ref().err());
                errors.find(|error| error.code() == ErrorCode::RequestTimedOut)
            }
            Err(error) => Some(error),
        };
        let top_level_error = top_level_error.filter(|_| context.header.version >= 1);
        ElectLeadersResponse::default()
            .with_replica_election_results(results.collect())
            .with_error_code(top_level_error.map_or(0, ApiError::wire_code))
    }
}

fn all_partitions(image: &MetadataImage) -> Vec<TopicPartitions> {
    let topics = image.topics().map(|topic| {
        TopicPartitions::default().with_topic(text(&topic.name)).with_partitions((0..topic.partition_count).collect())
    });
    topics.collect()
}
