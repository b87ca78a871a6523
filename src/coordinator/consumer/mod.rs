//! The members of a group under the consumer protocol (KIP-848), where the coordinator computes the assignment.
//!
//! A change of members or topics bumps the group epoch, and the next heartbeat computes a target assignment for every
//! member. Each member then moves towards its target at its own pace: it revokes the partitions that it is to lose,
//! takes the new epoch, and gets each new partition once the previous owner has released it. Nobody waits for the whole
//! group.
//!
//! Changes are made in memory first, with an undo log. The caller writes [`ConsumerGroup::pending_records`], and then
//! keeps the changes or rolls them back.

mod assignors;
mod classic_members;
mod heartbeat;
mod member;
mod records;
mod subscriptions;

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{Assignor, ConsumerProtocolConfig, MemberTimers};
use floodmark_metadata::{MetadataImage, OverridesOwner};
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use tokio::time::Instant;

use member::{ConsumerMember, ConsumerMemberState};
use subscriptions::SubscriptionCache;
pub use subscriptions::compile_pattern;

use crate::embedded_protocol::PROTOCOL_TYPE;
use crate::rebalances::RebalanceNote;
use crate::runtime::StepContext;
use crate::{GroupDescription, GroupListing, MemberIdentity, OffsetRequester, Rebalance, RebalanceReason};

/// The most bytes of tombstones that expiring members may write in one batch. It is enough for the three tombstones of
/// one member, however long its id and the group's are.
const MAX_REMOVAL_BYTES: usize = 256 << 10;
const RECORD_OVERHEAD_BYTES: usize = 20;

/// A group's membership under the consumer protocol.
pub(crate) struct ConsumerGroup {
    id: Arc<str>,
    config: ConsumerProtocolConfig,
    /// `None` unless the group uses this protocol.
    epochs: Option<GroupEpochs>,
    members: BTreeMap<String, ConsumerMember>,
    /// The member slots that all the members use together.
    member_slots: usize,
    /// How many members hold each partition. The count is one, except in the middle of a rollback.
    holder_counts: BTreeMap<PartitionId, usize>,
    subscriptions: SubscriptionCache,
    /// The value of `epochs` that was last written, for a rollback.
    written_epochs: Option<GroupEpochs>,
    /// The last written state of each member that has changed since. `None` means that the member did not exist.
    undo_log: BTreeMap<String, Option<ConsumerMember>>,
    /// Why the group epoch has been bumped since the last write.
    unwritten_rebalance: Option<Box<Rebalance>>,
    rebalance_notes: Vec<RebalanceNote>,
}

/// The group epoch and the target assignment epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct GroupEpochs {
    group: i32,
    /// The fingerprint of the subscribed topics when `group` was last bumped.
    topics_fingerprint: i64,
    /// The group epoch that the target assignment was computed for.
    assignment: i32,
}

impl GroupEpochs {
    const INITIAL: Self = Self { group: 1, topics_fingerprint: 0, assignment: 1 };
}

impl ConsumerGroup {
    pub fn new(id: Arc<str>, config: ConsumerProtocolConfig) -> Self {
        Self {
            id,
            config,
            epochs: None,
            members: BTreeMap::new(),
            member_slots: 0,
            holder_counts: BTreeMap::new(),
            subscriptions: SubscriptionCache::new(config.filters_topics_by_acl),
            written_epochs: None,
            undo_log: BTreeMap::new(),
            unwritten_rebalance: None,
            rebalance_notes: Vec::new(),
        }
    }

