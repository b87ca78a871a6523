//! Repairing damage to data that was once written whole, as opposed to a torn tail, which recovery truncates.
//!
//! The replica first has the controller make it unelectable (`controller_requests.rs`). Only then does it take the
//! damaged part out of its log and fetch it again. What it takes out is quarantined until it has been replaced, and the
//! last complete copy of a log is never truncated.

use std::fmt::Display;

use floodmark_bugs::Bug;
use floodmark_host::DiskError;
use floodmark_metadata::Partition;
use floodmark_storage::Log;
use floodmark_wire::Offset;

use super::divergence::UnflushedTruncation;
use super::{FollowerState, Replica, ReplicaEvent, ReplicaRole, ReplicaState};

/// Damage that a replica has found in its log, and has not repaired yet.
#[derive(Clone, Copy, Debug)]
pub struct LogDamage {
    /// The first offset that may be affected.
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

    /// Records that a read has found damage at `offset`, or a little after it.
    pub(super) fn record_read_damage(&self, state: &mut ReplicaState, offset: Offset, error: &DiskError) {
        let from = offset.max(state.log.start_offset());
        state.log.mark_damaged(from);
        self.mark_dirty(state);
        self.record_damage(state, LogDamage { from, is_usable: true }, error);
    }

    /// Merges `damage` with any that is already known. If that makes it worse, logs it and queues the replica for
    /// repair.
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

    /// Records a failed write or flush as damage if it found one of the log's files missing or corrupt, since trying
    /// again would never succeed.
    pub(super) fn record_write_damage(&self, state: &mut ReplicaState, error: &DiskError) {
        if error.is_damage() {
            let from = state.log.start_offset();
            self.record_damage(state, LogDamage { from, is_usable: true }, error);
        }
    }

    /// Checks the log against new partition metadata. Also queues any known damage again, since the metadata may be
    /// what allows its repair.
    pub(super) fn check_for_damage(&self, state: &mut ReplicaState, partition: &Partition) {
        // No checksum covers a batch's epoch. A log with a corrupt, too high epoch would win any comparison of logs,
        // and then refuse every write.
        if state.log.end().epoch > Some(partition.leader_epoch) {
            let from = state.log.end_of_epoch(Some(partition.leader_epoch)).end_offset;
            self.record_damage(
                state,
                LogDamage { from, is_usable: false },
                &"it claims a leader epoch that has not begun",
            );
        }
        if partition.leader.is_some() && state.may_be_older_copy {
            state.may_be_older_copy = false;
            if state.log.may_be_compacted() {
                self.refetch_for_missed_tombstones(state, partition.is_electable(self.context.broker.id));
            }
        }
        if state.damage.is_some() {
            self.context.damaged.mark(self.id());
        }
    }

    /// Checks whether the log, as it was found on disk, ends before tombstones that the leader has already removed.
    /// That shows it to be an older copy, even if nothing else on this broker does.
    pub(super) fn check_for_missed_tombstones(&self, state: &mut ReplicaState, removed_tombstones_end: Offset) {
        let is_checked = !self.context.host.planted_bugs().has(Bug::RemovesTombstonesByTimer);
        if is_checked && state.log.end_offset() < removed_tombstones_end {
            let is_electable =
                state.partition().is_some_and(|partition| partition.is_electable(self.context.broker.id));
            self.refetch_for_missed_tombstones(state, is_electable);
        }
    }

    /// Has the whole log fetched again, unless the controller counts on this very log for an election. The other
    /// replicas removed tombstones because this one reported having compacted them, so an older copy of its log would
    /// bring the deleted keys back.
    fn refetch_for_missed_tombstones(&self, state: &mut ReplicaState, is_electable: bool) {
        if state.log.size_bytes() > 0 && !is_electable {
            let damage = LogDamage { from: state.log.start_offset(), is_usable: true };
            self.record_damage(state, damage, &"it may hold keys whose tombstones the other replicas have removed");
        }
    }

    /// Quarantines the log from the damage on, so that the fetcher copies that part again. Call it once the controller
    /// has made this replica unelectable. Only a job of this log may call it.
    pub(crate) async fn quarantine_damage(&self) {
        if let Some(truncation) = self.truncate_at_damage() {
            self.flush_truncation(truncation).await;
        }
    }

    fn truncate_at_damage(&self) -> Option<UnflushedTruncation> {
        let state = &mut *self.state.lock();
        let damage = state.damage?;
        let ReplicaRole::Follower(FollowerState { partition, .. }) = &state.role else { return None };
        // The replica that was to replace this one may have died since, and then this log is needed after all.
        let may_be_best_copy = damage.is_usable && partition.leader.is_none();
        if partition.is_electable(self.context.broker.id) || may_be_best_copy {
            return None;
        }
        state.damage = None;
        let truncated = state.log.quarantine_from(damage.from, self.context.host.wall_clock_ms());
        let end = state.log.end_offset();
        tracing::warn!(
            "{} is fetched again from offset {end}; its old records from there on are quarantined until that is \
             done",
            self.name
        );
        self.context.host.report_to_simulator(&ReplicaEvent::Repaired);
        self.after_truncation(state, truncated)
    }
}

impl ReplicaState {
    /// Whether the log has no damage, or only damage that leaves the rest of it fit to serve.
    pub(super) fn is_usable(&self) -> bool {
        self.damage.is_none_or(|damage| damage.is_usable)
    }

    /// Looks for damage again if the log start offset has moved past the known damage.
    pub(super) fn forget_deleted_damage(&mut self) {
        if self.damage.is_some_and(|damage| damage.is_usable && damage.from < self.log.start_offset()) {
            self.damage = LogDamage::found_in(&self.log);
        }
    }
}
