//! The jobs that delete a log's expired segments, and swap in compacted ones. Only a job of that log may call these
//! functions.

use std::sync::Arc;

use floodmark_host::{DiskResult, end_of_step};
use floodmark_storage::{FlushDepth, LogStartLookup, LogStartSnapshot, RewrittenSegment};

use super::{Replica, flush_jobs};
use crate::replica_state::{CompactionPass, Effect};

/// Stores the log start offset on disk, and then has the segments before it deleted.
pub async fn store_log_start(replica: Arc<Replica>) {
    let started = replica.handle(|state, _| state.cleaner.begin_storing_log_start(&mut state.local));
    let Some((log_start, lookup)) = started else { return };
    // Errors in the snapshot and the flush are ignored. On a full disk both may fail, and deleting the segments is what
    // frees space.
    if let Some(lookup) = lookup
        && let Ok(snapshot) = run_lookup(&replica, lookup)
    {
        replica.handle(|state, _| snapshot.queue_for_flush(&mut state.local.log));
    }
    drop(flush_jobs::flush(&replica, FlushDepth::Everything).await);
    replica.handle(|state, context| state.cleaner.on_log_start_stored(&state.local, log_start, context));
}

/// What a follower needs in order to start its log where this one begins.
pub async fn log_start_snapshot(replica: Arc<Replica>) -> DiskResult<LogStartSnapshot> {
    let lookup = replica.inspect_log(LogStartLookup::plan);
    run_lookup(&replica, lookup)
}

/// Runs `lookup`, and falls back on the producer state in memory if the files are damaged.
fn run_lookup(replica: &Replica, lookup: LogStartLookup) -> DiskResult<LogStartSnapshot> {
    match lookup.run(replica.context.host.wall_clock_ms()) {
        Err(error) if error.is_damage() => {
            tracing::warn!(
                "{}: cannot read the producer state at the log start offset, so the state in memory is used: {error}",
                replica.name()
            );
            Ok(replica.inspect_log(LogStartSnapshot::from_memory))
        }
        found => found,
    }
}

pub async fn delete_first_segment(replica: Arc<Replica>) {
    let Some(deletion) = replica.inspect(|state| state.cleaner.begin_segment_deletion(&state.local)) else { return };
    let deleted = deletion.run();
    end_of_step().await;
    replica.handle(|state, context| match deleted {
        Ok(()) => state.on_segment_deleted(context),
        Err(error) => state.cleaner.on_segment_deletion_failed(&mut state.local, error, context),
    });
}

/// Puts a rewritten segment in place of the originals, or discards it if the pass is no longer valid.
pub async fn swap_in_compacted(
    replica: &Replica,
    pass: &CompactionPass,
    rewritten: &RewrittenSegment,
) -> DiskResult<()> {
    if !replica.inspect(|state| state.cleaner.is_pass_valid(&state.local, pass)) {
        return rewritten.discard();
    }
    let preparation = replica.inspect_log(|log| rewritten.prepare_swap(log));
    if let Err(error) = rewritten.commit(preparation) {
        return rewritten.discard().and(Err(error));
    }
    let swapped = rewritten.swap();
    end_of_step().await;
    replica.handle(|state, context| match swapped {
        Ok(()) => rewritten.replace_in(&mut state.local.log),
        Err(error) => context.emit(Effect::FailDirectory(error)),
    });
    Ok(())
}
