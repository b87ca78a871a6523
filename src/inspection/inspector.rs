//! The [`Inspector`], which tracks how far a node has started up and answers the liveness and readiness probes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use floodmark_config::NodeConfig;
use floodmark_controller::{ControlPlane, ControllerClient};
use floodmark_coordinator::GroupCoordinator;
use floodmark_host::Host;
use floodmark_host::watch;
use floodmark_metadata::MetadataImage;
use floodmark_peer::{Channel, MultiplexedClient};
use floodmark_replication::{LogOffsets, ReplicaManager};
use floodmark_security::AccessMetadata;
use floodmark_share::ShareManager;
use floodmark_wire::{NodeId, PartitionId};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::groups::record_ages::TimestampCache;
use crate::peer_requests::AnyInspectionRequest;
use crate::telemetry::ClientTelemetry;
use crate::{ClientTable, RequestMetrics, Traffic};

/// A connection to another broker is closed if no response arrives on it for this long.
const PEER_SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BLOCKING_JOBS: usize = 4;

/// The entry point for looking at a node. It exists from the node's start, and the node attaches each of its parts when
/// that part is ready, so the probes work during a long recovery too.
pub struct Inspector {
    /// The host handle that spawns tasks onto the data plane.
    pub host: Host,
    pub(crate) control: ControlPlane,
    pub traffic: Traffic,
    pub request_metrics: Arc<RequestMetrics>,
    pub clients: ClientTable,
    pub telemetry: parking_lot::Mutex<ClientTelemetry>,
    pub(crate) timestamp_cache: Mutex<TimestampCache>,
    /// The URL of this node's console, if it has one.
    pub console_url: OnceLock<String>,
    /// The URL of the page with the chaos controls, if this is a node of a test cluster.
    pub chaos_url: OnceLock<String>,
    /// Set once the node has finished starting.
    pub(crate) started_node: OnceLock<StartedNode>,
    /// Set once the broker role has started. It stays empty on a node that is only a controller.
    pub(crate) broker: OnceLock<BrokerParts>,
    pub(crate) peer_client: MultiplexedClient<AnyInspectionRequest, Bytes>,
    /// The last log offsets that each replica reported, and when, for the partitions that somebody has viewed.
    /// They let the console still draw the log of a dead replica.
    pub(crate) last_seen_offsets: Mutex<BTreeMap<(PartitionId, NodeId), (LogOffsets, i64)>>,
    /// A single permit for the jobs that may wait for a disk, so that a hung disk ties up one thread and not one for
    /// each scrape.
    pub(crate) disk_job_permit: Arc<Semaphore>,
    /// The permits for all other blocking jobs, so that most of the blocking pool is always left for flushes.
    pub(crate) blocking_job_permits: Arc<Semaphore>,
    /// A metadata version, and whether this broker was out of any ISR in it. The probe needs no authentication and the
    /// check scans every partition, so it runs only once for each version.
    cached_is_lagging: tokio::sync::Mutex<Option<(u64, bool)>>,
    has_caught_up: AtomicBool,
    is_stopping: AtomicBool,
}

/// What is known only once the node has finished starting.
pub(crate) struct StartedNode {
    pub id: NodeId,
    pub controller_client: ControllerClient,
}

/// The parts that only a node with the broker role has.
pub(crate) struct BrokerParts {
    pub replicas: ReplicaManager,
    pub groups: Arc<GroupCoordinator>,
    pub shares: Arc<ShareManager>,
}

