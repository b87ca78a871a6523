//! All of a broker's replicas, and the tasks that look after them.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{NodeConfig, ReplicationConfig};
use floodmark_controller::{Control, Link};
use floodmark_host::{DiskResult, Fatal, Host, Task, watch};
use floodmark_metadata::Image;
use floodmark_metadata::decide::BrokerLife;
use floodmark_peer::Peers;
use floodmark_storage::{Log, LogStore};
use floodmark_wire::{Offset, PartitionId};
use parking_lot::RwLock;

use crate::roles::Roles;
use crate::{ChangeSet, Replica, isr, upkeep};

/// Clones are cheap.
#[derive(Clone)]
pub struct Replicas {
    pub(crate) shared: Arc<Shared>,
    pub(crate) table: Arc<RwLock<BTreeMap<PartitionId, Arc<Replica>>>>,
}

/// What each replica needs of its broker.
pub(crate) struct Shared {
    pub host: Host,
    pub broker: BrokerLife,
    pub config: ReplicationConfig,
    /// The name of the listener on which leaders are dialled.
    pub listener: String,
    pub store: Arc<LogStore>,
    pub peers: Arc<Peers>,
    pub fatal: Fatal,
    /// The newest image that the replicas have taken their roles from.
    pub image: watch::Sender<Arc<Image>>,
    /// Replicas with something to sync or to checkpoint.
    pub unsaved: ChangeSet,
    /// Leaders with a follower behind, or a proposal outstanding.
    pub unsettled: ChangeSet,
    /// Leaders with a proposal to send now.
    pub proposing: ChangeSet,
    /// Replicas whose partition will have no leader until the logs have been compared.
    pub to_report: ChangeSet,
}

pub struct ReplicasOptions {
    /// Spawns onto the data plane.
    pub host: Host,
    /// Its feed must already hold this broker's registration, swept: an older image could name this broker as the
    /// leader of an epoch from its last life, or lack a topic whose log would then be deleted.
    pub control: Control,
    pub link: Link,
    pub broker: BrokerLife,
    pub store: Arc<LogStore>,
    /// The logs found on disk, each with its high watermark.
    pub logs: Vec<(Log, Offset)>,
}

/// The tasks behind [`Replicas`].
pub struct Running {
    replicas: Replicas,
    tasks: [Task; 4],
    upkeep: upkeep::Upkeep,
}

impl Replicas {
    pub async fn start(options: ReplicasOptions) -> DiskResult<(Self, Running)> {
        let ReplicasOptions { host, control, link, broker, store, logs } = options;
        let NodeConfig { replication, listeners, .. } = &*control.config;
        let (image, updates) = control.feed.updates();
        let shared = Arc::new(Shared {
            host: host.clone(),
            broker,
            config: *replication,
            listener: listeners.inter_broker.clone(),
            store,
            peers: control.peers,
            fatal: control.fatal,
            image: watch::Sender::new(image.clone()),
            unsaved: ChangeSet::default(),
            unsettled: ChangeSet::default(),
            proposing: ChangeSet::default(),
            to_report: ChangeSet::default(),
        });
        let replica = |(log, high_watermark): (Log, Offset)| {
            (log.name().id, Arc::new(Replica::new(shared.clone(), log, high_watermark)))
        };
        let replicas = Self { table: Arc::new(RwLock::new(logs.into_iter().map(replica).collect())), shared };

        let mut roles = Roles::new(&replicas, control.config);
        roles.apply(image, None).await?;
        let tasks = [
            host.spawn(roles.follow(updates)),
            host.spawn(isr::review_lag(replicas.clone())),
            host.spawn(isr::send_proposals(replicas.clone(), link.clone())),
            host.spawn(isr::report_logs(replicas.clone(), link)),
        ];
        Ok((replicas.clone(), Running { tasks, upkeep: upkeep::Upkeep::start(&replicas), replicas }))
    }

    pub fn get(&self, id: PartitionId) -> Option<Arc<Replica>> {
        self.table.read().get(&id).cloned()
    }

    /// The metadata as clients should see it: if it names this broker as a leader, the replica is ready to lead.
    pub fn image(&self) -> Arc<Image> {
        self.shared.image.borrow().clone()
    }

    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.shared.image.subscribe()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Replica>> {
        self.table.read().values().cloned().collect()
    }

    pub(crate) fn take_marked(&self, marked: &ChangeSet) -> Vec<Arc<Replica>> {
        marked.take().into_iter().filter_map(|id| self.get(id)).collect()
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
