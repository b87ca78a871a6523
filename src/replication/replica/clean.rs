//! Deleting a replica's old records, and compacting them. Both stay below its high watermark.

use floodmark_host::{Bug, DiskError, DiskResult};
use floodmark_storage::{Compaction, CompactionBounds, Depth, Rewritten};
use floodmark_wire::{ErrorCode, Offset};
use parking_lot::MutexGuard;

use super::{Commit, Event, Replica, Role, State};

/// A compaction under way. It is void once the log has been cut.
pub(crate) struct Pass {
    pub compaction: Compaction,
    truncations: u64,
}

impl Pass {
    fn fits(&self, state: &State) -> bool {
        state.log.truncations() == self.truncations && state.is_fit_to_compact()
    }
}

impl Replica {
    /// Deletes the records before `offset`, or with none all that are committed. Returns the log's start, and the wait
    /// for every replica that could be elected to have stored it.
    pub fn delete_records(&self, offset: Option<Offset>) -> Result<(Offset, Commit), ErrorCode> {
        let state = &mut *self.state.lock();
        state.role.lead(None)?;
        state.log.config().retention.ok_or(ErrorCode::PolicyViolation)?;
        let offset = offset.unwrap_or(state.high_watermark);
        if !(Offset(0)..=state.high_watermark).contains(&offset) {
            return Err(ErrorCode::OffsetOutOfRange);
        }
        let stored = state.role.lead(None)?.deletions.add(offset);
        self.delete_before(state, offset);
        self.advance(state);
        Ok((state.log.start_offset(), stored))
    }

    pub(super) fn delete_before(&self, state: &mut State, offset: Offset) {
        if state.log.raise_start(offset) {
            state.forget_deleted_damage();
            self.wake_consumers(state);
            self.trim_soon(state);
        }
    }

    /// Works out what this replica's own clock and settings would delete. The leader deletes it once the whole ISR
    /// agrees, so that one wrong clock or setting costs nothing. Returns whether there is anything for [`Self::trim`].
    pub(crate) fn check_retention(&self) -> bool {
        let now_ms = self.shared.host.wall_clock_ms();
        let state = &mut *self.state.lock();
        if state.may_be_trimmed() {
            state.log.expire_producers(now_ms);
            let expired_end = state.log.expired_end(state.high_watermark, now_ms);
            let is_news = expired_end != state.expired_end;
            state.expired_end = expired_end;
            // A replica that cannot write does not hear from its leader either.
            let must_make_room = *self.shared.lacks_room.borrow() && expired_end > state.log.deleted_end();
            if must_make_room {
                self.delete_before(state, expired_end);
            }
            if is_news || must_make_room {
                self.announce_progress(state);
            }
        }
        state.log.has_spent_segments()
    }

    fn trim_soon(&self, state: &mut State) {
        self.mark_unsaved(state);
        if let (false, Some(this)) = (std::mem::replace(&mut state.is_trimming, true), self.this.upgrade()) {
            drop(self.shared.host.blocking(move || this.trim()));
        }
    }

    /// Stores the log's start, and removes the segments before it. Blocks.
    pub(crate) fn trim(&self) {
        let (mut turn, mut state) = (self.disk_turn.lock(), self.state.lock());
        state.is_trimming = false;
        if !state.may_be_trimmed() {
            return;
        }
        // On a full disk none of these steps may work, and removing the segments is what makes room.
        drop(state.log.roll_if_spent());
        let lookup = state.log.lacks_origin_snapshot().then(|| state.log.plan_origin());
        drop(state);
        if let Some(Ok(origin)) = lookup.map(|lookup| self.look_up_origin(lookup)) {
            self.state.lock().log.keep_origin(origin);
        }
        drop(self.sync_in_turn(Depth::Everything));
        let next = || {
            let state = self.state.lock();
            state.log.begin_removal().filter(|_| state.may_be_trimmed() && !state.is_compacting)
        };
        while let Some(removal) = next() {
            let (removed, mut state) = (removal.run(), self.state.lock());
            let from = state.log.first_offset();
            match removed {
                Ok(()) => state.log.finish_removal(),
                Err(error) => return self.note_failure(&mut state, from, &error),
            }
            self.mark_unsaved(&mut state);
            self.announce_progress(&mut state);
            drop((state, removal));
            MutexGuard::bump(&mut turn);
        }
    }

    /// `None` unless one is due. What it returns must be given to [`Self::end_compaction`].
    pub(crate) fn begin_compaction(&self) -> Option<Pass> {
        let (now_ms, state) = (self.shared.host.wall_clock_ms(), &mut *self.state.lock());
        state
            .log
            .config()
            .compaction
            .filter(|_| state.is_fit_to_compact() && !state.is_relocating && !state.log.has_spent_segments())?;
        if state.log.roll_if_overdue(now_ms).unwrap_or(false) {
            self.mark_unsaved(state);
        }
        let compacted_by_all = match self.shared.host.planted().has(Bug::RemovesTombstonesByTimer) {
            true => state.high_watermark,
            false => state.demands()?.compacted_by_all,
        };
        let bounds = CompactionBounds { high_watermark: state.high_watermark, compacted_by_all };
        let compaction = state.log.plan_compaction(bounds, now_ms)?;
        state.is_compacting = true;
        Some(Pass { compaction, truncations: state.log.truncations() })
    }

    pub(crate) fn is_current(&self, pass: &Pass) -> bool {
        pass.fits(&self.state.lock())
    }

    /// Blocks, and writers do not wait for it unless they wait for a sync.
    pub(crate) fn swap_in(&self, pass: &Pass, rewritten: Rewritten) -> DiskResult<()> {
        let _turn = self.disk_turn.lock();
        if !self.is_current(pass) {
            return rewritten.discard();
        }
        if let Err(error) = rewritten.decide() {
            return rewritten.discard().and(Err(error));
        }
        let (swapped, state) = (rewritten.swap(), &mut *self.state.lock());
        match swapped {
            Ok(()) => state.log.adopt(&rewritten),
            Err(error) => self.give_up_directory(state, &error),
        }
        Ok(())
    }

    /// Returns whether the pass has been completed.
    pub(crate) fn end_compaction(&self, pass: &Pass, outcome: DiskResult<()>) -> bool {
        let state = &mut *self.state.lock();
        state.is_compacting = false;
        let is_current = pass.fits(state);
        match &outcome {
            Ok(()) if is_current => {
                state.log.finish_compaction(&pass.compaction);
                self.shared.host.witness(&Event::Compacted);
                self.trim_soon(state);
            }
            Err(error) if is_current || error.is_failed_sync() => {
                self.note_failure(state, pass.compaction.position(), error)
            }
            _ => {}
        }
        is_current && outcome.is_ok()
    }

    fn note_failure(&self, state: &mut State, from: Offset, error: &DiskError) {
        if error.is_failed_sync() {
            self.give_up_directory(state, error);
        } else if error.is_damage() {
            self.note_unreadable(state, from, error);
        } else {
            tracing::warn!("{} cannot be cleaned for now: {error}", self.name);
        }
    }
}

impl State {
    /// The last copy of a log stays damaged, and must not fill the disk for that.
    fn may_be_trimmed(&self) -> bool {
        matches!(self.role, Role::Leader(_) | Role::Follower(_)) && self.is_usable()
    }

    fn is_fit_to_compact(&self) -> bool {
        self.may_be_trimmed() && self.damage.is_none()
    }
}
