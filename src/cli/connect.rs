//! The flags of every command that talks to a cluster.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use floodmark_client::{Client, ClientOptions};
use floodmark_config::{ClientSecurity, Property};
use floodmark_host::{Address, os};
use floodmark_security::SecureConnector;
use serde::Serialize;

use super::settings::read_properties;
use super::{print, print_json, print_stderr};

pub const READ_UNCOMMITTED: &str = "read_uncommitted";
pub const READ_COMMITTED: &str = "read_committed";

#[derive(Args)]
pub struct ConnectionArgs {
    /// Brokers to ask first, separated by commas [default: localhost:9092]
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
    /// Prints one or the other.
    pub fn print_result(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json { print_json(value) } else { print(text) }
    }

    /// What a command is about to do. With `--json` it goes to standard error, so that whoever is asked has seen it.
    pub fn print_preview(&self, text: &str) -> Result<()> {
        if self.json {
            print_stderr(format_args!("{text}"));
            return Ok(());
        }
        print(text)
    }

    /// A client that has reached a broker. A wrong address fails here, at once, and not after many retries.
    pub async fn connect(&self) -> Result<Client> {
        self.connect_with(|_| ()).await
    }

    /// The same, where a command's own flags have the last word.
    pub async fn connect_with(&self, change: impl FnOnce(&mut ClientOptions)) -> Result<Client> {
        let mut options = client_options(&self.bootstrap_server, self.command_config.as_deref())?;
        change(&mut options);
        let client = Client::new(os::current(), options);
        client.fetch_metadata(Some(&[]), false).await?;
        Ok(client)
    }
}

/// `servers`, if there are any, win over those of the file.
pub fn client_options(servers: &[Address], file: Option<&Path>) -> Result<ClientOptions> {
    let mut options = ClientOptions::new(vec![Address::new("localhost", 9092)]);
    let properties = file.map(read_properties).transpose()?.unwrap_or_default();
    let (security, others) = ClientSecurity::from_client_properties(&properties)?;
    options.dialer = Arc::new(SecureConnector::open(&security).map_err(|problem| anyhow!(problem))?);
    for property in others {
        apply_property(&mut options, property).map_err(|problem| property.error(problem))?;
    }
    if !servers.is_empty() {
        options.bootstrap = servers.to_vec();
    }
    Ok(options)
}

fn apply_property(options: &mut ClientOptions, Property { key, value, origin }: &Property) -> Result<()> {
    let millis = || {
        value.parse::<u32>().map(|ms| Duration::from_millis(ms.into())).map_err(|_| anyhow!("expected milliseconds"))
    };
    match key.as_str() {
        "bootstrap.servers" => {
            options.bootstrap = value
                .split(',')
                .map(|address| address.trim().parse())
                .collect::<Result<_, String>>()
                .map_err(|problem| anyhow!(problem))?;
        }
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
