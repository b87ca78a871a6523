//! One broker's copy of one partition. This file has its state and its changes of role, and the other files add:
//!
//! - as leader: `lead` (appends, the high watermark, the ISR), `serve` (followers' fetches), `transactions`, `waiters`
//! - as follower: `follow` (fetching), `divergence` (truncating to match the leader)
//! - in either role: `consume` (clients' reads), `flush`, `clean` (retention and compaction), `damage`, `disk`,
//!   `directory`, `offsets`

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

use floodmark_bugs::Bug;
use floodmark_config::TopicConfig;
use floodmark_metadata::{MetadataImage, Partition};
use floodmark_storage::{Log, LogName};
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use clean::CompactionPass;
pub use consume::{ConsumerFetch, ConsumerFetchResult, IsolationLevel, OffsetQuery};
use damage::LogDamage;
pub(crate) use follow::{AfterResponse, FetchedAt};
pub use lead::{AppendOptions, AppendResult};
pub use offsets::LogOffsets;
pub(crate) use serve::ServeResult;
use transactions::LatestRevisions;
pub use transactions::{CoordinatorRevision, VerificationGuard};
pub use waiters::Waiter;
use waiters::Waiters;

use crate::disk_scheduler::LogJobs;
use crate::fetch_session::SessionWakers;
use crate::fetch_waker::ParkedFetches;
use crate::fetcher::FetcherOutbox;
use crate::leadership::{Leadership, LogEnds};
use crate::log_directory::LogDirectory;
use crate::protocol::LeaderDirectives;
use crate::replicas::{FoundLog, ReplicaContext};

/// A partition's log on this broker, with its role and the requests that wait on it.
pub struct Replica {
    name: LogName,
    context: Arc<ReplicaContext>,
    /// Gives the background jobs that this replica starts a handle to it.
    weak_self: Weak<Self>,
    state: Mutex<ReplicaState>,
    /// Keeps the disk jobs that flush, truncate, clean, move or delete the log from overlapping. Such a job is called a
    /// job of this log.
    jobs: Arc<LogJobs>,
}

/// Everything that a replica's lock protects.
struct ReplicaState {
    log: Log,
    /// The directory that holds the log.
    directory: Arc<LogDirectory>,
    /// The records before this offset are committed. A follower's value lags behind its leader's.
    high_watermark: Offset,
    role: ReplicaRole,
    parked_fetches: ParkedFetches,
    damage: Option<LogDamage>,
    /// At its last check, this replica's own retention would have deleted the records before this offset.
    expired_end: Offset,
    /// The segments before this offset may be deleted, because a flush has stored a log start offset that high, or
    /// tried to.
    deletable_end: Offset,
    /// Whether the log on disk may have been replaced with an older copy. Cleared when the partition first has a
    /// leader, at which point a compacted log is fetched again, since it may have missed tombstones.
    may_be_older_copy: bool,
    /// True until the first response from a leader, which shows whether the log on disk has missed tombstones that the
    /// leader has since removed.
    must_check_tombstones: bool,
    /// When the oldest unflushed write was made. If that was during a flush, this is when the flush began.
    unflushed_since: Option<Instant>,
    /// Since when this replica has been marked in [`ReplicaContext::dirty`], if it is.
    dirty_since: Option<Instant>,
    /// Whether a timer will start a flush, as for `flush.ms` or a retry.
    has_flush_timer: bool,
    /// Whether the last append failed.
    has_write_failed: bool,
    /// True from a truncation until it is flushed. Nothing may be appended in place of the removed records before then.
    is_truncating: bool,
    is_compacting: bool,
    is_moving_directory: bool,
}

/// What a replica does for its partition, with the state that only that role has.
enum ReplicaRole {
    Leader(Box<LeaderState>),
    Follower(FollowerState),
    /// The replica has not had any partition metadata yet.
    Unassigned,
    /// The replica is deleted, stopped, or in a directory that has failed. It never leaves this role.
    Retired,
}

/// A leader's state for one leader epoch. It is dropped when the epoch ends, which fails all of its waiters.
struct LeaderState {
    leadership: Leadership,
    /// The acks=all writes that wait for the high watermark.
    commit_waiters: Waiters<Offset>,
    /// The acks=1 writes that wait for this log's own flush.
    flush_waiters: Waiters<Offset>,
    /// The DeleteRecords requests that wait for every electable replica to store the new log start offset.
    deletion_waiters: Waiters<Offset>,
    /// The reads that wait for the followers to confirm a leadership check.
    leadership_check_waiters: Waiters<u64>,
    coordinator_revisions: LatestRevisions,
    /// The followers' fetch sessions that the next append, or a new directive, wakes.
    parked_sessions: Vec<Weak<SessionWakers>>,
    /// Whether this replica is marked in [`ReplicaContext::needs_review`].
    is_marked_for_review: bool,
    /// Whether this leader has lost both a follower and the controller. It then refuses writes, so that clients look
    /// for another leader.
    cannot_commit: bool,
}

