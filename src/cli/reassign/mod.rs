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

use super::connect::Connect;
use super::moves::{self, Layout, Move, Moving, throttle};
use super::output::{counted, list, table};
use super::survey::{Relocation, Survey};
use super::{Consent, Negative, note, parse_node, print_json};

/// Move partitions by hand, in Kafka's three steps and with its JSON files.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark reassign generate orders --broker-list 2,3,4 > plan.json\n  \
    floodmark reassign execute plan.json --throttle 50MB --no-wait\n  floodmark reassign verify plan.json")]
pub struct Reassign {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum Action {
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
        #[arg(long, required = true, value_name = "IDS", value_delimiter = ',', value_parser = parse_node)]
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
        moving: Moving,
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
        consent: Consent,
    },
}

impl Reassign {
    pub async fn run(self) -> Result<()> {
        let (connect, client) = (&self.connect, self.connect.client().await?);
        let survey = Survey::take(&client).await?;
        match self.action {
            Action::Generate { mut topics, topics_to_move_json_file, broker_list } => {
                topics.extend(
                    topics_to_move_json_file.as_deref().map(files::read_topics).transpose()?.into_iter().flatten(),
                );
                generate(survey, &topics, &broker_list)
            }
            Action::Execute { plan, no_wait, moving } => {
                let mut plan = files::read_plan(&plan, &survey)?;
                plan.iter().try_for_each(|each| require_brokers(&survey, &each.to))?;
                plan.retain(|each| !is_complete(each, &survey));
                if !no_wait || moving.dry_run || plan.is_empty() {
                    return moving.run(connect, &client, plan).await;
                }
                moves::show(connect, &plan)?;
                moving.consent.require("Go ahead?")?;
                moving.begin(&client, &plan).await?;
                moving.report(connect, &plan, "The moves have begun.")
            }
            Action::Verify { plan } => verify(connect, &client, &survey, &plan).await,
            Action::List => {
                let all = Move::all_under_way(&survey);
                connect.show(&all, if all.is_empty() { "Nothing is moving.".to_owned() } else { moves::render(&all) })
            }
            Action::Wait => {
                let plan = Move::all_under_way(&survey);
                moves::follow(&client, &plan).await?;
                throttle::lift_if_idle(&client).await?;
                connect.show(&json!({ "moves": plan }), "Every move has finished.")
            }
            Action::Cancel { plan, consent } => cancel(connect, &client, &survey, plan.as_deref(), consent).await,
        }
    }
}

fn generate(mut survey: Survey, topics: &[String], brokers: &[NodeId]) -> Result<()> {
    require_brokers(&survey, brokers)?;
    if let Some(topic) = topics.iter().find(|topic| survey.partitions.keys().all(|place| place.topic != **topic)) {
        bail!("the topic {topic:?} does not exist");
    }
    survey.partitions.retain(|place, _| topics.contains(&place.topic));
    // A plan for later may well name a broker that is down now.
    survey.brokers.values_mut().for_each(|broker| broker.is_fenced = !brokers.contains(&broker.id));
    let holders = survey.partitions.values().flat_map(|partition| &partition.replicas);
    let others = BTreeSet::from_iter(holders.copied().filter(|id| !brokers.contains(id)));
    let mut layout = Layout::of(&survey);
    layout.evacuate(&Vec::from_iter(others))?;
    layout.balance();
    let mut all =
        BTreeMap::from_iter(survey.partitions.keys().filter_map(|place| Some((place.clone(), survey.target(place)?))));
    note(format_args!("To go back, execute this:\n{}", serde_json::to_string(&PlanFile::new(all.iter()))?));
    all.extend(layout.into_plan().into_iter().map(|each| (each.place, each.to)));
    print_json(&PlanFile::new(all.iter()))
}

async fn verify(connect: &Connect, client: &Client, survey: &Survey, plan: &Path) -> Result<()> {
    let plan = files::read_plan(plan, survey)?;
    let state = |each: &Move| match is_complete(each, survey) {
        true => "complete",
        false if survey.is_moving(&each.place) => "moving",
        false => "elsewhere",
    };
    let states = Vec::from_iter(
        plan.iter()
            .map(|each| json!({ "topic": each.place.topic, "partition": each.place.partition, "state": state(each) })),
    );
    let rows = plan.iter().map(|each| [each.place.to_string(), list(&each.to), state(each).to_owned()]);
    throttle::lift_if_idle(client).await?;
    connect.show(&states, table(["PARTITION", "TO", "STATE"], rows))?;
    ensure!(plan.iter().all(|each| is_complete(each, survey)), Negative);
    Ok(())
}

async fn cancel(
    connect: &Connect,
    client: &Client,
    survey: &Survey,
    plan: Option<&Path>,
    consent: Consent,
) -> Result<()> {
    let mut chosen = plan.map_or_else(|| Ok(Move::all_under_way(survey)), |plan| files::read_plan(plan, survey))?;
    chosen.retain(|each| survey.is_moving(&each.place));
    if !chosen.is_empty() {
        consent.require(&format!("Cancel {}, and drop what has been copied?", counted(chosen.len(), "move")))?;
    }
    for Relocation { place, broker, .. } in
        survey.relocations.iter().filter(|found| chosen.iter().any(|each| each.place == found.place))
    {
        if let Some(current) = survey.directory_of(place, *broker) {
            client.relocate(*broker, place, current).await?;
        }
    }
    let refused = client.reassign(&Vec::from_iter(chosen.iter().map(|each| (each.place.clone(), None)))).await?;
    if let Some((place, error)) = refused.iter().find(|(_, error)| error.code() != ErrorCode::NoReassignmentInProgress)
    {
        bail!("the move of {place} cannot be cancelled: {error}");
    }
    throttle::lift_if_idle(client).await?;
    let count = chosen.len();
    connect.show(&json!({ "cancelled": count }), format!("Cancelled {}.", counted(count, "move")))
}

fn is_complete(each: &Move, survey: &Survey) -> bool {
    each.from == each.to && each.directories.is_empty() && !survey.is_moving(&each.place)
}

fn require_brokers(survey: &Survey, ids: &[NodeId]) -> Result<()> {
    ids.iter().find(|id| !survey.brokers.contains_key(id)).map_or(Ok(()), |id| bail!("there is no broker {id}"))
}
