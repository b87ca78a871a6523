//! A leader's arithmetic for one epoch: where the followers are, how far the high watermark may go, and who should
//! join or leave the ISR. It has no clock and does no I/O.

mod review;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use floodmark_host::{Bug, Planted};
use floodmark_metadata::decide::{BrokerLife, IsrProposal};
use floodmark_metadata::{Cause, Partition};
use floodmark_storage::Cleaned;
use floodmark_wire::{NodeId, Offset};
use tokio::time::Instant;

pub use review::Scene;

use crate::protocol::Demands;

#[derive(Debug)]
pub struct Leadership {
    /// As the controller last committed it.
    pub partition: Arc<Partition>,
    /// The end of the log when this epoch began.
    pub epoch_start: Offset,
    /// Whether the topic's settings let only synced records commit.
    pub wants_durability: bool,
    pub flush_messages: i64,
    /// The end of the last write that `flush.messages` has called a sync for. Even acks=1 waits for that sync.
    pub flush_through: Offset,
    pub demands: Demands,
    followers: Vec<Follower>,
    /// Stays, answered or not, until a higher partition epoch shows that it can no longer be accepted.
    proposal: Option<IsrProposal>,
    planted: Planted,
}

/// How far one replica's log goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    pub end: Offset,
    pub durable_end: Offset,
}

#[derive(Debug)]
struct Follower {
    id: NodeId,
    /// `None` until it has fetched in this epoch.
    progress: Option<Progress>,
    /// The last moment at which it is known to have held all that the leader did.
    caught_up_at: Instant,
    /// An end that the leader's log had, and when. Reaching it shows that the follower was no further behind than that.
    milestone: (Offset, Instant),
    cannot_write: bool,
    /// If a reassignment is adding it, how far it had to have come when it first had.
    first_caught_up: Option<Offset>,
}

/// What one life of a follower has said.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub broker: BrokerLife,
    pub reach: Reach,
    pub cleaned: Cleaned,
    /// Its own retention would delete the records before this offset.
    pub expired_end: Offset,
    /// The last roll call that it has answered.
    pub roll_call: u64,
}

impl Leadership {
    pub fn new(partition: Arc<Partition>, log_end: Offset, now: Instant, planted: Planted) -> Self {
        let mut leadership = Self {
            partition: partition.clone(),
            epoch_start: log_end,
            wants_durability: false,
            flush_messages: i64::MAX,
            flush_through: Offset(0),
            demands: Demands::default(),
            followers: Vec::new(),
            proposal: None,
            planted,
        };
        leadership.update(partition, log_end, now);
        leadership
    }

    /// Takes a newer record of the same leader epoch, which may have more replicas and never has fewer.
    pub fn update(&mut self, partition: Arc<Partition>, log_end: Offset, now: Instant) {
        self.proposal.take_if(|proposal| proposal.partition_epoch < partition.partition_epoch);
        for &id in partition.replicas.iter().filter(|&&id| Some(id) != partition.leader) {
            if self.followers.iter().all(|follower| follower.id != id) {
                let milestone = (log_end, now);
                self.followers.push(Follower {
                    id,
                    progress: None,
                    caught_up_at: now,
                    milestone,
                    cannot_write: false,
                    first_caught_up: None,
                });
            }
        }
        self.partition = partition;
    }

    /// Called before the log grows past `log_end`. A follower that is waiting there starts to lag only now.
    pub fn before_append(&mut self, log_end: Offset, now: Instant) {
        let demands = self.demands;
        for follower in self.followers.iter_mut().filter(|follower| follower.held(demands) == Some(log_end)) {
            follower.caught_up_at = now;
        }
    }

    /// Demands a sync of every replica if durability or `flush.messages` calls for one, and returns whether it did.
    pub fn demand_sync(&mut self, own: Reach) -> bool {
        let unflushed_records = own.end - self.flush_through.max(own.durable_end);
        if unflushed_records >= self.flush_messages {
            self.flush_through = own.end;
        }
        // For as long as the controller may believe that every committed record is synced, that must stay true.
        let is_durable = self.wants_durability
            || self.partition.is_durable
            || self.proposal.as_ref().is_some_and(|proposal| proposal.is_durable);
        let sync_through = if is_durable { own.end } else { self.flush_through };
        let is_due = sync_through > self.demands.sync_through;
        if is_due {
            self.demands.sync_through = sync_through;
        }
        is_due
    }

