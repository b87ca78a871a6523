//! All of a broker's replicas, and the tasks that look after them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use floodmark_config::Timers;
use floodmark_controller::{Control, Link};
use floodmark_host::{Bug, DiskResult, Host, Task, watch};
use floodmark_metadata::Image;
use floodmark_metadata::decide::BrokerLife;
use floodmark_metrics::Histogram;
use floodmark_storage::{Log, LogStore};
use floodmark_wire::{ApiError, NodeId, Offset, PartitionId};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::contacts::Contacts;
use crate::directories::{self, Destination};
use crate::roles::Roles;
use crate::sync_delay::SyncDelay;
use crate::throttle::Throttles;
use crate::{ChangeSet, Replica, cleaning, reports, retention_guard, upkeep, watchdog};

/// Clones are cheap.
#[derive(Clone)]
pub struct Replicas {
    pub(crate) shared: Arc<Shared>,
    pub(crate) table: Arc<RwLock<BTreeMap<PartitionId, Arc<Replica>>>>,
}

/// What each replica needs of its broker.
pub(crate) struct Shared {
    /// Spawns onto the data plane.
    pub host: Host,
    pub broker: BrokerLife,
    pub control: Control,
    pub link: Link,
    pub store: Arc<LogStore>,
    /// The newest image that the replicas have taken their roles from.
    pub image: watch::Sender<Arc<Image>>,
    /// When each broker was last seen to stop or die.
    pub departures: Mutex<BTreeMap<NodeId, (BrokerLife, Instant)>>,
    pub contacts: Mutex<Contacts>,
    pub is_cut_off: watch::Sender<bool>,
    /// From a failed write until the disk takes one again.
    pub lacks_room: watch::Sender<bool>,
    /// The time of the last restore for which this broker has checked the retention settings, once it has read its note.
    pub restore_checked_ms: watch::Sender<Option<i64>>,
    /// Replicas with something to sync or to checkpoint.
    pub unsaved: ChangeSet,
    /// Leaders with a follower behind, or a proposal outstanding.
    pub unsettled: ChangeSet,
    /// Leaders with a proposal to send now.
    pub proposing: ChangeSet,
    pub leaderless: ChangeSet,
    pub damaged: ChangeSet,
    pub throttles: Mutex<Throttles>,
    pub failed_directories: watch::Sender<usize>,
    /// The replicas, held or expected, that are wanted in a certain directory, and those that have newly been.
    pub destinations: Mutex<BTreeMap<PartitionId, Destination>>,
    pub relocating: ChangeSet,
    pub sync_delay: Mutex<SyncDelay>,
    pub measures: Measures,
}

/// Since the broker started.
#[derive(Default)]
pub struct Measures {
    pub sync_times: Histogram,
    pub truncations: AtomicU64,
    pub truncated_offsets: AtomicU64,
    /// What its followers have taken from their leaders.
    pub copied_bytes: AtomicU64,
}

