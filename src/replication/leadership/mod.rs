//! A leader's bookkeeping for one leader epoch: where the followers are, how far the high watermark may advance, and
//! which replicas should join or leave the ISR. The caller passes in the time, and nothing here does I/O.
//!
//! The leader does not change the ISR itself. It makes one [`IsrProposal`] at a time, and learns the outcome from the
//! partition's next metadata.

mod lag_limits;
mod review;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_host::PlantedBugs;
use floodmark_metadata::decide::{BrokerIdAndEpoch, IsrProposal};
use floodmark_metadata::{Partition, PartitionChangeCause};
use floodmark_storage::CleanedOffsets;
use floodmark_wire::{NodeId, Offset};
use tokio::time::Instant;

pub use lag_limits::LagLimits;
pub use review::ReviewContext;

use crate::protocol::{FetcherId, LeaderDirectives};

/// What a leader tracks about its followers during one leader epoch.
#[derive(Debug)]
pub struct Leadership {
    /// The partition's metadata, as the controller last committed it.
    pub partition: Arc<Partition>,
    /// The end of the log when this epoch began.
    pub epoch_start_offset: Offset,
    /// Whether the topic's settings let only flushed records commit. `partition.is_durable` follows this through an ISR
    /// proposal.
    pub requires_flush: bool,
    /// The topic's `flush.messages`.
    pub flush_messages: i64,
    /// The end of the last write that reached the `flush.messages` limit. Even acks=1 waits for that write's flush.
    pub flush_messages_end: Offset,
    /// What this leader currently asks of its followers, and of its own log.
    pub directives: LeaderDirectives,
    followers: Vec<TrackedFollower>,
    /// The outstanding proposal. It stays, whether or not the controller has responded, until a higher partition epoch
    /// shows that it can no longer be accepted.
    proposal: Option<IsrProposal>,
    planted: PlantedBugs,
}

/// The end offset of one replica's log, and the offset up to which that log is flushed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogEnds {
    pub end: Offset,
    pub flushed_end: Offset,
}

/// The leader's view of one follower, in or out of the ISR.
#[derive(Debug)]
struct TrackedFollower {
    id: NodeId,
    /// `None` until the follower has fetched in this epoch.
    progress: Option<FollowerProgress>,
    /// The last moment at which the follower is known to have held all that the leader did. Lag counts from here.
    caught_up_at: Instant,
    /// An earlier end of the leader's log, and the time when the log had that end. A follower that reaches the offset
    /// counts as having been caught up at that time.
    catch_up_target: (Offset, Instant),
    /// When a review last found the follower behind, and silent for longer than a healthy one is.
    last_outage_at: Option<Instant>,
    /// Whether the follower has said that it cannot write to its disk. Its next position clears this.
    cannot_write: bool,
    /// Set only for a replica that a reassignment is adding: the offset that the ISR required of it at the moment
    /// when it first caught up. Later writes do not move this offset. The replica must flush up to it before it joins.
    first_caught_up_offset: Option<Offset>,
}

/// What a follower has reported about its log, in one broker epoch.
#[derive(Clone, Copy, Debug)]
pub struct FollowerProgress {
    pub broker: BrokerIdAndEpoch,
    /// The connection that the report came on.
    pub fetcher: FetcherId,
    pub log_ends: LogEnds,
    pub cleaned: CleanedOffsets,
    /// The follower's own retention would delete the records before this offset.
    pub expired_end: Offset,
    /// The number of the last leadership check that the follower has echoed.
    pub leadership_check: u64,
}

impl Leadership {
    pub fn new(partition: Arc<Partition>, log_end: Offset, now: Instant, planted: PlantedBugs) -> Self {
        let follower_count = partition.replicas.len().saturating_sub(1);
        let mut leadership = Self {
            partition: partition.clone(),
            epoch_start_offset: log_end,
            requires_flush: false,
            flush_messages: i64::MAX,
            flush_messages_end: Offset(0),
            directives: LeaderDirectives::default(),
            followers: Vec::with_capacity(follower_count),
            proposal: None,
            planted,
        };
        leadership.update(partition, log_end, now);
        leadership
    }

