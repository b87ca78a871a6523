//! The group coordinator's settings, typed.

use std::time::Duration;

use crate::table::*;
use crate::{
    ConfigError, ConfigSources, ConfigValues, InternalTopicConfig, Overridable, Overrides, Setting, ShareGroupSettings,
    ShareProtocolConfig, StreamsGroupSettings, StreamsProtocolConfig,
};

/// The settings of the group coordinator.
#[derive(Clone, Debug)]
pub struct GroupConfig {
    /// How `__consumer_offsets` is created.
    pub topic: InternalTopicConfig,
    pub commit_timeout: Duration,
    pub max_offset_metadata_bytes: usize,
    pub offset_retention_ms: i64,
    pub offset_check_interval: Duration,
    pub initial_rebalance_delay: Duration,
    pub min_session_timeout: Duration,
    pub max_session_timeout: Duration,
    /// The most members in one classic group.
    pub max_size: usize,
    /// The most groups in one partition of `__consumer_offsets`.
    pub max_groups: usize,
    /// The most members of all groups together in one partition of `__consumer_offsets`.
    pub max_members: usize,
    pub consumers: ConsumerProtocolConfig,
    pub streams: StreamsProtocolConfig,
    pub shares: ShareProtocolConfig,
}

/// The settings for groups that use the consumer protocol (KIP-848).
#[derive(Clone, Copy, Debug)]
pub struct ConsumerProtocolConfig {
    pub max_size: usize,
    pub default_assignor: Assignor,
    pub allows_other_assignor: bool,
    /// Whether a classic group that has members may be converted to the consumer protocol.
    pub may_upgrade: bool,
    /// Whether a consumer group that has members may be converted back to the classic protocol.
    pub may_downgrade: bool,
    /// Whether a regex subscription matches only the topics that ACLs let the member describe.
    pub filters_topics_by_acl: bool,
    /// The timers of a group that has no overrides.
    timers: MemberTimers,
}

/// The heartbeat interval and session timeout for the members of any group but a classic one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberTimers {
    pub heartbeat_interval: Duration,
    pub session_timeout: Duration,
}

/// A server-side partition assignor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Assignor {
    Uniform,
    Range,
}

impl Assignor {
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    pub fn name(self) -> &'static str {
        ["uniform", "range"][self as usize]
    }
}

impl GroupConfig {
    pub(crate) fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        let topic = [&OFFSETS_TOPIC_PARTITIONS, &OFFSETS_TOPIC_REPLICATION_FACTOR, &OFFSETS_TOPIC_SEGMENT_BYTES];
        Ok(Self {
            topic: InternalTopicConfig::read(values, topic),
            commit_timeout: values.millis(&OFFSETS_COMMIT_TIMEOUT_MS),
            max_offset_metadata_bytes: values.get(&OFFSET_METADATA_MAX_BYTES),
            offset_retention_ms: values.get::<i64>(&OFFSETS_RETENTION_MINUTES) * 60_000,
            offset_check_interval: values.millis(&OFFSETS_RETENTION_CHECK_INTERVAL_MS),
            initial_rebalance_delay: values.millis(&GROUP_INITIAL_REBALANCE_DELAY_MS),
            min_session_timeout: values.millis(&GROUP_MIN_SESSION_TIMEOUT_MS),
            max_session_timeout: values.millis(&GROUP_MAX_SESSION_TIMEOUT_MS),
            max_size: values.get(&GROUP_MAX_SIZE),
            max_groups: values.get(&MAX_GROUPS),
            max_members: values.get(&MAX_MEMBERS),
            consumers: ConsumerProtocolConfig::read(values)?,
            streams: StreamsProtocolConfig::read(values)?,
            shares: ShareProtocolConfig::read(values)?,
        })
    }
}

