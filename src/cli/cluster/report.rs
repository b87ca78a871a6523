//! What `floodmark cluster` prints when the cluster is ready, when a node exits, and after a run under chaos.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use floodmark_testing::{NodeExit, ProducerRisk, Supervisor, TimelineEntry};
use serde_json::json;

use crate::cli::output::{format_table, print, print_or_fail_if_closed, print_stderr};

/// Prints the reports. Text goes to standard error if a program reads standard output: with `--json`, or when it is
/// the output of the user's command.
pub struct Reporter {
    pub is_json: bool,
    pub has_command: bool,
}

impl Reporter {
    pub fn report_ready(&self, Supervisor { cluster, control, .. }: &Supervisor) -> Result<()> {
        if self.is_json {
            let nodes = cluster.nodes().iter().map(|node| {
                json!({
                    "id": node.id,
                    "pid": node.pid(),
                    "address": node.address.to_string(),
                    "console_url": node.console_url,
                    "log": node.log_path,
                })
            });
            let ready = json!({
                "bootstrap_servers": cluster.bootstrap_servers(),
                "data_dir": cluster.data_dir(),
                "chaos_url": control.url,
                "chaos_token": control.token,
                "nodes": Vec::from_iter(nodes),
            });
            // Without this line nobody can find the cluster, so even a closed pipe is a failure.
            return print_or_fail_if_closed(ready).map_err(|error| anyhow!("cannot print the cluster's JSON: {error}"));
        }

        let mut lines = vec![format!("bootstrap.servers={}", cluster.bootstrap_servers())];
        for node in cluster.nodes() {
            let address = &node.address;
            let pid = node.pid().unwrap_or_default();
            let console = node.console_url.as_ref().map(|url| format!("  console {url}")).unwrap_or_default();
            lines.push(format!("node {}  pid {pid}  {address}{console}  log {}", node.id, node.log_path.display()));
        }
        // The link holds the secret, which must not end up in a log that others can read.
        if !self.has_command && io::stdout().is_terminal() {
            lines.push(format!("chaos controls {}", control.page_url()));
        }
        let how_it_stops = if self.has_command { "It stops when the command ends." } else { "Ctrl-C stops it." };
        lines.push(format!("The cluster is ready. {how_it_stops}"));
        self.print_text(&lines.join("\n"))
    }

    pub fn report_exit(&self, supervisor: &Supervisor, NodeExit { node, summary, .. }: &NodeExit) -> Result<()> {
        let serve = [std::env::current_exe()?, PathBuf::from("serve")];
        let words = serve.into_iter().chain(supervisor.cluster.serve_arguments(*node));
        let command = Vec::from_iter(words.map(|word| quote_for_shell(&word))).join(" ");
        let start =
            format!("floodmark chaos start {node} --data-dir {}", quote_for_shell(supervisor.cluster.data_dir()));
        self.print_text(&format!(
            "node {node} is down {summary}. To bring it back, run `{start}`, or this:\n  {command}"
        ))
    }

    fn print_text(&self, text: &str) -> Result<()> {
        if self.is_json || self.has_command {
            print_stderr(format_args!("{text}"));
            return Ok(());
        }
        print(text)
    }
}

fn quote_for_shell(word: &Path) -> String {
    match word.display().to_string() {
        plain if plain.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) => plain,
        other => format!("'{}'", other.replace('\'', r"'\''")),
    }
}

pub fn report_chaos(seed: u64, timeline: &[TimelineEntry], risks: &Result<Vec<ProducerRisk>>) {
    let mut lines = vec![format!("\nThe faults, which --seed {seed} repeats:")];
    lines.extend(timeline.iter().map(|entry| format!("{:7.1} s  {}", entry.at_ms as f64 / 1000.0, entry.event)));
    if timeline.is_empty() {
        lines.push("  none, because the command ended before the first".to_owned());
    }
    lines.push(match risks {
        Ok(risks) if risks.is_empty() => "\nNo write was acknowledged.".to_owned(),
        Ok(risks) => {
            let header = ["CLIENT ID", "ACKS", "IDEMPOTENT", "ACKNOWLEDGED", "TRUNCATED", "AT RISK OF"];
            format!("\nThe producers, and their records:\n{}", format_table(header, risks.iter().map(risk_row)))
        }
        Err(error) => format!("\nThe producers' records could not be checked: {error:#}"),
    });
    let unchecked: i64 = risks.iter().flatten().map(|risk| risk.unchecked_records).sum();
    if unchecked > 0 {
        lines.push(format!(
            "TRUNCATED does not cover the topics that were deleted, which had {unchecked} of the records."
        ));
    }
    print_stderr(format_args!("{}", lines.join("\n")));
}

fn risk_row(risk: &ProducerRisk) -> [String; 6] {
    let is_acks_all = risk.acks < 0;
    let at_risk_of = match (is_acks_all, risk.is_idempotent) {
        (true, true) => "-",
        (true, false) => "duplicates, reordering",
        (false, true) => "loss",
        (false, false) => "loss, duplicates, reordering",
    };
    [
        risk.client_id.escape_debug().to_string(),
        if is_acks_all { "all".to_owned() } else { risk.acks.to_string() },
        if risk.is_idempotent { "yes" } else { "no" }.to_owned(),
        risk.acknowledged_records.to_string(),
        risk.truncated_records.to_string(),
        at_risk_of.to_owned(),
    ]
}
