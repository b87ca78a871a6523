//! The background flush of all changed logs, which bounds what a power loss can take and what a recovery must check.
//! The same task writes the checkpoints and empties the trash.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{DiskResult, Task};
use floodmark_storage::FlushDepth;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::replicas::ReplicaContext;
use crate::{Replica, ReplicaManager};

/// The longest time between two background flush rounds.
pub const FLUSH_INTERVAL: Duration = Duration::from_secs(5);
const CONCURRENT_FLUSHES: usize = 4;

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
        let flushed = flush_all(&context, replicas, Replica::close).await;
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
        }
        let dirty = replicas.take_marked(&context.dirty);
        let flushed = flush_all(context, dirty, |replica| replica.flush(FlushDepth::Everything)).await;
        let is_checkpoint_due = last_checkpoint.elapsed() >= checkpoint_interval;
        if is_checkpoint_due {
            last_checkpoint = Instant::now();
        }
        let store = context.store.clone();
        let job = context.control.watchdog.watch_queued_job("a checkpoint");
        let fatal = context.control.fatal.clone();
        let maintain_store = move || {
            let _job = job;
            store.close_files();
            if let Err(error) = store.check_directories() {
                // The node is stopping with the error below, so a failure here has nobody to go to.
                drop(store.unmark_running());
                fatal.raise(format!("the data directory was removed or unmounted under this node: {error}"));
                return Ok(());
            }
            let emptied = store.empty_trash();
            let saved = if is_checkpoint_due { store.save_checkpoints() } else { Ok(()) };
            emptied.and(saved)
        };
        // A failure is only logged, once until a round succeeds. An old checkpoint is safe, and only makes recovery
        // longer.
        let outcome = context.host.blocking(maintain_store).await.and(flushed);
        context.check_failed_directories();
        if let Err(error) = &outcome
            && !was_failing
        {
            tracing::warn!("{error}");
        }
        was_failing = outcome.is_err();
    }
}

/// Calls `flush` on every replica, a few at a time. A failure does not stop the others, and the first is returned.
async fn flush_all(
    context: &ReplicaContext,
    replicas: Vec<Arc<Replica>>,
    flush: fn(&Replica) -> DiskResult<()>,
) -> DiskResult<()> {
    let host = context.host.clone();
    let watchdog = context.control.watchdog.clone();
    let flushes = stream::iter(replicas).map(move |replica| {
        // The watchdog watches the flush until `job` is dropped.
        let job = watchdog.watch_queued_job("a flush");
        host.blocking(move || flush(&replica)).inspect(|_| drop(job))
    });
    flushes.buffer_unordered(CONCURRENT_FLUSHES).boxed().fold(Ok(()), async |first, next| first.and(next)).await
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
