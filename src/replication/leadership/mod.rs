//! A leader's arithmetic for one epoch: where the followers are, how far the high watermark may go, and who should
//! join or leave the ISR. It has no clock and does no I/O.

mod review;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use floodmark_host::{Bug, PlantedBugs};
use floodmark_metadata::decide::{BrokerIdAndEpoch, IsrProposal};
use floodmark_metadata::{Partition, PartitionChangeCause};
use floodmark_storage::CleanedOffsets;
use floodmark_wire::{NodeId, Offset};
use tokio::time::Instant;

pub use review::ReviewContext;

use crate::protocol::LeaderDirectives;

#[derive(Debug)]
pub struct Leadership {
    /// As the controller last committed it.
    pub partition: Arc<Partition>,
    /// The end of the log when this epoch began.
    pub epoch_start_offset: Offset,
    /// Whether the topic's settings let only synced records commit.
    pub wants_durability: bool,
    pub flush_messages: i64,
    /// The end of the last write that `flush.messages` has called a sync for. Even acks=1 waits for that sync.
    pub flush_messages_end: Offset,
    pub directives: LeaderDirectives,
    followers: Vec<TrackedFollower>,
    /// Stays, answered or not, until a higher partition epoch shows that it can no longer be accepted.
    proposal: Option<IsrProposal>,
    planted: PlantedBugs,
}

/// How far one replica's log goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogEnds {
    pub end: Offset,
    pub flushed_end: Offset,
}

#[derive(Debug)]
struct TrackedFollower {
    id: NodeId,
    /// `None` until it has fetched in this epoch.
    progress: Option<FollowerProgress>,
    /// The last moment at which it is known to have held all that the leader did.
    caught_up_at: Instant,
    /// An end that the leader's log had, and when. Reaching it shows that the follower was no further behind than that.
    catch_up_target: (Offset, Instant),
    cannot_write: bool,
    /// If a reassignment is adding it, how far it had to have come when it first had.
    first_caught_up_offset: Option<Offset>,
}

/// What one life of a follower has said.
#[derive(Clone, Copy, Debug)]
pub struct FollowerProgress {
    pub broker: BrokerIdAndEpoch,
    pub log_ends: LogEnds,
    pub cleaned: CleanedOffsets,
    /// Its own retention would delete the records before this offset.
    pub expired_end: Offset,
    /// The last roll call that it has answered.
    pub leadership_check: u64,
}

