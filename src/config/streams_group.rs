//! The settings of streams groups (KIP-1071), typed.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::group::{BoundedSetting, TimerSettings};
use crate::setting::split_list;
use crate::table::*;
use crate::{ConfigError, ConfigSources, ConfigValues, MemberTimers, Overridable, Overrides};

/// The most keys in `streams.rack.aware.assignment.tags`, which is also the most tags that a member may have.
pub const MAX_CLIENT_TAGS: usize = 32;

const TIMERS: TimerSettings = TimerSettings {
    heartbeat_interval: BoundedSetting {
        setting: &STREAMS_HEARTBEAT_INTERVAL_MS,
        min: Some(&STREAMS_MIN_HEARTBEAT_INTERVAL_MS),
        max: Some(&STREAMS_MAX_HEARTBEAT_INTERVAL_MS),
    },
    session_timeout: BoundedSetting {
        setting: &STREAMS_SESSION_TIMEOUT_MS,
        min: Some(&STREAMS_MIN_SESSION_TIMEOUT_MS),
        max: Some(&STREAMS_MAX_SESSION_TIMEOUT_MS),
    },
};
const ASSIGNMENT_INTERVAL: BoundedSetting = BoundedSetting {
    setting: &STREAMS_ASSIGNMENT_INTERVAL_MS,
    min: Some(&STREAMS_MIN_ASSIGNMENT_INTERVAL_MS),
    max: Some(&STREAMS_MAX_ASSIGNMENT_INTERVAL_MS),
};
const TASK_OFFSET_INTERVAL: BoundedSetting = BoundedSetting {
    setting: &STREAMS_TASK_OFFSET_INTERVAL_MS,
    min: Some(&STREAMS_MIN_TASK_OFFSET_INTERVAL_MS),
    max: None,
};
const STANDBY_REPLICAS: BoundedSetting =
    BoundedSetting { setting: &STREAMS_STANDBY_REPLICAS, min: None, max: Some(&STREAMS_MAX_STANDBY_REPLICAS) };
const WARMUP_REPLICAS: BoundedSetting =
    BoundedSetting { setting: &STREAMS_WARMUP_REPLICAS, min: None, max: Some(&STREAMS_MAX_WARMUP_REPLICAS) };

/// The node's settings for streams groups.
#[derive(Clone, Debug)]
pub struct StreamsProtocolConfig {
    pub max_size: usize,
    /// The settings of a group that has no overrides.
    defaults: StreamsGroupSettings,
    default_assignment_interval: Duration,
}

/// The settings that a streams group can override, apart from its assignment interval.
#[derive(Clone, Debug)]
pub struct StreamsGroupSettings {
    pub timers: MemberTimers,
    pub initial_rebalance_delay: Duration,
    pub task_offset_interval: Duration,
    pub acceptable_recovery_lag: i64,
    pub standbys: StandbySettings,
}

/// How many standby copies a task has, and how they are spread.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StandbySettings {
    pub replicas: usize,
    /// The keys of the client tags in whose values the copies of a task should differ.
    pub tag_keys: Arc<[String]>,
}

impl StreamsProtocolConfig {
    pub(crate) fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        if values.list(&STREAMS_ASSIGNORS).next().is_none() {
            return Err(values.error(&STREAMS_ASSIGNORS, "expected sticky"));
        }
        let sources = ConfigSources::of_node(values);
        Ok(Self {
            max_size: values.get(&STREAMS_GROUP_MAX_SIZE),
            defaults: StreamsGroupSettings::read(sources)?,
            default_assignment_interval: Duration::from_millis(ASSIGNMENT_INTERVAL.read(sources)?),
        })
    }

    /// Returns the settings of a group that has these overrides.
    pub fn settings(&self, overrides: &Overrides) -> StreamsGroupSettings {
        let defaults = &self.defaults;
        let millis = |setting, default| overridden(setting, overrides).map_or(default, Duration::from_millis);
        let recovery_lag = overridden(&STREAMS_ACCEPTABLE_RECOVERY_LAG, overrides);
        StreamsGroupSettings {
            timers: TIMERS.overridden(defaults.timers, overrides),
            initial_rebalance_delay: millis(&STREAMS_INITIAL_REBALANCE_DELAY_MS, defaults.initial_rebalance_delay),
            task_offset_interval: millis(&STREAMS_TASK_OFFSET_INTERVAL_MS, defaults.task_offset_interval),
            acceptable_recovery_lag: recovery_lag.unwrap_or(defaults.acceptable_recovery_lag),
            standbys: StandbySettings {
                replicas: overridden(&STREAMS_STANDBY_REPLICAS, overrides).unwrap_or(defaults.standbys.replicas),
                tag_keys: match overrides.get(STREAMS_RACK_AWARE_TAGS.setting.name) {
                    Some(list) => StandbySettings::parse_tag_keys(list),
                    None => defaults.standbys.tag_keys.clone(),
                },
            },
        }
    }

    /// The shortest time between two assignments. It is the one setting whose default can be changed at run time, by
    /// the overrides of the coordinator's broker or of the cluster.
    pub fn assignment_interval(&self, group: &Overrides, broker: &Overrides, cluster: &Overrides) -> Duration {
        let setting = &STREAMS_ASSIGNMENT_INTERVAL_MS;
        let millis = setting.overridden(group, broker).or_else(|| setting.overridden(group, cluster));
        millis.map_or(self.default_assignment_interval, Duration::from_millis)
    }
}

fn overridden<T: FromStr>(setting: &Overridable, overrides: &Overrides) -> Option<T> {
    overrides.get(setting.setting.name)?.parse().ok()
}

impl StreamsGroupSettings {
    /// Reads the settings, and checks them against their bounds and each other.
    pub(crate) fn read(sources: ConfigSources<'_>) -> Result<Self, ConfigError> {
        ASSIGNMENT_INTERVAL.read(sources)?;
        WARMUP_REPLICAS.read(sources)?;
        let tag_keys = StandbySettings::parse_tag_keys(&sources.parse::<String>(&STREAMS_RACK_AWARE_TAGS));
        if tag_keys.len() > MAX_CLIENT_TAGS {
            let name = STREAMS_RACK_AWARE_TAGS.setting.name;
            return Err(ConfigError(format!("{name} has {} keys, and may have {MAX_CLIENT_TAGS}", tag_keys.len())));
        }
        Ok(Self {
            timers: TIMERS.read(sources)?,
            initial_rebalance_delay: Duration::from_millis(sources.parse(&STREAMS_INITIAL_REBALANCE_DELAY_MS)),
            task_offset_interval: Duration::from_millis(TASK_OFFSET_INTERVAL.read(sources)?),
            acceptable_recovery_lag: sources.parse(&STREAMS_ACCEPTABLE_RECOVERY_LAG),
            standbys: StandbySettings { replicas: STANDBY_REPLICAS.read(sources)? as usize, tag_keys },
        })
    }
}

impl StandbySettings {
    /// Parses a comma-separated list.
    pub fn parse_tag_keys(list: &str) -> Arc<[String]> {
        split_list(list).map(str::to_owned).collect()
    }
}
