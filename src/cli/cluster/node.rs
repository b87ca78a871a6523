//! One child process, and its files.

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

pub struct ChildNode {
    pub id: u16,
    pub address: Address,
    pub console_url: Option<String>,
    pub log_path: PathBuf,
    /// The program and its arguments.
    command: Vec<PathBuf>,
    pub process: Option<Child>,
}

impl ChildNode {
    pub fn start(id: u16, address: Address, directory: &Path, properties: &Properties) -> Result<Self> {
        let (file, log) = (settings_file(directory, id), directory.join(format!("node-{id}.log")));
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
            // A node that has already gone needs no asking, and a paused one must wake up to hear.
            let _ = kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT));
        }
    }

    pub fn exit_reason(&self) -> String {
        let log = fs::read_to_string(&self.log_path).unwrap_or_default();
        let last = log.lines().last().unwrap_or_default();
        let in_json = || Some(serde_json::from_str::<serde_json::Value>(last).ok()?["message"].as_str()?.to_owned());
        let words = last.strip_prefix("error: ").map(str::to_owned).or_else(in_json);
        words.unwrap_or_else(|| format!("see {}", self.log_path.display()))
    }

    pub fn shell_command(&self) -> String {
        let quote = |word: &PathBuf| match word.display().to_string() {
            plain if plain.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) => plain,
            other => format!("'{}'", other.replace('\'', r"'\''")),
        };
        self.command.iter().map(quote).collect::<Vec<_>>().join(" ")
    }
}

pub async fn wait_for_next_exit(nodes: &mut [ChildNode]) -> (&ChildNode, ExitStatus) {
    let (index, status) = std::future::poll_fn(|context| {
        let mut running =
            nodes.iter_mut().enumerate().filter_map(|(index, node)| Some((index, node.process.as_mut()?)));
        let exited = running.find_map(|(index, process)| match std::pin::pin!(process.wait()).poll(context) {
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

/// Settings may hold passwords.
fn write_owner_only(path: &Path, content: &str) -> std::io::Result<()> {
    let mut file = File::options().create(true).write(true).truncate(true).mode(0o600).open(path)?;
    file.set_permissions(fs::Permissions::from_mode(0o600))?;
    file.write_all(content.as_bytes())
}
