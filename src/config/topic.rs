//! A topic's settings: its own overrides first, then the node's file, then the defaults.

use std::collections::BTreeMap;
use std::str::FromStr;

use floodmark_wire::records::{ProduceRules, TimestampType};

use crate::setting::{split_list, suggestion};
use crate::table::*;
use crate::{ConfigError, Setting, Values};

/// What was set on one topic, each value passed by [`check_topic_setting`].
pub type TopicOverrides = BTreeMap<String, String>;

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
    pub fn resolve(&self, node: &Values, overrides: &TopicOverrides) -> (String, Vec<Synonym>) {
        let Setting { name, default, .. } = self.setting;
        let synonym = |name, value: &str, source| Synonym { name, value: value.to_owned(), source };
        let mut synonyms: Vec<_> =
            overrides.get(name).map(|value| synonym(name, value, Source::Topic)).into_iter().collect();
        synonyms.extend(self.node_name.and_then(|name| Some(synonym(name, node.explicit(name)?, Source::NodeFile))));
        for (coarse, unit) in self.coarser.iter().filter(|(coarse, _)| node.is_set(coarse)) {
            let scaled = (node.get::<i64>(coarse) * unit).max(-1);
            synonyms.push(synonym(coarse.name, &scaled.to_string(), Source::NodeFile));
        }
        let default = default.unwrap_or_default();
        synonyms.extend(self.node_name.map(|name| synonym(name, default, Source::Default)));
        (synonyms.first().map_or(default, |winner| &winner.value).to_owned(), synonyms)
    }
}

/// The setting called `name`, and `value` in its usual spelling.
pub fn check_topic_setting(name: &str, value: &str) -> Result<(&'static Setting, String), ConfigError> {
    let settings = || TOPIC_SETTINGS.iter().map(|topic| &topic.setting);
    let Some(setting) = settings().find(|setting| setting.name == name) else {
        let hint = suggestion(name, settings().map(|setting| setting.name));
        return Err(ConfigError(format!("Unknown topic config name: {name}{hint}")));
    };
    let refuse = |problem| ConfigError(format!("Invalid value {value} for configuration {name}: {problem}"));
    Ok((setting, setting.check(value).map_err(refuse)?))
}

/// The settings that a partition's log and leader act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TopicConfig {
    pub produce: ProduceRules,
    pub min_insync_replicas: u32,
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub index_interval_bytes: u64,
    pub max_index_bytes: u64,
    pub producer_expiration_ms: i64,
}

impl TopicConfig {
    pub fn new(node: &Values, overrides: &TopicOverrides) -> Self {
        let text = |setting: &TopicSetting| setting.resolve(node, overrides).0;
        let resolved = Resolved { node, overrides };
        Self {
            produce: ProduceRules {
                max_batch_bytes: resolved.number(&MAX_MESSAGE_BYTES),
                max_decompressed_bytes: resolved.number(&MAX_DECOMPRESSED_BYTES),
                require_keys: split_list(&text(&CLEANUP_POLICY)).any(|policy| policy == "compact"),
                timestamp_type: match text(&TIMESTAMP_TYPE).as_str() {
                    "LogAppendTime" => TimestampType::LogAppendTime,
                    _ => TimestampType::CreateTime,
                },
                max_past_ms: resolved.number(&TIMESTAMP_BEFORE_MAX_MS),
                max_future_ms: resolved.number(&TIMESTAMP_AFTER_MAX_MS),
            },
            min_insync_replicas: resolved.number(&MIN_INSYNC_REPLICAS),
            segment_bytes: resolved.number(&SEGMENT_BYTES),
            segment_ms: resolved.number(&SEGMENT_MS),
            index_interval_bytes: resolved.number(&INDEX_INTERVAL_BYTES),
            max_index_bytes: resolved.number(&SEGMENT_INDEX_BYTES),
            producer_expiration_ms: node.get(&PRODUCER_ID_EXPIRATION_MS),
        }
    }
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self::new(&Values::default(), &TopicOverrides::new())
    }
}

struct Resolved<'a> {
    node: &'a Values,
    overrides: &'a TopicOverrides,
}

impl Resolved<'_> {
    /// Overrides arrive from the controller, so one that cannot be read here is passed over and not fatal.
    fn number<T: FromStr>(&self, topic: &TopicSetting) -> T {
        let (_, synonyms) = topic.resolve(self.node, self.overrides);
        synonyms.iter().find_map(|synonym| synonym.value.parse().ok()).expect("the default is the last synonym")
    }
}