/// A follower's state for one leader epoch. A replica is also a follower while its partition has no leader.
struct FollowerState {
    partition: Arc<Partition>,
    /// The last directives from the leader.
    directives: LeaderDirectives,
    /// Where to mark this replica when it has something to send to the leader.
    outbox: Weak<FetcherOutbox>,
    /// Whether the leader's last response held a batch that was corrupt or out of order.
    received_corrupt_batch: bool,
    /// Whether this log's last batch has yet to be compared with the leader's. After a metadata restore, matching
    /// epochs do not prove that the logs match.
    must_compare_last_batch: bool,
    /// Whether the leader asked for committed records to be truncated, with no recorded loss to explain that. The
    /// replica then fetches nothing more in this epoch.
    is_halted: bool,
}

/// The events that replicas report to the simulator, which checks its invariants against them.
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
    pub(crate) fn new(context: Arc<ReplicaContext>, found: FoundLog) -> Arc<Self> {
        let FoundLog { log, high_watermark, may_be_older_copy } = found;
        let name = log.name().clone();
        let damage = LogDamage::found_in(&log);
        let state = Mutex::new(ReplicaState {
            directory: context.directory_of(&log),
            parked_fetches: ParkedFetches::new(name.id, log.end_offset()),
            log,
            high_watermark,
            role: ReplicaRole::Unassigned,
            damage,
            expired_end: Offset(0),
            deletable_end: Offset(0),
            may_be_older_copy,
            must_check_tombstones: true,
            unflushed_since: None,
            dirty_since: None,
            has_flush_timer: false,
            has_write_failed: false,
            is_truncating: false,
            is_compacting: false,
            is_moving_directory: false,
        });
        Arc::new_cyclic(|this| Self { name, context, weak_self: this.clone(), state, jobs: Arc::default() })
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
        self.state.lock().as_leader(None).ok().map(|leader| leader.leadership.partition.leader_epoch)
    }

    /// The leader epoch in the newest partition metadata, whether this replica leads or follows.
    pub(crate) fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.state.lock().leader_epoch()
    }

    /// Takes on the role that `partition` gives this broker. A new leader epoch always starts a new role, even with the
    /// same leader: leadership may have moved away and back since the last record that this broker saw.
    pub(crate) fn apply_partition_metadata(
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
            ReplicaRole::Leader(leader) if leader.leadership.partition.leader_epoch == partition.leader_epoch => {
                leader.leadership.update(partition.clone(), state.log.end_offset(), Instant::now());
            }
            ReplicaRole::Follower(follower) if follower.partition.leader_epoch == partition.leader_epoch => {
                follower.partition = partition.clone();
            }
            _ if may_lead => self.become_leader(state, partition),
            _ => {
                let follower = FollowerState {
                    partition: partition.clone(),
                    directives: LeaderDirectives::default(),
                    outbox: Weak::new(),
                    received_corrupt_batch: false,
                    must_compare_last_batch: self.may_be_from_another_history(&state.log, partition, image),
                    is_halted: false,
                };
                self.change_role(state, ReplicaRole::Follower(follower));
            }
        }
        self.after_isr_change(state, image);
        // Recovery may have left something to flush. Quarantined files may have been waiting for this replica to join
        // the ISR, and a flush is what deletes them.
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
        let leader = LeaderState {
            leadership: Leadership::new(partition.clone(), log_end, Instant::now(), self.context.host.planted_bugs()),
            commit_waiters: Waiters::default(),
            flush_waiters: Waiters::default(),
            deletion_waiters: Waiters::default(),
            leadership_check_waiters: Waiters::default(),
            coordinator_revisions: LatestRevisions::default(),
            parked_sessions: Vec::new(),
            is_marked_for_review: false,
            cannot_commit: false,
        };
        self.change_role(state, ReplicaRole::Leader(Box::new(leader)));
    }

    /// Takes this replica out of service for good.
    pub(crate) fn retire(&self) {
        self.change_role(&mut self.state.lock(), ReplicaRole::Retired);
    }

    /// Replaces the role. The old epoch's waiters fail here, before the offsets that they wait for can be truncated or
    /// overwritten with another leader's records.
    fn change_role(&self, state: &mut ReplicaState, role: ReplicaRole) {
        if let ReplicaRole::Leader(mut leader) = std::mem::replace(&mut state.role, role) {
            if self.context.host.planted_bugs().has(Bug::AcknowledgesWhenDeposed) {
                leader.commit_waiters.release(state.log.end_offset());
            }
            leader.wake_followers(self.id());
        }
        state.parked_fetches.wake_all();
    }

    /// Raises the high watermark to `end`, if that is higher, writes it as the commit point, and wakes the consumers.
    fn raise_high_watermark(&self, state: &mut ReplicaState, end: Offset) {
        let Some(leader_epoch) = state.leader_epoch() else { return };
        if end <= state.high_watermark {
            return;
        }
        assert!(end <= state.log.end_offset(), "{}: the high watermark {end} is past the log", self.name);
        state.high_watermark = end;
        self.context.host.report_to_simulator(&ReplicaEvent::Committed {
            node: self.context.broker.id,
            partition: self.id(),
            leader_epoch,
            is_leader: matches!(state.role, ReplicaRole::Leader(_)),
            end,
        });
        state.log.on_high_watermark_advanced(end);
        self.context.store.update_commit_point(&state.log, end);
        state.parked_fetches.on_high_watermark(end, state.log.end_offset(), state.log.appended_bytes());
        self.mark_dirty(state);
    }

    /// Puts this replica into the background flusher's next round.
    fn mark_dirty(&self, state: &mut ReplicaState) {
        if state.dirty_since.is_none() {
            state.dirty_since = Some(Instant::now());
            self.context.dirty.mark(self.id());
        }
    }
}

