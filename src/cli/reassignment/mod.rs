//! The steps shared by all commands that move replicas: show the plan, ask for confirmation, start the moves, and wait
//! for them to finish.
//!
//! A plan is a list of [`PartitionMove`]s. One move can be a reassignment between brokers, a move between the log
//! directories of a broker, or both.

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

/// A change to the replicas of one partition. `--json` prints it in its serialized form.
#[derive(Clone, Debug, Serialize)]
pub struct PartitionMove {
    #[serde(flatten)]
    pub topic_partition: TopicPartition,
    /// The replicas before the move.
    pub from: Vec<NodeId>,
    /// The replicas after the move. The first is the preferred leader.
    pub to: Vec<NodeId>,
    /// The size of one replica.
    pub bytes: u64,
    /// The destination log directory, for each broker on which the plan names one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub directories: Vec<(NodeId, String)>,
}

// The flags of the commands that move replicas.
#[derive(Args)]
pub struct ReassignmentArgs {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Limit how many bytes each broker sends or fetches per second for the moves, such as 50MB
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    throttle: Option<u64>,
    #[command(flatten)]
    pub confirmation: Confirmation,
}

impl PartitionMove {
    /// Describes the partition's move that is in progress. If there is none, `from` equals `to`. Returns `None` if the
    /// partition does not exist.
    pub fn current(topic_partition: &TopicPartition, snapshot: &ClusterSnapshot) -> Option<Self> {
        let to = snapshot.target_replicas(topic_partition)?;
        let original = |ongoing: &OngoingReassignment| {
            ongoing.replicas.iter().copied().filter(|id| !ongoing.adding_replicas.contains(id)).collect()
        };
        let log_dir_moves = snapshot.log_dir_moves.iter().filter(|ongoing| ongoing.topic_partition == *topic_partition);
        Some(Self {
            topic_partition: topic_partition.clone(),
            from: snapshot.reassignments.get(topic_partition).map_or_else(|| to.clone(), original),
            to,
            bytes: snapshot.partition_size(topic_partition),
            directories: log_dir_moves.map(|ongoing| (ongoing.broker, ongoing.directory.clone())).collect(),
        })
    }

    pub fn all_in_progress(snapshot: &ClusterSnapshot) -> Vec<Self> {
        let moving_between_dirs = snapshot.log_dir_moves.iter().map(|ongoing| &ongoing.topic_partition);
        let partitions = BTreeSet::from_iter(snapshot.reassignments.keys().chain(moving_between_dirs));
        partitions.into_iter().filter_map(|topic_partition| Self::current(topic_partition, snapshot)).collect()
    }

    pub fn adding_replicas(&self) -> impl Iterator<Item = NodeId> {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }

    /// The bytes copied for new replicas, and for existing replicas that change their log directory.
    pub fn bytes_to_copy(&self) -> u64 {
        let log_dir_moves = self.directories.iter().filter(|(broker, _)| self.from.contains(broker));
        self.bytes * (self.adding_replicas().count() + log_dir_moves.count()) as u64
    }
}

impl ReassignmentArgs {
    /// Fails if `--dry-run` or `--throttle` was given, since they have an effect only together with `flag`.
    pub fn require_unused(&self, flag: &str) -> Result<()> {
        ensure!(!self.dry_run && self.throttle.is_none(), "--dry-run and --throttle apply only to {flag}");
        Ok(())
    }

    /// Shows the plan and, unless this is a dry run, carries it out after confirmation.
    pub async fn confirm_and_execute(
        &self,
        connection: &ConnectionArgs,
        client: &Client,
        plan: Vec<PartitionMove>,
    ) -> Result<()> {
        print_plan(connection, &plan)?;
        if !self.dry_run && !plan.is_empty() {
            self.confirmation.require("Go ahead?")?;
            self.execute_and_wait(client, &plan).await?;
        } else if !self.dry_run {
            // An interrupted earlier run may have left its throttle behind.
            throttle::remove_if_nothing_moves(client).await?;
        }
        self.print_outcome(connection, &plan, if plan.is_empty() { "" } else { "Every move has finished." })
    }