pub struct ReplicasOptions {
    /// Spawns onto the data plane.
    pub host: Host,
    /// Its feed must already hold this broker's registration, swept: an older image could name this broker as the
    /// leader of an epoch from its last life.
    pub control: Control,
    pub link: Link,
    pub broker: BrokerLife,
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
pub struct Running {
    replicas: Replicas,
    tasks: [Task; 11],
    upkeep: upkeep::Upkeep,
}

impl Replicas {
    pub async fn start(options: ReplicasOptions) -> DiskResult<(Self, Running)> {
        let ReplicasOptions { host, control, link, broker, store, mut logs } = options;
        if host.planted().has(Bug::CutsToHighWatermarkAtStart) {
            logs.iter_mut().try_for_each(|found| found.log.truncate(found.high_watermark, 0))?;
        }
        let (image, updates) = control.feed.updates();
        let shared = Arc::new(Shared {
            host: host.clone(),
            broker,
            control,
            link,
            store,
            image: watch::Sender::new(image.clone()),
            departures: Mutex::default(),
            contacts: Mutex::default(),
            is_cut_off: watch::Sender::new(false),
            lacks_room: watch::Sender::new(false),
            restore_checked_ms: watch::Sender::new(None),
            unsaved: ChangeSet::default(),
            unsettled: ChangeSet::default(),
            proposing: ChangeSet::default(),
            leaderless: ChangeSet::default(),
            damaged: ChangeSet::default(),
            throttles: Mutex::default(),
            failed_directories: watch::Sender::new(0),
            destinations: Mutex::default(),
            relocating: ChangeSet::default(),
            sync_delay: Mutex::new(SyncDelay::new(Instant::now())),
            measures: Measures::default(),
        });
        let replica = |found: FoundLog| (found.log.name().id, Replica::new(shared.clone(), found));
        let replicas = Self { table: Arc::new(RwLock::new(logs.into_iter().map(replica).collect())), shared };

        // Before this broker is active, or it could be elected for a log that it cannot read.
        replicas.shared.note_outage();
        replicas.take_offline().await.unwrap_or_else(|refusal| replicas.shared.control.fatal.raise(refusal));
        let mut roles = Roles::new(&replicas);
        roles.apply(image, None).await?;
        let tasks = [
            host.spawn(roles.follow(updates)),
            host.spawn(watchdog::review(replicas.clone())),
            host.spawn(retention_guard::run(replicas.clone())),
            host.spawn(cleaning::apply_retention(replicas.clone())),
            host.spawn(cleaning::compact(replicas.clone())),
            host.spawn(upkeep::watch_for_room(replicas.shared.clone())),
            replicas.spawn_until_refused(reports::send_proposals(replicas.clone())),
            replicas.spawn_until_refused(reports::report_logs(replicas.clone())),
            host.spawn(directories::relocate(replicas.clone())),
            replicas.spawn_until_refused(directories::report_outages(replicas.clone())),
            replicas.spawn_until_refused(reports::repair(replicas.clone())),
        ];
        Ok((replicas.clone(), Running { tasks, upkeep: upkeep::Upkeep::start(&replicas), replicas }))
    }

    pub fn get(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.table.read().get(&id).cloned()
    }

    pub fn measures(&self) -> &Measures {
        &self.shared.measures
    }

    /// The metadata as clients should see it: if it names this broker as a leader, the replica is ready to lead.
    pub fn image(&self) -> Arc<Image> {
        self.shared.image.borrow().clone()
    }

    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.shared.image.subscribe()
    }

    /// How long ago `broker` went straight from being active to having stopped or died, if it did.
    pub fn time_since_departure(&self, broker: BrokerLife) -> Option<Duration> {
        let (life, at) = *self.shared.departures.lock().get(&broker.id)?;
        (life == broker).then(|| at.elapsed())
    }

    /// Whether the cluster has gone on without this broker or has unregistered it, so that all it could tell a client is stale.
    pub fn is_cut_off(&self) -> watch::Receiver<bool> {
        self.shared.is_cut_off.subscribe()
    }

    /// The controller refuses only a broker whose id another process has taken.
    fn spawn_until_refused(&self, task: impl Future<Output = Result<(), ApiError>> + Send + 'static) -> Task {
        let fatal = self.shared.control.fatal.clone();
        self.shared.host.spawn(async move { task.await.unwrap_or_else(|refusal| fatal.raise(refusal)) })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Replica>> {
        self.table.read().values().cloned().collect()
    }

    pub(crate) fn take_marked(&self, marked: &ChangeSet) -> Vec<Arc<Replica>> {
        marked.take().into_iter().filter_map(|id| self.get(id)).collect()
    }
}

impl Shared {
    pub fn timers(&self) -> Timers {
        self.control.config.timers
    }
}

impl Running {
    /// Takes every replica offline, syncs it, and marks the stop as clean.
    pub async fn stop(self) -> DiskResult<()> {
        let Self { replicas, tasks, upkeep } = self;
        // To their very end: one that was still running could give a role to a replica that is already closed.
        for task in tasks {
            task.cancel().await;
        }

        let all = replicas.all();
        all.iter().for_each(|replica| replica.retire());
        upkeep.finish(all.into_iter().filter(|replica| replica.has_data()).collect()).await
    }
}
