//! The settings of topics and groups, and where each gets its value: its own override first, then the broker's, then
//! the cluster's, then the node's file, then the default.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::setting::suggestion;
use crate::table::*;
use crate::{ConfigError, ConfigValues, Setting};

/// What was set at run time, each value passed by [`Scope::check`].
pub type Overrides = BTreeMap<String, String>;

/// What overrides are set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverrideScope {
    Topic,
    /// The defaults of every topic, under the names that a node's file uses, and the rates of throttles.
    Cluster,
    /// The same on one broker, except those that all replicas must agree on.
    Broker,
    Group,
}

/// Everything that can give a setting its value.
#[derive(Clone, Copy)]
pub struct ConfigSources<'a> {
    /// The topic's or the group's.
    pub resource: &'a Overrides,
    pub broker: &'a Overrides,
    pub cluster: &'a Overrides,
    pub node: &'a ConfigValues,
}

#[derive(Debug)]
pub struct Overridable {
    pub setting: Setting,
    /// The name under which a node's file sets the default.
    pub node_name: Option<&'static str>,
    /// Node settings that do the same in a larger unit, each with the size of that unit.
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
    Group = 8,
}

/// One of the places that give a setting a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigSynonym {
    pub name: &'static str,
    pub value: String,
    pub source: ConfigSource,
}

impl Overridable {
    /// The value in force, and every place that gives one, the winner first.
    pub fn resolve(&self, sources: ConfigSources<'_>) -> (String, Vec<ConfigSynonym>) {
        let (Setting { name, default, .. }, node) = (&self.setting, sources.node);
        let synonym = |name, value: &str, source| ConfigSynonym { name, value: value.to_owned(), source };
        let own = if OverrideScope::Group.settings().any(|(known, _)| known == *name) {
            ConfigSource::Group
        } else {
            ConfigSource::Topic
        };
        let mut synonyms = Vec::from_iter(sources.resource.get(*name).map(|value| synonym(name, value, own)));
        if let Some(name) = self.node_name {
            synonyms.extend(sources.broker.get(name).map(|value| synonym(name, value, ConfigSource::Broker)));
            synonyms.extend(sources.cluster.get(name).map(|value| synonym(name, value, ConfigSource::Cluster)));
            synonyms.extend(node.explicit(name).map(|value| synonym(name, value, ConfigSource::NodeFile)));
        }
        // As in Kafka, a coarser setting gives the value and is not listed.
        let coarse = self.coarser_units.iter().find(|(coarse, _)| node.is_set(coarse));
        let coarse = coarse.map(|(coarse, unit)| (node.get::<i64>(coarse) * unit).max(-1).to_string());
        let value = synonyms.first().map(|winner| winner.value.clone()).or(coarse);
        let shown = self
            .node_name
            .and_then(|name| Some(synonym(name, shown_default(name, &self.setting)?, ConfigSource::Default)));
        synonyms.extend(shown);
        (value.unwrap_or_else(|| default.unwrap_or_default().to_owned()), synonyms)
    }

    /// Whether a client is told of it, for a topic or a group with these overrides.
    pub fn is_listed(&self, own: &Overrides) -> bool {
        !self.setting.is_floodmark_only() || own.contains_key(self.setting.name)
    }

    /// The value that was set at run time, which is all that the controller can know of.
    pub fn overridden<T: FromStr>(&self, topic: &Overrides, cluster: &Overrides) -> Option<T> {
        topic.get(self.setting.name).or_else(|| cluster.get(self.node_name?))?.parse().ok()
    }
}

impl OverrideScope {
    /// Every setting that can be overridden here, with the name that it goes by.
    pub fn settings(self) -> impl Iterator<Item = (&'static str, &'static Overridable)> {
        let is_for_all = |name: &&str| [MIN_INSYNC_REPLICAS.setting.name, UNCLEAN_ELECTION.setting.name].contains(name);
        let all = if self == Self::Group { GROUP_SETTINGS } else { TOPIC_SETTINGS };
        let rates = if matches!(self, Self::Cluster | Self::Broker) { RATE_SETTINGS } else { &[] };
        all.iter().chain(rates).filter_map(move |each| match self {
            Self::Topic | Self::Group => Some((each.setting.name, each)),
            Self::Cluster => Some((each.node_name?, each)),
            Self::Broker => Some((each.node_name.filter(|name| !is_for_all(name))?, each)),
        })
    }

    pub fn find(self, name: &str) -> Result<&'static Overridable, ConfigError> {
        let found = self.settings().find(|&(known, _)| known == name);
        found.map(|(_, setting)| setting).ok_or_else(|| {
            let hint = suggestion(name, self.settings().map(|(known, _)| known));
            ConfigError(match self {
                Self::Topic => format!("Unknown topic config name: {name}{hint}"),
                Self::Group => format!("Unknown group config name: {name}{hint}"),
                Self::Broker if Self::Cluster.find(name).is_ok() => {
                    format!("{name} can be set only for the whole cluster")
                }
                Self::Cluster | Self::Broker => {
                    format!("Cannot update {name} dynamically: only throttles and the defaults of topics can be{hint}")
                }
            })
        })
    }

    /// `value` in its usual spelling.
    pub fn check(self, name: &str, value: &str) -> Result<String, ConfigError> {
        let refuse = |problem| ConfigError(format!("Invalid value {value} for configuration {name}: {problem}"));
        self.find(name)?.setting.check(value).map_err(refuse)
    }

    /// Checks what no value shows by itself.
    pub fn check_together(self, overrides: &Overrides) -> Result<(), ConfigError> {
        let (least, most) = (&MIN_COMPACTION_LAG_MS, &MAX_COMPACTION_LAG_MS);
        let lag = |setting: &Overridable| {
            let (name, _) = self.settings().find(|(_, known)| known.setting.name == setting.setting.name)?;
            Some((name, overrides.get(name)?.parse::<i64>().ok()?))
        };
        match lag(least).zip(lag(most)) {
            Some(((name, lag), (limit_name, limit))) if lag > limit => {
                Err(ConfigError(format!("{name} is {lag}, and must not be above {limit_name}, which is {limit}")))
            }
            _ => Ok(()),
        }
    }
}

impl<'a> ConfigSources<'a> {
    /// Those of a topic that overrides nothing, in a cluster that overrides nothing.
    pub fn of_node(node: &'a ConfigValues) -> Self {
        const NONE: &Overrides = &Overrides::new();
        Self { resource: NONE, broker: NONE, cluster: NONE, node }
    }

    /// Overrides arrive from the controller, so one that cannot be read here is passed over and not fatal.
    pub fn parse<T: FromStr>(self, setting: &Overridable) -> T {
        let (value, synonyms) = setting.resolve(self);
        let others = synonyms.iter().map(|synonym| &*synonym.value).chain(setting.setting.default);
        std::iter::once(&*value).chain(others).find_map(|text| text.parse().ok()).expect("a default can be read")
    }
}
