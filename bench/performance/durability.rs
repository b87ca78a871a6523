//! The settings that reverse each system's default for when records are flushed.

use anyhow::Result;
use floodmark_client::ConfigResource;

use crate::cluster::BenchCluster;
use crate::system::System;

/// When the records of a workload are flushed to disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// Floodmark flushes each record before it acknowledges it, and Kafka does not.
    Default,
    /// Kafka flushes each record before it acknowledges it, and Floodmark does not.
    Reversed,
}

impl Durability {
    /// The topic setting that has this effect on `system`, as a name and a value.
    fn setting(self, system: System<'_>) -> Option<(&'static str, &'static str)> {
        match (self, system) {
            (Self::Default, _) => None,
            (Self::Reversed, System::Floodmark(_)) => Some(("write.caching", "true")),
            (Self::Reversed, System::Kafka(_)) => Some(("flush.messages", "1")),
        }
    }

    /// Prepares `cluster` for a workload, and returns any setting that the workload's topic needs.
    ///
    /// Floodmark gets a default for all topics, which also covers the writes of its transaction coordinator. Kafka's
    /// coordinator never flushes.
    pub async fn apply(self, cluster: &BenchCluster<'_>) -> Result<Option<(&'static str, &'static str)>> {
        let setting = self.setting(cluster.system);
        if let System::Kafka(_) = cluster.system {
            return Ok(setting);
        }
        let value = setting.map(|(_, value)| value);
        cluster.client.alter_settings(ConfigResource::Cluster, &[("log.write.caching", value)]).await?;
        Ok(None)
    }

    pub fn column_heading(self, system: System<'_>) -> String {
        match self.setting(system) {
            Some((name, value)) => format!("{system}, {name}={value}"),
            None => system.to_string(),
        }
    }
}
