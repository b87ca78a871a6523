//! Counts the signs of a failover in the nodes' log output.

use std::fmt;

use anyhow::Result;
use floodmark_wire::NodeId;
use rustix::process::Signal;

use crate::cluster::{BenchCluster, NODES};
use crate::wait::wait_until;

/// How often each kind of event has been logged, by all nodes together.
#[derive(Clone, Copy)]
pub struct FailoverEvents {
    pub controller_elections: u64,
    pub fencings: u64,
    pub isr_shrinks: u64,
}

impl FailoverEvents {
    pub fn logged_by(cluster: &BenchCluster<'_>) -> Result<Self> {
        let logs = NODES.into_iter().map(|node| cluster.log(node)).collect::<Result<String>>()?;
        let count = |text| logs.lines().filter(|line| line.contains(text)).count() as u64;
        Ok(Self {
            controller_elections: count("is the active controller"),
            fencings: count("is fenced"),
            isr_shrinks: count("leave the ISR"),
        })
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            controller_elections: self.controller_elections - earlier.controller_elections,
            fencings: self.fencings - earlier.fencings,
            isr_shrinks: self.isr_shrinks - earlier.isr_shrinks,
        }
    }

    /// Causes a real failover, and requires it to be counted. Without this check, a reworded log line would make every
    /// run pass. Leaves the controller frozen, and returns its id.
    pub async fn ensure_they_are_logged(cluster: &BenchCluster<'_>) -> Result<NodeId> {
        let before = Self::logged_by(cluster)?;
        let controller = cluster.controller().await?;
        cluster.process(controller).signal(Signal::STOP)?;
        wait_until("a real failure shows in the logs as an election and a fencing", async || {
            let events = Self::logged_by(cluster)?.since(before);
            Ok(events.controller_elections > 0 && events.fencings > 0)
        })
        .await?;
        Ok(controller)
    }
}

impl fmt::Display for FailoverEvents {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { controller_elections, fencings, isr_shrinks } = self;
        write!(formatter, "{controller_elections} controller elections, {fencings} fencings, {isr_shrinks} ISR shrinks")
    }
}
