//! The command line. Each subcommand has a module of the same name, and the other modules are helpers that they share.
//!
//! Doc comments on clap's types are the help text that users see. A doc comment on a flattened struct or on an enum of
//! subcommands could replace the description of the command that uses it, so those have plain comments.

mod acls;
mod balance;
mod chaos;
mod cluster;
mod configs;
mod connect;
mod consume;
mod coordinators;
mod drain;
mod dump;
mod elect;
mod events;
mod format;
mod groups;
mod health;
mod line_queue;
mod line_reader;
mod logging;
mod mirror;
mod node_config;
mod operator_query;
mod output;
mod produce;
mod progress_line;
mod quorum;
mod quotas;
mod reassign;
mod reassignment;
mod records;
mod serve;
mod settings;
mod signals;
mod snapshot;
mod time;
mod top;
mod topics;
mod transactions;
mod users;
mod visible_settings;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use clap::{Args, CommandFactory, Parser};
pub use cluster::CommandExit;
use floodmark_wire::NodeId;
pub use output::{flush_before_exit, is_closed_output};
use output::{print, print_json, print_stderr};

/// A Kafka-compatible clustered broker in one binary.
#[derive(Parser)]
#[command(name = "floodmark", version, after_help = "Example:\n  floodmark cluster")]
pub enum Cli {
    Serve(serve::ServeCommand),
    Cluster(cluster::ClusterCommand),
    // What `floodmark cluster` runs for each of its nodes.
    #[command(hide = true)]
    ClusterNode(serve::ServeCommand),
    Chaos(chaos::ChaosCommand),
    Topics(topics::TopicsCommand),
    Produce(produce::ProduceCommand),
    Consume(consume::ConsumeCommand),
    Groups(groups::GroupsCommand),
    Transactions(transactions::TransactionsCommand),
    Configs(configs::ConfigsCommand),
    Acls(acls::AclsCommand),
    Users(users::UsersCommand),
    Quotas(quotas::QuotasCommand),
    Health(health::HealthCommand),
    Events(events::EventsCommand),
    Top(top::TopCommand),
    Balance(balance::BalanceCommand),
    Drain(drain::DrainCommand),
    Reassign(reassign::ReassignCommand),
    Elect(elect::ElectCommand),
    Quorum(quorum::QuorumCommand),
    Mirror(Box<mirror::MirrorCommand>),
    Dump(dump::DumpCommand),
    #[command(flatten)]
    Storage(format::StorageCommand),
    // The same commands, for a script in which `floodmark storage` has taken the place of `kafka-storage.sh`.
    #[command(name = "storage", subcommand, hide = true, after_help = "Example:\n  floodmark storage random-uuid")]
    NestedStorage(format::StorageCommand),
    /// Print a shell completion script for these commands.
    #[command(after_help = "Example:\n  source <(floodmark completions bash)")]
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
}

/// The command ran, but what it checked or attempted does not hold: the cluster is unhealthy, for example. The command
/// has already printed why, so the process just exits with [`Self::EXIT_CODE`].
#[derive(Debug, thiserror::Error)]
#[error("the answer is no")]
pub struct NegativeAnswer;

impl NegativeAnswer {
    pub const EXIT_CODE: u8 = 3;
}

/// An error that is printed as it is, without the usual `error:` prefix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PreformattedError(String);

impl Cli {
    /// Parses the process's arguments, or exits with a usage error.
    pub fn from_arguments() -> Self {
        Self::parse_from(move_subcommand_first(std::env::args_os().collect()))
    }

    pub fn run(self) -> Result<()> {
        match self {
            Self::Serve(serve) => serve.run(),
            Self::Cluster(cluster) => run_on_one_thread(cluster.run()),
            Self::ClusterNode(serve) => serve.run_as_cluster_node(),
            Self::Chaos(chaos) => chaos.run(),
            Self::Topics(topics) => run_on_one_thread(topics.run()),
            Self::Produce(produce) => run_on_one_thread(produce.run()),
            Self::Consume(consume) => run_on_one_thread(consume.run()),
            Self::Groups(groups) => run_on_one_thread(groups.run()),
            Self::Transactions(transactions) => run_on_one_thread(transactions.run()),
            Self::Configs(configs) => run_on_one_thread(configs.run()),
            Self::Acls(acls) => run_on_one_thread(acls.run()),
            Self::Users(users) => run_on_one_thread(users.run()),
            Self::Quotas(quotas) => run_on_one_thread(quotas.run()),
            Self::Health(health) => run_on_one_thread(health.run()),
            Self::Events(events) => run_on_one_thread(events.run()),
            Self::Top(top) => run_on_one_thread(top.run()),
            Self::Balance(balance) => run_on_one_thread(balance.run()),
            Self::Drain(drain) => run_on_one_thread(drain.run()),
            Self::Reassign(reassign) => run_on_one_thread(reassign.run()),
            Self::Elect(elect) => run_on_one_thread(elect.run()),
            Self::Quorum(quorum) => run_on_one_thread(quorum.run()),
            Self::Mirror(mirror) => run_on_one_thread(mirror.run()),
            Self::Dump(dump) => dump.run(),
            Self::Storage(storage) | Self::NestedStorage(storage) => run_on_one_thread(storage.run()),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "floodmark", &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
        }
    }
}

/// Lets the flags of a connection come before the subcommand. They are not global flags, because the commands that
/// connect to nothing must refuse them.
fn move_subcommand_first(mut arguments: Vec<OsString>) -> Vec<OsString> {
    const FLAGS_WITH_VALUES: [&str; 3] = ["--bootstrap-server", "-b", "--command-config"];
    let mut position = 1;
    while let Some(argument) = arguments.get(position).map(|argument| argument.to_string_lossy()) {
        if FLAGS_WITH_VALUES.contains(&&*argument) {
            position += 2;
        } else if argument == "--json" || FLAGS_WITH_VALUES.iter().any(|flag| argument.starts_with(flag)) {
            position += 1;
        } else {
            arguments[1..=position].rotate_right(1);
            break;
        }
    }
    arguments
}

/// Runs a command on a single-threaded runtime.
fn run_on_one_thread(command: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start the async runtime")?;
    let result = runtime.block_on(command);
    // Dropping the runtime would wait for any blocking read of standard input, which may never end.
    runtime.shutdown_background();
    result
}

// The `--yes` flag of the commands that ask before they change something.
#[derive(Args, Clone, Copy)]
pub struct Confirmation {
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
}

impl Confirmation {
    /// Asks the user `question`, and fails unless the answer is yes or `--yes` was given.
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

fn parse_node_id(text: &str) -> Result<NodeId, String> {
    text.trim().parse().ok().and_then(NodeId::from_wire).ok_or_else(|| format!("{text:?} is not a broker id"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_examples_parse(command: &clap::Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples = Vec::from_iter(help.lines().filter_map(|line| line.strip_prefix("  floodmark ")));
        assert!(help.starts_with("Example"), "{} has no example", command.get_name());
        for example in examples {
            let words = example.split(['<', '>', '|', '&']).next().unwrap_or_default().split_whitespace();
            let parsed = Cli::try_parse_from(["floodmark"].into_iter().chain(words));
            assert_eq!(parsed.err().map(|error| error.to_string()), None);
        }
        for subcommand in command.get_subcommands() {
            assert_examples_parse(subcommand);
        }
    }

    #[test]
    fn every_command_has_an_example_that_parses() {
        assert_examples_parse(&Cli::command());
    }
}
