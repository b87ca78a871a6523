//! `floodmark configs`: describes, sets and deletes dynamic settings.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use floodmark_client::{Client, ConfigResource, SettingDescription};
use floodmark_config::OverrideScope;
use floodmark_wire::NodeId;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::format_table;
use super::parse_node_id;
use super::settings::{KeyValue, note_keys_without_effect, parse_key_value};

/// Show and change the settings of a topic, a group, a broker or the cluster, and a broker's log levels.
#[derive(Args)]
#[command(
    after_help = "Example:\n  floodmark configs describe --topic orders\n  floodmark configs set --loggers 1 root=DEBUG"
)]
pub struct ConfigsCommand {
    #[command(subcommand)]
    action: ConfigsAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum ConfigsAction {
    /// Show the settings that are not at their defaults, and where each value comes from
    #[command(after_help = "Example:\n  floodmark configs describe --broker 1 --all")]
    Describe {
        #[command(flatten)]
        resource: ConfigResourceArgs,
        /// Show the defaults too
        #[arg(long)]
        all: bool,
    },
    /// Change settings. If one is invalid, none is changed
    #[command(after_help = "Example:\n  floodmark configs set --cluster log.retention.ms=86400000")]
    Set {
        #[command(flatten)]
        resource: ConfigResourceArgs,
        /// The settings, with their new values
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_key_value)]
        settings: Vec<KeyValue>,
    },
    /// Delete overrides, so that the inherited values apply again
    #[command(after_help = "Example:\n  floodmark configs delete --topic orders retention.ms")]
    Delete {
        #[command(flatten)]
        resource: ConfigResourceArgs,
        /// The names of the settings
        #[arg(required = true)]
        keys: Vec<String>,
    },
}

// Whose settings to show or change.
#[derive(Args)]
#[group(required = true, multiple = false)]
struct ConfigResourceArgs {
    /// This topic's settings
    #[arg(long)]
    topic: Option<String>,
    /// This group's settings
    #[arg(long)]
    group: Option<String>,
    /// This broker's settings
    #[arg(long, value_name = "ID", value_parser = parse_node_id)]
    broker: Option<NodeId>,
    /// This broker's log levels, which last until it restarts
    #[arg(long, value_name = "ID", value_parser = parse_node_id)]
    loggers: Option<NodeId>,
    /// The cluster-wide defaults of all brokers
    #[arg(long)]
    cluster: bool,
}

impl ConfigResourceArgs {
    /// `None` for loggers, which are in no table of settings.
    fn scope(&self) -> Option<OverrideScope> {
        match self.to_resource() {
            ConfigResource::Topic(_) => Some(OverrideScope::Topic),
            ConfigResource::Group(_) => Some(OverrideScope::Group),
            ConfigResource::Broker(_) => Some(OverrideScope::Broker),
            ConfigResource::Cluster => Some(OverrideScope::Cluster),
            ConfigResource::Loggers(_) => None,
        }
    }

    fn to_resource(&self) -> ConfigResource<'_> {
        let named =
            self.topic.as_deref().map(ConfigResource::Topic).or(self.group.as_deref().map(ConfigResource::Group));
        named
            .or(self.broker.map(ConfigResource::Broker))
            .or(self.loggers.map(ConfigResource::Loggers))
            .unwrap_or(ConfigResource::Cluster)
    }
}

impl ConfigsCommand {
    pub async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        match &self.action {
            ConfigsAction::Describe { resource, all } => {
                let mut settings = client.describe_settings(resource.to_resource()).await?;
                settings.retain(|setting| *all || setting.source != "default");
                let row = |SettingDescription { name, value, source }: &SettingDescription| {
                    [name.clone(), value.as_deref().unwrap_or("-").escape_debug().to_string(), source.to_string()]
                };
                self.connection
                    .print_result(&settings, format_table(["NAME", "VALUE", "SOURCE"], settings.iter().map(row)))
            }
            ConfigsAction::Set { resource, settings } => {
                let changes = Vec::from_iter(settings.iter().map(|(key, value)| (&**key, Some(&**value))));
                client.alter_settings(resource.to_resource(), &changes).await?;
                let scope = resource.scope();
                if let Some(scope) = scope {
                    note_keys_without_effect(scope, settings);
                }
                let shown = |(key, value): &KeyValue| {
                    (key.clone(), scope.map_or(&**value, |scope| scope.shown_value(key, value)).to_owned())
                };
                let shown = Vec::from_iter(settings.iter().map(shown));
                let lines = shown.iter().map(|(key, value)| format!("Set {key}={}.", value.escape_debug()));
                let report = json!({ "configs": BTreeMap::from_iter(shown.iter().cloned()) });
                self.connection.print_result(&report, Vec::from_iter(lines).join("\n"))
            }
            ConfigsAction::Delete { resource, keys } => {
                require_known_settings(&client, resource.to_resource(), keys).await?;
                let deletions = Vec::from_iter(keys.iter().map(|key| (&**key, None)));
                client.alter_settings(resource.to_resource(), &deletions).await?;
                self.connection
                    .print_result(&json!({ "deleted_configs": keys }), format!("Deleted {}.", keys.join(", ")))
            }
        }
    }
}

/// Fails if one of `keys` is not among the resource's settings. A broker accepts the deletion of any name, so deleting
/// a misspelt one would seem to have worked.
pub async fn require_known_settings(client: &Client, resource: ConfigResource<'_>, keys: &[String]) -> Result<()> {
    let known = client.describe_settings(resource).await?;
    if let Some(key) = keys.iter().find(|key| known.iter().all(|setting| setting.name != **key)) {
        bail!("{key:?} is not set there, or is not a known setting");
    }
    Ok(())
}