    /// Applies newer partition metadata of the same leader epoch. It may add replicas, but never removes any.
    pub fn update(&mut self, partition: Arc<Partition>, log_end: Offset, now: Instant) {
        self.proposal.take_if(|proposal| proposal.partition_epoch < partition.partition_epoch);
        for &id in partition.replicas.iter().filter(|&&id| Some(id) != partition.leader) {
            if self.followers.iter().all(|follower| follower.id != id) {
                self.followers.push(TrackedFollower {
                    id,
                    progress: None,
                    caught_up_at: now,
                    catch_up_target: (log_end, now),
                    last_outage_at: None,
                    cannot_write: false,
                    first_caught_up_offset: None,
                });
            }
        }
        self.partition = partition;
    }

    /// Call this before the log grows past `log_end`. A follower that is waiting at `log_end` starts to lag only now,
    /// however long the partition has been idle.
    pub fn before_append(&mut self, log_end: Offset, now: Instant) {
        let directives = self.directives;
        for follower in self.followers.iter_mut().filter(|follower| follower.countable_end(directives) == Some(log_end))
        {
            follower.caught_up_at = now;
        }
    }

    /// Directs every replica to flush, if the partition's durability or `flush.messages` requires it. Returns whether
    /// the directive has changed.
    pub fn update_flush_directive(&mut self, leader_ends: LogEnds) -> bool {
        let unflushed_records = leader_ends.end - self.flush_messages_end.max(leader_ends.flushed_end);
        if unflushed_records >= self.flush_messages {
            self.flush_messages_end = leader_ends.end;
        }
        // As long as the controller may believe that every committed record is flushed, that must stay true.
        let must_flush_all = self.requires_flush
            || self.partition.is_durable
            || self.proposal.as_ref().is_some_and(|proposal| proposal.is_durable);
        let flush_end = if must_flush_all { leader_ends.end } else { self.flush_messages_end };
        let is_due = flush_end > self.directives.flush_end;
        if is_due {
            self.directives.flush_end = flush_end;
        }
        is_due
    }

    /// Updates the directives that say where the log starts and how far every replica has compacted. Returns whether
    /// either has changed.
    pub fn update_cleaning_directives(&mut self, log_start: Offset, leader_cleaned: CleanedOffsets) -> bool {
        let before = self.directives;
        let compacted_ends = self.followers.iter().map(|follower| follower.cleaned().compacted_end);
        let compacted = compacted_ends.fold(leader_cleaned.compacted_end, Offset::min);
        self.directives.log_start = before.log_start.max(log_start);
        self.directives.compacted_by_all = before.compacted_by_all.max(compacted);
        self.directives != before
    }

    /// The offset before which the retention of every in-sync replica, the leader included, would delete the records.
    pub fn expired_by_all(&self, leader_expired_end: Offset) -> Offset {
        let expired_end =
            |follower: &TrackedFollower| follower.progress.map_or(Offset(0), |progress| progress.expired_end);
        self.maximal_isr().map(expired_end).fold(leader_expired_end, Offset::min)
    }

    /// The lowest log start offset that any electable replica has stored on disk. No election can bring back a record
    /// from before this offset.
    pub fn lowest_stored_log_start(&self, leader_cleaned: CleanedOffsets) -> Offset {
        let electable = self.followers.iter().filter(|follower| self.may_be_elected(follower.id));
        electable.map(|follower| follower.cleaned().log_start_offset).fold(leader_cleaned.log_start_offset, Offset::min)
    }

