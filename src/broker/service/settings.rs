//! Describing and changing the settings of topics, groups, nodes and loggers.

use floodmark_config::table::{node_names, shown_default_in_cluster};
use floodmark_config::{ConfigSource, ConfigSynonym, OverrideScope, Setting, check_group_overrides};
use floodmark_metadata::OverridesOwner;
use floodmark_metadata::decide::{AlterSettings, FindTopic, SettingEdit, SettingsTarget, check_topic_name};
use floodmark_metadata::timeline::{AdminAction, AdminChange, ValueChange};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use tokio::time::Instant;

use super::duplicates::find_duplicates;
use super::{Service, invalid_request};
use crate::topics::find_topic;

/// Something that has settings. A node is named by its id as text, and the empty name stands for every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConfigResource<'a> {
    Topic(&'a str),
    Node(&'a str),
    Loggers(&'a str),
    Group(&'a str),
}

/// The changes to one resource's settings.
pub struct SettingsChange {
    pub edits: Vec<(String, SettingEdit)>,
    /// Whether overrides that `edits` does not mention are removed.
    pub replaces_all: bool,
    pub validate_only: bool,
}

/// One setting of a resource, with its effective value.
pub struct DescribedSetting {
    pub name: &'static str,
    pub setting: &'static Setting,
    pub value: Option<String>,
    /// Every source that gives a value, in order of precedence.
    pub synonyms: Vec<ConfigSynonym>,
}

impl<'a> ConfigResource<'a> {
    /// The resource whose ACLs control access to these settings.
    pub fn acl_resource(self) -> Resource<'a> {
        match self {
            Self::Topic(name) => Resource::Topic(name),
            Self::Group(id) => Resource::Group(id),
            Self::Node(_) | Self::Loggers(_) => Resource::Cluster,
        }
    }
}

impl Service<'_> {
    pub fn describe_settings(&self, resource: ConfigResource<'_>) -> Result<Vec<DescribedSetting>, ApiError> {
        self.authorize_with_reason(Operation::DescribeConfigs, resource.acl_resource())?;
        let server = self.server;
        let values = &server.config.values;
        let id = server.id;
        let image = server.image();
        let cluster_overrides = &image.settings.overrides;
        match resource {
            ConfigResource::Topic(name) => {
                check_topic_name(name)?;
                let topic = find_topic(&image, name)?;
                let partitions = image.partitions_of(topic.id, 0);
                let replication_factor =
                    partitions.map(|(_, partition)| partition.original_replicas().len()).max().unwrap_or(0);
                let listed =
                    OverrideScope::Topic.settings().filter(|(_, overridable)| overridable.is_listed(&topic.overrides));
                let described = listed.map(|(name, overridable)| {
                    let (value, synonyms) =
                        server.resolve_topic_setting(&image, topic, replication_factor, overridable);
                    DescribedSetting { name, setting: &overridable.setting, value: Some(value), synonyms }
                });
                Ok(described.collect())
            }
            ConfigResource::Group("") => Err(invalid_request("The group id is empty.")),
            ConfigResource::Group(name) => {
                let group_overrides = image.overrides(&OverridesOwner::Group(name.into()));
                let described = OverrideScope::Group.settings().map(|(name, overridable)| {
                    let (value, synonyms) = overridable.resolve(image.setting_sources(group_overrides, id, values));
                    DescribedSetting { name, setting: &overridable.setting, value: Some(value), synonyms }
                });
                Ok(described.collect())
            }
            ConfigResource::Node("") => {
                let described = node_names().filter_map(|(name, setting)| {
                    let value = cluster_overrides.get(name)?.clone();
                    let synonyms = vec![ConfigSynonym { name, value: value.clone(), source: ConfigSource::Cluster }];
                    Some(DescribedSetting { name, setting, value: Some(value), synonyms })
                });
                Ok(described.collect())
            }
            ConfigResource::Node(name) | ConfigResource::Loggers(name) => {
                self.check_is_this_node(name)?;
                let broker_count = image.registered_brokers().count();
                let described = node_names().map(|(name, setting)| {
                    let sources = [
                        (image.overrides(&OverridesOwner::Broker(id)).get(name).cloned(), ConfigSource::Broker),
                        (cluster_overrides.get(name).cloned(), ConfigSource::Cluster),
                        (server.config.effective_value(name, id), ConfigSource::NodeFile),
                        (shown_default_in_cluster(name, setting, broker_count), ConfigSource::Default),
                    ];
                    let synonyms: Vec<_> = sources
                        .into_iter()
                        .filter_map(|(value, source)| Some(ConfigSynonym { name, value: value?, source }))
                        .collect();
                    let value = synonyms.first().map(|winner| winner.value.clone());
                    DescribedSetting { name, setting, value, synonyms }
                });
                Ok(described.collect())
            }
        }
    }

    /// Returns the name and the level of each logger of the node `id`, which must be this one.
    pub fn describe_loggers(&self, id: &str) -> Result<Vec<(&'static str, &'static str)>, ApiError> {
        self.authorize_with_reason(Operation::DescribeConfigs, Resource::Cluster)?;
        self.check_is_this_node(id)?;
        Ok(self.server.loggers.describe())
    }

    /// Makes all of the edits or none. `change` is an error if it could not be parsed, which only a caller with the
    /// permission is told.
    pub async fn alter_settings(
        &self,
        resource: ConfigResource<'_>,
        change: Result<SettingsChange, ApiError>,
        deadline: Instant,
    ) -> Result<(), ApiError> {
        self.authorize_with_reason(Operation::AlterConfigs, resource.acl_resource())?;
        let SettingsChange { edits, replaces_all, validate_only } = change?;
        if let Some(name) = find_duplicates(edits.iter().map(|(name, _)| name)).first() {
            return Err(invalid_request(format!("Error due to duplicate config keys: {name}")));
        }
        let server = self.server;
        let target = match resource {
            ConfigResource::Topic("") | ConfigResource::Group("") => {
                return Err(invalid_request("Only brokers have a default resource."));
            }
            ConfigResource::Topic(name) => {
                check_topic_name(name)?;
                SettingsTarget::Topic(self.forward_to_controller(FindTopic::Named(name.to_owned()), deadline).await?.id)
            }
            ConfigResource::Node("") => SettingsTarget::Cluster,
            ConfigResource::Node(id) => {
                self.check_is_this_node(id)?;
                SettingsTarget::Other(OverridesOwner::Broker(server.id))
            }
            ConfigResource::Loggers(_) if replaces_all => {
                return Err(invalid_request("Loggers are changed by IncrementalAlterConfigs."));
            }
            ConfigResource::Loggers(id) => {
                self.check_is_this_node(id)?;
                let changes = edits.iter().map(log_level_change).collect::<Result<Vec<_>, _>>()?;
                return self.alter_loggers(&changes, validate_only).await;
            }
            ConfigResource::Group(id) => SettingsTarget::Other(OverridesOwner::Group(id.into())),
        };
        let decision = AlterSettings { target, replaces_all, edits, validate_only };
        // The bounds on a group's settings are in the node's properties file, which the controller cannot see, so they
        // are checked here.
        if let ConfigResource::Group(_) = resource {
            let image = server.image();
            let (_, overrides) = decision.preview(&image)?;
            check_group_overrides(image.setting_sources(&overrides, server.id, &server.config.values))
                .map_err(|error| ApiError::new(ErrorCode::InvalidConfig, error.0))?;
        }
        self.forward_to_controller(decision, deadline).await
    }

    async fn alter_loggers(&self, changes: &[(&str, Option<&str>)], validate_only: bool) -> Result<(), ApiError> {
        let loggers = &self.server.loggers;
        let before = loggers.describe();
        loggers.alter(changes, validate_only)?;
        let changed = before.into_iter().zip(loggers.describe()).filter(|(old, new)| old != new);
        let values = changed.map(|((name, old), (_, new))| ValueChange::new(name, Some(old), Some(new)));
        let change = AdminChange::of_node(AdminAction::ChangeLogLevels, self.server.id).with_values(values);
        self.record_changes(change.unless_without_values()).await;
        Ok(())
    }

    fn check_is_this_node(&self, id: &str) -> Result<(), ApiError> {
        let own_id = self.server.id;
        if id.parse() == Ok(own_id.0) {
            Ok(())
        } else {
            Err(invalid_request(format!("This is node {own_id}, and not {id:?}.")))
        }
    }
}

/// Converts an edit to a logger's name and its new level, where `None` resets the level.
fn log_level_change((name, edit): &(String, SettingEdit)) -> Result<(&str, Option<&str>), ApiError> {
    match edit {
        SettingEdit::Set(level) | SettingEdit::Raise(level) => Ok((name, Some(level))),
        SettingEdit::Delete => Ok((name, None)),
        SettingEdit::Append(_) | SettingEdit::Subtract(_) | SettingEdit::Restrict(_) => {
            Err(invalid_request(format!("The level of {name} is not a list.")))
        }
    }
}