impl ReplicaState {
    fn directives(&self) -> Option<LeaderDirectives> {
        match &self.role {
            ReplicaRole::Leader(leader) => Some(leader.leadership.directives),
            ReplicaRole::Follower(follower) => Some(follower.directives),
            ReplicaRole::Unassigned | ReplicaRole::Retired => None,
        }
    }

    fn partition(&self) -> Option<&Partition> {
        match &self.role {
            ReplicaRole::Leader(leader) => Some(&leader.leadership.partition),
            ReplicaRole::Follower(follower) => Some(&follower.partition),
            ReplicaRole::Unassigned | ReplicaRole::Retired => None,
        }
    }

    fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.partition().map(|partition| partition.leader_epoch)
    }

    /// Checks the leader epoch that a client has sent, if any, against the replica's (KIP-320).
    fn check_epoch(&self, client_epoch: Option<LeaderEpoch>) -> Result<(), ErrorCode> {
        let current = self.leader_epoch().ok_or(ErrorCode::NotLeaderOrFollower)?;
        match client_epoch {
            Some(epoch) if epoch < current => Err(ErrorCode::FencedLeaderEpoch),
            Some(epoch) if epoch > current => Err(ErrorCode::UnknownLeaderEpoch),
            _ => Ok(()),
        }
    }

    /// The leader state, or the error for a client if this replica does not lead in `client_epoch`.
    fn as_leader(&self, client_epoch: Option<LeaderEpoch>) -> Result<&LeaderState, ErrorCode> {
        self.check_epoch(client_epoch)?;
        if let ReplicaRole::Leader(leader) = &self.role { Ok(leader) } else { Err(ErrorCode::NotLeaderOrFollower) }
    }
}

impl ReplicaRole {
    /// The leader state, if this replica leads, and does so in `epoch` when one is given.
    fn as_leader_mut(&mut self, epoch: Option<LeaderEpoch>) -> Result<&mut LeaderState, ErrorCode> {
        match self {
            Self::Leader(leader) if epoch.is_none_or(|epoch| epoch == leader.leadership.partition.leader_epoch) => {
                Ok(leader)
            }
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }
}

impl LeaderState {
    /// Parks `session` exactly once, and forgets the sessions that have ended.
    fn park_session(&mut self, session: &Arc<SessionWakers>) {
        self.parked_sessions.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(session));
        self.parked_sessions.push(Arc::downgrade(session));
    }

    /// Wakes the parked fetch sessions. Each parks itself again when it next looks at this replica.
    fn wake_followers(&mut self, partition: PartitionId) {
        for session in self.parked_sessions.drain(..) {
            if let Some(session) = session.upgrade() {
                session.changed.mark(partition);
            }
        }
    }
}

fn log_ends_of(log: &Log) -> LogEnds {
    LogEnds { end: log.end_offset(), flushed_end: log.flushed_records_end() }
}

impl FollowerState {
    /// Whether a reassignment is adding this replica, and it has yet to join the ISR.
    fn is_being_added(&self, me: NodeId) -> bool {
        self.partition.is_adding_replica(me) && !self.partition.in_sync_replicas.contains(&me)
    }
}
