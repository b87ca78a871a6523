//! `floodmark topics`: creates, lists, describes, alters and deletes topics, and moves their records out and in.

mod delete_records;
mod describe;
mod export;
mod import;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use floodmark_client::{Client, ClientOptions, ConfigResource, NewTopic};
use floodmark_config::OverrideScope;
use floodmark_wire::{ErrorCode, NodeId};
use serde_json::json;

use describe::{describe, format_topic};

use super::configs::require_known_settings;
use super::connect::{ConnectionArgs, set_isolation_level};
use super::reassignment::{ReassignmentArgs, ReplicaLayout};
use super::settings::{KeyValue, note_keys_without_effect, parse_key_value};
use super::snapshot::ClusterSnapshot;
use super::{Confirmation, parse_node_id, print, print_json};

/// Create, list, describe, alter and delete topics, and export, import or delete their records.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark topics create orders --partitions 6")]
pub struct TopicsCommand {
    #[command(subcommand)]
    action: TopicsAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum TopicsAction {
    /// Create a topic
    #[command(after_help = "Example:\n  floodmark topics create orders --partitions 6 --config min.insync.replicas=2")]
    Create {
        /// The topic's name
        topic: String,
        /// The number of partitions [default: the broker's num.partitions]
        #[arg(long, value_name = "COUNT")]
        partitions: Option<i32>,
        /// The number of replicas of each partition [default: the broker's default.replication.factor]
        #[arg(long, value_name = "COUNT")]
        replication_factor: Option<i16>,
        /// The brokers of each partition, such as 1:2:3,2:3:1. Replaces --partitions and --replication-factor
        #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = parse_replicas)]
        #[arg(conflicts_with_all = ["partitions", "replication_factor"])]
        replica_assignment: Vec<ReplicaList>,
        /// A topic setting. May be repeated
        #[arg(long = "config", value_name = "KEY=VALUE", value_parser = parse_key_value)]
        settings: Vec<KeyValue>,
        /// Succeed if the topic already exists
        #[arg(long)]
        if_not_exists: bool,
    },
    /// List the topics' names
    #[command(after_help = "Example:\n  floodmark topics list --json")]
    List {
        /// Include internal topics
        #[arg(long)]
        internal: bool,
    },
    /// Show each partition's leader, replicas, start and size, and each replica's offsets
    #[command(after_help = "Example:\n  floodmark topics describe orders")]
    Describe {
        /// The topics [default: all but the internal ones]
        topics: Vec<String>,
    },
    /// Add partitions to a topic, or change its settings or its replication factor
    #[command(
        visible_alias = "add-partitions",
        after_help = "Example:\n  floodmark topics alter orders --partitions 12 --config min.insync.replicas=2\n  \
            floodmark topics alter orders --replication-factor 3 --throttle 50MB"
    )]
    Alter {
        /// The topic's name
        topic: String,
        #[command(flatten)]
        changes: TopicChanges,
        #[command(flatten)]
        reassignment_args: ReassignmentArgs,
    },
    /// Delete a topic with all its records
    #[command(after_help = "Example:\n  floodmark topics delete orders --yes")]
    Delete {
        /// The topic's name
        topic: String,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Delete the oldest records of a topic, up to an offset or a time
    #[command(after_help = "Example:\n  floodmark topics delete-records orders --before-time 48h --dry-run")]
    DeleteRecords(delete_records::DeleteRecordsArgs),
    /// Write a topic's records, or a range of them, to a file of JSON Lines
    #[command(after_help = "Example:\n  floodmark topics export orders --output orders.jsonl --from-time 24h")]
    Export(export::ExportArgs),
    /// Append the records in a file of JSON Lines to a topic, with their partitions and timestamps
    #[command(after_help = "Example:\n  floodmark topics import orders --input orders.jsonl")]
    Import(import::ImportArgs),
}

// What `floodmark topics alter` changes.
#[derive(Args)]
#[group(required = true)]
struct TopicChanges {
    /// The new number of partitions, which can only grow. Keys will then map to different partitions
    #[arg(long, value_name = "COUNT")]
    partitions: Option<i32>,
    /// A topic setting to set. May be repeated
    #[arg(long = "config", value_name = "KEY=VALUE", value_parser = parse_key_value)]
    settings: Vec<KeyValue>,
    /// A topic setting to delete, so that the broker's value applies again. May be repeated
    #[arg(long = "delete-config", value_name = "KEY")]
    deleted_settings: Vec<String>,
    /// Add or remove replicas until each partition has this many. --dry-run, --throttle and --yes apply only to this
    /// change
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(conflicts_with_all = ["partitions", "settings", "deleted_settings"])]
    replication_factor: Option<u16>,
}

/// One partition's brokers in `--replica-assignment`.
#[derive(Clone)]
struct ReplicaList(Vec<NodeId>);

fn parse_replicas(text: &str) -> Result<ReplicaList, String> {
    text.split(':').map(parse_node_id).collect::<Result<_, _>>().map(ReplicaList)
}

