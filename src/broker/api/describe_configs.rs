//! DescribeConfigs, for topics, groups, this broker and its loggers. v3 adds types and documentation.

use floodmark_config::table::{node_names, shown_default_in_cluster};
use floodmark_config::{ConfigSource, ConfigSynonym, OverrideScope, Setting, SettingKind};
use floodmark_metadata::OverridesOwner;
use floodmark_metadata::decide::check_topic_name;
use floodmark_security::Operation;
use floodmark_wire::{ApiError, ErrorCode};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};

use super::common::config_resources::{
    BROKER_RESOURCE, GROUP_RESOURCE, LOGGER_RESOURCE, TOPIC_RESOURCE, acl_resource_for_config,
};
use super::common::duplicates::deduplicate;
use super::{Handler, RequestContext};
use crate::topics::find_topic;

/// Kafka's config source DYNAMIC_BROKER_LOGGER_CONFIG.
const LOGGER_SOURCE: i8 = 6;

/// One setting of a resource, with its effective value.
struct DescribedSetting {
    name: &'static str,
    setting: &'static Setting,
    value: Option<String>,
    /// Every source that gives a value, in order of precedence.
    synonyms: Vec<ConfigSynonym>,
}

impl Handler for DescribeConfigsRequest {
    async fn handle(mut self, context: &RequestContext<'_>) -> DescribeConfigsResponse {
        let resources = deduplicate(std::mem::take(&mut self.resources), |resource| {
            (resource.resource_type, resource.resource_name.clone())
        });
        let results = resources.into_iter().map(|resource| {
            let result = DescribeConfigsResult::default()
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone());
            match describe_resource(context, &self, &resource) {
                Ok(entries) => result.with_configs(entries),
                Err(error) => result.with_error_code(error.wire_code()).with_error_message(error.wire_message()),
            }
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }
}

/// Returns the response entries for those settings or loggers of `resource` that the request asks for.
fn describe_resource(
    context: &RequestContext<'_>,
    request: &DescribeConfigsRequest,
    resource: &DescribeConfigsResource,
) -> Result<Vec<DescribeConfigsResourceResult>, ApiError> {
    let acl_resource = acl_resource_for_config((resource.resource_type, &resource.resource_name));
    context.authorize_with_reason(Operation::DescribeConfigs, acl_resource)?;
    let keys = resource.configuration_keys.as_deref().unwrap_or_default();
    let is_wanted = |name: &str| keys.is_empty() || keys.iter().any(|key| key == name);
    if resource.resource_type == LOGGER_RESOURCE && resource.resource_name.parse() == Ok(context.broker.id.0) {
        let loggers = context.broker.loggers.describe().into_iter();
        return Ok(loggers.filter(|(name, _)| is_wanted(name)).map(logger_entry).collect());
    }
    let settings = describe_settings(context, resource)?.into_iter().filter(|setting| is_wanted(setting.name));
    Ok(settings.map(|setting| setting_entry(setting, request, resource)).collect())
}

fn describe_settings(
    context: &RequestContext<'_>,
    resource: &DescribeConfigsResource,
) -> Result<Vec<DescribedSetting>, ApiError> {
    let values = &context.broker.config.values;
    let id = context.broker.id;
    let name = resource.resource_name.as_str();
    let image = context.broker.replicas.image();
    let cluster_overrides = &image.settings.overrides;
    match resource.resource_type {
        TOPIC_RESOURCE => {
            check_topic_name(name)?;
            let topic = find_topic(&image, name)?;
            let partitions = image.partitions_of(topic.id, 0);
            let replication_factor =
                partitions.map(|(_, partition)| partition.original_replicas().len()).max().unwrap_or(0);
            let listed =
                OverrideScope::Topic.settings().filter(|(_, overridable)| overridable.is_listed(&topic.overrides));
            let described = listed.map(|(name, overridable)| {
                let (value, synonyms) =
                    context.broker.resolve_topic_setting(&image, topic, replication_factor, overridable);
                DescribedSetting { name, setting: &overridable.setting, value: Some(value), synonyms }
            });
            Ok(described.collect())
        }
        GROUP_RESOURCE if name.is_empty() => Err(ApiError::new(ErrorCode::InvalidRequest, "The group id is empty.")),
        GROUP_RESOURCE => {
            let group_overrides = image.overrides(&OverridesOwner::Group(name.into()));
            let described = OverrideScope::Group.settings().map(|(name, overridable)| {
                let (value, synonyms) = overridable.resolve(image.setting_sources(group_overrides, id, values));
                DescribedSetting { name, setting: &overridable.setting, value: Some(value), synonyms }
            });
            Ok(described.collect())
        }
        // The empty name asks for the defaults that were set at run time for all brokers.
        BROKER_RESOURCE if name.is_empty() => {
            let described = node_names().filter_map(|(name, setting)| {
                let synonym =
                    ConfigSynonym { name, value: cluster_overrides.get(name)?.clone(), source: ConfigSource::Cluster };
                Some(DescribedSetting { name, setting, value: Some(synonym.value.clone()), synonyms: vec![synonym] })
            });
            Ok(described.collect())
        }
        BROKER_RESOURCE if name.parse() == Ok(id.0) => {
            let broker_count = image.registered_brokers().count();
            let described = node_names().map(|(name, setting)| {
                let from_file = context.broker.config.effective_value(name, id);
                let sources = [
                    (image.overrides(&OverridesOwner::Broker(id)).get(name).cloned(), ConfigSource::Broker),
                    (cluster_overrides.get(name).cloned(), ConfigSource::Cluster),
                    (from_file, ConfigSource::NodeFile),
                    (shown_default_in_cluster(name, setting, broker_count), ConfigSource::Default),
                ];
                let synonyms: Vec<_> = sources
                    .into_iter()
                    .filter_map(|(value, source)| Some(ConfigSynonym { name, value: value?, source }))
                    .collect();
                DescribedSetting { name, setting, value: synonyms.first().map(|winner| winner.value.clone()), synonyms }
            });
            Ok(described.collect())
        }
        BROKER_RESOURCE | LOGGER_RESOURCE => Err(ApiError::new(
            ErrorCode::InvalidRequest,
            format!("Unexpected broker id, expected {id} or empty string, but received {name}"),
        )),
        other => Err(ApiError::new(ErrorCode::InvalidRequest, format!("Unsupported resource type: {other}"))),
    }
}

fn setting_entry(
    described: DescribedSetting,
    request: &DescribeConfigsRequest,
    resource: &DescribeConfigsResource,
) -> DescribeConfigsResourceResult {
    let DescribedSetting { name, setting, value, synonyms } = described;
    let is_secret = setting.is_sensitive(value.as_deref());
    let unless_secret = |value: String| (!is_secret).then(|| value.into());
    let source = synonyms.first().map_or(ConfigSource::Default, |winner| winner.source);
    let synonyms =
        synonyms.into_iter().filter(|_| request.include_synonyms).map(|ConfigSynonym { name, value, source }| {
            DescribeConfigsSynonym::default()
                .with_name(name.into())
                .with_value(unless_secret(value))
                .with_source(source as i8)
        });
    // A broker's setting can be changed at run time only if it can also be set for the whole cluster.
    let is_static_broker_setting =
        resource.resource_type == BROKER_RESOURCE && OverrideScope::Cluster.settings().all(|(known, _)| known != name);
    DescribeConfigsResourceResult::default()
        .with_name(name.into())
        .with_value(value.and_then(unless_secret))
        .with_is_sensitive(is_secret)
        .with_read_only(setting.is_floodmark_only() || is_static_broker_setting)
        .with_config_source(source as i8)
        .with_synonyms(synonyms.collect())
        .with_config_type(config_type_id(setting.kind))
        .with_documentation(request.include_documentation.then(|| setting.doc.into()))
}

fn logger_entry((name, level): (&'static str, &'static str)) -> DescribeConfigsResourceResult {
    let entry = DescribeConfigsResourceResult::default().with_name(name.into()).with_value(Some(level.into()));
    entry.with_config_source(LOGGER_SOURCE)
}

/// The number of the matching variant of Kafka's `ConfigType`.
fn config_type_id(kind: SettingKind) -> i8 {
    match kind {
        SettingKind::Bool => 1,
        SettingKind::Text | SettingKind::OneOf(_) | SettingKind::MirrorSource => 2,
        SettingKind::Int(_) | SettingKind::IntUpTo(..) => 3,
        SettingKind::Short(_) => 4,
        SettingKind::Long(_) => 5,
        SettingKind::Ratio | SettingKind::PositiveDouble => 6,
        SettingKind::List | SettingKind::ListOf(_) | SettingKind::Replicas => 7,
        SettingKind::Password => 9,
    }
}
