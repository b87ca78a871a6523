//! CreateTopics. From v5 the reply describes the new topic, from v6 a client that is over its quota is refused, and
//! from v7 the reply gives the id.

use std::collections::BTreeMap;

use floodmark_config::table::TOPIC_SETTINGS;
use floodmark_config::{ConfigSource, Overridable, Overrides};
use floodmark_metadata::Topic;
use floodmark_metadata::decide::{CreateTopic, TopicLayout, check_new_partitions};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, TopicId};
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};

use super::shared::{admin_deadline, deduplicate, find_duplicates, node_ids, run_concurrently};
use super::{Handler, RequestContext};

impl Handler for CreateTopicsRequest {
    async fn handle(self, call: &RequestContext<'_>) -> CreateTopicsResponse {
        let (deadline, repeated) =
            (admin_deadline(self.timeout_ms), find_duplicates(self.topics.iter().map(|topic| topic.name.clone())));
        let topics = deduplicate(self.topics, |topic| topic.name.clone());
        // The limit also bounds the reply, which lists every setting of each topic.
        let size = |asked: &CreatableTopic| match asked.num_partitions {
            -1 if asked.assignments.is_empty() => call.broker.config.default_partitions as usize,
            count => asked.assignments.len().max(count.max(1) as usize),
        };
        let within_limit = check_new_partitions(topics.iter().map(size).sum());
        let create = async |asked: &CreatableTopic| {
            within_limit.clone()?;
            if repeated.contains(&asked.name) {
                return Err(ApiError::new(ErrorCode::InvalidRequest, "Duplicate topic name."));
            }
            call.authorize_topic_creation(&asked.name)?;
            let create =
                call.broker.forward_to_controller(creation_decision(call, asked, self.validate_only)?, deadline);
            call.quotas
                .charge_mutations(if self.validate_only { 0 } else { size(asked) }, call.header.version >= 6, create)
                .await
        };
        let outcomes = run_concurrently(topics.iter().map(create).collect()).await;
        let results = topics.into_iter().zip(outcomes).map(|(asked, outcome)| {
            let result = CreatableTopicResult::default().with_name(asked.name).with_error_message(None);
            match outcome {
                Ok((topic, _)) if !call.is_allowed(Operation::DescribeConfigs, Resource::Topic(&topic.name)) => result
                    .with_topic_id(topic.id.uuid())
                    .with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.code()),
                Ok((topic, replication_factor)) => result
                    .with_topic_id(topic.id.uuid())
                    .with_num_partitions(topic.partition_count)
                    .with_replication_factor(replication_factor as i16)
                    .with_configs(Some(describe_settings(call, &topic, replication_factor))),
                Err(error) => result.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        });
        CreateTopicsResponse::default().with_topics(results.collect())
    }
}

fn creation_decision(
    call: &RequestContext<'_>,
    asked: &CreatableTopic,
    validate_only: bool,
) -> Result<CreateTopic, ApiError> {
    let overrides = asked.configs.iter().map(|config| match &config.value {
        Some(value) => Ok((config.name.to_string(), value.to_string())),
        None => Err(ApiError::new(
            ErrorCode::InvalidConfig,
            format!("Null value not supported for topic configs: {}", config.name),
        )),
    });
    let mut overrides = overrides.collect::<Result<_, _>>()?;
    let layout = requested_layout(call, asked, &mut overrides)?;
    let id = TopicId::random(&call.broker.host);
    Ok(CreateTopic { id, name: asked.name.to_string(), layout, overrides, validate_only })
}

fn requested_layout(
    call: &RequestContext<'_>,
    asked: &CreatableTopic,
    overrides: &mut Overrides,
) -> Result<TopicLayout, ApiError> {
    let config = &call.broker.config;
    if asked.assignments.is_empty() {
        return Ok(TopicLayout::Spread {
            partitions: if asked.num_partitions == -1 { config.default_partitions } else { asked.num_partitions },
            replication_factor: if asked.replication_factor == -1 {
                call.broker.default_replication_factor(overrides)
            } else {
                asked.replication_factor
            },
        });
    }
    if asked.num_partitions != -1 || asked.replication_factor != -1 {
        let problem = "With a manual partition assignment, the partition count and the replication factor must be -1.";
        return Err(ApiError::new(ErrorCode::InvalidRequest, problem));
    }
    let by_index: BTreeMap<_, _> =
        asked.assignments.iter().map(|each| (each.partition_index, node_ids(&each.broker_ids))).collect();
    if !by_index.keys().copied().eq(0..asked.assignments.len() as i32) {
        let problem = "The partitions of a manual assignment must be numbered from 0, each once and with no gap.";
        return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, problem));
    }
    Ok(TopicLayout::Assigned(by_index.into_values().collect()))
}

fn describe_settings(
    call: &RequestContext<'_>,
    topic: &Topic,
    replication_factor: usize,
) -> Vec<CreatableTopicConfigs> {
    let listed = TOPIC_SETTINGS.iter().filter(|setting| setting.is_listed(&topic.overrides));
    listed.map(|setting| describe_setting(call, topic, replication_factor, setting)).collect()
}

fn describe_setting(
    call: &RequestContext<'_>,
    topic: &Topic,
    replication_factor: usize,
    setting: &Overridable,
) -> CreatableTopicConfigs {
    let image = call.broker.replicas.image();
    let (value, synonyms) = call.broker.resolve_topic_setting(&image, topic, replication_factor, setting);
    // Here Kafka does say that a value comes from the file, when that gives it in a coarser unit.
    let otherwise =
        if Some(&*value) == setting.setting.default { ConfigSource::Default } else { ConfigSource::NodeFile };
    CreatableTopicConfigs::default()
        .with_name(setting.setting.name.into())
        .with_value(Some(value.into()))
        .with_config_source(synonyms.first().map_or(otherwise, |winner| winner.source) as i8)
}
