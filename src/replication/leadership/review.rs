//! The leader's decisions that depend on time passing: removing a lagging follower from the ISR, handing the partition
//! to another replica, and refusing writes while isolated.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{LagLimits, Leadership, LogEnds, TrackedFollower};
use floodmark_host::PauseAwareClock;
use floodmark_metadata::PartitionChangeCause;
use floodmark_metadata::decide::IsrProposal;
use floodmark_wire::{NodeId, Offset};
use tokio::time::Instant;

use crate::protocol::FetcherId;

/// A follower's write may wait for one flush to end before its own begins, and its lag is sampled only as it catches
/// up. So a follower whose disk is no slower than the leader's can seem to lag by this many of the leader's flush
/// delays.
const EXCUSED_FLUSH_DELAYS: u32 = 4;

/// The broker-wide facts that one periodic review uses for all the partitions that the broker leads.
pub struct ReviewContext<'a> {
    /// Measures lag and silence, leaving out the time for which this broker was itself paused.
    pub clock: &'a PauseAwareClock,
    pub limits: LagLimits,
    pub session_timeout: Duration,
    /// When each follower last sent a request on each of its connections, for any partition.
    pub follower_last_seen: &'a BTreeMap<(NodeId, FetcherId), Instant>,
    /// Whether a broker is active in the current metadata.
    pub is_active: &'a (dyn Fn(NodeId) -> bool + Sync),
    pub has_lost_controller: bool,
    /// The longest that a write has recently waited for a flush on this broker.
    pub leader_flush_delay: Duration,
    /// The most that each follower has recently lagged while it was fetching, in any partition that this broker leads.
    pub recent_lags: &'a BTreeMap<NodeId, Duration>,
}

impl Leadership {
    /// Whether the passing of time alone cannot require a proposal, so that the periodic review may skip this
    /// partition.
    pub fn needs_no_review(&self, leader_ends: LogEnds) -> bool {
        let is_durability_change_due =
            self.partition.is_durable != self.requires_flush && !self.partition.is_under_min_isr();
        self.proposal.is_none() && self.followers_behind(leader_ends).next().is_none() && !is_durability_change_due
    }

    /// Whether a follower has stalled, so that nothing can commit, and there is no controller to shrink the ISR.
    pub fn cannot_commit(&self, leader_ends: LogEnds, context: &ReviewContext<'_>) -> bool {
        context.has_lost_controller
            && self
                .followers_behind(leader_ends)
                .any(|follower| context.stalled_for(follower) > context.session_timeout * 3 / 2)
    }

    /// Tells `observe` how long each in-sync follower has been behind while it was fetching. The time up to the end of
    /// an outage is left out, since it says nothing about the load on the cluster.
    pub fn sample_lags(
        &mut self,
        leader_ends: LogEnds,
        now: Instant,
        context: &ReviewContext<'_>,
        mut observe: impl FnMut(NodeId, Duration),
    ) {
        let mut in_outage = Vec::new();
        for follower in self.followers_behind(leader_ends) {
            let silence = context.silence(follower);
            if silence > context.limits.when_silent {
                in_outage.push(follower.id);
                continue;
            }
            let since = follower.last_outage_at.map_or(follower.caught_up_at, |at| at.max(follower.caught_up_at));
            observe(follower.id, context.clock.observed_time_since(since).saturating_sub(silence));
        }
        for follower in self.followers.iter_mut().filter(|follower| in_outage.contains(&follower.id)) {
            follower.last_outage_at = Some(now);
        }
    }

    /// Says, for the log, how long each of the followers `ids` has been behind and silent.
    pub fn describe_lags(&self, ids: &[NodeId], context: &ReviewContext<'_>) -> String {
        let describe = |follower: &TrackedFollower| {
            let (lag, silence) = (context.lag(follower), context.silence(follower));
            format!("broker {} has been behind for {lag:.1?} and silent for {silence:.1?}", follower.id)
        };
        let followers = self.followers.iter().filter(|follower| ids.contains(&follower.id));
        Vec::from_iter(followers.map(describe)).join("; ")
    }

