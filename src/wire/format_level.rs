//! The format level, which lets different releases share a cluster, as `metadata.version` does in Kafka.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Determines what a cluster's nodes may store and send to each other. A release that understands a higher level keeps
/// to the cluster's level until an operator raises it, which requires every node to understand the new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FormatLevel(pub i16);

impl FormatLevel {
    /// The highest level that this release understands.
    pub const NEWEST: Self = Self(1);
    /// The name under which the level appears in Kafka's feature APIs.
    pub const FEATURE: &str = "floodmark.format";

    /// Checks that a node which understands levels up to `newest` can work at this level.
    pub fn check_supported(self, newest: Self) -> Result<(), String> {
        if self > newest {
            return Err(format!("the cluster is at format level {self}, and this release understands up to {newest}"));
        }
        Ok(())
    }
}

impl fmt::Display for FormatLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
