//! `floodmark reassign`.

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

/// Move partitions by hand, in Kafka's three steps and with its JSON files.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark reassign generate orders --broker-list 2,3,4 > plan.json\n  \
    floodmark reassign execute plan.json --throttle 50MB --no-wait\n  floodmark reassign verify plan.json")]
pub struct ReassignCommand {
    #[command(subcommand)]
    action: ReassignAction,
    #[command(flatten)]
    connect: ConnectionArgs,
}

#[derive(Subcommand)]
enum ReassignAction {
    /// Print a plan that spreads topics evenly over some brokers
    #[command(after_help = "Example:\n  floodmark reassign generate orders --broker-list 2,3,4 > plan.json")]
    Generate {
        /// The topics to spread
        #[arg(required_unless_present = "topics_to_move_json_file")]
        topics: Vec<String>,
        /// More topics, as {"topics": [{"topic": "orders"}]}
        #[arg(long, value_name = "FILE")]
        topics_to_move_json_file: Option<PathBuf>,
        /// The brokers to spread them over, separated by commas
        #[arg(long, required = true, value_name = "IDS", value_delimiter = ',', value_parser = parse_node_id)]
        broker_list: Vec<NodeId>,
    },
    /// Carry out a plan
    #[command(after_help = "Example:\n  floodmark reassign execute plan.json --throttle 50MB")]
    Execute {
        /// The plan's file
        plan: PathBuf,
        /// Return once the moves have begun. `verify` or `wait` then lifts the throttle
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        moving: ReassignmentArgs,
    },
    /// Say whether a plan has been carried out, and exit with 3 if not
    #[command(after_help = "Example:\n  floodmark reassign verify plan.json")]
    Verify {
        /// The plan's file
        plan: PathBuf,
    },
    /// List the moves that are under way
    #[command(after_help = "Example:\n  floodmark reassign list")]
    List,
    /// Follow those to their end
    #[command(after_help = "Example:\n  floodmark reassign wait")]
    Wait,
    /// Send moving partitions back to the brokers that they had
    #[command(after_help = "Example:\n  floodmark reassign cancel plan.json")]
    Cancel {
        /// The plan's file [default: all that are moving]
        plan: Option<PathBuf>,
        #[command(flatten)]
        consent: Confirmation,
    },
}

impl ReassignCommand {
    pub async fn run(self) -> Result<()> {
        let (connect, client) = (&self.connect, self.connect.connect().await?);
        let survey = ClusterSnapshot::fetch(&client).await?;
        match self.action {
            ReassignAction::Generate { mut topics, topics_to_move_json_file, broker_list } => {
                topics.extend(
                    topics_to_move_json_file.as_deref().map(files::read_topics).transpose()?.into_iter().flatten(),
                );
                generate(survey, &topics, &broker_list)
            }
            ReassignAction::Execute { plan, no_wait, moving } => {
                let mut plan = files::read_plan(&plan, &survey)?;
                plan.iter().try_for_each(|each| require_brokers(&survey, &each.to))?;
                plan.retain(|each| !is_complete(each, &survey));
                if !no_wait || moving.dry_run || plan.is_empty() {
                    return moving.confirm_and_execute(connect, &client, plan).await;
                }
                reassignment::print_plan(connect, &plan)?;
                moving.confirmation.require("Go ahead?")?;
                moving.start(&client, &plan).await?;
                moving.print_outcome(connect, &plan, "The moves have begun.")
            }
            ReassignAction::Verify { plan } => verify(connect, &client, &survey, &plan).await,
            ReassignAction::List => {
                let all = PartitionMove::all_in_progress(&survey);
                connect.print_result(
                    &all,
                    if all.is_empty() { "Nothing is moving.".to_owned() } else { reassignment::format_plan(&all) },
                )
            }
            ReassignAction::Wait => {
                let plan = PartitionMove::all_in_progress(&survey);
                reassignment::wait_for_moves(&client, &plan).await?;
                throttle::remove_if_nothing_moves(&client).await?;
                connect.print_result(&json!({ "moves": plan }), "Every move has finished.")
            }
            ReassignAction::Cancel { plan, consent } => {
                cancel(connect, &client, &survey, plan.as_deref(), consent).await
            }
        }
    }
}

