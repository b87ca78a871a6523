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
mod stored;
mod subscriptions;

use std::collections::BTreeMap;
use std::sync::Arc;

use floodmark_config::{Assignor, ConsumerProtocolConfig, MemberTimers};
use floodmark_metadata::{Image, Owner};
use floodmark_wire::{ApiError, ErrorCode, PartitionId};
use tokio::time::Instant;

use member::{Member, Stage};
use subscriptions::Subscriptions;
pub use subscriptions::compile_pattern;

use crate::embedded::PROTOCOL_TYPE;
use crate::runtime::Step;
use crate::{Claim, Description, Identity, Listing};

/// Room for the three tombstones of a member, however long its id and the group's are.
const MAX_REMOVAL_BYTES: usize = 256 << 10;
const RECORD_OVERHEAD_BYTES: usize = 20;

pub(crate) struct ConsumerGroup {
    id: Arc<str>,
    config: ConsumerProtocolConfig,
    /// `None` unless the group is of this protocol.
    epochs: Option<Epochs>,
    members: BTreeMap<String, Member>,
    /// What they all count for.
    places: usize,
    /// How many members hold each partition, which is one except while a change is rolled back.
    holders: BTreeMap<PartitionId, usize>,
    subscriptions: Subscriptions,
    kept_epochs: Option<Epochs>,
    /// Each member that has been touched since the last changes were kept, as it was.
    kept_members: BTreeMap<String, Option<Member>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Epochs {
    group: i32,
    /// Of the subscribed topics when `group` was last raised.
    topics_fingerprint: i64,
    /// The group epoch that the targets are for.
    assignment: i32,
}

impl Epochs {
    const FIRST: Self = Self { group: 1, topics_fingerprint: 0, assignment: 1 };
}

impl ConsumerGroup {
    pub fn new(id: Arc<str>, config: ConsumerProtocolConfig) -> Self {
        Self {
            id,
            config,
            epochs: None,
            members: BTreeMap::new(),
            places: 0,
            holders: BTreeMap::new(),
            subscriptions: Subscriptions::new(config.hides_topics),
            kept_epochs: None,
            kept_members: BTreeMap::new(),
        }
    }

