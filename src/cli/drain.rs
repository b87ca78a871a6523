//! `floodmark drain`.

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::Client;
use floodmark_wire::NodeId;

use super::connect::ConnectionArgs;
use super::reassignment::{self, PartitionMove, ReassignmentArgs, ReplicaLayout};
use super::snapshot::ClusterSnapshot;
use super::{parse_node_id, print_stderr};

/// Move every replica off a broker, alive or not, and unregister it.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark drain 4 --throttle 50MB")]
pub struct DrainCommand {
    /// The broker's id
    #[arg(value_parser = parse_node_id)]
    node: NodeId,
    #[command(flatten)]
    moving: ReassignmentArgs,
    #[command(flatten)]
    connect: ConnectionArgs,
}

impl DrainCommand {
    pub async fn run(self) -> Result<()> {
        let (Self { node, moving, connect }, client) = (&self, self.connect.connect().await?);
        let survey = ClusterSnapshot::fetch(&client).await?;
        let is_registered = survey.brokers.contains_key(node);
        let mut plan = self.plan_moves(&survey)?;
        ensure!(is_registered || !plan.is_empty(), "there is no broker {node}");
        reassignment::print_plan(connect, &plan)?;
        for PartitionMove { topic_partition: place, .. } in
            plan.iter().filter(|each| survey.is_leaderless(&each.topic_partition))
        {
            print_stderr(format_args!(
                "{place} has no leader, so it cannot move until a replica with its records is back."
            ));
        }
        if moving.dry_run {
            return moving.print_outcome(connect, &plan, "");
        }
        moving.confirmation.require(&format!("Move these, and unregister broker {node}?"))?;
        self.move_until_empty(&client, &mut plan, 0).await?;
        if is_registered {
            client.unregister_broker(*node).await?;
            // Until then a new topic could still be placed on it.
            let (done, late) = (plan.len(), self.plan_moves(&ClusterSnapshot::fetch(&client).await?)?);
            plan.extend(late);
            self.move_until_empty(&client, &mut plan, done).await?;
        }
        let is_voter =
            client.backoff().retry(|| client.describe_quorum()).await?.voters.iter().any(|voter| voter.node == *node);
        let next = if is_voter {
            format!("It still has a vote, which `floodmark quorum remove {node}` takes.")
        } else {
            "It can be stopped.".to_owned()
        };
        moving.print_outcome(connect, &plan, &format!("Broker {node} is empty and unregistered. {next}"))
    }

    /// Carries out `plan` from the move at `done` on, and whatever else has come to the broker meanwhile.
    async fn move_until_empty(&self, client: &Client, plan: &mut Vec<PartitionMove>, mut done: usize) -> Result<()> {
        while done < plan.len() {
            self.moving.execute_and_wait(client, &plan[done..]).await?;
            done = plan.len();
            plan.extend(self.plan_moves(&ClusterSnapshot::fetch(client).await?)?);
        }
        Ok(())
    }

    /// It includes the moves off this broker that are under way already, so that a second run picks up after the first.
    fn plan_moves(&self, survey: &ClusterSnapshot) -> Result<Vec<PartitionMove>> {
        let mut layout = ReplicaLayout::from_snapshot(survey);
        layout.shrink_internal_topics(self.node);
        layout.evacuate(&[self.node])?;
        let mut plan = layout.into_plan();
        let leaving = survey.reassignments.values().filter(|each| each.removing_replicas.contains(&self.node));
        plan.extend(leaving.filter_map(|each| PartitionMove::current(&each.topic_partition, survey)));
        Ok(plan)
    }
}
