//! Retention and compaction for one replica. Neither touches a record at or past the high watermark.

use floodmark_bugs::Bug;
use floodmark_config::CompactionRules;
use floodmark_host::{DiskError, DiskResult};
use floodmark_storage::{
    CompactionBounds, CompactionJob, LogStartLookup, LogStartSnapshot, SegmentDeletion, expired_end,
};
use floodmark_wire::Offset;

use super::{Effect, EventContext, LocalLog, ReplicaEvent};
use crate::disk_scheduler::Chore;

/// Decides when a log's segments may be deleted, compacted or moved, so that no two of those get in each other's way.
#[derive(Default)]
pub struct Cleaner {
    /// Whether the replica is a leader or a follower. Until then its topic's settings are not known.
    pub(super) has_role: bool,
    /// The segments before this offset may be deleted, because a flush has stored a log start offset that high, or
    /// tried to.
    deletable_end: Offset,
    is_compacting: bool,
    is_moving_directory: bool,
}

/// A compaction that is under way. It becomes invalid if the log is truncated, or the topic's settings for it change.
pub struct CompactionPass {
    pub compaction: CompactionJob,
    /// The log's truncation count when the pass began.
    truncations: u64,
    rules: CompactionRules,
}

impl Cleaner {
    /// Usable damage does not prevent deletion: the last copy of a log may stay damaged for good, and must not fill the
    /// disk because of that.
    fn may_delete_segments(&self, local: &LocalLog) -> bool {
        self.has_role && local.repair.is_log_usable()
    }

    fn may_compact(&self, local: &LocalLog) -> bool {
        self.has_role && local.repair.damage().is_none()
    }

    /// Works out which records this replica's own clock and settings would delete. Returns whether the leader must be
    /// told. It deletes only what the whole ISR agrees on, so that one wrong clock or setting loses no data.
    pub(super) fn check_retention(&self, local: &mut LocalLog, context: &mut EventContext) -> bool {
        let mut has_progress = false;
        if self.may_delete_segments(local) {
            local.log.expire_producers(context.now_ms);
            let expired_end = expired_end(&local.log, local.high_watermark, context.now_ms);
            // A replica with a full disk does not fetch, and so would never get the leader's directive to delete.
            let must_free_space = context.is_disk_full && expired_end > local.log.deleted_end();
            has_progress = expired_end != local.expired_end || must_free_space;
            local.expired_end = expired_end;
            if must_free_space {
                local.delete_before(expired_end, context);
            }
        }
        // An earlier attempt to delete them may have failed.
        if local.log.has_expired_segments() {
            context.emit(Effect::MarkDirty);
            context.emit(Effect::Queue(Chore::StoreLogStart));
        }
        has_progress
    }

    /// Prepares to store the log start offset. Returns that offset, and the lookup for the snapshot that must be stored
    /// with it, if one must. `None` if no segment may be deleted now.
    pub fn begin_storing_log_start(&self, local: &mut LocalLog) -> Option<(Offset, Option<LogStartLookup>)> {
        if !self.may_delete_segments(local) {
            return None;
        }
        let log = &mut local.log;
        let log_start = log.start_offset();
        // On a full disk the roll may fail, and deleting the other segments is what frees space.
        drop(log.roll_if_expired());
        Some((log_start, LogStartSnapshot::is_needed_by(log).then(|| LogStartLookup::plan(log))))
    }

    pub fn on_log_start_stored(&mut self, local: &LocalLog, log_start: Offset, context: &mut EventContext) {
        self.deletable_end = log_start;
        queue_next_deletion(local, context);
    }

    /// Plans the deletion of the first segment, if it may be deleted now.
    pub fn begin_segment_deletion(&self, local: &LocalLog) -> Option<SegmentDeletion> {
        if !self.may_delete_segments(local) || self.is_compacting {
            return None;
        }
        SegmentDeletion::plan(&local.log).filter(|deletion| deletion.end_offset() <= self.deletable_end)
    }

