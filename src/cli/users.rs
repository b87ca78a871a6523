//! `floodmark users`.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::StoredCredential;
use floodmark_config::{Mechanism, ScramHash, Secret};
use floodmark_security::sasl::scram::ITERATIONS;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use serde_json::json;

use super::connect::Connect;
use super::output::table;
use super::signals::stop_requested;

const MAX_PASSWORD_BYTES: u64 = 4096;

/// Show and change the users that log in with a password.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark users set alice\n  floodmark users list")]
pub struct Users {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum Action {
    /// Show the users in the metadata. Those in a node's file are not among them
    #[command(after_help = "Example:\n  floodmark users list")]
    List,
    /// Create a user, or change a password. It is asked for, or is the first line of standard input
    #[command(after_help = "Example:\n  floodmark users set alice < password.txt")]
    Set {
        /// The user's name
        name: String,
        /// Only for SCRAM-SHA-256, or only for SCRAM-SHA-512. The other keeps any password that it has
        #[arg(long, value_parser = parse_mechanism)]
        mechanism: Option<ScramHash>,
        /// How often the password is hashed
        #[arg(long, default_value_t = *ITERATIONS.start() as u16, value_parser = iterations())]
        iterations: u16,
    },
    /// Delete a user, which closes its connections. Its ACLs and quotas stay
    #[command(after_help = "Example:\n  floodmark users delete alice")]
    Delete {
        /// The user's name
        name: String,
        /// Only its password for this one
        #[arg(long, value_parser = parse_mechanism)]
        mechanism: Option<ScramHash>,
    },
}

impl Users {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.client().await?;
        match &self.action {
            Action::List => {
                let all = client.credentials().await?;
                let object = |StoredCredential { user, hash, iterations }: &StoredCredential| json!({ "user": user, "mechanism": name_of(*hash), "iterations": iterations });
                let row = |StoredCredential { user, hash, iterations }: &StoredCredential| {
                    [user.escape_debug().to_string(), name_of(*hash).to_owned(), iterations.to_string()]
                };
                let text = table(["USER", "MECHANISM", "ITERATIONS"], all.iter().map(row));
                self.connect.show(&Vec::from_iter(all.iter().map(object)), text)
            }
            Action::Set { name, mechanism, iterations } => {
                let (password, hashes) = (read_password(name).await?, chosen(*mechanism));
                for &hash in &hashes {
                    client.set_password(name, hash, &password, *iterations).await?;
                }
                self.report("Set", name, &hashes)
            }
            Action::Delete { name, mechanism } => {
                let (all, mut hashes) = (client.credentials().await?, chosen(*mechanism));
                hashes.retain(|&hash| all.iter().any(|stored| stored.user == *name && stored.hash == hash));
                ensure!(!hashes.is_empty(), "the metadata has no such password of the user {name:?}");
                for &hash in &hashes {
                    client.delete_credential(name, hash).await?;
                }
                self.report("Deleted", name, &hashes)
            }
        }
    }

    fn report(&self, done: &str, user: &str, hashes: &[ScramHash]) -> Result<()> {
        let names = Vec::from_iter(hashes.iter().copied().map(name_of));
        let text = format!("{done} the password of {user:?} for {}.", names.join(" and "));
        self.connect.show(&json!({ "user": user, "mechanisms": names }), text)
    }
}

fn chosen(only: Option<ScramHash>) -> Vec<ScramHash> {
    only.map_or(ScramHash::ALL.into(), |hash| vec![hash])
}

fn name_of(hash: ScramHash) -> &'static str {
    Mechanism::Scram(hash).name()
}

fn parse_mechanism(text: &str) -> Result<ScramHash, &'static str> {
    let found = ScramHash::ALL.into_iter().find(|&hash| name_of(hash).eq_ignore_ascii_case(text));
    found.ok_or("expected SCRAM-SHA-256 or SCRAM-SHA-512")
}

fn iterations() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(i64::from(*ITERATIONS.start())..=i64::from(*ITERATIONS.end()))
}

/// Never from a flag, which any user of the machine could read.
async fn read_password(user: &str) -> Result<Secret> {
    if !io::stdin().is_terminal() {
        return read_line();
    }
    let (echoing, interrupted) = (tcgetattr(io::stdin())?, stop_requested()?);
    let mut silent = echoing.clone();
    silent.local_modes = (silent.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
    tcsetattr(io::stdin(), OptionalActions::Flush, &silent)?;
    let prompt = format!("Password for {user:?}: ");
    let typed = tokio::task::spawn_blocking(move || {
        let ask = |prompt: &str| write!(io::stderr(), "{prompt}").map_err(Into::into).and_then(|()| read_line());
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

fn read_line() -> Result<Secret> {
    let mut line = String::new();
    let size = io::stdin().lock().take(MAX_PASSWORD_BYTES + 1).read_line(&mut line);
    ensure!(size.context("cannot read the password")? as u64 <= MAX_PASSWORD_BYTES, "the password is too long");
    let password = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(!password.is_empty(), "the password is empty; it is read from standard input");
    Ok(password.into())
}
