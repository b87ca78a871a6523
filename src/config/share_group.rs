//! The settings of share groups (KIP-932) and their dead letters (KIP-1191), typed.

use std::str::FromStr;
use std::time::Duration;

use jiff::SpanRelativeTo;
use jiff::fmt::temporal::SpanParser;

use crate::group::{BoundedSetting, TimerSettings};
use crate::table::*;
use crate::{ConfigError, ConfigSources, ConfigValues, MemberTimers, Overrides};

const TIMERS: TimerSettings = TimerSettings {
    heartbeat_interval: BoundedSetting {
        setting: &SHARE_HEARTBEAT_INTERVAL_MS,
        min: Some(&SHARE_MIN_HEARTBEAT_INTERVAL_MS),
        max: Some(&SHARE_MAX_HEARTBEAT_INTERVAL_MS),
    },
    session_timeout: BoundedSetting {
        setting: &SHARE_SESSION_TIMEOUT_MS,
        min: Some(&SHARE_MIN_SESSION_TIMEOUT_MS),
        max: Some(&SHARE_MAX_SESSION_TIMEOUT_MS),
    },
};
const BOUNDED_SETTINGS: [BoundedSetting; 3] = [
    BoundedSetting {
        setting: &SHARE_LOCK_DURATION_MS,
        min: Some(&SHARE_MIN_LOCK_DURATION_MS),
        max: Some(&SHARE_MAX_LOCK_DURATION_MS),
    },
    BoundedSetting {
        setting: &SHARE_DELIVERY_LIMIT,
        min: Some(&SHARE_MIN_DELIVERY_LIMIT),
        max: Some(&SHARE_MAX_DELIVERY_LIMIT),
    },
    BoundedSetting {
        setting: &SHARE_RECORD_LOCKS,
        min: Some(&SHARE_MIN_RECORD_LOCKS),
        max: Some(&SHARE_MAX_RECORD_LOCKS),
    },
];

/// The node's settings for share groups.
#[derive(Clone, Copy, Debug)]
pub struct ShareProtocolConfig {
    pub max_size: usize,
    pub max_sessions: usize,
    /// The timers of a group that has no overrides.
    timers: MemberTimers,
}

/// The settings by which a partition's leader serves one share group.
#[derive(Clone, Debug)]
pub struct ShareGroupSettings {
    pub delivery: DeliverySettings,
    pub start_position: StartPosition,
    pub reads_committed: bool,
    pub allows_renewal: bool,
    /// `None` if the group has no dead-letter topic.
    pub dead_letters: Option<DeadLetterSettings>,
}

/// The settings that decide which record is delivered when.
#[derive(Clone, Copy, Debug)]
pub struct DeliverySettings {
    pub lock_duration: Duration,
    pub delivery_limit: i16,
    pub max_locks: i64,
    pub max_waiting: i64,
    pub orders_by_key: bool,
    pub backoff: Option<Backoff>,
    pub has_dead_letter_topic: bool,
}

/// How long a record waits between two deliveries.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub initial: Duration,
    pub max: Duration,
}

/// A value of `share.auto.offset.reset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartPosition {
    Earliest,
    Latest,
    /// The first record that is no older than this.
    ByDuration(Duration),
}

/// Where and how a group's dead letters are written.
#[derive(Clone, Debug)]
pub struct DeadLetterSettings {
    pub topic: String,
    pub copies_record: bool,
    /// The value of `floodmark.dead.letters.owner`.
    pub owner: String,
    pub creates_topic: bool,
    required_prefix: String,
}

impl ShareProtocolConfig {
    pub(crate) fn read(values: &ConfigValues) -> Result<Self, ConfigError> {
        if values.list(&SHARE_ASSIGNORS).next().is_none() {
            return Err(values.error(&SHARE_ASSIGNORS, "expected simple"));
        }
        Ok(Self {
            max_size: values.get(&SHARE_GROUP_MAX_SIZE),
            max_sessions: values.get(&SHARE_MAX_SESSIONS),
            timers: TIMERS.read(ConfigSources::of_node(values))?,
        })
    }

    /// Returns the timers of a group that has these overrides.
    pub fn timers(&self, overrides: &Overrides) -> MemberTimers {
        TIMERS.overridden(self.timers, overrides)
    }
}

