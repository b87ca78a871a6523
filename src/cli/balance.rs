//! `floodmark balance`: plans and carries out the moves that even out the brokers' load.

use anyhow::{Result, bail};
use clap::Args;
use floodmark_client::ElectionType;

use super::connect::ConnectionArgs;
use super::reassignment::{ReassignmentArgs, ReplicaLayout};
use super::snapshot::ClusterSnapshot;

/// Even out replicas, bytes and leaders across the brokers, with few moves and each partition on as many racks as
/// possible.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark balance --dry-run\n  floodmark balance --throttle 50MB")]
pub struct BalanceCommand {
    #[command(flatten)]
    reassignment_args: ReassignmentArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl BalanceCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        let snapshot = ClusterSnapshot::fetch(&client).await?;
        if let Some(id) = snapshot.brokers.keys().find(|&&id| snapshot.is_down(id)) {
            bail!("broker {id} is down; wait for it to return, or remove it with `floodmark drain {id}`");
        }
        let mut layout = ReplicaLayout::from_snapshot(&snapshot);
        layout.balance();
        self.reassignment_args
            .confirm_and_execute(&self.connection, &client, layout.into_plan_with_running(&snapshot))
            .await?;
        // Elect the preferred leaders of the partitions that did not move, too.
        if !self.reassignment_args.dry_run {
            client.elect_leaders(ElectionType::Preferred, None).await?;
        }
        Ok(())
    }
}