    pub(super) fn on_segment_deleted(&self, local: &mut LocalLog, context: &mut EventContext) {
        SegmentDeletion::finish(&mut local.log);
        context.emit(Effect::MarkDirty);
        queue_next_deletion(local, context);
    }

    pub fn on_segment_deletion_failed(&self, local: &mut LocalLog, error: DiskError, context: &mut EventContext) {
        handle_failure(local, local.log.first_offset(), error, context);
    }

    pub(super) fn on_truncation(&mut self, local: &LocalLog) {
        self.deletable_end = self.deletable_end.min(local.log.start_offset());
    }

    /// Starts a compaction pass if one is due. Every replica has compacted up to `compacted_by_all`.
    pub(super) fn begin_compaction(
        &mut self,
        local: &mut LocalLog,
        compacted_by_all: Offset,
        context: &mut EventContext,
    ) -> Option<CompactionPass> {
        let rules = local.log.config().compaction?;
        let may_begin = self.may_compact(local)
            && !self.is_compacting
            && !self.is_moving_directory
            && !local.log.has_expired_segments();
        if !may_begin {
            return None;
        }
        // If the roll fails, the segments that are already rolled can still be compacted.
        if CompactionJob::roll_if_overdue(&mut local.log, context.now_ms).unwrap_or(false) {
            context.emit(Effect::MarkDirty);
        }
        let mut bounds = CompactionBounds { high_watermark: local.high_watermark, compacted_by_all };
        if context.has_bug(Bug::RemovesTombstonesByTimer) {
            bounds.compacted_by_all = local.high_watermark;
        }
        let compaction = CompactionJob::plan(&local.log, bounds, context.now_ms)?;
        self.is_compacting = true;
        Some(CompactionPass { compaction, truncations: local.log.truncation_count(), rules })
    }

    pub fn is_pass_valid(&self, local: &LocalLog, pass: &CompactionPass) -> bool {
        local.log.truncation_count() == pass.truncations
            && local.log.config().compaction == Some(pass.rules)
            && self.may_compact(local)
    }

    /// Ends a compaction pass. Returns whether the pass was completed.
    pub fn end_compaction(
        &mut self,
        local: &mut LocalLog,
        pass: &CompactionPass,
        outcome: DiskResult<()>,
        context: &mut EventContext,
    ) -> bool {
        self.is_compacting = false;
        let is_valid = self.is_pass_valid(local, pass);
        match outcome {
            Ok(()) if is_valid => {
                pass.compaction.finish(&mut local.log);
                context.emit(Effect::Report(ReplicaEvent::Compacted));
                context.emit(Effect::MarkDirty);
                // This stores the progress, and deletes any segment that has expired during the pass.
                context.emit(Effect::Queue(Chore::StoreLogStart));
                true
            }
            // An invalid pass may have failed only because the log was truncated under it. A failed fsync always
            // counts.
            Err(error) if is_valid || error.is_failed_fsync() => {
                handle_failure(local, pass.compaction.current_offset(), error, context);
                false
            }
            _ => false,
        }
    }

    /// Keeps new compactions from starting until [`Self::end_directory_move`]. Returns false while one is still
    /// running, and the log cannot be moved yet.
    pub fn begin_directory_move(&mut self) -> bool {
        self.is_moving_directory = true;
        !self.is_compacting
    }

    pub fn end_directory_move(&mut self) {
        self.is_moving_directory = false;
    }
}

/// Each segment is deleted by a job of its own, so that a producer's flush need not wait for all of them.
fn queue_next_deletion(local: &LocalLog, context: &mut EventContext) {
    if local.log.has_expired_segments() {
        context.emit(Effect::Queue(Chore::DeleteFirstSegment));
    }
}

/// Handles an error in deleting or compacting the segment that holds the offset `from`.
fn handle_failure(local: &mut LocalLog, from: Offset, error: DiskError, context: &mut EventContext) {
    if error.is_failed_fsync() {
        context.emit(Effect::FailDirectory(error));
    } else if error.is_damage() {
        local.repair.on_read_error(&mut local.log, from, &error, context);
    } else {
        tracing::warn!("{} cannot be cleaned now, and will be tried again: {error}", local.log.name());
    }
}
