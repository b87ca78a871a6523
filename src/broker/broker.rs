//! The [`Broker`]: the state that all request handlers share, and the calls that they make to the controller.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::NodeConfig;
use floodmark_controller::{
    ClusterHealth, ControlPlane, ControllerClient, EventReporter, FailureTimeouts, MetadataPublisher,
};
use floodmark_coordinator::{GroupCoordinator, TransactionCoordinator};
use floodmark_host::{Host, RateLimitedLog, Task, watch};
use floodmark_inspection::Inspector;
use floodmark_metadata::decide::{AllocateProducerIds, Decision};
use floodmark_metadata::timeline::Actor;
use floodmark_metadata::{MetadataImage, Topic};
use floodmark_peer::{Channel, MultiplexedClient, Peers};
use floodmark_replication::{Replica, ReplicaManager};
use floodmark_security::{AccessMetadata, QuotaMeter, QuotaMeters};
use floodmark_wire::{ApiError, ErrorCode, MemoryBudget, NodeId, ProducerId};
use tokio::time::{Instant, timeout_at};

use crate::Loggers;
use crate::api::FetchSessions;
use crate::fault_hooks::{BrokerHandle, FaultHooks};
use crate::topics::find_partition;
use crate::transactions::{TransactionRequest, TransactionResponse};

/// How long a non-administrative request waits for the controller. After that, its client retries.
pub const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(2);

/// The running broker role of a node. Every connection and request handler holds a reference to it.
pub struct Broker {
    pub host: Host,
    pub id: NodeId,
    pub config: Arc<NodeConfig>,
    pub timeouts: FailureTimeouts,
    pub peers: Arc<Peers>,
    /// Sends requests to whichever node is the controller.
    pub controller_client: ControllerClient,
    /// The newest committed metadata on this node. The image in `replicas` can lag it, because that image is published
    /// only after the local replicas have acted on it.
    pub metadata_publisher: Arc<MetadataPublisher>,
    pub cluster_health: Arc<ClusterHealth>,
    pub event_reporter: Arc<EventReporter>,
    pub replicas: ReplicaManager,
    pub group_coordinator: Arc<GroupCoordinator>,
    pub transaction_coordinator: TransactionCoordinator,
    /// Sends partition verifications and transaction markers to other brokers.
    pub transaction_exchange: MultiplexedClient<TransactionRequest, TransactionResponse>,
    /// Limits the memory held by requests, across all connections.
    pub request_memory: Arc<MemoryBudget>,
    /// Limits the memory held by responses that are not yet sent, across all connections.
    pub response_memory: Arc<MemoryBudget>,
    /// Enforces `max.connection.creation.rate`, if it is set.
    pub connection_rate: Option<QuotaMeter>,
    pub quota_meters: QuotaMeters,
    pub rate_limited_log: RateLimitedLog,
    pub fetch_sessions: FetchSessions,
    pub loggers: Arc<Loggers>,
    pub fault_hooks: Option<Arc<dyn FaultHooks>>,
    /// The source of the console's pages and of the metrics. Handlers record request and traffic metrics in it.
    pub inspector: Arc<Inspector>,
    /// Wakes connections so that they can check whether their user was deleted. It changes only when the users do, so
    /// other metadata changes wake no connection.
    pub users: watch::Sender<AccessMetadata>,
    producer_ids: tokio::sync::Mutex<ProducerIdBlock>,
}

/// The producer ids that the controller has allocated to this broker.
#[derive(Default)]
struct ProducerIdBlock {
    /// What is left of the current block. A restart abandons these ids.
    unused_ids: Range<i64>,
    /// The request for the next block. It outlives the client request that caused it, because a quorum on slow disks
    /// may need longer to commit than any one client waits.
    pending_allocation: Option<Task<Option<Range<i64>>>>,
}

/// Bounds a call to the controller, which would otherwise retry for ever. Fails with REQUEST_TIMED_OUT at `deadline`.
pub async fn with_controller_deadline<T>(
    deadline: Instant,
    call: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    timeout_at(deadline, call)
        .await
        .map_err(|_| ApiError::new(ErrorCode::RequestTimedOut, "No controller answered in time."))?
}