fn generate(mut survey: ClusterSnapshot, topics: &[String], brokers: &[NodeId]) -> Result<()> {
    require_brokers(&survey, brokers)?;
    if let Some(topic) = topics.iter().find(|topic| survey.partitions.keys().all(|place| place.topic != **topic)) {
        bail!("the topic {topic:?} does not exist");
    }
    survey.partitions.retain(|place, _| topics.contains(&place.topic));
    // A plan for later may well name a broker that is down now.
    survey.brokers.values_mut().for_each(|broker| broker.is_fenced = !brokers.contains(&broker.id));
    let holders = survey.partitions.values().flat_map(|partition| &partition.replicas);
    let others = BTreeSet::from_iter(holders.copied().filter(|id| !brokers.contains(id)));
    let mut layout = ReplicaLayout::from_snapshot(&survey);
    layout.evacuate(&Vec::from_iter(others))?;
    layout.balance();
    let mut all = BTreeMap::from_iter(
        survey.partitions.keys().filter_map(|place| Some((place.clone(), survey.target_replicas(place)?))),
    );
    print_stderr(format_args!("To go back, execute this:\n{}", serde_json::to_string(&PlanFile::new(all.iter()))?));
    all.extend(layout.into_plan().into_iter().map(|each| (each.topic_partition, each.to)));
    print_json(&PlanFile::new(all.iter()))
}

async fn verify(connect: &ConnectionArgs, client: &Client, survey: &ClusterSnapshot, plan: &Path) -> Result<()> {
    let plan = files::read_plan(plan, survey)?;
    let state = |each: &PartitionMove| match is_complete(each, survey) {
        true => "complete",
        false if survey.is_moving(&each.topic_partition) => "moving",
        false => "elsewhere",
    };
    let states = Vec::from_iter(
        plan.iter()
            .map(|each| json!({ "topic": each.topic_partition.topic, "partition": each.topic_partition.partition, "state": state(each) })),
    );
    let rows =
        plan.iter().map(|each| [each.topic_partition.to_string(), format_list(&each.to), state(each).to_owned()]);
    throttle::remove_if_nothing_moves(client).await?;
    connect.print_result(&states, format_table(["PARTITION", "TO", "STATE"], rows))?;
    ensure!(plan.iter().all(|each| is_complete(each, survey)), NegativeAnswer);
    Ok(())
}

async fn cancel(
    connect: &ConnectionArgs,
    client: &Client,
    survey: &ClusterSnapshot,
    plan: Option<&Path>,
    consent: Confirmation,
) -> Result<()> {
    let mut chosen =
        plan.map_or_else(|| Ok(PartitionMove::all_in_progress(survey)), |plan| files::read_plan(plan, survey))?;
    chosen.retain(|each| survey.is_moving(&each.topic_partition));
    if !chosen.is_empty() {
        consent.require(&format!("Cancel {}, and drop what has been copied?", format_count(chosen.len(), "move")))?;
    }
    for OngoingLogDirMove { topic_partition: place, broker, .. } in survey
        .log_dir_moves
        .iter()
        .filter(|found| chosen.iter().any(|each| each.topic_partition == found.topic_partition))
    {
        if let Some(current) = survey.current_log_dir(place, *broker) {
            client.alter_replica_log_dir(*broker, place, current).await?;
        }
    }
    let refused = client
        .alter_reassignments(&Vec::from_iter(chosen.iter().map(|each| (each.topic_partition.clone(), None))))
        .await?;
    if let Some((place, error)) = refused.iter().find(|(_, error)| error.code() != ErrorCode::NoReassignmentInProgress)
    {
        bail!("the move of {place} cannot be cancelled: {error}");
    }
    throttle::remove_if_nothing_moves(client).await?;
    let count = chosen.len();
    connect.print_result(&json!({ "cancelled": count }), format!("Cancelled {}.", format_count(count, "move")))
}

fn is_complete(each: &PartitionMove, survey: &ClusterSnapshot) -> bool {
    each.from == each.to && each.directories.is_empty() && !survey.is_moving(&each.topic_partition)
}

fn require_brokers(survey: &ClusterSnapshot, ids: &[NodeId]) -> Result<()> {
    ids.iter().find(|id| !survey.brokers.contains_key(id)).map_or(Ok(()), |id| bail!("there is no broker {id}"))
}
