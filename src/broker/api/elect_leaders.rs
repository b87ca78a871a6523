//! ElectLeaders. v1 adds unclean elections, and an error for the whole. No list means every partition, and then those that
//! need none are left out.

use std::collections::BTreeMap;

use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::{ElectLeaders, MAX_PARTITIONS_PER_DECISION};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, PartitionId, text};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse};
use tokio::time::{Instant, sleep};

use super::shared::{admin_deadline, existing_partitions, find_partition_by_name};
use super::{Handler, RequestContext};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

type ElectionResults = BTreeMap<PartitionId, Result<(), ApiError>>;

impl Handler for ElectLeadersRequest {
    async fn handle(self, call: &RequestContext<'_>) -> ElectLeadersResponse {
        let deadline = admin_deadline(self.timeout_ms);
        let refusal = (![PREFERRED, UNCLEAN].contains(&self.election_type))
            .then(|| ApiError::new(ErrorCode::InvalidRequest, format!("Unknown election type {}", self.election_type)));
        let refusal = call.authorize_with_reason(Operation::Alter, Resource::Cluster).err().or(refusal);
        let (image, is_for_all) = (call.broker.replicas.image(), self.topic_partitions.is_none());
        let asked = self
            .topic_partitions
            .unwrap_or_else(|| if refusal.is_some() { Vec::new() } else { all_partitions(&image) });
        let mut ids = existing_partitions(&image, asked.iter().map(|topic| (&topic.topic, &topic.partitions)));
        ids.retain(|_| refusal.is_none());
        let outcomes = run_elections(call, self.election_type == UNCLEAN, ids.into_iter().collect(), deadline).await;

        let results = asked.into_iter().map(|TopicPartitions { topic, partitions, .. }| {
            let outcome = |index| {
                refusal.clone().map_or_else(|| outcomes[&find_partition_by_name(&image, &topic, index)?].clone(), Err)
            };
            let errors = partitions.into_iter().map(|index| (index, outcome(index).err()));
            let is_news = |(_, error): &(_, Option<ApiError>)| {
                !is_for_all || error.as_ref().is_none_or(|error| error.code() != ErrorCode::ElectionNotNeeded)
            };
            let partitions = errors.filter(is_news).map(|(index, error)| {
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
        let of_all = refusal.as_ref().or(timed_out).filter(|_| call.header.version >= 1);
        ElectLeadersResponse::default()
            .with_replica_election_results(results.collect())
            .with_error_code(of_all.map_or(0, ApiError::wire_code))
    }
}

fn all_partitions(image: &MetadataImage) -> Vec<TopicPartitions> {
    let topics = image.topics().map(|topic| {
        TopicPartitions::default().with_topic(text(&topic.name)).with_partitions((0..topic.partition_count).collect())
    });
    topics.collect()
}

/// An unclean election is asked for again until the live replicas have told the controller where their logs end.
async fn run_elections(
    call: &RequestContext<'_>,
    is_unclean: bool,
    mut open: Vec<PartitionId>,
    deadline: Instant,
) -> ElectionResults {
    let mut outcomes = ElectionResults::new();
    while !open.is_empty() {
        let partitions: Vec<_> = open.drain(..open.len().min(MAX_PARTITIONS_PER_DECISION)).collect();
        let reply = call
            .broker
            .forward_to_controller(ElectLeaders { is_unclean, partitions: partitions.clone() }, deadline)
            .await;
        let (decided_before, mut replies) = (outcomes.len(), reply.map(Vec::into_iter));
        for id in partitions {
            match replies.as_mut().map_or_else(|error| Some(Err(error.clone())), |replies| replies.next().flatten()) {
                Some(outcome) => drop(outcomes.insert(id, outcome)),
                None if Instant::now() >= deadline => drop(outcomes.insert(id, Err(ErrorCode::RequestTimedOut.into()))),
                None => open.push(id),
            }
        }
        if outcomes.len() == decided_before {
            sleep(call.broker.config.timeouts.tick_interval()).await;
        }
    }
    outcomes
}
