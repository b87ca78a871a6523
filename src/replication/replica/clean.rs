//! Deleting a replica's old records, and compacting them. Both stay below its high watermark.

use floodmark_host::{Bug, DiskError, DiskResult};
use floodmark_storage::{CompactionBounds, CompactionJob, FlushDepth, RewrittenSegment};
use floodmark_wire::{ErrorCode, Offset};
use parking_lot::MutexGuard;

use super::{CommitWaiter, Replica, ReplicaEvent, ReplicaRole, ReplicaState};

/// A compaction under way. It is void once the log has been cut.
pub(crate) struct CompactionPass {
    pub compaction: CompactionJob,
    truncations: u64,
}

impl CompactionPass {
    fn is_valid_for(&self, state: &ReplicaState) -> bool {
        state.log.truncation_count() == self.truncations && state.may_compact()
    }
}

impl Replica {
    /// Deletes the records before `offset`, or with none all that are committed. Returns the log's start, and the wait
    /// for every replica that could be elected to have stored it.
    pub fn delete_records(&self, offset: Option<Offset>) -> Result<(Offset, CommitWaiter), ErrorCode> {
        let state = &mut *self.state.lock();
        state.role.as_leader_mut(None)?;
        state.log.config().retention.ok_or(ErrorCode::PolicyViolation)?;
        let offset = offset.unwrap_or(state.high_watermark);
        if !(Offset(0)..=state.high_watermark).contains(&offset) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        let stored = state.role.as_leader_mut(None)?.deletion_waiters.add(offset);
        self.delete_before(state, offset);
        self.advance_leader(state);
        Ok((state.log.start_offset(), stored))
    }

    pub(super) fn delete_before(&self, state: &mut ReplicaState, offset: Offset) {
        if state.log.advance_start_offset(offset) {
            state.forget_deleted_damage();
            self.wake_consumers(state);
            self.schedule_segment_deletion(state);
        }
    }

    /// Works out what this replica's own clock and settings would delete. The leader deletes it once the whole ISR
    /// agrees, so that one wrong clock or setting costs nothing. Returns whether there is anything for [`Self::trim`].
    pub(crate) fn check_retention(&self) -> bool {
        let now_ms = self.context.host.wall_clock_ms();
        let state = &mut *self.state.lock();
        if state.may_delete_segments() {
            state.log.expire_producers(now_ms);
            let expired_end = state.log.expired_end(state.high_watermark, now_ms);
            let is_news = expired_end != state.expired_end;
            state.expired_end = expired_end;
            // A replica that cannot write does not hear from its leader either.
            let must_make_room = *self.context.is_disk_full.borrow() && expired_end > state.log.deleted_end();
            if must_make_room {
                self.delete_before(state, expired_end);
            }
            if is_news || must_make_room {
                self.publish_progress(state);
            }
        }
        state.log.has_expired_segments()
    }

    fn schedule_segment_deletion(&self, state: &mut ReplicaState) {
        self.mark_dirty(state);
        if let (false, Some(this)) =
            (std::mem::replace(&mut state.is_deletion_scheduled, true), self.weak_self.upgrade())
        {
            drop(self.context.host.blocking(move || this.delete_expired_segments()));
        }
    }

    /// Stores the log's start, and removes the segments before it. Blocks.
    pub(crate) fn delete_expired_segments(&self) {
        let (mut turn, mut state) = (self.disk_lock.lock(), self.state.lock());
        state.is_deletion_scheduled = false;
        if !state.may_delete_segments() {
            return;
        }
        // On a full disk none of these steps may work, and removing the segments is what makes room.
        drop(state.log.roll_if_expired());
        let lookup = state.log.needs_log_start_snapshot().then(|| state.log.plan_log_start_snapshot());
        drop(state);
        if let Some(Ok(origin)) = lookup.map(|lookup| self.look_up_log_start_snapshot(lookup)) {
            self.state.lock().log.queue_log_start_snapshot(origin);
        }
        drop(self.flush_holding_disk_lock(FlushDepth::Everything));
        let next = || {
            let state = self.state.lock();
            state.log.begin_segment_deletion().filter(|_| state.may_delete_segments() && !state.is_compacting)
        };
        while let Some(removal) = next() {
            let (removed, mut state) = (removal.run(), self.state.lock());
            let from = state.log.first_offset();
            match removed {
                Ok(()) => state.log.finish_segment_deletion(),
                Err(error) => return self.handle_cleaning_failure(&mut state, from, &error),
            }
            self.mark_dirty(&mut state);
            self.publish_progress(&mut state);
            drop((state, removal));
            MutexGuard::bump(&mut turn);
        }
    }