    /// Makes the first of these proposals that applies, and returns its cause:
    ///
    /// 1. Hand over and leave the ISR, if the leader `cannot_write` and the ISR can do without it.
    /// 2. Hand over, if no follower reaches this leader.
    /// 3. Remove the followers that lag.
    /// 4. Mark the partition durable, or no longer durable, to match the topic's settings.
    pub fn review(
        &mut self,
        leader_ends: LogEnds,
        high_watermark: Offset,
        cannot_write: bool,
        context: &ReviewContext<'_>,
    ) -> Option<PartitionChangeCause> {
        let successor = self
            .followers
            .iter()
            .find(|follower| self.is_in_sync(follower) && (context.is_active)(follower.id) && !follower.cannot_write);
        let transfer = IsrProposal { successor: successor.map(|follower| follower.id), ..self.unchanged_proposal() };
        let are_followers_silent = self.are_all_followers_silent(leader_ends, context);
        if cannot_write && successor.is_some() && self.isr_surplus_over(self.partition.min_isr as usize) > 0 {
            let remove = self.partition.leader.into_iter().collect();
            return self.propose(IsrProposal { remove, ..transfer }, PartitionChangeCause::LeaderCannotWrite);
        }
        if are_followers_silent
            && successor.is_some_and(|follower| context.stalled_for(follower) > self.silent_followers_timeout(context))
        {
            return self.propose(transfer, PartitionChangeCause::NoFollowerResponds);
        }
        let remove = self.followers_to_remove(leader_ends, are_followers_silent, context);
        if let Some(cause) =
            self.propose(IsrProposal { remove, ..self.unchanged_proposal() }, PartitionChangeCause::FollowersLag)
        {
            return Some(cause);
        }
        let is_durable = self.requires_flush
            && (self.partition.is_durable || self.is_flushed_everywhere(leader_ends, high_watermark));
        self.propose(IsrProposal { is_durable, ..self.unchanged_proposal() }, PartitionChangeCause::DurabilityChanged)
    }

    /// How many members the ISR has beyond `count`.
    fn isr_surplus_over(&self, count: usize) -> usize {
        self.partition.in_sync_replicas.len().saturating_sub(count)
    }

    /// The size below which the ISR is not shrunk early: enough for acks=all writes, and more than one copy.
    fn preferred_min_isr(&self) -> usize {
        (self.partition.min_isr as usize).max(2)
    }

    /// The followers that should leave the ISR. A silent or slow follower leaves early if the ISR can do without it.
    /// Otherwise it gets as long as it would in Kafka.
    fn followers_to_remove(
        &self,
        leader_ends: LogEnds,
        are_followers_silent: bool,
        context: &ReviewContext<'_>,
    ) -> Vec<NodeId> {
        // A follower that has flushed as much as the leader is not what holds the high watermark back.
        let holds_back = |follower: &TrackedFollower| {
            follower.countable_end(self.directives) < Some(leader_ends.countable_end(self.directives))
        };
        let lags_by = |follower: &TrackedFollower, limit: Duration| {
            holds_back(follower) && context.unexcused_lag(follower) > limit
        };
        let (mut leaving, others): (Vec<_>, Vec<_>) = self
            .followers_behind(leader_ends)
            .partition(|follower| lags_by(follower, context.limits.when_needed_in_isr));
        for follower in others {
            let shared_lag = self.recent_lag_of_others(follower, context);
            let LagLimits { when_silent_under_load, when_slow, .. } = context.limits;
            let when_silent = self.silence_limit(follower, context.limits);
            let is_late = context.stalled_for(follower) > when_silent_under_load.min(when_silent + shared_lag)
                || lags_by(follower, when_slow + shared_lag);
            let min_isr_size =
                if follower.cannot_write { self.partition.min_isr as usize } else { self.preferred_min_isr() };
            // If every follower is silent, the fault is probably the leader's, and it hands over instead.
            let should_leave = follower.cannot_write || (is_late && !are_followers_silent);
            if should_leave && self.isr_surplus_over(min_isr_size) > leaving.len() {
                leaving.push(follower);
            }
        }
        leaving.into_iter().map(|follower| follower.id).collect()
    }

