//! Views of the brokers, their data directories, and the controller quorum.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_controller::QuorumReport;
use floodmark_host::Address;
use floodmark_metadata::{BrokerRegistration, BrokerState};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, NodeId};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, Inspector};

const DESCRIBE_QUORUM_TIMEOUT: Duration = Duration::from_millis(600);
const DISK_TIMEOUT: Duration = Duration::from_millis(400);

/// One registered broker, as a caller may see it.
pub struct BrokerView {
    pub id: NodeId,
    pub state: BrokerState,
    pub rack: Option<String>,
    /// The addresses of all its listeners if the caller may describe the cluster. Otherwise only that of the listener
    /// whose security settings the HTTP listener follows.
    pub addresses: Vec<Address>,
    pub has_responded: bool,
    /// The URL of the broker's console, if it has one and has responded.
    pub console_url: Option<String>,
    /// Empty unless the caller may describe the cluster. `None` if the broker or its disks do not respond.
    pub directories: Option<Vec<DirectoryView>>,
    /// How many partitions the broker leads. This and `replica_count` cover only the topics that the caller may
    /// describe.
    pub leader_count: usize,
    pub replica_count: usize,
}

/// One data directory of a node.
#[derive(Serialize, Deserialize)]
pub struct DirectoryView {
    pub path: String,
    /// The usable and the total bytes of its file system. `None` if the directory has failed.
    pub space: Option<(u64, u64)>,
}

/// Asks a node for the URL of its console and, optionally, for its data directories.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BrokerInfoRequest {
    with_directories: bool,
}

impl InspectionRequest for BrokerInfoRequest {
    type Response = (Option<String>, Option<Vec<DirectoryView>>);

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<Self::Response> {
        let directories = if self.with_directories {
            inspector.run_disk_job(Inspector::measure_directories).await
        } else {
            Some(Vec::new())
        };
        Some((inspector.console_url.get().cloned(), directories))
    }
}

impl Inspector {
    /// Runs `work`, which may block on a disk, in the blocking pool. Returns `None` after [`DISK_TIMEOUT`].
    pub(crate) async fn run_disk_job<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let this = self.clone();
        timeout(DISK_TIMEOUT, self.host.blocking_with_permit(&self.disk_job_permit, move || work(&this))).await.ok()
    }

    /// Measures the free space of the log directories, and of a controller's metadata directory. This blocks on the
    /// disks.
    pub(crate) fn measure_directories(&self) -> Vec<DirectoryView> {
        let config = &self.control.config;
        let mut spaces = self.broker.get().map(|broker| broker.replicas.directory_spaces()).unwrap_or_default();
        if config.roles.controller && spaces.iter().all(|(path, _)| *path != config.metadata_dir) {
            spaces.push((config.metadata_dir.clone(), self.host.disk.space(&config.metadata_dir).ok()));
        }
        let directories = spaces.into_iter().map(|(path, space)| DirectoryView {
            path: path.display().to_string(),
            space: space.map(|space| (space.usable_bytes, space.total_bytes)),
        });
        directories.collect()
    }
}

impl AuthorizedView {
    /// All registered brokers, including those that are down.
    pub async fn brokers(&self) -> Vec<BrokerView> {
        let count_by_broker = |view: &Self| {
            // For each broker, how many partitions it leads and how many replicas it has.
            let mut counts = BTreeMap::<_, (usize, usize)>::new();
            for (_, partition) in view.visible_topics().flat_map(|topic| view.image.partitions_of(topic.id, 0)) {
                if let Some(leader) = partition.leader {
                    counts.entry(leader).or_default().0 += 1;
                }
                for &replica in &partition.replicas {
                    counts.entry(replica).or_default().1 += 1;
                }
            }
            counts
        };
        let may_describe_cluster = self.is_allowed(Operation::Describe, Resource::Cluster);
        let request = BrokerInfoRequest { with_directories: may_describe_cluster };
        let http = &self.inspector.config().http;
        let is_listener_visible =
            |name: &String| may_describe_cluster || http.iter().any(|http| http.listener_name == *name);
        let (counts, responses) =
            tokio::join!(biased; self.run_blocking(count_by_broker), self.inspector.request_from_all(request));
        let mut responses = BTreeMap::from_iter(responses);
        let broker_view = |record: &Arc<BrokerRegistration>| {
            let response = responses.remove(&record.id).flatten();
            let has_responded = response.is_some();
            let (console_url, directories) = response.unwrap_or_default();
            let (leader_count, replica_count) = counts.get(&record.id).copied().unwrap_or_default();
            let endpoints = record.endpoints.iter().filter(|(name, _)| is_listener_visible(name));
            let addresses = endpoints.map(|(_, address)| address.clone()).collect();
            BrokerView {
                id: record.id,
                state: record.state,
                rack: record.rack.clone(),
                addresses,
                has_responded,
                console_url,
                directories,
                leader_count,
                replica_count,
            }
        };
        self.image.registered_brokers().map(broker_view).collect()
    }

    /// The URLs of the other brokers' consoles, which a page offers if this node stops responding.
    pub async fn other_console_urls(&self) -> Vec<String> {
        let responses = self.inspector.request_from_all(BrokerInfoRequest { with_directories: false }).await;
        responses
            .into_iter()
            .filter(|(id, _)| Some(*id) != self.inspector.node_id())
            .filter_map(|(_, response)| response?.0)
            .collect()
    }

    /// Asks the active controller for the state of the quorum.
    pub async fn quorum(&self) -> Result<QuorumReport, ApiError> {
        self.require_permission(Operation::Describe, Resource::Cluster)?;
        let no_controller = || {
            ApiError::new(
                ErrorCode::RequestTimedOut,
                "No controller answers. A majority of the voters must be running and reachable.",
            )
        };
        let controller_client = &self.inspector.started_node.get().ok_or_else(no_controller)?.controller_client;
        timeout(DESCRIBE_QUORUM_TIMEOUT, controller_client.describe_quorum()).await.map_err(|_| no_controller())?
    }
}
