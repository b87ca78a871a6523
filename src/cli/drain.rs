//! `floodmark drain`: moves all replicas off a broker and unregisters it.

use anyhow::{Result, ensure};
use clap::Args;
use floodmark_client::Client;
use floodmark_wire::NodeId;

use super::connect::ConnectionArgs;
use super::reassignment::{self, PartitionMove, ReassignmentArgs, ReplicaLayout};
use super::snapshot::ClusterSnapshot;
use super::{parse_node_id, print_stderr};

/// Move every replica off a broker, whether it is running or not, and unregister it.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark drain 4 --throttle 50MB")]
pub struct DrainCommand {
    /// The broker's id
    #[arg(value_parser = parse_node_id)]
    node: NodeId,
    #[command(flatten)]
    reassignment_args: ReassignmentArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl DrainCommand {
    pub async fn run(self) -> Result<()> {
        let Self { node, reassignment_args, connection } = &self;
        let client = connection.connect().await?;
        let snapshot = ClusterSnapshot::fetch(&client).await?;
        let is_registered = snapshot.brokers.contains_key(node);
        let mut plan = self.plan_moves(&snapshot)?;
        ensure!(is_registered || !plan.is_empty(), "there is no broker {node}");
        reassignment::print_plan(connection, &plan)?;
        for PartitionMove { topic_partition, .. } in
            plan.iter().filter(|planned| snapshot.is_leaderless(&planned.topic_partition))
        {
            print_stderr(format_args!(
                "{topic_partition} has no leader, so it cannot move until a replica with its records is back."
            ));
        }
        if reassignment_args.dry_run {
            return reassignment_args.print_outcome(connection, &plan, "");
        }
        reassignment_args.confirmation.require(&format!("Move these, and unregister broker {node}?"))?;
        self.move_until_empty(&client, &mut plan, 0).await?;
        if is_registered {
            client.unregister_broker(*node).await?;
            // A new topic may have been placed on the broker just before it was unregistered, so check once more.
            let executed_count = plan.len();
            plan.extend(self.plan_moves(&ClusterSnapshot::fetch(&client).await?)?);
            self.move_until_empty(&client, &mut plan, executed_count).await?;
        }
        let quorum = client.backoff().retry(|| client.describe_quorum()).await?;
        let is_voter = quorum.voters.iter().any(|voter| voter.node == *node);
        let next_step = if is_voter {
            format!("It is still a voter; remove it with `floodmark quorum remove {node}`.")
        } else {
            "It can be stopped.".to_owned()
        };
        reassignment_args.print_outcome(
            connection,
            &plan,
            &format!("Broker {node} is empty and unregistered. {next_step}"),
        )
    }

    /// Carries out the moves of `plan` after the first `executed_count`. Replicas that arrive on the broker in the
    /// meantime are added to `plan` and moved too.
    async fn move_until_empty(
        &self,
        client: &Client,
        plan: &mut Vec<PartitionMove>,
        mut executed_count: usize,
    ) -> Result<()> {
        while executed_count < plan.len() {
            self.reassignment_args.execute_and_wait(client, &plan[executed_count..]).await?;
            executed_count = plan.len();
            plan.extend(self.plan_moves(&ClusterSnapshot::fetch(client).await?)?);
        }
        Ok(())
    }

    /// Plans the moves off this broker. Includes those already in progress, so that a second run resumes an interrupted
    /// one.
    fn plan_moves(&self, snapshot: &ClusterSnapshot) -> Result<Vec<PartitionMove>> {
        let mut layout = ReplicaLayout::from_snapshot(snapshot);
        layout.shrink_internal_topics(self.node);
        layout.evacuate(&[self.node])?;
        let mut plan = layout.into_plan();
        let leaving = snapshot.reassignments.values().filter(|ongoing| ongoing.removing_replicas.contains(&self.node));
        plan.extend(leaving.filter_map(|ongoing| PartitionMove::current(&ongoing.topic_partition, snapshot)));
        Ok(plan)
    }
}
