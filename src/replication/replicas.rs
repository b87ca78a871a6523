//! All of a broker's replicas, and the tasks that look after them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use floodmark_config::FailureTimeouts;
use floodmark_controller::{ControlPlane, ControllerClient};
use floodmark_host::{Bug, DiskResult, Host, Task, watch};
use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_metrics::Histogram;
use floodmark_storage::{Log, LogStore};
use floodmark_wire::{ApiError, NodeId, Offset, PartitionId};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::contacts::PeerContacts;
use crate::directories::{self, MoveDestination};
use crate::flush_delay::FlushDelay;
use crate::roles::RoleAssigner;
use crate::throttle::BrokerThrottles;
use crate::{ChangeSet, Replica, cleaning, controller_requests, log_flusher, periodic_review, retention_guard};

/// Clones are cheap.
#[derive(Clone)]
pub struct ReplicaManager {
    pub(crate) context: Arc<ReplicaContext>,
    pub(crate) table: Arc<RwLock<BTreeMap<PartitionId, Arc<Replica>>>>,
}

/// What each replica needs of its broker.
pub(crate) struct ReplicaContext {
    /// Spawns onto the data plane.
    pub host: Host,
    pub broker: BrokerIdAndEpoch,
    pub control: ControlPlane,
    pub controller_client: ControllerClient,
    pub store: Arc<LogStore>,
    /// The newest image that the replicas have taken their roles from.
    pub image: watch::Sender<Arc<MetadataImage>>,
    /// When each broker was last seen to stop or die.
    pub departures: Mutex<BTreeMap<NodeId, (BrokerIdAndEpoch, Instant)>>,
    pub contacts: Mutex<PeerContacts>,
    pub is_isolated: watch::Sender<bool>,
    /// From a failed write until the disk takes one again.
    pub is_disk_full: watch::Sender<bool>,
    /// The time of the last restore for which this broker has checked the retention settings, once it has read its note.
    pub restore_checked_ms: watch::Sender<Option<i64>>,
    /// Replicas with something to sync or to checkpoint.
    pub dirty: ChangeSet,
    /// Leaders with a follower behind, or a proposal outstanding.
    pub needs_review: ChangeSet,
    /// Leaders with a proposal to send now.
    pub pending_proposals: ChangeSet,
    pub leaderless: ChangeSet,
    pub damaged: ChangeSet,
    pub throttles: Mutex<BrokerThrottles>,
    pub failed_directories: watch::Sender<usize>,
    /// The replicas, held or expected, that are wanted in a certain directory, and those that have newly been.
    pub move_destinations: Mutex<BTreeMap<PartitionId, MoveDestination>>,
    pub pending_moves: ChangeSet,
    pub flush_delay: Mutex<FlushDelay>,
    pub metrics: ReplicationMetrics,
}

/// Since the broker started.
#[derive(Default)]
pub struct ReplicationMetrics {
    pub flush_times: Histogram,
    pub truncations: AtomicU64,
    pub truncated_offsets: AtomicU64,
    /// What its followers have taken from their leaders.
    pub replicated_bytes: AtomicU64,
}

pub struct ReplicaManagerOptions {
    /// Spawns onto the data plane.
    pub host: Host,
    /// Its feed must already hold this broker's registration, swept: an older image could name this broker as the
    /// leader of an epoch from its last life.
    pub control: ControlPlane,
    pub controller_client: ControllerClient,
    pub broker: BrokerIdAndEpoch,
    pub store: Arc<LogStore>,
    pub logs: Vec<FoundLog>,
}

/// A log that a replica begins with.
pub struct FoundLog {
    pub log: Log,
    pub high_watermark: Offset,
    /// Whether it is shorter than it is known to have been, or is from an older copy of its directory.
    pub may_be_older_copy: bool,
}

impl From<Log> for FoundLog {
    /// For a log of which nothing else is known.
    fn from(log: Log) -> Self {
        Self { high_watermark: log.start_offset(), may_be_older_copy: false, log }
    }
}

/// The tasks behind [`Replicas`].
pub struct ReplicaTasks {
    replicas: ReplicaManager,
    tasks: [Task; 11],
    flusher: log_flusher::LogFlusher,
}

