//! The jobs that remove the end of a follower's log, or a whole log. Only a job of that log may call these functions.

use std::sync::Arc;

use floodmark_host::DiskResult;
use floodmark_metadata::MetadataImage;
use floodmark_storage::FlushDepth;
use floodmark_wire::{ErrorCode, Offset};

use super::{Replica, flush_jobs};
use crate::protocol::LogMismatch;
use crate::reason_to_quarantine;
use crate::replica_state::{Effect, FetchedAt, UnflushedTruncation};

/// Takes one step towards a log that matches the leader's. Fails if the log cannot be read.
pub async fn resolve_mismatch(
    replica: &Replica,
    fetched_at: FetchedAt,
    mismatch: LogMismatch,
) -> Result<(), ErrorCode> {
    let (_, fetched_end) = fetched_at;
    let own_checksum = match mismatch {
        LogMismatch::LastBatchChecksum(_) => replica.reader().checksum_at(fetched_end.end_offset + -1)?,
        _ => None,
    };
    flush_jobs::leave_wal_early(replica).await;
    let truncation = replica.handle(|state, context| state.on_mismatch(fetched_at, mismatch, own_checksum, context));
    if let Some(truncation) = truncation {
        flush_truncation(replica, truncation).await;
    }
    Ok(())
}

/// Quarantines the log from its damage on. Call it once the controller has made this replica unelectable.
pub async fn quarantine_damage(replica: Arc<Replica>) {
    flush_jobs::leave_wal_early(&replica).await;
    if let Some(truncation) = replica.handle(|state, context| state.on_repair_allowed(context)) {
        flush_truncation(&replica, truncation).await;
    }
}

/// Flushes a truncation before anything is written in place of the removed records, and then lets the fetcher go on.
async fn flush_truncation(replica: &Replica, truncation: UnflushedTruncation) {
    // The flush handles its own errors. A failed fsync takes the directory offline or stops the node. After any other
    // error the records are flushed, and a later flush does the rest.
    drop(flush_jobs::flush(replica, FlushDepth::Everything).await);
    if truncation.has_removed_committed {
        // The stored high watermark must come down too, or a restart would take new records there for committed.
        replica.handle(|_, context| context.emit(Effect::UpdateCheckpoint));
        if let Err(error) = replica.context.store.flush_lowered_checkpoints() {
            replica.context.control.fatal.raise(error);
        }
    }
    replica.handle(|state, context| state.local.on_truncation_flushed(context));
}

/// Retires a replica that `image` no longer assigns to this broker. Its log is deleted if `image` proves that it should
/// be, and is otherwise quarantined.
pub async fn remove(replica: Arc<Replica>, image: Arc<MetadataImage>, predates_restore: bool) -> DiskResult<()> {
    let store = &replica.context.store;
    replica.handle(|state, context| {
        state.retire(context);
        state.local.high_watermark = Offset(0);
        match reason_to_quarantine(&image, &state.local.log, context.broker, predates_restore) {
            Some(reason) => store.quarantine_log(&mut state.local.log, reason),
            None => store.delete(&mut state.local.log),
        }
    })
}
