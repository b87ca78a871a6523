//! What consumer groups (KIP-848), streams groups (KIP-1071) and share groups (KIP-932) have in common: the
//! coordinator computes the assignment, and moves each member towards it.
//!
//! A change of members or topics bumps the group epoch, and a later heartbeat computes a target assignment for every
//! member. Each member then moves towards its target at its own pace: it revokes what it is to lose, takes the new
//! epoch, and gets each new [`Unit`] once the previous owner has released it. Nobody waits for the whole group.
//!
//! Changes are made in memory first, with an undo log. [`Reconciler::write_or_roll_back`] ends each operation.

mod heartbeat;
mod member;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use floodmark_wire::ErrorCode;
use tokio::time::Instant;

pub use member::{CurrentAssignment, Member, MemberState};
pub use records::{RecordFormat, RecordKinds};

use crate::rebalances::RebalanceNote;
use crate::runtime::{CoordinatorJournal, CoordinatorRecord, StepContext};
use crate::{MemberAtFault, MemberIdentity, Rebalance, RebalanceReason};

/// As in Kafka, a new group starts in epoch 1, so that epoch 0 always means a member that is joining.
pub const FIRST_EPOCH: i32 = 1;
/// The most bytes of tombstones that expiring members may write in one batch. It is enough for the three tombstones of
/// one member, however long its id and the group's are.
const MAX_REMOVAL_BYTES: usize = 256 << 10;
const RECORD_OVERHEAD_BYTES: usize = 20;

/// What a group assigns to its members: a partition, or a copy of a task.
pub trait Unit: Clone + Debug + Ord {
    /// A lesser form of this unit, which a member may exchange for it without giving anything up in between.
    fn lesser_form(&self) -> Option<Self> {
        None
    }
}

/// What a member has said about itself in its heartbeats. Each protocol has its own type, which also names the
/// protocol's other types.
pub trait MemberMetadata: Clone + Debug + Default + PartialEq {
    type Unit: Unit;
    /// Something that only one member may hold at a time.
    type Claim: Ord;
    /// What the target assignment depends on, apart from the members.
    type AssignmentInputs: Clone + Default + PartialEq;
    /// The setting that limits the number of members, for error messages.
    const MAX_SIZE_SETTING: &'static str;

    /// What this member claims by holding `unit`. It is given the unit only once no other member has any such claim.
    fn claims(&self, unit: &Self::Unit) -> impl Iterator<Item = Self::Claim>;
    fn instance_id(&self) -> Option<&str>;
    fn rebalance_timeout(&self) -> Duration;
    /// The slots that the member takes out of `max.members.per.partition`.
    fn member_slots(&self) -> usize;
    fn at_fault(&self, member_id: &str) -> MemberAtFault;

    /// The member's own session timeout, if it speaks the classic protocol.
    fn classic_session_timeout(&self) -> Option<Duration> {
        None
    }
}

/// The group epoch and the target assignment epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupEpochs<I> {
    pub group: i32,
    /// The assignment's inputs when `group` was last bumped.
    pub inputs: I,
    /// The group epoch that the target assignment was computed for.
    pub assignment: i32,
}

/// A group's members and epochs.
pub struct Reconciler<M: MemberMetadata> {
    group_id: Arc<str>,
    epochs: GroupEpochs<M::AssignmentInputs>,
    members: BTreeMap<String, Member<M>>,
    /// The member slots that all the members use together.
    member_slots: usize,
    /// How many members have each claim. The count is one, except in the middle of a rollback or a replay.
    claim_counts: BTreeMap<M::Claim, usize>,
    /// Rises whenever a member is added or removed, or its metadata changes.
    metadata_revision: u64,
    /// The epochs that were last written. `None` if the log has none.
    written_epochs: Option<GroupEpochs<M::AssignmentInputs>>,
    /// The last written state of each member that has changed since. `None` means that the member did not exist.
    undo_log: BTreeMap<String, Option<Member<M>>>,
    /// Why the group epoch has been bumped since the last write.
    unwritten_rebalance: Option<Box<Rebalance>>,
    rebalance_notes: Vec<RebalanceNote>,
}

