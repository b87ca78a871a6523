//! Describing the settings of topics, groups, nodes, loggers and subscriptions to clients' metrics.

use std::collections::BTreeSet;

use floodmark_config::table::*;
use floodmark_config::{ConfigSource, Overridable, Overrides, Setting, UpdateMode, find_node_setting, update_mode};
use floodmark_metadata::decide::check_topic_name;
use floodmark_metadata::{MetadataImage, OverridesOwner};
use floodmark_security::{Operation, Resource};
use floodmark_wire::ApiError;

use super::{ConfigResource, Service, invalid_request};
use crate::topics::find_topic;

/// One setting of a resource, with its effective value.
pub struct DescribedSetting {
    pub name: String,
    pub setting: &'static Setting,
    pub value: Option<String>,
    /// The name, the value and the source of everything that gives a value, in order of precedence.
    pub synonyms: Vec<(String, String, ConfigSource)>,
    pub is_read_only: bool,
}

impl DescribedSetting {
    fn of_overridable(
        overridable: &'static Overridable,
        (value, synonyms): (String, Vec<floodmark_config::ConfigSynonym>),
    ) -> Self {
        let setting = &overridable.setting;
        let synonyms = synonyms.into_iter().map(|synonym| (synonym.name.to_owned(), synonym.value, synonym.source));
        let is_read_only = setting.is_floodmark_only();
        Self { name: setting.name.to_owned(), setting, value: Some(value), synonyms: synonyms.collect(), is_read_only }
    }

    /// Kafka lists the default of a group's setting among its synonyms, even if no node setting stands behind it.
    fn list_default_as_synonym(&mut self) {
        let is_listed = self.synonyms.iter().any(|(_, _, source)| *source == ConfigSource::Default);
        if let Some(default) = self.setting.default.filter(|_| !is_listed) {
            self.synonyms.push((self.name.clone(), default.to_owned(), ConfigSource::Default));
        }
    }

    /// `synonyms` are those of the node's key `key`, which may have a listener's prefix or be unknown.
    fn of_node(key: &str, synonyms: Vec<(String, String, ConfigSource)>) -> Self {
        let found = find_node_setting(key);
        Self {
            name: key.to_owned(),
            setting: found.map_or(&UNKNOWN_SETTING, |(_, setting)| setting),
            value: synonyms.first().map(|(_, value, _)| value.clone()),
            synonyms,
            // Kafka calls every key with a listener's prefix read-only, even one that it lets be changed.
            is_read_only: found.is_none_or(|(name, _)| name != key || update_mode(name) == UpdateMode::ReadOnly),
        }
    }
}

impl Service<'_> {
    pub fn describe_settings(&self, resource: ConfigResource<'_>) -> Result<Vec<DescribedSetting>, ApiError> {
        self.authorize_with_reason(Operation::DescribeConfigs, resource.acl_resource())?;
        let server = self.server;
        let image = server.image();
        let resolve_all = |settings: &'static [Overridable], owner: OverridesOwner| {
            let sources = image.setting_sources(image.overrides(&owner), server.id, &server.config.values);
            let listed = settings.iter().filter(|setting| setting.is_listed(sources.resource));
            listed.map(|setting| DescribedSetting::of_overridable(setting, setting.resolve(sources))).collect()
        };
        match resource {
            ConfigResource::Topic(name) => self.describe_topic_settings(&image, name),
            ConfigResource::Group("") | ConfigResource::Subscription("") => Err(invalid_request("The name is empty.")),
            ConfigResource::Group(id) => {
                let mut described: Vec<_> = resolve_all(GROUP_SETTINGS, OverridesOwner::Group(id.into()));
                described.iter_mut().for_each(DescribedSetting::list_default_as_synonym);
                Ok(described)
            }
            ConfigResource::Subscription(name) => {
                Ok(resolve_all(SUBSCRIPTION_SETTINGS, OverridesOwner::Subscription(name.into())))
            }
            ConfigResource::Node("") => {
                let describe = |(key, value): (&String, &String)| {
                    DescribedSetting::of_node(key, vec![(key.clone(), value.clone(), ConfigSource::Cluster)])
                };
                Ok(image.settings.overrides.iter().map(describe).collect())
            }
            ConfigResource::Node(id) | ConfigResource::Loggers(id) => {
                self.check_is_this_node(id)?;
                Ok(self.describe_node_settings(&image))
            }
        }
    }

    /// Returns the name and the level of each logger of the node `id`, which must be this one.
    pub fn describe_loggers(&self, id: &str) -> Result<Vec<(&'static str, &'static str)>, ApiError> {
        self.authorize_with_reason(Operation::DescribeConfigs, Resource::Cluster)?;
        self.check_is_this_node(id)?;
        Ok(self.server.loggers.describe())
    }

    fn describe_topic_settings(&self, image: &MetadataImage, name: &str) -> Result<Vec<DescribedSetting>, ApiError> {
        check_topic_name(name)?;
        let topic = find_topic(image, name)?;
        let partitions = image.partitions_of(topic.id, 0);
        let replication_factor =
            partitions.map(|(_, partition)| partition.original_replicas().len()).max().unwrap_or(0);
        let describe = |setting| {
            DescribedSetting::of_overridable(
                setting,
                self.server.resolve_topic_setting(image, topic, replication_factor, setting),
            )
        };
        Ok(TOPIC_SETTINGS.iter().filter(|setting| setting.is_listed(&topic.overrides)).map(describe).collect())
    }

    /// Describes every setting that Kafka or Floodmark has, and every other key that this node was given.
    fn describe_node_settings(&self, image: &MetadataImage) -> Vec<DescribedSetting> {
        let config = &self.server.config;
        let id = self.server.id;
        let overrides: [(&Overrides, _); 2] = [
            (image.overrides(&OverridesOwner::Broker(id)), ConfigSource::Broker),
            (&image.settings.overrides, ConfigSource::Cluster),
        ];
        let given_values = |key: &str| {
            let overridden = overrides.map(|(overrides, source)| (overrides.get(key).cloned(), source));
            let sources = overridden.into_iter().chain([(config.effective_value(key, id), ConfigSource::NodeFile)]);
            Vec::from_iter(sources.filter_map(|(value, source)| Some((key.to_owned(), value?, source))))
        };
        let broker_count = image.registered_brokers().count();
        let describe = |key: &str| {
            let mut synonyms = given_values(key);
            if let Some((name, setting)) = find_node_setting(key) {
                if name != key {
                    synonyms.extend(given_values(name));
                }
                let default = shown_default_in_cluster(name, setting, broker_count);
                synonyms.extend(default.map(|default| (name.to_owned(), default, ConfigSource::Default)));
            }
            DescribedSetting::of_node(key, synonyms)
        };
        let mut keys = BTreeSet::from_iter(all_node_names().map(|(name, _)| name));
        keys.extend(config.properties.iter().map(|property| property.key.as_str()));
        keys.extend(overrides.iter().flat_map(|(overrides, _)| overrides.keys().map(String::as_str)));
        keys.into_iter().map(describe).collect()
    }
}
