//! One node of `floodmark cluster`: its child process, its properties file and its log file.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result};
use floodmark_config::{NodeConfig, Properties};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use super::directory::ClusterDirectory;

/// A node that runs `floodmark serve` in a child process.
pub struct ChildNode {
    pub id: u16,
    pub console_url: Option<String>,
    pub log_path: PathBuf,
    /// The program and its arguments.
    command: Vec<PathBuf>,
    /// `None` once the process has exited.
    pub process: Option<Child>,
}

impl ChildNode {
    /// Writes the node's properties file and starts its process.
    pub fn start(
        id: u16,
        directory: &ClusterDirectory,
        properties: &Properties,
        has_own_process_group: bool,
    ) -> Result<Self> {
        let console_url = NodeConfig::new(properties)?.http.map(|http| http.url(&http.bind));
        let settings_file = directory.settings_file(id);
        write_owner_only(&settings_file, &properties.to_file_text())
            .with_context(|| format!("cannot write {}", settings_file.display()))?;
        let log_path = directory.log_file(id);
        let output = File::options()
            .create(true)
            .append(true)
            .open(&log_path)
            .with_context(|| format!("cannot write {}", log_path.display()))?;

        let program = std::env::current_exe()?;
        let command = vec![program, "serve".into(), settings_file, "--stop-with".into(), directory.lock_file()];
        let mut launcher = Command::new(&command[0]);
        launcher.args(&command[1..]).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        if has_own_process_group {
            launcher.process_group(0);
        }
        let process = launcher.spawn().with_context(|| format!("cannot start node {id}"))?;
        Ok(Self { id, console_url, log_path, command, process: Some(process) })
    }

    /// Returns `None` once the process has exited.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref()?.id()
    }

    pub fn request_stop(&self) {
        self.send(Signal::TERM);
        // This wakes a paused node, so that it handles the SIGTERM.
        self.send(Signal::CONT);
    }

    pub fn kill(&self) {
        self.send(Signal::KILL);
    }

    fn send(&self, signal: Signal) {
        if let Some(pid) = self.pid().and_then(|id| Pid::from_raw(id as i32)) {
            // An error means that the node has already exited.
            let _ = kill_process(pid, signal);
        }
    }

    /// Extracts the error that the node exited with from the last line of its log, which is text or JSON. Any other last
    /// line is quoted, because the log of a temporary cluster is soon gone.
    pub fn exit_reason(&self) -> String {
        let log = fs::read_to_string(&self.log_path).unwrap_or_default();
        let last_line = log.lines().last().unwrap_or_default();
        let in_json =
            || Some(serde_json::from_str::<serde_json::Value>(last_line).ok()?["message"].as_str()?.to_owned());
        let message = last_line.strip_prefix("error: ").map(str::to_owned).or_else(in_json);
        message.unwrap_or_else(|| format!("{} ends with {last_line:?}", self.log_path.display()))
    }

    /// The command line that starts this node again, quoted for a shell.
    pub fn shell_command(&self) -> String {
        let quote = |word: &PathBuf| match word.display().to_string() {
            plain if plain.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) => plain,
            other => format!("'{}'", other.replace('\'', r"'\''")),
        };
        self.command.iter().map(quote).collect::<Vec<_>>().join(" ")
    }
}

/// Waits until one of the running nodes exits, and returns it with its exit status.
pub async fn wait_for_next_exit(nodes: &mut [ChildNode]) -> (&ChildNode, ExitStatus) {
    let (index, status) = std::future::poll_fn(|context| {
        let mut running =
            nodes.iter_mut().enumerate().filter_map(|(index, node)| Some((index, node.process.as_mut()?)));
        let exited = running.find_map(|(index, process)| match std::pin::pin!(process.wait()).poll(context) {
            // The status is only displayed, so a failure to get it is not an error.
            std::task::Poll::Ready(status) => Some((index, status.unwrap_or_default())),
            std::task::Poll::Pending => None,
        });
        exited.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
    })
    .await;
    nodes[index].process = None;
    (&nodes[index], status)
}

/// Writes a file that only its owner can read, because settings may contain passwords.
fn write_owner_only(path: &Path, content: &str) -> std::io::Result<()> {
    let mut file = File::options().create(true).write(true).truncate(true).mode(0o600).open(path)?;
    // `mode` applies only to a file that is newly created.
    file.set_permissions(fs::Permissions::from_mode(0o600))?;
    file.write_all(content.as_bytes())
}
