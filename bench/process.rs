//! A child process that is killed when it is dropped.

use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// A running child process. Dropping this kills the process.
pub struct ChildProcess(Child);

impl ChildProcess {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?))
    }

    /// Starts `command`, and also returns pipes to its standard input and from its standard output.
    pub fn start_with_pipes(command: &mut Command) -> Result<(Self, ChildStdin, ChildStdout)> {
        let mut process = Self::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (input, output) = process.0.stdin.take().zip(process.0.stdout.take()).context("a pipe is missing")?;
        Ok((process, input, output))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.0.try_wait()?.is_some())
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once a process has exited, its id may belong to an unrelated process.
        ensure!(!self.has_ended()?, "process {} has ended", self.id());
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // Errors are ignored: the process may have exited already, and a destructor cannot report them.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
