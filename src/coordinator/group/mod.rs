//! One group: its offsets, and its members under either the classic or the consumer protocol.

mod migration;
mod offsets;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, ProducerId};
use tokio::time::Instant;

use crate::classic::{ClassicGroup, JoinResponder, SyncResponder, respond};
use crate::consumer::ConsumerGroup;
use crate::offsets::GroupOffsetStore;
use crate::records::GroupRecordKind;
use crate::runtime::{CoordinatorRecord, EXPIRY_RETRY_BACKOFF, StepContext};
use crate::timer_map::TimerMapItem;
use crate::{
    ConsumerHeartbeat, ConsumerHeartbeatResult, GroupDescription, GroupListing, JoinGroupParams, MemberIdentity,
    Rebalance, RebalanceHistory, RebalanceReason, SyncGroupParams,
};

/// A group, which passes each request to the protocol that it uses. That is the consumer protocol if `consumer` exists,
/// and `classic` is then vacant. Otherwise it is the classic protocol.
pub(crate) struct Group {
    id: Arc<str>,
    config: GroupConfig,
    classic: ClassicGroup,
    consumer: ConsumerGroup,
    offsets: GroupOffsetStore,
    rebalances: RebalanceHistory,
    /// Set by OffsetDelete. A group whose last offsets were deleted that way still exists until the next expiry check.
    outlives_offsets: bool,
}

impl TimerMapItem for Group {
    fn next_deadline(&self) -> Option<Instant> {
        self.classic.next_deadline().or_else(|| self.consumer.next_deadline())
    }

    /// During a replay a member's records may come before its group's, so a group that has members is never vacant.
    fn is_vacant(&self) -> bool {
        !self.exists() && self.consumer.is_empty()
    }
}

impl Group {
    pub fn new(id: Arc<str>, config: GroupConfig) -> Self {
        let classic = ClassicGroup::new(id.clone(), config);
        let consumer = ConsumerGroup::new(id.clone(), config.consumers);
        Self {
            id,
            config,
            classic,
            consumer,
            offsets: GroupOffsetStore::default(),
            rebalances: RebalanceHistory::default(),
            outlives_offsets: false,
        }
    }

    pub fn exists(&self) -> bool {
        !self.classic.is_vacant() || self.consumer.exists() || !self.offsets.is_empty() || self.outlives_offsets
    }

    /// The slots that the group's members take out of `max.members.per.partition`.
    pub fn member_slots(&self) -> usize {
        self.classic.member_slots() + self.consumer.member_slots()
    }

    /// The slots that `member`, or the static member that it replaces, already takes.
    pub fn member_slots_of(&self, member: &MemberIdentity) -> usize {
        self.classic.member_slots_of(member) + self.consumer.member_slots_of(member)
    }

    pub fn listing(&self) -> GroupListing {
        if self.consumer.exists() { self.consumer.listing() } else { self.classic.listing() }
    }

    pub fn describe(&self) -> Option<GroupDescription> {
        self.exists().then(|| if self.consumer.exists() { self.consumer.describe() } else { self.classic.describe() })
    }

    pub fn rebalances(&self) -> &RebalanceHistory {
        &self.rebalances
    }

    /// Logs and remembers the rebalances that the last operation has begun.
    pub fn record_rebalances(&mut self) {
        let of_consumer_protocol = self.consumer.take_rebalance_notes();
        for note in of_consumer_protocol.into_iter().chain(self.classic.take_rebalance_notes()) {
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
        if !self.consumer.is_empty() {
            let result =
                self.change_consumer_group(step, |group, step| group.consumer.classic_join(join, unique_suffix, step));
            respond(responder, result);
            return;
        }
        match self.drop_consumer_protocol(step) {
            Ok(()) => self.classic.join(join, unique_suffix, responder, step),
            Err(error) => respond(responder, Err(error.into())),
        }
    }

    pub fn sync_group(&mut self, params: SyncGroupParams, responder: SyncResponder, step: &mut StepContext<'_>) {
        if self.consumer.exists() {
            respond(responder, self.consumer.classic_sync(params, step));
        } else {
            self.classic.sync_group(params, responder, step);
        }
    }

    pub fn heartbeat(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        step: &StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        if self.consumer.exists() {
            self.consumer.classic_heartbeat(identity, generation, step)
        } else {
            self.classic.heartbeat(identity, generation, step.now)
        }
    }

    pub fn leave(
        &mut self,
        leaving_members: &[MemberIdentity],
        reason: Option<&str>,
        step: &mut StepContext<'_>,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        if self.consumer.exists() {
            self.change_consumer_group(step, |group, step| {
                Ok(group.consumer.classic_leave(leaving_members, reason, step))
            })
        } else {
            Ok(self.classic.leave(leaving_members, reason, step))
        }
    }

