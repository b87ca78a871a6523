//! `floodmark mirror`.

use crate::harness::{Process, eventually, floodmark};

/// The flags that each of its commands is given.
pub struct Mirror(pub String);

impl Mirror {
    pub fn new(from: &str, to: &str, topics: &str) -> Self {
        Self(format!("--from {from} --to {to} --topics {topics}"))
    }

    pub fn command(&self, words: &str) -> Process {
        Process::start(floodmark().arg("mirror").args(words.split(' ')).args(self.0.split(' ')))
    }

    pub fn start(&self) -> Process {
        self.command("--interval-ms 100")
    }

    /// Runs a command for as long as its answer is no, and returns what it has printed last.
    pub fn until(&self, words: &str) -> String {
        eventually(&format!("`mirror {words}` says yes"), || {
            let mut command = self.command(words);
            (command.wait().code() != Some(3)).then(|| command.output())
        })
    }
}
