//! The members of a group under the consumer protocol (KIP-848), where the coordinator assigns.
//!
//! A change of members or topics raises the group's epoch, and the next heartbeat works out a target for every member.
//! Each then moves towards its own at its own pace: it first gives up what it is to lose, then takes the new epoch, and
//! gets each new partition once its last owner has let go. Nobody waits for the whole group.
//!
//! Changes are made in memory and remembered, so that the caller can write them and then keep them or roll them back.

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
use crate::runtime::StepContext;
use crate::{GroupDescription, GroupListing, MemberIdentity, OffsetRequester};

/// Room for the three tombstones of a member, however long its id and the group's are.
const MAX_REMOVAL_BYTES: usize = 256 << 10;
const RECORD_OVERHEAD_BYTES: usize = 20;

pub(crate) struct ConsumerGroup {
    id: Arc<str>,
    config: ConsumerProtocolConfig,
    /// `None` unless the group is of this protocol.
    epochs: Option<GroupEpochs>,
    members: BTreeMap<String, ConsumerMember>,
    /// What they all count for.
    member_slots: usize,
    /// How many members hold each partition, which is one except while a change is rolled back.
    holder_counts: BTreeMap<PartitionId, usize>,
    subscriptions: SubscriptionCache,
    written_epochs: Option<GroupEpochs>,
    /// Each member that has been touched since the last changes were kept, as it was.
    undo_log: BTreeMap<String, Option<ConsumerMember>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct GroupEpochs {
    group: i32,
    /// Of the subscribed topics when `group` was last raised.
    topics_fingerprint: i64,
    /// The group epoch that the targets are for.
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

    pub fn reset(&mut self) {
        Vec::from_iter(self.members.keys().cloned()).iter().for_each(|id| self.set_member(id, None));
        self.epochs = None;
    }

    pub fn keep_changes(&mut self) {
        self.undo_log.clear();
        self.written_epochs = self.epochs;
    }

    pub fn roll_back(&mut self) {
        std::mem::take(&mut self.undo_log).into_iter().for_each(|(id, member)| drop(self.replace_member(&id, member)));
        self.epochs = self.written_epochs;
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &MetadataImage) {
        let session_timeout = self.timers(image).session_timeout;
        self.members.values_mut().for_each(|member| member.restart_timers(now, session_timeout));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.members.values().filter_map(ConsumerMember::deadline).min()
    }

    pub fn expire(&mut self, step: &StepContext<'_>) {
        let is_late = |member: &ConsumerMember| member.deadline().is_some_and(|deadline| deadline <= step.now);
        let mut bytes = 0;
        // The rest are still due afterwards, and get a batch of their own.
        let fits = |id: &&String| {
            bytes += 3 * (self.id.len() + id.len() + RECORD_OVERHEAD_BYTES);
            bytes <= MAX_REMOVAL_BYTES
        };
        let late = self.members.iter().filter(|(_, member)| is_late(member)).map(|(id, _)| id);
        let late = Vec::from_iter(late.take_while(fits).cloned());
        self.remove_members(&late, step.image);
    }

    /// A member may still commit in an earlier epoch of its own for what it has held ever since (KIP-1251).
    pub fn validate_offset_commit(
        &self,
        claim: &OffsetRequester,
        mut partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), ErrorCode> {
        if claim.epoch < 0 && self.is_empty() {
            return Ok(());
        }
        let member = self.members.get(&claim.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?;
        if !claim.supports_member_epochs && !member.is_classic() {
            return Err(ErrorCode::UnsupportedVersion);
        }
        let has_held = |partition| member.assignment_epochs.get(&partition).is_some_and(|&since| since <= claim.epoch);
        if claim.epoch < member.current.epoch && !member.is_classic() && partitions.all(has_held) {
            return Ok(());
        }
        member.check_epoch(claim.epoch)
    }

    pub fn validate_offset_fetch(&self, claim: &OffsetRequester) -> Result<(), ErrorCode> {
        self.members.get(&claim.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?.check_epoch(claim.epoch)
    }

    pub fn listing(&self) -> GroupListing {
        let GroupEpochs { group, assignment, .. } = self.epochs();
        let has_arrived = |member: &ConsumerMember| {
            member.current.state == ConsumerMemberState::Stable && member.current.epoch == assignment
        };
        let state = match () {
            () if self.is_empty() => "Empty",
            () if group > assignment => "Assigning",
            () if self.members.values().all(has_arrived) => "Stable",
            () => "Reconciling",
        };
        GroupListing { id: self.id.to_string(), is_classic: false, protocol_type: PROTOCOL_TYPE.to_owned(), state }
    }

    pub fn describe(&self) -> GroupDescription {
        let (GroupEpochs { group, assignment, .. }, assignor) = (self.epochs(), self.preferred_assignor());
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

    fn timers(&self, image: &MetadataImage) -> MemberTimers {
        self.config.timers(image.overrides(&OverridesOwner::Group(self.id.clone())))
    }

    /// The one that most members have asked for.
    fn preferred_assignor(&self) -> Assignor {
        let votes =
            |assignor| self.members.values().filter(|member| member.metadata.assignor == Some(assignor)).count();
        let default = self.config.default_assignor;
        [Assignor::Uniform, Assignor::Range]
            .into_iter()
            .max_by_key(|&each| (votes(each), each == default))
            .unwrap_or(default)
    }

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

    fn remove_members(&mut self, ids: &[String], image: &MetadataImage) {
        ids.iter().for_each(|id| self.set_member(id, None));
        if !ids.is_empty() {
            self.maybe_bump_group_epoch(true, image);
        }
        if self.is_empty() {
            self.update_target_assignment(image);
        }
    }

    fn set_member(&mut self, id: &str, member: Option<ConsumerMember>) {
        let old = self.replace_member(id, member);
        self.undo_log.entry(id.to_owned()).or_insert(old);
    }

    fn replace_member(&mut self, id: &str, member: Option<ConsumerMember>) -> Option<ConsumerMember> {
        let old = self.members.remove(id);
        if old.as_ref().map(|old| &old.current) != member.as_ref().map(|new| &new.current) {
            for partition in old.iter().flat_map(ConsumerMember::held_partitions) {
                self.holder_counts.entry(partition).and_modify(|count| *count -= 1);
                self.holder_counts.extract_if(partition..=partition, |_, count| *count == 0).for_each(drop);
            }
            member
                .iter()
                .flat_map(ConsumerMember::held_partitions)
                .for_each(|partition| *self.holder_counts.entry(partition).or_default() += 1);
        }
        if old.as_ref().map(|old| &old.metadata) != member.as_ref().map(|new| &new.metadata) {
            self.subscriptions.invalidate();
            self.member_slots = self.member_slots + member.as_ref().map_or(0, ConsumerMember::member_slots)
                - old.as_ref().map_or(0, ConsumerMember::member_slots);
        }
        self.members.extend(member.map(|member| (id.to_owned(), member)));
        old
    }
}
