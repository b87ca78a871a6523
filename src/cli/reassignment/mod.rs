//! What every command that moves replicas does: show the plan, ask, begin it, and follow it to its end.

mod balancing;
mod layout;
mod progress;
#[cfg(test)]
mod tests;
pub mod throttle;

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use clap::Args;
use floodmark_client::{Client, ElectionType, OngoingReassignment, TopicPartition};
use floodmark_wire::NodeId;
pub use layout::ReplicaLayout;
pub use progress::wait_for_moves;
use serde::Serialize;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::{format_count, format_list, format_size, format_table, parse_size};
use super::snapshot::ClusterSnapshot;
use super::{Confirmation, print_stderr};

#[derive(Clone, Debug, Serialize)]
pub struct PartitionMove {
    #[serde(flatten)]
    pub topic_partition: TopicPartition,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
    /// The size of one replica.
    pub bytes: u64,
    /// The directory that some of its brokers are to keep it in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub directories: Vec<(NodeId, String)>,
}

#[derive(Args)]
pub struct ReassignmentArgs {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The most that each broker sends or fetches for it in a second, such as 50MB
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    throttle: Option<u64>,
    #[command(flatten)]
    pub confirmation: Confirmation,
}

impl PartitionMove {
    /// What is happening to a partition now, which may be nothing.
    pub fn current(place: &TopicPartition, survey: &ClusterSnapshot) -> Option<Self> {
        let to = survey.target_replicas(place)?;
        let original = |each: &OngoingReassignment| {
            each.replicas.iter().copied().filter(|id| !each.adding_replicas.contains(id)).collect()
        };
        let relocations = survey.log_dir_moves.iter().filter(|each| each.topic_partition == *place);
        Some(Self {
            topic_partition: place.clone(),
            from: survey.reassignments.get(place).map_or_else(|| to.clone(), original),
            to,
            bytes: survey.partition_size(place),
            directories: relocations.map(|each| (each.broker, each.directory.clone())).collect(),
        })
    }

    pub fn all_in_progress(survey: &ClusterSnapshot) -> Vec<Self> {
        let places = BTreeSet::from_iter(
            survey.reassignments.keys().chain(survey.log_dir_moves.iter().map(|each| &each.topic_partition)),
        );
        places.into_iter().filter_map(|place| Self::current(place, survey)).collect()
    }

    pub fn adding_replicas(&self) -> impl Iterator<Item = NodeId> {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }

    pub fn bytes_to_copy(&self) -> u64 {
        let relocated = self.directories.iter().filter(|(broker, _)| self.from.contains(broker));
        self.bytes * (self.adding_replicas().count() + relocated.count()) as u64
    }
}

impl ReassignmentArgs {
    pub fn require_unused(&self, flag: &str) -> Result<()> {
        ensure!(!self.dry_run && self.throttle.is_none(), "--dry-run and --throttle apply only to {flag}");
        Ok(())
    }

    pub async fn confirm_and_execute(
        &self,
        connect: &ConnectionArgs,
        client: &Client,
        plan: Vec<PartitionMove>,
    ) -> Result<()> {
        print_plan(connect, &plan)?;
        if !self.dry_run && !plan.is_empty() {
            self.confirmation.require("Go ahead?")?;
            self.execute_and_wait(client, &plan).await?;
        } else if !self.dry_run {
            // An interrupted run may have left its throttle on moves that have ended since.
            throttle::remove_if_nothing_moves(client).await?;
        }
        self.print_outcome(connect, &plan, if plan.is_empty() { "" } else { "Every move has finished." })
    }

    pub async fn execute_and_wait(&self, client: &Client, plan: &[PartitionMove]) -> Result<()> {
        self.start(client, plan).await?;
        print_stderr(format_args!(
            "The moves go on if this is interrupted; `floodmark reassign wait` follows them again."
        ));
        wait_for_moves(client, plan).await?;
        throttle::remove_if_nothing_moves(client).await?;
        let moved =
            Vec::from_iter(plan.iter().map(|each| (&*each.topic_partition.topic, each.topic_partition.partition)));
        // A first replica that is not in sync gets its partition later, by itself.
        for some in moved.chunks(5000) {
            client.backoff().retry(|| client.elect_leaders(ElectionType::Preferred, Some(some))).await?;
        }
        Ok(())
    }

    pub async fn start(&self, client: &Client, plan: &[PartitionMove]) -> Result<()> {
        if let Some(rate) = self.throttle {
            throttle::set(client, &BTreeSet::from_iter(plan.iter().map(|each| &*each.topic_partition.topic)), rate)
                .await?;
        }
        let outcome = Self::submit(client, plan).await;
        if outcome.is_err() {
            throttle::remove_if_nothing_moves(client).await?;
        }
        outcome
    }

    async fn submit(client: &Client, plan: &[PartitionMove]) -> Result<()> {
        for each in plan {
            for (broker, path) in &each.directories {
                client.alter_replica_log_dir(*broker, &each.topic_partition, path).await?;
            }
        }
        let refused = client
            .alter_reassignments(&Vec::from_iter(
                plan.iter().map(|each| (each.topic_partition.clone(), Some(each.to.clone()))),
            ))
            .await?;
        match refused.first() {
            Some((place, error)) => {
                bail!("{} of {} moves were refused, and the rest go on; {place}: {error}", refused.len(), plan.len())
            }
            None => Ok(()),
        }
    }

    /// `outcome` is for people, and is left out of a dry run.
    pub fn print_outcome(&self, connect: &ConnectionArgs, plan: &[PartitionMove], outcome: &str) -> Result<()> {
        let bytes: u64 = plan.iter().map(PartitionMove::bytes_to_copy).sum();
        if connect.json || !self.dry_run && !outcome.is_empty() {
            connect
                .print_result(&json!({ "moves": plan, "bytes_to_copy": bytes, "executed": !self.dry_run }), outcome)?;
        }
        Ok(())
    }
}

pub fn print_plan(connect: &ConnectionArgs, plan: &[PartitionMove]) -> Result<()> {
    connect.print_preview(&format_plan(plan))
}

pub fn format_plan(plan: &[PartitionMove]) -> String {
    let row = |each: &PartitionMove| {
        let directory =
            |id: &NodeId| each.directories.iter().find(|(broker, _)| broker == id).map(|(_, path)| path.escape_debug());
        let to = each.to.iter().map(|id| directory(id).map_or_else(|| id.to_string(), |path| format!("{id}:{path}")));
        [each.topic_partition.to_string(), format_list(&each.from), format_list(to), format_size(each.bytes_to_copy())]
    };
    let (copies, bytes) = (
        plan.iter().flat_map(PartitionMove::adding_replicas).count(),
        plan.iter().map(PartitionMove::bytes_to_copy).sum(),
    );
    match plan {
        [] => "Nothing needs to move.".to_owned(),
        _ => format!(
            "{}\n{} to change, with {} and {} to copy.",
            format_table(["PARTITION", "FROM", "TO", "TO COPY"], plan.iter().map(row)),
            format_count(plan.len(), "partition"),
            format_count(copies, "new replica"),
            format_size(bytes)
        ),
    }
}
