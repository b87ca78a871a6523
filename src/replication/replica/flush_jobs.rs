//! The jobs that flush a log's own segments. Only a job of that log may call these functions.
//!
//! Small appends are flushed by their directory's write-ahead log, together with those of other partitions. Anything
//! else takes one of these jobs. It covers only what was written when it began, and everything that is appended
//! meanwhile shares the next.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::{DiskResult, end_of_step};
use floodmark_storage::{FlushDepth, WalExit};
use tokio::time::Instant;

use super::{LockedReplica, Replica};
use crate::replica_state::{Effect, ReplicaState};

/// How long to wait after a flush could not even begin, as when the process is out of file descriptors.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Flushes what the leader's directives call for.
pub async fn flush_as_directed(replica: Arc<Replica>, requested_at: Instant) {
    // The previous flush may have covered what this one was queued for.
    if !replica.inspect(ReplicaState::owes_segment_flush) {
        return;
    }
    let is_flushed = flush(&replica, FlushDepth::Records).await.is_ok();
    replica.context.record_flush_delay(replica.name(), requested_at.elapsed());
    if !is_flushed {
        replica.handle(|_, context| context.emit(Effect::FlushAfter(RETRY_DELAY)));
    }
}

pub async fn flush_on_timer(replica: Arc<Replica>) {
    if flush(&replica, FlushDepth::Records).await.is_err() {
        // The flush has left the replica dirty, so the background flusher retries in any case.
        replica.handle(|state, context| state.flush_if_directed(context));
    }
}

/// Flushes the log for the last time, at shutdown. If its directory fails meanwhile, that does not keep the other
/// directories from a clean shutdown.
pub async fn close(replica: Arc<Replica>) -> DiskResult<()> {
    let Err(error) = flush(&replica, FlushDepth::Closing).await else { return Ok(()) };
    let is_offline = replica.inspect_log(|log| replica.context.try_fail_directory(log.data_directory(), &error));
    if is_offline { Ok(()) } else { Err(error) }
}

/// Flushes the log, and handles any error before returning it.
pub async fn flush(replica: &Replica, depth: FlushDepth) -> DiskResult<()> {
    let flushed = flush_once(replica, depth).await;
    // Indexes and snapshots need free space, and the records must not wait for that.
    if depth > FlushDepth::Records && flushed.as_ref().is_err_and(|error| !error.is_failed_fsync()) {
        flush_once(replica, FlushDepth::Records).await?;
    }
    flushed
}

async fn flush_once(replica: &Replica, depth: FlushDepth) -> DiskResult<()> {
    let Err(error) = try_flush(replica, depth).await else { return Ok(()) };
    replica.handle(|state, context| {
        if error.is_failed_fsync() {
            context.emit(Effect::FailDirectory(error.clone()));
        } else {
            state.local.on_flush_failed(&error, context);
        }
    });
    Err(error)
}

/// Plans a flush under the replica's lock, runs it without the lock, and then publishes what it achieved.
async fn try_flush(replica: &Replica, depth: FlushDepth) -> DiskResult<()> {
    let watched_job = replica.context.control.watchdog.watch_job("a flush");
    let began = Instant::now();
    let started = replica.handle_locked(|LockedReplica { state, schedule, .. }, context| {
        if !replica.context.may_flush(&state.local.log) {
            return Ok(None);
        }
        if depth > FlushDepth::Records {
            schedule.dirty_since = None;
        }
        state.begin_flush(depth, context).map(Some)
    });
    let Some((started, job)) = started? else { return Ok(()) };
    let mut completed = None;
    if let Some(job) = job {
        completed = Some(job.run_in_steps(|| watched_job.record_progress(Instant::now())).await?);
        replica.context.metrics.flush_times.observe(began.elapsed());
    }
    let replaced = replica.handle(|state, context| state.on_flush_finished(started, completed, context));
    remove_replaced_files(replica, &replaced)
}

/// Deletes quarantined files whose records are back in the log.
fn remove_replaced_files(replica: &Replica, paths: &[PathBuf]) -> DiskResult<()> {
    for path in paths {
        replica.context.host.disk.remove_if_exists(path)?;
        let name = replica.name();
        tracing::info!("{name} no longer needs the quarantined file {}, so the file was removed", path.display());
    }
    Ok(())
}

/// Takes the log out of the write-ahead log without holding the replica's lock during the fsyncs.
///
/// A truncation or a move must do that under the lock, and finds nothing left to do if no record has been appended
/// since this. So an error here needs no retry.
pub async fn leave_wal_early(replica: &Replica) {
    if replica.inspect_log(|log| log.pins_wal()) && flush(replica, FlushDepth::Records).await.is_err() {
        return;
    }
    let Some(exit) = replica.inspect_log(WalExit::plan) else { return };
    let committed = exit.run();
    end_of_step().await;
    replica.handle(|state, context| match committed {
        Ok(()) => exit.finish(&mut state.local.log),
        Err(error) if error.is_failed_fsync() => context.emit(Effect::FailDirectory(error)),
        Err(_) => {}
    });
}
