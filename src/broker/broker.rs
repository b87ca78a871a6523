//! The [`Broker`]: the replicas and coordinators of a node's broker role, which its request handlers share.

use std::ops::Range;
use std::sync::Arc;

use floodmark_config::NodeConfig;
use floodmark_controller::{FailureTimeouts, MetadataPublisher};
use floodmark_coordinator::{GroupCoordinator, PartitionVerification, TransactionCoordinator};
use floodmark_host::{Host, Task};
use floodmark_inspection::Inspector;
use floodmark_metadata::Topic;
use floodmark_metadata::decide::AllocateProducerIds;
use floodmark_peer::Channel;
use floodmark_replication::{LeaderClient, Replica, ReplicaManager};
use floodmark_share::ShareManager;
use floodmark_wire::{ErrorCode, NodeId, ProducerId};
use tokio::time::{Instant, timeout_at};

use crate::api::FetchSessions;
use crate::fault_hooks::{BrokerHandle, FaultHooks};
use crate::server::{CONTROLLER_TIMEOUT, EndpointType, Server, ServerParts};
use crate::service::dead_letter_topic_creator;
use crate::topics::find_partition;
use crate::transactions::TransactionRequest;

/// The running broker role of a node. Every connection on a broker listener holds a reference to it.
pub struct Broker {
    pub host: Host,
    pub id: NodeId,
    pub config: Arc<NodeConfig>,
    pub timeouts: FailureTimeouts,
    pub server: Arc<Server>,
    /// The newest committed metadata on this node. The image in `replicas` can lag it, because that image is published
    /// only after the local replicas have acted on it.
    pub metadata_publisher: Arc<MetadataPublisher>,
    pub replicas: ReplicaManager,
    pub group_coordinator: Arc<GroupCoordinator>,
    pub transaction_coordinator: TransactionCoordinator,
    /// Sends partition verifications and transaction markers to other brokers.
    pub transaction_exchange: LeaderClient<TransactionRequest, Option<PartitionVerification>>,
    pub shares: Arc<ShareManager>,
    pub fetch_sessions: FetchSessions,
    pub fault_hooks: Option<Arc<dyn FaultHooks>>,
    pub inspector: Arc<Inspector>,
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

impl Broker {
    /// Creates the broker. The returned task runs the coordinators and the other background work.
    pub fn start(
        parts: ServerParts,
        id: NodeId,
        replicas: ReplicaManager,
        fault_hooks: Option<Arc<dyn FaultHooks>>,
    ) -> (Arc<Self>, Task) {
        let ServerParts { control, inspector, .. } = parts.clone();
        let host = inspector.host.clone();
        let NodeConfig { ref groups, transactions, .. } = *control.config;
        let timeouts = control.timeouts;
        let (transaction_coordinator, decisions) =
            TransactionCoordinator::new(host.clone(), replicas.clone(), transactions, timeouts.failover_timeout());
        let group_coordinator = Arc::new(GroupCoordinator::new(host.clone(), replicas.clone(), groups.clone()));
        let server = Server::new(parts, EndpointType::Broker, id, replicas.watch_image());
        let (shares, run_shares) = ShareManager::new(
            host.clone(),
            control.config.clone(),
            replicas.clone(),
            group_coordinator.clone(),
            dead_letter_topic_creator(&server),
        );
        inspector.attach_broker(replicas.clone(), group_coordinator.clone(), shares.clone());
        let broker = Arc::new(Self {
            group_coordinator,
            transaction_coordinator,
            transaction_exchange: LeaderClient::new(host.clone(), replicas.clone(), Channel::Transactions),
            shares,
            server,
            fetch_sessions: FetchSessions::new(control.config.fetch_session_slots),
            host,
            id,
            config: control.config.clone(),
            timeouts,
            metadata_publisher: control.metadata.clone(),
            replicas,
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
                this.server.run_replication_growth(),
                this.server.delete_expired_tokens(),
                this.server.publish_user_changes(),
                run_shares,
            );
        };
        (broker.clone(), broker.host.spawn(background_work))
    }

    /// Returns this broker's replica of a partition, whether it is the leader or a follower.
    pub fn find_replica(&self, topic: &Topic, index: i32) -> Result<Arc<Replica>, ErrorCode> {
        self.replicas.get(find_partition(topic, index)?).ok_or(ErrorCode::NotLeaderOrFollower)
    }

    /// Hands out an unused producer id, first fetching a new block from the controller if this broker has none left.
    /// Returns `None` if no block arrives within [`CONTROLLER_TIMEOUT`].
    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let deadline = Instant::now() + CONTROLLER_TIMEOUT;
        let mut ids = timeout_at(deadline, self.producer_ids.lock()).await.ok()?;
        if ids.unused_ids.is_empty() {
            let allocation = ids.pending_allocation.get_or_insert_with(|| {
                let controller_client = self.server.controller_client.clone();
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
