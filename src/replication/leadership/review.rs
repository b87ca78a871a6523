//! What time calls for: dropping a follower, handing the partition over, or giving up on it.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_config::LagLimits;
use floodmark_host::PauseAwareClock;
use floodmark_metadata::PartitionChangeCause;
use floodmark_metadata::decide::IsrProposal;
use floodmark_wire::{NodeId, Offset};
use tokio::time::Instant;

use super::{Leadership, LogEnds, TrackedFollower};

/// A follower's write can wait out one sync before its own begins, and its lag is sampled only as it catches up. So a
/// follower whose disk is no slower than the leader's can seem to lag by this many of the leader's sync delays.
const EXCUSED_FLUSH_DELAYS: u32 = 4;

/// The broker's circumstances, for one review of all its leaderships.
pub struct ReviewContext<'a> {
    pub clock: &'a PauseAwareClock,
    pub limits: LagLimits,
    pub session_timeout: Duration,
    /// When each follower last said anything, of any partition.
    pub follower_last_seen: &'a BTreeMap<NodeId, Instant>,
    pub is_active: &'a (dyn Fn(NodeId) -> bool + Sync),
    pub has_lost_controller: bool,
    /// The longest that a write has lately waited for this broker's own sync.
    pub leader_flush_delay: Duration,
}

impl Leadership {
    /// Whether time alone could call for a change.
    pub fn needs_no_review(&self, own: LogEnds) -> bool {
        let is_flag_due = self.partition.is_durable != self.wants_durability && !self.partition.is_under_min_isr();
        self.proposal.is_none() && self.followers_behind(own).next().is_none() && !is_flag_due
    }

    /// Whether nothing can commit, and nothing can be done about it from here.
    pub fn is_isolated(&self, own: LogEnds, scene: &ReviewContext<'_>) -> bool {
        scene.has_lost_controller
            && self.followers_behind(own).any(|follower| scene.stalled_for(follower) > scene.session_timeout * 3 / 2)
    }

    pub fn review(
        &mut self,
        own: LogEnds,
        high_watermark: Offset,
        cannot_write: bool,
        scene: &ReviewContext<'_>,
    ) -> Option<PartitionChangeCause> {
        let successor = self
            .followers
            .iter()
            .find(|follower| self.is_in_sync(follower) && (scene.is_active)(follower.id) && !follower.cannot_write);
        let hand_over = IsrProposal { successor: successor.map(|follower| follower.id), ..self.unchanged_proposal() };
        let is_unheard = self.are_all_followers_silent(own, scene);
        if cannot_write && successor.is_some() && self.isr_surplus_over(self.partition.min_isr as usize) > 0 {
            let remove = self.partition.leader.into_iter().collect();
            return self.propose(IsrProposal { remove, ..hand_over }, PartitionChangeCause::LeaderCannotWrite);
        }
        if is_unheard
            && successor.is_some_and(|follower| scene.stalled_for(follower) > self.silent_followers_timeout(scene))
        {
            return self.propose(hand_over, PartitionChangeCause::NoFollowerResponds);
        }
        let remove = self.followers_to_remove(own, is_unheard, scene);
        if let Some(cause) =
            self.propose(IsrProposal { remove, ..self.unchanged_proposal() }, PartitionChangeCause::FollowersLag)
        {
            return Some(cause);
        }
        let is_durable =
            self.wants_durability && (self.partition.is_durable || self.is_flushed_everywhere(own, high_watermark));
        self.propose(IsrProposal { is_durable, ..self.unchanged_proposal() }, PartitionChangeCause::DurabilityChanged)
    }

    fn isr_surplus_over(&self, count: usize) -> usize {
        self.partition.in_sync_replicas.len().saturating_sub(count)
    }

    /// Enough for writes, and more than one copy.
    fn preferred_min_isr(&self) -> usize {
        (self.partition.min_isr as usize).max(2)
    }

