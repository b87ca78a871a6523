//! One node of `floodmark cluster`: its child process, its properties file and its log file.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result};
use floodmark_config::{NodeConfig, Properties};
use floodmark_host::Address;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

/// A node that runs `floodmark serve` in a child process.
pub struct ChildNode {
    pub id: u16,
    pub address: Address,
    pub console_url: Option<String>,
    pub log_path: PathBuf,
    /// The program and its arguments.
    command: Vec<PathBuf>,
    /// `None` once the process has exited.
    pub process: Option<Child>,
}

impl ChildNode {
    /// Writes the node's properties file and starts its process.
    pub fn start(id: u16, address: Address, directory: &Path, properties: &Properties) -> Result<Self> {
        let file = settings_file(directory, id);
        let log = directory.join(format!("node-{id}.log"));
        write_owner_only(&file, &properties.to_file_text())
            .with_context(|| format!("cannot write {}", file.display()))?;
        let output = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .with_context(|| format!("cannot write {}", log.display()))?;
        let command = vec![std::env::current_exe()?, "serve".into(), file, "--stop-with".into(), lock_file(directory)];
        let process = Command::new(&command[0])
            .args(&command[1..])
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .spawn();
        Ok(Self {
            id,
            address,
            console_url: NodeConfig::new(properties)?.http.map(|http| http.url(&http.bind)),
            log_path: log,
            process: Some(process.with_context(|| format!("cannot start node {id}"))?),
            command,
        })
    }

    pub fn request_stop(&self) {
        if let Some(pid) = self.process.as_ref().and_then(|process| Pid::from_raw(process.id()? as i32)) {
            // SIGCONT wakes a paused node so that it handles the SIGTERM. An error means that the node has already
            // exited.
            let _ = kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT));
        }
    }

    /// Extracts the error that the node exited with from the last line of its log, which is text or JSON. If the log is
    /// unreadable or has no such line, refers the user to the log.
    pub fn exit_reason(&self) -> String {
        let log = fs::read_to_string(&self.log_path).unwrap_or_default();
        let last_line = log.lines().last().unwrap_or_default();
        let in_json =
            || Some(serde_json::from_str::<serde_json::Value>(last_line).ok()?["message"].as_str()?.to_owned());
        let message = last_line.strip_prefix("error: ").map(str::to_owned).or_else(in_json);
        message.unwrap_or_else(|| format!("see {}", self.log_path.display()))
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

pub fn lock_file(directory: &Path) -> PathBuf {
    directory.join("cluster.lock")
}

pub fn settings_file(directory: &Path, id: u16) -> PathBuf {
    directory.join(format!("node-{id}.properties"))
}

/// Writes a file that only its owner can read, because settings may contain passwords.
fn write_owner_only(path: &Path, content: &str) -> std::io::Result<()> {
    let mut file = File::options().create(true).write(true).truncate(true).mode(0o600).open(path)?;
    // `mode` applies only to a file that is newly created.
    file.set_permissions(fs::Permissions::from_mode(0o600))?;
    file.write_all(content.as_bytes())
}
