//! ElectLeaders. v1 adds unclean elections and a top-level error code. A null partition list means every partition, and
//! the response then leaves out those that needed no election.

use std::collections::BTreeMap;

use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::{ElectLeaders, MAX_PARTITIONS_PER_DECISION};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, PartitionId, text};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};
use tokio::time::{Instant, sleep};

use super::common::partitions::{existing_partitions, find_partition_by_name};
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

type ElectionResults = BTreeMap<PartitionId, Result<(), ApiError>>;

impl Handler for ElectLeadersRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ElectLeadersResponse {
        let deadline = admin_deadline(self.timeout_ms);
        let is_known_type = [PREFERRED, UNCLEAN].contains(&self.election_type);
        let type_error = (!is_known_type)
            .then(|| ApiError::new(ErrorCode::InvalidRequest, format!("Unknown election type {}", self.election_type)));
        let request_error = context.authorize_with_reason(Operation::Alter, Resource::Cluster).err().or(type_error);
        let image = context.broker.replicas.image();
        let is_for_all = self.topic_partitions.is_none();
        let requested = self
            .topic_partitions
            .unwrap_or_else(|| if request_error.is_some() { Vec::new() } else { all_partitions(&image) });
        let mut ids = existing_partitions(&image, requested.iter().map(|topic| (&topic.topic, &topic.partitions)));
        if request_error.is_some() {
            ids.clear();
        }
        let outcomes = run_elections(context, self.election_type == UNCLEAN, ids.into_iter().collect(), deadline).await;

        let results = requested.into_iter().map(|TopicPartitions { topic, partitions, .. }| {
            let outcome = |index| match &request_error {
                Some(error) => Err(error.clone()),
                None => outcomes[&find_partition_by_name(&image, &topic, index)?].clone(),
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
        let timed_out = outcomes
            .values()
            .filter_map(|outcome| outcome.as_ref().err())
            .find(|error| error.code() == ErrorCode::RequestTimedOut);
        let top_level_error = request_error.as_ref().or(timed_out).filter(|_| context.header.version >= 1);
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

/// Asks the controller to elect a leader for each partition in `undecided`. An unclean election has no result until the
/// live replicas have told the controller where their logs end, so it is retried until then or until `deadline`.
async fn run_elections(
    context: &RequestContext<'_>,
    is_unclean: bool,
    mut undecided: Vec<PartitionId>,
    deadline: Instant,
) -> ElectionResults {
    let mut outcomes = ElectionResults::new();
    while !undecided.is_empty() {
        let partitions: Vec<_> = undecided.drain(..undecided.len().min(MAX_PARTITIONS_PER_DECISION)).collect();
        let decision = ElectLeaders { is_unclean, partitions: partitions.clone() };
        let response = context.forward_to_controller(decision, deadline).await;
        let decided_before = outcomes.len();
        let mut results = response.map(Vec::into_iter);
        for id in partitions {
            let outcome = match &mut results {
                Ok(results) => results.next().flatten(),
                Err(error) => Some(Err(error.clone())),
            };
            if let Some(outcome) = outcome {
                outcomes.insert(id, outcome);
            } else if Instant::now() >= deadline {
                outcomes.insert(id, Err(ErrorCode::RequestTimedOut.into()));
            } else {
                undecided.push(id);
            }
        }
        if outcomes.len() == decided_before {
            sleep(context.broker.timeouts.tick_interval()).await;
        }
    }
    outcomes
}
