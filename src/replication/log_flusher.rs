//! The background flush of all changed logs, which bounds what a power loss can take and what a recovery must check.
//! The same task trims the write-ahead logs, writes the checkpoints and empties the trash.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{DiskResult, Task};
use floodmark_storage::FlushDepth;
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::disk_scheduler::JobClass;
use crate::replica::flush_jobs;
use crate::replicas::ReplicaContext;
use crate::{Replica, ReplicaManager};

/// The longest time between two background flush rounds.
pub const FLUSH_INTERVAL: Duration = Duration::from_secs(5);
/// A log whose records are safe in the write-ahead log is flushed within this many rounds. With thousands of active
/// partitions, flushing each in every round would take all of the disk's time.
const MAX_ROUNDS_PER_DEFERRED_FLUSH: u32 = 12;
/// A round flushes this many of those logs in any case, so that a smaller broker puts none off.
const MIN_DEFERRABLE_FLUSHES_PER_ROUND: usize = 64;

/// The handle of the background flush task.
pub struct LogFlusher {
    context: Arc<ReplicaContext>,
    /// Dropping this tells the task to end after its current round.
    stop: oneshot::Sender<()>,
    task: Task,
}

impl LogFlusher {
    pub fn start(replicas: &ReplicaManager) -> Self {
        let context = replicas.context.clone();
        let (stop, stop_signal) = oneshot::channel();
        let task = context.host.spawn(run(replicas.clone(), stop_signal));
        Self { context, stop, task }
    }

    /// Waits for any round that is under way, flushes the retired `replicas` for the last time, and marks the shutdown
    /// as clean.
    pub async fn finish(self, replicas: Vec<Arc<Replica>>) -> DiskResult<()> {
        let Self { context, stop, task } = self;
        drop(stop);
        task.await;
        let flushed = flush_all(&context, replicas, FlushDepth::Closing).await;
        if context.control.fatal.reason().is_some() {
            return Ok(());
        }
        let store = context.store.clone();
        let epoch = context.broker.epoch;
        match context.host.blocking(move || flushed.and_then(|()| store.mark_clean_stop(epoch))).await {
            Err(error) if error.is_full() => {
                tracing::warn!("could not record a clean shutdown, so the next start will check the logs: {error}")
            }
            marked => marked?,
        }
        Ok(())
    }
}

async fn run(replicas: ReplicaManager, mut stop_signal: oneshot::Receiver<()>) {
    let context = &replicas.context;
    let checkpoint_interval = context.control.config.replication.checkpoint_interval;
    let mut last_checkpoint = Instant::now();
    let mut was_failing = false;
    loop {
        tokio::select! {
            biased;
            _ = &mut stop_signal => return,
            () = sleep(FLUSH_INTERVAL.min(checkpoint_interval)) => {}
            () = context.is_flush_round_due.notified(), if !was_failing => {}
        }
        let may_defer = !*context.is_disk_full.borrow() && !context.store.needs_logs_flushed();
        // The roll comes first, so that the flushes below leave no pin on the older files.
        let store = context.store.clone();
        let job = context.control.watchdog.watch_queued_job("a roll of the write-ahead log");
        let rolled = context.host.blocking(move || store.roll_wals()).await;
        drop(job);
        stop_if_fsync_failed(context, &rolled);
        let due = if may_defer { take_due_replicas(&replicas) } else { replicas.take_marked(&context.dirty) };
        let flushed = flush_all(context, due, FlushDepth::Everything).await;
        let is_checkpoint_due = last_checkpoint.elapsed() >= checkpoint_interval;
        if is_checkpoint_due {
            last_checkpoint = Instant::now();
        }
        let job = context.control.watchdog.watch_queued_job("a checkpoint");
        let job_context = context.clone();
        let maintain_store = move || {
            let _job = job;
            let ReplicaContext { store, control, .. } = &*job_context;
            store.close_files();
            if let Err(error) = store.check_directories() {
                // The node is stopping with the error below, so a failure here has nobody to go to.
                drop(store.unmark_running());
                control.fatal.raise(format!("the data directory was removed or unmounted under this node: {error}"));
                return Ok(());
            }
            let emptied = store.empty_trash();
            let trimmed = store.trim_wals();
            stop_if_fsync_failed(&job_context, &trimmed);
            let saved = if is_checkpoint_due { store.save_checkpoints() } else { Ok(()) };
            emptied.and(trimmed).and(saved)
        };
        // A failure is only logged, once until a round succeeds. An old checkpoint is safe, and only makes recovery
        // longer.
        let outcome = context.host.blocking(maintain_store).await.and(flushed).and(rolled);
        context.check_failed_directories();
        if let Err(error) = &outcome
            && !was_failing
        {
            tracing::warn!("{error}");
        }
        was_failing = outcome.is_err();
    }
}

