//! Flushing a replica's log: when the leader directs it, when `flush.ms` has passed, and for the background flusher.
//!
//! Small appends are flushed by their directory's write-ahead log, together with those of other partitions. Anything
//! else takes a flush of the log's own segments. One of those runs at a time, and covers only what was written when it
//! began. Everything that is appended meanwhile shares the next.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use floodmark_bugs::Bug;
use floodmark_host::DiskResult;
use floodmark_storage::{CompletedFlush, FlushDepth, FlushJob, ReplicaCompleteness};
use floodmark_wire::Offset;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::{Replica, ReplicaRole, ReplicaState};
use crate::disk_scheduler::Chore;
use crate::log_flusher::FLUSH_INTERVAL;

/// How long to wait after a flush could not even begin, as when the process is out of file descriptors.
const FLUSH_RETRY_DELAY: Duration = Duration::from_millis(100);

impl Replica {
    /// Has the records that were just appended committed to the write-ahead log, if they were copied there.
    pub(super) fn request_wal_commit(&self, state: &mut ReplicaState) {
        if state.log.awaits_wal_commit() {
            state.directory.request_commit(&self.context, self.id(), &self.weak_self);
            if self.context.host.planted_bugs().has(Bug::AcknowledgesBeforeWalFlush) {
                state.log.collect_wal_commits();
            }
        }
    }

    /// Acts on the end of a commit of the write-ahead log. May block on the disk.
    pub(crate) fn on_wal_commit(&self) {
        self.collect_wal_commits(&mut self.state.lock());
    }

    /// Like [`Self::on_wal_commit`], but returns false instead of waiting for the replica's lock for longer than
    /// `limit`.
    pub(crate) fn try_on_wal_commit(&self, limit: Duration) -> bool {
        let Some(mut state) = self.state.try_lock_for(limit) else { return false };
        self.collect_wal_commits(&mut state);
        true
    }

    fn collect_wal_commits(&self, state: &mut ReplicaState) {
        if !self.may_flush(state) {
            return;
        }
        let flushed_before = state.log.flushed_records_end();
        state.log.collect_wal_commits();
        self.after_records_flushed(state, flushed_before, Instant::now());
        // The commit may have failed.
        self.start_flush_if_directed(state);
    }

    /// Queues a flush of the segments if the leader's directives call for one that the write-ahead log does not
    /// provide.
    pub(super) fn start_flush_if_directed(&self, state: &mut ReplicaState) {
        if state.owes_segment_flush() && !self.context.store.is_offline(&state.log) {
            self.queue_chore(state, Chore::DirectedFlush, |this| this.flush_as_directed(Instant::now()).boxed());
        }
    }

    async fn flush_as_directed(self: Arc<Self>, requested_at: Instant) {
        // The previous flush may have covered what this one was queued for.
        if !self.state.lock().owes_segment_flush() {
            return;
        }
        let is_flushed = self.flush(FlushDepth::Records).await.is_ok();
        self.context.record_flush_delay(&self.name, requested_at.elapsed());
        if !is_flushed {
            self.schedule_flush(&mut self.state.lock(), FLUSH_RETRY_DELAY);
        }
    }

    /// Schedules a flush after a write, if nothing else flushes it within `flush.ms`.
    pub(super) fn start_flush_timer(&self, state: &mut ReplicaState) {
        let delay = Duration::from_millis(state.log.config().flush_ms);
        if delay < FLUSH_INTERVAL && !state.log.is_flushed_or_in_wal(state.log.end_offset()) {
            self.schedule_flush(state, delay);
        }
    }

    /// Flushes the records after `delay`, unless such a flush is already scheduled.
    pub(super) fn schedule_flush(&self, state: &mut ReplicaState, delay: Duration) {
        if std::mem::replace(&mut state.has_flush_timer, true) {
            return;
        }
        let this = self.weak_self.clone();
        let flush = async |this: Arc<Self>| {
            if this.flush(FlushDepth::Records).await.is_err() {
                // The flush has left the replica dirty, so the background flusher retries in any case.
                this.start_flush_if_directed(&mut this.state.lock());
            }
        };
        let timer = async move {
            sleep(delay).await;
            let Some(this) = this.upgrade() else { return };
            let state = &mut *this.state.lock();
            state.has_flush_timer = false;
            this.queue_chore(state, Chore::TimedFlush, |this| flush(this).boxed());
        };
        self.context.host.spawn(timer).detach();
    }