impl<M: MemberMetadata> Reconciler<M> {
    pub fn new(group_id: Arc<str>, epoch: i32) -> Self {
        Self {
            group_id,
            epochs: GroupEpochs { group: epoch, inputs: Default::default(), assignment: epoch },
            members: BTreeMap::new(),
            member_slots: 0,
            claim_counts: BTreeMap::new(),
            metadata_revision: 0,
            written_epochs: None,
            undo_log: BTreeMap::new(),
            unwritten_rebalance: None,
            rebalance_notes: Vec::new(),
        }
    }

    pub fn group_id(&self) -> &Arc<str> {
        &self.group_id
    }

    pub fn epochs(&self) -> &GroupEpochs<M::AssignmentInputs> {
        &self.epochs
    }

    pub fn members(&self) -> &BTreeMap<String, Member<M>> {
        &self.members
    }

    /// The caller may change only the member's timers, since other changes would bypass the undo log.
    pub fn member_for_timers(&mut self, id: &str) -> Option<&mut Member<M>> {
        self.members.get_mut(id)
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Whether the log has no record of the epochs or of any member.
    pub fn is_vacant(&self) -> bool {
        self.written_epochs.is_none() && self.is_empty()
    }

    pub fn is_claimed(&self, claim: &M::Claim) -> bool {
        self.claim_counts.contains_key(claim)
    }

    pub fn metadata_revision(&self) -> u64 {
        self.metadata_revision
    }

    pub fn member_slots(&self) -> usize {
        self.member_slots
    }

    /// The slots that a member, or the static member that it replaces, already takes.
    pub fn member_slots_of(&self, identity: &MemberIdentity) -> usize {
        self.predecessor_of(identity).map_or(0, |(_, member)| member.metadata.member_slots())
    }

    /// Kafka's name for the group's state.
    pub fn state(&self) -> &'static str {
        let is_reconciled = |member: &Member<M>| {
            member.current.state == MemberState::Stable && member.current.epoch == self.epochs.assignment
        };
        if self.is_empty() {
            "Empty"
        } else if self.needs_assignment() {
            "Assigning"
        } else if self.members.values().all(is_reconciled) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    /// Begins `rebalance`, whose assignment is to be computed from `inputs`.
    pub fn bump_group_epoch(&mut self, rebalance: Rebalance, inputs: M::AssignmentInputs) {
        self.unwritten_rebalance = Some(rebalance.into());
        self.epochs.group = self.epochs.group.saturating_add(1);
        self.epochs.inputs = inputs;
        // An empty group gets no heartbeat that would update the assignment epoch.
        if self.is_empty() {
            self.epochs.assignment = self.epochs.group;
        }
    }

    /// Begins `rebalance` if there is one, and otherwise a rebalance for changed topics if `inputs` have changed.
    pub fn bump_group_epoch_if_needed(
        &mut self,
        rebalance: Option<Rebalance>,
        inputs: M::AssignmentInputs,
        step: &StepContext<'_>,
    ) {
        let have_topics_changed = inputs != self.epochs.inputs;
        let for_topics =
            have_topics_changed.then(|| Rebalance::new(RebalanceReason::TopicsChanged, step.wall_clock_ms));
        if let Some(rebalance) = rebalance.or(for_topics) {
            self.bump_group_epoch(rebalance, inputs);
        }
    }

    /// Whether the targets are older than the group epoch.
    pub fn needs_assignment(&self) -> bool {
        self.epochs.group > self.epochs.assignment
    }

    /// Stores the targets for the current group epoch, by member id.
    pub fn set_targets(&mut self, targets: Vec<(String, BTreeSet<M::Unit>)>) {
        for (id, target) in targets {
            if let Some(member) = self.members.get(&id).filter(|member| member.target != target) {
                self.set_member(&id, Some(Member { target, ..member.clone() }));
            }
        }
        self.epochs.assignment = self.epochs.group;
    }

    /// Has every member revoke all that it has before it gets its next target. A new epoch alone would move nothing,
    /// and the members would not notice it.
    pub fn require_full_revocation(&mut self) {
        for member in self.members.values_mut() {
            member.must_revoke_all = true;
        }
    }

    pub fn renew_sessions(&mut self, now: Instant, session_timeout: Duration) {
        for member in self.members.values_mut() {
            member.restart_timers(now, session_timeout);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.members.values().filter_map(Member::deadline).min()
    }

    /// Removes the members whose session or rebalance deadline has passed. Returns the rebalance to begin, if any.
    pub fn remove_expired_members(&mut self, step: &StepContext<'_>) -> Option<Rebalance> {
        let has_expired = |member: &Member<M>| member.deadline().is_some_and(|deadline| deadline <= step.now);
        let mut bytes = 0;
        // Members whose tombstones do not fit in this batch are still due afterwards, and get a batch of their own.
        let fits = |id: &&String| {
            bytes += 3 * (self.group_id.len() + id.len() + RECORD_OVERHEAD_BYTES);
            bytes <= MAX_REMOVAL_BYTES
        };
        let expired = self.members.iter().filter(|(_, member)| has_expired(member)).map(|(id, _)| id);
        let expired = Vec::from_iter(expired.take_while(fits).cloned());
        let reason = |member: &Member<M>| match member.session_deadline {
            Some(deadline) if deadline <= step.now => RebalanceReason::SessionTimeout,
            _ => RebalanceReason::RebalanceTimeout,
        };
        self.remove_members(&expired, reason, step)
    }

    /// Returns the rebalance to begin, if any of the members existed.
    pub fn remove_members(
        &mut self,
        ids: &[String],
        reason: impl Fn(&Member<M>) -> RebalanceReason,
        step: &StepContext<'_>,
    ) -> Option<Rebalance> {
        let mut departures = Vec::new();
        for id in ids {
            departures.extend(self.members.get(id).map(|member| (member.metadata.at_fault(id), reason(member))));
            self.set_member(id, None);
        }
        Rebalance::after_departures(&departures, step.wall_clock_ms)
    }

    /// Adds, replaces or (with `None`) removes a member, and records that in the undo log.
    pub fn set_member(&mut self, id: &str, member: Option<Member<M>>) {
        let old = self.replace_member(id, member);
        self.undo_log.entry(id.to_owned()).or_insert(old);
    }

    pub fn take_rebalance_notes(&mut self) -> Vec<RebalanceNote> {
        std::mem::take(&mut self.rebalance_notes)
    }

    /// Like [`Self::set_member`], without the undo log. It keeps the derived state in step, and returns the old member.
    fn replace_member(&mut self, id: &str, member: Option<Member<M>>) -> Option<Member<M>> {
        let old = self.members.remove(id);
        let has_new_metadata = old.as_ref().map(|old| &old.metadata) != member.as_ref().map(|new| &new.metadata);
        if has_new_metadata {
            self.metadata_revision += 1;
            self.member_slots += member.as_ref().map_or(0, |new| new.metadata.member_slots());
            self.member_slots -= old.as_ref().map_or(0, |old| old.metadata.member_slots());
        }
        if has_new_metadata || old.as_ref().map(|old| &old.current) != member.as_ref().map(|new| &new.current) {
            for claim in old.iter().flat_map(Member::claims) {
                if let Some(count) = self.claim_counts.get_mut(&claim) {
                    *count -= 1;
                    if *count == 0 {
                        self.claim_counts.remove(&claim);
                    }
                }
            }
            for claim in member.iter().flat_map(Member::claims) {
                *self.claim_counts.entry(claim).or_default() += 1;
            }
        }
        if let Some(member) = member {
            self.members.insert(id.to_owned(), member);
        }
        old
    }
}

impl<M: RecordFormat> Reconciler<M> {
    /// Ends an operation. If its `outcome` is good, its changes are written in one batch with `other_records`. If it is
    /// not, or the write fails, the changes are undone.
    pub fn write_or_roll_back<T, E: From<ErrorCode>>(
        &mut self,
        outcome: Result<T, E>,
        other_records: impl IntoIterator<Item = CoordinatorRecord>,
        journal: &mut dyn CoordinatorJournal,
    ) -> Result<T, E> {
        let outcome = outcome.and_then(|value| {
            journal.append(&mut self.pending_records().into_iter().chain(other_records))?;
            Ok(value)
        });
        let undo_log = std::mem::take(&mut self.undo_log);
        let rebalance = self.unwritten_rebalance.take();
        if outcome.is_ok() {
            self.written_epochs = Some(self.epochs.clone());
            self.rebalance_notes.extend(rebalance.map(RebalanceNote::Began));
        } else {
            for (id, member) in undo_log {
                self.replace_member(&id, member);
            }
            self.epochs = self.written_epochs.clone().unwrap_or_default();
        }
        outcome
    }
}
