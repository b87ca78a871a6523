//! The topic settings that reverse each system's default for when records are flushed.

use crate::system::System;

/// When the records of a workload's topic are flushed to disk.
///
/// Internal topics always follow the broker's default, which matters for transactions: Floodmark still flushes
/// `__transaction_state` when the workload's topic has write caching, and Kafka never does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// Floodmark flushes each record before it acknowledges it, and Kafka does not.
    Default,
    /// Kafka flushes each record before it acknowledges it, and Floodmark does not.
    Reversed,
}

impl Durability {
    /// The topic setting that has this effect on `system`, as a name and a value.
    pub fn topic_setting(self, system: System<'_>) -> Option<(&'static str, &'static str)> {
        match (self, system) {
            (Self::Default, _) => None,
            (Self::Reversed, System::Floodmark(_)) => Some(("write.caching", "true")),
            (Self::Reversed, System::Kafka(_)) => Some(("flush.messages", "1")),
        }
    }

    pub fn column_heading(self, system: System<'_>) -> String {
        match self.topic_setting(system) {
            Some((name, value)) => format!("{system}, {name}={value}"),
            None => system.to_string(),
        }
    }
}