impl Broker {
    /// Creates the broker. The returned task runs the coordinators and the other background work.
    pub fn start(
        control: &ControlPlane,
        inspector: Arc<Inspector>,
        id: NodeId,
        controller_client: ControllerClient,
        replicas: ReplicaManager,
        loggers: Arc<Loggers>,
        fault_hooks: Option<Arc<dyn FaultHooks>>,
    ) -> (Arc<Self>, Task) {
        let host = inspector.host.clone();
        let NodeConfig { groups, transactions, ref connections, quota_windows, .. } = *control.config;
        let timeouts = control.timeouts;
        let (transaction_coordinator, decisions) =
            TransactionCoordinator::new(host.clone(), replicas.clone(), transactions, timeouts.failover_timeout());
        let group_coordinator = Arc::new(GroupCoordinator::new(host.clone(), replicas.clone(), groups));
        inspector.attach_broker(replicas.clone(), group_coordinator.clone());
        let broker = Arc::new(Self {
            group_coordinator,
            transaction_coordinator,
            transaction_exchange: MultiplexedClient::new(
                host.clone(),
                control.peers.clone(),
                Channel::Transactions,
                timeouts.failover_timeout() * 3 / 2,
            ),
            request_memory: MemoryBudget::new(connections.max_buffered_bytes),
            response_memory: MemoryBudget::new(connections.max_buffered_bytes),
            connection_rate: connections
                .max_per_second
                .map(|rate| QuotaMeter::new(rate.into(), quota_windows.single_window)),
            quota_meters: QuotaMeters::default(),
            rate_limited_log: RateLimitedLog::default(),
            fetch_sessions: FetchSessions::new(control.config.fetch_session_slots),
            host,
            id,
            config: control.config.clone(),
            timeouts,
            peers: control.peers.clone(),
            metadata_publisher: control.metadata.clone(),
            cluster_health: control.health.clone(),
            event_reporter: control.event_reporter.clone(),
            users: watch::Sender::new(replicas.image().access.clone()),
            controller_client,
            replicas,
            loggers,
            fault_hooks,
            inspector,
            producer_ids: tokio::sync::Mutex::default(),
        });
        if let Some(hooks) = &broker.fault_hooks {
            hooks.on_broker_started(BrokerHandle(broker.clone()));
        }
        let this = broker.clone();
        let background_work = async move {
            tokio::join!(
                biased;
                this.group_coordinator.run(),
                this.transaction_coordinator.run(),
                this.run_marker_sender(decisions),
                this.run_replication_growth(),
                this.publish_user_changes(),
            );
        };
        (broker.clone(), broker.host.spawn(background_work))
    }

    /// Keeps `self.users` up to date with the metadata. Never returns.
    async fn publish_user_changes(&self) {
        let mut images = self.replicas.watch_image();
        loop {
            let access = images.borrow_and_update().access.clone();
            if !access.shares_users_with(&self.users.borrow()) {
                self.users.send(access);
            }
            images.next_change().await;
        }
    }

    /// Returns this broker's replica of a partition, whether it is the leader or a follower.
    pub fn find_replica(&self, topic: &Topic, index: i32) -> Result<Arc<Replica>, ErrorCode> {
        self.replicas.get(find_partition(topic, index)?).ok_or(ErrorCode::NotLeaderOrFollower)
    }

    /// The broker to report to clients as the controller. Every broker forwards admin requests, so any active broker
    /// will do if the real controller is not a broker.
    pub fn controller_for_clients(&self, image: &MetadataImage) -> NodeId {
        let controller = self.controller_client.controller_id().and_then(|id| image.active_broker(id));
        controller.or_else(|| image.active_brokers().next()).map_or(self.id, |broker| broker.id)
    }

    /// Submits `decision` to the controller, then waits until this broker's metadata includes the result, so that the
    /// client can read its own write. `actor` is that client, unless the decision is the broker's own.
    pub async fn forward_to_controller<D: Decision<Response: Send + 'static>>(
        &self,
        actor: Option<Actor>,
        decision: D,
        deadline: Instant,
    ) -> Result<D::Response, ApiError> {
        let submit = self.controller_client.submit_for(actor, decision);
        let (response, version) = with_controller_deadline(deadline, submit).await?;
        // The decision is already committed, so a timeout here must not turn it into an error.
        let _ = timeout_at(deadline, self.replicas.watch_image().wait_until(|image| image.version >= version)).await;
        Ok(response)
    }

    /// Returns an image that includes everything the controller committed before this call.
    pub async fn newest_image(&self, deadline: Instant) -> Result<Arc<MetadataImage>, ApiError> {
        with_controller_deadline(deadline, self.controller_client.newest_image(self.replicas.watch_image())).await
    }

    /// Hands out an unused producer id, first fetching a new block from the controller if this broker has none left.
    /// Returns `None` if no block arrives within [`CONTROLLER_TIMEOUT`].
    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let deadline = Instant::now() + CONTROLLER_TIMEOUT;
        let mut ids = timeout_at(deadline, self.producer_ids.lock()).await.ok()?;
        if ids.unused_ids.is_empty() {
            let allocation = ids.pending_allocation.get_or_insert_with(|| {
                let controller_client = self.controller_client.clone();
                self.host.spawn(async move {
                    controller_client.submit(AllocateProducerIds).await.ok().map(|(block, _)| block)
                })
            });
            let allocated = timeout_at(deadline, allocation).await.ok()?;
            ids.pending_allocation = None;
            ids.unused_ids = allocated?;
        }
        ids.unused_ids.next().map(ProducerId)
    }
}
