//! Runs a node in a child process.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use super::node::{ClusterNode, LaunchedNode, NodeExit, NodeOrder};

/// Runs `program cluster-node`, which takes the arguments of `serve`, and has `socket` as its standard input.
pub fn launch(
    node: &ClusterNode,
    program: &Path,
    arguments: &[PathBuf],
    has_own_process_group: bool,
    socket: UnixStream,
    mut orders: mpsc::UnboundedReceiver<NodeOrder>,
) -> Result<LaunchedNode> {
    let log_path = node.log_path.clone();
    let output = File::options().create(true).append(true).open(&log_path);
    let output = output.with_context(|| format!("cannot write {}", log_path.display()))?;
    let mut command = Command::new(program);
    command.arg("cluster-node").args(arguments).stdin(OwnedFd::from(socket)).stdout(output.try_clone()?).stderr(output);
    if has_own_process_group {
        command.process_group(0);
    }
    let mut process = command.spawn()?;
    let pid = process.id();
    let id = node.id;
    let exit = async move {
        let status = loop {
            tokio::select! {
                // The status is only displayed, so a failure to get it is not an error.
                status = process.wait() => break status.unwrap_or_default(),
                Some(order) = orders.recv() => send_signals(&process, order),
            }
        };
        describe_exit(id, status, &log_path)
    };
    Ok(LaunchedNode { pid, exit: Box::pin(exit) })
}

fn send_signals(process: &Child, order: NodeOrder) {
    let Some(pid) = process.id().and_then(|id| Pid::from_raw(id as i32)) else { return };
    let signals: &[Signal] = match order {
        // SIGCONT wakes a node that somebody has stopped with a signal, so that it handles the SIGTERM.
        NodeOrder::Stop => &[Signal::TERM, Signal::CONT],
        NodeOrder::Kill => &[Signal::KILL],
        NodeOrder::Continue => &[Signal::CONT],
    };
    for &signal in signals {
        // An error means that the node has already exited.
        let _ = kill_process(pid, signal);
    }
}

fn describe_exit(node: u16, status: ExitStatus, log_path: &Path) -> NodeExit {
    // A node aborts after it has logged a panic or a fatal error.
    let has_panicked = status.signal() == Some(Signal::ABORT.as_raw());
    let has_logged_why = has_panicked || status.code().is_some_and(|code| code != 0);
    let reason = last_error(log_path);
    let summary = if has_logged_why { format!("({status}): {reason}") } else { format!("({status})") };
    NodeExit { node, summary, reason, has_panicked }
}

/// Extracts the error that a node exited with from the last line of its log, which is text or JSON. Any other last line
/// is quoted, because the log of a temporary cluster is soon gone.
fn last_error(log_path: &Path) -> String {
    let log = fs::read_to_string(log_path).unwrap_or_default();
    let last_line = log.lines().last().unwrap_or_default();
    let in_json = || Some(serde_json::from_str::<serde_json::Value>(last_line).ok()?["message"].as_str()?.to_owned());
    let message = last_line.strip_prefix("error: ").map(str::to_owned).or_else(in_json);
    message.unwrap_or_else(|| format!("{} ends with {last_line:?}", log_path.display()))
}
