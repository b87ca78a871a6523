//! A node's log levels, which an operator can change at run time (KIP-412). Changes last until the node restarts.

use std::collections::BTreeMap;

use floodmark_wire::{ApiError, ErrorCode};
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;

/// The logger that writes a line for each request at DEBUG. It has Kafka's name, and does not inherit the root logger's
/// level.
pub const REQUEST_LOGGER: &str = "kafka.request.logger";
/// The name and the `tracing` target of the logger that covers all of Floodmark's own crates.
const ROOT_LOGGER: (&str, &str) = ("root", "floodmark");
/// The other loggers. Each name is also the logger's `tracing` target.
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

/// Log levels by prefix of a `tracing` target. The longest matching prefix wins, and the empty prefix matches every
/// target.
pub type LogLevels = BTreeMap<String, LevelFilter>;

/// The loggers that DescribeConfigs and IncrementalAlterConfigs can read and change.
pub struct Loggers {
    initial_levels: LogLevels,
    levels: Mutex<LogLevels>,
    /// Installs new levels in the process's `tracing` subscriber.
    apply: Box<dyn Fn(&LogLevels) + Send + Sync>,
}

impl Default for Loggers {
    /// Loggers whose changes have no effect, for a node embedded in a program that manages logging itself.
    fn default() -> Self {
        Self::new(LogLevels::new(), |_| {})
    }
}

impl Loggers {
    pub fn new(initial_levels: LogLevels, apply: impl Fn(&LogLevels) + Send + Sync + 'static) -> Self {
        Self { levels: Mutex::new(initial_levels.clone()), initial_levels, apply: Box::new(apply) }
    }

    /// Returns the name and the current level of each logger.
    pub(crate) fn describe(&self) -> Vec<(&'static str, &'static str)> {
        let levels = self.levels.lock();
        let level_of = |target: &str| {
            let level = levels
                .iter()
                .rfind(|(prefix, _)| target.starts_with(*prefix))
                .map_or(LevelFilter::OFF, |(_, &level)| level);
            LEVELS.iter().find(|(_, known)| *known == level).map_or("OFF", |(name, _)| name)
        };
        logger_names_and_targets().map(|(name, target)| (name, level_of(target))).collect()
    }

    /// Makes all of the changes or none. A change with no level resets the logger to its initial level.
    pub(crate) fn alter(&self, changes: &[(&str, Option<&str>)], validate_only: bool) -> Result<(), ApiError> {
        let unknown_name = |what, found: &str, known: Vec<&str>| {
            let problem = format!("{found:?} is not a {what}. Use one of: {}.", known.join(", "));
            ApiError::new(ErrorCode::InvalidConfig, problem)
        };
        let mut levels = self.levels.lock();
        let mut new_levels = levels.clone();
        for &(name, level) in changes {
            let target = logger_names_and_targets().find(|(known, _)| *known == name).map(|(_, target)| target);
            let target = target.ok_or_else(|| {
                unknown_name("logger", name, logger_names_and_targets().map(|(name, _)| name).collect())
            })?;
            let parse = |level: &str| {
                let found = LEVELS.iter().find(|(known, _)| *known == level).map(|&(_, level)| level);
                found.ok_or_else(|| unknown_name("log level", level, LEVELS.map(|(name, _)| name).into()))
            };
            match level.map(parse).transpose()?.or(self.initial_levels.get(target).copied()) {
                Some(level) => new_levels.insert(target.to_owned(), level),
                None => new_levels.remove(target),
            };
        }
        if !validate_only {
            (self.apply)(&new_levels);
            *levels = new_levels;
        }
        Ok(())
    }
}

fn logger_names_and_targets() -> impl Iterator<Item = (&'static str, &'static str)> {
    std::iter::once(ROOT_LOGGER).chain(COMPONENT_LOGGERS.map(|name| (name, name)))
}
