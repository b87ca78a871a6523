//! A queue as the rest of the broker uses it: its [state machine](crate::state) behind a lock, with the share sessions
//! that wait on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_config::ShareGroupSettings;
use floodmark_host::{Host, watch};
use floodmark_replication::{ConsumerFetch, FetchWaker, IsolationLevel, ReadableOffsets, Replica};
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::batch_cache::BatchCache;
use crate::batches::LogBatch;
use crate::context::ShareContext;
use crate::reader::QueueReader;
use crate::state::{QueueState, ReadPlan};
use crate::{DeadLetterProblem, ShareSession};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueueId {
    pub group: Arc<str>,
    pub partition: PartitionId,
}

/// One share group's queue in a partition that this broker leads, for one leader epoch at most.
pub struct Queue {
    pub id: QueueId,
    pub replica: Arc<Replica>,
    pub leader_epoch: LeaderEpoch,
    /// The seed of the hashes of keys.
    pub key_seed: u64,
    /// Is told when the replica has more to read, or changes its role.
    pub log_waker: Arc<FetchWaker>,
    /// Lets one fetch read at a time, since concurrent ones would all read the same records.
    pub reader: tokio::sync::Mutex<QueueReader>,
    /// Lets one leadership check run at a time. All the fetches that arrive meanwhile share the next.
    pub checking_leadership: tokio::sync::Mutex<()>,
    pub revision_raised: Notify,
    pub deadline_moved: Notify,
    /// The newest revision that the coordinator has committed. `None` once the queue has closed.
    stored_revision: watch::Sender<Option<u64>>,
    locked: Mutex<LockedQueue>,
}

/// Everything that a queue's lock protects.
pub struct LockedQueue {
    pub state: QueueState,
    pub settings: Arc<ShareGroupSettings>,
    pub readable: ReadableOffsets,
    /// At this time, no later leader had yet taken the queue over.
    pub confirmed_at: Instant,
    /// When the queue's task will next handle timeouts.
    pub wake_up: Instant,
    pub last_used: Instant,
    pub dead_letter_problem: Option<DeadLetterProblem>,
    /// The sessions that have found nothing to fetch, by their numbers.
    parked: BTreeMap<u64, Arc<ShareSession>>,
    /// The number of the session that was last woken. The sessions take turns.
    last_woken: u64,
    is_closed: bool,
}

/// What a fetch has to do next in a queue.
pub enum FetchStep {
    Read(ReadPlan, IsolationLevel),
    /// There are records, but this broker may have been deposed before the fetch arrived. A later leader could then
    /// have had them accepted.
    CheckLeadership,
    /// There is nothing to deliver. The session is marked as ready when there may be.
    Wait,
    /// The queue has closed, and has to be looked up again.
    Reload,
}

