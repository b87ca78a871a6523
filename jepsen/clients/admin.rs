//! Admin operations: creating, growing and deleting topics through librdkafka, configuring groups, and electing
//! preferred leaders.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_executor::block_on;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{
    DescribeConfigsRequest, ElectLeadersRequest, FindCoordinatorRequest, IncrementalAlterConfigsRequest,
};
use rdkafka::admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication, TopicResult};
use rdkafka::client::DefaultClientContext;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};

use super::socket::{NodeSocket, protocol_string};
use crate::run::{Run, wait_until};
use crate::workloads::WorkloadTopic;

/// The resource type of a group, in the requests about settings.
const GROUP_RESOURCE: i8 = 32;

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

/// Gives a group its settings, and waits until every node has them.
pub fn configure_group(run: &Run, group: &str, settings: &[(&str, &str)]) -> Result<()> {
    let mut outcome = Ok(());
    wait_until(run.setup.recovery_timeout(), || {
        outcome = alter_group_settings(&mut NodeSocket::to(run, 1), group, settings);
        outcome.is_ok()
    });
    outcome.with_context(|| format!("cannot configure the group {group}"))?;
    for node in run.setup.node_ids() {
        let mut socket = NodeSocket::to(run, node);
        let has_settings =
            wait_until(run.setup.recovery_timeout(), || has_group_settings(&mut socket, group, settings));
        ensure!(has_settings, "node {node} does not show the settings of the group {group}");
    }
    Ok(())
}

fn alter_group_settings(socket: &mut NodeSocket, group: &str, settings: &[(&str, &str)]) -> Result<()> {
    let to_config = |(name, value): &(&str, &str)| {
        AlterableConfig::default().with_name(protocol_string(name)).with_value(Some(protocol_string(value)))
    };
    let resource = AlterConfigsResource::default()
        .with_resource_type(GROUP_RESOURCE)
        .with_resource_name(protocol_string(group))
        .with_configs(settings.iter().map(to_config).collect());
    let response = socket.call(&IncrementalAlterConfigsRequest::default().with_resources(vec![resource]), 1)?;
    let result = response.responses.first().context("the response is empty")?;
    let message = result.error_message.as_deref().unwrap_or_default();
    ensure!(result.error_code == 0, "error {}: {message}", result.error_code);
    Ok(())
}

fn has_group_settings(socket: &mut NodeSocket, group: &str, settings: &[(&str, &str)]) -> bool {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(GROUP_RESOURCE)
        .with_resource_name(protocol_string(group))
        .with_configuration_keys(None);
    let Ok(response) = socket.call(&DescribeConfigsRequest::default().with_resources(vec![resource]), 4) else {
        return false;
    };
    let shown = Vec::from_iter(response.results.iter().flat_map(|result| &result.configs));
    settings.iter().all(|&(name, value)| {
        shown.iter().any(|config| config.name.as_str() == name && config.value.as_deref() == Some(value))
    })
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
