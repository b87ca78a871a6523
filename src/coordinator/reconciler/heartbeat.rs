//! The steps of a heartbeat that do not depend on the protocol, and the checks of a member's id and epoch.

use std::collections::BTreeSet;
use std::time::Duration;

use floodmark_wire::{ApiError, ErrorCode};
use tokio::time::Instant;

use super::{CurrentAssignment, Member, MemberMetadata, MemberState, Reconciler, Unit};
use crate::runtime::StepContext;
use crate::{JOIN_EPOCH, MemberIdentity, OffsetRequester, Rebalance, RebalanceReason, STATIC_LEAVE_EPOCH};

impl<M: MemberMetadata> Reconciler<M> {
    /// Checks that a member may join, and returns the existing member whose state it inherits, if any.
    ///
    /// A static member replaces its predecessor with the same instance id. Unless the predecessor is classic, or
    /// `evicts_predecessor` is set, it must have left first.
    pub fn admit_member(
        &mut self,
        identity: &MemberIdentity,
        max_size: usize,
        evicts_predecessor: bool,
    ) -> Result<Option<Member<M>>, ApiError> {
        let group = &self.group_id;
        let Some((old_id, old)) = self.predecessor_of(identity) else {
            if self.members.len() < max_size {
                return Ok(None);
            }
            let problem = format!("Group {group} has {max_size} members, which is {}.", M::MAX_SIZE_SETTING);
            return Err(ApiError::new(ErrorCode::GroupMaxSizeReached, problem));
        };
        let old_id = old_id.clone();
        let mut member = old.clone();
        let has_left = member.current.epoch == STATIC_LEAVE_EPOCH;
        let is_replaceable = evicts_predecessor || member.is_classic() || has_left;
        if old_id != identity.member_id && !is_replaceable {
            let problem = format!("Member {old_id} has this instance id, and has not left group {group}.");
            return Err(ApiError::new(ErrorCode::UnreleasedInstanceId, problem));
        }
        if old_id != identity.member_id || has_left {
            member.current.epoch = 0;
            member.current.previous_epoch = 0;
            for epoch in member.assignment_epochs.values_mut() {
                *epoch = 0;
            }
            self.set_member(&old_id, None);
        }
        Ok(Some(member))
    }

    /// Finds the member and checks its epoch. A member that has missed the response with its new epoch may still use
    /// the previous one, unless it owns something that is no longer assigned to it.
    pub fn validate_member_epoch(
        &self,
        identity: &MemberIdentity,
        claimed_epoch: i32,
        owned: Option<&BTreeSet<M::Unit>>,
    ) -> Result<&Member<M>, ApiError> {
        let member = self.find_member(identity)?;
        let CurrentAssignment { epoch, previous_epoch, assigned, .. } = &member.current;
        let has_missed_response = claimed_epoch == *previous_epoch
            && claimed_epoch < *epoch
            && owned.is_some_and(|owned| owned.is_subset(assigned) || owned.is_subset(&with_lesser_forms(assigned)));
        if claimed_epoch == *epoch || has_missed_response {
            return Ok(member);
        }
        let problem = format!(
            "The member's epoch is {epoch}, not {claimed_epoch}. It must give up its partitions and join again."
        );
        Err(ApiError::new(ErrorCode::FencedMemberEpoch, problem))
    }

    /// Ends a heartbeat: moves the member towards its target, and renews its session. Returns its new assignment.
    pub fn advance_member(
        &mut self,
        id: &str,
        claimed_epoch: i32,
        owned: Option<&BTreeSet<M::Unit>>,
        now: Instant,
        session_timeout: Duration,
    ) -> CurrentAssignment<M::Unit> {
        let mut member = self.members.get(id).cloned().unwrap_or_default();
        // A member that has missed a response only gets that response again. If it were moved to yet another epoch and
        // missed that too, it would be fenced.
        let is_behind = claimed_epoch != JOIN_EPOCH && claimed_epoch < member.current.epoch;
        if !is_behind {
            self.reconcile_member(&mut member, owned);
        }
        member.renew_session(now, session_timeout);
        if self.members.get(id).is_none_or(|before| before.current != member.current) {
            member.restart_timers(now, session_timeout);
        }
        let current = member.current.clone();
        self.set_member(id, Some(member));
        current
    }

