//! Moving a log from one of a broker's directories to another, while it is in use.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use floodmark_host::DiskResult;
use floodmark_storage::LogDirectoryMove;
use floodmark_wire::Offset;
use tokio::time::{Instant, sleep};

use crate::disk_scheduler::JobClass;
use crate::replica::{LockedReplica, flush_jobs};
use crate::replica_state::{Effect, ReplicaState};
use crate::replicas::ReplicaContext;
use crate::throttle::RateLimiter;
use crate::{Replica, ReplicaEvent, ReplicaManager};

/// The most bytes that one disk job copies while moving a log.
const MAX_CHUNK_BYTES: usize = 8 << 20;

/// The directory that an operator wants a replica moved to, and the progress of the move.
#[derive(Clone)]
pub struct MoveDestination {
    pub path: PathBuf,
    /// The bytes copied so far, and the base offset of the segment that is being copied.
    pub copied: (u64, Offset),
}

/// Carries out the requested moves between log directories, one log at a time.
pub async fn run(replicas: ReplicaManager) {
    let context = &replicas.context;
    let mut limiter = RateLimiter::default();
    loop {
        context.pending_moves.wait().await;
        for replica in replicas.take_marked(&context.pending_moves) {
            // The destination may change during a move, so it is read again for each attempt.
            let destination =
                || context.move_destinations.lock().get(&replica.id()).map(|destination| destination.path.clone());
            let needs_move = |path: &PathBuf| {
                replica.inspect(|state| path != state.local.log.data_directory() && state.partition().is_some())
            };
            while let Some(path) = destination().filter(needs_move) {
                if let Err(error) = try_directory_move(context, &replica, &path, &mut limiter).await {
                    tracing::error!(
                        "{} cannot be moved to {}, and stays where it is: {error}",
                        replica.name(),
                        path.display()
                    );
                    break;
                }
            }
            replica.handle(|state, _| state.cleaner.end_directory_move());
            context.move_destinations.lock().remove(&replica.id());
        }
        let image = replicas.image();
        context.move_destinations.lock().retain(|id, _| image.partition(*id).is_some());
    }
}

/// Makes one attempt to move a log to `path`. Returns when the log has moved, has been truncated, or is wanted in
/// another directory. If the log is being compacted, this only waits a little, and the caller tries again.
async fn try_directory_move(
    context: &ReplicaContext,
    replica: &Arc<Replica>,
    path: &Path,
    limiter: &mut RateLimiter,
) -> DiskResult<()> {
    let begun = replica.handle(|state, _| {
        let may_move = state.cleaner.begin_directory_move();
        may_move.then(|| context.store.begin_directory_move(&state.local.log, path))
    });
    let Some(mut directory_move) = begun else {
        sleep(context.timeouts().tick_interval()).await;
        return Ok(());
    };
    // Returns false if `path` is no longer the destination.
    let record_progress = |directory_move: &LogDirectoryMove| {
        let mut destinations = context.move_destinations.lock();
        let Some(destination) = destinations.get_mut(&replica.id()).filter(|destination| destination.path == path)
        else {
            return false;
        };
        destination.copied = (directory_move.copied_bytes, directory_move.current_base_offset());
        true
    };
    let mut has_moved = Ok(false);
    while matches!(has_moved, Ok(false))
        && record_progress(&directory_move)
        && replica.inspect(|state| refresh(&mut directory_move, state))
    {
        let rate = context.throttles.lock().rates.log_dir_move;
        let began = Instant::now();
        let limit = match rate.map_or(Ok(MAX_CHUNK_BYTES), |rate| limiter.allowance(rate, began)) {
            Ok(bytes) => bytes.min(MAX_CHUNK_BYTES).min(context.bulk_pacer.step_bytes(began)),
            Err(pause) => {
                sleep(pause).await;
                continue;
            }
        };
        let copied_before = directory_move.copied_bytes;
        (has_moved, directory_move) = copy_next_chunk(replica, directory_move, limit).await;
        let chunk_bytes = (directory_move.copied_bytes - copied_before) as usize;
        if rate.is_some() {
            limiter.charge(chunk_bytes);
        }
        context.bulk_pacer.pause_after_step(chunk_bytes, began.elapsed()).await;
    }
    if matches!(has_moved, Ok(true)) {
        context.host.report_to_simulator(&ReplicaEvent::MovedDirectory);
        tracing::info!("{} has moved to {}", replica.name(), path.display());
    } else {
        replica.run_on_disk(JobClass::Bulk, async move { directory_move.abandon() }).await;
    }
    context.check_failed_directories();
    has_moved.map(drop)
}

/// Copies up to `limit` bytes, and switches the log to its new directory once there is no more to copy. Returns whether
/// the log has moved.
async fn copy_next_chunk(
    replica: &Arc<Replica>,
    mut directory_move: LogDirectoryMove,
    limit: usize,
) -> (DiskResult<bool>, LogDirectoryMove) {
    let position = directory_move.current_base_offset();
    let copy = async move { (directory_move.copy_next_chunk(limit as u64), directory_move) };
    let (has_more, mut directory_move) = replica.run_on_disk(JobClass::Bulk, copy).await;
    if let Ok(true) = has_more {
        return (Ok(false), directory_move);
    }
    let last_step = async move |replica: Arc<Replica>| {
        let has_moved = match has_more {
            Ok(_) => {
                flush_jobs::leave_wal_early(&replica).await;
                finish(&replica, &mut directory_move)
            }
            // A missing or short segment is no fault if retention has deleted it meanwhile, or the log was truncated.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                let is_explained = !replica.inspect(|state| refresh(&mut directory_move, state))
                    || directory_move.current_base_offset() != position;
                if is_explained { Ok(false) } else { Err(error) }
            }
            Err(error) => Err(error),
        };
        (has_moved, directory_move)
    };
    replica.run_log_job(JobClass::Urgent, last_step).await
}

/// Tells the move what the log holds now. Returns false if the log has been truncated or the replica retired.
fn refresh(directory_move: &mut LogDirectoryMove, state: &ReplicaState) -> bool {
    directory_move.refresh(&state.local.log) && !state.is_retired()
}

/// Copies the last bytes and switches the log to its new directory. Returns false if the log has been truncated or the
/// replica retired since the move began. Only a job of this log may call it. It holds the replica's lock, so writers
/// wait.
fn finish(replica: &Replica, directory_move: &mut LogDirectoryMove) -> DiskResult<bool> {
    replica.handle_locked(|LockedReplica { state, schedule, .. }, context| {
        if !refresh(directory_move, state) {
            return Ok(false);
        }
        let moved = replica.context.store.finish_directory_move(&mut state.local.log, directory_move);
        schedule.directory = replica.context.directory_of(&state.local.log);
        match &moved {
            Err(error) if error.is_failed_fsync() && error.path().starts_with(&schedule.directory.path) => {
                context.emit(Effect::FailDirectory(error.clone()));
            }
            _ => state.on_directory_move_finished(context),
        }
        moved.map(|()| true)
    })
}
