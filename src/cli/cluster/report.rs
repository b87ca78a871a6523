//! What `floodmark cluster` prints when the cluster is ready, and when a node exits.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Result, anyhow};
use serde_json::json;

use super::LocalCluster;
use super::node::ChildNode;
use crate::cli::output::{print, print_or_fail_if_closed, print_stderr};

/// Prints the reports. Text goes to standard error if a program reads standard output: with `--json`, or when it is
/// the output of the user's command.
pub struct Reporter {
    pub is_json: bool,
    pub has_command: bool,
}

impl Reporter {
    pub fn report_ready(&self, cluster: &LocalCluster) -> Result<()> {
        let nodes = cluster.nodes.iter().zip(&cluster.ports.clients);
        if self.is_json {
            let nodes = nodes.map(|(node, address)| {
                json!({
                    "id": node.id,
                    "pid": node.pid(),
                    "address": address.to_string(),
                    "console_url": node.console_url,
                    "log": node.log_path,
                })
            });
            let ready = json!({
                "bootstrap_servers": cluster.bootstrap_servers(),
                "data_dir": cluster.directory.path(),
                "nodes": Vec::from_iter(nodes),
            });
            // Without this line nobody can find the cluster, so even a closed pipe is a failure.
            return print_or_fail_if_closed(ready).map_err(|error| anyhow!("cannot print the cluster's JSON: {error}"));
        }

        let mut lines = vec![format!("bootstrap.servers={}", cluster.bootstrap_servers())];
        for (node, address) in nodes {
            let pid = node.pid().unwrap_or_default();
            let console = node.console_url.as_ref().map(|url| format!("  console {url}")).unwrap_or_default();
            lines.push(format!("node {}  pid {pid}  {address}{console}  log {}", node.id, node.log_path.display()));
        }
        let how_it_stops = if self.has_command { "It stops when the command ends." } else { "Ctrl-C stops it." };
        lines.push(format!("The cluster is ready. {how_it_stops}"));
        self.print_text(&lines.join("\n"))
    }

    pub fn report_exit(&self, node: &ChildNode, status: ExitStatus) -> Result<()> {
        // A node aborts after it has logged a panic or a fatal error.
        let has_logged_why = status.code().is_some_and(|code| code != 0) || status.signal() == Some(libc::SIGABRT);
        let reason = if has_logged_why { format!(": {}", node.exit_reason()) } else { String::new() };
        self.print_text(&format!(
            "node {} is down ({status}){reason}. To bring it back:\n  {}",
            node.id,
            node.shell_command()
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
