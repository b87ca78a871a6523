//! One broker's copy of one partition.

mod clean;
mod consume;
mod damage;
mod directory;
mod disk;
mod extent;
mod follow;
mod lead;
mod reconcile;
mod serve;
mod sync;
mod transactions;
mod waiters;

use std::sync::{Arc, Weak};

use floodmark_config::TopicConfig;
use floodmark_host::Bug;
use floodmark_metadata::{Image, Partition};
use floodmark_storage::{Log, LogName};
use floodmark_wire::{ErrorCode, LeaderEpoch, NodeId, Offset, PartitionId};
use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) use clean::Pass;
pub use consume::{Consumed, FetchFrom, Isolation, OffsetQuery};
use damage::Damage;
pub use extent::Extent;
pub use lead::{Appended, WriteTerms};
pub(crate) use serve::Served;
use transactions::Turns;
pub use transactions::{Turn, Warrant};
pub use waiters::Commit;
use waiters::Waiters;

use crate::ChangeSet;
use crate::fetcher::Outbox;
use crate::leadership::{Leadership, Reach};
use crate::protocol::Demands;
use crate::replicas::{FoundLog, Shared};
use crate::session::Wakers;

pub struct Replica {
    name: LogName,
    shared: Arc<Shared>,
    /// For the jobs that it starts.
    this: Weak<Self>,
    state: Mutex<State>,
    /// Held by the blocking jobs that sync, cut, clean or delete the log, so that they never overlap. Taken before `state`.
    pub(crate) disk_turn: Mutex<()>,
}

struct State {
    log: Log,
    high_watermark: Offset,
    role: Role,
    /// The fetches to wake, once, when the high watermark or the role changes.
    consumers: Vec<Weak<ChangeSet>>,
    damage: Option<Damage>,
    /// At its last check, retention would have deleted the records before this offset.
    expired_end: Offset,
    /// Whether the log may be an older copy of itself, until that has been dealt with.
    may_be_older_copy: bool,
    /// True until a leader's first answer, which shows whether the log on disk has missed tombstones that are now gone.
    must_check_tombstones: bool,
    /// When the oldest write that is not synced was made, or a little later if a sync was running then.
    unsynced_since: Option<Instant>,
    /// Whether this replica is in [`Shared::unsaved`].
    is_unsaved: bool,
    /// Whether a sync is on its way because one was demanded, and whether one is because of `flush.ms`.
    is_syncing: bool,
    is_sync_timed: bool,
    has_write_failed: bool,
    /// From a cut until that is durable, which it must be before anything is copied in its place.
    is_cutting: bool,
    /// Whether a job is on its way to store the log's start and remove what lies before it.
    is_trimming: bool,
    is_compacting: bool,
    is_relocating: bool,
}

enum Role {
    Leader(Box<Leading>),
    Follower(Following),
    /// Before the first record has been applied.
    Unassigned,
    /// Deleted, stopped, or in a directory that has failed. This is final.
    Retired,
}

/// Whatever belongs to one leader epoch, and so goes when that epoch does.
struct Leading {
    leadership: Leadership,
    /// Writes that wait for the high watermark, writes that wait for this log's sync, deletions that wait for every
    /// replica to store them, and reads that wait for a roll call.
    commits: Waiters<Offset>,
    syncs: Waiters<Offset>,
    deletions: Waiters<Offset>,
    roll_calls: Waiters<u64>,
    turns: Turns,
    /// The followers that hold all of the log, to be woken by the next append.
    parked: Vec<Weak<Wakers>>,
    /// Whether this replica is in [`Shared::unsettled`].
    is_unsettled: bool,
    /// Whether it has lost both a follower and the controller, and refuses writes so that clients look elsewhere.
    is_stranded: bool,
}