impl ShareGroupSettings {
    pub fn new(sources: ConfigSources<'_>) -> Self {
        let millis = |setting| Duration::from_millis(sources.parse(setting));
        let is = |setting, value| sources.parse::<String>(setting) == value;
        let backoff = Backoff { initial: millis(&SHARE_BACKOFF_MS), max: millis(&SHARE_BACKOFF_MAX_MS) };
        let dead_letters = DeadLetterSettings::new(sources);
        Self {
            delivery: DeliverySettings {
                lock_duration: millis(&SHARE_LOCK_DURATION_MS),
                delivery_limit: sources.parse(&SHARE_DELIVERY_LIMIT),
                max_locks: sources.parse(&SHARE_RECORD_LOCKS),
                max_waiting: sources.parse(&SHARE_MAX_WAITING),
                orders_by_key: is(&SHARE_ORDERING, "key"),
                backoff: (!backoff.initial.is_zero()).then_some(backoff),
                has_dead_letter_topic: dead_letters.is_some(),
            },
            start_position: sources.parse(&SHARE_AUTO_OFFSET_RESET),
            reads_committed: is(&SHARE_ISOLATION_LEVEL, "read_committed"),
            allows_renewal: sources.parse(&SHARE_RENEWAL_ENABLE),
            dead_letters,
        }
    }

    /// Checks a group's overrides against their bounds and each other.
    pub(crate) fn check(sources: ConfigSources<'_>) -> Result<(), ConfigError> {
        TIMERS.read(sources)?;
        for setting in &BOUNDED_SETTINGS {
            setting.read(sources)?;
        }
        if let Some(value) = sources.resource.get(SHARE_AUTO_OFFSET_RESET.setting.name) {
            value.parse::<StartPosition>()?;
        }
        match Self::new(sources).delivery.backoff {
            Some(Backoff { initial, max }) if initial > max => Err(ConfigError(format!(
                "{} is {}, and must not be above {}, which is {}",
                SHARE_BACKOFF_MS.setting.name,
                initial.as_millis(),
                SHARE_BACKOFF_MAX_MS.setting.name,
                max.as_millis()
            ))),
            _ => Ok(()),
        }
    }
}

impl DeadLetterSettings {
    fn new(sources: ConfigSources<'_>) -> Option<Self> {
        let topic: String = sources.parse(&DEAD_LETTER_TOPIC);
        (!topic.is_empty()).then(|| Self {
            topic,
            copies_record: sources.parse(&DEAD_LETTER_COPIES_RECORD),
            owner: sources.parse(&DEAD_LETTER_OWNER),
            creates_topic: sources.parse_node_setting(&DEAD_LETTER_AUTO_CREATE),
            required_prefix: sources.parse_node_setting(&DEAD_LETTER_PREFIX),
        })
    }

    /// Checks that the cluster allows this name for a dead-letter topic.
    pub fn check_topic_name(&self) -> Result<(), ConfigError> {
        let Self { topic, required_prefix, .. } = self;
        let problem = if topic.starts_with("__") {
            "must not begin with __".to_owned()
        } else if !topic.starts_with(required_prefix) {
            format!("must begin with {required_prefix:?}, by {}", DEAD_LETTER_PREFIX.name)
        } else {
            return Ok(());
        };
        Err(ConfigError(format!("{} is {topic:?}, and {problem}", DEAD_LETTER_TOPIC.setting.name)))
    }
}

impl FromStr for StartPosition {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let by_duration = || {
            let span = SpanParser::new().parse_span(text.strip_prefix("by_duration:")?).ok()?;
            let age = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
            age.try_into().ok().map(Self::ByDuration)
        };
        match text {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            _ => by_duration().ok_or_else(|| {
                let name = SHARE_AUTO_OFFSET_RESET.setting.name;
                let expected = "expected earliest, latest, or an age such as by_duration:PT1H";
                ConfigError(format!("Invalid value {text} for configuration {name}: {expected}"))
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_position_is_a_word_or_an_age_that_is_not_negative() {
        let hours = |count: u64| Ok(StartPosition::ByDuration(Duration::from_secs(3600 * count)));
        assert_eq!("by_duration:PT1H".parse(), hours(1));
        assert_eq!("by_duration:P1DT2H".parse(), hours(26));
        for bad in ["none", "by_duration", "by_duration:1h", "by_duration:-PT1H", "by_duration:P1M"] {
            assert!(bad.parse::<StartPosition>().is_err(), "{bad}");
        }
    }
}
