//! What reading a node's settings has found to say about them.

use crate::ConfigError;

/// The problems and remarks about one node's settings. Reading goes on after a problem, so that all are found at once.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// The reasons why the node cannot start.
    pub errors: Vec<ConfigError>,
    /// A line for each key that is unknown, or is overruled by another.
    pub warnings: Vec<String>,
    /// The keys that were set and are valid in Kafka, but have no effect in Floodmark.
    pub no_effect_keys: Vec<String>,
}

impl Findings {
    /// Returns the value of `result`, or notes its error. An error that is already known is not noted again.
    pub fn keep_error<T>(&mut self, result: Result<T, ConfigError>) -> Option<T> {
        match result {
            Err(error) if !self.errors.contains(&error) => self.errors.push(error),
            Err(_) => {}
            Ok(value) => return Some(value),
        }
        None
    }
}
