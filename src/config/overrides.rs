//! Dynamic settings of topics, groups, brokers and metrics subscriptions, and the order in which their sources apply.
//!
//! The first of these that gives a value wins: the topic's or group's own override, the broker's override, the
//! cluster-wide override, the node's properties file, and the default.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::run_time::find_changeable;
use crate::secret::HIDDEN;
use crate::setting::suggestion;
use crate::table::*;
use crate::{ConfigError, ConfigValues, MetricsSubscription, Setting, Support, find_node_setting};

/// Settings that were changed at run time, by name. Each value has passed [`OverrideScope::check`].
pub type Overrides = BTreeMap<String, String>;

/// The kind of resource that overrides are set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverrideScope {
    Topic,
    /// The defaults of all brokers, under the names that a node's file uses.
    Cluster,
    Broker,
    Group,
    /// A subscription to clients' metrics.
    Subscription,
}

/// Everything that can give a setting its value.
#[derive(Clone, Copy)]
pub struct ConfigSources<'a> {
    /// The overrides of the topic or group itself.
    pub resource: &'a Overrides,
    pub broker: &'a Overrides,
    pub cluster: &'a Overrides,
    pub node: &'a ConfigValues,
}

/// A setting that can be overridden at run time.
#[derive(Debug)]
pub struct Overridable {
    pub setting: Setting,
    /// The name under which a node's file sets the default.
    pub node_name: Option<&'static str>,
    /// Node settings that give the same default in a larger unit, such as hours, each with the factor that converts it.
    pub coarser_units: &'static [(&'static Setting, i64)],
}

/// Where a value comes from, numbered as DescribeConfigs numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigSource {
    Topic = 1,
    Broker = 2,
    Cluster = 3,
    NodeFile = 4,
    Default = 5,
    Subscription = 7,
    Group = 8,
}

/// One of the sources that give a setting a value, as DescribeConfigs lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigSynonym {
    pub name: &'static str,
    pub value: String,
    pub source: ConfigSource,
}

impl Overridable {
    /// Returns the effective value, and every source that gives a value, in order of precedence.
    pub fn resolve(&self, sources: ConfigSources<'_>) -> (String, Vec<ConfigSynonym>) {
        let Setting { name, default, .. } = &self.setting;
        let node = sources.node;
        let synonym = |name, value: &str, source| ConfigSynonym { name, value: value.to_owned(), source };
        let is_among = |settings: &[Self]| settings.iter().any(|known| known.setting.name == *name);
        let resource_source = if is_among(GROUP_SETTINGS) {
            ConfigSource::Group
        } else if is_among(SUBSCRIPTION_SETTINGS) {
            ConfigSource::Subscription
        } else {
            ConfigSource::Topic
        };
        let mut synonyms =
            Vec::from_iter(sources.resource.get(*name).map(|value| synonym(name, value, resource_source)));
        if let Some(name) = self.node_name {
            synonyms.extend(sources.broker.get(name).map(|value| synonym(name, value, ConfigSource::Broker)));
            synonyms.extend(sources.cluster.get(name).map(|value| synonym(name, value, ConfigSource::Cluster)));
            synonyms.extend(node.explicit(name).map(|value| synonym(name, value, ConfigSource::NodeFile)));
        }
        // As in Kafka, a setting in a coarser unit can give the value, but is not listed as a synonym.
        let coarse = self.coarser_units.iter().find(|(coarse, _)| node.is_set(coarse));
        let coarse = coarse.map(|(coarse, unit)| (node.get::<i64>(coarse) * unit).max(-1).to_string());
        let value = synonyms.first().map(|winner| winner.value.clone()).or(coarse);
        let shown = self
            .node_name
            .and_then(|name| Some(synonym(name, shown_default(name, &self.setting)?, ConfigSource::Default)));
        synonyms.extend(shown);
        (value.unwrap_or_else(|| default.unwrap_or_default().to_owned()), synonyms)
    }

    /// Whether DescribeConfigs lists this setting for a topic or group that has these overrides.
    pub fn is_listed(&self, overrides: &Overrides) -> bool {
        !self.setting.is_floodmark_only() || overrides.contains_key(self.setting.name)
    }

    /// Returns the topic's or else the cluster's override. The controller can use only these, since it cannot see the
    /// brokers' files.
    pub fn overridden<T: FromStr>(&self, topic: &Overrides, cluster: &Overrides) -> Option<T> {
        topic.get(self.setting.name).or_else(|| cluster.get(self.node_name?))?.parse().ok()
    }
}