    /// Those that the ISR can spare go early. The rest get as long as they would in Kafka.
    fn followers_to_remove(&self, own: LogEnds, is_unheard: bool, scene: &ReviewContext<'_>) -> Vec<NodeId> {
        // A follower that has synced as much as the leader is not what holds the high watermark back.
        let holds_back = |follower: &TrackedFollower| {
            follower.countable_end(self.directives) < Some(own.countable_end(self.directives))
        };
        let lags_by =
            |follower: &TrackedFollower, limit: Duration| holds_back(follower) && scene.unexcused_lag(follower) > limit;
        let (mut leaving, others): (Vec<_>, Vec<_>) =
            self.followers_behind(own).partition(|follower| lags_by(follower, scene.limits.when_needed_in_isr));
        for follower in others {
            let is_late =
                scene.stalled_for(follower) > scene.limits.when_silent || lags_by(follower, scene.limits.when_slow);
            let fewest = if follower.cannot_write { self.partition.min_isr as usize } else { self.preferred_min_isr() };
            if (follower.cannot_write || is_late && !is_unheard) && self.isr_surplus_over(fewest) > leaving.len() {
                leaving.push(follower);
            }
        }
        leaving.into_iter().map(|follower| follower.id).collect()
    }

    /// Whether the fault is likely this leader's: enough followers are alive to do without it, and it hears none.
    fn are_all_followers_silent(&self, own: LogEnds, scene: &ReviewContext<'_>) -> bool {
        let active = || self.followers.iter().filter(|follower| (scene.is_active)(follower.id));
        // Leadership must not go round for ever where nobody reaches anybody, and a leader could write by itself.
        let could_help = self.partition.min_isr > 1 || self.has_had_followers();
        could_help
            && self.followers_behind(own).next().is_some()
            && active().count() >= self.preferred_min_isr()
            && active()
                .all(|follower| scene.silence(follower) > scene.session_timeout.min(scene.limits.when_silent) / 2)
    }

    /// Longer than a session, so that followers that are simply dead are fenced first.
    fn silent_followers_timeout(&self, scene: &ReviewContext<'_>) -> Duration {
        let LagLimits { when_silent: silent, when_slow: slow, .. } = scene.limits;
        if self.has_had_followers() { slow.min(silent * 3 / 2) } else { slow }
    }

    fn has_had_followers(&self) -> bool {
        self.followers.iter().any(|follower| follower.progress.is_some())
    }

    /// Whether every electable replica has synced all that may have been committed.
    fn is_flushed_everywhere(&self, own: LogEnds, high_watermark: Offset) -> bool {
        let has_synced = |reach: LogEnds| reach.flushed_end >= high_watermark.max(self.epoch_start_offset);
        !self.partition.is_under_min_isr()
            && has_synced(own)
            && self
                .maximal_isr()
                .all(|follower| follower.progress.is_some_and(|progress| has_synced(progress.log_ends)))
    }

    fn followers_behind(&self, own: LogEnds) -> impl Iterator<Item = &TrackedFollower> {
        self.maximal_isr().filter(move |follower| follower.countable_end(self.directives) != Some(own.end))
    }
}

impl ReviewContext<'_> {
    fn lag(&self, follower: &TrackedFollower) -> Duration {
        self.clock.observed_time_since(follower.caught_up_at)
    }

    /// The part of a follower's lag that a disk as slow as the leader's would not explain.
    fn unexcused_lag(&self, follower: &TrackedFollower) -> Duration {
        self.lag(follower).saturating_sub(EXCUSED_FLUSH_DELAYS * self.leader_flush_delay)
    }

    fn silence(&self, follower: &TrackedFollower) -> Duration {
        self.clock
            .observed_time_since(self.follower_last_seen.get(&follower.id).copied().unwrap_or(follower.caught_up_at))
    }

    /// How long data has waited for it without a word from it.
    fn stalled_for(&self, follower: &TrackedFollower) -> Duration {
        self.lag(follower).min(self.silence(follower))
    }
}