/// The store takes a directory offline itself, and returns a failed fsync only for the last one that works.
fn stop_if_fsync_failed(context: &ReplicaContext, outcome: &DiskResult<()>) {
    if let Err(error) = outcome
        && error.is_failed_fsync()
    {
        context.stop_after_disk_failure(error);
    }
}

/// Takes the dirty replicas that this round is to flush, and leaves the others marked.
fn take_due_replicas(replicas: &ReplicaManager) -> Vec<Arc<Replica>> {
    let context = &replicas.context;
    let dirty = replicas.take_marked(&context.dirty);
    let mut due = Vec::new();
    let mut deferrable = Vec::new();
    for replica in dirty {
        match try_defer_flush(&replica) {
            Some(dirty_since) => deferrable.push((dirty_since, replica)),
            None => due.push(replica),
        }
    }
    deferrable.sort_by_key(|&(dirty_since, _)| dirty_since);
    let share = MIN_DEFERRABLE_FLUSHES_PER_ROUND.max(deferrable.len() / MAX_ROUNDS_PER_DEFERRED_FLUSH as usize);
    for (rank, (dirty_since, replica)) in deferrable.into_iter().enumerate() {
        if rank < share || dirty_since.elapsed() >= MAX_ROUNDS_PER_DEFERRED_FLUSH * FLUSH_INTERVAL {
            due.push(replica);
        } else {
            context.dirty.mark(replica.id());
        }
    }
    due
}

/// Returns since when a replica has waited for a background flush, if that flush may be put off. It then frees the
/// memory that the flush would have freed.
fn try_defer_flush(replica: &Replica) -> Option<Instant> {
    replica.handle_locked(|locked, _| {
        let log = &mut locked.state.local.log;
        let dirty_since = locked.schedule.dirty_since.filter(|_| log.can_defer_flush())?;
        log.clear_tail_cache();
        Some(dirty_since)
    })
}

/// Flushes every replica. A failure does not stop the others, and the first is returned.
async fn flush_all(context: &ReplicaContext, replicas: Vec<Arc<Replica>>, depth: FlushDepth) -> DiskResult<()> {
    let flush = |replica: Arc<Replica>| match depth {
        FlushDepth::Closing => replica.run_log_job(JobClass::Urgent, flush_jobs::close).boxed(),
        _ => replica
            .run_log_job(JobClass::Background, async move |replica| flush_jobs::flush(&replica, depth).await)
            .boxed(),
    };
    let mut outcome = Ok(());
    for queued in Vec::from_iter(replicas.into_iter().map(flush)) {
        let _job = context.control.watchdog.watch_queued_job("a flush");
        outcome = outcome.and(queued.await);
    }
    outcome
}

/// After a write has failed, probes the disk once in each session timeout. When there is free space again, it clears
/// `is_disk_full`, so that the replicas that could not write try again.
pub async fn watch_for_free_space(context: Arc<ReplicaContext>) {
    let mut is_disk_full = context.is_disk_full.subscribe();
    loop {
        is_disk_full.wait_until(|&is_full| is_full).await;
        sleep(context.timeouts().session_timeout).await;
        let store = context.store.clone();
        let probe = move || {
            store.close_files();
            // The next flush round logs whatever cannot be removed.
            drop(store.empty_trash());
            store.has_free_space()
        };
        if context.host.blocking(probe).await {
            tracing::info!("the disk accepts writes again");
            context.is_disk_full.send(false);
        }
    }
}
