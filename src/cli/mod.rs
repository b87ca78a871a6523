//! The subcommands, a file each.

mod cluster;
mod connect;
mod consume;
mod produce;
mod serve;
mod settings;
mod signals;
mod topics;
mod transactions;

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// A Kafka-compatible clustered broker in one binary.
#[derive(Parser)]
#[command(name = "floodmark", version, after_help = "Example:\n  floodmark cluster")]
pub enum Command {
    Serve(serve::Serve),
    Cluster(cluster::Cluster),
    Topics(topics::Topics),
    Produce(produce::Produce),
    Consume(consume::Consume),
    Transactions(transactions::Transactions),
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Serve(serve) => serve.run(),
            Self::Cluster(cluster) => on_one_thread(cluster.run()),
            Self::Topics(topics) => on_one_thread(topics.run()),
            Self::Produce(produce) => on_one_thread(produce.run()),
            Self::Consume(consume) => on_one_thread(consume.run()),
            Self::Transactions(transactions) => on_one_thread(transactions.run()),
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

/// Whether the reader of our output has gone, as `head` does. That is no failure.
pub fn is_closed_output(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// A line on standard error, if anybody is still reading that.
pub fn note(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A line on standard output.
fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value)?)
}

fn confirm(question: &str) -> Result<bool> {
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on, so give --yes to go ahead");
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
