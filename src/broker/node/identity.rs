//! A node's identity: its node id, its directory ids, and the cluster that its data belongs to.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use floodmark_config::NodeConfig;
use floodmark_controller::{ControlPlane, ControllerClient, Formatted};
use floodmark_host::Host;
use floodmark_metadata::MetadataPosition;
use floodmark_metadata::decide::GenerateNodeId;
use floodmark_storage::formatted::{BOOTSTRAP_FILE, FormatStep, read_format_step};
use floodmark_storage::{DataDirs, DirectoryError};
use floodmark_wire::{ClusterId, DirectoryId, NodeId};
use parking_lot::Mutex;

use super::{NodeError, decode_bootstrap_users, position_file};

/// The identity stored in the node's directories. It also holds their locks, for as long as it exists.
pub struct NodeIdentity {
    control: ControlPlane,
    directories: Arc<Mutex<DataDirs>>,
    /// The metadata position that each log directory had saved before this start.
    pub saved_metadata_positions: BTreeMap<PathBuf, MetadataPosition>,
}

impl NodeIdentity {
    /// Locks the directories, reads the identity from them, and tells the control plane how much metadata the node had
    /// already acted on.
    pub async fn open(control: &ControlPlane) -> Result<Self, NodeError> {
        let host = control.host.clone();
        let config = control.config.clone();
        let open = move || -> Result<DataDirs, NodeError> {
            let mut directories = open_directories(&host, &config)?;
            // A controller with no configured id is a quorum by itself, so there is nobody to ask for an id.
            if directories.node_id().is_none() && config.roles.controller {
                directories.save_identity(config.reserved_max_id.next(), None)?;
            }
            Ok(directories)
        };
        let directories = control.host.blocking(open).await?;
        if let Some(id) = directories.cluster_id() {
            check_expected_cluster_id(control, id, "this node's data is")?;
            control.peers.join_cluster(id);
        } else {
            let reader = control.clone();
            control.host.blocking(move || load_format_step(&reader)).await?;
        }
        let directories = Arc::new(Mutex::new(directories));
        let mut identity = Self { control: control.clone(), directories, saved_metadata_positions: BTreeMap::new() };
        let disk = control.host.disk.clone();
        let log_directories = identity.working_log_directories();
        let id = identity.node_id();
        let load = move || {
            let positions = position_file::load_positions(&*disk, &log_directories);
            (position_file::newest_acted_on(&*disk, &log_directories, &positions, id), positions)
        };
        let (acted_on, positions) = control.host.blocking(load).await;
        identity.saved_metadata_positions = positions;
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
            .expect("a controller does not start without its metadata directory")
    }

    pub fn log_directory_ids(&self) -> Vec<DirectoryId> {
        let directories = self.directories.lock();
        self.control.config.log_dirs.iter().filter_map(|path| directories.id_of(path)).collect()
    }

    /// The log directories that have not failed. Empty on a node without the broker role.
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

    /// Checks that the quorum's cluster is this node's, and records it in the directories. Returns the node id, which
    /// the controller generates if the node has none.
    pub async fn bind_to_cluster(
        &mut self,
        cluster_id: ClusterId,
        controller_client: &ControllerClient,
    ) -> Result<NodeId, NodeError> {
        if let Some(own_cluster) = self.control.peers.cluster_id().filter(|&own_cluster| own_cluster != cluster_id) {
            return Err(NodeError::Fatal(foreign_cluster_message(&self.control, own_cluster, cluster_id)));
        }
        check_expected_cluster_id(&self.control, cluster_id, "the quorum is")?;
        self.control.peers.join_cluster(cluster_id);
        let id = match self.node_id() {
            Some(id) => id,
            None => {
                let request = GenerateNodeId {
                    directory: self.log_directory_ids()[0],
                    above: self.control.config.reserved_max_id,
                };
                let (id, _) = controller_client.submit(request).await?;
                id
            }
        };
        let directories = self.directories.clone();
        self.control.host.blocking(move || directories.lock().save_identity(id, Some(cluster_id))).await?;
        Ok(id)
    }
}

