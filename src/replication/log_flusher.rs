//! The background sync, which bounds what a power loss can take and what a recovery must check.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{DiskResult, Task};
use floodmark_storage::FlushDepth;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::replicas::ReplicaContext;
use crate::{Replica, ReplicaManager};

pub const FLUSH_INTERVAL: Duration = Duration::from_secs(5);
const CONCURRENT_FLUSHES: usize = 4;

pub struct LogFlusher {
    context: Arc<ReplicaContext>,
    stop: oneshot::Sender<()>,
    task: Task,
}

impl LogFlusher {
    pub fn start(replicas: &ReplicaManager) -> Self {
        let (shared, replicas, (stop, stopped)) = (replicas.context.clone(), replicas.clone(), oneshot::channel());
        let task = shared.host.spawn(run(replicas, stopped));
        Self { context: shared, stop, task }
    }

    /// Syncs `replicas`, which are retired, for the last time. A round that is under way ends first.
    pub async fn finish(self, replicas: Vec<Arc<Replica>>) -> DiskResult<()> {
        let Self { context: shared, stop, task } = self;
        drop(stop);
        task.await;
        let synced = flush_all(&shared, replicas, Replica::close).await;
        if shared.control.fatal.reason().is_some() {
            return Ok(());
        }
        let (store, epoch) = (shared.store.clone(), shared.broker.epoch);
        match shared.host.blocking(move || synced.and_then(|()| store.mark_clean_stop(epoch))).await {
            Err(error) if error.is_full() => tracing::warn!("the next start will check the logs: {error}"),
            marked => marked?,
        }
        Ok(())
    }
}

async fn run(replicas: ReplicaManager, mut stopped: oneshot::Receiver<()>) {
    let (shared, mut last_checkpoint) = (&replicas.context, Instant::now());
    let (checkpoint_interval, mut was_failing) = (shared.control.config.replication.checkpoint_interval, false);
    loop {
        tokio::select! {
            biased;
            _ = &mut stopped => return,
            () = sleep(FLUSH_INTERVAL.min(checkpoint_interval)) => {}
        }
        let synced =
            flush_all(shared, replicas.take_marked(&shared.dirty), |replica| replica.flush(FlushDepth::Everything))
                .await;
        let is_checkpoint_due = last_checkpoint.elapsed() >= checkpoint_interval;
        if is_checkpoint_due {
            last_checkpoint = Instant::now();
        }
        let (store, job) = (shared.store.clone(), shared.control.watchdog.watch_queued_job("a checkpoint"));
        let fatal = shared.control.fatal.clone();
        let tidy = move || {
            let _job = job;
            store.close_files();
            if let Err(error) = store.check_directories() {
                drop(store.unmark_running());
                fatal.raise(format!("the data directory was removed or unmounted under this node: {error}"));
                return Ok(());
            }
            store.empty_trash().and(if is_checkpoint_due { store.save_checkpoints() } else { Ok(()) })
        };
        // An old checkpoint is safe, and only makes a recovery longer.
        let outcome = shared.host.blocking(tidy).await.and(synced);
        shared.check_failed_directories();
        if let (false, Err(error)) = (std::mem::replace(&mut was_failing, outcome.is_err()), outcome) {
            tracing::warn!("{error}");
        }
    }
}

/// One log's failure does not keep the others from their turn.
async fn flush_all(
    shared: &ReplicaContext,
    replicas: Vec<Arc<Replica>>,
    sync: fn(&Replica) -> DiskResult<()>,
) -> DiskResult<()> {
    let (host, vitals) = (shared.host.clone(), shared.control.watchdog.clone());
    let syncs = stream::iter(replicas).map(move |replica| {
        let job = vitals.watch_queued_job("a sync");
        host.blocking(move || sync(&replica)).inspect(|_| drop(job))
    });
    syncs.buffer_unordered(CONCURRENT_FLUSHES).boxed().fold(Ok(()), async |first, next| first.and(next)).await
}

/// Lets the replicas that could not write try again, once there is reason to think that they can.
pub async fn watch_for_free_space(shared: Arc<ReplicaContext>) {
    let mut lacks_room = shared.is_disk_full.subscribe();
    loop {
        lacks_room.wait_until(|&lacks_room| lacks_room).await;
        sleep(shared.timers().session_timeout).await;
        let store = shared.store.clone();
        let probe = move || {
            store.close_files();
            // The next round reports what cannot be removed.
            drop(store.empty_trash());
            store.has_free_space()
        };
        if shared.host.blocking(probe).await {
            tracing::info!("the disk takes writes again");
            shared.is_disk_full.send(false);
        }
    }
}