    /// Moves a copy of a member as far towards its target assignment as it can get.
    pub fn reconcile_member(&self, member: &mut Member<M>, owned: Option<&BTreeSet<M::Unit>>) {
        member.reconcile(self.epochs.assignment, owned, |claim| self.claim_counts.get(claim).copied().unwrap_or(0));
    }

    /// Removes a member, and returns the rebalance to begin. A static member that will be back keeps its assignment
    /// instead, until its session expires.
    pub fn leave(
        &mut self,
        identity: &MemberIdentity,
        epoch: i32,
        step: &StepContext<'_>,
    ) -> Result<Option<Rebalance>, ApiError> {
        let mut member = self.find_member(identity)?.clone();
        if epoch != STATIC_LEAVE_EPOCH {
            let ids = std::slice::from_ref(&identity.member_id);
            return Ok(self.remove_members(ids, |_| RebalanceReason::MemberLeft, step));
        }
        member.set_current_assignment(CurrentAssignment {
            epoch,
            previous_epoch: member.current.epoch,
            state: MemberState::Stable,
            assigned: member.current.assigned.clone(),
            revoking: BTreeSet::new(),
        });
        member.rebalance_deadline = None;
        self.set_member(&identity.member_id, Some(member));
        Ok(None)
    }

    /// Checks that `requester` may commit offsets. A member may use an earlier epoch of its own if it has held the
    /// offsets' partitions ever since that epoch (KIP-1251), which `has_held_partitions` decides.
    pub fn validate_offset_commit(
        &self,
        requester: &OffsetRequester,
        has_held_partitions: impl FnOnce(&Member<M>) -> bool,
    ) -> Result<(), ErrorCode> {
        if requester.epoch < 0 && self.is_empty() {
            return Ok(());
        }
        let member = self.members.get(&requester.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?;
        if !requester.supports_member_epochs && !member.is_classic() {
            return Err(ErrorCode::UnsupportedVersion);
        }
        if requester.epoch < member.current.epoch && !member.is_classic() && has_held_partitions(member) {
            return Ok(());
        }
        member.check_epoch(requester.epoch)
    }

    pub fn validate_offset_fetch(&self, requester: &OffsetRequester) -> Result<(), ErrorCode> {
        self.members.get(&requester.identity.member_id).ok_or(ErrorCode::UnknownMemberId)?.check_epoch(requester.epoch)
    }

    /// Finds a member by its id. If an instance id is given, it must belong to that member.
    pub fn find_member(&self, identity: &MemberIdentity) -> Result<&Member<M>, ApiError> {
        let MemberIdentity { member_id, instance_id } = identity;
        let unknown =
            |name| ApiError::new(ErrorCode::UnknownMemberId, format!("Group {} has no member {name}.", self.group_id));
        if let Some(instance) = instance_id
            && self.static_member_id(instance).ok_or_else(|| unknown(instance))? != member_id
        {
            let problem = format!("The instance id {instance} belongs to another member than {member_id}.");
            return Err(ApiError::new(ErrorCode::FencedInstanceId, problem));
        }
        self.members.get(member_id).ok_or_else(|| unknown(member_id))
    }

    pub fn static_member_id(&self, instance: &str) -> Option<&String> {
        self.members.iter().find(|(_, member)| member.metadata.instance_id() == Some(instance)).map(|(id, _)| id)
    }

    /// The member with the same instance id, or else the one with the same member id.
    pub(super) fn predecessor_of(&self, identity: &MemberIdentity) -> Option<(&String, &Member<M>)> {
        let static_member = identity.instance_id.as_ref().and_then(|instance| self.static_member_id(instance));
        self.members.get_key_value(static_member.unwrap_or(&identity.member_id))
    }
}

/// A member that has missed the promotion of a unit still owns its lesser form.
fn with_lesser_forms<U: Unit>(units: &BTreeSet<U>) -> BTreeSet<U> {
    units.iter().filter_map(Unit::lesser_form).chain(units.iter().cloned()).collect()
}
