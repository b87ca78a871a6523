//! Describing and changing dynamic settings, with DescribeConfigs and IncrementalAlterConfigs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use floodmark_wire::guard::Guarded;
use floodmark_wire::{ErrorCode, NodeId, text};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use serde::Serialize;

use crate::{Client, Result, check_error_with_message, single_entry};

const SET_OPERATION: i8 = 0;
const DELETE_OPERATION: i8 = 1;
/// The names of the config sources, indexed by their numbers in DescribeConfigs.
const SOURCE_NAMES: [&str; 9] =
    ["unknown", "topic", "broker", "cluster", "file", "default", "logger", "unknown", "group"];

/// Something that has settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigResource<'a> {
    Topic(&'a str),
    Group(&'a str),
    Broker(NodeId),
    /// A broker's log levels.
    Loggers(NodeId),
    /// The cluster-wide defaults of all brokers.
    Cluster,
}

/// One setting, as DescribeConfigs reports it.
#[derive(Clone, Debug, Serialize)]
pub struct SettingDescription {
    pub name: String,
    pub value: Option<String>,
    /// Where the value comes from: `topic`, `group`, `broker`, `cluster`, `logger`, `file` or `default`.
    pub source: &'static str,
}

impl ConfigResource<'_> {
    /// The resource type and resource name, as Kafka's protocol encodes them.
    fn type_and_name(self) -> (i8, String) {
        match self {
            Self::Topic(name) => (2, name.to_owned()),
            Self::Group(name) => (32, name.to_owned()),
            Self::Broker(id) => (4, id.to_string()),
            Self::Loggers(id) => (8, id.to_string()),
            Self::Cluster => (4, String::new()),
        }
    }

    /// Builds the DescribeConfigs entry that requests `keys`, or all settings if `keys` is empty.
    fn to_describe_resource(self, keys: &[&str]) -> DescribeConfigsResource {
        let (resource_type, name) = self.type_and_name();
        let keys = (!keys.is_empty()).then(|| keys.iter().map(|key| text(key)).collect());
        DescribeConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(text(&name))
            .with_configuration_keys(keys)
    }
}

impl Client {
    /// Sets each key to its value, or deletes it if the value is `None`. The changes apply atomically, and other keys
    /// are unaffected.
    pub async fn alter_settings(&self, resource: ConfigResource<'_>, changes: &[(&str, Option<&str>)]) -> Result<()> {
        let (resource_type, name) = resource.type_and_name();
        let configs = changes.iter().map(|&(key, value)| {
            AlterableConfig::default()
                .with_name(text(key))
                .with_config_operation(if value.is_some() { SET_OPERATION } else { DELETE_OPERATION })
                .with_value(value.map(text))
        });
        let entry = AlterConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(text(&name))
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![entry]);
        let result = single_entry(self.call_broker_for_resource(resource, &request, 0..=1).await?.responses)?;
        check_error_with_message(result.error_code, &result.error_message)
    }

    /// Returns all settings of a resource, sorted by name.
    pub async fn describe_settings(&self, resource: ConfigResource<'_>) -> Result<Vec<SettingDescription>> {
        let request = DescribeConfigsRequest::default().with_resources(vec![resource.to_describe_resource(&[])]);
        let response = self.call_broker_for_resource(resource, &request, 1..=4).await?;
        parse_settings(single_entry(response.results)?)
    }

    /// Returns the settings named by `keys` (all, if it is empty) for each of `topics`. Topics that do not exist are
    /// left out. Any other error of a topic fails the whole call.
    pub async fn describe_topic_settings(
        &self,
        topics: &[&str],
        keys: &[&str],
    ) -> Result<BTreeMap<String, Vec<SettingDescription>>> {
        let results = self.try_describe_topic_settings(topics, keys).await?;
        results.into_iter().map(|(topic, settings)| Ok((topic, settings?))).collect()
    }

    /// Like [`Self::describe_topic_settings`], but returns each topic's error separately.
    pub async fn try_describe_topic_settings(
        &self,
        topics: &[&str],
        keys: &[&str],
    ) -> Result<BTreeMap<String, Result<Vec<SettingDescription>>>> {
        let mut by_topic = BTreeMap::new();
        for chunk in topics.chunks(1000) {
            let resources = chunk.iter().map(|name| ConfigResource::Topic(name).to_describe_resource(keys));
            let request = DescribeConfigsRequest::default().with_resources(resources.collect());
            for result in self.call_any_broker(&request, 1..=4).await?.results {
                if result.error_code != ErrorCode::UnknownTopicOrPartition.code() {
                    by_topic.insert(result.resource_name.to_string(), parse_settings(result));
                }
            }
        }
        Ok(by_topic)
    }

    /// Returns the settings that are set on the topic itself.
    pub(crate) async fn describe_topic_overrides(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let settings = self.describe_settings(ConfigResource::Topic(name)).await?;
        let overrides = settings.into_iter().filter(|setting| setting.source == "topic");
        Ok(overrides.map(|setting| (setting.name, setting.value.unwrap_or_default())).collect())
    }

    /// Sends a request about one broker's settings to that broker, and any other request to any broker.
    async fn call_broker_for_resource<R: Guarded>(
        &self,
        resource: ConfigResource<'_>,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<R::Response> {
        match resource {
            ConfigResource::Broker(id) | ConfigResource::Loggers(id) => {
                self.call(&self.find_broker_address(id).await?, request, versions).await
            }
            _ => self.call_any_broker(request, versions).await,
        }
    }
}

fn parse_settings(result: DescribeConfigsResult) -> Result<Vec<SettingDescription>> {
    check_error_with_message(result.error_code, &result.error_message)?;
    let mut settings = Vec::from_iter(result.configs.into_iter().map(|config| SettingDescription {
        name: config.name.to_string(),
        value: config.value.map(|value| value.to_string()),
        source: SOURCE_NAMES.get(config.config_source as usize).unwrap_or(&SOURCE_NAMES[0]),
    }));
    settings.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(settings)
}
