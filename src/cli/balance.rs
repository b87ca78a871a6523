//! `floodmark balance`.

use anyhow::{Result, bail};
use clap::Args;
use floodmark_client::Election;

use super::connect::Connect;
use super::moves::{Layout, Moving};
use super::survey::Survey;

/// Even out replicas, bytes and leaders over the brokers, with few moves and each partition on as many racks as possible.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark balance --dry-run\n  floodmark balance --throttle 50MB")]
pub struct Balance {
    #[command(flatten)]
    moving: Moving,
    #[command(flatten)]
    connect: Connect,
}

impl Balance {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.client().await?;
        let survey = Survey::take(&client).await?;
        if let Some(id) = survey.brokers.keys().find(|&&id| survey.is_down(id)) {
            bail!("broker {id} is down; wait for it, or have `floodmark drain {id}` do without it");
        }
        let mut layout = Layout::of(&survey);
        layout.balance();
        self.moving.run(&self.connect, &client, layout.into_plan_with_running(&survey)).await?;
        // Also for the partitions that have not moved.
        if !self.moving.dry_run {
            client.elect_leaders(Election::Preferred, None).await?;
        }
        Ok(())
    }
}
