//! One group: its offsets, and its members under one protocol or the other.

mod migration;
mod offsets;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use floodmark_config::GroupConfig;
use floodmark_metadata::MetadataImage;
use floodmark_wire::{ApiError, Cursor, ErrorCode, Malformed, ProducerId};
use tokio::time::Instant;

use crate::classic::{ClassicGroup, JoinResponder, SyncResponder};
use crate::consumer::ConsumerGroup;
use crate::offsets::GroupOffsetStore;
use crate::records::GroupRecordKind;
use crate::runtime::{CoordinatorRecord, EXPIRY_RETRY_BACKOFF, StepContext};
use crate::timer_map::TimerMapItem;
use crate::{
    ConsumerHeartbeat, ConsumerHeartbeatResult, GroupDescription, GroupListing, JoinGroupParams, MemberIdentity,
    SyncGroupParams,
};

/// The group is classic unless `consumer` exists, and then `classic` is blank.
pub(crate) struct Group {
    id: Arc<str>,
    config: GroupConfig,
    classic: ClassicGroup,
    consumer: ConsumerGroup,
    offsets: GroupOffsetStore,
    /// Whether its last offsets were deleted one by one, which leaves it standing until the next sweep.
    outlives_offsets: bool,
}

impl TimerMapItem for Group {
    fn next_deadline(&self) -> Option<Instant> {
        self.classic.next_deadline().or_else(|| self.consumer.next_deadline())
    }

    /// In mid-replay, members may be known before their group is.
    fn is_vacant(&self) -> bool {
        !self.exists() && self.consumer.is_empty()
    }
}

impl Group {
    pub fn new(id: Arc<str>, config: GroupConfig) -> Self {
        let (classic, consumer) =
            (ClassicGroup::new(id.clone(), config), ConsumerGroup::new(id.clone(), config.consumers));
        Self { id, config, classic, consumer, offsets: GroupOffsetStore::default(), outlives_offsets: false }
    }

    pub fn exists(&self) -> bool {
        !self.classic.is_vacant() || self.consumer.exists() || !self.offsets.is_empty() || self.outlives_offsets
    }

    /// What its members count for against `max.members.per.partition`.
    pub fn member_slots(&self) -> usize {
        self.classic.member_slots() + self.consumer.member_slots()
    }

    /// Those that one member, or the one that it replaces, already has.
    pub fn member_slots_of(&self, member: &MemberIdentity) -> usize {
        self.classic.member_slots_of(member) + self.consumer.member_slots_of(member)
    }

    pub fn listing(&self) -> GroupListing {
        if self.consumer.exists() { self.consumer.listing() } else { self.classic.listing() }
    }

    pub fn describe(&self) -> Option<GroupDescription> {
        self.exists().then(|| if self.consumer.exists() { self.consumer.describe() } else { self.classic.describe() })
    }

    /// `unique` is never the same twice.
    pub fn join(&mut self, join: JoinGroupParams, unique: &str, reply: JoinResponder, step: &mut StepContext<'_>) {
        if !self.consumer.is_empty() {
            return drop(reply.send(
                self.change_consumer_group(step, |group, step| group.consumer.classic_join(join, unique, step)),
            ));
        }
        match self.drop_consumer_protocol(step) {
            Ok(()) => self.classic.join(join, unique, reply, step),
            Err(error) => drop(reply.send(Err(error.into()))),
        }
    }

    pub fn sync_group(&mut self, sync: SyncGroupParams, reply: SyncResponder, step: &mut StepContext<'_>) {
        if self.consumer.exists() {
            drop(reply.send(self.consumer.classic_sync(sync, step)))
        } else {
            self.classic.sync_group(sync, reply, step)
        }
    }

    pub fn heartbeat(
        &mut self,
        identity: &MemberIdentity,
        generation: i32,
        step: &StepContext<'_>,
    ) -> Result<(), ErrorCode> {
        match self.consumer.exists() {
            true => self.consumer.classic_heartbeat(identity, generation, step),
            false => self.classic.heartbeat(identity, generation, step.now),
        }
    }

    pub fn leave(
        &mut self,
        leavers: &[MemberIdentity],
        step: &mut StepContext<'_>,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        match self.consumer.exists() {
            true => {
                self.change_consumer_group(step, |group, step| Ok(group.consumer.classic_leave(leavers, step.image)))
            }
            false => Ok(self.classic.leave(leavers, step)),
        }
    }

    pub fn consumer_heartbeat(
        &mut self,
        beat: ConsumerHeartbeat,
        step: &mut StepContext<'_>,
    ) -> Result<ConsumerHeartbeatResult, ApiError> {
        self.change_consumer_group(step, |group, step| {
            if !group.consumer.exists() {
                group.switch_to_consumer_protocol(&beat, step)?;
            }
            group.consumer.heartbeat(beat, step)
        })
    }

    pub fn delete(&mut self, step: &mut StepContext<'_>) -> Result<(), ErrorCode> {
        match (self.exists(), self.is_empty()) {
            (false, _) => return Err(ErrorCode::GroupIdNotFound),
            (true, false) => return Err(ErrorCode::NonEmptyGroup),
            (true, true) => self.offsets.remove_where(&self.id, |_, _| true, step)?,
        }
        self.drop_consumer_protocol(step)?;
        step.journal.append(&mut self.classic.tombstone().into_iter())?;
        *self = Self::new(self.id.clone(), self.config);
        Ok(())
    }

    /// `key` is what follows the group's name.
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

    pub fn expire(&mut self, step: &mut StepContext<'_>) {
        if !self.consumer.exists() {
            return self.classic.expire(step);
        }
        let removed: Result<(), ErrorCode> = self.change_consumer_group(step, |group, step| {
            group.consumer.expire(step);
            Ok(())
        });
        // Nobody can have been heard while the journal takes nothing. A timeout may be zero, and must not fall due again now.
        if removed.is_err() {
            self.consumer.renew_sessions(step.now + EXPIRY_RETRY_BACKOFF, step.image);
        }
    }

    fn is_empty(&self) -> bool {
        self.classic.is_empty() && self.consumer.is_empty()
    }

    /// Lets `work` change the consumer group. All that it does is written and kept, or else undone.
    fn change_consumer_group<T, E: From<ErrorCode>>(
        &mut self,
        step: &mut StepContext<'_>,
        work: impl FnOnce(&mut Self, &StepContext<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let done = work(self, step).inspect_err(|_| self.consumer.roll_back())?;
        self.write_consumer_changes(self.classic.tombstone().filter(|_| self.consumer.exists()), step)?;
        if self.consumer.exists() {
            self.classic.reset();
            self.downgrade_if_all_classic(step);
        }
        Ok(done)
    }

    /// In one batch with the classic group's record, if there is one, so that a group never has both protocols.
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
