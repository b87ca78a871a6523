//! librdkafka's administrator.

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

fn single_result(results: KafkaResult<Vec<TopicResult>>) -> Result<(), RDKafkaErrorCode> {
    let mut results = results.map_err(|error| error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Fail))?;
    results.pop().ok_or(RDKafkaErrorCode::BadMessage)?.map(drop).map_err(|(_, code)| code)
}

pub fn create_topic(run: &Run, topic: &WorkloadTopic) -> Result<()> {
    let (admin, mut outcome) = (Admin::new(run)?, Ok(()));
    let exists = wait_until(4 * run.setup.recovery_timeout(), || {
        outcome = admin.create(topic.name, topic.partitions, topic.settings);
        matches!(outcome, Ok(()) | Err(RDKafkaErrorCode::TopicAlreadyExists))
    });
    ensure!(exists, "cannot create the topic {}: {outcome:?}", topic.name);
    Ok(())
}

/// The workloads' lasting topics, and the one for offsets, so that there is always a coordinator to aim at.
pub fn create_topics(run: &Run) -> Result<()> {
    run.setup.topics().try_for_each(|topic| create_topic(run, topic))?;
    let (mut socket, request) =
        (NodeSocket::to(run, 1), FindCoordinatorRequest::default().with_key(protocol_string("any")));
    let has_coordinator = || socket.call(&request, 3).is_ok_and(|response| response.error_code == 0);
    ensure!(wait_until(run.setup.recovery_timeout(), has_coordinator), "there is no group coordinator");
    Ok(())
}

/// Returns whether the partition's first replica has been made its leader, or already was.
pub fn elect_preferred(run: &Run, topic: &WorkloadTopic, index: i32) -> bool {
    let partitions = TopicPartitions::default().with_topic(protocol_string(topic.name)).with_partitions(vec![index]);
    let request = ElectLeadersRequest::default().with_topic_partitions(Some(vec![partitions])).with_timeout_ms(2000);
    let topics = NodeSocket::to(run, 1).call(&request, 2).unwrap_or_default().replica_election_results;
    let mut answers = topics.iter().flat_map(|topic| &topic.partition_result);
    answers.any(|answer| {
        matches!(ResponseError::try_from_code(answer.error_code), None | Some(ResponseError::ElectionNotNeeded))
    })
}