    /// Records the position of a follower whose log is known to match the leader's. Returns false, and changes nothing,
    /// if the broker is not a replica or has since fetched with a later broker epoch.
    pub fn record_progress(&mut self, mut progress: FollowerProgress, log_end: Offset, now: Instant) -> bool {
        let is_current = |follower: &&mut TrackedFollower| {
            follower.id == progress.broker.id
                && follower.progress.is_none_or(|previous| previous.broker <= progress.broker)
        };
        let Some(follower) = self.followers.iter_mut().find(is_current) else { return false };
        // Within one broker epoch and leader epoch a log only grows, so a lower value arrived late on an old
        // connection.
        if let Some(previous) = follower.progress.filter(|previous| previous.broker == progress.broker) {
            progress.log_ends.end = progress.log_ends.end.max(previous.log_ends.end);
            progress.log_ends.flushed_end = progress.log_ends.flushed_end.max(previous.log_ends.flushed_end);
            progress.cleaned.log_start_offset =
                progress.cleaned.log_start_offset.max(previous.cleaned.log_start_offset);
            progress.leadership_check = progress.leadership_check.max(previous.leadership_check);
        }
        follower.progress = Some(progress);
        follower.cannot_write = false;
        // Under steady load a follower is never at the very end of the log, but it keeps reaching where the end once
        // was.
        let follower_end = progress.log_ends.countable_end(self.directives);
        let (target_offset, target_set_at) = follower.catch_up_target;
        if follower_end >= target_offset {
            follower.caught_up_at =
                if follower_end >= log_end { now } else { follower.caught_up_at.max(target_set_at) };
            follower.catch_up_target = (log_end, now);
        }
        true
    }

    pub fn mark_cannot_write(&mut self, id: NodeId) {
        for follower in &mut self.followers {
            if follower.id == id {
                follower.cannot_write = true;
            }
        }
    }

    /// The offset that the high watermark may advance to: the lowest countable end in the maximal ISR, leader included.
    ///
    /// `None` if the high watermark may not move: a member has not fetched in this epoch, or the ISR is smaller than
    /// `min.insync.replicas`. Committing nothing in the second case is what keeps the replicas that have left the ISR
    /// eligible for election (KIP-966).
    pub fn high_watermark(&self, leader_ends: LogEnds) -> Option<Offset> {
        let directives =
            if self.planted.has(Bug::CommitsBeforeFlush) { LeaderDirectives::default() } else { self.directives };
        let mut lowest = leader_ends.countable_end(directives);
        for follower in self.maximal_isr() {
            lowest = lowest.min(follower.countable_end(directives)?);
        }
        let may_advance = !self.partition.is_under_min_isr() || self.planted.has(Bug::CommitsUnderMinIsr);
        may_advance.then_some(lowest)
    }

    /// The number of the last leadership check that every follower in the maximal ISR has echoed in this epoch.
    pub fn confirmed_leadership_check(&self) -> u64 {
        let echoed =
            self.maximal_isr().map(|follower| follower.progress.map_or(0, |progress| progress.leadership_check));
        echoed.fold(self.directives.leadership_check, u64::min)
    }

    /// Proposes adding to the ISR each follower that passes `may_join` and has reached `offset`, which must be at least
    /// the high watermark. Returns whether a proposal was made.
    ///
    /// A follower must also have reached the start of this epoch, because a new leader's high watermark may lag behind
    /// what the old leader committed. And it must have stored the log start offset, or electing it could bring deleted
    /// records back.
    pub fn propose_additions(
        &mut self,
        offset: Offset,
        now: Instant,
        may_join: impl Fn(BrokerIdAndEpoch) -> bool,
    ) -> bool {
        let offset =
            if self.planted.has(Bug::JoinsBeforeEpochStart) { offset } else { offset.max(self.epoch_start_offset) };
        for follower in self.followers.iter_mut().filter(|follower| self.partition.is_adding_replica(follower.id)) {
            if follower.first_caught_up_offset.is_none() && follower.countable_end(self.directives) >= Some(offset) {
                follower.first_caught_up_offset = Some(offset);
            }
        }
        let candidates = self.followers.iter().filter(|follower| {
            !self.is_in_sync(follower) && !follower.cannot_write && self.has_flushed_its_copy(follower)
        });
        let ready = candidates.filter_map(|follower| follower.progress).filter(|progress| {
            progress.log_ends.countable_end(self.directives) >= offset
                && progress.cleaned.log_start_offset >= self.directives.log_start
        });
        let add: Vec<_> = ready.map(|progress| progress.broker).filter(|&broker| may_join(broker)).collect();
        // A joining follower starts with no lag, or the next review could remove it again at once.
        for follower in self.followers.iter_mut().filter(|follower| add.iter().any(|broker| broker.id == follower.id)) {
            follower.caught_up_at = now;
        }
        self.propose(IsrProposal { add, ..self.unchanged_proposal() }, PartitionChangeCause::FollowersCaughtUp)
            .is_some()
    }

