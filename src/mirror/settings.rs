//! Deciding which of a source topic's settings are applied to its copy.

use std::collections::BTreeMap;

use floodmark_client::SettingDescription;
use floodmark_config::table::*;
use floodmark_config::{Mirroring, Overridable, OverrideScope, split_list};

/// The settings that decide which records are kept and accepted. They are copied even if the source topic only inherits
/// them from its brokers. Otherwise the target's defaults could delete records that the source keeps.
const ALWAYS_COPIED: [&Overridable; 11] = [
    &CLEANUP_POLICY,
    &COMPRESSION_TYPE,
    &DELETE_RETENTION_MS,
    &MAX_COMPACTION_LAG_MS,
    &MAX_MESSAGE_BYTES,
    &MIN_COMPACTION_LAG_MS,
    &RETENTION_BYTES,
    &RETENTION_MS,
    &TIMESTAMP_AFTER_MAX_MS,
    &TIMESTAMP_BEFORE_MAX_MS,
    &TIMESTAMP_TYPE,
];
/// The settings that only make sense in their own cluster.
const NEVER_COPIED: [&Overridable; 6] = [
    &FOLLOWER_THROTTLED_REPLICAS,
    &LEADER_THROTTLED_REPLICAS,
    &MIRROR_MISSED_TOMBSTONES,
    &MIRROR_SOURCE,
    &REPLICATION_GOAL,
    &WRITE_CACHING,
];

/// The effective settings of one topic, by name.
pub struct DescribedSettings(BTreeMap<String, DescribedValue>);

/// The effective value of one setting.
struct DescribedValue {
    text: String,
    /// Whether the value is set on the topic itself, rather than inherited.
    is_topic_override: bool,
}

impl DescribedSettings {
    pub fn new(described: Vec<SettingDescription>) -> Self {
        let entry = |SettingDescription { name, value, source }| {
            Some((name, DescribedValue { text: value?, is_topic_override: source == "topic" }))
        };
        Self(described.into_iter().filter_map(entry).collect())
    }

    /// The topic's `floodmark.mirror.source`. A Kafka topic has no such setting, and counts as never mirrored.
    pub fn mirroring(&self) -> Mirroring {
        self.0.get(MIRROR_SOURCE.setting.name).and_then(|value| value.text.parse().ok()).unwrap_or_default()
    }

    pub fn has_missed_tombstones(&self) -> bool {
        self.0.get(MIRROR_MISSED_TOMBSTONES.setting.name).is_some_and(|value| value.text == "true")
    }

    pub fn is_compacted(&self) -> bool {
        self.0
            .get(CLEANUP_POLICY.setting.name)
            .is_some_and(|value| split_list(&value.text).any(|policy| policy == "compact"))
    }

    pub fn delete_retention_ms(&self) -> i64 {
        self.0.get(DELETE_RETENTION_MS.setting.name).and_then(|value| value.text.parse().ok()).unwrap_or(0)
    }

    /// Returns the changes that make `copy` match these source settings. `None` deletes the copy's override.
    pub fn changes_for(&self, copy: &Self) -> Vec<(&'static str, Option<String>)> {
        let change = |name: &'static str| {
            let at_source = self.0.get(name)?;
            let at_target = copy.0.get(name)?;
            // A value that Floodmark rejects is skipped here, and reported by `uncopyable_reasons` if the topic itself
            // sets it.
            let wanted = OverrideScope::Topic.check(name, &at_source.text).ok()?;
            if at_source.is_topic_override || is_among(name, &ALWAYS_COPIED) {
                let lacks_override = at_source.is_topic_override && !at_target.is_topic_override;
                (wanted != at_target.text || lacks_override).then_some((name, Some(wanted)))
            } else {
                at_target.is_topic_override.then_some((name, None))
            }
        };
        TOPIC_SETTINGS
            .iter()
            .map(|known| known.setting.name)
            .filter(|name| !is_among(name, &NEVER_COPIED))
            .filter_map(change)
            .collect()
    }

    /// Returns a message for each of the topic's overrides that Floodmark would reject.
    pub fn uncopyable_reasons(&self) -> impl Iterator<Item = String> {
        let overrides = self.0.iter().filter(|(_, value)| value.is_topic_override);
        overrides.filter_map(|(name, value)| Some(OverrideScope::Topic.check(name, &value.text).err()?.0))
    }
}

fn is_among(name: &str, settings: &[&Overridable]) -> bool {
    settings.iter().any(|overridable| overridable.setting.name == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(entries: &[(&str, &str, &'static str)]) -> DescribedSettings {
        let described = |&(name, value, source): &(&str, &str, _)| SettingDescription {
            name: name.to_owned(),
            value: Some(value.to_owned()),
            source,
        };
        DescribedSettings::new(entries.iter().map(described).collect())
    }

    #[test]
    fn a_copy_takes_its_sources_retention_and_keeps_its_own_throttles() {
        let source = settings(&[
            ("retention.ms", "-1", "file"),
            ("segment.ms", "5", "file"),
            ("flush.ms", "7", "default"),
            ("segment.bytes", "100", "topic"),
            ("index.interval.bytes", "4096", "topic"),
            ("leader.replication.throttled.replicas", "0:1", "topic"),
        ]);
        let copy = settings(&[
            ("retention.ms", "604800000", "default"),
            ("segment.ms", "6", "default"),
            ("flush.ms", "8", "topic"),
            ("segment.bytes", "1073741824", "default"),
            ("index.interval.bytes", "4096", "default"),
            ("leader.replication.throttled.replicas", "", "default"),
        ]);
        let set = |name, value: &str| (name, Some(value.to_owned()));
        let expected = [("flush.ms", None), set("index.interval.bytes", "4096"), set("retention.ms", "-1")];
        assert_eq!(source.changes_for(&copy), expected);
        assert!(matches!(&Vec::from_iter(source.uncopyable_reasons())[..], [only] if only.contains("segment.bytes")));
    }
}
