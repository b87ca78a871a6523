//! DescribeConfigs, for topics, groups, subscriptions, this node and its loggers. v3 adds types and documentation.

use floodmark_config::{ConfigSource, SettingKind};
use floodmark_security::Operation;
use floodmark_wire::ApiError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};

use super::common::config_resources::parse_config_resource;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::deduplicate;
use crate::service::{ConfigResource, DescribedSetting};

/// Kafka's config source DYNAMIC_BROKER_LOGGER_CONFIG.
const LOGGER_SOURCE: i8 = 6;
/// Kafka's config type for a key that is in no table.
const UNKNOWN_TYPE: i8 = 0;

impl AdminHandler for DescribeConfigsRequest {
    async fn handle(mut self, context: &AdminContext<'_>) -> DescribeConfigsResponse {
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
    context: &AdminContext<'_>,
    request: &DescribeConfigsRequest,
    resource: &DescribeConfigsResource,
) -> Result<Vec<DescribeConfigsResourceResult>, ApiError> {
    let service = &context.service;
    let keys = resource.configuration_keys.as_deref().unwrap_or_default();
    let is_wanted = |name: &str| keys.is_empty() || keys.iter().any(|key| key == name);
    match parse_config_resource(service, Operation::DescribeConfigs, (resource.resource_type, &resource.resource_name))?
    {
        ConfigResource::Loggers(id) => {
            let loggers = service.describe_loggers(id)?.into_iter();
            Ok(loggers.filter(|(name, _)| is_wanted(name)).map(logger_entry).collect())
        }
        other => {
            let settings = service.describe_settings(other)?.into_iter().filter(|setting| is_wanted(&setting.name));
            Ok(settings.map(|setting| setting_entry(setting, request)).collect())
        }
    }
}

fn setting_entry(described: DescribedSetting, request: &DescribeConfigsRequest) -> DescribeConfigsResourceResult {
    let DescribedSetting { name, setting, value, synonyms, is_read_only } = described;
    let is_secret = setting.is_sensitive(value.as_deref())
        || synonyms.iter().any(|(_, value, _)| setting.is_sensitive(Some(value)));
    let unless_secret = |value: String| (!is_secret).then(|| value.into());
    let source = synonyms.first().map_or(ConfigSource::Default, |(.., source)| *source);
    let synonyms = synonyms.into_iter().filter(|_| request.include_synonyms).map(|(name, value, source)| {
        DescribeConfigsSynonym::default()
            .with_name(name.into())
            .with_value(unless_secret(value))
            .with_source(source as i8)
    });
    DescribeConfigsResourceResult::default()
        .with_name(name.into())
        .with_value(value.and_then(unless_secret))
        .with_is_sensitive(is_secret)
        .with_read_only(is_read_only)
        .with_config_source(source as i8)
        .with_synonyms(synonyms.collect())
        .with_config_type(if setting.name.is_empty() { UNKNOWN_TYPE } else { config_type_id(setting.kind) })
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
        SettingKind::Ratio | SettingKind::PositiveDouble | SettingKind::Double => 6,
        SettingKind::List | SettingKind::ListOf(_) | SettingKind::Replicas => 7,
        SettingKind::Class(_) => 8,
        SettingKind::Password => 9,
    }
}
