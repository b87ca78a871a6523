//! CreateTopics. From v5 the response describes the new topic, from v6 a client that is over its mutation quota is
//! refused instead of only throttled, and from v7 the response gives the topic id.

use std::collections::BTreeMap;

use floodmark_config::table::TOPIC_SETTINGS;
use floodmark_config::{ConfigSource, Overridable};
use floodmark_metadata::Topic;
use floodmark_metadata::decide::check_new_partitions;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};

use super::common::ids::node_ids;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::{deduplicate, find_duplicates};
use crate::service::{NewTopic, NewTopicLayout, run_concurrently};

impl AdminHandler for CreateTopicsRequest {
    async fn handle(self, context: &AdminContext<'_>) -> CreateTopicsResponse {
        let deadline = admin_deadline(self.timeout_ms);
        let duplicates = find_duplicates(self.topics.iter().map(|topic| topic.name.clone()));
        let topics = deduplicate(self.topics, |topic| topic.name.clone());
        // The limit on new partitions also bounds the response, which lists every setting of each topic. That is why a
        // topic counts for at least one partition.
        let partition_count = |requested: &CreatableTopic| match requested.num_partitions {
            -1 if requested.assignments.is_empty() => context.service.server.config.default_partitions as usize,
            count => requested.assignments.len().max(count.max(1) as usize),
        };
        let within_limit = check_new_partitions(topics.iter().map(partition_count).sum());
        let create = async |requested: &CreatableTopic| {
            within_limit.clone()?;
            if duplicates.contains(&requested.name) {
                return Err(ApiError::new(ErrorCode::InvalidRequest, "Duplicate topic name."));
            }
            let topic = match parse_topic(requested, self.validate_only) {
                Ok(topic) => topic,
                Err(error) => return context.service.authorize_topic_creation(&requested.name).and(Err(error)),
            };
            context.service.create_topic(topic, Some(context.mutation_quota(6)), deadline).await
        };
        let outcomes = run_concurrently(topics.iter().map(create).collect()).await;
        let results = topics.into_iter().zip(outcomes).map(|(requested, outcome)| {
            let result = CreatableTopicResult::default().with_name(requested.name).with_error_message(None);
            match outcome {
                Ok((topic, _))
                    if !context.service.is_allowed(Operation::DescribeConfigs, Resource::Topic(&topic.name)) =>
                {
                    result
                        .with_topic_id(topic.id.uuid())
                        .with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.code())
                }
                Ok((topic, replication_factor)) => result
                    .with_topic_id(topic.id.uuid())
                    .with_num_partitions(topic.partition_count)
                    .with_replication_factor(replication_factor as i16)
                    .with_configs(Some(describe_settings(context, &topic, replication_factor))),
                Err(error) => result.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        });
        CreateTopicsResponse::default().with_topics(results.collect())
    }
}

fn parse_topic(requested: &CreatableTopic, validate_only: bool) -> Result<NewTopic, ApiError> {
    let overrides = requested.configs.iter().map(|config| match &config.value {
        Some(value) => Ok((config.name.to_string(), value.to_string())),
        None => Err(ApiError::new(
            ErrorCode::InvalidConfig,
            format!("Null value not supported for topic configs: {}", config.name),
        )),
    });
    let overrides = overrides.collect::<Result<_, _>>()?;
    Ok(NewTopic { name: requested.name.to_string(), layout: parse_layout(requested)?, overrides, validate_only })
}

/// The replica placement that the request asks for, where -1 means the node's default.
fn parse_layout(requested: &CreatableTopic) -> Result<NewTopicLayout, ApiError> {
    if requested.assignments.is_empty() {
        return Ok(NewTopicLayout::Spread {
            partitions: Some(requested.num_partitions).filter(|&count| count != -1),
            replication_factor: Some(requested.replication_factor).filter(|&factor| factor != -1),
        });
    }
    if requested.num_partitions != -1 || requested.replication_factor != -1 {
        let problem = "With a manual partition assignment, the partition count and the replication factor must be -1.";
        return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
    }
    let by_index: BTreeMap<_, _> = requested
        .assignments
        .iter()
        .map(|assignment| (assignment.partition_index, node_ids(&assignment.broker_ids)))
        .collect();
    if !by_index.keys().copied().eq(0..requested.assignments.len() as i32) {
        let problem = "The partitions of a manual assignment must be numbered from 0, each once and with no gap.";
        return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, problem));
    }
    Ok(NewTopicLayout::Assigned(by_index.into_values().collect()))
}

fn describe_settings(
    context: &AdminContext<'_>,
    topic: &Topic,
    replication_factor: usize,
) -> Vec<CreatableTopicConfigs> {
    let listed = TOPIC_SETTINGS.iter().filter(|setting| setting.is_listed(&topic.overrides));
    listed.map(|setting| describe_setting(context, topic, replication_factor, setting)).collect()
}

fn describe_setting(
    context: &AdminContext<'_>,
    topic: &Topic,
    replication_factor: usize,
    setting: &Overridable,
) -> CreatableTopicConfigs {
    let image = context.service.server.image();
    let (value, synonyms) = context.service.server.resolve_topic_setting(&image, topic, replication_factor, setting);
    // A value that the properties file gives in a coarser unit (hours for milliseconds, say) has no synonym. In this
    // response Kafka still reports the file as its source.
    let fallback_source =
        if Some(&*value) == setting.setting.default { ConfigSource::Default } else { ConfigSource::NodeFile };
    CreatableTopicConfigs::default()
        .with_name(setting.setting.name.into())
        .with_value(Some(value.into()))
        .with_config_source(synonyms.first().map_or(fallback_source, |winner| winner.source) as i8)
}
