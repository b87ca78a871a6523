//! The command that `floodmark cluster -- COMMAND` runs: its environment, its signals and its exit code.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;

use anyhow::{Context, Result};
use floodmark_testing::Supervisor;
use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::cli::connect::BOOTSTRAP_SERVERS_VARIABLE;
use crate::cli::signals::is_hangup_ignored;
use crate::cli::{chaos, print_stderr};

// The exit codes are those of a shell.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// The number of the signal that ended the command is added to this.
const ENDED_BY_SIGNAL: i32 = 128;

/// The user's command has failed. This process exits with the given code, and prints no error of its own.
#[derive(Debug, thiserror::Error)]
#[error("the command exited with code {0}")]
pub struct CommandExit(pub u8);

/// A running command, which shares this process's input, output and process group.
pub struct UserCommand {
    process: Child,
    signals: mpsc::Receiver<CaughtSignal>,
}

/// A signal that would have ended this process.
struct CaughtSignal {
    signal: Signal,
    /// Whether it comes from Ctrl-C or Ctrl-\, which the terminal sends to this whole process group.
    is_from_keyboard: bool,
}

impl UserCommand {
    pub fn start(program: &OsStr, arguments: &[OsString], supervisor: &Supervisor) -> Result<Self> {
        let bootstrap_servers = &supervisor.cluster.bootstrap_servers();
        let signals = listen_for_signals().context("cannot listen for signals")?;
        let started = Command::new(program)
            .args(arguments)
            .env("KAFKA_BOOTSTRAP_SERVERS", bootstrap_servers)
            .env(BOOTSTRAP_SERVERS_VARIABLE, bootstrap_servers)
            .env(chaos::URL_VARIABLE, &supervisor.control.url)
            .env(chaos::TOKEN_VARIABLE, &supervisor.control.token)
            .spawn();
        match started {
            Ok(process) => Ok(Self { process, signals }),
            Err(error) => {
                print_stderr(format_args!("error: cannot run {program:?}: {error}"));
                let code = if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE };
                Err(CommandExit(code).into())
            }
        }
    }

    /// Waits until the command ends, and fails with [`CommandExit`] unless it has succeeded. A signal that asks this
    /// process to stop goes to the command, which decides when to end.
    pub async fn wait(mut self) -> Result<()> {
        let status = loop {
            tokio::select! {
                status = self.process.wait() => break status.context("cannot wait for the command")?,
                Some(signal) = self.signals.recv() => self.forward(signal),
            }
        };
        if status.success() {
            return Ok(());
        }
        let code = status.code().or(status.signal().map(|signal| ENDED_BY_SIGNAL + signal));
        Err(CommandExit(code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)).into())
    }

    fn forward(&self, CaughtSignal { signal, is_from_keyboard }: CaughtSignal) {
        let Some(pid) = self.process.id().and_then(|id| Pid::from_raw(id as i32)) else { return };
        // The command has had this signal already, unless it has left the group, as `timeout` does. Many programs take
        // a second Ctrl-C as the order to skip their cleanup.
        if is_from_keyboard && getpgid(Some(pid)) == Ok(getpgrp()) {
            return;
        }
        if let Err(error) = kill_process(pid, signal) {
            print_stderr(format_args!("warning: cannot pass signal {} on to the command: {error}", signal.as_raw()));
        }
    }
}

fn listen_for_signals() -> io::Result<mpsc::Receiver<CaughtSignal>> {
    let mut caught = vec![libc::SIGTERM, libc::SIGINT, libc::SIGQUIT];
    if !is_hangup_ignored() {
        caught.push(libc::SIGHUP);
    }
    // tokio's own listener does not tell who has sent a signal.
    let mut signals = SignalsInfo::<WithOrigin>::new(caught)?;
    let (sender, receiver) = mpsc::channel(1);
    std::thread::Builder::new().name("signals".to_owned()).spawn(move || {
        for origin in &mut signals {
            let Some(signal) = Signal::from_named_raw(origin.signal) else { continue };
            let is_from_keyboard = [Signal::INT, Signal::QUIT].contains(&signal) && origin.process.is_none();
            // This fails once the command has ended. The signal is then dropped, so that the cleanup can finish.
            let _ = sender.blocking_send(CaughtSignal { signal, is_from_keyboard });
        }
    })?;
    Ok(receiver)
}