    /// `None` unless one is due. What it returns must be given to [`Self::end_compaction`].
    pub(crate) fn begin_compaction(&self) -> Option<CompactionPass> {
        let (now_ms, state) = (self.context.host.wall_clock_ms(), &mut *self.state.lock());
        state
            .log
            .config()
            .compaction
            .filter(|_| state.may_compact() && !state.is_moving_directory && !state.log.has_expired_segments())?;
        if state.log.roll_if_compaction_overdue(now_ms).unwrap_or(false) {
            self.mark_dirty(state);
        }
        let compacted_by_all = match self.context.host.planted_bugs().has(Bug::RemovesTombstonesByTimer) {
            true => state.high_watermark,
            false => state.directives()?.compacted_by_all,
        };
        let bounds = CompactionBounds { high_watermark: state.high_watermark, compacted_by_all };
        let compaction = state.log.plan_compaction(bounds, now_ms)?;
        state.is_compacting = true;
        Some(CompactionPass { compaction, truncations: state.log.truncation_count() })
    }

    pub(crate) fn is_pass_valid(&self, pass: &CompactionPass) -> bool {
        pass.is_valid_for(&self.state.lock())
    }

    /// Blocks, and writers do not wait for it unless they wait for a sync.
    pub(crate) fn swap_in_compacted(&self, pass: &CompactionPass, rewritten: RewrittenSegment) -> DiskResult<()> {
        let _turn = self.disk_lock.lock();
        if !self.is_pass_valid(pass) {
            return rewritten.discard();
        }
        if let Err(error) = rewritten.commit() {
            return rewritten.discard().and(Err(error));
        }
        let (swapped, state) = (rewritten.swap(), &mut *self.state.lock());
        match swapped {
            Ok(()) => state.log.replace_segments(&rewritten),
            Err(error) => self.fail_directory(state, &error),
        }
        Ok(())
    }

    /// Returns whether the pass has been completed.
    pub(crate) fn end_compaction(&self, pass: &CompactionPass, outcome: DiskResult<()>) -> bool {
        let state = &mut *self.state.lock();
        state.is_compacting = false;
        let is_current = pass.is_valid_for(state);
        match &outcome {
            Ok(()) if is_current => {
                state.log.finish_compaction(&pass.compaction);
                self.context.host.report_to_simulator(&ReplicaEvent::Compacted);
                self.schedule_segment_deletion(state);
            }
            Err(error) if is_current || error.is_failed_fsync() => {
                self.handle_cleaning_failure(state, pass.compaction.current_offset(), error)
            }
            _ => {}
        }
        is_current && outcome.is_ok()
    }

    fn handle_cleaning_failure(&self, state: &mut ReplicaState, from: Offset, error: &DiskError) {
        if error.is_failed_fsync() {
            self.fail_directory(state, error);
        } else if error.is_damage() {
            self.record_read_damage(state, from, error);
        } else {
            tracing::warn!("{} cannot be cleaned for now: {error}", self.name);
        }
    }
}

impl ReplicaState {
    /// The last copy of a log stays damaged, and must not fill the disk for that.
    fn may_delete_segments(&self) -> bool {
        matches!(self.role, ReplicaRole::Leader(_) | ReplicaRole::Follower(_)) && self.is_usable()
    }

    fn may_compact(&self) -> bool {
        self.may_delete_segments() && self.damage.is_none()
    }
}
