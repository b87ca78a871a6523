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

use super::{Effect, EventContext};

/// What is known or suspected to be wrong with a log.
pub struct Repair {
    damage: Option<LogDamage>,
    /// Whether the log on disk may have been replaced with an older copy. Cleared when the partition first has a
    /// leader, at which point a compacted log is fetched again, since it may have missed tombstones.
    may_be_older_copy: bool,
    /// True until the first response from a leader, which shows whether the log on disk has missed tombstones that the
    /// leader has since removed.
    must_check_tombstones: bool,
}

/// Damage that a replica has found in its log, and has not repaired yet.
#[derive(Clone, Copy, Debug)]
pub struct LogDamage {
    /// The first offset that may be affected.
    pub from: Offset,
    /// Whether the rest of the log can still be served, if there is no better copy.
    pub is_usable: bool,
}

fn find_damage(log: &Log) -> Option<LogDamage> {
    log.first_damage().map(|damaged| LogDamage { from: damaged.offsets.start, is_usable: true })
}

impl Repair {
    pub fn new(log: &Log, may_be_older_copy: bool) -> Self {
        Self { damage: find_damage(log), may_be_older_copy, must_check_tombstones: true }
    }

    pub fn damage(&self) -> Option<LogDamage> {
        self.damage
    }

    /// Whether the log has no damage, or only damage that leaves the rest of it fit to serve.
    pub fn is_log_usable(&self) -> bool {
        self.damage.is_none_or(|damage| damage.is_usable)
    }

    /// Merges `damage` with any that is already known. If that makes it worse, logs it and asks for a repair.
    pub fn record(&mut self, log: &Log, mut damage: LogDamage, problem: &dyn Display, context: &mut EventContext) {
        match self.damage {
            Some(known) if known.from <= damage.from && (damage.is_usable || !known.is_usable) => return,
            Some(known) => {
                damage = LogDamage { from: known.from.min(damage.from), is_usable: known.is_usable && damage.is_usable }
            }
            None => {}
        }
        tracing::error!("{} is damaged, and will be repaired if another replica is complete: {problem}", log.name());
        self.damage = Some(damage);
        context.emit(Effect::RequestRepair);
    }

    /// Records that a read has found damage at `offset`, or a little after it.
    pub fn on_read_error(&mut self, log: &mut Log, offset: Offset, error: &DiskError, context: &mut EventContext) {
        let from = offset.max(log.start_offset());
        log.mark_damaged(from);
        context.emit(Effect::MarkDirty);
        self.record(log, LogDamage { from, is_usable: true }, error, context);
    }

    /// Records a failed write or flush as damage if it found one of the log's files missing or corrupt, since trying
    /// again would never succeed.
    pub fn on_write_error(&mut self, log: &Log, error: &DiskError, context: &mut EventContext) {
        if error.is_damage() {
            self.record(log, LogDamage { from: log.start_offset(), is_usable: true }, error, context);
        }
    }

    /// Checks the log against new partition metadata.
    pub fn on_metadata(&mut self, log: &Log, partition: &Partition, context: &mut EventContext) {
        // No checksum covers a batch's epoch. A log with a corrupt, too high epoch would win any comparison of logs,
        // and then refuse every write.
        if log.end().epoch > Some(partition.leader_epoch) {
            let damage =
                LogDamage { from: log.end_of_epoch(Some(partition.leader_epoch)).end_offset, is_usable: false };
            self.record(log, damage, &"it claims a leader epoch that has not begun", context);
        }
        if partition.leader.is_some() && self.may_be_older_copy {
            self.may_be_older_copy = false;
            if log.may_be_compacted() {
                self.refetch_for_missed_tombstones(log, partition, context);
            }
        }
        self.request_if_damaged(context);
    }

    /// Asks again for the repair of any known damage. The controller refuses it while no other complete replica is on
    /// an active broker, so every change to the partition and every activation of a broker calls for this.
    pub fn request_if_damaged(&self, context: &mut EventContext) {
        if self.damage.is_some() {
            context.emit(Effect::RequestRepair);
        }
    }

    /// Checks whether the log, as it was found on disk, ends before tombstones that the leader has already removed.
    /// That shows it to be an older copy, even if nothing else on this broker does.
    pub fn on_leader_response(
        &mut self,
        log: &Log,
        partition: &Partition,
        removed_tombstones_end: Offset,
        context: &mut EventContext,
    ) {
        let is_first_response = std::mem::take(&mut self.must_check_tombstones);
        if is_first_response
            && log.end_offset() < removed_tombstones_end
            && !context.has_bug(Bug::RemovesTombstonesByTimer)
        {
            self.refetch_for_missed_tombstones(log, partition, context);
        }
    }

    /// Has the whole log fetched again, unless the controller counts on this very log for an election. The other
    /// replicas removed tombstones because this one reported having compacted them, so an older copy of its log would
    /// bring the deleted keys back.
    fn refetch_for_missed_tombstones(&mut self, log: &Log, partition: &Partition, context: &mut EventContext) {
        if log.size_bytes() > 0 && !partition.is_electable(context.broker) {
            let damage = LogDamage { from: log.start_offset(), is_usable: true };
            self.record(log, damage, &"it may hold keys whose tombstones the other replicas have removed", context);
        }
    }

    /// Looks for damage again if the log start offset has moved past the known damage.
    pub fn forget_deleted_damage(&mut self, log: &Log) {
        if self.damage.is_some_and(|damage| damage.is_usable && damage.from < log.start_offset()) {
            self.damage = find_damage(log);
        }
    }

    /// Forgets the damage and returns where it begins, if the partition can do without that part of this log.
    pub fn take_repairable_damage(&mut self, partition: &Partition, context: &EventContext) -> Option<Offset> {
        // The replica that was to replace this one may have died since, and then this log is needed after all.
        let may_be_best_copy = self.is_log_usable() && partition.leader.is_none();
        if partition.is_electable(context.broker) || may_be_best_copy {
            return None;
        }
        self.damage.take().map(|damage| damage.from)
    }
}
