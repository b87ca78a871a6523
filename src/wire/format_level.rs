//! The number that lets releases of different ages share a cluster.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a cluster's nodes may store and say to each other. A release that knows of a higher level keeps to the
/// cluster's until an operator raises that, which takes every node to understand it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FormatLevel(pub i16);

impl FormatLevel {
    /// The highest that this release understands.
    pub const NEWEST: Self = Self(1);
    /// Its name among Kafka's features.
    pub const FEATURE: &str = "floodmark.format";

    /// Whether a node that understands up to `newest` can work at this level.
    pub fn check_supported(self, newest: Self) -> Result<(), String> {
        match self <= newest {
            true => Ok(()),
            false => Err(format!("the cluster is at format level {self}, and this release understands up to {newest}")),
        }
    }
}

impl fmt::Display for FormatLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
