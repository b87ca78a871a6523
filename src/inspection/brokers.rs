//! The brokers and the quorum.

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

pub struct BrokerView {
    pub id: NodeId,
    pub state: BrokerState,
    pub rack: Option<String>,
    /// All of them for those who may describe the cluster, and otherwise that of the listener which HTTP follows.
    pub addresses: Vec<Address>,
    pub has_responded: bool,
    /// That of its console.
    pub console_url: Option<String>,
    /// Empty for those who may not describe the cluster. `None` if its disks do not answer.
    pub directories: Option<Vec<DirectoryView>>,
    /// Among the topics that the caller may describe.
    pub leader_count: usize,
    pub replica_count: usize,
}

#[derive(Serialize, Deserialize)]
pub struct DirectoryView {
    pub path: String,
    /// The usable bytes of its file system, and the total. `None` if it has failed.
    pub space: Option<(u64, u64)>,
}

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
    /// For work that a hung disk would hold up.
    pub(crate) async fn run_disk_job<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let this = self.clone();
        timeout(DISK_TIMEOUT, self.host.blocking_with_permit(&self.disk_job_permit, move || work(&this))).await.ok()
    }

    /// Blocks.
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
    pub async fn brokers(&self) -> Vec<BrokerView> {
        let count = |sight: &Self| {
            let mut counts = BTreeMap::<_, (usize, usize)>::new();
            for (_, partition) in sight.visible_topics().flat_map(|topic| sight.image.partitions_of(topic.id, 0)) {
                partition.leader.into_iter().for_each(|id| counts.entry(id).or_default().0 += 1);
                partition.replicas.iter().for_each(|&id| counts.entry(id).or_default().1 += 1);
            }
            counts
        };
        let sees_cluster = self.is_allowed(Operation::Describe, Resource::Cluster);
        let (report, http) = (BrokerInfoRequest { with_directories: sees_cluster }, &self.inspector.config().http);
        let is_seen = |name: &String| sees_cluster || http.iter().any(|http| http.listener_name == *name);
        let (counts, reports) = tokio::join!(biased; self.run_blocking(count), self.inspector.request_from_all(report));
        let mut reports = BTreeMap::from_iter(reports);
        let view = |record: &Arc<BrokerRegistration>| {
            let (report, counts) = (reports.remove(&record.id).flatten(), counts.get(&record.id));
            let (has_answered, (url, directories)) = (report.is_some(), report.unwrap_or_default());
            let (leaderships, replicas) = counts.copied().unwrap_or_default();
            let addresses =
                record.endpoints.iter().filter(|(name, _)| is_seen(name)).map(|(_, at)| at.clone()).collect();
            let (id, state, rack) = (record.id, record.state, record.rack.clone());
            BrokerView {
                id,
                state,
                rack,
                addresses,
                has_responded: has_answered,
                console_url: url,
                directories,
                leader_count: leaderships,
                replica_count: replicas,
            }
        };
        self.image.registered_brokers().map(view).collect()
    }

    /// Where the other brokers' consoles are.
    pub async fn other_console_urls(&self) -> Vec<String> {
        let reports = self.inspector.request_from_all(BrokerInfoRequest { with_directories: false }).await;
        reports
            .into_iter()
            .filter(|(id, _)| Some(*id) != self.inspector.node_id())
            .filter_map(|(_, report)| report?.0)
            .collect()
    }

    pub async fn quorum(&self) -> Result<QuorumReport, ApiError> {
        self.require_permission(Operation::Describe, Resource::Cluster)?;
        let silence =
            || ApiError::new(ErrorCode::RequestTimedOut, "No controller answers. It takes a majority of the voters.");
        let link = &self.inspector.ready_node.get().ok_or_else(silence)?.controller_client;
        timeout(DESCRIBE_QUORUM_TIMEOUT, link.describe_quorum()).await.map_err(|_| silence())?
    }
}
