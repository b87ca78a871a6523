//! The group coordinator's settings, typed.

use std::time::Duration;

use crate::table::*;
use crate::{ConfigError, ConfigSources, ConfigValues, InternalTopicConfig, Overrides};

/// The settings of the group coordinator.
#[derive(Clone, Copy, Debug)]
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

/// The heartbeat interval and session timeout for the members of a consumer-protocol group.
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
            timers: MemberTimers::read(ConfigSources::of_node(values))?,
        })
    }

    pub fn allows(&self, assignor: Assignor) -> bool {
        assignor == self.default_assignor || self.allows_other_assignor
    }

    /// Returns the timers of a group that has these overrides.
    pub fn timers(&self, overrides: &Overrides) -> MemberTimers {
        let overridden = |name| overrides.get(name)?.parse().ok().map(Duration::from_millis);
        MemberTimers {
            heartbeat_interval: overridden(CONSUMER_HEARTBEAT_INTERVAL_MS.setting.name)
                .unwrap_or(self.timers.heartbeat_interval),
            session_timeout: overridden(CONSUMER_SESSION_TIMEOUT_MS.setting.name)
                .unwrap_or(self.timers.session_timeout),
        }
    }
}

/// Checks a group's overrides against each other, and against the bounds that the node sets for them.
pub fn check_group_overrides(sources: ConfigSources<'_>) -> Result<(), ConfigError> {
    MemberTimers::read(sources).map(drop)
}

impl MemberTimers {
    /// Reads and checks the timers. A group's overrides must lie within the bounds that the node sets for them.
    fn read(sources: ConfigSources<'_>) -> Result<Self, ConfigError> {
        let timers = [
            (&CONSUMER_HEARTBEAT_INTERVAL_MS, &CONSUMER_MIN_HEARTBEAT_INTERVAL_MS, &CONSUMER_MAX_HEARTBEAT_INTERVAL_MS),
            (&CONSUMER_SESSION_TIMEOUT_MS, &CONSUMER_MIN_SESSION_TIMEOUT_MS, &CONSUMER_MAX_SESSION_TIMEOUT_MS),
        ];
        let [heartbeat_ms, session_ms] = timers.map(|(timer, min_setting, max_setting)| {
            let name = timer.setting.name;
            let ms = sources.parse::<u64>(timer);
            let min_ms: u64 = sources.node.get(min_setting);
            let max_ms: u64 = sources.node.get(max_setting);
            if sources.resource.contains_key(name) && !(min_ms..=max_ms).contains(&ms) {
                let bounds = format!("from {min_ms} to {max_ms}, by {} and {}", min_setting.name, max_setting.name);
                return Err(ConfigError(format!("Invalid value {ms} for configuration {name}: it must be {bounds}")));
            }
            Ok(ms)
        });
        let heartbeat_ms = heartbeat_ms?;
        let session_ms = session_ms?;
        if heartbeat_ms >= session_ms {
            return Err(ConfigError(format!(
                "consumer.heartbeat.interval.ms is {heartbeat_ms}, and must be less than consumer.session.timeout.ms, \
                 which is {session_ms}"
            )));
        }
        Ok(Self {
            heartbeat_interval: Duration::from_millis(heartbeat_ms),
            session_timeout: Duration::from_millis(session_ms),
        })
    }
}
