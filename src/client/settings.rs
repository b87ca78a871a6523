//! The settings that can change while a cluster runs.

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, text};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use crate::{Client, Result, check, only};

const TOPIC_RESOURCE: i8 = 2;
const BROKER_RESOURCE: i8 = 4;
const SET_OPERATION: i8 = 0;
const DELETE_OPERATION: i8 = 1;
const SET_ON_TOPIC: i8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingsOf<'a> {
    Topic(&'a str),
    /// The default for every broker.
    Cluster,
}

impl Client {
    /// Sets each key to its value, or deletes it if that is `None`: all of them or none. Other keys stay as they are.
    pub async fn alter_settings(&self, owner: SettingsOf<'_>, changes: &[(&str, Option<&str>)]) -> Result<()> {
        let (resource_type, name) = match owner {
            SettingsOf::Topic(name) => (TOPIC_RESOURCE, name),
            SettingsOf::Cluster => (BROKER_RESOURCE, ""),
        };
        let configs = changes.iter().map(|&(key, value)| {
            AlterableConfig::default()
                .with_name(text(key))
                .with_config_operation(if value.is_some() { SET_OPERATION } else { DELETE_OPERATION })
                .with_value(value.map(text))
        });
        let resource = AlterConfigsResource::default()
            .with_resource_type(resource_type)
            .with_resource_name(text(name))
            .with_configs(configs.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let result = only(self.call_any(&request, 0..=1).await?.responses)?;
        Ok(ApiError::check(result.error_code, result.error_message.as_deref())?)
    }

    pub(crate) async fn topic_overrides(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let resource =
            DescribeConfigsResource::default().with_resource_type(TOPIC_RESOURCE).with_resource_name(text(name));
        let request = DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)]);
        let result = only(self.call_any(&request, 1..=4).await?.results)?;
        check(result.error_code)?;
        let own = result.configs.into_iter().filter(|config| config.config_source == SET_ON_TOPIC);
        Ok(own.map(|config| (config.name.to_string(), config.value.unwrap_or_default().to_string())).collect())
    }
}
