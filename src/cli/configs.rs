//! `floodmark configs`.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use floodmark_client::{Client, SettingDescription, SettingsOf};
use floodmark_wire::NodeId;
use serde_json::json;

use super::connect::Connect;
use super::output::table;
use super::parse_node;
use super::settings::{KeyValue, parse_key_value};

/// Show and change the settings of a topic, a group, a broker or the cluster, and a broker's log levels.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark configs describe --topic orders\n  floodmark configs set --loggers 1 root=DEBUG"
)]
pub struct Configs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum Action {
    /// Show the settings that are not at their defaults, and where each value comes from
    #[command(after_help = "Example:\n  floodmark configs describe --broker 1 --all")]
    Describe {
        #[command(flatten)]
        owner: Owner,
        /// Show the defaults too
        #[arg(long)]
        all: bool,
    },
    /// Set some: all of them, or none
    #[command(after_help = "Example:\n  floodmark configs set --cluster log.retention.ms=86400000")]
    Set {
        #[command(flatten)]
        owner: Owner,
        /// The settings, with their new values
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_key_value)]
        settings: Vec<KeyValue>,
    },
    /// Take back what was set, so that the next source applies again
    #[command(after_help = "Example:\n  floodmark configs delete --topic orders retention.ms")]
    Delete {
        #[command(flatten)]
        owner: Owner,
        /// The names of the settings
        #[arg(required = true)]
        keys: Vec<String>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Owner {
    /// This topic's settings
    #[arg(long)]
    topic: Option<String>,
    /// This group's settings
    #[arg(long)]
    group: Option<String>,
    /// This broker's settings
    #[arg(long, value_name = "ID", value_parser = parse_node)]
    broker: Option<NodeId>,
    /// This broker's log levels, which last until it restarts
    #[arg(long, value_name = "ID", value_parser = parse_node)]
    loggers: Option<NodeId>,
    /// The defaults of every broker
    #[arg(long)]
    cluster: bool,
}

impl Owner {
    fn chosen(&self) -> SettingsOf<'_> {
        let named = self.topic.as_deref().map(SettingsOf::Topic).or(self.group.as_deref().map(SettingsOf::Group));
        named
            .or(self.broker.map(SettingsOf::Broker))
            .or(self.loggers.map(SettingsOf::Loggers))
            .unwrap_or(SettingsOf::Cluster)
    }
}

impl Configs {
    pub async fn run(self) -> Result<()> {
        let client = self.connect.client().await?;
        match &self.action {
            Action::Describe { owner, all } => {
                let mut settings = client.settings(owner.chosen()).await?;
                settings.retain(|setting| *all || setting.source != "default");
                let row = |SettingDescription { name, value, source }: &SettingDescription| {
                    [name.clone(), value.as_deref().unwrap_or("-").escape_debug().to_string(), source.to_string()]
                };
                self.connect.show(&settings, table(["NAME", "VALUE", "SOURCE"], settings.iter().map(row)))
            }
            Action::Set { owner, settings } => {
                let changes = Vec::from_iter(settings.iter().map(|(key, value)| (&**key, Some(&**value))));
                client.alter_settings(owner.chosen(), &changes).await?;
                let lines = settings.iter().map(|(key, value)| format!("Set {key}={}.", value.escape_debug()));
                let report = json!({ "configs": BTreeMap::from_iter(changes) });
                self.connect.show(&report, Vec::from_iter(lines).join("\n"))
            }
            Action::Delete { owner, keys } => {
                require_known(&client, owner.chosen(), keys).await?;
                client.alter_settings(owner.chosen(), &Vec::from_iter(keys.iter().map(|key| (&**key, None)))).await?;
                self.connect.show(&json!({ "deleted_configs": keys }), format!("Deleted {}.", keys.join(", ")))
            }
        }
    }
}

/// A broker takes the deletion of any name, and a misspelt one would seem to have worked.
pub async fn require_known(client: &Client, owner: SettingsOf<'_>, keys: &[String]) -> Result<()> {
    let known = client.settings(owner).await?;
    if let Some(key) = keys.iter().find(|key| known.iter().all(|setting| setting.name != **key)) {
        bail!("{key:?} is not set there, or is no setting");
    }
    Ok(())
}
