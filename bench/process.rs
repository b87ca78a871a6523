//! Child processes.

use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// It is killed when this is dropped.
pub struct ChildProcess(Child);

impl ChildProcess {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?))
    }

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
        // The id of a process that has ended may be another's by now.
        ensure!(!self.has_ended()?, "process {} has ended", self.id());
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