/// The same for a follower. There may be nobody to follow at the moment.
struct Following {
    partition: Arc<Partition>,
    demands: Demands,
    outbox: Weak<Outbox>,
    doubts_leader: bool,
    /// After a restore, matching epochs do not prove that this log matches the leader's. Their last batches must match too.
    must_compare_last_batch: bool,
    /// Whether it was told to cut committed records, and fetches nothing more from this leader.
    is_halted: bool,
}

/// What the simulator is told.
#[derive(Clone, Copy, Debug)]
pub enum Event {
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
    Relocated,
}

impl Replica {
    pub(crate) fn new(shared: Arc<Shared>, found: FoundLog) -> Arc<Self> {
        let FoundLog { log, high_watermark, may_be_older_copy } = found;
        let name = log.name().clone();
        let damage = Damage::found_in(&log);
        let state = Mutex::new(State {
            log,
            high_watermark,
            role: Role::Unassigned,
            consumers: Vec::new(),
            damage,
            expired_end: Offset(0),
            may_be_older_copy,
            must_check_tombstones: true,
            unsynced_since: None,
            is_unsaved: false,
            is_syncing: false,
            is_sync_timed: false,
            has_write_failed: false,
            is_cutting: false,
            is_trimming: false,
            is_compacting: false,
            is_relocating: false,
        });
        Arc::new_cyclic(|this| Self { name, shared, this: this.clone(), state, disk_turn: Mutex::new(()) })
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
        self.state.lock().leading(None).ok().map(|leading| leading.leadership.partition.leader_epoch)
    }

    pub(crate) fn leader_epoch(&self) -> Option<LeaderEpoch> {
        self.state.lock().leader_epoch()
    }

    /// Takes on the role that `partition` gives this broker. Epochs decide, not the leader's id: leadership may have
    /// gone away and come back since the last record that this broker saw.
    pub(crate) fn assume(&self, partition: &Arc<Partition>, config: Arc<TopicConfig>, image: &Image) {
        let state = &mut *self.state.lock();
        if matches!(state.role, Role::Retired) {
            return;
        }
        if config.retention != state.log.config().retention {
            state.expired_end = Offset(0);
        }
        state.log.set_config(config);
        self.check_for_damage(state, partition);
        let may_lead = partition.leader == Some(self.shared.broker.id) && state.is_usable();
        match &mut state.role {
            Role::Leader(leading) if leading.leadership.partition.leader_epoch == partition.leader_epoch => {
                leading.leadership.update(partition.clone(), state.log.end_offset(), Instant::now());
            }
            Role::Follower(following) if following.partition.leader_epoch == partition.leader_epoch => {
                following.partition = partition.clone();
            }
            _ if may_lead => self.take_the_lead(state, partition),
            _ => {
                let following = Following {
                    partition: partition.clone(),
                    demands: Demands::default(),
                    outbox: Weak::new(),
                    doubts_leader: false,
                    must_compare_last_batch: self.may_be_from_another_history(&state.log, partition, image),
                    is_halted: false,
                };
                self.change_role(state, Role::Follower(following));
            }
        }
        self.after_isr_change(state, image);
        // Recovery may have left something to sync, and a place in the ISR may be what kept files wait for.
        if state.log.has_unsaved_state() || state.log.kept_files().next().is_some() {
            self.mark_unsaved(state);
        }
    }

    fn take_the_lead(&self, state: &mut State, partition: &Arc<Partition>) {
        let log_end = state.log.end_offset();
        if partition.lossy_epoch == Some(partition.leader_epoch) {
            tracing::warn!(
                "{}: this broker leads from epoch {} without proof that it holds every committed record; some \
                 from offset {log_end} on may be lost",
                self.name,
                partition.leader_epoch
            );
        }
        let leading = Leading {
            leadership: Leadership::new(partition.clone(), log_end, Instant::now(), self.shared.host.planted()),
            commits: Waiters::default(),
            syncs: Waiters::default(),
            deletions: Waiters::default(),
            roll_calls: Waiters::default(),
            turns: Turns::default(),
            parked: Vec::new(),
            is_unsettled: false,
            is_stranded: false,
        };
        self.change_role(state, Role::Leader(Box::new(leading)));
    }

