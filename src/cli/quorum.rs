//! `floodmark quorum`: administers the metadata quorum. `backup` and `restore` work on local files, and the other
//! actions on a running cluster.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use floodmark_client::{Client, QuorumReplica};
use floodmark_controller::MetadataBackup;
use floodmark_host::os::{self, OsDisk};
use floodmark_raft::{OpenStore, SledStore};
use floodmark_wire::{NodeId, printable};
use serde_json::json;

use super::connect::ConnectionArgs;
use super::node_config::NodeConfigArgs;
use super::operator_query::fetch_releases;
use super::output::{format_count, format_list, format_table};
use super::{Confirmation, parse_node_id};

/// Show the metadata quorum, change its voters, raise its format level, and back it up or restore it.
#[derive(Args)]
#[command(after_help = "Example:\n  floodmark quorum describe")]
pub struct QuorumCommand {
    #[command(subcommand)]
    action: QuorumAction,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Subcommand)]
enum QuorumAction {
    /// Show the voters and observers, how far behind each is, and its version
    #[command(after_help = "Example:\n  floodmark quorum describe --json")]
    Describe,
    /// Make a running node a voter. It must have the controller role
    #[command(after_help = "Example:\n  floodmark quorum add 4")]
    Add {
        /// The node's id
        #[arg(value_parser = parse_node_id)]
        node: NodeId,
    },
    /// Remove a node from the voters, whether it is running or not
    #[command(after_help = "Example:\n  floodmark quorum remove 4")]
    Remove {
        /// The node's id
        #[arg(value_parser = parse_node_id)]
        node: NodeId,
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Raise the format level once every node runs a new release. Older releases are refused from then on
    #[command(after_help = "Example:\n  floodmark quorum upgrade")]
    Upgrade {
        #[command(flatten)]
        confirmation: Confirmation,
    },
    /// Copy the metadata from a controller's disk into one file. The node may be running
    #[command(after_help = "Example:\n  floodmark quorum backup floodmark-data/node-1 metadata.backup")]
    Backup {
        /// The controller's metadata.log.dir, or else the first of its log.dirs
        directory: PathBuf,
        /// The backup file to write. It must not exist yet
        file: PathBuf,
    },
    /// Make a stopped controller the only voter of a new quorum, after a majority of the voters was permanently lost
    #[command(after_help = "Example:\n  floodmark quorum restore config/node-1.properties --from metadata.backup")]
    Restore {
        #[command(flatten)]
        node: NodeConfigArgs,
        /// The backup file to restore [default: this node's own copy of the metadata]
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        #[command(flatten)]
        confirmation: Confirmation,
    },
}

impl QuorumCommand {
    pub async fn run(self) -> Result<()> {
        let connection = &self.connection;
        match self.action {
            QuorumAction::Describe => describe(connection, &connection.connect().await?).await,
            QuorumAction::Add { node } => {
                let client = connection.connect().await?;
                client.backoff().retry(|| client.add_voter(node)).await?;
                connection.print_result(&json!({ "node": node, "voter": true }), format!("Node {node} is a voter now."))
            }
            QuorumAction::Remove { node, confirmation } => {
                let client = connection.connect().await?;
                confirmation.require(&format!("Remove node {node} from the voters?"))?;
                client.remove_voter(node).await?;
                connection.print_result(
                    &json!({ "node": node, "voter": false }),
                    format!("Node {node} is no longer a voter."),
                )
            }
            QuorumAction::Upgrade { confirmation } => {
                let client = connection.connect().await?;
                let (in_use, newest) =
                    client.fetch_format_levels().await?.context("this cluster has no format level")?;
                if in_use < newest {
                    // Validate first, so that the user is not asked to confirm something that will be rejected.
                    client.raise_format_level(newest, true).await?;
                    confirmation.require(&format!(
                        "Raise the format level from {in_use} to {newest}? That cannot be undone."
                    ))?;
                    client.raise_format_level(newest, false).await?;
                }
                connection.print_result(
                    &json!({ "format_level": newest, "raised": in_use < newest }),
                    format!("The format level is {newest}."),
                )
            }
            QuorumAction::Backup { directory, file } => {
                ensure!(!file.exists(), "{} exists already", file.display());
                let backup = MetadataBackup::read(&OsDisk, &directory)?;
                let cluster = backup.image.cluster_name().unwrap_or_default();
                let version = backup.image.version;
                let topics = backup.image.topics().count();
                // The backup holds the users' SCRAM credentials, so only its owner may read it.
                rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
                backup.save(&OsDisk, &file)?;
                let sentence = format!(
                    "Saved version {version} of the metadata of cluster {cluster}, with {}.",
                    format_count(topics, "topic")
                );
                connection
                    .print_result(&json!({ "cluster_id": cluster, "version": version, "topics": topics }), sentence)
            }
            QuorumAction::Restore { node, from, confirmation } => {
                let config = node.read_config()?;
                confirmation.require(
                    "Every node must be stopped, and all changes made after this copy of the metadata will be lost. \
                     Go ahead?",
                )?;
                let open_store: OpenStore = Box::new(SledStore::open);
                let restored = floodmark_broker::restore(&os::current(), &config, from.as_deref(), &open_store)?;
                let topics = format_count(restored.topic_count, "topic");
                let former_files = restored.former_files.map(|path| path.to_string_lossy().into_owned());
                let former_files_note = match &former_files {
                    Some(path) => format!(" Its former quorum files are in {path}."),
                    None => String::new(),
                };
                let sentence = format!(
                    "This node is the only voter now, and its metadata has {topics}.{former_files_note} Start it, \
                     then the others, and make each controller a voter with `floodmark quorum add`."
                );
                connection.print_result(&json!({ "restored": true, "former_files": former_files }), sentence)
            }
        }
    }
}

async fn describe(connection: &ConnectionArgs, client: &Client) -> Result<()> {
    let quorum = client.describe_quorum().await?;
    let level = client.fetch_format_levels().await?.map(|(in_use, _)| in_use);
    let releases = fetch_releases(client).await;
    let role = |voter: &QuorumReplica| if voter.node == quorum.leader { "leader" } else { "voter" };
    let voters = quorum.voters.iter().map(|voter| (voter, role(voter)));
    let observers = quorum.observers.iter().map(|observer| (observer, "observer"));
    let members = Vec::from_iter(voters.chain(observers));
    let lag = |member: &QuorumReplica| member.log_end.map(|end| (quorum.high_watermark - end).max(0));
    let rows = members.iter().map(|(member, role)| {
        [
            member.node.to_string(),
            role.to_string(),
            member.directory_id.to_string(),
            format_list(lag(member)),
            format_list(member.silence_ms),
            format_list(releases.get(&member.node).map(|release| printable(release))),
        ]
    });
    let text = format!(
        "Term {}  format level {}\n{}",
        quorum.leader_epoch,
        format_list(level),
        format_table(["NODE", "ROLE", "DIRECTORY", "LAG", "SILENT MS", "VERSION"], rows)
    );
    let members = members.iter().map(|(member, role)| {
        json!({
            "node": member.node,
            "role": role,
            "directory": member.directory_id.to_string(),
            "lag": lag(member),
            "silent_ms": member.silence_ms,
            "version": releases.get(&member.node),
        })
    });
    let members = Vec::from_iter(members);
    let term = quorum.leader_epoch;
    connection.print_result(
        &json!({ "leader": quorum.leader, "term": term, "format_level": level, "members": members }),
        text,
    )
}