    /// Passes on where the log starts, and how far all have compacted. Returns whether either is news.
    pub fn demand_cleaning(&mut self, log_start: Offset, own: Cleaned) -> bool {
        let compacted = self.followers.iter().map(|follower| follower.cleaned().compacted_end);
        let (before, compacted) = (self.demands, compacted.fold(own.compacted_end, Offset::min));
        self.demands.log_start = before.log_start.max(log_start);
        self.demands.compacted_by_all = before.compacted_by_all.max(compacted);
        self.demands != before
    }

    /// The retention of every in-sync replica would delete the records before this offset.
    pub fn expired_by_all(&self, own: Offset) -> Offset {
        let expired_end = |follower: &Follower| follower.progress.map_or(Offset(0), |progress| progress.expired_end);
        self.maximal_isr().map(expired_end).fold(own, Offset::min)
    }

    /// No replica that could be elected would bring back a record from before this.
    pub fn stored_start(&self, own: Cleaned) -> Offset {
        let electable = self.followers.iter().filter(|follower| self.may_be_elected(follower.id));
        electable.map(|follower| follower.cleaned().start).fold(own.start, Offset::min)
    }

    /// Takes note of how far a follower's log matches the leader's. Returns false for one that is no replica, or is an
    /// earlier life of one.
    pub fn record(&mut self, mut progress: Progress, log_end: Offset, now: Instant) -> bool {
        let is_current = |follower: &&mut Follower| {
            follower.id == progress.broker.id && follower.progress.is_none_or(|known| known.broker <= progress.broker)
        };
        let Some(follower) = self.followers.iter_mut().find(is_current) else { return false };
        // Within one life and epoch a log only grows, so anything less is an old connection's late word.
        if let Some(known) = follower.progress.filter(|known| known.broker == progress.broker) {
            progress.reach.end = progress.reach.end.max(known.reach.end);
            progress.reach.durable_end = progress.reach.durable_end.max(known.reach.durable_end);
            progress.cleaned.start = progress.cleaned.start.max(known.cleaned.start);
            progress.roll_call = progress.roll_call.max(known.roll_call);
        }
        (follower.progress, follower.cannot_write) = (Some(progress), false);
        // Under steady load a follower is never at the very end, but it keeps reaching where the end once was.
        let (held, (end_then, then)) = (progress.reach.held(self.demands), follower.milestone);
        if held >= end_then {
            follower.caught_up_at = if held >= log_end { now } else { follower.caught_up_at.max(then) };
            follower.milestone = (log_end, now);
        }
        true
    }

    pub fn note_cannot_write(&mut self, id: NodeId) {
        self.followers
            .iter_mut()
            .filter(|follower| follower.id == id)
            .for_each(|follower| follower.cannot_write = true);
    }

    /// The least that any replica which could be elected holds, or `None` if the high watermark may not move.
    ///
    /// Under the minimum nothing commits, which is what keeps the replicas that have left the ISR eligible (KIP-966).
    pub fn high_watermark(&self, own: Reach) -> Option<Offset> {
        let demands = if self.planted.has(Bug::CommitsBeforeSync) { Demands::default() } else { self.demands };
        let lowest = self
            .maximal_isr()
            .try_fold(own.held(demands), |lowest, follower| Some(lowest.min(follower.held(demands)?)));
        lowest.filter(|_| !self.partition.is_under_min_isr() || self.planted.has(Bug::CommitsUnderMinIsr))
    }

    /// The last roll call that every possible successor has answered in this epoch.
    pub fn roll_call_answered(&self) -> u64 {
        let answered = self.maximal_isr().map(|follower| follower.progress.map_or(0, |progress| progress.roll_call));
        answered.fold(self.demands.roll_call, u64::min)
    }

