//! What time calls for: dropping a follower, handing the partition over, or giving up on it.

use std::collections::BTreeMap;
use std::time::Duration;

use floodmark_config::LagLimits;
use floodmark_host::Attention;
use floodmark_metadata::Cause;
use floodmark_metadata::decide::IsrProposal;
use floodmark_wire::{NodeId, Offset};
use tokio::time::Instant;

use super::{Follower, Leadership, Reach};

/// A follower's write can wait out one sync before its own begins, and its lag is sampled only as it catches up. So a
/// follower whose disk is no slower than the leader's can seem to lag by this many of the leader's sync delays.
const EXCUSED_SYNC_DELAYS: u32 = 4;

/// The broker's circumstances, for one review of all its leaderships.
pub struct Scene<'a> {
    pub attention: &'a Attention,
    pub limits: LagLimits,
    pub session_timeout: Duration,
    /// When each follower last said anything, of any partition.
    pub heard: &'a BTreeMap<NodeId, Instant>,
    pub is_active: &'a (dyn Fn(NodeId) -> bool + Sync),
    pub has_lost_controller: bool,
    /// The longest that a write has lately waited for this broker's own sync.
    pub leader_sync_delay: Duration,
}

impl Leadership {
    /// Whether time alone could call for a change.
    pub fn is_settled(&self, own: Reach) -> bool {
        let is_flag_due = self.partition.is_durable != self.wants_durability && !self.partition.is_under_min_isr();
        self.proposal.is_none() && self.behind(own).next().is_none() && !is_flag_due
    }

    /// Whether nothing can commit, and nothing can be done about it from here.
    pub fn is_stranded(&self, own: Reach, scene: &Scene<'_>) -> bool {
        scene.has_lost_controller
            && self.behind(own).any(|follower| scene.stall(follower) > scene.session_timeout * 3 / 2)
    }

    pub fn review(
        &mut self,
        own: Reach,
        high_watermark: Offset,
        cannot_write: bool,
        scene: &Scene<'_>,
    ) -> Option<Cause> {
        let successor = self
            .followers
            .iter()
            .find(|follower| self.is_in_sync(follower) && (scene.is_active)(follower.id) && !follower.cannot_write);
        let hand_over = IsrProposal { successor: successor.map(|follower| follower.id), ..self.no_change() };
        let is_unheard = self.is_unheard(own, scene);
        if cannot_write && successor.is_some() && self.members_over(self.partition.min_isr as usize) > 0 {
            let remove = self.partition.leader.into_iter().collect();
            return self.propose(IsrProposal { remove, ..hand_over }, Cause::LeaderCannotWrite);
        }
        if is_unheard && successor.is_some_and(|follower| scene.stall(follower) > self.patience_unheard(scene)) {
            return self.propose(hand_over, Cause::NoFollowerIsHeard);
        }
        let remove = self.laggards(own, is_unheard, scene);
        if let Some(cause) = self.propose(IsrProposal { remove, ..self.no_change() }, Cause::FollowersLag) {
            return Some(cause);
        }
        let is_durable = self.wants_durability && (self.partition.is_durable || self.is_synced(own, high_watermark));
        self.propose(IsrProposal { is_durable, ..self.no_change() }, Cause::DurabilityChanged)
    }

    fn members_over(&self, count: usize) -> usize {
        self.partition.in_sync_replicas.len().saturating_sub(count)
    }

    /// Enough for writes, and more than one copy.
    fn fewest_wanted(&self) -> usize {
        (self.partition.min_isr as usize).max(2)
    }

    /// Those that the ISR can spare go early. The rest get as long as they would in Kafka.
    fn laggards(&self, own: Reach, is_unheard: bool, scene: &Scene<'_>) -> Vec<NodeId> {
        // A follower that has synced as much as the leader is not what holds the high watermark back.
        let holds_back = |follower: &Follower| follower.held(self.demands) < Some(own.held(self.demands));
        let lags_by =
            |follower: &Follower, limit: Duration| holds_back(follower) && scene.unexcused_lag(follower) > limit;
        let (mut leaving, others): (Vec<_>, Vec<_>) =
            self.behind(own).partition(|follower| lags_by(follower, scene.limits.longest));
        for follower in others {
            let is_late = scene.stall(follower) > scene.limits.silent || lags_by(follower, scene.limits.slow);
            let fewest = if follower.cannot_write { self.partition.min_isr as usize } else { self.fewest_wanted() };
            if (follower.cannot_write || is_late && !is_unheard) && self.members_over(fewest) > leaving.len() {
                leaving.push(follower);
            }
        }
        leaving.into_iter().map(|follower| follower.id).collect()
    }

    /// Whether the fault is likely this leader's: enough followers are alive to do without it, and it hears none.
    fn is_unheard(&self, own: Reach, scene: &Scene<'_>) -> bool {
        let active = || self.followers.iter().filter(|follower| (scene.is_active)(follower.id));
        // Leadership must not go round for ever where nobody reaches anybody, and a leader could write by itself.
        let could_help = self.partition.min_isr > 1 || self.has_had_followers();
        could_help
            && self.behind(own).next().is_some()
            && active().count() >= self.fewest_wanted()
            && active().all(|follower| scene.silence(follower) > scene.session_timeout.min(scene.limits.silent) / 2)
    }

    /// Longer than a session, so that followers that are simply dead are fenced first.
    fn patience_unheard(&self, scene: &Scene<'_>) -> Duration {
        let LagLimits { silent, slow, .. } = scene.limits;
        if self.has_had_followers() { slow.min(silent * 3 / 2) } else { slow }
    }

    fn has_had_followers(&self) -> bool {
        self.followers.iter().any(|follower| follower.progress.is_some())
    }

    /// Whether every electable replica has synced all that may have been committed.
    fn is_synced(&self, own: Reach, high_watermark: Offset) -> bool {
        let has_synced = |reach: Reach| reach.durable_end >= high_watermark.max(self.epoch_start);
        !self.partition.is_under_min_isr()
            && has_synced(own)
            && self.maximal_isr().all(|follower| follower.progress.is_some_and(|progress| has_synced(progress.reach)))
    }

    fn behind(&self, own: Reach) -> impl Iterator<Item = &Follower> {
        self.maximal_isr().filter(move |follower| follower.held(self.demands) != Some(own.end))
    }
}

impl Scene<'_> {
    fn lag(&self, follower: &Follower) -> Duration {
        self.attention.since(follower.caught_up_at)
    }

    /// The part of a follower's lag that a disk as slow as the leader's would not explain.
    fn unexcused_lag(&self, follower: &Follower) -> Duration {
        self.lag(follower).saturating_sub(EXCUSED_SYNC_DELAYS * self.leader_sync_delay)
    }

    fn silence(&self, follower: &Follower) -> Duration {
        self.attention.since(self.heard.get(&follower.id).copied().unwrap_or(follower.caught_up_at))
    }

    /// How long data has waited for it without a word from it.
    fn stall(&self, follower: &Follower) -> Duration {
        self.lag(follower).min(self.silence(follower))
    }
}