impl TopicsCommand {
    pub async fn run(self) -> Result<()> {
        let adjust_options = |options: &mut ClientOptions| {
            if let TopicsAction::Export(export) = &self.action {
                set_isolation_level(options, Some(&export.isolation_level));
            }
        };
        let client = self.connection.connect_with(adjust_options).await?;
        let report = |value: serde_json::Value, sentence: String| self.connection.print_result(&value, sentence);
        match self.action {
            TopicsAction::Create {
                topic,
                partitions,
                replication_factor,
                replica_assignment,
                settings,
                if_not_exists,
            } => {
                let assignment = replica_assignment.into_iter().map(|replicas| replicas.0).collect();
                let new_topic = NewTopic { name: topic.clone(), partitions, replication_factor, assignment, settings };
                match client.create_topic(&new_topic).await {
                    Err(error) if if_not_exists && error.code() == Some(ErrorCode::TopicAlreadyExists) => {
                        report(json!({ "topic": topic, "created": false }), format!("Topic {topic} already exists."))
                    }
                    Err(error) => Err(error.into()),
                    Ok(()) => {
                        note_keys_without_effect(OverrideScope::Topic, &new_topic.settings);
                        report(json!({ "topic": topic, "created": true }), format!("Created topic {topic}."))
                    }
                }
            }
            TopicsAction::List { internal } => {
                let metadata = client.fetch_metadata(None, false).await?;
                let topics = metadata.topics.into_iter().filter(|topic| internal || !topic.is_internal);
                let mut names: Vec<_> = topics.map(|topic| topic.name).collect();
                names.sort();
                if self.connection.json {
                    return print_json(&names);
                }
                for name in &names {
                    print(name)?;
                }
                Ok(())
            }
            TopicsAction::Describe { topics } => {
                let described = describe(&client, &topics).await?;
                if self.connection.json {
                    return print_json(&described);
                }
                for topic in &described {
                    print(format_topic(topic))?;
                }
                Ok(())
            }
            TopicsAction::Alter {
                topic,
                changes: TopicChanges { replication_factor: Some(factor), .. },
                reassignment_args,
            } => {
                // Fail if the topic does not exist. Its plan would just be empty.
                client.fetch_topic_metadata(&topic).await?;
                let snapshot = ClusterSnapshot::fetch(&client).await?;
                let mut layout = ReplicaLayout::from_snapshot(&snapshot);
                layout.set_replication_factor(&topic, factor.into())?;
                let mut plan = layout.into_plan_with_running(&snapshot);
                plan.retain(|planned| planned.topic_partition.topic == topic);
                reassignment_args.confirm_and_execute(&self.connection, &client, plan).await
            }
            TopicsAction::Alter { topic, changes, reassignment_args } => {
                reassignment_args.require_unused("--replication-factor")?;
                changes.apply(&client, &topic).await?;
                report(changes.to_json(&topic), changes.to_sentences(&topic))
            }
            TopicsAction::Delete { topic, confirmation } => {
                client.fetch_topic_metadata(&topic).await?;
                confirmation.require(&format!("Delete the topic {topic} and all its records?"))?;
                client.delete_topic(&topic).await?;
                report(json!({ "topic": topic, "deleted": true }), format!("Deleted topic {topic}."))
            }
            TopicsAction::DeleteRecords(deletion) => deletion.run(&self.connection, &client).await,
            TopicsAction::Export(export) => export.run(&self.connection, &client).await,
            TopicsAction::Import(import) => import.run(&self.connection, &client).await,
        }
    }
}

impl TopicChanges {
    /// Changes the settings and then adds partitions. In this order, an invalid setting stops the command before the
    /// step that cannot be undone.
    async fn apply(&self, client: &Client, topic: &str) -> Result<()> {
        let set = self.settings.iter().map(|(key, value)| (key.as_str(), Some(value.as_str())));
        let settings: Vec<_> = set.chain(self.deleted_settings.iter().map(|key| (key.as_str(), None))).collect();
        if !self.deleted_settings.is_empty() {
            require_known_settings(client, ConfigResource::Topic(topic), &self.deleted_settings).await?;
        }
        if !settings.is_empty() {
            client.alter_settings(ConfigResource::Topic(topic), &settings).await?;
            note_keys_without_effect(OverrideScope::Topic, &self.settings);
        }
        let Some(count) = self.partitions else { return Ok(()) };
        let grown = client.create_partitions(topic, count).await;
        if settings.is_empty() {
            Ok(grown?)
        } else {
            grown.context("the settings were changed, but adding partitions failed")
        }
    }

    fn to_json(&self, topic: &str) -> serde_json::Value {
        let mut report = json!({ "topic": topic });
        if let Some(count) = self.partitions {
            report["partitions"] = json!(count);
        }
        for (key, value) in &self.settings {
            report["configs"][key] = json!(value);
        }
        if !self.deleted_settings.is_empty() {
            report["deleted_configs"] = json!(self.deleted_settings);
        }
        report
    }

    fn to_sentences(&self, topic: &str) -> String {
        let set =
            self.settings.iter().map(|(key, value)| format!("Topic {topic} now has {key}={}.", value.escape_debug()));
        let deleted = self.deleted_settings.iter().map(|key| format!("Topic {topic} no longer sets {key}."));
        let grown = self.partitions.map(|count| format!("Topic {topic} now has {count} partitions."));
        set.chain(deleted).chain(grown).collect::<Vec<_>>().join("\n")
    }
}