impl Inspector {
    pub fn new(host: &Host, control: &ControlPlane) -> Arc<Self> {
        Arc::new(Self {
            host: host.clone(),
            control: control.clone(),
            traffic: Traffic::new(host.clone(), control.metadata.clone()),
            request_metrics: Arc::default(),
            clients: ClientTable::default(),
            telemetry: Default::default(),
            timestamp_cache: Mutex::default(),
            console_url: OnceLock::new(),
            chaos_url: OnceLock::new(),
            started_node: OnceLock::new(),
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

    /// Watches the node's settings, as they are changed at run time.
    pub fn watch_live_config(&self) -> watch::Receiver<Arc<NodeConfig>> {
        self.control.live_config.subscribe()
    }

    pub fn config(&self) -> &NodeConfig {
        &self.control.config
    }

    /// The users and ACLs. Returns `None` while a secured node has not caught up with the metadata, since they may have
    /// changed while it was down.
    pub fn access(&self) -> Option<AccessMetadata> {
        let config = self.config();
        let is_secured = config.access.enforces_acls || config.http.iter().any(|http| http.security.authenticates());
        (self.has_caught_up() || !is_secured).then(|| self.image().access.clone())
    }

    /// Call this once the node's metadata has everything that was committed before the node started.
    pub fn mark_caught_up(&self) {
        self.control.event_observer.start();
        self.has_caught_up.store(true, Relaxed);
    }

    pub fn has_caught_up(&self) -> bool {
        self.has_caught_up.load(Relaxed)
    }

    pub fn attach_broker(&self, replicas: ReplicaManager, groups: Arc<GroupCoordinator>, shares: Arc<ShareManager>) {
        self.broker.get_or_init(|| BrokerParts { replicas, groups, shares });
    }

    pub fn mark_ready(&self, id: NodeId, controller_client: ControllerClient) {
        self.started_node.get_or_init(|| StartedNode { id, controller_client });
    }

    pub fn mark_stopping(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// This node's id, or `None` until the node is ready.
    pub fn node_id(&self) -> Option<NodeId> {
        self.started_node.get().map(|node| node.id)
    }

    /// The liveness probe. It fails only where a restart could help, so not for a long recovery or a lost quorum.
    pub fn check_alive(&self) -> Result<(), &'static str> {
        if self.control.watchdog.is_stuck() { Err("it is stuck") } else { Ok(()) }
    }

    /// The readiness probe. It passes if a broker is serving clients, or if a controller-only node is in touch with the
    /// quorum. The error completes "the node is not ready: …".
    pub fn check_ready(&self) -> Result<(), &'static str> {
        self.check_alive()?;
        let id = self.node_id().ok_or("it is starting")?;
        if self.is_stopping.load(Relaxed) {
            return Err("it is stopping");
        }
        match self.broker.get() {
            Some(broker) if *broker.replicas.watch_isolation().borrow() => Err("it is isolated from the cluster"),
            Some(broker) if broker.replicas.image().active_broker(id).is_none() => Err("it is fenced"),
            None if self.control.health.view().has_lost_controller => Err("it finds no controller"),
            _ => Ok(()),
        }
    }

    /// Like [`Self::check_ready`], and also requires the broker to be in every ISR that it can be in. Once this passes,
    /// a rolling restart may go on to the next node.
    pub async fn check_in_sync(&self) -> Result<(), &'static str> {
        self.check_ready()?;
        let mut cached = self.cached_is_lagging.lock().await;
        let id = self.node_id().unwrap_or_default();
        let image = self.image();
        if cached.is_none_or(|(version, _)| version != image.version) {
            let version = image.version;
            let is_lagging = self.run_blocking(move || is_out_of_any_isr(&image, id)).await;
            *cached = Some((version, is_lagging));
        }
        if cached.is_some_and(|(_, is_lagging)| is_lagging) { Err("it is catching up") } else { Ok(()) }
    }

    /// Runs `work` in the blocking pool. Use this for anything whose cost grows with the cluster or with a record's
    /// size, so that it does not hold up the requests on a data thread.
    pub async fn run_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.host.blocking_with_permit(&self.blocking_job_permits, work).await
    }

    pub(crate) fn image(&self) -> Arc<MetadataImage> {
        self.control.metadata.image()
    }
}

/// Whether `broker` is missing from an ISR that it could join. Partitions without a leader, replicas that a
/// reassignment is adding, and replicas in a failed directory do not count.
fn is_out_of_any_isr(image: &MetadataImage, broker: NodeId) -> bool {
    image.partitions().any(|(_, partition)| {
        partition.leader.is_some()
            && partition.original_replicas().contains(&broker)
            && !partition.in_sync_replicas.contains(&broker)
            && image.live_replica(partition, broker).is_some()
    })
}
