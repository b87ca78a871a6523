//! What every handler of a broker shares.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::NodeConfig;
use floodmark_controller::{ClusterHealth, ControlPlane, ControllerClient, MetadataPublisher};
use floodmark_coordinator::{GroupCoordinator, TransactionCoordinator};
use floodmark_host::{Host, RateLimitedLog, Task, watch};
use floodmark_inspection::Inspector;
use floodmark_metadata::decide::{AllocateProducerIds, Decision};
use floodmark_metadata::{MetadataImage, Topic};
use floodmark_peer::{Channel, MultiplexedClient, Peers};
use floodmark_replication::{Replica, ReplicaManager};
use floodmark_security::{AccessMetadata, QuotaMeter, QuotaMeters};
use floodmark_wire::{ApiError, ErrorCode, MemoryBudget, NodeId, ProducerId};
use tokio::time::{Instant, timeout_at};

use crate::Loggers;
use crate::api::FetchSessions;
use crate::topics::find_partition;
use crate::transactions::{TransactionRequest, TransactionResponse};

/// How long a request that is not about administration waits for the controller. Its client will ask again.
pub const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Broker {
    pub host: Host,
    pub id: NodeId,
    pub config: Arc<NodeConfig>,
    pub peers: Arc<Peers>,
    pub controller_client: ControllerClient,
    pub metadata_publisher: Arc<MetadataPublisher>,
    pub cluster_health: Arc<ClusterHealth>,
    pub replicas: ReplicaManager,
    pub group_coordinator: Arc<GroupCoordinator>,
    pub transaction_coordinator: TransactionCoordinator,
    pub transaction_exchange: MultiplexedClient<TransactionRequest, TransactionResponse>,
    pub request_memory: Arc<MemoryBudget>,
    pub response_memory: Arc<MemoryBudget>,
    pub connection_rate: Option<QuotaMeter>,
    pub quota_meters: QuotaMeters,
    pub rate_limited_log: RateLimitedLog,
    pub fetch_sessions: FetchSessions,
    pub loggers: Arc<Loggers>,
    pub inspector: Arc<Inspector>,
    /// Changes only when the users do, so that other changes to the metadata wake no connection.
    pub users: watch::Sender<AccessMetadata>,
    producer_ids: tokio::sync::Mutex<ProducerIdBlock>,
}

#[derive(Default)]
struct ProducerIdBlock {
    /// What is left of this broker's block. A restart abandons it.
    unused_ids: Range<i64>,
    /// The request for the next block. It outlasts the client that caused it, because a quorum on slow disks may need
    /// longer to commit than any one client waits.
    pending_allocation: Option<Task<Option<Range<i64>>>>,
}

/// For a call to the controller, which would go on trying for ever.
pub async fn with_controller_deadline<T>(
    deadline: Instant,
    call: impl Future<Output = Result<T, ApiError>>,
) -> Result<T, ApiError> {
    timeout_at(deadline, call)
        .await
        .map_err(|_| ApiError::new(ErrorCode::RequestTimedOut, "No controller answered in time."))?
}

impl Broker {
    /// The task runs its coordinators and its other background work.
    pub fn start(
        control: &ControlPlane,
        inspector: Arc<Inspector>,
        id: NodeId,
        link: ControllerClient,
        replicas: ReplicaManager,
        loggers: Arc<Loggers>,
    ) -> (Arc<Self>, Task) {
        let host = inspector.host.clone();
        let NodeConfig { groups, transactions, timeouts: timers, ref connections, quota_windows, .. } = *control.config;
        let (transactions, decisions) =
            TransactionCoordinator::new(host.clone(), replicas.clone(), transactions, timers);
        let groups = Arc::new(GroupCoordinator::new(host.clone(), replicas.clone(), groups));
        inspector.attach_broker(replicas.clone(), groups.clone());
        let broker = Arc::new(Self {
            group_coordinator: groups,
            transaction_coordinator: transactions,
            transaction_exchange: MultiplexedClient::new(
                host.clone(),
                control.peers.clone(),
                Channel::Transactions,
                timers.failover_timeout() * 3 / 2,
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
            peers: control.peers.clone(),
            metadata_publisher: control.metadata.clone(),
            cluster_health: control.health.clone(),
            users: watch::Sender::new(replicas.image().access.clone()),
            controller_client: link,
            replicas,
            loggers,
            inspector,
            producer_ids: tokio::sync::Mutex::default(),
        });
        let this = broker.clone();
        let coordinate = async move {
            tokio::join!(biased; this.group_coordinator.run(), this.transaction_coordinator.run(), this.run_marker_sender(decisions), this.run_replication_growth(), this.publish_user_changes());
        };
        (broker.clone(), broker.host.spawn(coordinate))
    }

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

    pub fn find_replica(&self, topic: &Topic, index: i32) -> Result<Arc<Replica>, ErrorCode> {
        self.replicas.get(find_partition(topic, index)?).ok_or(ErrorCode::NotLeaderOrFollower)
    }

    /// Every broker forwards admin writes, so any live one will do if the controller is not a broker.
    pub fn controller_for_clients(&self, image: &MetadataImage) -> NodeId {
        let controller = self.controller_client.controller_id().and_then(|id| image.active_broker(id));
        controller.or_else(|| image.active_brokers().next()).map_or(self.id, |broker| broker.id)
    }

    /// Has the controller decide, and waits until this broker sees the outcome, so that a client reads its own write.
    pub async fn forward_to_controller<D: Decision<Response: Send + 'static>>(
        &self,
        decision: D,
        deadline: Instant,
    ) -> Result<D::Response, ApiError> {
        let (reply, version) = with_controller_deadline(deadline, self.controller_client.submit(decision)).await?;
        let _ = timeout_at(deadline, self.replicas.watch_image().wait_until(|image| image.version >= version)).await;
        Ok(reply)
    }

    /// One that holds all that was decided before this call.
    pub async fn newest_image(&self, deadline: Instant) -> Result<Arc<MetadataImage>, ApiError> {
        with_controller_deadline(deadline, self.controller_client.newest_image(self.replicas.watch_image())).await
    }

    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let deadline = Instant::now() + CONTROLLER_TIMEOUT;
        let mut ids = timeout_at(deadline, self.producer_ids.lock()).await.ok()?;
        if ids.unused_ids.is_empty() {
            let allocation = ids.pending_allocation.get_or_insert_with(|| {
                let link = self.controller_client.clone();
                self.host.spawn(async move { link.submit(AllocateProducerIds).await.ok().map(|(block, _)| block) })
            });
            let allocated = timeout_at(deadline, allocation).await.ok()?;
            ids.pending_allocation = None;
            ids.unused_ids = allocated?;
        }
        ids.unused_ids.next().map(ProducerId)
    }
}