    /// Starts the moves, waits for them, removes the throttle, and elects the preferred leaders.
    pub async fn execute_and_wait(&self, client: &Client, plan: &[PartitionMove]) -> Result<()> {
        self.start(client, plan).await?;
        print_stderr(format_args!(
            "The moves continue if this is interrupted; `floodmark reassign wait` shows their progress again."
        ));
        wait_for_moves(client, plan).await?;
        throttle::remove_if_nothing_moves(client).await?;
        let moved = Vec::from_iter(
            plan.iter().map(|planned| (&*planned.topic_partition.topic, planned.topic_partition.partition)),
        );
        // The results for single partitions are ignored. A preferred replica that is not in sync yet becomes the leader
        // later, automatically.
        for chunk in moved.chunks(5000) {
            client.backoff().retry(|| client.elect_leaders(ElectionType::Preferred, Some(chunk))).await?;
        }
        Ok(())
    }

    /// Sets the throttle and starts the moves, without waiting for them.
    pub async fn start(&self, client: &Client, plan: &[PartitionMove]) -> Result<()> {
        if let Some(rate) = self.throttle {
            let topics = BTreeSet::from_iter(plan.iter().map(|planned| &*planned.topic_partition.topic));
            throttle::set(client, &topics, rate).await?;
        }
        let outcome = Self::submit(client, plan).await;
        if outcome.is_err() {
            throttle::remove_if_nothing_moves(client).await?;
        }
        outcome
    }

    async fn submit(client: &Client, plan: &[PartitionMove]) -> Result<()> {
        // Set the log directories first, so that a new replica is created in the right one.
        for planned in plan {
            for (broker, path) in &planned.directories {
                client.alter_replica_log_dir(*broker, &planned.topic_partition, path).await?;
            }
        }
        let targets =
            Vec::from_iter(plan.iter().map(|planned| (planned.topic_partition.clone(), Some(planned.to.clone()))));
        let rejected = client.alter_reassignments(&targets).await?;
        if let Some((topic_partition, error)) = rejected.first() {
            bail!(
                "{} of {} moves were refused, and the rest go on; {topic_partition}: {error}",
                rejected.len(),
                plan.len()
            );
        }
        Ok(())
    }

    /// Prints the plan as JSON if `--json` was given. Otherwise prints the sentence `outcome`, unless it is empty or
    /// this is a dry run.
    pub fn print_outcome(&self, connection: &ConnectionArgs, plan: &[PartitionMove], outcome: &str) -> Result<()> {
        let bytes: u64 = plan.iter().map(PartitionMove::bytes_to_copy).sum();
        let has_sentence = !self.dry_run && !outcome.is_empty();
        if connection.json || has_sentence {
            let report = json!({ "moves": plan, "bytes_to_copy": bytes, "executed": !self.dry_run });
            connection.print_result(&report, outcome)?;
        }
        Ok(())
    }
}

pub fn print_plan(connection: &ConnectionArgs, plan: &[PartitionMove]) -> Result<()> {
    connection.print_preview(&format_plan(plan))
}

pub fn format_plan(plan: &[PartitionMove]) -> String {
    if plan.is_empty() {
        return "Nothing needs to move.".to_owned();
    }
    let row = |planned: &PartitionMove| {
        let directory = |id: &NodeId| {
            planned.directories.iter().find(|(broker, _)| broker == id).map(|(_, path)| path.escape_debug())
        };
        let to =
            planned.to.iter().map(|id| directory(id).map_or_else(|| id.to_string(), |path| format!("{id}:{path}")));
        [
            planned.topic_partition.to_string(),
            format_list(&planned.from),
            format_list(to),
            format_size(planned.bytes_to_copy()),
        ]
    };
    let new_replicas = plan.iter().flat_map(PartitionMove::adding_replicas).count();
    let bytes = plan.iter().map(PartitionMove::bytes_to_copy).sum();
    format!(
        "{}\n{} to change, with {} and {} to copy.",
        format_table(["PARTITION", "FROM", "TO", "TO COPY"], plan.iter().map(row)),
        format_count(plan.len(), "partition"),
        format_count(new_replicas, "new replica"),
        format_size(bytes)
    )
}