    /// False for a replica that a reassignment is adding, until it has flushed what it copied. The replicas that it
    /// replaces will be deleted, and after that a power loss must not take records which they had flushed.
    fn has_flushed_its_copy(&self, follower: &TrackedFollower) -> bool {
        let flushed_end = follower.progress.map(|progress| progress.log_ends.flushed_end);
        !self.partition.is_adding_replica(follower.id)
            || follower.first_caught_up_offset.is_some_and(|end| flushed_end >= Some(end))
            || self.planted.has(Bug::JoinsBeforeFlushingCopy)
    }

    /// Whether the follower `id` is in the ISR or proposed for it, so that the high watermark waits for it.
    pub fn is_in_maximal_isr(&self, id: NodeId) -> bool {
        self.maximal_isr().any(|follower| follower.id == id)
    }

    pub fn proposal(&self) -> Option<&IsrProposal> {
        self.proposal.as_ref()
    }

    /// Picks a follower for a consumer to read from (KIP-392). Among the in-sync followers that pass `is_near` and hold
    /// `offset`, it is the one with the longest log.
    pub fn preferred_read_replica(&self, offset: Offset, is_near: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let near = self.followers.iter().filter(|follower| self.is_in_sync(follower) && is_near(follower.id));
        let holders = near
            .filter_map(|follower| follower.progress)
            .filter(|progress| (progress.cleaned.log_start_offset..=progress.log_ends.end).contains(&offset));
        holders.max_by_key(|progress| progress.log_ends.end).map(|progress| progress.broker.id)
    }

    /// Whether the controller could elect `id` without comparing logs, now or once the outstanding proposal commits.
    pub fn may_be_elected(&self, id: NodeId) -> bool {
        self.partition.is_electable(id) || self.is_in_maximal_isr(id)
    }

    /// A proposal for the current epochs that changes nothing, as the base for real ones.
    fn unchanged_proposal(&self) -> IsrProposal {
        let Partition { leader_epoch, partition_epoch, is_durable, .. } = *self.partition;
        IsrProposal { leader_epoch, partition_epoch, is_durable, ..IsrProposal::default() }
    }

    /// Makes `proposal` the outstanding one and returns `cause`, unless it changes nothing or another is outstanding.
    fn propose(&mut self, proposal: IsrProposal, cause: PartitionChangeCause) -> Option<PartitionChangeCause> {
        let is_new = self.proposal.is_none() && proposal != self.unchanged_proposal();
        if is_new {
            self.proposal = Some(IsrProposal { cause, ..proposal });
        }
        is_new.then_some(cause)
    }

    /// The followers that are in the ISR or proposed for it (KIP-497). A follower counts from the moment that it is
    /// proposed until its removal is committed, since the controller may elect it at any time in between.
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
    /// The end that counts towards the high watermark. While the replica has not finished a flush that the leader has
    /// directed, only its flushed records count.
    pub fn countable_end(self, directives: LeaderDirectives) -> Offset {
        if self.flushed_end < directives.flush_end { self.flushed_end } else { self.end }
    }
}

impl TrackedFollower {
    fn cleaned(&self) -> CleanedOffsets {
        self.progress.map(|progress| progress.cleaned).unwrap_or_default()
    }

    fn countable_end(&self, directives: LeaderDirectives) -> Option<Offset> {
        self.progress.map(|progress| progress.log_ends.countable_end(directives))
    }
}