    /// Proposes the followers outside the ISR that `may_join` and have reached `offset`, which is at least the high
    /// watermark. They must have reached the epoch's start too: a new leader's high watermark may lag what was
    /// committed. And they must have stored the log's start.
    pub fn propose_additions(&mut self, offset: Offset, now: Instant, may_join: impl Fn(BrokerLife) -> bool) -> bool {
        let offset = if self.planted.has(Bug::JoinsBeforeEpochStart) { offset } else { offset.max(self.epoch_start) };
        for follower in self.followers.iter_mut().filter(|follower| self.partition.is_newcomer(follower.id)) {
            follower.first_caught_up =
                follower.first_caught_up.or((follower.held(self.demands) >= Some(offset)).then_some(offset));
        }
        let outsiders = self.followers.iter().filter(|follower| {
            !self.is_in_sync(follower) && !follower.cannot_write && self.has_synced_its_copy(follower)
        });
        let ready = outsiders
            .filter_map(|follower| follower.progress)
            .filter(|known| known.reach.held(self.demands) >= offset && known.cleaned.start >= self.demands.log_start);
        let add: Vec<_> = ready.map(|progress| progress.broker).filter(|&broker| may_join(broker)).collect();
        for follower in self.followers.iter_mut().filter(|follower| add.iter().any(|broker| broker.id == follower.id)) {
            follower.caught_up_at = now;
        }
        self.propose(IsrProposal { add, ..self.no_change() }, Cause::FollowersCaughtUp).is_some()
    }

    /// The replicas that a newcomer replaces are deleted, and then a power loss must not take what they had synced.
    fn has_synced_its_copy(&self, follower: &Follower) -> bool {
        let synced = follower.progress.map(|progress| progress.reach.durable_end);
        !self.partition.is_newcomer(follower.id)
            || follower.first_caught_up.is_some_and(|end| synced >= Some(end))
            || self.planted.has(Bug::JoinsBeforeSyncingCopy)
    }

    /// Whether the high watermark waits for `id`.
    pub fn is_awaited(&self, id: NodeId) -> bool {
        self.maximal_isr().any(|follower| follower.id == id)
    }

    pub fn proposal(&self) -> Option<&IsrProposal> {
        self.proposal.as_ref()
    }

    /// Of the in-sync followers that pass `is_near` and hold `offset`, the one that is furthest on.
    pub fn follower_for_reading(&self, offset: Offset, is_near: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let near = self.followers.iter().filter(|follower| self.is_in_sync(follower) && is_near(follower.id));
        let holders = near
            .filter_map(|follower| follower.progress)
            .filter(|known| (known.cleaned.start..=known.reach.end).contains(&offset));
        holders.max_by_key(|known| known.reach.end).map(|known| known.broker.id)
    }

    /// Whether the controller could elect `id` without further proof.
    pub fn may_be_elected(&self, id: NodeId) -> bool {
        self.partition.is_electable(id) || self.is_awaited(id)
    }

    fn no_change(&self) -> IsrProposal {
        let Partition { leader_epoch, partition_epoch, is_durable, .. } = *self.partition;
        IsrProposal { leader_epoch, partition_epoch, is_durable, ..IsrProposal::default() }
    }

    /// Returns `cause` if the proposal changes anything, and no other is outstanding.
    fn propose(&mut self, proposal: IsrProposal, cause: Cause) -> Option<Cause> {
        let is_new = self.proposal.is_none() && proposal != self.no_change();
        if is_new {
            self.proposal = Some(IsrProposal { cause, ..proposal });
        }
        is_new.then_some(cause)
    }

    /// A follower counts from the moment that it is proposed until its removal is committed, since the controller may
    /// elect it at any time in between (KIP-497).
    fn maximal_isr(&self) -> impl Iterator<Item = &Follower> {
        let proposed = self.proposal.as_ref().filter(|_| !self.planted.has(Bug::IgnoresProposedReplicas));
        let is_proposed = move |id| proposed.is_some_and(|proposal| proposal.add.iter().any(|broker| broker.id == id));
        self.followers.iter().filter(move |follower| self.is_in_sync(follower) || is_proposed(follower.id))
    }

    fn is_in_sync(&self, follower: &Follower) -> bool {
        self.partition.in_sync_replicas.contains(&follower.id)
    }
}

impl Reach {
    /// What counts towards the high watermark: while a sync is owed, only what is synced.
    pub fn held(self, demands: Demands) -> Offset {
        if self.durable_end < demands.sync_through { self.durable_end } else { self.end }
    }
}

impl Follower {
    fn cleaned(&self) -> Cleaned {
        self.progress.map(|progress| progress.cleaned).unwrap_or_default()
    }

    fn held(&self, demands: Demands) -> Option<Offset> {
        self.progress.map(|progress| progress.reach.held(demands))
    }
}