    pub fn exists(&self) -> bool {
        self.epochs.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn places(&self) -> usize {
        self.places
    }

    pub fn places_of(&self, Identity { member_id, instance_id }: &Identity) -> usize {
        let predecessor = instance_id.as_ref().and_then(|instance| self.member_id_of(instance));
        self.members.get(predecessor.as_ref().unwrap_or(member_id)).map_or(0, Member::places)
    }

    pub fn create(&mut self) {
        self.epochs = Some(Epochs::FIRST);
    }

    pub fn dissolve(&mut self) {
        Vec::from_iter(self.members.keys().cloned()).iter().for_each(|id| self.put(id, None));
        self.epochs = None;
    }

    pub fn keep_changes(&mut self) {
        self.kept_members.clear();
        self.kept_epochs = self.epochs;
    }

    pub fn roll_back(&mut self) {
        std::mem::take(&mut self.kept_members).into_iter().for_each(|(id, member)| drop(self.replace(&id, member)));
        self.epochs = self.kept_epochs;
    }

    pub fn renew_sessions(&mut self, now: Instant, image: &Image) {
        let session_timeout = self.timers(image).session_timeout;
        self.members.values_mut().for_each(|member| member.restart_timers(now, session_timeout));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.members.values().filter_map(Member::deadline).min()
    }

    pub fn expire(&mut self, step: &Step<'_>) {
        let is_late = |member: &Member| member.deadline().is_some_and(|deadline| deadline <= step.now);
        let mut bytes = 0;
        // The rest are still due afterwards, and get a batch of their own.
        let fits = |id: &&String| {
            bytes += 3 * (self.id.len() + id.len() + RECORD_OVERHEAD_BYTES);
            bytes <= MAX_REMOVAL_BYTES
        };
        let late = self.members.iter().filter(|(_, member)| is_late(member)).map(|(id, _)| id);
        let late = Vec::from_iter(late.take_while(fits).cloned());
        self.remove(&late, step.image);
    }

    /// A member may still commit in an earlier epoch of its own for what it has held ever since (KIP-1251).
    pub fn admit_commit(
        &self,
        claim: &Claim,
        mut partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), ErrorCode> {
        if claim.epoch < 0 && self.is_empty() {
            return Ok(());
        }
        let member = self.members.get(&claim.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?;
        if !claim.knows_member_epochs && !member.is_classic() {
            return Err(ErrorCode::UnsupportedVersion);
        }
        let has_held = |partition| member.held_since.get(&partition).is_some_and(|&since| since <= claim.epoch);
        if claim.epoch < member.progress.epoch && !member.is_classic() && partitions.all(has_held) {
            return Ok(());
        }
        member.check_epoch(claim.epoch)
    }

    pub fn admit_fetch(&self, claim: &Claim) -> Result<(), ErrorCode> {
        self.members.get(&claim.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?.check_epoch(claim.epoch)
    }

    pub fn listing(&self) -> Listing {
        let Epochs { group, assignment, .. } = self.epochs();
        let has_arrived =
            |member: &Member| member.progress.stage == Stage::Stable && member.progress.epoch == assignment;
        let state = match () {
            () if self.is_empty() => "Empty",
            () if group > assignment => "Assigning",
            () if self.members.values().all(has_arrived) => "Stable",
            () => "Reconciling",
        };
        Listing { id: self.id.to_string(), is_classic: false, protocol_type: PROTOCOL_TYPE.to_owned(), state }
    }

    pub fn describe(&self) -> Description {
        let (Epochs { group, assignment, .. }, assignor) = (self.epochs(), self.assignor());
        let members = self.members.iter().map(|(id, member)| member.describe(id)).collect();
        Description::Consumer { listing: self.listing(), epoch: group, assignment_epoch: assignment, assignor, members }
    }

    fn epochs(&self) -> Epochs {
        self.epochs.unwrap_or_default()
    }

    fn timers(&self, image: &Image) -> MemberTimers {
        self.config.timers(image.overrides(&Owner::Group(self.id.clone())))
    }

    /// The one that most members have asked for.
    fn assignor(&self) -> Assignor {
        let votes = |assignor| self.members.values().filter(|member| member.profile.assignor == Some(assignor)).count();
        let default = self.config.default_assignor;
        [Assignor::Uniform, Assignor::Range]
            .into_iter()
            .max_by_key(|&each| (votes(each), each == default))
            .unwrap_or(default)
    }

    fn member(&self, Identity { member_id, instance_id }: &Identity) -> Result<&Member, ApiError> {
        let unknown =
            |name| ApiError::new(ErrorCode::UnknownMemberId, format!("Group {} has no member {name}.", self.id));
        if let Some(instance) = instance_id
            && self.member_id_of(instance).ok_or_else(|| unknown(instance))? != *member_id
        {
            let problem = format!("The instance id {instance} belongs to another member than {member_id}.");
            return Err(ApiError::new(ErrorCode::FencedInstanceId, problem));
        }
        self.members.get(member_id).ok_or_else(|| unknown(member_id))
    }

    fn member_id_of(&self, instance: &str) -> Option<String> {
        let mut members = self.members.iter();
        members.find(|(_, member)| member.profile.instance_id.as_deref() == Some(instance)).map(|(id, _)| id.clone())
    }

    fn remove(&mut self, ids: &[String], image: &Image) {
        ids.iter().for_each(|id| self.put(id, None));
        if !ids.is_empty() {
            self.review_epoch(true, image);
        }
        if self.is_empty() {
            self.review_targets(image);
        }
    }

    fn put(&mut self, id: &str, member: Option<Member>) {
        let old = self.replace(id, member);
        self.kept_members.entry(id.to_owned()).or_insert(old);
    }

    fn replace(&mut self, id: &str, member: Option<Member>) -> Option<Member> {
        let old = self.members.remove(id);
        if old.as_ref().map(|old| &old.progress) != member.as_ref().map(|new| &new.progress) {
            for partition in old.iter().flat_map(Member::held) {
                self.holders.entry(partition).and_modify(|count| *count -= 1);
                self.holders.extract_if(partition..=partition, |_, count| *count == 0).for_each(drop);
            }
            member.iter().flat_map(Member::held).for_each(|partition| *self.holders.entry(partition).or_default() += 1);
        }
        if old.as_ref().map(|old| &old.profile) != member.as_ref().map(|new| &new.profile) {
            self.subscriptions.invalidate();
            self.places =
                self.places + member.as_ref().map_or(0, Member::places) - old.as_ref().map_or(0, Member::places);
        }
        self.members.extend(member.map(|member| (id.to_owned(), member)));
        old
    }
}