    pub fn exists(&self) -> bool {
        self.epochs.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn member_slots(&self) -> usize {
        self.member_slots
    }

    pub fn member_slots_of(&self, MemberIdentity { member_id, instance_id }: &MemberIdentity) -> usize {
        let predecessor = instance_id.as_ref().and_then(|instance| self.static_member_id(instance));
        self.members.get(predecessor.as_ref().unwrap_or(member_id)).map_or(0, ConsumerMember::member_slots)
    }

    pub fn create(&mut self) {
        self.epochs = Some(GroupEpochs::INITIAL);
    }

    /// Removes all members and ends the group's use of this protocol. Like any change, this can be rolled back.
    pub fn reset(&mut self) {
        for id in Vec::from_iter(self.members.keys().cloned()) {
            self.set_member(&id, None);
        }
        self.epochs = None;
    }

    /// Forgets the undo log, once the changes have been written.
    pub fn keep_changes(&mut self) {
        self.undo_log.clear();
        self.written_epochs = self.epochs;
        self.rebalance_notes.extend(self.unwritten_rebalance.take().map(RebalanceNote::Began));
    }

    pub fn take_rebalance_notes(&mut self) -> Vec<RebalanceNote> {
        std::mem::take(&mut self.rebalance_notes)
    }

    /// Undoes every change since the last [`Self::keep_changes`].
    pub fn roll_back(&mut self) {
        for (id, member) in std::mem::take(&mut self.undo_log) {
            self.replace_member(&id, member);
        }
        self.epochs = self.written_epochs;
        self.unwritten_rebalance = None;
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &MetadataImage) {
        let session_timeout = self.timers(image).session_timeout;
        for member in self.members.values_mut() {
            member.restart_timers(now, session_timeout);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.members.values().filter_map(ConsumerMember::deadline).min()
    }

    /// Removes the members whose session or rebalance deadline has passed.
    pub fn expire(&mut self, step: &StepContext<'_>) {
        let has_expired = |member: &ConsumerMember| member.deadline().is_some_and(|deadline| deadline <= step.now);
        let mut bytes = 0;
        // Members whose tombstones do not fit in this batch are still due afterwards, and get a batch of their own.
        let fits = |id: &&String| {
            bytes += 3 * (self.id.len() + id.len() + RECORD_OVERHEAD_BYTES);
            bytes <= MAX_REMOVAL_BYTES
        };
        let expired = self.members.iter().filter(|(_, member)| has_expired(member)).map(|(id, _)| id);
        let expired = Vec::from_iter(expired.take_while(fits).cloned());
        let reason = |member: &ConsumerMember| match member.session_deadline {
            Some(deadline) if deadline <= step.now => RebalanceReason::SessionTimeout,
            _ => RebalanceReason::RebalanceTimeout,
        };
        self.remove_members(&expired, reason, None, step);
    }

    /// Has every member revoke all its partitions before it gets its target. A new epoch alone would move nothing, and
    /// the members would not notice it.
    pub fn force_rebalance(&mut self, step: &StepContext<'_>) {
        for member in self.members.values_mut() {
            member.must_revoke_all = true;
        }
        self.maybe_bump_group_epoch(Some(Rebalance::new(RebalanceReason::Forced, step.wall_clock_ms)), step);
    }

    /// Checks that `requester` may commit offsets for `partitions`. A member may use an earlier epoch of its own for
    /// partitions that it has held ever since that epoch (KIP-1251).
    pub fn validate_offset_commit(
        &self,
        requester: &OffsetRequester,
        mut partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), ErrorCode> {
        if requester.epoch < 0 && self.is_empty() {
            return Ok(());
        }
        let member = self.members.get(&requester.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?;
        if !requester.supports_member_epochs && !member.is_classic() {
            return Err(ErrorCode::UnsupportedVersion);
        }
        let has_held =
            |partition| member.assignment_epochs.get(&partition).is_some_and(|&since| since <= requester.epoch);
        if requester.epoch < member.current.epoch && !member.is_classic() && partitions.all(has_held) {
            return Ok(());
        }
        member.check_epoch(requester.epoch)
    }

    pub fn validate_offset_fetch(&self, requester: &OffsetRequester) -> Result<(), ErrorCode> {
        self.members.get(&requester.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?.check_epoch(requester.epoch)
    }

    pub fn listing(&self) -> GroupListing {
        let GroupEpochs { group, assignment, .. } = self.epochs();
        let is_reconciled = |member: &ConsumerMember| {
            member.current.state == ConsumerMemberState::Stable && member.current.epoch == assignment
        };
        let state = if self.is_empty() {
            "Empty"
        } else if group > assignment {
            "Assigning"
        } else if self.members.values().all(is_reconciled) {
            "Stable"
        } else {
            "Reconciling"
        };
        GroupListing { id: self.id.to_string(), is_classic: false, protocol_type: PROTOCOL_TYPE.to_owned(), state }
    }

    pub fn describe(&self) -> GroupDescription {
        let GroupEpochs { group, assignment, .. } = self.epochs();
        let assignor = self.preferred_assignor();
        let members = self.members.iter().map(|(id, member)| member.describe(id)).collect();
        GroupDescription::Consumer {
            listing: self.listing(),
            epoch: group,
            assignment_epoch: assignment,
            assignor,
            members,
        }
    }

    fn epochs(&self) -> GroupEpochs {
        self.epochs.unwrap_or_default()
    }

    /// The session timeout and heartbeat interval, with this group's overrides applied.
    fn timers(&self, image: &MetadataImage) -> MemberTimers {
        self.config.timers(image.overrides(&OverridesOwner::Group(self.id.clone())))
    }

    /// The assignor that most members have asked for. A tie goes to the configured default.
    fn preferred_assignor(&self) -> Assignor {
        let votes =
            |assignor| self.members.values().filter(|member| member.metadata.assignor == Some(assignor)).count();
        let default = self.config.default_assignor;
        [Assignor::Uniform, Assignor::Range]
            .into_iter()
            .max_by_key(|&assignor| (votes(assignor), assignor == default))
            .unwrap_or(default)
    }

    /// Finds a member by its id. If an instance id is given, it must belong to that member.
    fn find_member(
        &self,
        MemberIdentity { member_id, instance_id }: &MemberIdentity,
    ) -> Result<&ConsumerMember, ApiError> {
        let unknown =
            |name| ApiError::new(ErrorCode::UnknownMemberId, format!("Group {} has no member {name}.", self.id));
        if let Some(instance) = instance_id
            && self.static_member_id(instance).ok_or_else(|| unknown(instance))? != *member_id
        {
            let problem = format!("The instance id {instance} belongs to another member than {member_id}.");
            return Err(ApiError::new(ErrorCode::FencedInstanceId, problem));
        }
        self.members.get(member_id).ok_or_else(|| unknown(member_id))
    }

    fn static_member_id(&self, instance: &str) -> Option<String> {
        let mut members = self.members.iter();
        members.find(|(_, member)| member.metadata.instance_id.as_deref() == Some(instance)).map(|(id, _)| id.clone())
    }

    fn remove_members(
        &mut self,
        ids: &[String],
        reason: impl Fn(&ConsumerMember) -> RebalanceReason,
        client_reason: Option<&str>,
        step: &StepContext<'_>,
    ) {
        let mut departures = Vec::new();
        for id in ids {
            departures.extend(self.members.get(id).map(|member| (member.metadata.at_fault(id), reason(member))));
            self.set_member(id, None);
        }
        if let Some(rebalance) = Rebalance::after_departures(&departures, step.wall_clock_ms) {
            self.maybe_bump_group_epoch(Some(rebalance.with_client_reason(client_reason)), step);
        }
        // An empty group gets no heartbeat that would update the assignment epoch.
        if self.is_empty() {
            self.update_target_assignment(step.image);
        }
    }

    /// Adds, replaces or (with `None`) removes a member, and records that in the undo log.
    fn set_member(&mut self, id: &str, member: Option<ConsumerMember>) {
        let old = self.replace_member(id, member);
        self.undo_log.entry(id.to_owned()).or_insert(old);
    }

    /// Like [`Self::set_member`], without the undo log. It keeps the derived state in step, and returns the old member.
    fn replace_member(&mut self, id: &str, member: Option<ConsumerMember>) -> Option<ConsumerMember> {
        let old = self.members.remove(id);
        if old.as_ref().map(|old| &old.current) != member.as_ref().map(|new| &new.current) {
            for partition in old.iter().flat_map(ConsumerMember::held_partitions) {
                if let Some(count) = self.holder_counts.get_mut(&partition) {
                    *count -= 1;
                    if *count == 0 {
                        self.holder_counts.remove(&partition);
                    }
                }
            }
            for partition in member.iter().flat_map(ConsumerMember::held_partitions) {
                *self.holder_counts.entry(partition).or_default() += 1;
            }
        }
        if old.as_ref().map(|old| &old.metadata) != member.as_ref().map(|new| &new.metadata) {
            self.subscriptions.invalidate();
            self.member_slots = self.member_slots + member.as_ref().map_or(0, ConsumerMember::member_slots)
                - old.as_ref().map_or(0, ConsumerMember::member_slots);
        }
        if let Some(member) = member {
            self.members.insert(id.to_owned(), member);
        }
        old
    }
}