impl OverrideScope {
    /// Looks up a setting by its name in this scope.
    pub fn find(self, name: &str) -> Result<&'static Setting, ConfigError> {
        let (settings, owner) = match self {
            Self::Cluster | Self::Broker => return find_changeable(name, self == Self::Broker),
            Self::Topic => (TOPIC_SETTINGS, "topic"),
            Self::Group => (GROUP_SETTINGS, "group"),
            Self::Subscription => (SUBSCRIPTION_SETTINGS, "client metrics"),
        };
        let found = settings.iter().find(|known| known.setting.name == name);
        found.map(|found| &found.setting).ok_or_else(|| {
            // A setting and the node's default for it have different names, which are easily mixed up.
            let hint = match settings.iter().find(|known| known.node_name == Some(name)) {
                Some(known) => format!("; did you mean {}?", known.setting.name),
                None => suggestion(name, settings.iter().map(|known| known.setting.name)),
            };
            ConfigError(format!("Unknown {owner} config name: {name}{hint}"))
        })
    }

    /// Checks a value for the setting `name`, and returns it in its canonical spelling.
    pub fn check(self, name: &str, value: &str) -> Result<String, ConfigError> {
        let shown = self.shown_value(name, value);
        let refuse = |problem| ConfigError(format!("Invalid value {shown} for configuration {name}: {problem}"));
        self.find(name)?.check(value).map_err(refuse)
    }

    /// Checks the constraints between settings, which [`Self::check`] cannot see from one value.
    pub fn check_together(self, overrides: &Overrides) -> Result<(), ConfigError> {
        let lag = |setting: &Overridable| {
            let name = if self == Self::Topic { setting.setting.name } else { setting.node_name? };
            Some((name, overrides.get(name)?.parse::<i64>().ok()?))
        };
        match lag(&MIN_COMPACTION_LAG_MS).zip(lag(&MAX_COMPACTION_LAG_MS)) {
            Some(((name, lag), (limit_name, limit))) if lag > limit => {
                Err(ConfigError(format!("{name} is {lag}, and must not be above {limit_name}, which is {limit}")))
            }
            _ if self == Self::Subscription => MetricsSubscription::new(overrides).map(drop),
            _ => Ok(()),
        }
    }

    /// Returns `value`, or a placeholder if it may be a secret. Whatever shows or logs an override goes through this.
    pub fn shown_value<'a>(self, name: &str, value: &'a str) -> &'a str {
        let is_secret = match self {
            Self::Cluster | Self::Broker => {
                find_node_setting(name).is_none_or(|(_, known)| known.is_sensitive(Some(value)))
            }
            Self::Topic | Self::Group | Self::Subscription => false,
        };
        if is_secret { HIDDEN } else { value }
    }

    /// Whether `name` is accepted in this scope and then not acted on.
    pub fn is_without_effect(self, name: &str) -> bool {
        self.find(name).is_ok_and(|setting| setting.support == Support::NoEffect)
    }
}

impl<'a> ConfigSources<'a> {
    /// Returns sources that consist of the node's file alone, with no overrides.
    pub fn of_node(node: &'a ConfigValues) -> Self {
        const NONE: &Overrides = &Overrides::new();
        Self { resource: NONE, broker: NONE, cluster: NONE, node }
    }

    /// Returns the value of a node's own setting, which may have been changed at run time.
    pub fn parse_node_setting<T: FromStr>(self, setting: &Setting) -> T {
        let mut overridden =
            [self.broker, self.cluster].into_iter().filter_map(|overrides| overrides.get(setting.name));
        overridden.find_map(|text| text.parse().ok()).unwrap_or_else(|| self.node.get(setting))
    }

    /// Returns the effective value of `setting` as a `T`. A value that does not parse is skipped in favour of the next
    /// source: overrides come from the controller, and a bad one must not stop this node.
    pub fn parse<T: FromStr>(self, setting: &Overridable) -> T {
        let (value, synonyms) = setting.resolve(self);
        let others = synonyms.iter().map(|synonym| &*synonym.value).chain(setting.setting.default);
        std::iter::once(&*value).chain(others).find_map(|text| text.parse().ok()).expect("a default can be read")
    }
}
