//! The [`ShareManager`]: all of a broker's queues and share sessions, and the operations on them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_config::NodeConfig;
use floodmark_coordinator::{DeliveryStates, GroupCoordinator};
use floodmark_host::{Host, RateLimitedLog, TaskSet};
use floodmark_metadata::OverridesOwner;
use floodmark_peer::{Channel, PeerConnection, PeerError, serve_multiplexed};
use floodmark_replication::{LeaderClient, ReplicaManager};
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::context::ShareContext;
use crate::exchange::ShareRequest;
use crate::fetch::Fetcher;
use crate::queue::{Queue, QueueId};
use crate::queue_table::QueueTable;
use crate::queue_task::run_queue;
use crate::session::SessionTable;
use crate::{
    Acknowledgement, AcknowledgementKind, DeadLetterProblem, Delivery, QueueReport, ShareFetch, ShareSession,
    TopicCreator,
};

/// How often a coordinator makes sure that the queues with dead letters are loaded at their leaders.
const RESUME_INTERVAL: Duration = Duration::from_secs(5);

pub struct ShareManager {
    context: Arc<ShareContext>,
    sessions: Mutex<SessionTable>,
    owner_count: AtomicU64,
}

/// Stands for a client's connection. Dropping it closes the share sessions that the connection has opened.
pub struct SessionOwner {
    manager: Arc<ShareManager>,
    number: u64,
}

impl ShareManager {
    /// The caller must run the returned future, which owns the queues' tasks.
    pub fn new(
        host: Host,
        config: Arc<NodeConfig>,
        replicas: ReplicaManager,
        groups: Arc<GroupCoordinator>,
        create_topic: TopicCreator,
    ) -> (Arc<Self>, impl Future<Output = ()> + Send + use<>) {
        let (queues, mut load_requests) = QueueTable::new();
        let context = Arc::new(ShareContext {
            leaders: LeaderClient::new(host.clone(), replicas.clone(), Channel::Shares),
            host,
            config,
            replicas,
            groups,
            queues,
            create_topic,
            load_count: AtomicU64::new(0),
            cached_bytes: Arc::default(),
            rate_limited_log: RateLimitedLog::default(),
        });
        let manager = Self { context: context.clone(), sessions: Mutex::default(), owner_count: AtomicU64::new(0) };
        let background_work = async move {
            let run_queues = async {
                let mut tasks = TaskSet::default();
                while let Some(request) = load_requests.recv().await {
                    tasks.add(context.host.spawn(run_queue(context.clone(), request)));
                }
            };
            tokio::join!(biased; run_queues, follow_settings(&context), resume_dead_letters(&context));
        };
        (Arc::new(manager), Box::pin(background_work))
    }

    /// Serves another broker's connection on the shares channel.
    pub async fn serve_peer_requests(&self, connection: PeerConnection) -> Result<Infallible, PeerError> {
        serve_multiplexed(connection, |request| self.context.handle(request)).await
    }

    pub fn new_session_owner(self: &Arc<Self>) -> SessionOwner {
        SessionOwner { manager: self.clone(), number: self.owner_count.fetch_add(1, Relaxed) }
    }

    /// Opens a session without partitions. If it replaces one, the member keeps the records that it holds.
    pub fn open_session(&self, group: &str, member: &str, owner: &SessionOwner) -> Result<Arc<ShareSession>, ApiError> {
        let max_sessions = self.context.config.groups.shares.max_sessions;
        let (session, replaced) = self.sessions.lock().open(group, member, owner.number, max_sessions)?;
        if let Some(replaced) = replaced {
            self.retire(&replaced, false);
        }
        Ok(session)
    }

    /// Finds the session for a request with `epoch`, and expects the following epoch from then on.
    pub fn resume_session(&self, group: &str, member: &str, epoch: i32) -> Result<Arc<ShareSession>, ApiError> {
        self.sessions.lock().resume(group, member, epoch)
    }

    /// Finds the session for its last request. The caller must pass it to [`Self::close_session`].
    pub fn take_session(&self, group: &str, member: &str) -> Result<Arc<ShareSession>, ApiError> {
        self.sessions.lock().remove(group, member)
    }

    /// Releases the records that the session's member holds on this broker.
    pub fn close_session(&self, session: &ShareSession) {
        self.retire(session, true);
    }

    pub fn add_partition(&self, session: &ShareSession, partition: PartitionId) {
        session.add(partition);
        // The group may have been reset since it last had members. If word of that was lost, the queue learns it now.
        if let Some(queue) = self.context.queues.loaded(&session.queue_id(partition)) {
            queue.store_again();
        }
    }

    /// Acquires records from the session's partitions. Returns those that have records or an error.
    pub async fn fetch(
        &self,
        session: &Arc<ShareSession>,
        request: ShareFetch,
        authorize: impl Fn(PartitionId) -> Result<(), ErrorCode>,
    ) -> BTreeMap<PartitionId, Result<Delivery, ApiError>> {
        Fetcher::new(&self.context, session, request).run(authorize).await
    }

