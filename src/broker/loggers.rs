//! A node's log levels, which an operator can change until it restarts (KIP-412).

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, ErrorCode};
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;

/// At DEBUG it has a line for each request. It goes by Kafka's name, and follows no other logger.
pub const REQUEST_LOGGER: &str = "kafka.request.logger";
/// All of Floodmark's own.
const ROOT_LOGGER: (&str, &str) = ("root", "floodmark");
const COMPONENT_LOGGERS: [&str; 9] = [
    "floodmark_broker",
    "floodmark_controller",
    "floodmark_coordinator",
    "floodmark_raft",
    "floodmark_replication",
    "floodmark_security",
    "floodmark_storage",
    "openraft",
    REQUEST_LOGGER,
];
const LEVELS: [(&str, LevelFilter); 7] = [
    ("OFF", LevelFilter::OFF),
    ("ERROR", LevelFilter::ERROR),
    ("FATAL", LevelFilter::ERROR),
    ("WARN", LevelFilter::WARN),
    ("INFO", LevelFilter::INFO),
    ("DEBUG", LevelFilter::DEBUG),
    ("TRACE", LevelFilter::TRACE),
];

/// By the start of a `tracing` target. The longest that matches wins, and the empty one matches all.
pub type LogLevels = BTreeMap<String, LevelFilter>;

pub struct Loggers {
    initial_levels: LogLevels,
    levels: Mutex<LogLevels>,
    apply: Box<dyn Fn(&LogLevels) + Send + Sync>,
}

impl Default for Loggers {
    /// For a node whose logging somebody else looks after.
    fn default() -> Self {
        Self::new(LogLevels::new(), |_| {})
    }
}

impl Loggers {
    pub fn new(at_start: LogLevels, apply: impl Fn(&LogLevels) + Send + Sync + 'static) -> Self {
        Self { levels: Mutex::new(at_start.clone()), initial_levels: at_start, apply: Box::new(apply) }
    }

    /// Each logger, with its level.
    pub(crate) fn describe(&self) -> Vec<(&'static str, &'static str)> {
        let levels = self.levels.lock();
        let level_of = |target: &str| {
            let level = levels
                .iter()
                .rfind(|(start, _)| target.starts_with(*start))
                .map_or(LevelFilter::OFF, |(_, &level)| level);
            LEVELS.iter().find(|(_, known)| *known == level).map_or("OFF", |(name, _)| name)
        };
        logger_names_and_targets().map(|(name, target)| (name, level_of(target))).collect()
    }

    /// Makes all of the changes or none. With no level, a logger goes back to how it started.
    pub(crate) fn alter(&self, changes: &[(&str, Option<&str>)], validate_only: bool) -> Result<(), ApiError> {
        let refuse = |what, found: &str, known: Vec<&str>| {
            ApiError::new(ErrorCode::InvalidConfig, format!("{found:?} is no {what}; there are {}.", known.join(", ")))
        };
        let mut levels = self.levels.lock();
        let mut new = levels.clone();
        for &(name, level) in changes {
            let target = logger_names_and_targets().find(|(known, _)| *known == name).map(|(_, target)| target);
            let target = target
                .ok_or_else(|| refuse("logger", name, logger_names_and_targets().map(|(name, _)| name).collect()))?;
            let parse = |level: &str| {
                let found = LEVELS.iter().find(|(known, _)| *known == level).map(|&(_, level)| level);
                found.ok_or_else(|| refuse("log level", level, LEVELS.map(|(name, _)| name).into()))
            };
            match level.map(parse).transpose()?.or(self.initial_levels.get(target).copied()) {
                Some(level) => new.insert(target.to_owned(), level),
                None => new.remove(target),
            };
        }
        if !validate_only {
            (self.apply)(&new);
            *levels = new;
        }
        Ok(())
    }
}

/// Each name, with its target.
fn logger_names_and_targets() -> impl Iterator<Item = (&'static str, &'static str)> {
    std::iter::once(ROOT_LOGGER).chain(COMPONENT_LOGGERS.map(|name| (name, name)))
}
