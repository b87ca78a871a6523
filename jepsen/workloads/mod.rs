//! The workloads, which are what the clients do during a run. Each is one module, with its clients, its own kinds of
//! history line and their checks, and has an entry in [`WORKLOADS`].

mod compaction;
mod groups;
mod queue;
mod shares;
mod topics;
mod transactions;

use std::sync::Arc;

use anyhow::Result;

use crate::checker::{Findings, ParsedHistory};
use crate::run::Run;

pub static WORKLOADS: [&Workload; 6] = [
    &queue::WORKLOAD,
    &groups::WORKLOAD,
    &topics::WORKLOAD,
    &compaction::WORKLOAD,
    &transactions::WORKLOAD,
    &shares::WORKLOAD,
];

/// One workload: its topics, and the functions that the harness calls at each stage of a run.
pub struct Workload {
    pub name: &'static str,
    /// The topics to create before the load starts. At the end they are read in full and their replicas are compared.
    /// Their sends and polls get the common checks, whichever workload made them.
    pub(crate) topics: &'static [WorkloadTopic],
    /// Spawns the workload's clients.
    pub(crate) start: fn(&Arc<Run>),
    /// Waits for what the clients have left behind to end, before the final read.
    pub(crate) settle: fn(&Run),
    /// Records the workload's final state, once the cluster has healed and the clients have ended.
    pub(crate) finish: fn(&Run) -> Result<()>,
    /// Checks the workload's own kinds of history line.
    pub(crate) check: fn(&ParsedHistory, &mut Findings) -> Result<()>,
}

pub(crate) struct WorkloadTopic {
    pub name: &'static str,
    pub partitions: i32,
    pub settings: &'static [(&'static str, &'static str)],
}

impl WorkloadTopic {
    /// The name of a partition, such as `queue-0`, in the history and as a directory on disk.
    pub fn partition_name(&self, index: i32) -> String {
        format!("{}-{index}", self.name)
    }
}

/// Whether a write to `partition` also needs a transaction coordinator, which a majority of the nodes may lack.
pub(crate) fn is_transactional(partition: &str) -> bool {
    partition.starts_with(transactions::TOPIC.name)
}

/// Whether any of the writes to `partition` belong to transactions.
pub(crate) fn holds_transactions(partition: &str) -> bool {
    is_transactional(partition) || partition.starts_with(shares::TOPIC.name)
}
