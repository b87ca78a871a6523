//! `floodmark reassign`: generates, executes and verifies reassignment plans, like `kafka-reassign-partitions.sh`.

mod files;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand};
use files::PlanFile;
use floodmark_client::Client;
use floodmark_wire::{ErrorCode, NodeId};
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::{format_count, format_list, format_table};
use super::reassignment::{self, PartitionMove, ReassignmentArgs, ReplicaLayout, throttle};
use super::snapshot::{ClusterSnapshot, OngoingLogDirMove};
use super::{Confirmation, NegativeAnswer, parse_node_id, print_json, print_stderr};

/// Reassign partitions by hand, with Kafka's three steps (generate, execute, verify) and its JSON files.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark reassign generate orders --broker-list 2,3,4 > plan.json\n  \
    floodmark reassign execute plan.json --throttle 50MB --no-wait\n  floodmark reassign verify plan.json")]
pub struct ReassignCommand {
    #[command(subcommand)]
    action: ReassignAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum ReassignAction {
    /// Print a plan that spreads topics evenly over the given brokers
    #[command(after_help = "Example:\n  floodmark reassign generate orders --broker-list 2,3,4 > plan.json")]
    Generate {
        /// The topics to spread
        #[arg(required_unless_present = "topics_to_move_json_file")]
        topics: Vec<String>,
        /// A file with more topics, in the form {"topics": [{"topic": "orders"}]}
        #[arg(long, value_name = "FILE")]
        topics_to_move_json_file: Option<PathBuf>,
        /// The brokers to spread the topics over, separated by commas
        #[arg(long, required = true, value_name = "IDS", value_delimiter = ',', value_parser = parse_node_id)]
        broker_list: Vec<NodeId>,
    },
    /// Carry out a plan
    #[command(after_help = "Example:\n  floodmark reassign execute plan.json --throttle 50MB")]
    Execute {
        /// The plan's file
        plan: PathBuf,
        /// Return once the moves have started. A later `verify` or `wait` removes the throttle
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        reassignment_args: ReassignmentArgs,
    },
    /// Check whether a plan has been carried out. Exits with 3 if not
    #[command(after_help = "Example:\n  floodmark reassign verify plan.json")]
    Verify {
        /// The plan's file
        plan: PathBuf,
    },
    /// List the moves that are in progress
    #[command(after_help = "Example:\n  floodmark reassign list")]
    List,
    /// Wait for the moves that are in progress, and show their progress
    #[command(after_help = "Example:\n  floodmark reassign wait")]
    Wait,
    /// Cancel moves, returning their partitions to the original brokers
    #[command(after_help = "Example:\n  floodmark reassign cancel plan.json")]
    Cancel {
        /// The plan's file [default: all moves in progress]
        plan: Option<PathBuf>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

impl ReassignCommand {
    pub async fn run(self) -> Result<()> {
        let connection = &self.connection;
        let client = connection.connect().await?;
        let snapshot = ClusterSnapshot::fetch(&client).await?;
        match self.action {
            ReassignAction::Generate { mut topics, topics_to_move_json_file, broker_list } => {
                if let Some(path) = topics_to_move_json_file {
                    topics.extend(files::read_topics(&path)?);
                }
                generate(snapshot, &topics, &broker_list)
            }
            ReassignAction::Execute { plan, no_wait, reassignment_args } => {
                let mut plan = files::read_plan(&plan, &snapshot)?;
                for planned in &plan {
                    require_brokers(&snapshot, &planned.to)?;
                }
                plan.retain(|planned| !is_complete(planned, &snapshot));
                if !no_wait || reassignment_args.dry_run || plan.is_empty() {
                    return reassignment_args.confirm_and_execute(connection, &client, plan).await;
                }
                reassignment::print_plan(connection, &plan)?;
                reassignment_args.confirmation.require("Go ahead?")?;
                reassignment_args.start(&client, &plan).await?;
                reassignment_args.print_outcome(connection, &plan, "The moves have begun.")
            }
            ReassignAction::Verify { plan } => verify(connection, &client, &snapshot, &plan).await,
            ReassignAction::List => {
                let moves = PartitionMove::all_in_progress(&snapshot);
                let text =
                    if moves.is_empty() { "Nothing is moving.".to_owned() } else { reassignment::format_plan(&moves) };
                connection.print_result(&moves, text)
            }
            ReassignAction::Wait => {
                let plan = PartitionMove::all_in_progress(&snapshot);
                reassignment::wait_for_moves(&client, &plan).await?;
                throttle::remove_if_nothing_moves(&client).await?;
                connection.print_result(&json!({ "moves": plan }), "Every move has finished.")
            }
            ReassignAction::Cancel { plan, confirmation } => {
                cancel(connection, &client, &snapshot, plan.as_deref(), confirmation).await
            }
        }
    }
}

/// Prints a plan that puts `topics` on `brokers`, and on standard error the plan that would undo it.
fn generate(mut snapshot: ClusterSnapshot, topics: &[String], brokers: &[NodeId]) -> Result<()> {
    require_brokers(&snapshot, brokers)?;
    if let Some(topic) =
        topics.iter().find(|topic| snapshot.partitions.keys().all(|topic_partition| topic_partition.topic != **topic))
    {
        bail!("the topic {topic:?} does not exist");
    }
    snapshot.partitions.retain(|topic_partition, _| topics.contains(&topic_partition.topic));
    // The layout gives replicas only to unfenced brokers. Treat exactly the listed ones as unfenced, because a plan for
    // later may name a broker that is down now.
    for broker in snapshot.brokers.values_mut() {
        broker.is_fenced = !brokers.contains(&broker.id);
    }
    let current_brokers = snapshot.partitions.values().flat_map(|partition| &partition.replicas);
    let leaving = BTreeSet::from_iter(current_brokers.copied().filter(|id| !brokers.contains(id)));
    let mut layout = ReplicaLayout::from_snapshot(&snapshot);
    layout.evacuate(&Vec::from_iter(leaving))?;
    layout.balance();
    let mut assignments = BTreeMap::from_iter(
        snapshot
            .partitions
            .keys()
            .filter_map(|topic_partition| Some((topic_partition.clone(), snapshot.target_replicas(topic_partition)?))),
    );
    print_stderr(format_args!(
        "To go back, execute this:\n{}",
        serde_json::to_string(&PlanFile::new(assignments.iter()))?
    ));
    assignments.extend(layout.into_plan().into_iter().map(|planned| (planned.topic_partition, planned.to)));
    print_json(&PlanFile::new(assignments.iter()))
}

/// Prints the state of each partition in the plan, and removes the throttle if nothing is moving.
async fn verify(connection: &ConnectionArgs, client: &Client, snapshot: &ClusterSnapshot, plan: &Path) -> Result<()> {
    let plan = files::read_plan(plan, snapshot)?;
    let state = |planned: &PartitionMove| {
        if is_complete(planned, snapshot) {
            "complete"
        } else if snapshot.is_moving(&planned.topic_partition) {
            "moving"
        } else {
            "elsewhere"
        }
    };
    let states = Vec::from_iter(plan.iter().map(|planned| {
        let topic_partition = &planned.topic_partition;
        json!({ "topic": topic_partition.topic, "partition": topic_partition.partition, "state": state(planned) })
    }));
    let rows = plan
        .iter()
        .map(|planned| [planned.topic_partition.to_string(), format_list(&planned.to), state(planned).to_owned()]);
    throttle::remove_if_nothing_moves(client).await?;
    connection.print_result(&states, format_table(["PARTITION", "TO", "STATE"], rows))?;
    ensure!(plan.iter().all(|planned| is_complete(planned, snapshot)), NegativeAnswer);
    Ok(())
}

async fn cancel(
    connection: &ConnectionArgs,
    client: &Client,
    snapshot: &ClusterSnapshot,
    plan: Option<&Path>,
    confirmation: Confirmation,
) -> Result<()> {
    let mut to_cancel = match plan {
        Some(path) => files::read_plan(path, snapshot)?,
        None => PartitionMove::all_in_progress(snapshot),
    };
    to_cancel.retain(|planned| snapshot.is_moving(&planned.topic_partition));
    if !to_cancel.is_empty() {
        confirmation
            .require(&format!("Cancel {}, and drop what has been copied?", format_count(to_cancel.len(), "move")))?;
    }
    // A log directory move is cancelled by asking for the replica's current directory.
    for OngoingLogDirMove { topic_partition, broker, .. } in &snapshot.log_dir_moves {
        let is_cancelled = to_cancel.iter().any(|planned| planned.topic_partition == *topic_partition);
        if is_cancelled && let Some(current) = snapshot.current_log_dir(topic_partition, *broker) {
            client.alter_replica_log_dir(*broker, topic_partition, current).await?;
        }
    }
    let cancellations = Vec::from_iter(to_cancel.iter().map(|planned| (planned.topic_partition.clone(), None)));
    let rejected = client.alter_reassignments(&cancellations).await?;
    if let Some((topic_partition, error)) =
        rejected.iter().find(|(_, error)| error.code() != ErrorCode::NoReassignmentInProgress)
    {
        bail!("the move of {topic_partition} cannot be cancelled: {error}");
    }
    throttle::remove_if_nothing_moves(client).await?;
    let count = to_cancel.len();
    connection.print_result(&json!({ "cancelled": count }), format!("Cancelled {}.", format_count(count, "move")))
}

fn is_complete(planned: &PartitionMove, snapshot: &ClusterSnapshot) -> bool {
    planned.from == planned.to && planned.directories.is_empty() && !snapshot.is_moving(&planned.topic_partition)
}

fn require_brokers(snapshot: &ClusterSnapshot, ids: &[NodeId]) -> Result<()> {
    if let Some(id) = ids.iter().find(|id| !snapshot.brokers.contains_key(id)) {
        bail!("there is no broker {id}");
    }
    Ok(())
}
