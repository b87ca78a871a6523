//! Which node this is, and of which cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_config::NodeConfig;
use floodmark_controller::{ControlPlane, ControllerClient};
use floodmark_host::Host;
use floodmark_metadata::MetadataPosition;
use floodmark_metadata::decide::GenerateNodeId;
use floodmark_storage::{DataDirs, DirectoryError};
use floodmark_wire::{ClusterId, DirectoryId, NodeId};
use parking_lot::Mutex;

use super::{NodeError, position_file};

/// Holds the locks of the node's directories.
pub struct NodeIdentity {
    control: ControlPlane,
    directories: Arc<Mutex<DataDirs>>,
    /// The newest metadata that each log directory had noted before this start.
    pub saved_metadata_positions: BTreeMap<PathBuf, MetadataPosition>,
}

impl NodeIdentity {
    pub async fn open(control: &ControlPlane) -> Result<Self, NodeError> {
        let (host, config) = (control.host.clone(), control.config.clone());
        let open = move || -> Result<DataDirs, NodeError> {
            let mut directories = open_directories(&host, &config)?;
            // A controller without an id is its own quorum, so there is nobody to ask for one.
            if directories.node_id().is_none() && config.roles.controller {
                directories.save_identity(config.reserved_max_id.next(), None)?;
            }
            Ok(directories)
        };
        let directories = control.host.blocking(open).await?;
        if let Some(id) = directories.cluster_id() {
            check_configured_cluster_id(&control.config, id, "this node's data is")?;
            control.peers.join_cluster(id);
        }
        let directories = Arc::new(Mutex::new(directories));
        let mut identity = Self { control: control.clone(), directories, saved_metadata_positions: BTreeMap::new() };
        let disk = control.host.disk.clone();
        let log_directories = identity.working_log_directories();
        let id = identity.node_id();
        let load = move || {
            let noted = position_file::load_positions(&*disk, &log_directories);
            (position_file::newest_acted_on(&*disk, &log_directories, &noted, id), noted)
        };
        let (acted_on, noted_positions) = control.host.blocking(load).await;
        identity.saved_metadata_positions = noted_positions;
        control.metadata.resume_from(acted_on);
        Ok(identity)
    }

    pub fn node_id(&self) -> Option<NodeId> {
        self.directories.lock().node_id()
    }

    pub fn metadata_directory_id(&self) -> DirectoryId {
        self.directories
            .lock()
            .id_of(&self.control.config.metadata_dir)
            .expect("a controller does not start without it")
    }

    pub fn log_directory_ids(&self) -> Vec<DirectoryId> {
        let directories = self.directories.lock();
        self.control.config.log_dirs.iter().filter_map(|path| directories.id_of(path)).collect()
    }

    /// Empty without the broker role.
    pub fn working_log_directories(&self) -> Vec<PathBuf> {
        let config = &self.control.config;
        let directories = self.directories.lock();
        config
            .log_dirs
            .iter()
            .filter(|path| config.roles.broker && directories.id_of(path).is_some())
            .cloned()
            .collect()
    }

    pub fn failed_directories(&self) -> Vec<PathBuf> {
        self.directories.lock().failed().to_vec()
    }

    /// Ties the directories to the cluster that the quorum has turned out to be, and gets an id if there is none.
    pub async fn bind_to_cluster(
        &mut self,
        cluster_id: ClusterId,
        link: &ControllerClient,
    ) -> Result<NodeId, NodeError> {
        if let Some(ours) = self.control.peers.cluster_id().filter(|&ours| ours != cluster_id) {
            return Err(NodeError::Fatal(foreign_cluster_message(&self.control, ours, cluster_id)));
        }
        check_configured_cluster_id(&self.control.config, cluster_id, "the quorum is")?;
        self.control.peers.join_cluster(cluster_id);
        let id = match self.node_id() {
            Some(id) => id,
            None => {
                link.submit(GenerateNodeId {
                    directory: self.log_directory_ids()[0],
                    above: self.control.config.reserved_max_id,
                })
                .await?
                .0
            }
        };
        let directories = self.directories.clone();
        self.control.host.blocking(move || directories.lock().save_identity(id, Some(cluster_id))).await?;
        Ok(id)
    }
}

fn check_configured_cluster_id(config: &NodeConfig, found: ClusterId, what: &str) -> Result<(), NodeError> {
    match config.cluster_name.as_deref().filter(|name| ClusterId::from_name(name) != found) {
        Some(name) => Err(NodeError::Fatal(format!(
            "cluster.id or CLUSTER_ID is {name:?}, and {what} of another cluster, {found}; nothing was deleted"
        ))),
        None => Ok(()),
    }
}

/// Blocks.
pub fn open_directories(host: &Host, config: &NodeConfig) -> Result<DataDirs, DirectoryError> {
    let mut paths = if config.roles.broker { config.log_dirs.clone() } else { Vec::new() };
    let is_dispensable =
        |path: &&PathBuf| config.log_dirs.len() > 1 && !(config.roles.controller && **path == config.metadata_dir);
    let dispensable = Vec::from_iter(paths.iter().filter(is_dispensable).cloned());
    if config.roles.controller && !paths.contains(&config.metadata_dir) {
        paths.push(config.metadata_dir.clone());
    }
    let directories = DataDirs::open(host, &paths, &dispensable, config.node_id)?;
    match directories.failed() {
        failed @ [first, ..] if failed.len() == config.log_dirs.len() => Err(DirectoryError::Foreign {
            path: first.clone(),
            problem: "has failed, as have all of log.dirs".to_owned(),
        }),
        _ => Ok(directories),
    }
}

/// Stops the node once most of its founders prove to be of another cluster. A lone stranger stops only itself.
pub async fn stop_if_cluster_is_foreign(control: ControlPlane) {
    let (seeds, mut strangers) = (&control.config.initial_voters, control.peers.foreign_cluster_nodes());
    let theirs = strangers.wait_for(|strangers| {
        let ids: Vec<_> = seeds.iter().filter_map(|seed| strangers.get(&seed.address)).collect();
        ids.iter().find(|&id| 2 * ids.iter().filter(|&other| other == id).count() > seeds.len()).map(|&&id| id)
    });
    let theirs = theirs.await;
    control.fatal.raise(foreign_cluster_message(&control, control.peers.cluster_id().unwrap_or_default(), theirs));
}

fn foreign_cluster_message(control: &ControlPlane, ours: ClusterId, theirs: ClusterId) -> String {
    let config = &control.config;
    let path = if config.roles.broker { &config.log_dirs[0] } else { &config.metadata_dir }.display();
    format!(
        "the data directory {path} belongs to cluster {ours}, and the quorum is that of cluster {theirs}; nothing was deleted"
    )
}