    /// Returns since when this replica has waited for a background flush, if that flush may be put off. It then frees
    /// the memory that the flush would have freed.
    pub(crate) fn try_defer_flush(&self) -> Option<Instant> {
        let state = &mut *self.state.lock();
        let dirty_since = state.dirty_since.filter(|_| state.log.can_defer_flush())?;
        state.log.clear_tail_cache();
        Some(dirty_since)
    }

    /// Flushes the log for the last time, at shutdown. If its directory fails meanwhile, that does not keep the other
    /// directories from a clean shutdown. Only a job of this log may call it.
    pub(crate) async fn close(&self) -> DiskResult<()> {
        match self.flush(FlushDepth::Closing).await {
            Err(error) if self.try_fail_directory(&self.state.lock(), &error) => Ok(()),
            flushed => flushed,
        }
    }

    /// Flushes the log, and handles any error before returning it. Only a job of this log may call it.
    pub(crate) async fn flush(&self, depth: FlushDepth) -> DiskResult<()> {
        let flushed = self.flush_once(depth).await;
        // Indexes and snapshots need free space, and the records must not wait for that.
        if depth > FlushDepth::Records && flushed.as_ref().is_err_and(|error| !error.is_failed_fsync()) {
            self.flush_once(FlushDepth::Records).await?;
        }
        flushed
    }

    async fn flush_once(&self, depth: FlushDepth) -> DiskResult<()> {
        let Err(error) = self.try_flush(depth).await else { return Ok(()) };
        let state = &mut *self.state.lock();
        if error.is_failed_fsync() {
            self.fail_directory(state, &error);
        } else {
            state.log.abandon_flush();
            self.record_write_damage(state, &error);
            self.mark_dirty(state);
            // A log that has lost a file can never be flushed, and must not keep the write-ahead log from shrinking.
            // After any error but a failed fsync, the next flush tries this again.
            if error.is_missing_or_replaced()
                && let Err(error) = state.log.leave_wal()
                && error.is_failed_fsync()
            {
                self.fail_directory(state, &error);
            }
        }
        Err(error)
    }

    /// Plans a flush under the replica's lock, runs it without the lock, and then publishes what it achieved.
    async fn try_flush(&self, depth: FlushDepth) -> DiskResult<()> {
        let watched_job = self.context.control.watchdog.watch_job("a flush");
        let began = Instant::now();
        let Some((job, was_in_sync)) = self.begin_flush(depth)? else { return Ok(()) };
        let mut completed = None;
        if let Some(job) = job {
            completed = Some(job.run_in_steps(|| watched_job.record_progress(Instant::now())).await?);
            self.context.metrics.flush_times.observe(began.elapsed());
        }
        let replaced = self.finish_flush(depth, completed, began, was_in_sync);
        self.remove_replaced_files(&replaced)
    }

    /// Returns the flush's job if it has work, and whether the replica is in the ISR. `None` if it must not flush.
    fn begin_flush(&self, depth: FlushDepth) -> DiskResult<Option<(Option<FlushJob>, bool)>> {
        let state = &mut *self.state.lock();
        if !self.may_flush(state) {
            return Ok(None);
        }
        if depth > FlushDepth::Records {
            state.dirty_since = None;
            state.log.clear_tail_cache();
        }
        let me = self.context.broker.id;
        let is_in_sync = state.partition().is_some_and(|partition| partition.in_sync_replicas.contains(&me));
        let job = state.log.begin_flush(depth, state.high_watermark, self.context.host.wall_clock_ms())?;
        Ok(Some((job, is_in_sync)))
    }

