//! One group: its offsets, and its members under one of the protocols.

mod membership;
mod migration;
mod offsets;
mod share;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, ProducerId};
use tokio::time::Instant;

use membership::Membership;

use crate::classic::{JoinResponder, SyncResponder, respond};
use crate::offsets::GroupOffsetStore;
use crate::records::GroupRecordKind;
use crate::runtime::{EXPIRY_RETRY_BACKOFF, StepContext};
use crate::timer_map::TimerMapItem;
use crate::{
    ConsumerHeartbeat, ConsumerHeartbeatResult, GroupDescription, GroupKind, GroupListing, JoinGroupParams,
    MemberIdentity, Rebalance, RebalanceHistory, RebalanceReason, StreamsHeartbeat, StreamsHeartbeatResult,
    SyncGroupParams,
};

/// A group, which passes each request to the protocol that it uses.
pub(crate) struct Group {
    id: Arc<str>,
    config: Arc<GroupConfig>,
    membership: Membership,
    offsets: GroupOffsetStore,
    rebalances: RebalanceHistory,
    /// Set by OffsetDelete. A group whose last offsets were deleted that way still exists until the next expiry check.
    outlives_offsets: bool,
}

impl TimerMapItem for Group {
    fn next_deadline(&self) -> Option<Instant> {
        self.membership.next_deadline()
    }

    fn is_vacant(&self) -> bool {
        !self.exists()
    }
}

impl Group {
    pub fn new(id: Arc<str>, config: Arc<GroupConfig>) -> Self {
        Self {
            membership: Membership::new(GroupKind::Classic, &id, &config),
            id,
            config,
            offsets: GroupOffsetStore::default(),
            rebalances: RebalanceHistory::default(),
            outlives_offsets: false,
        }
    }

    pub fn exists(&self) -> bool {
        !self.membership.is_vacant() || !self.offsets.is_empty() || self.outlives_offsets
    }

    /// The slots that the group takes out of `max.members.per.partition`.
    pub fn member_slots(&self) -> usize {
        self.membership.member_slots()
    }

    /// The slots that `member`, or the static member that it replaces, already takes.
    pub fn member_slots_of(&self, member: &MemberIdentity) -> usize {
        self.membership.member_slots_of(member)
    }

    pub fn listing(&self) -> GroupListing {
        self.membership.listing()
    }

    pub fn describe(&mut self, image: &MetadataImage) -> Option<GroupDescription> {
        self.exists().then(|| self.membership.describe(image))
    }

    pub fn rebalances(&self) -> &RebalanceHistory {
        &self.rebalances
    }

    /// Logs and remembers the rebalances that the last operation has begun.
    pub fn record_rebalances(&mut self) {
        for note in self.membership.take_rebalance_notes() {
            self.rebalances.add(&self.id, note);
        }
    }

    /// Handles JoinGroup. The response goes to `responder`. `unique_suffix` completes a new member id, and must never
    /// repeat.
    pub fn join(
        &mut self,
        join: JoinGroupParams,
        unique_suffix: &str,
        responder: JoinResponder,
        step: &mut StepContext<'_>,
    ) {
        let is_convertible = matches!(self.membership.kind(), GroupKind::Consumer | GroupKind::Streams);
        let becomes_classic = is_convertible && self.membership.is_empty();
        if becomes_classic && let Err(error) = self.delete_membership(step) {
            respond(responder, Err(error.into()));
            return;
        }
        match &mut self.membership {
            Membership::Classic(group) => group.join(join, unique_suffix, responder, step),
            Membership::Consumer(group) => {
                let outcome = group.classic_join(join, unique_suffix, step);
                respond(responder, self.finish_change(outcome, step));
            }
            Membership::Streams(_) | Membership::Share(_) => {
                respond(responder, Err(ErrorCode::InconsistentGroupProtocol.into()))
            }
        }
    }

    pub fn sync_group(&mut self, params: SyncGroupParams, responder: SyncResponder, step: &mut StepContext<'_>) {
        match &mut self.membership {
            Membership::Classic(group) => group.sync_group(params, responder, step),
            Membership::Consumer(group) => respond(responder, group.classic_sync(params, step)),
            Membership::Streams(_) | Membership::Share(_) => respond(responder, Err(ErrorCode::UnknownMemberId)),
        }
    }

    pub fn heartbeat(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        step: &StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        match &mut self.membership {
            Membership::Classic(group) => group.heartbeat(identity, generation, step.now),
            Membership::Consumer(group) => group.classic_heartbeat(identity, generation, step),
            Membership::Streams(_) | Membership::Share(_) => Err(ErrorCode::UnknownMemberId),
        }
    }

