//! One broker's copy of one partition.

mod consume;
mod disk;
mod follow;
mod lead;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use floodmark_config::TopicConfig;
use floodmark_metadata::{Image, Partition};
use floodmark_storage::{Log, LogName};
use floodmark_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

pub use consume::{Consumed, FetchFrom, OffsetQuery};
pub(crate) use lead::Served;
pub use lead::{Appended, Commit, WriteTerms};

use crate::ChangeSet;
use crate::leadership::Leadership;
use crate::replicas::Shared;
use crate::session::Wakers;

pub struct Replica {
    name: LogName,
    shared: Arc<Shared>,
    state: Mutex<State>,
    /// Held by the blocking jobs that sync, cut or delete the log, so that they never overlap. Taken before `state`.
    disk_turn: Mutex<()>,
}

struct State {
    log: Log,
    high_watermark: Offset,
    role: Role,
    /// The fetches to wake, once, when the high watermark or the role changes.
    consumers: Vec<Weak<ChangeSet>>,
    /// Whether this replica is in [`Shared::unsaved`].
    is_unsaved: bool,
    /// Whether the last write failed, so that a full disk is logged once and not for each request.
    is_failing: bool,
}

enum Role {
    Leader(Leading),
    /// There may be nobody to follow at the moment.
    Follower(Arc<Partition>),
    /// Before the first record has been applied.
    Unassigned,
    /// Deleted, stopped, or taken out of service. This is final.
    Retired,
}

/// Whatever belongs to one leader epoch, and so goes when that epoch does.
struct Leading {
    leadership: Leadership,
    /// Writes that wait for the high watermark, in order of the offset that it must reach.
    waiters: VecDeque<(Offset, oneshot::Sender<Result<(), ErrorCode>>)>,
    /// The followers that hold all of the log, to be woken by the next append.
    parked: Vec<Weak<Wakers>>,
    /// Whether this replica is in [`Shared::unsettled`].
    is_unsettled: bool,
}

impl Replica {
    pub(crate) fn new(shared: Arc<Shared>, log: Log, high_watermark: Offset) -> Self {
        let name = log.name().clone();
        let state = State {
            log,
            high_watermark,
            role: Role::Unassigned,
            consumers: Vec::new(),
            is_unsaved: false,
            is_failing: false,
        };
        Self { name, shared, state: Mutex::new(state), disk_turn: Mutex::new(()) }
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

    /// The epoch in which this replica leads, if it does.
    pub fn leading_epoch(&self) -> Option<LeaderEpoch> {
        self.state.lock().leading(None).ok().map(|leading| leading.leadership.partition.leader_epoch)
    }

    /// Takes on the role that `partition` gives this broker. Epochs decide, not the leader's id: leadership may have
    /// gone away and come back since the last record that this broker saw.
    pub(crate) fn assume(&self, partition: &Arc<Partition>, config: Arc<TopicConfig>, image: &Image) {
        let state = &mut *self.state.lock();
        state.log.set_config(config);
        match &mut state.role {
            Role::Retired => return,
            // No checksum covers a batch's epoch, and such a log would win any comparison and then refuse every write.
            _ if state.log.end().epoch > Some(partition.leader_epoch) => {
                tracing::error!(
                    "{} is damaged and out of service: it claims a leader epoch that has not begun",
                    self.name
                );
                return self.change_role(state, Role::Retired);
            }
            Role::Leader(leading) if leading.leadership.partition.leader_epoch == partition.leader_epoch => {
                leading.leadership.update(partition.clone());
            }
            Role::Follower(old) if old.leader_epoch == partition.leader_epoch => *old = partition.clone(),
            _ if partition.leader == Some(self.shared.broker.id) => {
                let leadership = Leadership::new(partition.clone(), state.log.end_offset(), Instant::now());
                let leading = Leading { leadership, waiters: VecDeque::new(), parked: Vec::new(), is_unsettled: false };
                self.change_role(state, Role::Leader(leading));
            }
            _ => self.change_role(state, Role::Follower(partition.clone())),
        }
        self.after_isr_change(state, image);
        // Recovery may have left something to sync.
        if state.log.synced_end() < state.log.end_offset() {
            self.mark_unsaved(state);
        }
    }

    pub(crate) fn retire(&self) {
        self.change_role(&mut self.state.lock(), Role::Retired);
    }

    /// The old epoch's waiters fail here, before anything can be cut or copied over the offsets that they wait for.
    fn change_role(&self, state: &mut State, role: Role) {
        if let Role::Leader(mut leading) = std::mem::replace(&mut state.role, role) {
            leading.fail_waiters(ErrorCode::NotLeaderOrFollower);
            leading.wake_followers(self.id());
        }
        self.wake_consumers(state);
    }

    fn raise_high_watermark(&self, state: &mut State, offset: Offset) -> bool {
        let is_higher = offset > state.high_watermark;
        if is_higher {
            assert!(offset <= state.log.end_offset(), "{}: the high watermark {offset} is past the log", self.name);
            state.high_watermark = offset;
            state.log.note_committed(offset);
            self.wake_consumers(state);
            self.mark_unsaved(state);
        }
        is_higher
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
    /// Checks the epoch that a client believes in against the replica's (KIP-320).
    fn check_epoch(&self, believed: Option<LeaderEpoch>) -> Result<(), ErrorCode> {
        let current = match &self.role {
            Role::Leader(leading) => leading.leadership.partition.leader_epoch,
            Role::Follower(partition) => partition.leader_epoch,
            Role::Unassigned | Role::Retired => return Err(ErrorCode::NotLeaderOrFollower),
        };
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

impl Leading {
    fn fail_waiters(&mut self, error: ErrorCode) {
        for (_, waiter) in self.waiters.drain(..) {
            let _ = waiter.send(Err(error));
        }
    }

    fn wake_followers(&mut self, partition: PartitionId) {
        self.parked.drain(..).filter_map(|wakers| wakers.upgrade()).for_each(|wakers| wakers.changed.mark(partition));
    }
}

/// Puts `waker` on a list once, and drops from the list those whose owners have gone.
fn enlist<T>(list: &mut Vec<Weak<T>>, waker: &Arc<T>) {
    list.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(waker));
    list.push(Arc::downgrade(waker));
}
