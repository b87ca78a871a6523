//! `floodmark quorum`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::{Client, QuorumReplica};
use floodmark_controller::MetadataBackup;
use floodmark_host::os::{self, OsDisk};
use floodmark_raft::{OpenStore, SledStore};
use floodmark_wire::NodeId;
use serde_json::json;

use super::connect::ConnectionArgs;
use super::output::{format_count, format_list, format_table};
use super::serve::NodeConfigArgs;
use super::{Confirmation, parse_node_id};

/// Show the metadata quorum, change its voters, raise its format level, and back it up or restore it.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark quorum describe")]
pub struct QuorumCommand {
    #[command(subcommand)]
    action: QuorumAction,
    #[command(flatten)]
    connect: ConnectionArgs,
}

#[derive(Subcommand)]
enum QuorumAction {
    /// Show the voters and observers, and how far behind each is
    #[command(after_help = "Example:\n  floodmark quorum describe --json")]
    Describe,
    /// Give a vote to a running node that has the controller role
    #[command(after_help = "Example:\n  floodmark quorum add 4")]
    Add {
        /// The node's id
        #[arg(value_parser = parse_node_id)]
        node: NodeId,
    },
    /// Take a node's vote, whether it is running or gone
    #[command(after_help = "Example:\n  floodmark quorum remove 4")]
    Remove {
        /// The node's id
        #[arg(value_parser = parse_node_id)]
        node: NodeId,
        #[command(flatten)]
        consent: Confirmation,
    },
    /// Raise the format level once every node runs a new release. Older releases are refused from then on
    #[command(after_help = "Example:\n  floodmark quorum upgrade")]
    Upgrade {
        #[command(flatten)]
        consent: Confirmation,
    },
    /// Copy the metadata from a controller's disk into one file. The node may be running
    #[command(after_help = "Example:\n  floodmark quorum backup floodmark-data/node-1 metadata.backup")]
    Backup {
        /// The controller's metadata.log.dir, or else the first of its log.dirs
        directory: PathBuf,
        /// It must not exist yet
        file: PathBuf,
    },
    /// Make a stopped controller the only voter of a new quorum, after a majority was lost for good
    #[command(after_help = "Example:\n  floodmark quorum restore config/node-1.properties --from metadata.backup")]
    Restore {
        #[command(flatten)]
        node: NodeConfigArgs,
        /// A backup [default: this node's own copy of the metadata]
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        #[command(flatten)]
        consent: Confirmation,
    },
}

impl QuorumCommand {
    pub async fn run(self) -> Result<()> {
        let connect = &self.connect;
        match self.action {
            QuorumAction::Describe => describe(connect, &connect.connect().await?).await,
            QuorumAction::Add { node } => {
                let client = connect.connect().await?;
                client.backoff().retry(|| client.add_voter(node)).await?;
                connect.print_result(&json!({ "node": node, "voter": true }), format!("Node {node} is a voter now."))
            }
            QuorumAction::Remove { node, consent } => {
                let client = connect.connect().await?;
                consent.require(&format!("Take the vote of node {node}?"))?;
                client.remove_voter(node).await?;
                connect.print_result(
                    &json!({ "node": node, "voter": false }),
                    format!("Node {node} is no longer a voter."),
                )
            }
            QuorumAction::Upgrade { consent } => {
                let client = connect.connect().await?;
                let (in_use, newest) =
                    client.fetch_format_levels().await?.context("this cluster has no format level")?;
                if in_use < newest {
                    client.raise_format_level(newest, true).await?;
                    consent.require(&format!(
                        "Raise the format level from {in_use} to {newest}? That cannot be undone."
                    ))?;
                    client.raise_format_level(newest, false).await?;
                }
                connect.print_result(
                    &json!({ "format_level": newest, "raised": in_use < newest }),
                    format!("The format level is {newest}."),
                )
            }
            QuorumAction::Backup { directory, file } => {
                ensure!(!file.exists(), "{} exists already", file.display());
                let backup = MetadataBackup::read(&OsDisk, &directory)?;
                let (cluster, version, topics) = (
                    backup.image.cluster_name().unwrap_or_default(),
                    backup.image.version,
                    backup.image.topics().count(),
                );
                backup.save(&OsDisk, &file)?;
                let sentence = format!(
                    "Saved version {version} of the metadata of cluster {cluster}, with {}.",
                    format_count(topics, "topic")
                );
                connect.print_result(&json!({ "cluster_id": cluster, "version": version, "topics": topics }), sentence)
            }
            QuorumAction::Restore { node, from, consent } => {
                let config = node.read_config()?;
                consent
                    .require("Every node must be stopped, and changes since this metadata are given up. Go ahead?")?;
                let open_store: OpenStore = Box::new(SledStore::open);
                let restored = floodmark_broker::restore(&os::current(), &config, from.as_deref(), &open_store)?;
                let topics = format_count(restored.topic_count, "topic");
                let kept = restored.former_files;
                let old = kept
                    .as_ref()
                    .map_or(String::new(), |path| format!(" Its former quorum files are in {}.", path.display()));
                let sentence = format!(
                    "This node is the only voter now, and its metadata has {topics}.{old} Start it, then the others, and give each controller its vote with `floodmark quorum add`."
                );
                connect.print_result(
                    &json!({ "restored": true, "former_files": kept.map(|path| path.to_string_lossy().into_owned()) }),
                    sentence,
                )
            }
        }
    }
}

async fn describe(connect: &ConnectionArgs, client: &Client) -> Result<()> {
    let (quorum, level) =
        (client.describe_quorum().await?, client.fetch_format_levels().await?.map(|(in_use, _)| in_use));
    let role = |voter: &QuorumReplica| if voter.node == quorum.leader { "leader" } else { "voter" };
    let members = Vec::from_iter(
        quorum
            .voters
            .iter()
            .map(|voter| (voter, role(voter)))
            .chain(quorum.observers.iter().map(|each| (each, "observer"))),
    );
    let lag = |member: &QuorumReplica| member.log_end.map(|end| (quorum.high_watermark - end).max(0));
    let rows = members.iter().map(|(each, role)| {
        [
            each.node.to_string(),
            role.to_string(),
            each.directory_id.to_string(),
            format_list(lag(each)),
            format_list(each.silence_ms),
        ]
    });
    let text = format!(
        "Term {}  format level {}\n{}",
        quorum.leader_epoch,
        format_list(level),
        format_table(["NODE", "ROLE", "DIRECTORY", "LAG", "SILENT MS"], rows)
    );
    let members = members.iter().map(|(each, role)| {
        let (directory, lag) = (each.directory_id.to_string(), lag(each));
        json!({ "node": each.node, "role": role, "directory": directory, "lag": lag, "silent_ms": each.silence_ms })
    });
    let (term, members) = (quorum.leader_epoch, Vec::from_iter(members));
    connect.print_result(
        &json!({ "leader": quorum.leader, "term": term, "format_level": level, "members": members }),
        text,
    )
}