    pub(crate) fn retire(&self) {
        self.change_role(&mut self.state.lock(), Role::Retired);
    }

    /// The old epoch's waiters fail here, before anything can be cut or copied over the offsets that they wait for.
    fn change_role(&self, state: &mut State, role: Role) {
        if let Role::Leader(mut leading) = std::mem::replace(&mut state.role, role) {
            if self.shared.host.planted().has(Bug::AcknowledgesWhenDeposed) {
                leading.commits.release(state.log.end_offset());
            }
            leading.wake_followers(self.id());
        }
        self.wake_consumers(state);
    }

    fn raise_high_watermark(&self, state: &mut State, end: Offset) {
        let Some(leader_epoch) = state.leader_epoch().filter(|_| end > state.high_watermark) else { return };
        assert!(end <= state.log.end_offset(), "{}: the high watermark {end} is past the log", self.name);
        state.high_watermark = end;
        let (node, is_leader) = (self.shared.broker.id, matches!(state.role, Role::Leader(_)));
        self.shared.host.witness(&Event::Committed { node, partition: self.id(), leader_epoch, is_leader, end });
        state.log.note_committed(end);
        self.shared.store.note_commit_point(&state.log, end);
        self.wake_consumers(state);
        self.mark_unsaved(state);
    }

    fn wake_consumers(&self, state: &mut State) {
        state
            .consumers
            .drain(..)
            .filter_map(|consumer| consumer.upgrade())
            .for_each(|consumer| consumer.mark(self.id()));
    }

    fn mark_unsaved(&self, state: &mut State) {
        if !std::mem::replace(&mut state.is_unsaved, true) {
            self.shared.unsaved.mark(self.id());
        }
    }
}

impl State {
    fn demands(&self) -> Option<Demands> {
        match &self.role {
            Role::Leader(leading) => Some(leading.leadership.demands),
            Role::Follower(following) => Some(following.demands),
            Role::Unassigned | Role::Retired => None,
        }
    }

    fn partition(&self) -> Option<&Partition> {
        match &self.role {
            Role::Leader(leading) => Some(&leading.leadership.partition),
            Role::Follower(following) => Some(&following.partition),
            Role::Unassigned | Role::Retired => None,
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

    fn leading(&self, believed: Option<LeaderEpoch>) -> Result<&Leading, ErrorCode> {
        self.check_epoch(believed)?;
        if let Role::Leader(leading) = &self.role { Ok(leading) } else { Err(ErrorCode::NotLeaderOrFollower) }
    }
}

impl Role {
    fn lead(&mut self, epoch: Option<LeaderEpoch>) -> Result<&mut Leading, ErrorCode> {
        match self {
            Self::Leader(leading) if epoch.is_none_or(|epoch| epoch == leading.leadership.partition.leader_epoch) => {
                Ok(leading)
            }
            _ => Err(ErrorCode::NotLeaderOrFollower),
        }
    }
}

impl Leading {
    fn wake_followers(&mut self, partition: PartitionId) {
        self.parked.drain(..).filter_map(|wakers| wakers.upgrade()).for_each(|wakers| wakers.changed.mark(partition));
    }
}

fn reach_of(log: &Log) -> Reach {
    Reach { end: log.end_offset(), durable_end: log.synced_records_end() }
}

/// Puts `waker` on a list once, and drops from the list those whose owners have gone.
fn enlist<T>(list: &mut Vec<Weak<T>>, waker: &Arc<T>) {
    list.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(waker));
    list.push(Arc::downgrade(waker));
}

impl Following {
    /// Whether a reassignment is adding this replica, and it has yet to join the ISR.
    fn is_moving_in(&self, me: NodeId) -> bool {
        self.partition.is_newcomer(me) && !self.partition.in_sync_replicas.contains(&me)
    }
}
