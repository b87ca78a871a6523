//! Views of the brokers, their data directories, and the controller quorum.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_controller::QuorumReport;
use floodmark_host::Address;
use floodmark_metadata::{BrokerRegistration, BrokerState};
use floodmark_security::{Operation, Resource};
use floodmark_share::DeadLetterProblem;
use floodmark_wire::{ApiError, ErrorCode, NodeId, RELEASE};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::peer_requests::InspectionRequest;
use crate::{AuthorizedView, HealthProblem, Inspector};

const DESCRIBE_QUORUM_TIMEOUT: Duration = Duration::from_millis(600);
const DISK_TIMEOUT: Duration = Duration::from_millis(400);

/// One registered broker, as a caller may see it.
pub struct BrokerView {
    pub id: NodeId,
    pub state: BrokerState,
    /// Whether it is active and, if this node can ask brokers, has answered.
    pub is_up: bool,
    pub rack: Option<String>,
    /// The addresses of all its listeners if the caller may describe the cluster. Otherwise only that of the listener
    /// whose security settings the HTTP listener follows.
    pub addresses: Vec<Address>,
    /// `None` if the broker has not responded.
    pub report: Option<BrokerReport>,
    /// How many partitions the broker leads. This and `replica_count` cover only the topics that the caller may
    /// describe.
    pub leader_count: usize,
    pub replica_count: usize,
}

/// What a node says of itself.
#[derive(Serialize, Deserialize)]
pub struct BrokerReport {
    /// The version of Floodmark that it runs.
    pub release: String,
    pub console_url: Option<String>,
    /// `None` if its disks do not respond. This and both lists of problems are empty unless they were asked for.
    pub directories: Option<Vec<DirectoryView>>,
    pub storage_problems: Vec<HealthProblem>,
    /// No ACLs have been applied to these.
    pub(crate) dead_letter_problems: Vec<DeadLetterProblem>,
    /// Whether it is moving a replica between its log directories.
    pub is_moving_logs: bool,
}

/// One data directory of a node.
#[derive(Clone, Serialize, Deserialize)]
pub struct DirectoryView {
    pub path: String,
    pub has_failed: bool,
    /// The usable and the total bytes of its file system, if they are known.
    pub space: Option<(u64, u64)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BrokerReportRequest {
    pub with_storage: bool,
}

impl InspectionRequest for BrokerReportRequest {
    type Response = BrokerReport;

    async fn handle(self, inspector: &Arc<Inspector>) -> Option<BrokerReport> {
        let (directories, storage_problems) = if self.with_storage {
            tokio::join!(biased; inspector.run_disk_job(Inspector::measure_directories), inspector.storage_problems())
        } else {
            (Some(Vec::new()), Vec::new())
        };
        Some(BrokerReport {
            release: RELEASE.to_owned(),
            console_url: inspector.console_url.get().cloned(),
            directories,
            storage_problems,
            dead_letter_problems: if self.with_storage { inspector.dead_letter_problems() } else { Vec::new() },
            is_moving_logs: inspector.broker.get().is_some_and(|broker| broker.replicas.has_directory_moves()),
        })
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
            has_failed: space.is_none(),
            space: space.map(|space| (space.usable_bytes, space.total_bytes)),
        });
        directories.collect()
    }

    /// Asks the active controller for the state of the quorum.
    pub(crate) async fn describe_quorum(&self) -> Result<QuorumReport, ApiError> {
        let no_controller = || {
            ApiError::new(
                ErrorCode::RequestTimedOut,
                "No controller answers. A majority of the voters must be running and reachable.",
            )
        };
        let controller_client = &self.started_node.get().ok_or_else(no_controller)?.controller_client;
        timeout(DESCRIBE_QUORUM_TIMEOUT, controller_client.describe_quorum()).await.map_err(|_| no_controller())?
    }
}

impl AuthorizedView {
    /// All registered brokers, including those that are down. The cost grows with the number of partitions.
    pub(crate) fn broker_views(&self, mut reports: BTreeMap<NodeId, BrokerReport>) -> Vec<BrokerView> {
        let mut leader_counts = BTreeMap::<_, usize>::new();
        let mut replica_counts = BTreeMap::<_, usize>::new();
        for (_, partition) in self.visible_topics().flat_map(|topic| self.image.partitions_of(topic.id, 0)) {
            if let Some(leader) = partition.leader {
                *leader_counts.entry(leader).or_default() += 1;
            }
            for &replica in &partition.replicas {
                *replica_counts.entry(replica).or_default() += 1;
            }
        }
        let may_describe_cluster = self.is_allowed(Operation::Describe, Resource::Cluster);
        let http = &self.inspector.config().http;
        let is_listener_visible =
            |name: &String| may_describe_cluster || http.iter().any(|http| http.listener_name == *name);
        let can_ask_brokers = self.inspector.broker.get().is_some();
        let broker_view = |record: &Arc<BrokerRegistration>| {
            let endpoints = record.endpoints.iter().filter(|(name, _)| is_listener_visible(name));
            BrokerView {
                id: record.id,
                state: record.state,
                is_up: record.state == BrokerState::Active && (reports.contains_key(&record.id) || !can_ask_brokers),
                rack: record.rack.clone(),
                addresses: endpoints.map(|(_, address)| address.clone()).collect(),
                report: reports.remove(&record.id),
                leader_count: leader_counts.get(&record.id).copied().unwrap_or(0),
                replica_count: replica_counts.get(&record.id).copied().unwrap_or(0),
            }
        };
        self.image.registered_brokers().map(broker_view).collect()
    }

    /// The URLs of the other brokers' consoles, which a page offers if this node stops responding.
    pub async fn other_console_urls(&self) -> Vec<String> {
        let responses = self.inspector.request_from_all(BrokerReportRequest { with_storage: false }).await;
        responses
            .into_iter()
            .filter(|(id, _)| Some(*id) != self.inspector.node_id())
            .filter_map(|(_, report)| report?.console_url)
            .collect()
    }

    /// The version of Floodmark that each node runs, as far as the nodes and the controller say now.
    pub(crate) async fn releases(&self) -> Result<BTreeMap<NodeId, String>, ApiError> {
        self.require_permission(Operation::Describe, Resource::Cluster)?;
        let reports = self.inspector.request_from_all(BrokerReportRequest { with_storage: false });
        let (reports, quorum) = tokio::join!(biased; reports, self.inspector.describe_quorum());
        let members = quorum.into_iter().flat_map(|quorum| quorum.voters.into_iter().chain(quorum.observers));
        let of_controllers = members.filter_map(|member| Some((member.id, member.release?)));
        let of_brokers = reports.into_iter().filter_map(|(id, report)| Some((id, report?.release)));
        Ok(of_controllers.chain(of_brokers).collect())
    }
}