    /// After a handover, writes have already waited for the broken link once. The follower that has yet to fetch, when
    /// another has, is most likely the former leader behind that link.
    fn silence_limit(&self, follower: &TrackedFollower, limits: LagLimits) -> Duration {
        let is_after_handover = self.partition.cause == PartitionChangeCause::NoFollowerResponds;
        if is_after_handover && follower.progress.is_none() && self.has_had_followers() {
            limits.when_silent_after_handover
        } else {
            limits.when_silent
        }
    }

    /// How far even the fastest of the other in-sync followers has recently lagged. That much of `follower`'s lag is
    /// due to the load on the cluster, and removing the follower would not spare any write from it.
    fn recent_lag_of_others(&self, follower: &TrackedFollower, context: &ReviewContext<'_>) -> Duration {
        let others = self.maximal_isr().filter(|other| other.id != follower.id);
        let lags = others.map(|other| context.recent_lags.get(&other.id).copied().unwrap_or_default());
        lags.min().unwrap_or_default()
    }

    /// Whether the fault is probably this leader's: data is waiting, enough followers are active to do without the
    /// leader, and it hears from none of them.
    fn are_all_followers_silent(&self, leader_ends: LogEnds, context: &ReviewContext<'_>) -> bool {
        let active = || self.followers.iter().filter(|follower| (context.is_active)(follower.id));
        // With min.insync.replicas=1, a leader that has seen no follower in this epoch keeps its leadership. Perhaps no
        // broker can reach any other, and then each successor would hand it on in turn, forever.
        let could_transfer_help = self.partition.min_isr > 1 || self.has_had_followers();
        let silence_limit = context.session_timeout.min(context.limits.when_silent) / 2;
        could_transfer_help
            && self.followers_behind(leader_ends).next().is_some()
            && active().count() >= self.preferred_min_isr()
            && active().all(|follower| context.silence(follower) > silence_limit)
    }

    /// How long a leader that hears no follower waits before handing over. It is longer than a session timeout, so that
    /// followers which are simply dead are fenced first.
    fn silent_followers_timeout(&self, context: &ReviewContext<'_>) -> Duration {
        let LagLimits { when_silent, when_slow, .. } = context.limits;
        if self.has_had_followers() { when_slow.min(when_silent * 3 / 2) } else { when_slow }
    }

    /// Whether any follower has fetched in this epoch.
    fn has_had_followers(&self) -> bool {
        self.followers.iter().any(|follower| follower.progress.is_some())
    }

    /// Whether every electable replica has flushed all that may have been committed.
    fn is_flushed_everywhere(&self, leader_ends: LogEnds, high_watermark: Offset) -> bool {
        let has_flushed = |log_ends: LogEnds| log_ends.flushed_end >= high_watermark.max(self.epoch_start_offset);
        !self.partition.is_under_min_isr()
            && has_flushed(leader_ends)
            && self
                .maximal_isr()
                .all(|follower| follower.progress.is_some_and(|progress| has_flushed(progress.log_ends)))
    }

    /// The followers in the maximal ISR whose countable end is short of the leader's log end.
    fn followers_behind(&self, leader_ends: LogEnds) -> impl Iterator<Item = &TrackedFollower> {
        self.maximal_isr().filter(move |follower| follower.countable_end(self.directives) != Some(leader_ends.end))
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

    /// The time since the follower last sent a request on this partition's connection, which may be stuck while its
    /// others work. Until the follower has fetched in this epoch, any of its connections counts.
    fn silence(&self, follower: &TrackedFollower) -> Duration {
        let (first, last) = match follower.progress {
            Some(progress) => (progress.fetcher, progress.fetcher),
            None => (FetcherId::InSync(0), FetcherId::CatchUp),
        };
        let connections = self.follower_last_seen.range((follower.id, first)..=(follower.id, last));
        let last_seen = connections.map(|(_, &seen)| seen).max().unwrap_or(follower.caught_up_at);
        self.clock.observed_time_since(last_seen)
    }

    /// How long the follower has been both behind and silent.
    fn stalled_for(&self, follower: &TrackedFollower) -> Duration {
        self.lag(follower).min(self.silence(follower))
    }
}
