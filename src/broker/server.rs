//! The [`Server`]: what a node needs to serve Kafka's protocol, on its broker listeners or on its controller listeners.

use std::sync::Arc;
use std::time::Duration;

use floodmark_config::NodeConfig;
use floodmark_controller::{ClusterHealth, ControlPlane, ControllerClient, EventReporter, FailureTimeouts};
use floodmark_host::{Host, RateLimitedLog, watch};
use floodmark_inspection::Inspector;
use floodmark_metadata::MetadataImage;
use floodmark_metadata::decide::Decision;
use floodmark_metadata::timeline::Actor;
use floodmark_peer::Peers;
use floodmark_security::{AccessMetadata, QuotaMeters};
use floodmark_wire::{ApiError, ErrorCode, MemoryBudget, NodeId};
use tokio::time::{Instant, timeout_at};

use crate::Loggers;

/// How long a non-administrative request waits for the controller. After that, its client retries.
pub const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(2);

/// Which kind of listener a [`Server`] serves, numbered as in DescribeCluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointType {
    Broker = 1,
    Controller = 2,
}

/// The state that the connections on one kind of listener share. A node with both roles has two of these.
pub struct Server {
    pub endpoint_type: EndpointType,
    /// Spawns onto the data plane.
    pub host: Host,
    pub id: NodeId,
    /// The settings that the node started with.
    pub config: Arc<NodeConfig>,
    /// Those settings, with the ones that have been set at run time.
    pub live_config: watch::Receiver<Arc<NodeConfig>>,
    pub timeouts: FailureTimeouts,
    pub peers: Arc<Peers>,
    /// Sends requests to whichever node is the controller.
    pub controller_client: ControllerClient,
    pub cluster_health: Arc<ClusterHealth>,
    pub event_reporter: Arc<EventReporter>,
    /// Limits the memory held by requests, across all connections.
    pub request_memory: Arc<MemoryBudget>,
    /// Limits the memory held by responses that are not yet sent, across all connections.
    pub response_memory: Arc<MemoryBudget>,
    pub quota_meters: QuotaMeters,
    pub rate_limited_log: RateLimitedLog,
    pub loggers: Arc<Loggers>,
    /// The source of the console's pages and of the metrics. Handlers record request and traffic metrics in it.
    pub inspector: Arc<Inspector>,
    /// Wakes connections so that they can check whether their user was deleted. It changes only when the users do, so
    /// other metadata changes wake no connection.
    pub users: watch::Sender<AccessMetadata>,
    images: watch::Receiver<Arc<MetadataImage>>,
}

/// The parts of a node that both of its servers use.
#[derive(Clone)]
pub struct ServerParts {
    pub control: ControlPlane,
    pub controller_client: ControllerClient,
    pub inspector: Arc<Inspector>,
    pub loggers: Arc<Loggers>,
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

impl Server {
    /// Clients are answered from `images`. A broker passes the images that its replicas have acted on.
    pub fn new(
        ServerParts { control, controller_client, inspector, loggers }: ServerParts,
        endpoint_type: EndpointType,
        id: NodeId,
        images: watch::Receiver<Arc<MetadataImage>>,
    ) -> Arc<Self> {
        let ControlPlane { config, live_config, timeouts, peers, health, event_reporter, .. } = control;
        let limits = &config.connections;
        let access = images.borrow().access.clone();
        Arc::new(Self {
            endpoint_type,
            host: inspector.host.clone(),
            id,
            live_config: live_config.subscribe(),
            timeouts,
            peers,
            controller_client,
            cluster_health: health,
            event_reporter,
            request_memory: MemoryBudget::new(limits.max_buffered_bytes),
            response_memory: MemoryBudget::new(limits.max_buffered_bytes),
            quota_meters: QuotaMeters::default(),
            rate_limited_log: RateLimitedLog::default(),
            loggers,
            inspector,
            users: watch::Sender::new(access),
            images,
            config,
        })
    }

    pub fn image(&self) -> Arc<MetadataImage> {
        self.images.borrow().clone()
    }

    pub fn watch_image(&self) -> watch::Receiver<Arc<MetadataImage>> {
        self.images.clone()
    }

    /// Keeps `self.users` up to date with the metadata. Never returns.
    pub async fn publish_user_changes(&self) {
        let mut images = self.watch_image();
        loop {
            let access = images.borrow_and_update().access.clone();
            if !access.shares_users_with(&self.users.borrow()) {
                self.users.send(access);
            }
            images.next_change().await;
        }
    }

    /// The broker to report to clients as the controller. Every broker forwards admin requests, so any active broker
    /// will do if the real controller is not a broker.
    pub fn controller_for_clients(&self, image: &MetadataImage) -> NodeId {
        let controller = self.controller_client.controller_id().and_then(|id| image.active_broker(id));
        controller.or_else(|| image.active_brokers().next()).map_or(self.id, |broker| broker.id)
    }

    /// Whether this is the active broker with the lowest id, which does the chores that the cluster needs only once.
    pub fn is_first_broker(&self, image: &MetadataImage) -> bool {
        image.active_brokers().next().is_some_and(|first| first.id == self.id)
    }

    /// Submits `decision` to the controller, then waits until this server's metadata includes the result, so that the
    /// client can read its own write. `actor` is that client, unless the decision is the node's own.
    pub async fn forward_to_controller<D: Decision<Response: Send + 'static>>(
        &self,
        actor: Option<Actor>,
        decision: D,
        deadline: Instant,
    ) -> Result<D::Response, ApiError> {
        let submit = self.controller_client.submit_for(actor, decision);
        let (response, version) = with_controller_deadline(deadline, submit).await?;
        // The decision is already committed, so a timeout here must not turn it into an error.
        let _ = timeout_at(deadline, self.watch_image().wait_until(|image| image.version >= version)).await;
        Ok(response)
    }

    /// Returns an image that includes everything the controller committed before this call.
    pub async fn newest_image(&self, deadline: Instant) -> Result<Arc<MetadataImage>, ApiError> {
        with_controller_deadline(deadline, self.controller_client.newest_image(self.watch_image())).await
    }
}
