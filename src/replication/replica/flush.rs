//! Syncing a replica's log: on demand, on a timer, and for the background round.
//!
//! One sync runs at a time, and vouches only for what was written when it began. All that arrives meanwhile shares the
//! next, which makes it a group commit.

use std::path::PathBuf;
use std::time::Duration;

use floodmark_host::DiskResult;
use floodmark_storage::{FlushDepth, ReplicaCompleteness};
use tokio::time::{Instant, sleep};

use super::{Replica, ReplicaRole, ReplicaState};
use crate::log_flusher::FLUSH_INTERVAL;

/// After a sync could not even begin, as when the process is out of file descriptors.
const FLUSH_RETRY_DELAY: Duration = Duration::from_millis(100);

impl Replica {
    /// Starts a sync if the leader has demanded one that this log owes.
    pub(super) fn start_flush_if_directed(&self, state: &mut ReplicaState) {
        let Some(demands) = state.directives() else { return };
        let is_owed = state.log.flushed_records_end() < demands.flush_through.min(state.log.end_offset());
        if is_owed
            && !self.context.store.is_offline(&state.log)
            && !state.is_flushing
            && let Some(this) = self.weak_self.upgrade()
        {
            state.is_flushing = true;
            let demanded = Instant::now();
            // A job for each sync, so that a busy log cannot keep a thread from the others.
            drop(self.context.host.blocking(move || {
                let is_done = this.flush(FlushDepth::Records).is_ok() && this.context.control.fatal.reason().is_none();
                this.record_flush_delay(demanded.elapsed());
                let state = &mut *this.state.lock();
                state.is_flushing = false;
                if is_done {
                    this.start_flush_if_directed(state)
                } else {
                    this.schedule_flush(state, FLUSH_RETRY_DELAY)
                }
            }));
        }
    }

    fn record_flush_delay(&self, delay: Duration) {
        let is_worth_a_line = self.context.flush_delay.lock().observe(delay, Instant::now());
        if is_worth_a_line {
            tracing::warn!("the disk is slow: a write to {} waited {delay:.1?} for its sync", self.name);
        }
    }

    /// For each write, in case `flush.ms` is sooner than the background round.
    pub(super) fn start_flush_timer(&self, state: &mut ReplicaState) {
        let delay = Duration::from_millis(state.log.config().flush_ms);
        if delay < FLUSH_INTERVAL {
            self.schedule_flush(state, delay);
        }
    }

    pub(super) fn schedule_flush(&self, state: &mut ReplicaState, delay: Duration) {
        if std::mem::replace(&mut state.is_flush_scheduled, true) {
            return;
        }
        let (host, this) = (self.context.host.clone(), self.weak_self.clone());
        let timer = async move {
            sleep(delay).await;
            let Some(this) = this.upgrade() else { return };
            this.state.lock().is_flush_scheduled = false;
            drop(host.blocking(move || {
                drop(this.flush(FlushDepth::Records));
                this.start_flush_if_directed(&mut this.state.lock());
            }));
        };
        self.context.host.spawn(timer).detach();
    }

    /// Blocks.
    pub(crate) fn flush(&self, depth: FlushDepth) -> DiskResult<()> {
        let _turn = self.disk_lock.lock();
        self.flush_holding_disk_lock(depth)
    }

    /// The last sync. A directory that fails during it does not keep the others from a clean stop. Blocks.
    pub(crate) fn close(&self) -> DiskResult<()> {
        match self.flush(FlushDepth::Closing) {
            Err(error) if self.try_fail_directory(&self.state.lock(), &error) => Ok(()),
            synced => synced,
        }
    }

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
            // Indexes and snapshots take room, and the records must not wait for that.
            if depth > FlushDepth::Records {
                self.flush_holding_disk_lock(FlushDepth::Records)?;
            }
        }
        Err(error)
    }

    fn try_flush(&self, depth: FlushDepth) -> DiskResult<()> {
        // After a failed sync, the success of another would prove nothing.
        if self.context.control.fatal.reason().is_some() {
            return Ok(());
        }
        let watched = self.context.control.watchdog.watch_job("a sync");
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
        let note_progress = || watched.record_progress(self.context.host.now_in_blocking_job());
        let synced = job.map(|job| job.run_with_progress(note_progress)).transpose()?;

        let mut state = self.state.lock();
        let synced_before = state.log.flushed_records_end();
        let cleaned_before = state.log.flushed_cleaned_offsets();
        if let Some(synced) = synced {
            self.context.metrics.flush_times.observe(began.elapsed());
            state.log.finish_flush(synced);
        }
        state.unflushed_since = (state.log.flushed_records_end() < state.log.end_offset()).then_some(began);
        if depth > FlushDepth::Records {
            self.context.store.update_checkpoint(&state.log, state.high_watermark);
        }
        self.context.store.update_commit_point(&state.log, state.high_watermark);
        let is_news = match &state.role {
            ReplicaRole::Follower(following) if following.is_being_added(me) => true,
            ReplicaRole::Follower(following) => {
                synced_before < following.directives.flush_through.min(state.log.flushed_records_end())
            }
            _ => synced_before < state.log.flushed_records_end(),
        };
        if is_news || cleaned_before != state.log.flushed_cleaned_offsets() {
            self.publish_progress(&mut state);
        }
        let replaced = state.take_replaced_files(was_in_sync);
        drop(state);
        self.remove_replaced_files(&replaced)
    }

    fn remove_replaced_files(&self, paths: &[PathBuf]) -> DiskResult<()> {
        for path in paths {
            self.context.host.disk.remove_if_exists(path)?;
            tracing::info!("{} holds all that {} could add, which is now removed", self.name, path.display());
        }
        Ok(())
    }

    pub(super) fn publish_progress(&self, state: &mut ReplicaState) {
        match &state.role {
            ReplicaRole::Follower(following) => {
                drop(following.outbox.upgrade().inspect(|outbox| outbox.new_progress.mark(self.id())))
            }
            _ => self.advance_leader(state),
        }
    }
}

impl ReplicaState {
    /// For the end of a sync. `was_in_sync` is whether the replica was in the ISR when that began.
    fn take_replaced_files(&mut self, was_in_sync: bool) -> Vec<PathBuf> {
        let Some(partition) = self.partition().filter(|_| self.damage.is_none()) else { return Vec::new() };
        let known = ReplicaCompleteness {
            high_watermark: self.high_watermark,
            has_all_committed: was_in_sync,
            lossy_epoch: partition.lossy_epoch,
        };
        self.log.take_replaced_files(known)
    }
}
