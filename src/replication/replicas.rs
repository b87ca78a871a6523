//! The [`ReplicaManager`]: all of a broker's replicas, and the background tasks that drive them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_controller::{ControlPlane, ControllerClient, FailureTimeouts};
use floodmark_host::{DiskResult, Host, Task, watch};
use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::BrokerIdAndEpoch;
use floodmark_metrics::Histogram;
use floodmark_storage::{Log, LogStore};
use floodmark_wire::{ApiError, NodeId, Offset, PartitionId};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::bulk_pacer::BulkPacer;
use crate::contacts::PeerContacts;
use crate::directories;
use crate::directory_moves::{self, MoveDestination};
use crate::log_directory::LogDirectory;
use crate::recent_delay::RecentDelay;
use crate::replica_state::ReplicaState;
use crate::roles::RoleAssigner;
use crate::throttle::BrokerThrottles;
use crate::{ChangeSet, Replica, cleaning, controller_requests, log_flusher, periodic_review, retention_guard};

/// A handle to all of a broker's replicas. Clones are cheap.
#[derive(Clone)]
pub struct ReplicaManager {
    pub(crate) context: Arc<ReplicaContext>,
    pub(crate) table: Arc<RwLock<BTreeMap<PartitionId, Arc<Replica>>>>,
}

/// The broker-wide state that every replica and background task shares.
pub(crate) struct ReplicaContext {
    /// Spawns onto the data plane.
    pub host: Host,
    /// This broker's id and current broker epoch.
    pub broker: BrokerIdAndEpoch,
    pub control: ControlPlane,
    pub controller_client: ControllerClient,
    pub store: Arc<LogStore>,
    pub directories: Vec<Arc<LogDirectory>>,
    /// The newest image that the replicas have taken their roles from.
    pub image: watch::Sender<Arc<MetadataImage>>,
    /// The last time that each broker was seen to stop or be fenced, with the broker epoch that it had.
    pub departures: Mutex<BTreeMap<NodeId, (BrokerIdAndEpoch, Instant)>>,
    pub contacts: Mutex<PeerContacts>,
    /// See [`ReplicaManager::watch_isolation`].
    pub is_isolated: watch::Sender<bool>,
    /// True from a failed write until a probe finds free space again.
    pub is_disk_full: watch::Sender<bool>,
    /// The time of the last metadata restore for which this broker has checked the retention settings. `None` until the
    /// broker has read its retention files.
    pub restore_checked_ms: watch::Sender<Option<i64>>,
    /// The replicas that have something to flush or to checkpoint.
    pub dirty: ChangeSet,
    /// Wakes the background flusher before its time, because a write-ahead log has grown large or has stopped working.
    pub is_flush_round_due: Notify,
    /// The leaders that the periodic review must look at, because a follower is behind or a proposal is outstanding.
    pub needs_review: ChangeSet,
    /// The leaders that have an ISR proposal to send now.
    pub pending_proposals: ChangeSet,
    /// The replicas whose partition has no leader, and whose log is to be reported to the controller.
    pub leaderless: ChangeSet,
    /// The replicas that have damage to repair.
    pub damaged: ChangeSet,
    pub throttles: Mutex<BrokerThrottles>,
    pub bulk_pacer: BulkPacer,
    /// The number of log directories that have failed.
    pub failed_directories: watch::Sender<usize>,
    /// The directory that an operator has asked for, for each replica that is to move or has yet to be created.
    pub move_destinations: Mutex<BTreeMap<PartitionId, MoveDestination>>,
    /// The replicas that have a new entry in `move_destinations`.
    pub pending_moves: ChangeSet,
    /// The longest recent time from when a write needed a flush until that flush ended, queueing included.
    pub flush_delay: Mutex<RecentDelay>,
    pub metrics: ReplicationMetrics,
}

/// Counters and histograms for replication, counted since the broker started.
#[derive(Default)]
pub struct ReplicationMetrics {
    pub flush_times: Histogram,
    pub truncations: AtomicU64,
    pub truncated_offsets: AtomicU64,
    /// The bytes that this broker's followers have received from their leaders.
    pub replicated_bytes: AtomicU64,
}

/// What [`ReplicaManager::start`] needs.
pub struct ReplicaManagerOptions {
    /// Spawns onto the data plane.
    pub host: Host,
    /// Its metadata must already hold this broker's registration, reconciled. An older image could name this broker as
    /// the leader of an epoch from its previous incarnation.
    pub control: ControlPlane,
    pub controller_client: ControllerClient,
    pub broker: BrokerIdAndEpoch,
    pub store: Arc<LogStore>,
    pub logs: Vec<FoundLog>,
}

/// A log that a replica starts with, and what recovery has found out about it.
pub struct FoundLog {
    pub log: Log,
    pub high_watermark: Offset,
    /// Whether the log is shorter than it is known to have been, or comes from an older copy of its directory.
    pub may_be_older_copy: bool,
}

impl From<Log> for FoundLog {
    /// Wraps a new or restored log, in which nothing is known to be committed.
    fn from(log: Log) -> Self {
        Self { high_watermark: log.start_offset(), may_be_older_copy: false, log }
    }
}

/// The background tasks of a [`ReplicaManager`].
pub struct ReplicaTasks {
    replicas: ReplicaManager,
    tasks: [Task; 11],
    flusher: log_flusher::LogFlusher,
}

