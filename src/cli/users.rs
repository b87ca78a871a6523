//! `floodmark users`: lists, sets and deletes the SCRAM credentials that are stored in the cluster's metadata.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::ScramCredentialInfo;
use floodmark_config::{SaslMechanism, ScramHash, Secret};
use floodmark_security::sasl::scram::ITERATIONS;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::signals::stop_requested;

const MAX_PASSWORD_BYTES: u64 = 4096;

/// Show and change the users that log in with a password.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark users set alice\n  floodmark users list")]
pub struct UsersCommand {
    #[command(subcommand)]
    action: UsersAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum UsersAction {
    /// List the users stored in the cluster's metadata. Users defined in a node's properties file are not shown
    #[command(after_help = "Example:\n  floodmark users list")]
    List,
    /// Create a user, or change a password. The password is prompted for, or read from the first line of standard input
    #[command(after_help = "Example:\n  floodmark users set alice < password.txt")]
    Set {
        /// The user's name
        name: String,
        /// Set the password only for SCRAM-SHA-256, or only for SCRAM-SHA-512. The other mechanism keeps its password
        #[arg(long, value_parser = parse_mechanism)]
        mechanism: Option<ScramHash>,
        /// How many times the password is hashed
        #[arg(long, default_value_t = *ITERATIONS.start() as u16, value_parser = iterations())]
        iterations: u16,
    },
    /// Delete a user, which closes its connections. Its ACLs and quotas are kept
    #[command(after_help = "Example:\n  floodmark users delete alice")]
    Delete {
        /// The user's name
        name: String,
        /// Delete only the password for this mechanism
        #[arg(long, value_parser = parse_mechanism)]
        mechanism: Option<ScramHash>,
    },
}

impl UsersCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        match &self.action {
            UsersAction::List => {
                let credentials = client.describe_credentials().await?;
                let object = |credential: &ScramCredentialInfo| {
                    let ScramCredentialInfo { user, hash, iterations } = credential;
                    json!({ "user": user, "mechanism": mechanism_name(*hash), "iterations": iterations })
                };
                let row = |ScramCredentialInfo { user, hash, iterations }: &ScramCredentialInfo| {
                    [user.escape_debug().to_string(), mechanism_name(*hash).to_owned(), iterations.to_string()]
                };
                let text = format_table(["USER", "MECHANISM", "ITERATIONS"], credentials.iter().map(row));
                self.connection.print_result(&Vec::from_iter(credentials.iter().map(object)), text)
            }
            UsersAction::Set { name, mechanism, iterations } => {
                let password = read_password(name).await?;
                let hashes = selected_hashes(*mechanism);
                for &hash in &hashes {
                    client.set_password(name, hash, &password, *iterations).await?;
                }
                self.print_outcome("Set", name, &hashes)
            }
            UsersAction::Delete { name, mechanism } => {
                let credentials = client.describe_credentials().await?;
                let mut hashes = selected_hashes(*mechanism);
                hashes.retain(|&hash| credentials.iter().any(|stored| stored.user == *name && stored.hash == hash));
                ensure!(!hashes.is_empty(), "the metadata has no such password of the user {name:?}");
                for &hash in &hashes {
                    client.delete_credential(name, hash).await?;
                }
                self.print_outcome("Deleted", name, &hashes)
            }
        }
    }

    fn print_outcome(&self, verb: &str, user: &str, hashes: &[ScramHash]) -> Result<()> {
        let names = Vec::from_iter(hashes.iter().copied().map(mechanism_name));
        let text = format!("{verb} the password of {user:?} for {}.", names.join(" and "));
        self.connection.print_result(&json!({ "user": user, "mechanisms": names }), text)
    }
}

fn selected_hashes(selected: Option<ScramHash>) -> Vec<ScramHash> {
    selected.map_or(ScramHash::ALL.into(), |hash| vec![hash])
}

fn mechanism_name(hash: ScramHash) -> &'static str {
    SaslMechanism::Scram(hash).name()
}

fn parse_mechanism(text: &str) -> Result<ScramHash, &'static str> {
    let found = ScramHash::ALL.into_iter().find(|&hash| mechanism_name(hash).eq_ignore_ascii_case(text));
    found.ok_or("expected SCRAM-SHA-256 or SCRAM-SHA-512")
}

fn iterations() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(i64::from(*ITERATIONS.start())..=i64::from(*ITERATIONS.end()))
}

/// Reads a password from standard input. On a terminal it is asked for twice, without echo. There is no flag for it,
/// because any user of the machine could read a command line.
async fn read_password(user: &str) -> Result<Secret> {
    if !io::stdin().is_terminal() {
        return read_password_line();
    }
    let echoing = tcgetattr(io::stdin())?;
    // Catch Ctrl-C before turning echo off, so that the terminal is restored below in that case too.
    let interrupted = stop_requested()?;
    let mut silent = echoing.clone();
    silent.local_modes = (silent.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
    tcsetattr(io::stdin(), OptionalActions::Flush, &silent)?;
    let prompt = format!("Password for {user:?}: ");
    let typed = tokio::task::spawn_blocking(move || {
        let ask = |prompt: &str| -> Result<Secret> {
            write!(io::stderr(), "{prompt}")?;
            read_password_line()
        };
        let password = ask(&prompt)?;
        ensure!(password.expose() == ask("Once more: ")?.expose(), "the two passwords differ");
        Ok(password)
    });
    let typed = tokio::select! {
        typed = typed => typed.ok(),
        () = interrupted => None,
    };
    tcsetattr(io::stdin(), OptionalActions::Now, &echoing)?;
    typed.context("nothing was changed")?
}

fn read_password_line() -> Result<Secret> {
    let mut line = String::new();
    let size = io::stdin().lock().take(MAX_PASSWORD_BYTES + 1).read_line(&mut line);
    ensure!(size.context("cannot read the password")? as u64 <= MAX_PASSWORD_BYTES, "the password is too long");
    let password = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(!password.is_empty(), "the password is empty; it is read from standard input");
    Ok(password.into())
}
