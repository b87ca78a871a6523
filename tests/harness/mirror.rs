//! Runs `floodmark mirror` and its subcommands.

use crate::harness::{Process, eventually, floodmark};

/// The flags that every `floodmark mirror` command of one test gets: the source, the target and the topics.
pub struct Mirror(pub String);

impl Mirror {
    pub fn new(from: &str, to: &str, topics: &str) -> Self {
        Self(format!("--from {from} --to {to} --topics {topics}"))
    }

    pub fn command(&self, arguments: &str) -> Process {
        Process::start(floodmark().arg("mirror").args(arguments.split(' ')).args(self.0.split(' ')))
    }

    /// Starts the long-running process that copies the topics.
    pub fn start(&self) -> Process {
        self.command("--interval-ms 100")
    }

    /// Reruns a subcommand for as long as it exits with status 3, which means "not yet". Requires the last run to
    /// succeed, and returns its output.
    pub fn retry_until_ready(&self, arguments: &str) -> String {
        eventually(&format!("`mirror {arguments}` succeeds"), || {
            let mut command = self.command(arguments);
            (command.wait().code() != Some(3)).then(|| command.output())
        })
    }
}