impl Queue {
    pub fn new(
        id: QueueId,
        replica: Arc<Replica>,
        leader_epoch: LeaderEpoch,
        state: QueueState,
        settings: ShareGroupSettings,
        loaded_at: Instant,
        context: &ShareContext,
    ) -> Self {
        let locked = LockedQueue {
            state,
            settings: Arc::new(settings),
            readable: ReadableOffsets::default(),
            confirmed_at: loaded_at,
            wake_up: loaded_at,
            last_used: loaded_at,
            dead_letter_problem: None,
            parked: BTreeMap::new(),
            last_woken: 0,
            is_closed: false,
        };
        Self {
            id,
            replica,
            leader_epoch,
            key_seed: context.host.random(),
            log_waker: Arc::default(),
            reader: tokio::sync::Mutex::new(QueueReader::new(BatchCache::new(context.cached_bytes.clone()))),
            checking_leadership: tokio::sync::Mutex::default(),
            revision_raised: Notify::new(),
            deadline_moved: Notify::new(),
            stored_revision: watch::Sender::new(Some(0)),
            locked: Mutex::new(locked),
        }
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&LockedQueue) -> T) -> T {
        look(&self.locked.lock())
    }

    /// Changes the queue under its lock, and wakes whoever has work because of that.
    pub fn update<T>(&self, change: impl FnOnce(&mut LockedQueue, Instant) -> T) -> T {
        self.update_within_fetch(|locked, now| {
            let result = change(locked, now);
            locked.wake_one_session(self.id.partition);
            result
        })
    }

    /// Like [`Self::update`], but wakes no other fetch. The caller does that when it ends, if it leaves any records.
    pub fn update_within_fetch<T>(&self, change: impl FnOnce(&mut LockedQueue, Instant) -> T) -> T {
        let mut locked = self.locked.lock();
        let revision = locked.state.revision();
        let result = change(&mut locked, Instant::now());
        if locked.state.revision() != revision {
            self.revision_raised.notify_one();
        }
        if let Some(deadline) = locked.state.next_deadline().filter(|&deadline| deadline < locked.wake_up) {
            locked.wake_up = deadline;
            self.deadline_moved.notify_one();
        }
        result
    }

    /// Wakes one waiting fetch, if there is anything to deliver.
    pub fn wake_one_session(&self) {
        self.locked.lock().wake_one_session(self.id.partition);
    }

    /// Decides what a fetch that arrived at `arrived_at` does next, and parks its session if it has to wait.
    pub fn next_step(&self, session: &Arc<ShareSession>, arrived_at: Instant) -> FetchStep {
        let mut locked = self.locked.lock();
        locked.last_used = locked.last_used.max(arrived_at);
        match locked.plan_read() {
            _ if locked.is_closed => FetchStep::Reload,
            Some(_) if locked.confirmed_at < arrived_at => FetchStep::CheckLeadership,
            Some(plan) => FetchStep::Read(plan, locked.isolation()),
            None => {
                if session.mark_parked(self.id.partition) {
                    locked.parked.insert(session.number, session.clone());
                }
                FetchStep::Wait
            }
        }
    }

    /// Reads committed batches into memory.
    pub async fn read(&self, request: ReadRequest, host: &Host) -> Result<Vec<Arc<LogBatch>>, ErrorCode> {
        let fetch = ConsumerFetch {
            offset: request.from,
            isolation: request.isolation,
            leader_epoch: Some(self.leader_epoch),
            last_fetched_epoch: None,
            max_bytes: request.max_bytes,
            at_least_one: true,
            allow_follower: false,
            into_memory: true,
        };
        let mut result = self.replica.reader().fetch(fetch, &self.log_waker).await?;
        if host.planted_bugs().has(Bug::DeliversAbortedRecords) {
            result.aborts.clear();
        }
        let bytes = result.fetched.records.to_bytes().map_err(|_| ErrorCode::KafkaStorageError)?;
        LogBatch::split(bytes, result.aborts).map_err(|_| ErrorCode::CorruptMessage)
    }

    /// Brings the queue up to date with what its replica has. Fails once the leader epoch has ended.
    pub fn refresh_readable(&self) -> Result<(), ErrorCode> {
        let now_readable = self.replica.reader().watch_readable(self.leader_epoch, &self.log_waker)?;
        self.update(|locked, now| {
            // A fetch and the queue's task can get here in either order, and none of these offsets ever goes back.
            let readable = &mut locked.readable;
            readable.log_start = readable.log_start.max(now_readable.log_start);
            readable.last_stable_offset = readable.last_stable_offset.max(now_readable.last_stable_offset);
            readable.high_watermark = readable.high_watermark.max(now_readable.high_watermark);
            locked.state.on_log_start(readable.log_start, now);
        });
        Ok(())
    }

    /// Brings the queue up to date with its group's settings.
    pub fn refresh_settings(&self, context: &ShareContext) {
        self.update(|locked, now| {
            locked.settings = Arc::new(context.settings_of(&self.id.group));
            let dead_letters = locked.state.counts().dead_letters;
            locked.state.on_settings(locked.settings.delivery, now);
            if locked.state.counts().dead_letters < dead_letters {
                tracing::warn!(
                    "the group {:.300?} no longer has a dead-letter topic, so its {dead_letters} dead letters from {} \
                     will not be written",
                    self.id.group,
                    self.replica.name()
                );
            }
        });
    }

    /// Has the state stored although it may not have changed, which closes the queue if it has been fenced. Returns the
    /// revision to wait for.
    pub fn store_again(&self) -> u64 {
        self.update(|locked, _| {
            locked.state.raise_revision();
            locked.state.revision()
        })
    }

    /// The coordinator has committed `revision`, by a write that began at `began_at`.
    pub fn on_stored(&self, revision: u64, began_at: Instant) {
        self.update(|locked, now| {
            locked.confirmed_at = locked.confirmed_at.max(began_at);
            locked.state.on_stored(revision, now);
        });
        self.stored_revision.send(Some(revision));
    }

    pub fn watch_stored_revision(&self) -> watch::Receiver<Option<u64>> {
        self.stored_revision.subscribe()
    }

    /// Fails if the queue closes first. The revision may then have been stored or not.
    pub async fn wait_until_stored(&self, revision: u64) -> Result<(), ErrorCode> {
        let outcome = |stored: &Option<u64>| match *stored {
            Some(stored) => (stored >= revision).then_some(Ok(())),
            None => Some(Err(ErrorCode::NotLeaderOrFollower)),
        };
        self.watch_stored_revision().wait_for(outcome).await
    }

    /// Closes the queue if nobody has used it since `idle_since`, and nothing would be lost.
    pub fn close_if_idle(&self, idle_since: Instant) -> bool {
        let mut locked = self.locked.lock();
        let counts = locked.state.counts();
        locked.is_closed = locked.last_used < idle_since
            && locked.parked.is_empty()
            && counts.acquired + counts.backing_off + counts.dead_letters == 0
            && *self.stored_revision.borrow() == Some(locked.state.revision());
        locked.is_closed
    }

    /// Fails the acknowledgements that wait, and has every parked session look the queue up again.
    pub fn close(&self) {
        let mut locked = self.locked.lock();
        locked.is_closed = true;
        for session in std::mem::take(&mut locked.parked).into_values() {
            session.mark_ready(self.id.partition);
        }
        self.stored_revision.send(None);
    }
}