/// Tells the control plane what a format step has left in the node's directories, if there was one. This does blocking
/// I/O.
fn load_format_step(control: &ControlPlane) -> Result<(), NodeError> {
    let config = &control.config;
    let path = if config.roles.controller { &config.metadata_dir } else { &config.log_dirs[0] };
    // A log directory that has failed has been reported already, and only a controller needs to read this.
    let step = match read_format_step(&*control.host.disk, path) {
        Err(_) if !config.roles.controller => None,
        step => step?,
    };
    let Some(FormatStep { cluster_name, bootstrap_batches }) = step else { return Ok(()) };
    check_expected_cluster_id(control, ClusterId::from_name(&cluster_name), "the format step has made this node part")?;
    let damaged = |problem| NodeError::Fatal(format!("{} is damaged: {problem}", path.join(BOOTSTRAP_FILE).display()));
    let users = decode_bootstrap_users(bootstrap_batches.into()).map_err(damaged)?;
    control.formatted.get_or_init(|| Formatted { cluster_name, users });
    Ok(())
}

/// Fails if the settings or a format step name a cluster other than `found`. `subject` says, for the message, where that
/// id was found.
fn check_expected_cluster_id(control: &ControlPlane, found: ClusterId, subject: &str) -> Result<(), NodeError> {
    let source =
        if control.config.cluster_name.is_some() { "cluster.id or CLUSTER_ID" } else { "the format step's cluster id" };
    match control.expected_cluster_name().filter(|name| ClusterId::from_name(name) != found) {
        Some(name) => Err(NodeError::Fatal(format!(
            "{source} is {name:?}, and {subject} of another cluster, {found}; nothing was deleted"
        ))),
        None => Ok(()),
    }
}

/// Opens and locks the directories that the node's roles need. A log directory may have failed, unless it is the only
/// one or also holds the quorum's files. This does blocking I/O.
pub fn open_directories(host: &Host, config: &NodeConfig) -> Result<DataDirs, DirectoryError> {
    let mut paths = if config.roles.broker { config.log_dirs.clone() } else { Vec::new() };
    let may_fail =
        |path: &&PathBuf| config.log_dirs.len() > 1 && !(config.roles.controller && **path == config.metadata_dir);
    let optional_paths = Vec::from_iter(paths.iter().filter(may_fail).cloned());
    if config.roles.controller && !paths.contains(&config.metadata_dir) {
        paths.push(config.metadata_dir.clone());
    }
    let directories = DataDirs::open(host, &paths, &optional_paths, config.node_id)?;
    refuse_copied_log_directories(&directories, &config.log_dirs)?;
    match directories.failed() {
        failed @ [first, ..] if failed.len() == config.log_dirs.len() => Err(DirectoryError::Foreign {
            path: first.clone(),
            problem: "has failed, and so has every other directory in log.dirs".to_owned(),
        }),
        _ => Ok(directories),
    }
}

/// Fails if two log directories have the same id. A directory's id is what shows that it has gone missing. With a copy
/// standing in for it, the replicas that were only in that directory would start again empty.
fn refuse_copied_log_directories(directories: &DataDirs, log_dirs: &[PathBuf]) -> Result<(), DirectoryError> {
    let mut paths_by_id = BTreeMap::new();
    for path in log_dirs {
        if let Some(id) = directories.id_of(path)
            && let Some(first) = paths_by_id.insert(id, path)
        {
            return Err(DirectoryError::SameId { first: first.clone(), second: path.clone() });
        }
    }
    Ok(())
}

/// Stops the node once a majority of its initial voters turn out to belong to another cluster. A single such voter is
/// not enough: it is the misconfigured one, and stops itself.
pub async fn stop_if_cluster_is_foreign(control: ControlPlane) {
    let initial_voters = &control.config.initial_voters;
    let mut foreign_nodes = control.peers.foreign_cluster_nodes();
    let majority_cluster = foreign_nodes.wait_for(|foreign_nodes| {
        let ids: Vec<_> = initial_voters.iter().filter_map(|voter| foreign_nodes.get(&voter.address)).collect();
        let has_majority = |id| 2 * ids.iter().filter(|&&other| other == id).count() > initial_voters.len();
        ids.iter().copied().find(|&id| has_majority(id)).copied()
    });
    let quorum_cluster = majority_cluster.await;
    control.fatal.raise(foreign_cluster_message(
        &control,
        control.peers.cluster_id().unwrap_or_default(),
        quorum_cluster,
    ));
}

fn foreign_cluster_message(control: &ControlPlane, own_cluster: ClusterId, quorum_cluster: ClusterId) -> String {
    let config = &control.config;
    let path = if config.roles.broker { &config.log_dirs[0] } else { &config.metadata_dir }.display();
    format!(
        "the data directory {path} belongs to cluster {own_cluster}, and the quorum is that of cluster \
         {quorum_cluster}; nothing was deleted"
    )
}