impl ConsumerProtocolConfig {
    fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        let assignors = Vec::from_iter(values.list(&CONSUMER_ASSIGNORS).filter_map(Assignor::from_name));
        let &default_assignor =
            assignors.first().ok_or_else(|| values.error(&CONSUMER_ASSIGNORS, "expected uniform, range or both"))?;
        let allows =
            |direction| [Some(direction), Some("bidirectional")].contains(&values.text(&CONSUMER_MIGRATION_POLICY));
        Ok(Self {
            max_size: values.get(&CONSUMER_GROUP_MAX_SIZE),
            default_assignor,
            allows_other_assignor: assignors.iter().any(|&assignor| assignor != default_assignor),
            may_upgrade: allows("upgrade"),
            may_downgrade: allows("downgrade"),
            filters_topics_by_acl: values.is_set(&AUTHORIZER),
            timers: CONSUMER_TIMERS.read(ConfigSources::of_node(values))?,
        })
    }

    pub fn allows(&self, assignor: Assignor) -> bool {
        assignor == self.default_assignor || self.allows_other_assignor
    }

    /// Returns the timers of a group that has these overrides.
    pub fn timers(&self, overrides: &Overrides) -> MemberTimers {
        CONSUMER_TIMERS.overridden(self.timers, overrides)
    }
}

/// Checks a group's overrides against each other, and against the bounds that the node sets for them.
pub fn check_group_overrides(sources: ConfigSources<'_>) -> Result<(), ConfigError> {
    CONSUMER_TIMERS.read(sources)?;
    ShareGroupSettings::check(sources)?;
    StreamsGroupSettings::read(sources).map(drop)
}

/// A group's setting, with the node's settings that bound its overrides.
pub(crate) struct BoundedSetting {
    pub setting: &'static Overridable,
    pub min: Option<&'static Setting>,
    pub max: Option<&'static Setting>,
}

impl BoundedSetting {
    /// Returns the effective value. A group's override must lie within the bounds.
    pub fn read(&self, sources: ConfigSources<'_>) -> Result<u64, ConfigError> {
        let name = self.setting.setting.name;
        let value = sources.parse::<u64>(self.setting);
        let min = self.min.map_or(0, |min| sources.node.get(min));
        let max = self.max.map_or(i32::MAX as u64, |max| sources.node.get(max));
        if sources.resource.contains_key(name) && !(min..=max).contains(&value) {
            let names = Vec::from_iter(self.min.iter().chain(&self.max).map(|bound| bound.name));
            let bounds = format!("from {min} to {max}, by {}", names.join(" and "));
            return Err(ConfigError(format!("Invalid value {value} for configuration {name}: it must be {bounds}")));
        }
        Ok(value)
    }
}

/// The settings that give one protocol's [`MemberTimers`].
pub(crate) struct TimerSettings {
    pub heartbeat_interval: BoundedSetting,
    pub session_timeout: BoundedSetting,
}

const CONSUMER_TIMERS: TimerSettings = TimerSettings {
    heartbeat_interval: BoundedSetting {
        setting: &CONSUMER_HEARTBEAT_INTERVAL_MS,
        min: Some(&CONSUMER_MIN_HEARTBEAT_INTERVAL_MS),
        max: Some(&CONSUMER_MAX_HEARTBEAT_INTERVAL_MS),
    },
    session_timeout: BoundedSetting {
        setting: &CONSUMER_SESSION_TIMEOUT_MS,
        min: Some(&CONSUMER_MIN_SESSION_TIMEOUT_MS),
        max: Some(&CONSUMER_MAX_SESSION_TIMEOUT_MS),
    },
};

impl TimerSettings {
    /// Reads the timers, and checks them against their bounds and each other.
    pub fn read(&self, sources: ConfigSources<'_>) -> Result<MemberTimers, ConfigError> {
        let heartbeat_ms = self.heartbeat_interval.read(sources)?;
        let session_ms = self.session_timeout.read(sources)?;
        if heartbeat_ms >= session_ms {
            let heartbeat_name = self.heartbeat_interval.setting.setting.name;
            let session_name = self.session_timeout.setting.setting.name;
            return Err(ConfigError(format!(
                "{heartbeat_name} is {heartbeat_ms}, and must be less than {session_name}, which is {session_ms}"
            )));
        }
        Ok(MemberTimers {
            heartbeat_interval: Duration::from_millis(heartbeat_ms),
            session_timeout: Duration::from_millis(session_ms),
        })
    }

    /// Applies a group's overrides to the node's timers.
    pub fn overridden(&self, defaults: MemberTimers, overrides: &Overrides) -> MemberTimers {
        let millis =
            |timer: &BoundedSetting| overrides.get(timer.setting.setting.name)?.parse().ok().map(Duration::from_millis);
        MemberTimers {
            heartbeat_interval: millis(&self.heartbeat_interval).unwrap_or(defaults.heartbeat_interval),
            session_timeout: millis(&self.session_timeout).unwrap_or(defaults.session_timeout),
        }
    }
}
