//! Flushing a replica's log: when the leader directs it, when `flush.ms` has passed, and for the background flusher.
//!
//! One flush runs at a time for each log, and covers only what was written when it began. Everything that is appended
//! meanwhile shares the next flush, which makes it a group commit.

use std::path::PathBuf;
use std::time::Duration;

use floodmark_host::DiskResult;
use floodmark_storage::{FlushDepth, ReplicaCompleteness};
use floodmark_wire::Offset;
use tokio::time::{Instant, sleep};

use super::{Replica, ReplicaRole, ReplicaState};
use crate::log_flusher::FLUSH_INTERVAL;

/// How long to wait after a flush could not even begin, as when the process is out of file descriptors.
const FLUSH_RETRY_DELAY: Duration = Duration::from_millis(100);

impl Replica {
    /// Starts a flush if the leader's directives call for one and none is running. When the flush ends, it checks
    /// again.
    pub(super) fn start_flush_if_directed(&self, state: &mut ReplicaState) {
        if state.owes_flush()
            && !self.context.store.is_offline(&state.log)
            && !state.is_flushing
            && let Some(this) = self.weak_self.upgrade()
        {
            state.is_flushing = true;
            let requested_at = Instant::now();
            // Each flush is a job of its own, so that a busy log cannot keep a thread from the others. Dropping the
            // handle leaves the job running.
            drop(self.context.host.blocking(move || {
                let is_flushed =
                    this.flush(FlushDepth::Records).is_ok() && this.context.control.fatal.reason().is_none();
                this.record_flush_delay(requested_at.elapsed());
                let state = &mut *this.state.lock();
                state.is_flushing = false;
                if is_flushed {
                    this.start_flush_if_directed(state)
                } else {
                    this.schedule_flush(state, FLUSH_RETRY_DELAY)
                }
            }));
        }
    }

    fn record_flush_delay(&self, delay: Duration) {
        let should_log = self.context.flush_delay.lock().observe(delay, Instant::now());
        if should_log {
            tracing::warn!("the disk is slow: a write to {} waited {delay:.1?} for its flush", self.name);
        }
    }

    /// Schedules a flush after a write, if `flush.ms` is shorter than the background flusher's interval.
    pub(super) fn start_flush_timer(&self, state: &mut ReplicaState) {
        let delay = Duration::from_millis(state.log.config().flush_ms);
        if delay < FLUSH_INTERVAL {
            self.schedule_flush(state, delay);
        }
    }

    /// Flushes the records after `delay`, unless such a flush is already scheduled.
    pub(super) fn schedule_flush(&self, state: &mut ReplicaState, delay: Duration) {
        if std::mem::replace(&mut state.is_flush_scheduled, true) {
            return;
        }
        let host = self.context.host.clone();
        let this = self.weak_self.clone();
        let timer = async move {
            sleep(delay).await;
            let Some(this) = this.upgrade() else { return };
            this.state.lock().is_flush_scheduled = false;
            drop(host.blocking(move || {
                // The flush handles its own errors, and leaves the replica dirty so that the background flusher
                // retries.
                drop(this.flush(FlushDepth::Records));
                this.start_flush_if_directed(&mut this.state.lock());
            }));
        };
        self.context.host.spawn(timer).detach();
    }

    /// Flushes the log, after waiting for any other job that holds the disk lock. Does blocking I/O.
    pub(crate) fn flush(&self, depth: FlushDepth) -> DiskResult<()> {
        let _disk_guard = self.disk_lock.lock();
        self.flush_holding_disk_lock(depth)
    }

    /// Flushes the log for the last time, at shutdown. If its directory fails meanwhile, that does not keep the other
    /// directories from a clean shutdown. Does blocking I/O.
    pub(crate) fn close(&self) -> DiskResult<()> {
        match self.flush(FlushDepth::Closing) {
            Err(error) if self.try_fail_directory(&self.state.lock(), &error) => Ok(()),
            flushed => flushed,
        }
    }

    /// Flushes the log, and handles any error before returning it. The caller holds the disk lock.
    pub(super) fn flush_holding_disk_lock(&self, depth: FlushDepth) -> DiskResult<()> {
        let Err(error) = self.try_flush(depth) else { return Ok(()) };
        let mut state = self.state.lock();
        if error.is_failed_fsync() {
            self.fail_directory(&mut state, &error);
        } else {
            state.log.abandon_flush();
            self.record_write_damage(&mut state, &error);
            self.mark_dirty(&mut state);
            drop(state);
            // Indexes and snapshots need free space, and the records must not wait for that.
            if depth > FlushDepth::Records {
                self.flush_holding_disk_lock(FlushDepth::Records)?;
            }
        }
        Err(error)
    }

    /// Plans a flush under the replica's lock, runs it without the lock, and then publishes what it achieved.
    fn try_flush(&self, depth: FlushDepth) -> DiskResult<()> {
        // The node may be stopping because an fsync failed, and then the success of another would prove nothing.
        if self.context.control.fatal.reason().is_some() {
            return Ok(());
        }
        let watched_job = self.context.control.watchdog.watch_job("a flush");
        let mut state = self.state.lock();
        if self.context.store.is_offline(&state.log) {
            return Ok(());
        }
        if depth > FlushDepth::Records {
            state.is_dirty = false;
            state.log.clear_tail_cache();
        }
        let me = self.context.broker.id;
        let was_in_sync = state.partition().is_some_and(|partition| partition.in_sync_replicas.contains(&me));
        let high_watermark = state.high_watermark;
        let job = state.log.begin_flush(depth, high_watermark, self.context.host.wall_clock_ms())?;
        drop(state);

        let began = Instant::now();
        let record_progress = || watched_job.record_progress(self.context.host.now_in_blocking_job());
        let flushed = job.map(|job| job.run_with_progress(record_progress)).transpose()?;

        let mut state = self.state.lock();
        let flushed_before = state.log.flushed_records_end();
        let cleaned_before = state.log.flushed_cleaned_offsets();
        if let Some(flushed) = flushed {
            self.context.metrics.flush_times.observe(began.elapsed());
            state.log.finish_flush(flushed);
        }
        state.unflushed_since = (state.log.flushed_records_end() < state.log.end_offset()).then_some(began);
        if depth > FlushDepth::Records {
            self.context.store.update_checkpoint(&state.log, state.high_watermark);
        }
        self.context.store.update_commit_point(&state.log, state.high_watermark);
        // A follower reports a flush only if its leader is waiting for one.
        let has_progress = match &state.role {
            ReplicaRole::Follower(follower) if follower.is_being_added(me) => true,
            ReplicaRole::Follower(follower) => {
                flushed_before < follower.directives.flush_end.min(state.log.flushed_records_end())
            }
            _ => flushed_before < state.log.flushed_records_end(),
        };
        if has_progress || cleaned_before != state.log.flushed_cleaned_offsets() {
            self.publish_progress(&mut state);
        }
        let replaced = state.take_replaced_files(was_in_sync);
        drop(state);
        self.remove_replaced_files(&replaced)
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
        let flush_end = self.directives().map_or(Offset(0), |directives| directives.flush_end);
        self.log.flushed_records_end() < flush_end.min(self.log.end_offset())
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
