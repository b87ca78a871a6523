//! Syncing a replica's log: on demand, on a timer, and for the background round.
//!
//! One sync runs at a time, and vouches only for what was written when it began. All that arrives meanwhile shares the
//! next, which makes it a group commit.

use std::path::PathBuf;
use std::time::Duration;

use floodmark_host::DiskResult;
use floodmark_storage::{Completeness, Depth};
use tokio::time::{Instant, sleep};

use super::{Replica, Role, State};
use crate::upkeep::SYNC_INTERVAL;

/// After a sync could not even begin, as when the process is out of file descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

impl Replica {
    /// Starts a sync if the leader has demanded one that this log owes.
    pub(super) fn meet_sync_demand(&self, state: &mut State) {
        let Some(demands) = state.demands() else { return };
        let is_owed = state.log.synced_records_end() < demands.sync_through.min(state.log.end_offset());
        if is_owed
            && !self.shared.store.is_offline(&state.log)
            && !state.is_syncing
            && let Some(this) = self.this.upgrade()
        {
            state.is_syncing = true;
            let demanded = Instant::now();
            // A job for each sync, so that a busy log cannot keep a thread from the others.
            drop(self.shared.host.blocking(move || {
                let is_done = this.sync(Depth::Records).is_ok() && this.shared.control.fatal.reason().is_none();
                this.note_sync_delay(demanded.elapsed());
                let state = &mut *this.state.lock();
                state.is_syncing = false;
                if is_done { this.meet_sync_demand(state) } else { this.sync_after(state, RETRY_PAUSE) }
            }));
        }
    }

    fn note_sync_delay(&self, delay: Duration) {
        let is_worth_a_line = self.shared.sync_delay.lock().observe(delay, Instant::now());
        if is_worth_a_line {
            tracing::warn!("the disk is slow: a write to {} waited {delay:.1?} for its sync", self.name);
        }
    }

    /// For each write, in case `flush.ms` is sooner than the background round.
    pub(super) fn start_flush_timer(&self, state: &mut State) {
        let delay = Duration::from_millis(state.log.config().flush_ms);
        if delay < SYNC_INTERVAL {
            self.sync_after(state, delay);
        }
    }

    pub(super) fn sync_after(&self, state: &mut State, delay: Duration) {
        if std::mem::replace(&mut state.is_sync_timed, true) {
            return;
        }
        let (host, this) = (self.shared.host.clone(), self.this.clone());
        let timer = async move {
            sleep(delay).await;
            let Some(this) = this.upgrade() else { return };
            this.state.lock().is_sync_timed = false;
            drop(host.blocking(move || {
                drop(this.sync(Depth::Records));
                this.meet_sync_demand(&mut this.state.lock());
            }));
        };
        self.shared.host.spawn(timer).detach();
    }

    /// Blocks.
    pub(crate) fn sync(&self, depth: Depth) -> DiskResult<()> {
        let _turn = self.disk_turn.lock();
        self.sync_in_turn(depth)
    }

    /// The last sync. A directory that fails during it does not keep the others from a clean stop. Blocks.
    pub(crate) fn close(&self) -> DiskResult<()> {
        match self.sync(Depth::Closing) {
            Err(error) if self.contain_outage(&self.state.lock(), &error) => Ok(()),
            synced => synced,
        }
    }

    pub(super) fn sync_in_turn(&self, depth: Depth) -> DiskResult<()> {
        let Err(error) = self.try_sync(depth) else { return Ok(()) };
        let mut state = self.state.lock();
        if error.is_failed_sync() {
            self.give_up_directory(&mut state, &error);
        } else {
            state.log.abandon_sync();
            self.note_unwritable(&mut state, &error);
            self.mark_unsaved(&mut state);
            drop(state);
            // Indexes and snapshots take room, and the records must not wait for that.
            if depth > Depth::Records {
                self.sync_in_turn(Depth::Records)?;
            }
        }
        Err(error)
    }

    fn try_sync(&self, depth: Depth) -> DiskResult<()> {
        // After a failed sync, the success of another would prove nothing.
        if self.shared.control.fatal.reason().is_some() {
            return Ok(());
        }
        let watched = self.shared.control.vitals.begin("a sync");
        let mut state = self.state.lock();
        if self.shared.store.is_offline(&state.log) {
            return Ok(());
        }
        if depth > Depth::Records {
            state.is_unsaved = false;
            state.log.drop_tail();
        }
        let me = self.shared.broker.id;
        let was_in_sync = state.partition().is_some_and(|partition| partition.in_sync_replicas.contains(&me));
        let high_watermark = state.high_watermark;
        let job = state.log.begin_sync(depth, high_watermark, self.shared.host.wall_clock_ms())?;
        drop(state);

        let began = Instant::now();
        let note_progress = || watched.note_progress(self.shared.host.now_in_blocking_job());
        let synced = job.map(|job| job.run_with_progress(note_progress)).transpose()?;

        let mut state = self.state.lock();
        let synced_before = state.log.synced_records_end();
        let cleaned_before = state.log.durably_cleaned();
        if let Some(synced) = synced {
            self.shared.measures.sync_times.observe(began.elapsed());
            state.log.finish_sync(synced);
        }
        state.unsynced_since = (state.log.synced_records_end() < state.log.end_offset()).then_some(began);
        if depth > Depth::Records {
            self.shared.store.note_checkpoint(&state.log, state.high_watermark);
        }
        self.shared.store.note_commit_point(&state.log, state.high_watermark);
        let is_news = match &state.role {
            Role::Follower(following) if following.is_moving_in(me) => true,
            Role::Follower(following) => {
                synced_before < following.demands.sync_through.min(state.log.synced_records_end())
            }
            _ => synced_before < state.log.synced_records_end(),
        };
        if is_news || cleaned_before != state.log.durably_cleaned() {
            self.announce_progress(&mut state);
        }
        let replaced = state.take_replaced_files(was_in_sync);
        drop(state);
        self.remove_replaced_files(&replaced)
    }

    fn remove_replaced_files(&self, paths: &[PathBuf]) -> DiskResult<()> {
        for path in paths {
            self.shared.host.disk.discard(path)?;
            tracing::info!("{} holds all that {} could add, which is now removed", self.name, path.display());
        }
        Ok(())
    }

    pub(super) fn announce_progress(&self, state: &mut State) {
        match &state.role {
            Role::Follower(following) => {
                drop(following.outbox.upgrade().inspect(|outbox| outbox.progressed.mark(self.id())))
            }
            _ => self.advance(state),
        }
    }
}

impl State {
    /// For the end of a sync. `was_in_sync` is whether the replica was in the ISR when that began.
    fn take_replaced_files(&mut self, was_in_sync: bool) -> Vec<PathBuf> {
        let Some(partition) = self.partition().filter(|_| self.damage.is_none()) else { return Vec::new() };
        let known = Completeness {
            high_watermark: self.high_watermark,
            has_all_committed: was_in_sync,
            lossy_epoch: partition.lossy_epoch,
        };
        self.log.take_replaced_files(known)
    }
}
