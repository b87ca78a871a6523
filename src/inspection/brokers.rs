//! The brokers and the quorum.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use floodmark_controller::QuorumReport;
use floodmark_metadata::Broker;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::questions::Question;
use crate::{Inspector, Sight};

const QUORUM_PATIENCE: Duration = Duration::from_millis(600);
const DISK_PATIENCE: Duration = Duration::from_millis(400);

pub struct BrokerView {
    pub record: Arc<Broker>,
    pub has_answered: bool,
    /// That of its console.
    pub url: Option<String>,
    /// Only for those who may describe the cluster.
    pub directories: Vec<Directory>,
    /// Among the topics that the caller may describe.
    pub leaderships: usize,
    pub replicas: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Directory {
    pub path: String,
    /// The usable bytes of its file system, and the total. `None` if it has failed.
    pub space: Option<(u64, u64)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    with_directories: bool,
}

impl Question for Report {
    type Answer = (Option<String>, Vec<Directory>);

    async fn answer(self, inspector: &Arc<Inspector>) -> Option<Self::Answer> {
        let directories = if self.with_directories { inspector.on_disks(Inspector::directories).await } else { None };
        Some((inspector.url.get().cloned(), directories.unwrap_or_default()))
    }
}

impl Inspector {
    /// For work that a hung disk would hold up.
    pub(crate) async fn on_disks<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let run = async {
            let (turn, this) = (self.disk_turn.clone().acquire_owned().await.ok()?, self.clone());
            Some(self.host.blocking(move || (work(&this), turn).0).await)
        };
        timeout(DISK_PATIENCE, run).await.ok()?
    }

    /// Blocks.
    pub(crate) fn directories(&self) -> Vec<Directory> {
        let config = &self.control.config;
        let mut spaces = self.broker.get().map(|broker| broker.replicas.directory_spaces()).unwrap_or_default();
        if config.roles.controller && spaces.iter().all(|(path, _)| *path != config.metadata_dir) {
            spaces.push((config.metadata_dir.clone(), self.host.disk.space(&config.metadata_dir).ok()));
        }
        let directories = spaces.into_iter().map(|(path, space)| Directory {
            path: path.display().to_string(),
            space: space.map(|space| (space.usable_bytes, space.total_bytes)),
        });
        directories.collect()
    }
}

impl Sight {
    pub async fn brokers(&self) -> Vec<BrokerView> {
        let count = |sight: &Self| {
            let mut counts = BTreeMap::<_, (usize, usize)>::new();
            for (_, partition) in sight.topics_seen().flat_map(|topic| sight.image.partitions_of(topic.id, 0)) {
                partition.leader.into_iter().for_each(|id| counts.entry(id).or_default().0 += 1);
                partition.replicas.iter().for_each(|&id| counts.entry(id).or_default().1 += 1);
            }
            counts
        };
        let report = Report { with_directories: self.may(Operation::Describe, Resource::Cluster) };
        let (counts, reports) = tokio::join!(biased; self.walk(count), self.inspector.ask_all(report));
        let mut reports = BTreeMap::from_iter(reports);
        let view = |record: &Arc<Broker>| {
            let (report, counts) = (reports.remove(&record.id).flatten(), counts.get(&record.id));
            let (has_answered, (url, directories)) = (report.is_some(), report.unwrap_or_default());
            let (leaderships, replicas) = counts.copied().unwrap_or_default();
            BrokerView { record: record.clone(), has_answered, url, directories, leaderships, replicas }
        };
        self.image.registered_brokers().map(view).collect()
    }

    /// Where the other brokers' consoles are.
    pub async fn other_consoles(&self) -> Vec<String> {
        let reports = self.inspector.ask_all(Report { with_directories: false }).await;
        reports
            .into_iter()
            .filter(|(id, _)| Some(*id) != self.inspector.node_id())
            .filter_map(|(_, report)| report?.0)
            .collect()
    }

    pub async fn quorum(&self) -> Result<QuorumReport, ApiError> {
        self.require(Operation::Describe, Resource::Cluster)?;
        let silence =
            || ApiError::new(ErrorCode::RequestTimedOut, "No controller answers. It takes a majority of the voters.");
        let link = &self.inspector.member.get().ok_or_else(silence)?.link;
        timeout(QUORUM_PATIENCE, link.describe_quorum()).await.map_err(|_| silence())?
    }
}
