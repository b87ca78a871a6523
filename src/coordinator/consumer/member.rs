//! One member, and its steps towards its target.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_config::Assignor;
use floodmark_security::TopicViewer;
use floodmark_wire::{ErrorCode, PartitionId};
use tokio::time::Instant;

use crate::messages::member_slots;
use crate::{ConsumerMemberDescription, MemberIdentity, MemberProtocol, PartitionSet};

/// Each of the first three has a record of its own.
#[derive(Clone, Debug, Default)]
pub struct ConsumerMember {
    pub metadata: ConsumerMemberMetadata,
    pub target: PartitionSet,
    pub current: CurrentAssignment,
    /// The epoch in which it got each partition. After a load that is taken to be its current one.
    pub assignment_epochs: BTreeMap<PartitionId, i32>,
    pub session_deadline: Option<Instant>,
    /// By when it must have given up partitions or, if it is classic, have joined or synced.
    pub rebalance_deadline: Option<Instant>,
}

/// What a member has said of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConsumerMemberMetadata {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    /// Whose ACLs decide what the pattern finds. It is not stored.
    pub viewer: Option<TopicViewer>,
    pub rebalance_timeout: Duration,
    pub assignor: Option<Assignor>,
    /// The session timeout and the protocols of a member that speaks the classic protocol.
    pub classic: Option<(Duration, Vec<MemberProtocol>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CurrentAssignment {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub state: ConsumerMemberState,
    pub assigned: PartitionSet,
    pub revoking: PartitionSet,
}

/// Numbered as they are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ConsumerMemberState {
    #[default]
    Stable = 0,
    /// It has been told to give up partitions, and has not said that it has.
    UnrevokedPartitions = 1,
    /// Others still hold some of its target.
    UnreleasedPartitions = 2,
}

impl ConsumerMember {
    pub fn is_classic(&self) -> bool {
        self.metadata.classic.is_some()
    }

    pub fn member_slots(&self) -> usize {
        member_slots(self.metadata.classic.as_ref().map_or(&[], |(_, protocols)| protocols), &self.metadata.topics)
    }

    pub fn held_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.current.assigned.union(&self.current.revoking).copied()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.session_deadline.into_iter().chain(self.rebalance_deadline).min()
    }

    pub fn renew_session(&mut self, now: Instant, timeout_of_group: Duration) {
        self.session_deadline = Some(now + self.metadata.classic.as_ref().map_or(timeout_of_group, |(own, _)| *own));
    }

    pub fn restart_timers(&mut self, now: Instant, timeout_of_group: Duration) {
        self.renew_session(now, timeout_of_group);
        self.rebalance_deadline = (self.current.state == ConsumerMemberState::UnrevokedPartitions)
            .then(|| now + self.metadata.rebalance_timeout);
    }

    pub fn check_epoch(&self, claimed: i32) -> Result<(), ErrorCode> {
        match claimed == self.current.epoch {
            true => Ok(()),
            false if self.is_classic() => Err(ErrorCode::IllegalGeneration),
            false => Err(ErrorCode::StaleMemberEpoch),
        }
    }

    /// Takes as many steps as it can. `owned` is what it says that it has, and `None` means no less than before.
    pub fn reconcile(
        &mut self,
        target_epoch: i32,
        owned: Option<&PartitionSet>,
        is_held: impl Fn(PartitionId) -> bool,
    ) {
        let (old, owns_any) = (&self.current, |of: &PartitionSet| owned.is_none_or(|owned| !owned.is_disjoint(of)));
        match old.state {
            ConsumerMemberState::Stable if old.epoch == target_epoch => return,
            ConsumerMemberState::UnrevokedPartitions if !old.revoking.is_empty() && owns_any(&old.revoking) => return,
            _ => {}
        }
        let (kept, revoking) = (&old.assigned & &self.target, &old.assigned - &self.target);
        let new = if !revoking.is_empty() && owns_any(&revoking) {
            CurrentAssignment { state: ConsumerMemberState::UnrevokedPartitions, assigned: kept, revoking, ..*old }
        } else {
            let is_free = |partition: &&PartitionId| {
                kept.contains(partition) || old.revoking.contains(partition) || !is_held(**partition)
            };
            let assigned = PartitionSet::from_iter(self.target.iter().filter(is_free).copied());
            let stage = if assigned.len() < self.target.len() {
                ConsumerMemberState::UnreleasedPartitions
            } else {
                ConsumerMemberState::Stable
            };
            let previous_epoch = if old.epoch == target_epoch { old.previous_epoch } else { old.epoch };
            CurrentAssignment {
                epoch: target_epoch,
                previous_epoch,
                state: stage,
                assigned,
                revoking: PartitionSet::new(),
            }
        };
        self.set_current_assignment(new);
    }

    pub fn set_current_assignment(&mut self, progress: CurrentAssignment) {
        let before = std::mem::replace(&mut self.current, progress);
        let since = |partition| {
            let earlier = self.assignment_epochs.get(&partition).filter(|_| !before.revoking.contains(&partition));
            (partition, earlier.copied().unwrap_or(self.current.epoch))
        };
        self.assignment_epochs = self.held_partitions().map(since).collect();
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
