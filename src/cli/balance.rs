//! `floodmark balance`.

use anyhow::{Result, bail};
use clap::Args;
use floodmark_client::ElectionType;

use super::connect::ConnectionArgs;
use super::reassignment::{ReassignmentArgs, ReplicaLayout};
use super::snapshot::ClusterSnapshot;

/// Even out replicas, bytes and leaders over the brokers, with few moves and each partition on as many racks as possible.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark balance --dry-run\n  floodmark balance --throttle 50MB")]
pub struct BalanceCommand {
    #[command(flatten)]
    moving: ReassignmentArgs,
    #[command(flatten)]
    connect: ConnectionArgs,
}

impl BalanceCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.connect().await?;
        let survey = ClusterSnapshot::fetch(&client).await?;
        if let Some(id) = survey.brokers.keys().find(|&&id| survey.is_down(id)) {
            bail!("broker {id} is down; wait for it, or have `floodmark drain {id}` do without it");
        }
        let mut layout = ReplicaLayout::from_snapshot(&survey);
        layout.balance();
        self.moving.confirm_and_execute(&self.connect, &client, layout.into_plan_with_running(&survey)).await?;
        // Also for the partitions that have not moved.
        if !self.moving.dry_run {
            client.elect_leaders(ElectionType::Preferred, None).await?;
        }
        Ok(())
    }
}
