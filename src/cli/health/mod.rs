//! `floodmark health`: reports what is wrong with a cluster, or whether one node can safely be restarted.

mod checks;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use floodmark_client::{Client, ClientError};
use floodmark_host::os;
use floodmark_inspection::HealthProblem;
use floodmark_wire::{NodeId, printable};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use checks::{HealthReport, check_health};

use super::connect::ConnectionArgs;
use super::operator_query::fetch_releases;
use super::output::format_list;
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
        let client;
        let report = if self.wait {
            client = Client::new(os::current(), self.connection.client_options()?);
            self.wait_until_no_problems(&client).await?
        } else {
            client = self.connection.connect().await?;
            check_health(&client, self.restart).await?
        };
        let releases = if self.restart.is_none() { fetch_releases(&client).await } else { BTreeMap::new() };
        self.print(&report, &releases)?;
        ensure!(report.problems.is_empty(), NegativeAnswer);
        Ok(())
    }

    /// Returns the first report without problems, or the last report if the time runs out.
    async fn wait_until_no_problems(&self, client: &Client) -> Result<HealthReport> {
        let check = async || {
            // This request is not retried, so a cluster that is down does not use up the time without naming the cause.
            client.fetch_metadata(Some(&[]), false).await?;
            check_health(client, self.restart).await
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

    fn print(
        &self,
        HealthReport { problems, summary }: &HealthReport,
        releases: &BTreeMap<NodeId, String>,
    ) -> Result<()> {
        let mut text = match (self.restart, problems.is_empty()) {
            (Some(node), true) => format!("Node {node} is safe to restart."),
            (Some(node), false) => format!("Node {node} is not safe to restart:"),
            (None, true) => format!("Healthy: {summary}."),
            (None, false) => "Not healthy:".to_owned(),
        };
        for problem in problems {
            text += &format!("\n- {}", problem.message);
        }
        for line in describe_releases(releases) {
            text += &format!("\n{line}");
        }
        let answer_key = if self.restart.is_some() { "safe_to_restart" } else { "healthy" };
        let problems = Vec::from_iter(problems.iter().map(problem_to_json));
        let mut value = json!({ answer_key: problems.is_empty(), "problems": problems });
        if self.restart.is_none() {
            value["versions"] = json!(releases);
        }
        self.connection.print_result(&value, text)
    }
}

/// One sentence for each version that some node runs.
fn describe_releases(releases: &BTreeMap<NodeId, String>) -> impl Iterator<Item = String> {
    let mut nodes_by_release = BTreeMap::<_, Vec<_>>::new();
    for (node, release) in releases {
        nodes_by_release.entry(printable(release)).or_default().push(node);
    }
    nodes_by_release.into_iter().map(|(release, nodes)| match nodes[..] {
        [node] => format!("Node {node} runs Floodmark {release}."),
        _ => format!("Nodes {} run Floodmark {release}.", format_list(nodes)),
    })
}

fn problem_to_json(HealthProblem { kind, message, node, partitions }: &HealthProblem) -> Value {
    let mut value = json!({ "kind": kind, "message": message });
    if let Some(node) = node {
        value["node"] = json!(node);
    }
    if !partitions.is_empty() {
        value["partitions"] =
            partitions.iter().map(|(topic, index)| json!({ "topic": topic, "partition": index })).collect();
    }
    value
}

/// Whether a check may succeed later. One that has failed on a wrong password, for example, will not.
fn is_retriable(error: &anyhow::Error) -> bool {
    error.downcast_ref::<ClientError>().is_some_and(ClientError::is_retriable)
}