impl ReplicaManager {
    pub async fn start(options: ReplicaManagerOptions) -> DiskResult<(Self, ReplicaTasks)> {
        let ReplicaManagerOptions { host, control, controller_client: link, broker, store, mut logs } = options;
        if host.planted_bugs().has(Bug::CutsToHighWatermarkAtStart) {
            logs.iter_mut().try_for_each(|found| found.log.truncate(found.high_watermark, 0))?;
        }
        let (image, updates) = control.metadata.subscribe();
        let shared = Arc::new(ReplicaContext {
            host: host.clone(),
            broker,
            control,
            controller_client: link,
            store,
            image: watch::Sender::new(image.clone()),
            departures: Mutex::default(),
            contacts: Mutex::default(),
            is_isolated: watch::Sender::new(false),
            is_disk_full: watch::Sender::new(false),
            restore_checked_ms: watch::Sender::new(None),
            dirty: ChangeSet::default(),
            needs_review: ChangeSet::default(),
            pending_proposals: ChangeSet::default(),
            leaderless: ChangeSet::default(),
            damaged: ChangeSet::default(),
            throttles: Mutex::default(),
            failed_directories: watch::Sender::new(0),
            move_destinations: Mutex::default(),
            pending_moves: ChangeSet::default(),
            flush_delay: Mutex::new(FlushDelay::new(Instant::now())),
            metrics: ReplicationMetrics::default(),
        });
        let replica = |found: FoundLog| (found.log.name().id, Replica::new(shared.clone(), found));
        let replicas = Self { table: Arc::new(RwLock::new(logs.into_iter().map(replica).collect())), context: shared };

        // Before this broker is active, or it could be elected for a log that it cannot read.
        replicas.context.check_failed_directories();
        replicas
            .report_offline_replicas()
            .await
            .unwrap_or_else(|refusal| replicas.context.control.fatal.raise(refusal));
        let mut roles = RoleAssigner::new(&replicas);
        roles.apply(image, None).await?;
        let tasks = [
            host.spawn(roles.follow_metadata(updates)),
            host.spawn(periodic_review::run(replicas.clone())),
            host.spawn(retention_guard::run(replicas.clone())),
            host.spawn(cleaning::apply_retention(replicas.clone())),
            host.spawn(cleaning::compact_logs(replicas.clone())),
            host.spawn(log_flusher::watch_for_free_space(replicas.context.clone())),
            replicas.spawn_until_refused(controller_requests::send_isr_proposals(replicas.clone())),
            replicas.spawn_until_refused(controller_requests::report_leaderless_logs(replicas.clone())),
            host.spawn(directories::run_directory_moves(replicas.clone())),
            replicas.spawn_until_refused(directories::report_failed_directories(replicas.clone())),
            replicas.spawn_until_refused(controller_requests::repair_damaged_logs(replicas.clone())),
        ];
        Ok((replicas.clone(), ReplicaTasks { tasks, flusher: log_flusher::LogFlusher::start(&replicas), replicas }))
    }

    pub fn get(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.table.read().get(&id).cloned()
    }

    pub fn metrics(&self) -> &ReplicationMetrics {
        &self.context.metrics
    }

    /// The metadata as clients should see it: if it names this broker as a leader, the replica is ready to lead.
    pub fn image(&self) -> Arc<MetadataImage> {
        self.context.image.borrow().clone()
    }

    pub fn watch_image(&self) -> watch::Receiver<Arc<MetadataImage>> {
        self.context.image.subscribe()
    }

    /// How long ago `broker` went straight from being active to having stopped or died, if it did.
    pub fn time_since_departure(&self, broker: BrokerIdAndEpoch) -> Option<Duration> {
        let (life, at) = *self.context.departures.lock().get(&broker.id)?;
        (life == broker).then(|| at.elapsed())
    }

    /// Whether the cluster has gone on without this broker or has unregistered it, so that all it could tell a client is stale.
    pub fn watch_isolation(&self) -> watch::Receiver<bool> {
        self.context.is_isolated.subscribe()
    }

    /// The controller refuses only a broker whose id another process has taken.
    fn spawn_until_refused(&self, task: impl Future<Output = Result<(), ApiError>> + Send + 'static) -> Task {
        let fatal = self.context.control.fatal.clone();
        self.context.host.spawn(async move { task.await.unwrap_or_else(|refusal| fatal.raise(refusal)) })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Replica>> {
        self.table.read().values().cloned().collect()
    }

    pub(crate) fn take_marked(&self, marked: &ChangeSet) -> Vec<Arc<Replica>> {
        marked.take().into_iter().filter_map(|id| self.get(id)).collect()
    }
}

impl ReplicaContext {
    pub fn timers(&self) -> FailureTimeouts {
        self.control.config.timeouts
    }
}

impl ReplicaTasks {
    /// Takes every replica offline, syncs it, and marks the stop as clean.
    pub async fn stop(self) -> DiskResult<()> {
        let Self { replicas, tasks, flusher: upkeep } = self;
        // To their very end: one that was still running could give a role to a replica that is already closed.
        for task in tasks {
            task.cancel().await;
        }

        let all = replicas.all();
        all.iter().for_each(|replica| replica.retire());
        upkeep.finish(all.into_iter().filter(|replica| replica.has_data()).collect()).await
    }
}
