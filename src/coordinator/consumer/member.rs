//! One member, and its steps towards its target.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_config::Assignor;
use floodmark_security::Viewer;
use floodmark_wire::{ErrorCode, PartitionId};
use tokio::time::Instant;

use crate::messages::places;
use crate::{ConsumerMember, Identity, Partitions, Protocol};

/// Each of the first three has a record of its own.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub profile: Profile,
    pub target: Partitions,
    pub progress: Progress,
    /// The epoch in which it got each partition. After a load that is taken to be its current one.
    pub held_since: BTreeMap<PartitionId, i32>,
    pub session_end: Option<Instant>,
    /// By when it must have given up partitions or, if it is classic, have joined or synced.
    pub answer_by: Option<Instant>,
}

/// What a member has said of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    /// Whose ACLs decide what the pattern finds. It is not stored.
    pub viewer: Option<Viewer>,
    pub rebalance_timeout: Duration,
    pub assignor: Option<Assignor>,
    /// The session timeout and the protocols of a member that speaks the classic protocol.
    pub classic: Option<(Duration, Vec<Protocol>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub epoch: i32,
    pub previous_epoch: i32,
    pub stage: Stage,
    pub assigned: Partitions,
    pub revoking: Partitions,
}

/// Numbered as they are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Stable = 0,
    /// It has been told to give up partitions, and has not said that it has.
    Revoking = 1,
    /// Others still hold some of its target.
    Waiting = 2,
}

impl Member {
    pub fn is_classic(&self) -> bool {
        self.profile.classic.is_some()
    }

    pub fn places(&self) -> usize {
        places(self.profile.classic.as_ref().map_or(&[], |(_, protocols)| protocols), &self.profile.topics)
    }

    pub fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.progress.assigned.union(&self.progress.revoking).copied()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.session_end.into_iter().chain(self.answer_by).min()
    }

    pub fn renew_session(&mut self, now: Instant, timeout_of_group: Duration) {
        self.session_end = Some(now + self.profile.classic.as_ref().map_or(timeout_of_group, |(own, _)| *own));
    }

    pub fn restart_timers(&mut self, now: Instant, timeout_of_group: Duration) {
        self.renew_session(now, timeout_of_group);
        self.answer_by = (self.progress.stage == Stage::Revoking).then(|| now + self.profile.rebalance_timeout);
    }

    pub fn check_epoch(&self, claimed: i32) -> Result<(), ErrorCode> {
        match claimed == self.progress.epoch {
            true => Ok(()),
            false if self.is_classic() => Err(ErrorCode::IllegalGeneration),
            false => Err(ErrorCode::StaleMemberEpoch),
        }
    }

    /// Takes as many steps as it can. `owned` is what it says that it has, and `None` means no less than before.
    pub fn reconcile(&mut self, target_epoch: i32, owned: Option<&Partitions>, is_held: impl Fn(PartitionId) -> bool) {
        let (old, owns_any) = (&self.progress, |of: &Partitions| owned.is_none_or(|owned| !owned.is_disjoint(of)));
        match old.stage {
            Stage::Stable if old.epoch == target_epoch => return,
            Stage::Revoking if !old.revoking.is_empty() && owns_any(&old.revoking) => return,
            _ => {}
        }
        let (kept, revoking) = (&old.assigned & &self.target, &old.assigned - &self.target);
        let new = if !revoking.is_empty() && owns_any(&revoking) {
            Progress { stage: Stage::Revoking, assigned: kept, revoking, ..*old }
        } else {
            let is_free = |partition: &&PartitionId| {
                kept.contains(partition) || old.revoking.contains(partition) || !is_held(**partition)
            };
            let assigned = Partitions::from_iter(self.target.iter().filter(is_free).copied());
            let stage = if assigned.len() < self.target.len() { Stage::Waiting } else { Stage::Stable };
            let previous_epoch = if old.epoch == target_epoch { old.previous_epoch } else { old.epoch };
            Progress { epoch: target_epoch, previous_epoch, stage, assigned, revoking: Partitions::new() }
        };
        self.set_progress(new);
    }

    pub fn set_progress(&mut self, progress: Progress) {
        let before = std::mem::replace(&mut self.progress, progress);
        let since = |partition| {
            let earlier = self.held_since.get(&partition).filter(|_| !before.revoking.contains(&partition));
            (partition, earlier.copied().unwrap_or(self.progress.epoch))
        };
        self.held_since = self.held().map(since).collect();
    }

    pub fn describe(&self, id: &str) -> ConsumerMember {
        let Profile { instance_id, rack, client_id, client_host, topics, pattern, .. } = self.profile.clone();
        ConsumerMember {
            identity: Identity { member_id: id.to_owned(), instance_id },
            client_id,
            client_host,
            rack,
            is_classic: self.is_classic(),
            epoch: self.progress.epoch,
            topics,
            pattern,
            assigned: self.progress.assigned.clone(),
            target: self.target.clone(),
        }
    }
}
