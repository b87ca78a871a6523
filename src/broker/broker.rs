//! What every handler of a broker shares.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use floodmark_config::NodeConfig;
use floodmark_controller::{Control, Feed, Link, Pulse};
use floodmark_coordinator::{Groups, Transactions};
use floodmark_host::{Complaints, Host, Task, watch};
use floodmark_inspection::Inspector;
use floodmark_metadata::decide::{AllocateProducerIds, Decision};
use floodmark_metadata::{Image, Topic};
use floodmark_peer::{Exchange, Lane, Peers};
use floodmark_replication::{Replica, Replicas};
use floodmark_security::{Access, Meter, Meters};
use floodmark_wire::{ApiError, Budget, ErrorCode, NodeId, ProducerId};
use tokio::time::{Instant, timeout_at};

use crate::Loggers;
use crate::api::FetchSessions;
use crate::topics::find_partition;
use crate::transactions::{Errand, Report};

/// How long a request that is not about administration waits for the controller. Its client will ask again.
pub const CONTROLLER_PATIENCE: Duration = Duration::from_secs(2);

pub struct Broker {
    pub host: Host,
    pub id: NodeId,
    pub config: Arc<NodeConfig>,
    pub peers: Arc<Peers>,
    pub link: Link,
    pub feed: Arc<Feed>,
    pub pulse: Arc<Pulse>,
    pub replicas: Replicas,
    pub groups: Arc<Groups>,
    pub transactions: Transactions,
    pub errands: Exchange<Errand, Report>,
    pub request_memory: Arc<Budget>,
    pub reply_memory: Arc<Budget>,
    pub connection_rate: Option<Meter>,
    pub meters: Meters,
    pub complaints: Complaints,
    pub fetch_sessions: FetchSessions,
    pub loggers: Arc<Loggers>,
    pub inspector: Arc<Inspector>,
    /// Changes only when the users do, so that other changes to the metadata wake no connection.
    pub users: watch::Sender<Access>,
    producer_ids: tokio::sync::Mutex<ProducerIds>,
}

#[derive(Default)]
struct ProducerIds {
    /// What is left of this broker's block. A restart abandons it.
    block: Range<i64>,
    /// The request for the next block. It outlasts the client that caused it, because a quorum on slow disks may need
    /// longer to commit than any one client waits.
    allocation: Option<Task<Option<Range<i64>>>>,
}

/// For a call to the controller, which would go on trying for ever.
pub async fn by_deadline<T>(deadline: Instant, call: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout_at(deadline, call)
        .await
        .map_err(|_| ApiError::new(ErrorCode::RequestTimedOut, "No controller answered in time."))?
}

impl Broker {
    /// The task runs its coordinators and its other background work.
    pub fn start(
        control: &Control,
        inspector: Arc<Inspector>,
        id: NodeId,
        link: Link,
        replicas: Replicas,
        loggers: Arc<Loggers>,
    ) -> (Arc<Self>, Task) {
        let host = inspector.host.clone();
        let NodeConfig { groups, transactions, timers, ref connections, quota_windows, .. } = *control.config;
        let (transactions, decisions) = Transactions::new(host.clone(), replicas.clone(), transactions, timers);
        let groups = Arc::new(Groups::new(host.clone(), replicas.clone(), groups));
        inspector.note_broker(replicas.clone(), groups.clone());
        let broker = Arc::new(Self {
            groups,
            transactions,
            errands: Exchange::new(
                host.clone(),
                control.peers.clone(),
                Lane::Transactions,
                timers.failover_patience() * 3 / 2,
            ),
            request_memory: Budget::new(connections.max_buffered_bytes),
            reply_memory: Budget::new(connections.max_buffered_bytes),
            connection_rate: connections.max_per_second.map(|rate| Meter::new(rate.into(), quota_windows.one)),
            meters: Meters::default(),
            complaints: Complaints::default(),
            fetch_sessions: FetchSessions::new(control.config.fetch_session_slots),
            host,
            id,
            config: control.config.clone(),
            peers: control.peers.clone(),
            feed: control.feed.clone(),
            pulse: control.pulse.clone(),
            users: watch::Sender::new(replicas.image().access.clone()),
            link,
            replicas,
            loggers,
            inspector,
            producer_ids: tokio::sync::Mutex::default(),
        });
        let this = broker.clone();
        let coordinate = async move {
            tokio::join!(biased; this.groups.run(), this.transactions.run(), this.carry_out(decisions), this.grow_topics(), this.follow_users());
        };
        (broker.clone(), broker.host.spawn(coordinate))
    }

    async fn follow_users(&self) {
        let mut images = self.replicas.images();
        loop {
            let access = images.borrow_and_update().access.clone();
            if !access.shares_users_with(&self.users.borrow()) {
                self.users.send(access);
            }
            images.next_change().await;
        }
    }

    pub fn replica(&self, topic: &Topic, index: i32) -> Result<Arc<Replica>, ErrorCode> {
        self.replicas.get(find_partition(topic, index)?).ok_or(ErrorCode::NotLeaderOrFollower)
    }

    /// Every broker forwards admin writes, so any live one will do if the controller is not a broker.
    pub fn controller_for_clients(&self, image: &Image) -> NodeId {
        let controller = self.link.controller_id().and_then(|id| image.active_broker(id));
        controller.or_else(|| image.active_brokers().next()).map_or(self.id, |broker| broker.id)
    }

    /// Has the controller decide, and waits until this broker sees the outcome, so that a client reads its own write.
    pub async fn forward<D: Decision<Reply: Send + 'static>>(
        &self,
        decision: D,
        deadline: Instant,
    ) -> Result<D::Reply, ApiError> {
        let (reply, version) = by_deadline(deadline, self.link.submit(decision)).await?;
        let _ = timeout_at(deadline, self.replicas.images().wait_until(|image| image.version >= version)).await;
        Ok(reply)
    }

    /// One that holds all that was decided before this call.
    pub async fn newest_image(&self, deadline: Instant) -> Result<Arc<Image>, ApiError> {
        by_deadline(deadline, self.link.newest_image(self.replicas.images())).await
    }

    pub async fn next_producer_id(&self) -> Option<ProducerId> {
        let deadline = Instant::now() + CONTROLLER_PATIENCE;
        let mut ids = timeout_at(deadline, self.producer_ids.lock()).await.ok()?;
        if ids.block.is_empty() {
            let allocation = ids.allocation.get_or_insert_with(|| {
                let link = self.link.clone();
                self.host.spawn(async move { link.submit(AllocateProducerIds).await.ok().map(|(block, _)| block) })
            });
            let allocated = timeout_at(deadline, allocation).await.ok()?;
            ids.allocation = None;
            ids.block = allocated?;
        }
        ids.block.next().map(ProducerId)
    }
}
