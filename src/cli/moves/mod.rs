//! What every command that moves replicas does: show the plan, ask, begin it, and follow it to its end.

mod evenness;
mod layout;
mod progress;
#[cfg(test)]
mod tests;
pub mod throttle;

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use clap::Args;
use floodmark_client::{Client, Election, Place, Reassignment};
use floodmark_wire::NodeId;
pub use layout::Layout;
pub use progress::follow;
use serde::Serialize;
use serde_json::json;

use super::connect::Connect;
use super::output::{counted, list, parse_size, size, table};
use super::survey::Survey;
use super::{Consent, note};

#[derive(Clone, Debug, Serialize)]
pub struct Move {
    #[serde(flatten)]
    pub place: Place,
    pub from: Vec<NodeId>,
    pub to: Vec<NodeId>,
    /// The size of one replica.
    pub bytes: u64,
    /// The directory that some of its brokers are to keep it in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub directories: Vec<(NodeId, String)>,
}

#[derive(Args)]
pub struct Moving {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// The most that each broker sends or fetches for it in a second, such as 50MB
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    throttle: Option<u64>,
    #[command(flatten)]
    pub consent: Consent,
}

impl Move {
    /// What is happening to a partition now, which may be nothing.
    pub fn under_way(place: &Place, survey: &Survey) -> Option<Self> {
        let to = survey.target(place)?;
        let original =
            |each: &Reassignment| each.replicas.iter().copied().filter(|id| !each.adding.contains(id)).collect();
        let relocations = survey.relocations.iter().filter(|each| each.place == *place);
        Some(Self {
            place: place.clone(),
            from: survey.moving.get(place).map_or_else(|| to.clone(), original),
            to,
            bytes: survey.size(place),
            directories: relocations.map(|each| (each.broker, each.directory.clone())).collect(),
        })
    }

    pub fn all_under_way(survey: &Survey) -> Vec<Self> {
        let places = BTreeSet::from_iter(survey.moving.keys().chain(survey.relocations.iter().map(|each| &each.place)));
        places.into_iter().filter_map(|place| Self::under_way(place, survey)).collect()
    }

    pub fn added(&self) -> impl Iterator<Item = NodeId> {
        self.to.iter().copied().filter(|id| !self.from.contains(id))
    }

    pub fn bytes_to_copy(&self) -> u64 {
        let relocated = self.directories.iter().filter(|(broker, _)| self.from.contains(broker));
        self.bytes * (self.added().count() + relocated.count()) as u64
    }
}

impl Moving {
    pub fn require_unused(&self, flag: &str) -> Result<()> {
        ensure!(!self.dry_run && self.throttle.is_none(), "--dry-run and --throttle apply only to {flag}");
        Ok(())
    }

    pub async fn run(&self, connect: &Connect, client: &Client, plan: Vec<Move>) -> Result<()> {
        show(connect, &plan)?;
        if !self.dry_run && !plan.is_empty() {
            self.consent.require("Go ahead?")?;
            self.carry_out(client, &plan).await?;
        } else if !self.dry_run {
            // An interrupted run may have left its throttle on moves that have ended since.
            throttle::lift_if_idle(client).await?;
        }
        self.report(connect, &plan, if plan.is_empty() { "" } else { "Every move has finished." })
    }

    pub async fn carry_out(&self, client: &Client, plan: &[Move]) -> Result<()> {
        self.begin(client, plan).await?;
        note(format_args!("The moves go on if this is interrupted; `floodmark reassign wait` follows them again."));
        follow(client, plan).await?;
        throttle::lift_if_idle(client).await?;
        let moved = Vec::from_iter(plan.iter().map(|each| (&*each.place.topic, each.place.partition)));
        // A first replica that is not in sync gets its partition later, by itself.
        for some in moved.chunks(5000) {
            client.backoff().retry(|| client.elect_leaders(Election::Preferred, Some(some))).await?;
        }
        Ok(())
    }

    pub async fn begin(&self, client: &Client, plan: &[Move]) -> Result<()> {
        if let Some(rate) = self.throttle {
            throttle::set(client, &BTreeSet::from_iter(plan.iter().map(|each| &*each.place.topic)), rate).await?;
        }
        let outcome = Self::submit(client, plan).await;
        if outcome.is_err() {
            throttle::lift_if_idle(client).await?;
        }
        outcome
    }

    async fn submit(client: &Client, plan: &[Move]) -> Result<()> {
        for each in plan {
            for (broker, path) in &each.directories {
                client.relocate(*broker, &each.place, path).await?;
            }
        }
        let refused = client
            .reassign(&Vec::from_iter(plan.iter().map(|each| (each.place.clone(), Some(each.to.clone())))))
            .await?;
        match refused.first() {
            Some((place, error)) => {
                bail!("{} of {} moves were refused, and the rest go on; {place}: {error}", refused.len(), plan.len())
            }
            None => Ok(()),
        }
    }

    /// `outcome` is for people, and is left out of a dry run.
    pub fn report(&self, connect: &Connect, plan: &[Move], outcome: &str) -> Result<()> {
        let bytes: u64 = plan.iter().map(Move::bytes_to_copy).sum();
        if connect.json || !self.dry_run && !outcome.is_empty() {
            connect.show(&json!({ "moves": plan, "bytes_to_copy": bytes, "executed": !self.dry_run }), outcome)?;
        }
        Ok(())
    }
}

pub fn show(connect: &Connect, plan: &[Move]) -> Result<()> {
    connect.preview(&render(plan))
}

pub fn render(plan: &[Move]) -> String {
    let row = |each: &Move| {
        let directory =
            |id: &NodeId| each.directories.iter().find(|(broker, _)| broker == id).map(|(_, path)| path.escape_debug());
        let to = each.to.iter().map(|id| directory(id).map_or_else(|| id.to_string(), |path| format!("{id}:{path}")));
        [each.place.to_string(), list(&each.from), list(to), size(each.bytes_to_copy())]
    };
    let (copies, bytes) = (plan.iter().flat_map(Move::added).count(), plan.iter().map(Move::bytes_to_copy).sum());
    match plan {
        [] => "Nothing needs to move.".to_owned(),
        _ => format!(
            "{}\n{} to change, with {} and {} to copy.",
            table(["PARTITION", "FROM", "TO", "TO COPY"], plan.iter().map(row)),
            counted(plan.len(), "partition"),
            counted(copies, "new replica"),
            size(bytes)
        ),
    }
}
