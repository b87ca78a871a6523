//! The subcommands, a file each.

mod acls;
mod balance;
mod cluster;
mod configs;
mod connect;
mod consume;
mod coordinators;
mod drain;
mod dump;
mod elect;
mod groups;
mod health;
mod line_queue;
mod lines;
mod logging;
mod mirror;
mod moves;
mod output;
mod produce;
mod quorum;
mod quotas;
mod reassign;
mod serve;
mod settings;
mod signals;
mod survey;
mod time;
mod topics;
mod transactions;
mod users;

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use clap::{Args, CommandFactory, Parser};
use floodmark_wire::NodeId;
pub use output::{finish, is_closed_output};
use output::{note, print, print_json};

/// A Kafka-compatible clustered broker in one binary.
#[derive(Parser)]
#[command(name = "floodmark", version, after_help = "Example:\n  floodmark cluster")]
pub enum Command {
    Serve(serve::Serve),
    Cluster(cluster::Cluster),
    Topics(topics::Topics),
    Produce(produce::Produce),
    Consume(consume::Consume),
    Groups(groups::Groups),
    Transactions(transactions::Transactions),
    Configs(configs::Configs),
    Acls(acls::Acls),
    Users(users::Users),
    Quotas(quotas::Quotas),
    Health(health::Health),
    Balance(balance::Balance),
    Drain(drain::Drain),
    Reassign(reassign::Reassign),
    Elect(elect::Elect),
    Quorum(quorum::Quorum),
    Mirror(Box<mirror::MirrorCommand>),
    Dump(dump::Dump),
    /// Print a script that completes these commands in a shell.
    #[command(after_help = "Example:\n  source <(floodmark completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// The answer to a command's question is no. What it has printed says why.
#[derive(Debug, thiserror::Error)]
#[error("the answer is no")]
pub struct Negative;

impl Negative {
    pub const EXIT_CODE: u8 = 3;
}

/// A failure that is printed as it is.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Verbatim(String);

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Serve(serve) => serve.run(),
            Self::Cluster(cluster) => on_one_thread(cluster.run()),
            Self::Topics(topics) => on_one_thread(topics.run()),
            Self::Produce(produce) => on_one_thread(produce.run()),
            Self::Consume(consume) => on_one_thread(consume.run()),
            Self::Groups(groups) => on_one_thread(groups.run()),
            Self::Transactions(transactions) => on_one_thread(transactions.run()),
            Self::Configs(configs) => on_one_thread(configs.run()),
            Self::Acls(acls) => on_one_thread(acls.run()),
            Self::Users(users) => on_one_thread(users.run()),
            Self::Quotas(quotas) => on_one_thread(quotas.run()),
            Self::Health(health) => on_one_thread(health.run()),
            Self::Balance(balance) => on_one_thread(balance.run()),
            Self::Drain(drain) => on_one_thread(drain.run()),
            Self::Reassign(reassign) => on_one_thread(reassign.run()),
            Self::Elect(elect) => on_one_thread(elect.run()),
            Self::Quorum(quorum) => on_one_thread(quorum.run()),
            Self::Mirror(mirror) => on_one_thread(mirror.run()),
            Self::Dump(dump) => dump.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "floodmark", &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
        }
    }
}

fn on_one_thread(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let result = runtime.block_on(command);
    // Not waiting for a read of standard input that may never end.
    runtime.shutdown_background();
    result
}

#[derive(Args, Clone, Copy)]
pub struct Consent {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    fn require(self, question: &str) -> Result<()> {
        if !self.yes {
            ensure!(io::stdin().is_terminal(), "there is no terminal to ask on, so give --yes to go ahead");
            write!(io::stderr(), "{question} [y/N] ")?;
            let mut answer = String::new();
            io::stdin().read_line(&mut answer)?;
            ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
        }
        Ok(())
    }
}

fn parse_node(text: &str) -> Result<NodeId, String> {
    text.trim().parse().ok().and_then(NodeId::from_wire).ok_or_else(|| format!("{text:?} is not a broker id"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn require_examples(command: &clap::Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples = Vec::from_iter(help.lines().filter_map(|line| line.strip_prefix("  floodmark ")));
        assert!(help.starts_with("Example"), "{} has no example", command.get_name());
        for example in examples {
            let words = example.split(['<', '>', '|', '&']).next().unwrap_or_default().split_whitespace();
            assert_eq!(
                Command::try_parse_from(["floodmark"].into_iter().chain(words)).err().map(|error| error.to_string()),
                None
            );
        }
        command.get_subcommands().for_each(require_examples);
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        require_examples(&Command::command());
    }
}
