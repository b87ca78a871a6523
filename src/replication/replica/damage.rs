//! Damage to data that was written whole. It is no torn tail: the replica first gives up being electable, and only
//! then takes the damaged part out of its log and fetches it again. What it takes out is kept until it has been
//! replaced, and the last complete copy is never cut.

use std::fmt::Display;

use floodmark_host::{Bug, DiskError};
use floodmark_metadata::Partition;
use floodmark_storage::Log;
use floodmark_wire::Offset;

use super::{FollowerState, Replica, ReplicaEvent, ReplicaRole, ReplicaState};

#[derive(Clone, Copy, Debug)]
pub struct LogDamage {
    pub from: Offset,
    /// Whether the rest of the log can still be served, if there is no better copy.
    pub is_usable: bool,
}

impl LogDamage {
    pub fn found_in(log: &Log) -> Option<Self> {
        log.first_damage().map(|damaged| Self { from: damaged.offsets.start, is_usable: true })
    }
}

impl Replica {
    pub(crate) fn damage(&self) -> Option<LogDamage> {
        self.state.lock().damage
    }

    /// For a read that has come upon damage at `offset`, or a little after it.
    pub(super) fn record_read_damage(&self, state: &mut ReplicaState, offset: Offset, error: &DiskError) {
        let from = offset.max(state.log.start_offset());
        state.log.mark_damaged(from);
        self.mark_dirty(state);
        self.record_damage(state, LogDamage { from, is_usable: true }, error);
    }

    pub(super) fn record_damage(&self, state: &mut ReplicaState, mut damage: LogDamage, problem: &dyn Display) {
        match state.damage {
            Some(known) if known.from <= damage.from && (damage.is_usable || !known.is_usable) => return,
            Some(known) => {
                damage = LogDamage { from: known.from.min(damage.from), is_usable: known.is_usable && damage.is_usable }
            }
            None => {}
        }
        tracing::error!("{} is damaged, and will be repaired if another replica is complete: {problem}", self.name);
        state.damage = Some(damage);
        self.context.damaged.mark(self.id());
    }

    /// A write or a sync that finds one of the log's files gone or corrupt will never succeed by trying again.
    pub(super) fn record_write_damage(&self, state: &mut ReplicaState, error: &DiskError) {
        if error.is_damage() {
            let from = state.log.start_offset();
            self.record_damage(state, LogDamage { from, is_usable: true }, error);
        }
    }

    /// For each new record of the partition, which may also be what lets a repair begin.
    pub(super) fn check_for_damage(&self, state: &mut ReplicaState, partition: &Partition) {
        // No checksum covers a batch's epoch, and such a log would win any comparison and then refuse every write.
        if state.log.end().epoch > Some(partition.leader_epoch) {
            let from = state.log.end_of_epoch(Some(partition.leader_epoch)).end_offset;
            self.record_damage(
                state,
                LogDamage { from, is_usable: false },
                &"it claims a leader epoch that has not begun",
            );
        }
        if partition.leader.is_some() && std::mem::take(&mut state.may_be_older_copy) && state.log.may_be_compacted() {
            self.refetch_for_missed_tombstones(state, partition.is_electable(self.context.broker.id));
        }
        if state.damage.is_some() {
            self.context.damaged.mark(self.id());
        }
    }

    /// For a log as it was found on disk. It may be an older copy, even if nothing else on this broker shows that.
    pub(super) fn check_for_missed_tombstones(&self, state: &mut ReplicaState, removed_tombstones_end: Offset) {
        let is_checked = !self.context.host.planted_bugs().has(Bug::RemovesTombstonesByTimer);
        if is_checked && state.log.end_offset() < removed_tombstones_end {
            let is_electable =
                state.partition().is_some_and(|partition| partition.is_electable(self.context.broker.id));
            self.refetch_for_missed_tombstones(state, is_electable);
        }
    }

    /// The others have dropped tombstones on this replica's word that it had compacted them. An older copy of its log would
    /// bring those keys back, so it starts over, unless the controller counts on that very log.
    fn refetch_for_missed_tombstones(&self, state: &mut ReplicaState, is_electable: bool) {
        if state.log.size_bytes() > 0 && !is_electable {
            let damage = LogDamage { from: state.log.start_offset(), is_usable: true };
            self.record_damage(state, damage, &"it may hold keys whose tombstones the other replicas have removed");
        }
    }

    /// For once the controller has taken away this replica's standing. Blocks.
    pub(crate) fn quarantine_damage(&self) {
        let _turn = self.disk_lock.lock();
        let mut state = self.state.lock();
        let (Some(damage), ReplicaRole::Follower(FollowerState { partition, .. })) = (state.damage, &state.role) else {
            return;
        };
        // The replica that stood in may have died since.
        if partition.is_electable(self.context.broker.id) || damage.is_usable && partition.leader.is_none() {
            return;
        }
        state.damage = None;
        let cut = state.log.quarantine_from(damage.from, self.context.host.wall_clock_ms());
        let end = state.log.end_offset();
        tracing::warn!("{} is fetched again from offset {end}; what it held from there is kept until then", self.name);
        self.context.host.report_to_simulator(&ReplicaEvent::Repaired);
        self.finish_truncation(state, cut);
    }
}

impl ReplicaState {
    pub(super) fn is_usable(&self) -> bool {
        self.damage.is_none_or(|damage| damage.is_usable)
    }

    /// For when the log's start has moved, perhaps past the records that could not be read.
    pub(super) fn forget_deleted_damage(&mut self) {
        if self.damage.is_some_and(|damage| damage.is_usable && damage.from < self.log.start_offset()) {
            self.damage = LogDamage::found_in(&self.log);
        }
    }
}
