//! One broker's copy of one partition.

mod clean;
mod consume;
mod damage;
mod directory;
mod disk;
mod divergence;
mod flush;
mod follow;
mod lead;
mod offsets;
mod serve;
mod transactions;
mod waiters;

use std::sync::{Arc, Weak};

use floodmark_config::TopicConfig;
use floodmark_host::Bug;
use floodmark_metadata::{MetadataImage, Partition};
use floodmark_storage::{Log, LogName};
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use clean::CompactionPass;
pub use consume::{ConsumerFetch, ConsumerFetchResult, IsolationLevel, OffsetQuery};
use damage::LogDamage;
pub use lead::{AppendOptions, AppendResult};
pub use offsets::LogOffsets;
pub(crate) use serve::ServeResult;
use transactions::LatestRevisions;
pub use transactions::{CoordinatorRevision, VerificationGuard};
pub use waiters::CommitWaiter;
use waiters::Waiters;

use crate::ChangeSet;
use crate::fetch_session::SessionWakers;
use crate::fetcher::FetcherOutbox;
use crate::leadership::{Leadership, LogEnds};
use crate::protocol::LeaderDirectives;
use crate::replicas::{FoundLog, ReplicaContext};

pub struct Replica {
    name: LogName,
    context: Arc<ReplicaContext>,
    /// For the jobs that it starts.
    weak_self: Weak<Self>,
    state: Mutex<ReplicaState>,
    /// Held by the blocking jobs that sync, cut, clean or delete the log, so that they never overlap. Taken before `state`.
    pub(crate) disk_lock: Mutex<()>,
}

struct ReplicaState {
    log: Log,
    high_watermark: Offset,
    role: ReplicaRole,
    /// The fetches to wake, once, when the high watermark or the role changes.
    waiting_fetches: Vec<Weak<ChangeSet>>,
    damage: Option<LogDamage>,
    /// At its last check, retention would have deleted the records before this offset.
    expired_end: Offset,
    /// Whether the log may be an older copy of itself, until that has been dealt with.
    may_be_older_copy: bool,
    /// True until a leader's first answer, which shows whether the log on disk has missed tombstones that are now gone.
    must_check_tombstones: bool,
    /// When the oldest write that is not synced was made, or a little later if a sync was running then.
    unflushed_since: Option<Instant>,
    /// Whether this replica is in [`Shared::unsaved`].
    is_dirty: bool,
    /// Whether a sync is on its way because one was demanded, and whether one is because of `flush.ms`.
    is_flushing: bool,
    is_flush_scheduled: bool,
    has_write_failed: bool,
    /// From a cut until that is durable, which it must be before anything is copied in its place.
    is_truncating: bool,
    /// Whether a job is on its way to store the log's start and remove what lies before it.
    is_deletion_scheduled: bool,
    is_compacting: bool,
    is_moving_directory: bool,
}

enum ReplicaRole {
    Leader(Box<LeaderState>),
    Follower(FollowerState),
    /// Before the first record has been applied.
    Unassigned,
    /// Deleted, stopped, or in a directory that has failed. This is final.
    Retired,
}

/// Whatever belongs to one leader epoch, and so goes when that epoch does.
struct LeaderState {
    leadership: Leadership,
    /// Writes that wait for the high watermark, writes that wait for this log's sync, deletions that wait for every
    /// replica to store them, and reads that wait for a roll call.
    commit_waiters: Waiters<Offset>,
    flush_waiters: Waiters<Offset>,
    deletion_waiters: Waiters<Offset>,
    leadership_check_waiters: Waiters<u64>,
    coordinator_revisions: LatestRevisions,
    /// The followers that hold all of the log, to be woken by the next append.
    parked_sessions: Vec<Weak<SessionWakers>>,
    /// Whether this replica is in [`Shared::unsettled`].
    is_marked_for_review: bool,
    /// Whether it has lost both a follower and the controller, and refuses writes so that clients look elsewhere.
    is_isolated: bool,
}

/// The same for a follower. There may be nobody to follow at the moment.
struct FollowerState {
    partition: Arc<Partition>,
    directives: LeaderDirectives,
    outbox: Weak<FetcherOutbox>,
    received_corrupt_batch: bool,
    /// After a restore, matching epochs do not prove that this log matches the leader's. Their last batches must match too.
    must_compare_last_batch: bool,
    /// Whether it was told to cut committed records, and fetches nothing more from this leader.
    is_halted: bool,
}

/// What the simulator is told.
#[derive(Clone, Copy, Debug)]
pub enum ReplicaEvent {
    /// A replica's high watermark has risen to `end`.
    Committed {
        node: NodeId,
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        is_leader: bool,
        end: Offset,
    },
    Truncated,
    Deduplicated,
    Repaired,
    Compacted,
    MovedDirectory,
}

