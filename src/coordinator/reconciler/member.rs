//! One member, and how its current assignment moves towards its target.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_wire::ErrorCode;
use tokio::time::Instant;

use super::{MemberMetadata, Unit};

/// A member of any group but a classic one. `metadata`, `target` and `current` are each stored in a record of their own.
#[derive(Clone, Debug)]
pub struct Member<M: MemberMetadata> {
    pub metadata: M,
    /// What the assignor wants the member to have.
    pub target: BTreeSet<M::Unit>,
    pub current: CurrentAssignment<M::Unit>,
    /// The member epoch in which the member got each unit. Where the log does not say, a load takes the current epoch.
    pub assignment_epochs: BTreeMap<M::Unit, i32>,
    pub session_deadline: Option<Instant>,
    /// When the member is removed unless it has revoked what it was told to or, if it is classic, has sent the
    /// JoinGroup or SyncGroup that it owes.
    pub rebalance_deadline: Option<Instant>,
    /// Whether a forced rebalance has yet to take the member's assignment away.
    pub must_revoke_all: bool,
}

/// How far a member has got towards its target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CurrentAssignment<U> {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub state: MemberState,
    pub assigned: BTreeSet<U>,
    /// What the member has been told to give up, and may still be working on.
    pub revoking: BTreeSet<U>,
}

/// Where a member is in its reconciliation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberState {
    Stable,
    /// The member has been told to revoke something, and has not confirmed that it has.
    Unrevoked,
    /// Other members still hold part of this member's target.
    Unreleased,
}

impl<M: MemberMetadata> Default for Member<M> {
    fn default() -> Self {
        Self {
            metadata: M::default(),
            target: BTreeSet::new(),
            current: CurrentAssignment {
                epoch: 0,
                previous_epoch: 0,
                state: MemberState::Stable,
                assigned: BTreeSet::new(),
                revoking: BTreeSet::new(),
            },
            assignment_epochs: BTreeMap::new(),
            session_deadline: None,
            rebalance_deadline: None,
            must_revoke_all: false,
        }
    }
}

impl<M: MemberMetadata> Member<M> {
    pub fn is_classic(&self) -> bool {
        self.metadata.classic_session_timeout().is_some()
    }

    /// Whether `unit` is assigned to the member, or is still being revoked from it.
    pub fn holds(&self, unit: &M::Unit) -> bool {
        self.current.assigned.contains(unit) || self.current.revoking.contains(unit)
    }

    /// Whether the member has held `unit` ever since `epoch`.
    pub fn has_held_since(&self, unit: &M::Unit, epoch: i32) -> bool {
        self.assignment_epochs.get(unit).is_some_and(|&since| since <= epoch)
    }

    pub(super) fn claims(&self) -> BTreeSet<M::Claim> {
        self.held_units().flat_map(|unit| self.metadata.claims(unit)).collect()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.session_deadline.into_iter().chain(self.rebalance_deadline).min()
    }

    /// Extends the session by the group's timeout, or by a classic member's own.
    pub fn renew_session(&mut self, now: Instant, group_timeout: Duration) {
        self.session_deadline = Some(now + self.metadata.classic_session_timeout().unwrap_or(group_timeout));
    }

    /// Renews the session, and starts the rebalance timeout if the member has something to revoke.
    pub fn restart_timers(&mut self, now: Instant, group_timeout: Duration) {
        self.renew_session(now, group_timeout);
        self.rebalance_deadline =
            (self.current.state == MemberState::Unrevoked).then(|| now + self.metadata.rebalance_timeout());
    }

    pub fn check_epoch(&self, claimed: i32) -> Result<(), ErrorCode> {
        if claimed == self.current.epoch {
            Ok(())
        } else if self.is_classic() {
            Err(ErrorCode::IllegalGeneration)
        } else {
            Err(ErrorCode::StaleMemberEpoch)
        }
    }

    /// Moves the current assignment as far towards the target as is safe. The member must first revoke what it is to
    /// lose; only then does it get `target_epoch`, and the units that no other member stands in the way of.
    ///
    /// `owned` is what the member says that it has, where `None` means that it has given up nothing. `claim_count`
    /// says how many members have a claim, including this one.
    pub(super) fn reconcile(
        &mut self,
        target_epoch: i32,
        owned: Option<&BTreeSet<M::Unit>>,
        claim_count: impl Fn(&M::Claim) -> usize,
    ) {
        let old = &self.current;
        let owns_any = |units: &BTreeSet<M::Unit>| !units.is_empty() && owned.is_none_or(|own| !own.is_disjoint(units));
        match old.state {
            MemberState::Stable if old.epoch == target_epoch => return,
            MemberState::Unrevoked if owns_any(&old.revoking) => return,
            _ => {}
        }
        let kept = if self.must_revoke_all { BTreeSet::new() } else { self.units_to_keep() };
        let revoking = &old.assigned - &kept;
        let new = if owns_any(&revoking) {
            CurrentAssignment { state: MemberState::Unrevoked, assigned: kept, revoking, ..*old }
        } else {
            let (assigned, state) = self.available_units(claim_count);
            let previous_epoch = if old.epoch == target_epoch { old.previous_epoch } else { old.epoch };
            CurrentAssignment { epoch: target_epoch, previous_epoch, state, assigned, revoking: BTreeSet::new() }
        };
        self.must_revoke_all = false;
        self.set_current_assignment(new);
    }

    /// Replaces the current assignment, and updates `assignment_epochs` to match.
    pub fn set_current_assignment(&mut self, current: CurrentAssignment<M::Unit>) {
        let before = std::mem::replace(&mut self.current, current);
        let with_epoch = |unit: &M::Unit| {
            let earlier = self.assignment_epochs.get(unit).filter(|_| !before.revoking.contains(unit));
            (unit.clone(), earlier.copied().unwrap_or(self.current.epoch))
        };
        self.assignment_epochs = self.held_units().map(with_epoch).collect();
    }

    fn held_units(&self) -> impl Iterator<Item = &M::Unit> {
        self.current.assigned.union(&self.current.revoking)
    }

    /// What the member has while it revokes the rest. That includes the lesser form of a unit, if the member is on its
    /// way from one form to the other.
    fn units_to_keep(&self) -> BTreeSet<M::Unit> {
        let assigned = &self.current.assigned;
        let awaiting_promotion = self.target.iter().filter_map(Unit::lesser_form).filter(|it| assigned.contains(it));
        let demoted = assigned.iter().filter_map(Unit::lesser_form).filter(|lesser| self.target.contains(lesser));
        assigned.intersection(&self.target).cloned().chain(awaiting_promotion).chain(demoted).collect()
    }

    /// The part of the target that the member can have now, and the state in which that leaves it.
    fn available_units(&self, claim_count: impl Fn(&M::Claim) -> usize) -> (BTreeSet<M::Unit>, MemberState) {
        let own_claims = self.claims();
        let is_claimed_by_another = |claim| claim_count(&claim) > usize::from(own_claims.contains(&claim));
        let mut available = BTreeSet::new();
        let mut state = MemberState::Stable;
        for unit in &self.target {
            if self.holds(unit) || !self.metadata.claims(unit).any(&is_claimed_by_another) {
                available.insert(unit.clone());
            } else {
                available.extend(unit.lesser_form().filter(|lesser| self.current.assigned.contains(lesser)));
                state = MemberState::Unreleased;
            }
        }
        (available, state)
    }
}