    /// Applies all of a partition's acknowledgements or none, and waits until that is stored. After REQUEST_TIMED_OUT
    /// or NOT_LEADER_OR_FOLLOWER they may have taken effect or not.
    pub async fn acknowledge(
        &self,
        session: &ShareSession,
        partition: PartitionId,
        acknowledgements: &[Acknowledgement],
    ) -> Result<(), ApiError> {
        let is_renewal = |acknowledgement: &Acknowledgement| acknowledgement.kind == AcknowledgementKind::Renew;
        let acknowledge = async {
            let queue = self.find_queue(&session.queue_id(partition)).await?;
            let revision = queue.update(|locked, now| {
                if locked.is_closed() {
                    return Err(ErrorCode::NotLeaderOrFollower.into());
                }
                if !locked.settings.allows_renewal && acknowledgements.iter().any(is_renewal) {
                    let problem = "This group has share.renew.acknowledge.enable=false.";
                    return Err(ApiError::new(ErrorCode::InvalidRecordState, problem));
                }
                locked.state.acknowledge(&session.member, acknowledgements, now)?;
                Ok(locked.state.revision())
            })?;
            // Locks are not stored.
            let only_renews = acknowledgements.iter().all(is_renewal);
            if !only_renews && !self.context.host.planted_bugs().has(Bug::ConfirmsBeforeStoring) {
                queue.wait_until_stored(revision).await?;
            }
            Ok(())
        };
        let outcome = timeout(self.context.config.groups.commit_timeout, acknowledge).await;
        outcome.unwrap_or_else(|_| {
            Err(ApiError::new(ErrorCode::RequestTimedOut, "The group's coordinator has not stored it."))
        })
    }

    /// How long a lock of the session's group lasts.
    pub fn lock_duration(&self, session: &ShareSession) -> Duration {
        // Resolving the settings again would be a large part of the cost of a request.
        match self.context.queues.any_loaded_of_group(&session.group) {
            Some(queue) => queue.inspect(|locked| locked.settings.delivery.lock_duration),
            None => self.context.settings_of(&session.group).delivery.lock_duration,
        }
    }

    /// Describes the queues of a group that this broker coordinates, by its latest committed state.
    pub async fn describe(&self, group: &str) -> Result<Vec<QueueReport>, ApiError> {
        let states = self.context.groups.share_groups().read_states(group).await?;
        Ok(self.gather_reports(group, states).await)
    }

    /// Like [`Self::describe`], but waits only for the partitions' leaders, and so may show uncommitted state. It is
    /// empty unless this broker has loaded such a share group.
    pub async fn peek(&self, group: &str) -> Vec<QueueReport> {
        let states = self.context.groups.share_groups().peek_states(group);
        self.gather_reports(group, states.unwrap_or_default()).await
    }

    /// Why dead letters are waiting, for each queue on this broker that has failed to write them.
    pub fn dead_letter_problems(&self) -> Vec<DeadLetterProblem> {
        let queues = self.context.queues.all_loaded();
        queues.iter().filter_map(|queue| queue.inspect(|locked| locked.dead_letter_problem.clone())).collect()
    }

    /// Tells the leaders of `partitions` that an operator has reset or deleted the group's state there.
    pub async fn announce_reset(&self, group: &str, partitions: Vec<PartitionId>) {
        let group = Arc::<str>::from(group);
        let verify =
            |partition| self.context.send(ShareRequest::VerifyState(QueueId { group: group.clone(), partition }));
        // A leader that is not reached finds out when a session next adds the partition.
        join_all(partitions.into_iter().map(verify)).await;
    }

    async fn gather_reports(&self, group: &str, states: DeliveryStates) -> Vec<QueueReport> {
        let group = Arc::<str>::from(group);
        let gather = |(partition, stored)| {
            QueueReport::gather(&self.context, QueueId { group: group.clone(), partition }, stored)
        };
        join_all(states.into_iter().map(gather)).await
    }

    async fn find_queue(&self, id: &QueueId) -> Result<Arc<Queue>, ApiError> {
        match self.context.queues.loaded(id) {
            Some(queue) => Ok(queue),
            None => self.context.queues.load(id, &self.context.replicas)?.wait_for(Clone::clone).await,
        }
    }

    /// Takes a session that has ended out of its group's queues.
    fn retire(&self, session: &ShareSession, releases_records: bool) {
        session.forget_all();
        for queue in self.context.queues.loaded_of_group(&session.group) {
            queue.update(|locked, now| {
                locked.unpark(session);
                if releases_records {
                    locked.state.release_member(&session.member, now);
                }
            });
        }
    }
}

impl Drop for SessionOwner {
    fn drop(&mut self) {
        let sessions = self.manager.sessions.lock().remove_owned_by(self.number);
        for session in sessions {
            self.manager.close_session(&session);
        }
    }
}

/// Passes changes of settings on to the queues. Never returns.
async fn follow_settings(context: &ShareContext) {
    let mut images = context.replicas.watch_image();
    let broker = OverridesOwner::Broker(context.replicas.broker_id());
    let mut old = images.borrow_and_update().clone();
    loop {
        images.next_change().await;
        let new = images.borrow_and_update().clone();
        let has_changed = |owner: &OverridesOwner| old.overrides(owner) != new.overrides(owner);
        let have_defaults_changed = old.settings.overrides != new.settings.overrides || has_changed(&broker);
        for queue in context.queues.all_loaded() {
            if have_defaults_changed || has_changed(&OverridesOwner::Group(queue.id.group.clone())) {
                queue.refresh_settings(context);
            }
        }
        old = new;
    }
}

/// Has new leaders write the dead letters that earlier ones have left, even if the group has no consumers. Never
/// returns.
async fn resume_dead_letters(context: &ShareContext) {
    loop {
        sleep(RESUME_INTERVAL).await;
        let queues = context.groups.share_groups().peek_dead_letters();
        let resume = |(group, partition)| context.send(ShareRequest::Resume(QueueId { group, partition }));
        // A request that fails is repeated in the next round.
        join_all(queues.into_iter().map(resume)).await;
    }
}
