//! Retention, DeleteRecords and compaction for one replica. None of them touches a record at or past the high
//! watermark.

use std::sync::Arc;

use floodmark_bugs::Bug;
use floodmark_host::{DiskError, DiskResult, end_of_step};
use floodmark_storage::{CompactionBounds, CompactionJob, FlushDepth, RewrittenSegment};
use floodmark_wire::{ErrorCode, Offset};
use futures_util::FutureExt;

use super::{Replica, ReplicaEvent, ReplicaRole, ReplicaState, Waiter};
use crate::disk_scheduler::Chore;

/// A compaction that is under way. It becomes invalid if the log is truncated.
pub(crate) struct CompactionPass {
    pub compaction: CompactionJob,
    /// The log's truncation count when the pass began.
    truncations: u64,
}

impl CompactionPass {
    fn is_valid_for(&self, state: &ReplicaState) -> bool {
        state.log.truncation_count() == self.truncations && state.may_compact()
    }
}

impl Replica {
    /// Deletes the records before `offset`, or all committed records if it is `None`. Returns the new log start offset,
    /// and a waiter that completes once every electable replica has stored that offset.
    pub fn delete_records(&self, offset: Option<Offset>) -> Result<(Offset, Waiter), ErrorCode> {
        let state = &mut *self.state.lock();
        state.role.as_leader_mut(None)?;
        if state.log.config().retention.is_none() {
            return Err(ErrorCode::PolicyViolation);
        }
        let offset = offset.unwrap_or(state.high_watermark);
        if !(Offset(0)..=state.high_watermark).contains(&offset) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        let waiter = state.role.as_leader_mut(None)?.deletion_waiters.add(offset);
        self.delete_before(state, offset);
        self.advance_leader(state);
        Ok((state.log.start_offset(), waiter))
    }

    /// Advances the log start offset to `offset`, if that is higher, and schedules the deletion of the segments before
    /// it.
    pub(super) fn delete_before(&self, state: &mut ReplicaState, offset: Offset) {
        if state.log.advance_start_offset(offset) {
            state.forget_deleted_damage();
            state.parked_fetches.wake_all();
            self.schedule_segment_deletion(state);
        }
    }

    /// Works out which records this replica's own clock and settings would delete, and reports that to the leader. The
    /// leader deletes only what the whole ISR agrees on, so that one wrong clock or setting loses no data.
    pub(crate) fn check_retention(&self) {
        let now_ms = self.context.host.wall_clock_ms();
        let state = &mut *self.state.lock();
        if state.may_delete_segments() {
            state.log.expire_producers(now_ms);
            let expired_end = state.log.expired_end(state.high_watermark, now_ms);
            let has_changed = expired_end != state.expired_end;
            state.expired_end = expired_end;
            // A replica with a full disk does not fetch, and so would never get the leader's directive to delete.
            let must_free_space = *self.context.is_disk_full.borrow() && expired_end > state.log.deleted_end();
            if must_free_space {
                self.delete_before(state, expired_end);
            }
            if has_changed || must_free_space {
                self.publish_progress(state);
            }
        }
        // An earlier attempt to delete them may have failed.
        if state.log.has_expired_segments() {
            self.schedule_segment_deletion(state);
        }
    }

    fn schedule_segment_deletion(&self, state: &mut ReplicaState) {
        self.mark_dirty(state);
        self.queue_chore(state, Chore::StoreLogStart, |this| this.store_log_start().boxed());
    }

    /// Stores the log start offset on disk, and then has the segments before it deleted.
    async fn store_log_start(self: Arc<Self>) {
        // Errors in the roll, the snapshot and the flush are ignored. On a full disk all three may fail, and deleting
        // the segments is what frees space.
        let stored_start;
        let lookup = {
            let state = &mut *self.state.lock();
            if !state.may_delete_segments() {
                return;
            }
            stored_start = state.log.start_offset();
            drop(state.log.roll_if_expired());
            state.log.needs_log_start_snapshot().then(|| state.log.plan_log_start_snapshot())
        };
        if let Some(lookup) = lookup
            && let Ok(snapshot) = self.look_up_log_start_snapshot(lookup)
        {
            self.state.lock().log.queue_log_start_snapshot(snapshot);
        }
        drop(self.flush(FlushDepth::Everything).await);
        let state = &mut *self.state.lock();
        state.deletable_end = stored_start;
        self.queue_deletion_of_first_segment(state);
    }

    /// Each segment is a job of its own, so that a producer's flush need not wait for all of them.
    fn queue_deletion_of_first_segment(&self, state: &ReplicaState) {
        if state.log.has_expired_segments() {
            self.queue_chore(state, Chore::DeleteFirstSegment, |this| this.delete_first_segment().boxed());
        }
    }