impl Replica {
    pub(crate) fn new(shared: Arc<ReplicaContext>, found: FoundLog) -> Arc<Self> {
        let FoundLog { log, high_watermark, may_be_older_copy } = found;
        let name = log.name().clone();
        let damage = LogDamage::found_in(&log);
        let state = Mutex::new(ReplicaState {
            log,
            high_watermark,
            role: ReplicaRole::Unassigned,
            waiting_fetches: Vec::new(),
            damage,
            expired_end: Offset(0),
            may_be_older_copy,
            must_check_tombstones: true,
            unflushed_since: None,
            is_dirty: false,
            is_flushing: false,
            is_flush_scheduled: false,
            has_write_failed: false,
            is_truncating: false,
            is_deletion_scheduled: false,
            is_compacting: false,
            is_moving_directory: false,
        });
        Arc::new_cyclic(|this| Self {
            name,
            context: shared,
            weak_self: this.clone(),
            state,
            disk_lock: Mutex::new(()),
        })
    }

    pub fn id(&self) -> PartitionId {
        self.name.id
    }

    pub fn name(&self) -> &LogName {
        &self.name
    }

    pub fn config(&self) -> Arc<TopicConfig> {
        self.state.lock().log.config().clone()
    }

    pub fn log_start(&self) -> Offset {
        self.state.lock().log.start_offset()
    }

    /// The epoch in which this replica leads, if it does.
    pub fn leading_epoch(&self) -> Option<LeaderEpoch> {
        self.state.lock().as_leader(None).ok().map(|leading| leading.leadership.partition.leader_epoch)
    }

    pub(crate) fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.state.lock().leader_epoch()
    }

    /// Takes on the role that `partition` gives this broker. Epochs decide, not the leader's id: leadership may have
    /// gone away and come back since the last record that this broker saw.
    pub(crate) fn apply_partition_record(
        &self,
        partition: &Arc<Partition>,
        config: Arc<TopicConfig>,
        image: &MetadataImage,
    ) {
        let state = &mut *self.state.lock();
        if matches!(state.role, ReplicaRole::Retired) {
            return;
        }
        if config.retention != state.log.config().retention {
            state.expired_end = Offset(0);
        }
        state.log.set_config(config);
        self.check_for_damage(state, partition);
        let may_lead = partition.leader == Some(self.context.broker.id) && state.is_usable();
        match &mut state.role {
            ReplicaRole::Leader(leading) if leading.leadership.partition.leader_epoch == partition.leader_epoch => {
                leading.leadership.update(partition.clone(), state.log.end_offset(), Instant::now());
            }
            ReplicaRole::Follower(following) if following.partition.leader_epoch == partition.leader_epoch => {
                following.partition = partition.clone();
            }
            _ if may_lead => self.become_leader(state, partition),
            _ => {
                let following = FollowerState {
                    partition: partition.clone(),
                    directives: LeaderDirectives::default(),
                    outbox: Weak::new(),
                    received_corrupt_batch: false,
                    must_compare_last_batch: self.may_be_from_another_history(&state.log, partition, image),
                    is_halted: false,
                };
                self.change_role(state, ReplicaRole::Follower(following));
            }
        }
        self.after_isr_change(state, image);
        // Recovery may have left something to sync, and a place in the ISR may be what kept files wait for.
        if state.log.has_unflushed_state() || state.log.quarantined_files().next().is_some() {
            self.mark_dirty(state);
        }
    }

    fn become_leader(&self, state: &mut ReplicaState, partition: &Arc<Partition>) {
        let log_end = state.log.end_offset();
        if partition.lossy_epoch == Some(partition.leader_epoch) {
            tracing::warn!(
                "{}: this broker leads from epoch {} without proof that it holds every committed record; some \
                 from offset {log_end} on may be lost",
                self.name,
                partition.leader_epoch
            );
        }
        let leading = LeaderState {
            leadership: Leadership::new(partition.clone(), log_end, Instant::now(), self.context.host.planted_bugs()),
            commit_waiters: Waiters::default(),
            flush_waiters: Waiters::default(),
            deletion_waiters: Waiters::default(),
            leadership_check_waiters: Waiters::default(),
            coordinator_revisions: LatestRevisions::default(),
            parked_sessions: Vec::new(),
            is_marked_for_review: false,
            is_isolated: false,
        };
        self.change_role(state, ReplicaRole::Leader(Box::new(leading)));
    }

    pub(crate) fn retire(&self) {
        self.change_role(&mut self.state.lock(), ReplicaRole::Retired);
    }

    /// The old epoch's waiters fail here, before anything can be cut or copied over the offsets that they wait for.
    fn change_role(&self, state: &mut ReplicaState, role: ReplicaRole) {
        if let ReplicaRole::Leader(mut leading) = std::mem::replace(&mut state.role, role) {
            if self.context.host.planted_bugs().has(Bug::AcknowledgesWhenDeposed) {
                leading.commit_waiters.release(state.log.end_offset());
            }
            leading.wake_followers(self.id());
        }
        self.wake_consumers(state);
    }

    fn raise_high_watermark(&self, state: &mut ReplicaState, end: Offset) {
        let Some(leader_epoch) = state.leader_epoch().filter(|_| end > state.high_watermark) else { return };
        assert!(end <= state.log.end_offset(), "{}: the high watermark {end} is past the log", self.name);
        state.high_watermark = end;
        let (node, is_leader) = (self.context.broker.id, matches!(state.role, ReplicaRole::Leader(_)));
        self.context.host.report_to_simulator(&ReplicaEvent::Committed {
            node,
            partition: self.id(),
            leader_epoch,
            is_leader,
            end,
        });
        state.log.on_high_watermark_advanced(end);
        self.context.store.update_commit_point(&state.log, end);
        self.wake_consumers(state);
        self.mark_dirty(state);
    }

    fn wake_consumers(&self, state: &mut ReplicaState) {
        state
            .waiting_fetches
            .drain(..)
            .filter_map(|consumer| consumer.upgrade())
            .for_each(|consumer| consumer.mark(self.id()));
    }

    fn mark_dirty(&self, state: &mut ReplicaState) {
        if !std::mem::replace(&mut state.is_dirty, true) {
            self.context.dirty.mark(self.id());
        }
    }
}