impl Leadership {
    pub fn new(partition: Arc<Partition>, log_end: Offset, now: Instant, planted: PlantedBugs) -> Self {
        let mut leadership = Self {
            partition: partition.clone(),
            epoch_start_offset: log_end,
            wants_durability: false,
            flush_messages: i64::MAX,
            flush_messages_end: Offset(0),
            directives: LeaderDirectives::default(),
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
                self.followers.push(TrackedFollower {
                    id,
                    progress: None,
                    caught_up_at: now,
                    catch_up_target: milestone,
                    cannot_write: false,
                    first_caught_up_offset: None,
                });
            }
        }
        self.partition = partition;
    }

    /// Called before the log grows past `log_end`. A follower that is waiting there starts to lag only now.
    pub fn before_append(&mut self, log_end: Offset, now: Instant) {
        let demands = self.directives;
        for follower in self.followers.iter_mut().filter(|follower| follower.countable_end(demands) == Some(log_end)) {
            follower.caught_up_at = now;
        }
    }

    /// Demands a sync of every replica if durability or `flush.messages` calls for one, and returns whether it did.
    pub fn update_flush_directive(&mut self, own: LogEnds) -> bool {
        let unflushed_records = own.end - self.flush_messages_end.max(own.flushed_end);
        if unflushed_records >= self.flush_messages {
            self.flush_messages_end = own.end;
        }
        // For as long as the controller may believe that every committed record is synced, that must stay true.
        let is_durable = self.wants_durability
            || self.partition.is_durable
            || self.proposal.as_ref().is_some_and(|proposal| proposal.is_durable);
        let sync_through = if is_durable { own.end } else { self.flush_messages_end };
        let is_due = sync_through > self.directives.flush_through;
        if is_due {
            self.directives.flush_through = sync_through;
        }
        is_due
    }

    /// Passes on where the log starts, and how far all have compacted. Returns whether either is news.
    pub fn update_cleaning_directives(&mut self, log_start: Offset, own: CleanedOffsets) -> bool {
        let compacted = self.followers.iter().map(|follower| follower.cleaned().compacted_end);
        let (before, compacted) = (self.directives, compacted.fold(own.compacted_end, Offset::min));
        self.directives.log_start = before.log_start.max(log_start);
        self.directives.compacted_by_all = before.compacted_by_all.max(compacted);
        self.directives != before
    }

    /// The retention of every in-sync replica would delete the records before this offset.
    pub fn expired_by_all(&self, own: Offset) -> Offset {
        let expired_end =
            |follower: &TrackedFollower| follower.progress.map_or(Offset(0), |progress| progress.expired_end);
        self.maximal_isr().map(expired_end).fold(own, Offset::min)
    }

    /// No replica that could be elected would bring back a record from before this.
    pub fn lowest_stored_log_start(&self, own: CleanedOffsets) -> Offset {
        let electable = self.followers.iter().filter(|follower| self.may_be_elected(follower.id));
        electable.map(|follower| follower.cleaned().log_start_offset).fold(own.log_start_offset, Offset::min)
    }

    /// Takes note of how far a follower's log matches the leader's. Returns false for one that is no replica, or is an
    /// earlier life of one.
    pub fn record_progress(&mut self, mut progress: FollowerProgress, log_end: Offset, now: Instant) -> bool {
        let is_current = |follower: &&mut TrackedFollower| {
            follower.id == progress.broker.id && follower.progress.is_none_or(|known| known.broker <= progress.broker)
        };
        let Some(follower) = self.followers.iter_mut().find(is_current) else { return false };
        // Within one life and epoch a log only grows, so anything less is an old connection's late word.
        if let Some(known) = follower.progress.filter(|known| known.broker == progress.broker) {
            progress.log_ends.end = progress.log_ends.end.max(known.log_ends.end);
            progress.log_ends.flushed_end = progress.log_ends.flushed_end.max(known.log_ends.flushed_end);
            progress.cleaned.log_start_offset = progress.cleaned.log_start_offset.max(known.cleaned.log_start_offset);
            progress.leadership_check = progress.leadership_check.max(known.leadership_check);
        }
        (follower.progress, follower.cannot_write) = (Some(progress), false);
        // Under steady load a follower is never at the very end, but it keeps reaching where the end once was.
        let (held, (end_then, then)) = (progress.log_ends.countable_end(self.directives), follower.catch_up_target);
        if held >= end_then {
            follower.caught_up_at = if held >= log_end { now } else { follower.caught_up_at.max(then) };
            follower.catch_up_target = (log_end, now);
        }
        true
    }

    pub fn mark_cannot_write(&mut self, id: NodeId) {
        self.followers
            .iter_mut()
            .filter(|follower| follower.id == id)
            .for_each(|follower| follower.cannot_write = true);
    }

    /// The least that any replica which could be elected holds, or `None` if the high watermark may not move.
    ///
    /// Under the minimum nothing commits, which is what keeps the replicas that have left the ISR eligible (KIP-966).
    pub fn high_watermark(&self, own: LogEnds) -> Option<Offset> {
        let demands =
            if self.planted.has(Bug::CommitsBeforeSync) { LeaderDirectives::default() } else { self.directives };
        let lowest = self.maximal_isr().try_fold(own.countable_end(demands), |lowest, follower| {
            Some(lowest.min(follower.countable_end(demands)?))
        });
        lowest.filter(|_| !self.partition.is_under_min_isr() || self.planted.has(Bug::CommitsUnderMinIsr))
    }

    /// The last roll call that every possible successor has answered in this epoch.
    pub fn confirmed_leadership_check(&self) -> u64 {
        let answered =
            self.maximal_isr().map(|follower| follower.progress.map_or(0, |progress| progress.leadership_check));
        answered.fold(self.directives.leadership_check, u64::min)
    }

    /// Proposes the followers outside the ISR that `may_join` and have reached `offset`, which is at least the high
    /// watermark. They must have reached the epoch's start too: a new leader's high watermark may lag what was
    /// committed. And they must have stored the log's start.
    pub fn propose_additions(
        &mut self,
        offset: Offset,
        now: Instant,
        may_join: impl Fn(BrokerIdAndEpoch) -> bool,
    ) -> bool {
        let offset =
            if self.planted.has(Bug::JoinsBeforeEpochStart) { offset } else { offset.max(self.epoch_start_offset) };
        for follower in self.followers.iter_mut().filter(|follower| self.partition.is_adding_replica(follower.id)) {
            follower.first_caught_up_offset = follower
                .first_caught_up_offset
                .or((follower.countable_end(self.directives) >= Some(offset)).then_some(offset));
        }
        let outsiders = self.followers.iter().filter(|follower| {
            !self.is_in_sync(follower) && !follower.cannot_write && self.has_flushed_its_copy(follower)
        });
        let ready = outsiders.filter_map(|follower| follower.progress).filter(|known| {
            known.log_ends.countable_end(self.directives) >= offset
                && known.cleaned.log_start_offset >= self.directives.log_start
        });
        let add: Vec<_> = ready.map(|progress| progress.broker).filter(|&broker| may_join(broker)).collect();
        for follower in self.followers.iter_mut().filter(|follower| add.iter().any(|broker| broker.id == follower.id)) {
            follower.caught_up_at = now;
        }
        self.propose(IsrProposal { add, ..self.unchanged_proposal() }, PartitionChangeCause::FollowersCaughtUp)
            .is_some()
    }

    /// The replicas that a newcomer replaces are deleted, and then a power loss must not take what they had synced.
    fn has_flushed_its_copy(&self, follower: &TrackedFollower) -> bool {
        let synced = follower.progress.map(|progress| progress.log_ends.flushed_end);
        !self.partition.is_adding_replica(follower.id)
            || follower.first_caught_up_offset.is_some_and(|end| synced >= Some(end))
            || self.planted.has(Bug::JoinsBeforeSyncingCopy)
    }

    /// Whether the high watermark waits for `id`.
    pub fn is_in_maximal_isr(&self, id: NodeId) -> bool {
        self.maximal_isr().any(|follower| follower.id == id)
    }

    pub fn proposal(&self) -> Option<&IsrProposal> {
        self.proposal.as_ref()
    }

    /// Of the in-sync followers that pass `is_near` and hold `offset`, the one that is furthest on.
    pub fn preferred_read_replica(&self, offset: Offset, is_near: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let near = self.followers.iter().filter(|follower| self.is_in_sync(follower) && is_near(follower.id));
        let holders = near
            .filter_map(|follower| follower.progress)
            .filter(|known| (known.cleaned.log_start_offset..=known.log_ends.end).contains(&offset));
        holders.max_by_key(|known| known.log_ends.end).map(|known| known.broker.id)
    }

    /// Whether the controller could elect `id` without further proof.
    pub fn may_be_elected(&self, id: NodeId) -> bool {
        self.partition.is_electable(id) || self.is_in_maximal_isr(id)
    }

    fn unchanged_proposal(&self) -> IsrProposal {
        let Partition { leader_epoch, partition_epoch, is_durable, .. } = *self.partition;
        IsrProposal { leader_epoch, partition_epoch, is_durable, ..IsrProposal::default() }
    }

    /// Returns `cause` if the proposal changes anything, and no other is outstanding.
    fn propose(&mut self, proposal: IsrProposal, cause: PartitionChangeCause) -> Option<PartitionChangeCause> {
        let is_new = self.proposal.is_none() && proposal != self.unchanged_proposal();
        if is_new {
            self.proposal = Some(IsrProposal { cause, ..proposal });
        }
        is_new.then_some(cause)
    }

    /// A follower counts from the moment that it is proposed until its removal is committed, since the controller may
    /// elect it at any time in between (KIP-497).
    fn maximal_isr(&self) -> impl Iterator<Item = &TrackedFollower> {
        let proposed = self.proposal.as_ref().filter(|_| !self.planted.has(Bug::IgnoresProposedReplicas));
        let is_proposed = move |id| proposed.is_some_and(|proposal| proposal.add.iter().any(|broker| broker.id == id));
        self.followers.iter().filter(move |follower| self.is_in_sync(follower) || is_proposed(follower.id))
    }

    fn is_in_sync(&self, follower: &TrackedFollower) -> bool {
        self.partition.in_sync_replicas.contains(&follower.id)
    }
}

impl LogEnds {
    /// What counts towards the high watermark: while a sync is owed, only what is synced.
    pub fn countable_end(self, demands: LeaderDirectives) -> Offset {
        if self.flushed_end < demands.flush_through { self.flushed_end } else { self.end }
    }
}

impl TrackedFollower {
    fn cleaned(&self) -> CleanedOffsets {
        self.progress.map(|progress| progress.cleaned).unwrap_or_default()
    }

    fn countable_end(&self, demands: LeaderDirectives) -> Option<Offset> {
        self.progress.map(|progress| progress.log_ends.countable_end(demands))
    }
}
