//! The way back from losing the quorum: one stopped controller becomes the only voter of a new one.

use std::path::{Path, PathBuf};

use floodmark_config::NodeConfig;
use floodmark_controller::MetadataBackup;
use floodmark_host::Host;
use floodmark_raft::VoterId;

use super::identity::open_directories;
use super::{NodeError, voter_address};

/// Takes the metadata from `backup`, or else from the node's own files. Returns where those are kept now. Blocks.
pub fn restore(host: &Host, config: &NodeConfig, backup: Option<&Path>) -> Result<Option<PathBuf>, NodeError> {
    let refuse = |problem: String| Err(NodeError::Fatal(problem));
    if !config.roles.controller {
        return refuse("the quorum is restored on a node with the controller role".to_owned());
    }
    let mut directories = open_directories(host, config)?;
    let backup = MetadataBackup::read(&*host.disk, backup.unwrap_or(&config.metadata_dir))?;
    let Some((node, directory)) = directories.node_id().zip(directories.id_of(&config.metadata_dir)) else {
        return refuse("node.id is not set, and the data directory does not say it".to_owned());
    };
    if let Some(ours) = directories.cluster_id().filter(|&ours| ours != backup.cluster_id) {
        return refuse(format!(
            "the backup is of cluster {}, and this node's data of cluster {ours}",
            backup.cluster_id
        ));
    }
    directories.record(node, Some(backup.cluster_id))?;
    let address = voter_address(host, config, node, config.listeners.controller.first().map(|first| &first.advertised));
    Ok(backup.restore(host, config, VoterId { node: node.0, directory: directory.0 }, address.to_string())?)
}
