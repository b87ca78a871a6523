//! The flags shared by all commands that connect to a cluster, and building a client from them.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use floodmark_client::{Client, ClientError, ClientOptions};
use floodmark_config::{ClientSecurity, Properties, Property};
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use serde::Serialize;

use super::{print, print_json, print_stderr};

pub const READ_UNCOMMITTED: &str = "read_uncommitted";
pub const READ_COMMITTED: &str = "read_committed";
/// The environment variable that replaces the default bootstrap server. `floodmark cluster` sets it for its command.
///
/// `KAFKA_BOOTSTRAP_SERVERS` is not read, because a shell may have that set to an application's production cluster.
pub const BOOTSTRAP_SERVERS_VARIABLE: &str = "FLOODMARK_BOOTSTRAP_SERVERS";

// How to connect to the cluster, and whether to print JSON.
#[derive(Args)]
pub struct ConnectionArgs {
    /// The brokers to connect to first, separated by commas [default: $FLOODMARK_BOOTSTRAP_SERVERS, or
    /// localhost:9092]
    #[arg(long, short, global = true, value_name = "HOST:PORT", value_delimiter = ',')]
    bootstrap_server: Vec<Address>,
    /// A Kafka client's properties file, for TLS and SASL
    #[arg(long, global = true, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
}

impl ConnectionArgs {
    /// Prints `value` as JSON if `--json` was given, and `text` otherwise.
    pub fn print_result(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json { print_json(value) } else { print(text) }
    }

    /// Prints what a command is about to do. With `--json` this goes to standard error, so that standard output stays
    /// valid JSON and the user still sees what they are asked to confirm.
    pub fn print_preview(&self, text: &str) -> Result<()> {
        if self.json {
            print_stderr(format_args!("{text}"));
            return Ok(());
        }
        print(text)
    }

    /// Creates a client and checks that it can reach a broker, so that a wrong address fails immediately rather than
    /// after many retries.
    pub async fn connect(&self) -> Result<Client> {
        self.connect_with(|_| ()).await
    }

    /// Like [`Self::connect`], but lets a command's own flags override the client options.
    pub async fn connect_with(&self, adjust_options: impl FnOnce(&mut ClientOptions)) -> Result<Client> {
        let mut options = self.client_options()?;
        adjust_options(&mut options);
        let client = Client::new(os::current(), options);
        let uses_default_server = self.bootstrap_server.is_empty() && self.command_config.is_none();
        match client.fetch_metadata(Some(&[]), false).await {
            Ok(_) => Ok(client),
            Err(error @ ClientError::Unreachable { .. }) if uses_default_server => {
                Err(anyhow!("{error}; start a cluster there and most of its voters, or pass --bootstrap-server"))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn client_options(&self) -> Result<ClientOptions> {
        client_options(&self.bootstrap_server, self.command_config.as_deref())
    }
}

/// Builds client options from a Kafka client properties file. If `servers` is not empty, it overrides the file's
/// `bootstrap.servers`.
pub fn client_options(servers: &[Address], file: Option<&Path>) -> Result<ClientOptions> {
    let mut options = ClientOptions::new(Vec::new());
    let properties = file.map(Properties::read).transpose()?.unwrap_or_default();
    let (security, other_properties) = ClientSecurity::from_client_properties(&properties)?;
    options.connector = Arc::new(SecureConnector::open(&security).map_err(|problem| anyhow!(problem))?);
    for property in other_properties {
        apply_property(&mut options, &property).map_err(|problem| property.error(problem))?;
    }
    if !servers.is_empty() {
        options.bootstrap = servers.to_vec();
    }
    if options.bootstrap.is_empty() {
        options.bootstrap = default_servers()?;
    }
    Ok(options)
}

/// Applies an `--isolation-level` flag, which overrides the properties file.
pub fn set_isolation_level(options: &mut ClientOptions, level: Option<&str>) {
    if let Some(level) = level {
        options.reads_committed = level == READ_COMMITTED;
    }
}

fn default_servers() -> Result<Vec<Address>> {
    let Some(value) = std::env::var_os(BOOTSTRAP_SERVERS_VARIABLE).filter(|value| !value.is_empty()) else {
        return Ok(vec![Address::new("localhost", 9092)]);
    };
    let text = value.to_str().with_context(|| format!("${BOOTSTRAP_SERVERS_VARIABLE} is not UTF-8"))?;
    parse_servers(text).with_context(|| format!("${BOOTSTRAP_SERVERS_VARIABLE}"))
}

fn parse_servers(text: &str) -> Result<Vec<Address>> {
    text.split(',').map(|address| address.trim().parse().map_err(|problem: String| anyhow!(problem))).collect()
}

/// Applies one client property that is not about TLS or SASL.
fn apply_property(options: &mut ClientOptions, Property { key, value, origin }: &Property) -> Result<()> {
    let millis = || {
        value.parse::<u32>().map(|ms| Duration::from_millis(ms.into())).map_err(|_| anyhow!("expected milliseconds"))
    };
    match key.as_str() {
        "bootstrap.servers" => options.bootstrap = parse_servers(value)?,
        "client.id" if value.len() > i16::MAX as usize => bail!("it is too long"),
        "client.id" => options.client_id.clone_from(value),
        "request.timeout.ms" => options.request_timeout = millis()?,
        "default.api.timeout.ms" => options.retry_timeout = millis()?,
        "isolation.level" if [READ_UNCOMMITTED, READ_COMMITTED].contains(&value.as_str()) => {
            options.reads_committed = value == READ_COMMITTED
        }
        "isolation.level" => bail!("expected {READ_UNCOMMITTED} or {READ_COMMITTED}"),
        _ => print_stderr(format_args!("note: {origin}: {key:?} has no effect on this command")),
    }
    Ok(())
}