impl ReplicaManager {
    /// Creates a replica for each log, gives every replica its role from the current metadata, and starts the tasks.
    pub async fn start(options: ReplicaManagerOptions) -> DiskResult<(Self, ReplicaTasks)> {
        let ReplicaManagerOptions { host, control, controller_client, broker, store, mut logs } = options;
        if host.planted_bugs().has(Bug::TruncatesToHighWatermarkAtStart) {
            for found in &mut logs {
                found.log.truncator(0).truncate(found.high_watermark)?;
            }
        }
        let (image, updates) = control.metadata.subscribe();
        let context = Arc::new(ReplicaContext {
            host: host.clone(),
            broker,
            control,
            controller_client,
            directories: store.wals().map(|(path, wal)| LogDirectory::new(&host, path, wal)).collect(),
            store,
            image: watch::Sender::new(image.clone()),
            departures: Mutex::default(),
            contacts: Mutex::default(),
            is_isolated: watch::Sender::new(false),
            is_disk_full: watch::Sender::new(false),
            restore_checked_ms: watch::Sender::new(None),
            dirty: ChangeSet::default(),
            is_flush_round_due: Notify::new(),
            needs_review: ChangeSet::default(),
            pending_proposals: ChangeSet::default(),
            leaderless: ChangeSet::default(),
            damaged: ChangeSet::default(),
            throttles: Mutex::default(),
            bulk_pacer: BulkPacer::new(host.cores(), Instant::now()),
            failed_directories: watch::Sender::new(0),
            move_destinations: Mutex::default(),
            pending_moves: ChangeSet::default(),
            flush_delay: Mutex::new(RecentDelay::new(Instant::now())),
            metrics: ReplicationMetrics::default(),
        });
        let new_replica = |found: FoundLog| (found.log.name().id, Replica::new(context.clone(), found));
        let table = logs.into_iter().map(new_replica).collect();
        let replicas = Self { table: Arc::new(RwLock::new(table)), context };

        // This must happen before the broker is active, or it could be elected for a log that it cannot read.
        replicas.context.check_failed_directories();
        if let Err(refusal) = replicas.report_offline_replicas().await {
            replicas.context.control.fatal.raise(refusal);
        }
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
            host.spawn(directory_moves::run(replicas.clone())),
            replicas.spawn_until_refused(directories::report_failed_directories(replicas.clone())),
            replicas.spawn_until_refused(controller_requests::repair_damaged_logs(replicas.clone())),
        ];
        let flusher = log_flusher::LogFlusher::start(&replicas);
        Ok((replicas.clone(), ReplicaTasks { replicas, tasks, flusher }))
    }

    pub fn get(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.table.read().get(&id).cloned()
    }

    pub fn metrics(&self) -> &ReplicationMetrics {
        &self.context.metrics
    }

    pub fn broker_id(&self) -> NodeId {
        self.context.broker.id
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
        let (departed, at) = *self.context.departures.lock().get(&broker.id)?;
        (departed == broker).then(|| at.elapsed())
    }

    /// Watches whether this broker is isolated: the cluster has gone on without it or has unregistered it, so anything
    /// that it could tell a client is stale.
    pub fn watch_isolation(&self) -> watch::Receiver<bool> {
        self.context.is_isolated.subscribe()
    }

    /// Spawns a task that talks to the controller, and stops the node if the controller refuses it. The controller does
    /// that only when another process has registered with this broker's id.
    fn spawn_until_refused(&self, task: impl Future<Output = Result<(), ApiError>> + Send + 'static) -> Task {
        let fatal = self.context.control.fatal.clone();
        self.context.host.spawn(async move {
            if let Err(refusal) = task.await {
                fatal.raise(refusal);
            }
        })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Replica>> {
        self.table.read().values().cloned().collect()
    }

    /// Clears `marked`, and returns the marked replicas that still exist.
    pub(crate) fn take_marked(&self, marked: &ChangeSet) -> Vec<Arc<Replica>> {
        marked.take().into_iter().filter_map(|id| self.get(id)).collect()
    }
}

impl ReplicaContext {
    pub fn timeouts(&self) -> FailureTimeouts {
        self.control.timeouts
    }

    /// Records how long a write to `target`, which is a log or a directory, has waited for its flush.
    pub fn record_flush_delay(&self, target: &dyn Display, delay: Duration) {
        /// A delay of at least this length is logged, if it is the first in its window.
        const SLOW_FLUSH: Duration = Duration::from_secs(1);
        let longest_before = self.flush_delay.lock().observe(delay, Instant::now());
        if delay >= SLOW_FLUSH && longest_before < SLOW_FLUSH {
            tracing::warn!("the disk is slow: a write to {target} waited {delay:.1?} for its flush");
        }
    }
}

impl ReplicaTasks {
    /// Stops the tasks, retires and flushes every replica, and marks the shutdown as clean.
    pub async fn stop(self) -> DiskResult<()> {
        let Self { replicas, tasks, flusher } = self;
        // Each task is awaited to its end. One that was still running could give a role to a replica that is already
        // closed.
        for task in tasks {
            task.cancel().await;
        }

        let all = replicas.all();
        for replica in &all {
            replica.handle(ReplicaState::retire);
        }
        flusher.finish(all.into_iter().filter(|replica| replica.inspect_log(Log::has_directory)).collect()).await
    }
}