impl ReplicaState {
    fn directives(&self) -> Option<LeaderDirectives> {
        match &self.role {
            ReplicaRole::Leader(leading) => Some(leading.leadership.directives),
            ReplicaRole::Follower(following) => Some(following.directives),
            ReplicaRole::Unassigned | ReplicaRole::Retired => None,
        }
    }

    fn partition(&self) -> Option<&Partition> {
        match &self.role {
            ReplicaRole::Leader(leading) => Some(&leading.leadership.partition),
            ReplicaRole::Follower(following) => Some(&following.partition),
            ReplicaRole::Unassigned | ReplicaRole::Retired => None,
        }
    }

    fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.partition().map(|partition| partition.leader_epoch)
    }

    /// Checks the epoch that a client believes in against the replica's (KIP-320).
    fn check_epoch(&self, believed: Option<LeaderEpoch>) -> Result<(), ErrorCode> {
        let current = self.leader_epoch().ok_or(ErrorCode::NotLeaderOrFollower)?;
        match believed {
            Some(epoch) if epoch < current => Err(ErrorCode::FencedLeaderEpoch),
            Some(epoch) if epoch > current => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    fn as_leader(&self, believed: Option<LeaderEpoch>) -> Result<&LeaderState, ErrorCode> {
        self.check_epoch(believed)?;
        if let ReplicaRole::Leader(leading) = &self.role { Ok(leading) } else { Err(ErrorCode::NotLeaderOrFollower) }
    }
}

impl ReplicaRole {
    fn as_leader_mut(&mut self, epoch: Option<LeaderEpoch>) -> Result<&mut LeaderState, ErrorCode> {
        match self {
            Self::Leader(leading) if epoch.is_none_or(|epoch| epoch == leading.leadership.partition.leader_epoch) => {
                Ok(leading)
            }
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }
}

impl LeaderState {
    fn wake_followers(&mut self, partition: PartitionId) {
        self.parked_sessions
            .drain(..)
            .filter_map(|wakers| wakers.upgrade())
            .for_each(|wakers| wakers.changed.mark(partition));
    }
}

fn log_ends_of(log: &Log) -> LogEnds {
    LogEnds { end: log.end_offset(), flushed_end: log.flushed_records_end() }
}

/// Puts `waker` on a list once, and drops from the list those whose owners have gone.
fn register_waker<T>(list: &mut Vec<Weak<T>>, waker: &Arc<T>) {
    list.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(waker));
    list.push(Arc::downgrade(waker));
}

impl FollowerState {
    /// Whether a reassignment is adding this replica, and it has yet to join the ISR.
    fn is_being_added(&self, me: NodeId) -> bool {
        self.partition.is_adding_replica(me) && !self.partition.in_sync_replicas.contains(&me)
    }
}
