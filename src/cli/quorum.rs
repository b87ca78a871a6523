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

use super::connect::Connect;
use super::output::{counted, list, table};
use super::serve::NodeFile;
use super::{Consent, parse_node};

/// Show the metadata quorum, change its voters, raise its format level, and back it up or restore it.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark quorum describe")]
pub struct Quorum {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum Action {
    /// Show the voters and observers, and how far behind each is
    #[command(after_help = "Example:\n  floodmark quorum describe --json")]
    Describe,
    /// Give a vote to a running node that has the controller role
    #[command(after_help = "Example:\n  floodmark quorum add 4")]
    Add {
        /// The node's id
        #[arg(value_parser = parse_node)]
        node: NodeId,
    },
    /// Take a node's vote, whether it is running or gone
    #[command(after_help = "Example:\n  floodmark quorum remove 4")]
    Remove {
        /// The node's id
        #[arg(value_parser = parse_node)]
        node: NodeId,
        #[command(flatten)]
        consent: Consent,
    },
    /// Raise the format level once every node runs a new release. Older releases are refused from then on
    #[command(after_help = "Example:\n  floodmark quorum upgrade")]
    Upgrade {
        #[command(flatten)]
        consent: Consent,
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
        node: NodeFile,
        /// A backup [default: this node's own copy of the metadata]
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        #[command(flatten)]
        consent: Consent,
    },
}

impl Quorum {
    pub async fn run(self) -> Result<()> {
        let connect = &self.connect;
        match self.action {
            Action::Describe => describe(connect, &connect.client().await?).await,
            Action::Add { node } => {
                let client = connect.client().await?;
                client.backoff().retry(|| client.add_voter(node)).await?;
                connect.show(&json!({ "node": node, "voter": true }), format!("Node {node} is a voter now."))
            }
            Action::Remove { node, consent } => {
                let client = connect.client().await?;
                consent.require(&format!("Take the vote of node {node}?"))?;
                client.remove_voter(node).await?;
                connect.show(&json!({ "node": node, "voter": false }), format!("Node {node} is no longer a voter."))
            }
            Action::Upgrade { consent } => {
                let client = connect.client().await?;
                let (in_use, newest) = client.format_levels().await?.context("this cluster has no format level")?;
                if in_use < newest {
                    client.raise_format(newest, true).await?;
                    consent.require(&format!(
                        "Raise the format level from {in_use} to {newest}? That cannot be undone."
                    ))?;
                    client.raise_format(newest, false).await?;
                }
                connect.show(
                    &json!({ "format_level": newest, "raised": in_use < newest }),
                    format!("The format level is {newest}."),
                )
            }
            Action::Backup { directory, file } => {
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
                    counted(topics, "topic")
                );
                connect.show(&json!({ "cluster_id": cluster, "version": version, "topics": topics }), sentence)
            }
            Action::Restore { node, from, consent } => {
                let config = node.read()?;
                consent
                    .require("Every node must be stopped, and changes since this metadata are given up. Go ahead?")?;
                let open_store: OpenStore = Box::new(SledStore::open);
                let restored = floodmark_broker::restore(&os::current(), &config, from.as_deref(), &open_store)?;
                let topics = counted(restored.topic_count, "topic");
                let kept = restored.former_files;
                let old = kept
                    .as_ref()
                    .map_or(String::new(), |path| format!(" Its former quorum files are in {}.", path.display()));
                let sentence = format!(
                    "This node is the only voter now, and its metadata has {topics}.{old} Start it, then the others, and give each controller its vote with `floodmark quorum add`."
                );
                connect.show(
                    &json!({ "restored": true, "former_files": kept.map(|path| path.to_string_lossy().into_owned()) }),
                    sentence,
                )
            }
        }
    }
}

async fn describe(connect: &Connect, client: &Client) -> Result<()> {
    let (quorum, level) = (client.describe_quorum().await?, client.format_levels().await?.map(|(in_use, _)| in_use));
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
        [each.node.to_string(), role.to_string(), each.directory.to_string(), list(lag(each)), list(each.silence_ms)]
    });
    let text = format!(
        "Term {}  format level {}\n{}",
        quorum.leader_epoch,
        list(level),
        table(["NODE", "ROLE", "DIRECTORY", "LAG", "SILENT MS"], rows)
    );
    let members = members.iter().map(|(each, role)| {
        let (directory, lag) = (each.directory.to_string(), lag(each));
        json!({ "node": each.node, "role": role, "directory": directory, "lag": lag, "silent_ms": each.silence_ms })
    });
    let (term, members) = (quorum.leader_epoch, Vec::from_iter(members));
    connect.show(&json!({ "leader": quorum.leader, "term": term, "format_level": level, "members": members }), text)
}