/// One read of a queue's partition.
pub struct ReadRequest {
    pub from: Offset,
    pub isolation: IsolationLevel,
    /// The first batch is returned even if it is larger.
    pub max_bytes: usize,
}

impl LockedQueue {
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Where the next record to deliver is. `None` if there is none now.
    pub fn plan_read(&self) -> Option<ReadPlan> {
        let readable_end = match self.isolation() {
            IsolationLevel::ReadCommitted => self.readable.last_stable_offset,
            IsolationLevel::ReadUncommitted => self.readable.high_watermark,
        };
        self.state.plan_read().filter(|plan| plan.from < readable_end)
    }

    pub fn unpark(&mut self, session: &ShareSession) {
        self.parked.remove(&session.number);
    }

    fn isolation(&self) -> IsolationLevel {
        if self.settings.reads_committed { IsolationLevel::ReadCommitted } else { IsolationLevel::ReadUncommitted }
    }

    /// Marks parked sessions as ready until one of them has a waiting fetch. Waking them all would have them fight over
    /// what is usually enough for one.
    fn wake_one_session(&mut self, partition: PartitionId) {
        if self.parked.is_empty() || self.plan_read().is_none() {
            return;
        }
        while let Some((&number, _)) = self.parked.range(self.last_woken + 1..).chain(&self.parked).next() {
            self.last_woken = number;
            if self.parked.remove(&number).is_some_and(|session| session.mark_ready(partition)) {
                return;
            }
        }
    }
}
