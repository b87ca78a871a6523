//! The background sync, which bounds what a power loss can take and what a recovery must check.

use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{DiskResult, Task};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::replicas::Shared;
use crate::{Replica, Replicas};

const SYNC_INTERVAL: Duration = Duration::from_secs(5);
const CONCURRENT_SYNCS: usize = 4;

pub struct Upkeep {
    shared: Arc<Shared>,
    stop: oneshot::Sender<()>,
    task: Task<DiskResult<()>>,
}

impl Upkeep {
    pub fn start(replicas: &Replicas) -> Self {
        let (shared, replicas, (stop, stopped)) = (replicas.shared.clone(), replicas.clone(), oneshot::channel());
        // A failed sync is final: the kernel may have dropped the pages, so the node stops without its clean mark.
        let task = shared.host.spawn(async move {
            run(&replicas, stopped).await.inspect_err(|error| replicas.shared.fatal.raise(error))
        });
        Self { shared, stop, task }
    }

    /// Syncs `replicas`, which are retired, for the last time. A round that is under way must succeed first.
    pub async fn finish(self, replicas: Vec<Arc<Replica>>) -> DiskResult<()> {
        let Self { shared, stop, task } = self;
        drop(stop);
        task.await?;
        sync_all(&shared, replicas, true).await?;
        // A sync that failed elsewhere may since have been repeated with success, and that proves nothing.
        if shared.fatal.reason().is_some() {
            return Ok(());
        }
        let (store, epoch) = (shared.store.clone(), shared.broker.epoch);
        shared.host.blocking(move || store.mark_clean_stop(epoch)).await
    }
}

async fn run(replicas: &Replicas, mut stopped: oneshot::Receiver<()>) -> DiskResult<()> {
    let (shared, checkpoint_interval) = (&replicas.shared, replicas.shared.config.checkpoint_interval);
    let mut last_checkpoint = Instant::now();
    loop {
        tokio::select! {
            biased;
            _ = &mut stopped => return Ok(()),
            () = sleep(SYNC_INTERVAL.min(checkpoint_interval)) => {}
        }
        sync_all(shared, replicas.take_marked(&shared.unsaved), false).await?;
        let is_checkpoint_due = last_checkpoint.elapsed() >= checkpoint_interval;
        if is_checkpoint_due {
            last_checkpoint = Instant::now();
        }
        let store = shared.store.clone();
        let tidy = move || {
            store.close_files();
            store.empty_trash()?;
            if is_checkpoint_due { store.save_checkpoints() } else { Ok(()) }
        };
        // An old checkpoint is safe, and only makes a recovery longer.
        if let Err(error) = shared.host.blocking(tidy).await {
            tracing::warn!("{error}");
        }
    }
}

async fn sync_all(shared: &Shared, replicas: Vec<Arc<Replica>>, closing: bool) -> DiskResult<()> {
    let host = shared.host.clone();
    let syncs = stream::iter(replicas).map(move |replica| host.blocking(move || replica.sync(closing)));
    syncs.buffer_unordered(CONCURRENT_SYNCS).boxed().try_collect().await
}
