//! Recovery from the loss of the quorum: one stopped controller becomes the only voter of a new quorum.

use std::path::{Path, PathBuf};

use floodmark_config::NodeConfig;
use floodmark_controller::MetadataBackup;
use floodmark_host::Host;
use floodmark_raft::{OpenStore, VoterId};

use super::identity::open_directories;
use super::{NodeError, voter_address};

/// What [`restore`] did, for the command to report.
pub struct RestoredQuorum {
    /// How many topics the restored metadata has, the internal ones included.
    pub topic_count: usize,
    /// Where the node's former quorum files were quarantined, if it had any.
    pub former_files: Option<PathBuf>,
}

/// Restores the quorum on a stopped controller. The metadata comes from `backup`, or else from what is left of the
/// node's own files. This does blocking I/O.
pub fn restore(
    host: &Host,
    config: &NodeConfig,
    backup: Option<&Path>,
    open_store: &OpenStore,
) -> Result<RestoredQuorum, NodeError> {
    let refuse = |problem: String| Err(NodeError::Fatal(problem));
    if !config.roles.controller {
        return refuse("the quorum can only be restored on a node with the controller role".to_owned());
    }
    let mut directories = open_directories(host, config)?;
    let backup = MetadataBackup::salvage(&*host.disk, backup.unwrap_or(&config.metadata_dir), open_store)?;
    let Some((node, directory)) = directories.node_id().zip(directories.id_of(&config.metadata_dir)) else {
        return refuse("node.id is not set, and the data directory does not record one".to_owned());
    };
    if let Some(own_cluster) = directories.cluster_id().filter(|&own_cluster| own_cluster != backup.cluster_id) {
        return refuse(format!(
            "the backup is of cluster {}, and this node's data of cluster {own_cluster}",
            backup.cluster_id
        ));
    }
    directories.save_identity(node, Some(backup.cluster_id))?;
    let address = voter_address(host, config, node, config.listeners.controller.first().map(|first| &first.advertised));
    let topic_count = backup.image.topic_count();
    let former_files =
        backup.restore(host, config, VoterId { node: node.0, directory: directory.0 }, address.to_string())?;
    Ok(RestoredQuorum { topic_count, former_files })
}
