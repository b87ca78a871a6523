//! One member of a consumer group, and how its current assignment moves towards its target.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_config::Assignor;
use floodmark_security::TopicViewer;
use floodmark_wire::{ErrorCode, PartitionId};
use tokio::time::Instant;

use crate::messages::member_slots;
use crate::{ConsumerMemberDescription, MemberAtFault, MemberIdentity, MemberProtocol, PartitionSet};

/// A member of a consumer group. `metadata`, `target` and `current` are each stored in a record of their own, and the
/// rest is only in memory.
#[derive(Clone, Debug, Default)]
pub struct ConsumerMember {
    pub metadata: ConsumerMemberMetadata,
    /// The partitions that the assignor wants the member to have.
    pub target: PartitionSet,
    pub current: CurrentAssignment,
    /// The member epoch in which the member got each partition. After a load, that is taken to be its current epoch.
    pub assignment_epochs: BTreeMap<PartitionId, i32>,
    pub session_deadline: Option<Instant>,
    /// When the member is removed unless it has revoked its partitions or, if it is classic, has sent the JoinGroup or
    /// SyncGroup that it owes.
    pub rebalance_deadline: Option<Instant>,
    /// Whether a forced rebalance has yet to take the member's partitions away.
    pub must_revoke_all: bool,
}

/// What a member has said about itself in its heartbeats.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConsumerMemberMetadata {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    /// The caller whose ACLs decide which topics `pattern` matches. It is not stored.
    pub viewer: Option<TopicViewer>,
    pub rebalance_timeout: Duration,
    pub assignor: Option<Assignor>,
    /// The session timeout and the protocols of a member that speaks the classic protocol.
    pub classic: Option<(Duration, Vec<MemberProtocol>)>,
}

/// How far a member has got towards its target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CurrentAssignment {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub state: ConsumerMemberState,
    pub assigned: PartitionSet,
    /// The partitions that the member has been told to give up, and may still be reading.
    pub revoking: PartitionSet,
}

/// Where a member is in its reconciliation. The numbers are the ones that are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ConsumerMemberState {
    #[default]
    Stable = 0,
    /// The member has been told to revoke partitions, and has not confirmed that it has.
    UnrevokedPartitions = 1,
    /// Other members still hold some partitions of this member's target.
    UnreleasedPartitions = 2,
}

impl ConsumerMemberMetadata {
    pub fn at_fault(&self, id: &str) -> MemberAtFault {
        MemberAtFault::new(id, &self.client_id, &self.client_host)
    }
}

impl ConsumerMember {
    pub fn is_classic(&self) -> bool {
        self.metadata.classic.is_some()
    }

    pub fn member_slots(&self) -> usize {
        member_slots(self.metadata.classic.as_ref().map_or(&[], |(_, protocols)| protocols), &self.metadata.topics)
    }

    /// The partitions that no other member may be given yet: those assigned, and those still being revoked.
    pub fn held_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.current.assigned.union(&self.current.revoking).copied()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.session_deadline.into_iter().chain(self.rebalance_deadline).min()
    }

    /// Extends the session by the group's timeout, or by a classic member's own.
    pub fn renew_session(&mut self, now: Instant, group_timeout: Duration) {
        self.session_deadline = Some(now + self.metadata.classic.as_ref().map_or(group_timeout, |(own, _)| *own));
    }

    /// Renews the session, and starts the rebalance timeout if the member has partitions to revoke.
    pub fn restart_timers(&mut self, now: Instant, group_timeout: Duration) {
        self.renew_session(now, group_timeout);
        self.rebalance_deadline = (self.current.state == ConsumerMemberState::UnrevokedPartitions)
            .then(|| now + self.metadata.rebalance_timeout);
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
    /// lose; only then does it get `target_epoch`, and the partitions that no other member holds.
    ///
    /// `owned` is what the member says that it has, where `None` means that it has given up nothing. `is_held` says
    /// whether any member holds a partition.
    pub fn reconcile(
        &mut self,
        target_epoch: i32,
        owned: Option<&PartitionSet>,
        is_held: impl Fn(PartitionId) -> bool,
    ) {
        let old = &self.current;
        let owns_any = |partitions: &PartitionSet| owned.is_none_or(|owned| !owned.is_disjoint(partitions));
        match old.state {
            ConsumerMemberState::Stable if old.epoch == target_epoch => return,
            ConsumerMemberState::UnrevokedPartitions if !old.revoking.is_empty() && owns_any(&old.revoking) => return,
            _ => {}
        }
        let must_revoke_all = std::mem::take(&mut self.must_revoke_all);
        let kept = if must_revoke_all { PartitionSet::new() } else { &old.assigned & &self.target };
        let revoking = &old.assigned - &kept;
        let new = if !revoking.is_empty() && owns_any(&revoking) {
            CurrentAssignment { state: ConsumerMemberState::UnrevokedPartitions, assigned: kept, revoking, ..*old }
        } else {
            let is_free = |partition: &&PartitionId| {
                old.assigned.contains(partition) || old.revoking.contains(partition) || !is_held(**partition)
            };
            let assigned = PartitionSet::from_iter(self.target.iter().filter(is_free).copied());
            let state = if assigned.len() < self.target.len() {
                ConsumerMemberState::UnreleasedPartitions
            } else {
                ConsumerMemberState::Stable
            };
            let previous_epoch = if old.epoch == target_epoch { old.previous_epoch } else { old.epoch };
            CurrentAssignment { epoch: target_epoch, previous_epoch, state, assigned, revoking: PartitionSet::new() }
        };
        self.set_current_assignment(new);
    }

    /// Replaces the current assignment, and updates `assignment_epochs` to match.
    pub fn set_current_assignment(&mut self, current: CurrentAssignment) {
        let before = std::mem::replace(&mut self.current, current);
        let with_epoch = |partition| {
            let earlier = self.assignment_epochs.get(&partition).filter(|_| !before.revoking.contains(&partition));
            (partition, earlier.copied().unwrap_or(self.current.epoch))
        };
        self.assignment_epochs = self.held_partitions().map(with_epoch).collect();
    }

    pub fn describe(&self, id: &str) -> ConsumerMemberDescription {
        let ConsumerMemberMetadata { instance_id, rack, client_id, client_host, topics, pattern, .. } =
            self.metadata.clone();
        ConsumerMemberDescription {
            identity: MemberIdentity { member_id: id.to_owned(), instance_id },
            client_id,
            client_host,
            rack,
            is_classic: self.is_classic(),
            epoch: self.current.epoch,
            topics,
            pattern,
            assigned: self.current.assigned.clone(),
            target: self.target.clone(),
        }
    }
}