    pub fn consumer_heartbeat(
        &mut self,
        request: ConsumerHeartbeat,
        step: &mut StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        self.change_consumer_group(step, |group, step| {
            if !group.consumer.exists() {
                group.switch_to_consumer_protocol(&request, step)?;
            }
            group.consumer.heartbeat(request, step)
        })
    }

    /// Returns false if the group has no members.
    pub fn force_rebalance(&mut self, step: &mut StepContext<'_>) -> Result<bool, ErrorCode> {
        if !self.consumer.is_empty() {
            return self.change_consumer_group(step, |group, step| {
                group.consumer.force_rebalance(step);
                Ok(true)
            });
        }
        if !self.classic.is_empty() {
            self.classic.begin_rebalance(Rebalance::new(RebalanceReason::Forced, step.wall_clock_ms), step.now);
        }
        Ok(!self.classic.is_empty())
    }

    /// Deletes the group's offsets and records. The group must have no members.
    pub fn delete(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        if !self.exists() {
            return Err(ErrorCode::GroupIdNotFound);
        }
        if !self.is_empty() {
            return Err(ErrorCode::NonEmptyGroup);
        }
        self.offsets.remove_where(&self.id, |_, _| true, step)?;
        self.drop_consumer_protocol(step)?;
        step.journal.append(&mut self.classic.tombstone().into_iter())?;
        *self = Self::new(self.id.clone(), self.config);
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
        match kind {
            GroupRecordKind::OffsetCommit => self.offsets.replay(key, value, transaction),
            GroupRecordKind::ClassicGroup => self.classic.replay(value),
            _ => self.consumer.replay(kind, key, value),
        }
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &MetadataImage) {
        self.classic.renew_sessions(now);
        self.consumer.renew_sessions(now, image);
    }

    /// Handles the timeouts that are due.
    pub fn expire(&mut self, step: &mut StepContext<'_>) {
        if !self.consumer.exists() {
            self.classic.expire(step);
            return;
        }
        let removed: Result<(), ErrorCode> = self.change_consumer_group(step, |group, step| {
            group.consumer.expire(step);
            Ok(())
        });
        // While the journal refuses writes, heartbeats may be failing too, so every session starts again. The backoff
        // is added because a timeout may be zero, and would otherwise be due again at once.
        if removed.is_err() {
            self.consumer.renew_sessions(step.now + EXPIRY_RETRY_BACKOFF, step.image);
        }
    }

    fn is_empty(&self) -> bool {
        self.classic.is_empty() && self.consumer.is_empty()
    }

    /// Runs `work`, which changes the consumer group in memory. Its changes are either all written or all rolled back.
    fn change_consumer_group<T, E: From<ErrorCode>>(
        &mut self,
        step: &mut StepContext<'_>,
        work: impl FnOnce(&mut Self, &StepContext<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let value = match work(self, step) {
            Ok(value) => value,
            Err(error) => {
                self.consumer.roll_back();
                return Err(error);
            }
        };
        // If `work` has upgraded a classic group, its record is deleted in the same batch.
        let classic_tombstone = self.classic.tombstone().filter(|_| self.consumer.exists());
        self.write_consumer_changes(classic_tombstone, step)?;
        if self.consumer.exists() {
            self.classic.reset();
            self.downgrade_if_all_classic(step);
        }
        Ok(value)
    }

    /// Writes the consumer group's changes, or rolls them back if that fails. The `classic` record or tombstone goes in
    /// the same batch, so that the log never shows a group with both protocols.
    fn write_consumer_changes(
        &mut self,
        classic: Option<CoordinatorRecord>,
        step: &mut StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        let written = step.journal.append(&mut self.consumer.pending_records().into_iter().chain(classic));
        if written.is_ok() {
            self.consumer.keep_changes()
        } else {
            self.consumer.roll_back()
        }
        written
    }
}