    /// False once the directory has failed or the node is stopping with an error. An fsync may have failed then, and
    /// the success of another would prove nothing.
    fn may_flush(&self, state: &ReplicaState) -> bool {
        self.context.control.fatal.reason().is_none() && !self.context.store.is_offline(&state.log)
    }

    /// Records and publishes a flush. Returns the quarantined files that are no longer needed.
    fn finish_flush(
        &self,
        depth: FlushDepth,
        completed: Option<CompletedFlush>,
        began: Instant,
        was_in_sync: bool,
    ) -> Vec<PathBuf> {
        let state = &mut *self.state.lock();
        let flushed_before = state.log.flushed_records_end();
        let cleaned_before = state.log.flushed_cleaned_offsets();
        if let Some(completed) = completed {
            state.log.finish_flush(completed);
        }
        if depth > FlushDepth::Records {
            self.context.store.update_checkpoint(&state.log, state.high_watermark);
        }
        self.after_records_flushed(state, flushed_before, began);
        if cleaned_before != state.log.flushed_cleaned_offsets() {
            self.publish_progress(state);
        }
        state.take_replaced_files(was_in_sync)
    }

    /// Publishes how far the records are flushed, now that this may have risen from `flushed_before`. Any record that
    /// is still unflushed counts as written at `began`.
    fn after_records_flushed(&self, state: &mut ReplicaState, flushed_before: Offset, began: Instant) {
        let flushed_end = state.log.flushed_records_end();
        if flushed_end == state.log.end_offset() {
            state.unflushed_since = None;
        } else if flushed_end > flushed_before {
            state.unflushed_since = Some(began);
        }
        self.context.store.update_commit_point(&state.log, state.high_watermark);
        // A follower reports a flush only if its leader is waiting for one.
        let has_progress = match &state.role {
            ReplicaRole::Follower(follower) if follower.is_being_added(self.context.broker.id) => true,
            ReplicaRole::Follower(follower) => flushed_before < follower.directives.flush_end.min(flushed_end),
            _ => flushed_before < flushed_end,
        };
        if has_progress {
            self.publish_progress(state);
        }
    }

    /// Deletes quarantined files whose records are back in the log.
    fn remove_replaced_files(&self, paths: &[PathBuf]) -> DiskResult<()> {
        for path in paths {
            self.context.host.disk.remove_if_exists(path)?;
            tracing::info!(
                "{} no longer needs the quarantined file {}, so the file was removed",
                self.name,
                path.display()
            );
        }
        Ok(())
    }

    /// Makes this replica's progress count: a follower sends it to the leader, and a leader acts on it directly.
    pub(super) fn publish_progress(&self, state: &mut ReplicaState) {
        match &state.role {
            ReplicaRole::Follower(follower) => {
                if let Some(outbox) = follower.outbox.upgrade() {
                    outbox.new_progress.mark(self.id());
                }
            }
            _ => self.advance_leader(state),
        }
    }
}

impl ReplicaState {
    /// Whether the log holds records that the leader's directives require to be flushed, and that are not.
    pub(super) fn owes_flush(&self) -> bool {
        self.log.flushed_records_end() < self.directed_flush_end()
    }

    /// Whether it owes a flush that no commit of the write-ahead log will provide.
    fn owes_segment_flush(&self) -> bool {
        !self.log.is_flushed_or_in_wal(self.directed_flush_end())
    }

    fn directed_flush_end(&self) -> Offset {
        self.directives().map_or(Offset(0), |directives| directives.flush_end.min(self.log.end_offset()))
    }

    /// Takes the quarantined files that are no longer needed, at the end of a flush. `was_in_sync` is whether the
    /// replica was in the ISR when that flush began.
    fn take_replaced_files(&mut self, was_in_sync: bool) -> Vec<PathBuf> {
        let Some(partition) = self.partition().filter(|_| self.damage.is_none()) else { return Vec::new() };
        let completeness = ReplicaCompleteness {
            high_watermark: self.high_watermark,
            has_all_committed: was_in_sync,
            lossy_epoch: partition.lossy_epoch,
        };
        self.log.take_replaced_files(completeness)
    }
}
