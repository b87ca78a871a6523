//! The settings that can change while a cluster runs.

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
/// By their numbers in DescribeConfigs.
const SOURCE_NAMES: [&str; 9] =
    ["unknown", "topic", "broker", "cluster", "file", "default", "logger", "unknown", "group"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigResource<'a> {
    Topic(&'a str),
    Group(&'a str),
    Broker(NodeId),
    /// A broker's log levels.
    Loggers(NodeId),
    /// The default for every broker.
    Cluster,
}

#[derive(Clone, Debug, Serialize)]
pub struct SettingDescription {
    pub name: String,
    pub value: Option<String>,
    /// Where the value comes from: `topic`, `group`, `broker`, `cluster`, `logger`, `file` or `default`.
    pub source: &'static str,
}

impl ConfigResource<'_> {
    fn type_and_name(self) -> (i8, String) {
        match self {
            Self::Topic(name) => (2, name.to_owned()),
            Self::Group(name) => (32, name.to_owned()),
            Self::Broker(id) => (4, id.to_string()),
            Self::Loggers(id) => (8, id.to_string()),
            Self::Cluster => (4, String::new()),
        }
    }

    /// With no `keys`, for all of them.
    fn to_describe_resource(self, keys: &[&str]) -> DescribeConfigsResource {
        let ((kind, name), keys) =
            (self.type_and_name(), (!keys.is_empty()).then(|| keys.iter().map(|key| text(key)).collect()));
        DescribeConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(&name))
            .with_configuration_keys(keys)
    }
}

impl Client {
    /// Sets each key to its value, or deletes it if that is `None`: all of them or none. Other keys stay as they are.
    pub async fn alter_settings(&self, owner: ConfigResource<'_>, changes: &[(&str, Option<&str>)]) -> Result<()> {
        let (resource_type, name) = owner.type_and_name();
        let configs = changes.iter().map(|&(key, value)| {
            AlterableConfig::default()
                .with_name(text(key))
                .with_config_operation(if value.is_some() { SET_OPERATION } else { DELETE_OPERATION })
                .with_value(value.map(text))
        });
        let resource = AlterConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(text(&name))
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let result = single_entry(self.call_broker_for_resource(owner, &request, 0..=1).await?.responses)?;
        check_error_with_message(result.error_code, &result.error_message)
    }

    /// In order of name.
    pub async fn describe_settings(&self, owner: ConfigResource<'_>) -> Result<Vec<SettingDescription>> {
        let request = DescribeConfigsRequest::default().with_resources(vec![owner.to_describe_resource(&[])]);
        parse_settings(single_entry(self.call_broker_for_resource(owner, &request, 1..=4).await?.results)?)
    }

    /// Those named by `keys`, for each of `topics` that still exists.
    pub async fn describe_topic_settings(
        &self,
        topics: &[&str],
        keys: &[&str],
    ) -> Result<BTreeMap<String, Vec<SettingDescription>>> {
        let each = self.try_describe_topic_settings(topics, keys).await?;
        each.into_iter().map(|(topic, settings)| Ok((topic, settings?))).collect()
    }

    /// The same, where some may be refused.
    pub async fn try_describe_topic_settings(
        &self,
        topics: &[&str],
        keys: &[&str],
    ) -> Result<BTreeMap<String, Result<Vec<SettingDescription>>>> {
        let mut all = BTreeMap::new();
        for some in topics.chunks(1000) {
            let request = DescribeConfigsRequest::default().with_resources(
                some.iter().map(|name| ConfigResource::Topic(name).to_describe_resource(keys)).collect(),
            );
            for result in self
                .call_any_broker(&request, 1..=4)
                .await?
                .results
                .into_iter()
                .filter(|result| result.error_code != ErrorCode::UnknownTopicOrPartition.code())
            {
                all.insert(result.resource_name.to_string(), parse_settings(result));
            }
        }
        Ok(all)
    }

    pub(crate) async fn describe_topic_overrides(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let own = self
            .describe_settings(ConfigResource::Topic(name))
            .await?
            .into_iter()
            .filter(|setting| setting.source == "topic");
        Ok(own.map(|setting| (setting.name, setting.value.unwrap_or_default())).collect())
    }

    async fn call_broker_for_resource<R: Guarded>(
        &self,
        owner: ConfigResource<'_>,
        request: &R,
        versions: RangeInclusive<i16>,
    ) -> Result<R::Response> {
        match owner {
            ConfigResource::Broker(id) | ConfigResource::Loggers(id) => {
                self.call(&self.find_broker_address(id).await?, request, versions).await
            }
            _ => self.call_any_broker(request, versions).await,
        }
    }
}

fn parse_settings(result: DescribeConfigsResult) -> Result<Vec<SettingDescription>> {
    check_error_with_message(result.error_code, &result.error_message)?;
    let mut all = Vec::from_iter(result.configs.into_iter().map(|config| SettingDescription {
        name: config.name.to_string(),
        value: config.value.map(|value| value.to_string()),
        source: SOURCE_NAMES.get(config.config_source as usize).unwrap_or(&SOURCE_NAMES[0]),
    }));
    all.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(all)
}
