//! What the clients do. A workload is one module, with its clients, its own kinds of history line and their checks, and
//! an entry in [`WORKLOADS`].

mod compaction;
mod groups;
mod queue;
mod topics;
mod transactions;

use std::sync::Arc;

use anyhow::Result;

use crate::checker::{Findings, ParsedHistory};
use crate::run::Run;

pub static WORKLOADS: [&Workload; 5] =
    [&queue::WORKLOAD, &groups::WORKLOAD, &topics::WORKLOAD, &compaction::WORKLOAD, &transactions::WORKLOAD];

pub struct Workload {
    pub name: &'static str,
    /// These are created first. At the end they are read in full and their replicas compared, and all sends and polls
    /// are checked alike, whichever workload made them.
    pub(crate) topics: &'static [WorkloadTopic],
    /// Spawns its clients.
    pub(crate) start: fn(&Arc<Run>),
    /// For last looks, once the cluster has healed and the clients have ended.
    pub(crate) finish: fn(&Run) -> Result<()>,
    pub(crate) check: fn(&ParsedHistory, &mut Findings) -> Result<()>,
}

pub(crate) struct WorkloadTopic {
    pub name: &'static str,
    pub partitions: i32,
    pub settings: &'static [(&'static str, &'static str)],
}

impl WorkloadTopic {
    /// Its name in the history, and that of its directory.
    pub fn partition_name(&self, index: i32) -> String {
        format!("{}-{index}", self.name)
    }
}

/// Whether writing to a partition takes a transaction coordinator too, which a majority need not have.
pub(crate) fn is_transactional(partition: &str) -> bool {
    partition.starts_with(transactions::TOPIC.name)
}
