//! How far a node has come in its life, and the parts of it that can be looked at by then.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::NodeConfig;
use floodmark_controller::{ControlPlane, ControllerClient};
use floodmark_coordinator::GroupCoordinator;
use floodmark_host::Host;
use floodmark_metadata::MetadataImage;
use floodmark_peer::{Channel, MultiplexedClient};
use floodmark_replication::{LogOffsets, ReplicaManager};
use floodmark_security::AccessMetadata;
use floodmark_wire::{NodeId, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::peer_requests::AnyQuestion;
use crate::{RequestMetrics, Traffic};

/// A connection to a broker that answers nothing for this long is given up.
const PEER_SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BLOCKING_JOBS: usize = 4;

pub struct Inspector {
    /// Spawns onto the data plane.
    pub host: Host,
    pub(crate) control: ControlPlane,
    pub traffic: Traffic,
    pub request_metrics: Arc<RequestMetrics>,
    /// Where this node's console is, if it has one.
    pub console_url: OnceLock<String>,
    pub(crate) ready_node: OnceLock<ReadyNode>,
    pub(crate) broker: OnceLock<BrokerParts>,
    pub(crate) peer_client: MultiplexedClient<AnyQuestion, Bytes>,
    /// Of the partitions that somebody has watched, so that a dead replica's log can still be drawn.
    pub(crate) last_seen_offsets: Mutex<BTreeMap<(PartitionId, NodeId), LogOffsets>>,
    /// Held by a job that may wait for the disks, so that one which hangs costs one thread, and not one for each scrape.
    pub(crate) disk_job_permit: Arc<Semaphore>,
    /// Held by any other job, so that most of the blocking pool is always left for syncs.
    pub(crate) blocking_job_permits: Arc<Semaphore>,
    /// Whether this broker lags anywhere, as of a metadata version. Anybody may ask, so it is worked out only once.
    cached_is_lagging: tokio::sync::Mutex<Option<(u64, bool)>>,
    has_caught_up: AtomicBool,
    is_stopping: AtomicBool,
}

pub(crate) struct ReadyNode {
    pub id: NodeId,
    pub controller_client: ControllerClient,
}

pub(crate) struct BrokerParts {
    pub replicas: ReplicaManager,
    pub groups: Arc<GroupCoordinator>,
}

impl Inspector {
    pub fn new(host: &Host, control: &ControlPlane) -> Arc<Self> {
        Arc::new(Self {
            host: host.clone(),
            control: control.clone(),
            traffic: Traffic::new(host.clone(), control.metadata.clone()),
            request_metrics: Arc::default(),
            console_url: OnceLock::new(),
            ready_node: OnceLock::new(),
            broker: OnceLock::new(),
            peer_client: MultiplexedClient::new(
                host.clone(),
                control.peers.clone(),
                Channel::Inspection,
                PEER_SILENCE_TIMEOUT,
            ),
            last_seen_offsets: Mutex::default(),
            disk_job_permit: Arc::new(Semaphore::new(1)),
            blocking_job_permits: Arc::new(Semaphore::new(MAX_BLOCKING_JOBS)),
            cached_is_lagging: Default::default(),
            has_caught_up: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        })
    }

    pub fn config(&self) -> &NodeConfig {
        &self.control.config
    }

    /// The users and ACLs. `None` if they matter, and may have changed while this node was down.
    pub fn access(&self) -> Option<AccessMetadata> {
        let config = self.config();
        let is_secured = config.access.enforces_acls || config.http.iter().any(|http| http.security.authenticates());
        (self.has_caught_up.load(Relaxed) || !is_secured).then(|| self.image().access.clone())
    }

    /// For when this node's metadata has all that was decided before it started.
    pub fn mark_caught_up(&self) {
        self.control.timeline.start_recording();
        self.has_caught_up.store(true, Relaxed);
    }

    pub fn attach_broker(&self, replicas: ReplicaManager, groups: Arc<GroupCoordinator>) {
        self.broker.get_or_init(|| BrokerParts { replicas, groups });
    }

    pub fn mark_ready(&self, id: NodeId, link: ControllerClient) {
        self.ready_node.get_or_init(|| ReadyNode { id, controller_client: link });
    }

    pub fn mark_stopping(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// `None` until the node is ready.
    pub fn node_id(&self) -> Option<NodeId> {
        self.ready_node.get().map(|member| member.id)
    }

    /// Fails only where a restart could help. A long recovery or a lost quorum is no such case.
    pub fn check_alive(&self) -> Result<(), &'static str> {
        if self.control.watchdog.is_stuck() { Err("it is stuck") } else { Ok(()) }
    }

    /// Whether a broker serves clients, or a mere controller is in touch with the quorum.
    pub fn check_ready(&self) -> Result<(), &'static str> {
        self.check_alive()?;
        let id = self.node_id().ok_or("it is starting")?;
        match self.broker.get() {
            _ if self.is_stopping.load(Relaxed) => Err("it is stopping"),
            Some(broker) if *broker.replicas.watch_isolation().borrow() => Err("it is cut off from the cluster"),
            Some(broker) if broker.replicas.image().active_broker(id).is_none() => Err("it is fenced"),
            None if self.control.health.view().has_lost_controller => Err("it finds no controller"),
            _ => Ok(()),
        }
    }

    /// Whether it is also in every ISR that it can be in, so that the next node of a rolling restart may go.
    pub async fn check_in_sync(&self) -> Result<(), &'static str> {
        self.check_ready()?;
        let mut verdict = self.cached_is_lagging.lock().await;
        let (id, image) = (self.node_id().unwrap_or_default(), self.image());
        if verdict.is_none_or(|(version, _)| version != image.version) {
            *verdict = Some((image.version, self.run_blocking(move || is_out_of_any_isr(&image, id)).await));
        }
        if verdict.is_some_and(|(_, lags)| lags) { Err("it is catching up") } else { Ok(()) }
    }

    /// For whatever grows with the cluster or with a record, and so must not hold up the requests on a data thread.
    pub async fn run_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.host.blocking_with_permit(&self.blocking_job_permits, work).await
    }

    pub(crate) fn image(&self) -> Arc<MetadataImage> {
        self.control.metadata.image()
    }
}

fn is_out_of_any_isr(image: &MetadataImage, broker: NodeId) -> bool {
    image.partitions().any(|(_, partition)| {
        partition.leader.is_some()
            && partition.original_replicas().contains(&broker)
            && !partition.in_sync_replicas.contains(&broker)
            && image.live_replica(partition, broker).is_some()
    })
}
