//! Admin operations: creating, growing and deleting topics through librdkafka, and electing preferred leaders.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_executor::block_on;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{ElectLeadersRequest, FindCoordinatorRequest};
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication, TopicResult};
use rdkafka::client::DefaultClientContext;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};

use super::socket::{NodeSocket, protocol_string};
use crate::run::{Run, wait_until};
use crate::workloads::WorkloadTopic;

/// A blocking wrapper around librdkafka's admin client.
pub struct Admin {
    client: AdminClient<DefaultClientContext>,
    options: AdminOptions,
}

impl Admin {
    pub fn new(run: &Run) -> Result<Self> {
        let timeout = Some(Duration::from_secs(2));
        let options = AdminOptions::new().request_timeout(timeout).operation_timeout(timeout);
        Ok(Self { client: super::config(run, "admin").create()?, options })
    }

    pub fn create(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) -> Result<(), RDKafkaErrorCode> {
        let topic =
            NewTopic { config: settings.to_vec(), ..NewTopic::new(name, partitions, TopicReplication::Fixed(-1)) };
        single_result(block_on(self.client.create_topics([&topic], &self.options)))
    }

    pub fn grow(&self, name: &str, partitions: i32) -> Result<(), RDKafkaErrorCode> {
        single_result(block_on(
            self.client.create_partitions([&NewPartitions::new(name, partitions as usize)], &self.options),
        ))
    }

    pub fn delete(&self, name: &str) -> Result<(), RDKafkaErrorCode> {
        single_result(block_on(self.client.delete_topics(&[name], &self.options)))
    }
}

/// Reduces the result of a request about one topic to that topic's error code.
fn single_result(results: KafkaResult<Vec<TopicResult>>) -> Result<(), RDKafkaErrorCode> {
    let mut results = results.map_err(|error| error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Fail))?;
    match results.pop() {
        Some(Ok(_)) => Ok(()),
        Some(Err((_, code))) => Err(code),
        None => Err(RDKafkaErrorCode::BadMessage),
    }
}

/// Creates a topic, retrying until it exists.
pub fn create_topic(run: &Run, topic: &WorkloadTopic) -> Result<()> {
    let admin = Admin::new(run)?;
    let mut outcome = Ok(());
    let exists = wait_until(4 * run.setup.recovery_timeout(), || {
        outcome = admin.create(topic.name, topic.partitions, topic.settings);
        matches!(outcome, Ok(()) | Err(RDKafkaErrorCode::TopicAlreadyExists))
    });
    ensure!(exists, "cannot create the topic {}: {outcome:?}", topic.name);
    Ok(())
}

/// Creates the workloads' topics. It also has the offsets topic created, so that there is always a group coordinator to
/// aim a fault at.
pub fn create_topics(run: &Run) -> Result<()> {
    for topic in run.setup.topics() {
        create_topic(run, topic)?;
    }
    let mut socket = NodeSocket::to(run, 1);
    let request = FindCoordinatorRequest::default().with_key(protocol_string("any"));
    let has_coordinator = || socket.call(&request, 3).is_ok_and(|response| response.error_code == 0);
    ensure!(wait_until(run.setup.recovery_timeout(), has_coordinator), "there is no group coordinator");
    Ok(())
}

/// Asks for a preferred leader election. Returns whether the partition's first replica became its leader, or already
/// was.
pub fn elect_preferred(run: &Run, topic: &WorkloadTopic, index: i32) -> bool {
    let partitions = TopicPartitions::default().with_topic(protocol_string(topic.name)).with_partitions(vec![index]);
    let request = ElectLeadersRequest::default().with_topic_partitions(Some(vec![partitions])).with_timeout_ms(2000);
    // A request that gets no response counts as a failed election.
    let topics = NodeSocket::to(run, 1).call(&request, 2).unwrap_or_default().replica_election_results;
    let mut responses = topics.iter().flat_map(|topic| &topic.partition_result);
    responses.any(|response| {
        matches!(ResponseError::try_from_code(response.error_code), None | Some(ResponseError::ElectionNotNeeded))
    })
}
