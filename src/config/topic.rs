//! A topic's settings: its own overrides first, then the cluster's, then the node's file, then the defaults.

use std::collections::BTreeMap;
use std::str::FromStr;

use floodmark_wire::records::{ProduceRules, TimestampType};

use crate::setting::{split_list, suggestion};
use crate::table::*;
use crate::{ConfigError, Setting, Values};

/// What was set at run time, each value passed by [`Scope::check`].
pub type Overrides = BTreeMap<String, String>;

/// What overrides are set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Topic,
    /// The defaults of every topic, under the names that a node's file uses.
    Cluster,
}

/// Everything that can give a topic setting its value.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub topic: &'a Overrides,
    pub cluster: &'a Overrides,
    pub node: &'a Values,
}

#[derive(Debug)]
pub struct TopicSetting {
    pub setting: Setting,
    /// The name under which a node's file sets the default.
    pub node_name: Option<&'static str>,
    /// Node settings that do the same in a larger unit, each with the size of that unit.
    pub coarser: &'static [(&'static Setting, i64)],
}

/// Where a value comes from, numbered as DescribeConfigs numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic = 1,
    Cluster = 3,
    NodeFile = 4,
    Default = 5,
}

/// One of the places that give a topic setting a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

impl TopicSetting {
    /// The value in force, and every place that gives one, the winner first.
    pub fn resolve(&self, sources: Sources<'_>) -> (String, Vec<Synonym>) {
        let (Setting { name, default, .. }, node) = (&self.setting, sources.node);
        let synonym = |name, value: &str, source| Synonym { name, value: value.to_owned(), source };
        let mut synonyms = Vec::from_iter(sources.topic.get(*name).map(|value| synonym(name, value, Source::Topic)));
        if let Some(name) = self.node_name {
            synonyms.extend(sources.cluster.get(name).map(|value| synonym(name, value, Source::Cluster)));
            synonyms.extend(node.explicit(name).map(|value| synonym(name, value, Source::NodeFile)));
        }
        for (coarse, unit) in self.coarser.iter().filter(|(coarse, _)| node.is_set(coarse)) {
            let scaled = (node.get::<i64>(coarse) * unit).max(-1);
            synonyms.push(synonym(coarse.name, &scaled.to_string(), Source::NodeFile));
        }
        let default = default.unwrap_or_default();
        synonyms.extend(self.node_name.map(|name| synonym(name, default, Source::Default)));
        (synonyms.first().map_or(default, |winner| &winner.value).to_owned(), synonyms)
    }

    /// The value that was set at run time, which is all that the controller can know of.
    pub fn overridden<T: FromStr>(&self, topic: &Overrides, cluster: &Overrides) -> Option<T> {
        topic.get(self.setting.name).or_else(|| cluster.get(self.node_name?))?.parse().ok()
    }
}

impl Scope {
    /// Every setting that can be overridden here, with the name that it goes by.
    pub fn settings(self) -> impl Iterator<Item = (&'static str, &'static TopicSetting)> {
        TOPIC_SETTINGS.iter().filter_map(move |each| match self {
            Self::Topic => Some((each.setting.name, each)),
            Self::Cluster => Some((each.node_name?, each)),
        })
    }

    pub fn find(self, name: &str) -> Result<&'static TopicSetting, ConfigError> {
        let found = self.settings().find(|&(known, _)| known == name);
        found.map(|(_, setting)| setting).ok_or_else(|| {
            let hint = suggestion(name, self.settings().map(|(known, _)| known));
            ConfigError(match self {
                Self::Topic => format!("Unknown topic config name: {name}{hint}"),
                Self::Cluster => format!("Cannot update {name} dynamically: only the defaults of topics can be{hint}"),
            })
        })
    }

    /// `value` in its usual spelling.
    pub fn check(self, name: &str, value: &str) -> Result<String, ConfigError> {
        let refuse = |problem| ConfigError(format!("Invalid value {value} for configuration {name}: {problem}"));
        self.find(name)?.setting.check(value).map_err(refuse)
    }
}

impl<'a> Sources<'a> {
    /// Those of a topic that overrides nothing, in a cluster that overrides nothing.
    pub fn of_node(node: &'a Values) -> Self {
        const NONE: &Overrides = &Overrides::new();
        Self { topic: NONE, cluster: NONE, node }
    }

    /// Overrides arrive from the controller, so one that cannot be read here is passed over and not fatal.
    fn parse<T: FromStr>(self, topic: &TopicSetting) -> T {
        let (_, synonyms) = topic.resolve(self);
        synonyms.iter().find_map(|synonym| synonym.value.parse().ok()).expect("the default is the last synonym")
    }
}

/// The settings that a partition's log and leader act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicConfig {
    pub produce: ProduceRules,
    pub min_insync_replicas: u32,
    pub allows_unclean_election: bool,
    pub flush_messages: i64,
    pub flush_ms: u64,
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub index_interval_bytes: u64,
    pub max_index_bytes: u64,
    pub producer_expiration_ms: i64,
}

impl TopicConfig {
    pub fn new(sources: Sources<'_>) -> Self {
        let text = |setting: &TopicSetting| setting.resolve(sources).0;
        Self {
            produce: ProduceRules {
                max_batch_bytes: sources.parse(&MAX_MESSAGE_BYTES),
                max_decompressed_bytes: sources.parse(&MAX_DECOMPRESSED_BYTES),
                require_keys: split_list(&text(&CLEANUP_POLICY)).any(|policy| policy == "compact"),
                timestamp_type: match text(&TIMESTAMP_TYPE).as_str() {
                    "LogAppendTime" => TimestampType::LogAppendTime,
                    _ => TimestampType::CreateTime,
                },
                max_past_ms: sources.parse(&TIMESTAMP_BEFORE_MAX_MS),
                max_future_ms: sources.parse(&TIMESTAMP_AFTER_MAX_MS),
            },
            min_insync_replicas: sources.parse(&MIN_INSYNC_REPLICAS),
            allows_unclean_election: sources.parse(&UNCLEAN_ELECTION),
            flush_messages: sources.parse(&FLUSH_MESSAGES),
            flush_ms: sources.parse(&FLUSH_MS),
            segment_bytes: sources.parse(&SEGMENT_BYTES),
            segment_ms: sources.parse(&SEGMENT_MS),
            index_interval_bytes: sources.parse(&INDEX_INTERVAL_BYTES),
            max_index_bytes: sources.parse(&SEGMENT_INDEX_BYTES),
            producer_expiration_ms: sources.node.get(&PRODUCER_ID_EXPIRATION_MS),
        }
    }

    /// Whether every record must be synced before it commits.
    pub fn is_durable(&self) -> bool {
        self.flush_messages == 1
    }
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self::new(Sources::of_node(&Values::default()))
    }
}
