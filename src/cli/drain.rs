//! `floodmark drain`.

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::Client;
use floodmark_wire::NodeId;

use super::connect::Connect;
use super::moves::{self, Layout, Move, Moving};
use super::survey::Survey;
use super::{note, parse_node};

/// Move every replica off a broker, alive or not, and unregister it.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark drain 4 --throttle 50MB")]
pub struct Drain {
    /// The broker's id
    #[arg(value_parser = parse_node)]
    node: NodeId,
    #[command(flatten)]
    moving: Moving,
    #[command(flatten)]
    connect: Connect,
}

impl Drain {
    pub async fn run(self) -> Result<()> {
        let (Self { node, moving, connect }, client) = (&self, self.connect.client().await?);
        let survey = Survey::take(&client).await?;
        let is_registered = survey.brokers.contains_key(node);
        let mut plan = self.plan(&survey)?;
        ensure!(is_registered || !plan.is_empty(), "there is no broker {node}");
        moves::show(connect, &plan)?;
        for Move { place, .. } in plan.iter().filter(|each| survey.is_leaderless(&each.place)) {
            note(format_args!("{place} has no leader, so it cannot move until a replica with its records is back."));
        }
        if moving.dry_run {
            return moving.report(connect, &plan, "");
        }
        moving.consent.require(&format!("Move these, and unregister broker {node}?"))?;
        self.empty(&client, &mut plan, 0).await?;
        if is_registered {
            client.unregister(*node).await?;
            // Until then a new topic could still be placed on it.
            let (done, late) = (plan.len(), self.plan(&Survey::take(&client).await?)?);
            plan.extend(late);
            self.empty(&client, &mut plan, done).await?;
        }
        let is_voter =
            client.backoff().retry(|| client.describe_quorum()).await?.voters.iter().any(|voter| voter.node == *node);
        let next = if is_voter {
            format!("It still has a vote, which `floodmark quorum remove {node}` takes.")
        } else {
            "It can be stopped.".to_owned()
        };
        moving.report(connect, &plan, &format!("Broker {node} is empty and unregistered. {next}"))
    }

    /// Carries out `plan` from the move at `done` on, and whatever else has come to the broker meanwhile.
    async fn empty(&self, client: &Client, plan: &mut Vec<Move>, mut done: usize) -> Result<()> {
        while done < plan.len() {
            self.moving.carry_out(client, &plan[done..]).await?;
            done = plan.len();
            plan.extend(self.plan(&Survey::take(client).await?)?);
        }
        Ok(())
    }

    /// It includes the moves off this broker that are under way already, so that a second run picks up after the first.
    fn plan(&self, survey: &Survey) -> Result<Vec<Move>> {
        let mut layout = Layout::of(survey);
        layout.shrink_internal_topics(self.node);
        layout.evacuate(&[self.node])?;
        let mut plan = layout.into_plan();
        let leaving = survey.moving.values().filter(|each| each.removing.contains(&self.node));
        plan.extend(leaving.filter_map(|each| Move::under_way(&each.place, survey)));
        Ok(plan)
    }
}