    async fn delete_first_segment(self: Arc<Self>) {
        let deletion = {
            let state = self.state.lock();
            let may_delete = state.may_delete_segments() && !state.is_compacting;
            state
                .log
                .begin_segment_deletion()
                .filter(|deletion| may_delete && deletion.end_offset() <= state.deletable_end)
        };
        let Some(deletion) = deletion else { return };
        let deleted = deletion.run();
        end_of_step().await;
        let state = &mut *self.state.lock();
        match deleted {
            Ok(()) => {
                state.log.finish_segment_deletion();
                self.mark_dirty(state);
                self.publish_progress(state);
                self.queue_deletion_of_first_segment(state);
            }
            Err(error) => self.handle_cleaning_failure(state, state.log.first_offset(), &error),
        }
    }

    /// Starts a compaction pass if one is due. The caller must give the pass to [`Self::end_compaction`].
    pub(crate) fn begin_compaction(&self) -> Option<CompactionPass> {
        let now_ms = self.context.host.wall_clock_ms();
        let state = &mut *self.state.lock();
        let may_begin = state.log.config().compaction.is_some()
            && state.may_compact()
            && !state.is_moving_directory
            && !state.log.has_expired_segments();
        if !may_begin {
            return None;
        }
        // If the roll fails, the segments that are already rolled can still be compacted.
        if state.log.roll_if_compaction_overdue(now_ms).unwrap_or(false) {
            self.mark_dirty(state);
        }
        let compacted_by_all = if self.context.host.planted_bugs().has(Bug::RemovesTombstonesByTimer) {
            state.high_watermark
        } else {
            state.directives()?.compacted_by_all
        };
        let bounds = CompactionBounds { high_watermark: state.high_watermark, compacted_by_all };
        let compaction = state.log.plan_compaction(bounds, now_ms)?;
        state.is_compacting = true;
        Some(CompactionPass { compaction, truncations: state.log.truncation_count() })
    }

    pub(crate) fn is_pass_valid(&self, pass: &CompactionPass) -> bool {
        pass.is_valid_for(&self.state.lock())
    }

    /// Puts a rewritten segment in place of the originals, or discards it if the pass is no longer valid. Only a job of
    /// this log may call it.
    pub(crate) async fn swap_in_compacted(&self, pass: &CompactionPass, rewritten: RewrittenSegment) -> DiskResult<()> {
        if !self.is_pass_valid(pass) {
            return rewritten.discard();
        }
        let preparation = self.state.lock().log.prepare_swap(&rewritten);
        if let Err(error) = rewritten.commit(preparation) {
            return rewritten.discard().and(Err(error));
        }
        let swapped = rewritten.swap();
        end_of_step().await;
        let state = &mut *self.state.lock();
        match swapped {
            Ok(()) => state.log.replace_segments(&rewritten),
            Err(error) => self.fail_directory(state, &error),
        }
        Ok(())
    }

    /// Ends a pass that [`Self::begin_compaction`] started. Returns whether the pass was completed.
    pub(crate) fn end_compaction(&self, pass: &CompactionPass, outcome: DiskResult<()>) -> bool {
        let state = &mut *self.state.lock();
        state.is_compacting = false;
        let is_valid = pass.is_valid_for(state);
        match &outcome {
            Ok(()) if is_valid => {
                state.log.finish_compaction(&pass.compaction);
                self.context.host.report_to_simulator(&ReplicaEvent::Compacted);
                self.schedule_segment_deletion(state);
            }
            // An invalid pass may have failed only because the log was truncated under it. A failed fsync always
            // counts.
            Err(error) if is_valid || error.is_failed_fsync() => {
                self.handle_cleaning_failure(state, pass.compaction.current_offset(), error)
            }
            _ => {}
        }
        is_valid && outcome.is_ok()
    }

    fn handle_cleaning_failure(&self, state: &mut ReplicaState, from: Offset, error: &DiskError) {
        if error.is_failed_fsync() {
            self.fail_directory(state, error);
        } else if error.is_damage() {
            self.record_read_damage(state, from, error);
        } else {
            tracing::warn!("{} cannot be compacted now, and will be tried again: {error}", self.name);
        }
    }
}

impl ReplicaState {
    /// Usable damage does not prevent deletion: the last copy of a log may stay damaged for good, and must not fill the
    /// disk because of that.
    fn may_delete_segments(&self) -> bool {
        matches!(self.role, ReplicaRole::Leader(_) | ReplicaRole::Follower(_)) && self.is_usable()
    }

    fn may_compact(&self) -> bool {
        self.may_delete_segments() && self.damage.is_none()
    }
}