    pub fn leave(
        &mut self,
        leaving_members: &[MemberIdentity],
        reason: Option<&str>,
        step: &mut StepContext<'_>,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        match &mut self.membership {
            Membership::Classic(group) => Ok(group.leave(leaving_members, reason, step)),
            Membership::Consumer(group) => {
                let results = group.classic_leave(leaving_members, reason, step);
                self.finish_change(Ok(results), step)
            }
            Membership::Streams(_) | Membership::Share(_) => {
                Ok(vec![Err(ErrorCode::UnknownMemberId); leaving_members.len()])
            }
        }
    }

    pub fn consumer_heartbeat(
        &mut self,
        request: ConsumerHeartbeat,
        step: &mut StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        let Membership::Consumer(group) = &mut self.membership else { return self.start_consumer_group(request, step) };
        let outcome = group.heartbeat(request, step);
        self.finish_change(outcome, step)
    }

    pub fn streams_heartbeat(
        &mut self,
        request: StreamsHeartbeat,
        step: &mut StepContext<'_>,
    ) -> Result<StreamsHeartbeatResult, ApiError> {
        let Membership::Streams(group) = &mut self.membership else { return self.start_streams_group(request, step) };
        let outcome = group.heartbeat(request, step);
        self.finish_change(outcome, step)
    }

    /// Returns false if the group has no members.
    pub fn force_rebalance(&mut self, step: &mut StepContext<'_>) -> Result<bool, ErrorCode> {
        if self.membership.is_empty() {
            return Ok(false);
        }
        match &mut self.membership {
            Membership::Classic(group) => {
                group.begin_rebalance(Rebalance::new(RebalanceReason::Forced, step.wall_clock_ms), step.now);
            }
            Membership::Consumer(group) => group.force_rebalance(step),
            Membership::Streams(group) => group.force_rebalance(step),
            Membership::Share(group) => group.force_rebalance(step),
        }
        self.finish_change(Ok(true), step)
    }

    /// Deletes the group's offsets and records. The group must have no members.
    pub fn delete(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        if !self.exists() {
            return Err(ErrorCode::GroupIdNotFound);
        }
        if !self.membership.is_empty() {
            return Err(ErrorCode::NonEmptyGroup);
        }
        self.offsets.remove_where(&self.id, |_, _| true, step)?;
        if let Membership::Share(group) = &mut self.membership {
            group.states.remove_topics(|_| true, step.journal)?;
        }
        self.delete_membership(step)?;
        *self = Self::new(self.id.clone(), self.config.clone());
        Ok(())
    }

    /// Applies one of this group's records. `key` is the rest of the record's key, after the group id.
    pub fn replay(
        &mut self,
        kind: GroupRecordKind,
        key: Cursor<'_>,
        value: Option<&[u8]>,
        transaction: Option<ProducerId>,
    ) -> Result<(), Malformed> {
        let Some(group_kind) = kind.group_kind() else { return self.offsets.replay(key, value, transaction) };
        // The latest value decides the group's kind. A tombstone of another kind belongs to a membership that has
        // already been replaced.
        if group_kind != self.membership.kind() {
            if value.is_none() {
                return Ok(());
            }
            self.membership = Membership::new(group_kind, &self.id, &self.config);
        }
        self.membership.replay(kind, key, value)?;
        if group_kind != GroupKind::Classic && self.membership.is_vacant() {
            self.membership = Membership::new(GroupKind::Classic, &self.id, &self.config);
        }
        Ok(())
    }

    /// Starts the members' sessions, once all the records have been replayed.
    pub fn on_loaded(&mut self, step: &StepContext<'_>) {
        self.membership.renew_sessions(step.now, step.image);
        if let Membership::Streams(group) = &mut self.membership {
            group.restart_endpoint_epoch(step.coordinator_epoch);
        }
    }

    /// Handles the timeouts that are due.
    pub fn expire(&mut self, step: &mut StepContext<'_>) {
        match &mut self.membership {
            Membership::Classic(group) => group.expire(step),
            Membership::Consumer(group) => group.expire(step),
            Membership::Streams(group) => group.expire(step),
            Membership::Share(group) => group.expire(step),
        }
        // While the journal refuses writes, heartbeats may be failing too, so every session starts again. The backoff
        // is added because a timeout may be zero, and would otherwise be due again at once.
        if self.finish_change(Ok::<(), ErrorCode>(()), step).is_err() {
            self.membership.renew_sessions(step.now + EXPIRY_RETRY_BACKOFF, step.image);
        }
    }

    /// Ends an operation that has changed the membership in memory. Its changes are either all written or all rolled
    /// back. A classic group writes its record itself.
    fn finish_change<T, E: From<ErrorCode>>(
        &mut self,
        outcome: Result<T, E>,
        step: &mut StepContext<'_>,
    ) -> Result<T, E> {
        let value = match &mut self.membership {
            Membership::Classic(_) => outcome,
            Membership::Consumer(group) => group.reconciler.write_or_roll_back(outcome, None, step.journal),
            Membership::Streams(group) => group.reconciler.write_or_roll_back(outcome, None, step.journal),
            Membership::Share(group) => group.reconciler.write_or_roll_back(outcome, None, step.journal),
        }?;
        self.downgrade_if_all_classic(step);
        Ok(value)
    }
}
