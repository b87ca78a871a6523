//! `floodmark health`: reports what is wrong with a cluster, or whether one node can safely be restarted.

mod checks;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use floodmark_client::{Client, ClientError};
use floodmark_host::os;
use floodmark_wire::NodeId;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use checks::{HealthReport, check_health};

use super::connect::ConnectionArgs;
use super::{NegativeAnswer, parse_node_id};

/// The pause between two checks of `--wait` starts at the first of these, and doubles up to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Report what is wrong with a cluster, or whether a node can be restarted. Exits with 0 if healthy or safe, and 3 if
/// not.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark health\n  floodmark health --wait\n  \
    floodmark health --restart 2 && systemctl restart floodmark")]
pub struct HealthCommand {
    /// Check only whether writes and the quorum would keep working without this node
    #[arg(long, value_name = "NODE", value_parser = parse_node_id)]
    restart: Option<NodeId>,
    /// Check again and again until the answer is yes, even if the cluster cannot be reached yet
    #[arg(long)]
    wait: bool,
    /// How long --wait goes on, before it prints the last answer
    #[arg(long, value_name = "MS", default_value_t = 60_000, requires = "wait")]
    timeout_ms: u32,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl HealthCommand {
    pub async fn run(self) -> Result<()> {
        let report = if self.wait {
            self.wait_until_no_problems().await?
        } else {
            check_health(&self.connection.connect().await?, self.restart).await?
        };
        self.print(&report)?;
        ensure!(report.problems.is_empty(), NegativeAnswer);
        Ok(())
    }

    /// Returns the first report without problems, or the last report if the time runs out.
    async fn wait_until_no_problems(&self) -> Result<HealthReport> {
        let client = Client::new(os::current(), self.connection.client_options()?);
        let check = async || {
            // This request is not retried, so a cluster that is down does not use up the time without naming the cause.
            client.fetch_metadata(Some(&[]), false).await?;
            check_health(&client, self.restart).await
        };
        let deadline = Instant::now() + Duration::from_millis(self.timeout_ms.into());
        let mut last_outcome = Err(anyhow!("no check of the cluster has finished"));
        let mut pause = FIRST_PAUSE;
        let keep_checking = async {
            loop {
                match check().await {
                    Ok(report) if report.problems.is_empty() => return Ok(report),
                    Err(error) if !is_retriable(&error) => return Err(error),
                    outcome => last_outcome = outcome,
                }
                sleep(pause).await;
                pause = (2 * pause).min(LONGEST_PAUSE);
            }
        };
        match timeout_at(deadline, keep_checking).await {
            Ok(outcome) => outcome,
            Err(_) => last_outcome.with_context(|| format!("gave up after {} ms", self.timeout_ms)),
        }
    }

    fn print(&self, HealthReport { problems, summary }: &HealthReport) -> Result<()> {
        let mut text = match (self.restart, problems.is_empty()) {
            (Some(node), true) => format!("Node {node} is safe to restart."),
            (Some(node), false) => format!("Node {node} is not safe to restart:"),
            (None, true) => format!("Healthy: {summary}."),
            (None, false) => "Not healthy:".to_owned(),
        };
        for problem in problems {
            text += &format!("\n- {}", problem.message);
        }
        let answer_key = if self.restart.is_some() { "safe_to_restart" } else { "healthy" };
        self.connection.print_result(&json!({ answer_key: problems.is_empty(), "problems": problems }), text)
    }
}

/// Whether a check may succeed later. One that has failed on a wrong password, for example, will not.
fn is_retriable(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ClientError>().is_some_and(ClientError::is_retriable)
}
